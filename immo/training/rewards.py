"""Rewards are plain functions of an example and the episode played on it."""

import math
from collections.abc import Callable, Mapping
from numbers import Real

from immo.core.episode import Episode
from immo.societies.market.deals import earnings
from immo.tasks import Example, judge
from immo.utils.errors import UserError, unknown
from immo.utils.plugins import load_function, names_a_file

Reward = Callable[[Example, Episode], float | Mapping[str, float]]


def exact_match(example: Example, episode: Episode) -> float:
    return judge(example, episode.answer).score


def find_reward(name: str) -> Reward:
    if names_a_file(name):
        return load_function(name)
    known: dict[str, Reward] = {"exact_match": exact_match, "earnings": earnings}
    if name not in known:
        raise UserError(f"{unknown('reward', name, known)} For your own, write file.py:function.")
    return known[name]


def reward_for(role: str, outcome: object) -> float:
    """From one number for all, or one per role. A role takes its own entry, or that of a role above it."""
    value = outcome
    if isinstance(outcome, Mapping):
        above = [key for key in outcome if f"{role}/".startswith(f"{key}/")]
        if not above:
            raise UserError(f"The reward function gave {dict(outcome)}, with nothing for the role {role}.")
        value = outcome[max(above, key=len)]
    if not isinstance(value, Real) or not math.isfinite(value):
        raise UserError(f"The reward function gave {value!r}. It must give a finite number, or one per role.")
    return float(value)
