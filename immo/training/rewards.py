"""Rewards are functions, plain or async, of an example and the episode played on it."""

import asyncio
import atexit
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from numbers import Real
from typing import SupportsFloat

from immo.core.episode import Episode
from immo.runtime.loop import run_until_idle
from immo.societies.market.deals import earnings
from immo.tasks import Example, judge
from immo.utils.errors import UserError, unknown
from immo.utils.plugins import load_function, names_a_file

Earned = SupportsFloat | Mapping[str, SupportsFloat]
Reward = Callable[[Example, Episode], Earned | Awaitable[Earned]]


def exact_match(example: Example, episode: Episode) -> float:
    return judge(example, episode.answer).score


def find_reward(name: str) -> Reward:
    if names_a_file(name):
        return load_function(name)
    known: dict[str, Reward] = {"exact_match": exact_match, "earnings": earnings}
    if name not in known:
        raise UserError(f"{unknown('reward', name, known)} For your own, write file.py:function.")
    return known[name]


def call_reward(reward: Reward, played: Sequence[tuple[Example, Episode]]) -> list[object]:
    """What the reward gives for each episode, in order. The calls of an async one run concurrently."""

    async def awaited(result: object) -> object:
        return await result if inspect.isawaitable(result) else result

    results: list[object] = [reward(example, episode) for example, episode in played]
    if not any(map(inspect.isawaitable, results)):
        return results
    loop = _reward_loop()
    tasks = [loop.create_task(awaited(result)) for result in results]
    together = asyncio.gather(*tasks)
    try:
        _finish(together)
        return together.result()
    finally:
        for task in tasks:
            task.cancel()
        _finish(asyncio.gather(*tasks, return_exceptions=True))


def _finish(future: asyncio.Future[list[object]]) -> None:
    loop = future.get_loop()
    future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        run_until_idle(loop)


@cache
def _reward_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a reward's client or semaphore stays bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


def reward_for(role: str, outcome: object) -> float:
    """From one number for all, or one per role. A role takes its own entry, or that of a role above it."""
    value = outcome
    if isinstance(outcome, Mapping):
        above = [key for key in outcome if f"{role}/".startswith(f"{key}/")]
        if not above:
            raise UserError(f"The reward function gave {dict(outcome)}, with nothing for the role {role}.")
        value = outcome[max(above, key=len)]
    if hasattr(value, "item"):  # numpy and torch. More than one element is refused below.
        with suppress(ValueError, RuntimeError):
            value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        raise UserError(f"The reward function gave {value!r}. It must give a finite number, or one per role.")
    return float(value)
