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
from immo.ensemble import Ensemble
from immo.evaluation.judging import ModelJudge
from immo.runtime.loop import run_until_idle
from immo.societies.market.deals import earnings
from immo.tasks import Example, judge
from immo.utils.errors import UserError, unknown
from immo.utils.plugins import load_function, names_a_file

Earned = SupportsFloat | Mapping[str, SupportsFloat]
Reward = Callable[[Example, Episode], Earned | Awaitable[Earned]]


def exact_match(example: Example, episode: Episode) -> float:
    return judge(example, episode.answer).score


def judged_by(model: ModelJudge) -> Reward:
    """`exact_match` with a model's second opinion. A step's replies go to the model together."""
    waiting: list[tuple[Example, str | None, asyncio.Future[float]]] = []

    async def reward(example: Example, episode: Episode) -> float:
        score: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        waiting.append((example, episode.answer, score))
        await asyncio.sleep(0)  # The step's other calls join the list.
        batch = waiting.copy()
        waiting.clear()
        for (*_, future), value in zip(batch, model.scores([entry[:2] for entry in batch]), strict=True):
            future.set_result(value)
        return await score

    return reward


def find_reward(name: str, ensemble: Ensemble) -> Reward:
    if names_a_file(name):
        return load_function(name)
    if name == "judge":
        if not ensemble.config.eval.judge:
            raise UserError("ppo.reward=judge needs a member to judge. Name one with --set eval.judge=NAME.")
        return judged_by(ModelJudge(ensemble, ensemble.config.eval.judge))
    known: dict[str, Reward] = {"exact_match": exact_match, "earnings": earnings}
    if name not in known:
        raise UserError(f"{unknown('reward', name, [*known, 'judge'])} For your own, write file.py:function.")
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
