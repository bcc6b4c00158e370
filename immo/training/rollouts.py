"""From problems to episodes, and from episodes to the active member's trajectories."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from immo.config.training import PpoSettings
from immo.core.episode import Call, Episode, Problem, Reply, Turn
from immo.ensemble import Ensemble
from immo.runtime import Script
from immo.tasks import Example
from immo.training.jobs import sampled_job, scripted_job
from immo.training.rewards import Reward, call_reward, reward_for
from immo.utils.seeding import derive_seed

_LEAST_DOUBT = 0.001


@dataclass(frozen=True, slots=True)
class Group:
    """The rollouts of one problem. `slot` is its place in the whole batch, whichever rank plays it."""

    slot: int
    example: Example
    episodes: list[Episode]
    branch_key: str | None = None


@dataclass(frozen=True, slots=True)
class Trajectory:
    """One role's sampled turns in one episode."""

    slot: int
    role: str
    turns: list[Turn]
    reward: float


def dry_run_calls(ensemble: Ensemble, problem: Problem) -> list[Call]:
    """The calls that the society makes, found with made-up replies. Loads no model."""

    def make_up(call: Call) -> Reply:
        return Reply(call.choices[0] if call.choices else "What is there?")

    [episode] = ensemble.play([scripted_job(ensemble, ensemble.society(), problem, "0", make_up)])
    return [turn.call for turn in episode.turns]


def roll_out(
    ensemble: Ensemble, batch: Sequence[tuple[int, Example]], member: str, settings: PpoSettings, seed: int
) -> list[Group]:
    society = ensemble.society()
    groups = {example.id: Group(slot, example, []) for slot, example in batch}

    def temperature(name: str) -> float:
        return settings.temperature if name == member else settings.frozen_temperature

    def play(rollouts: range, script_for: Callable[[Group], Script | None], chosen: Sequence[Group]) -> None:
        jobs = [
            sampled_job(
                ensemble,
                society,
                g.example.problem,
                g.example.id,
                script_for(g),
                rollout=rollout,
                seed=seed,
                temperature=temperature,
            )
            for g in chosen
            for rollout in rollouts
        ]
        for episode in sorted(ensemble.play(jobs), key=lambda episode: episode.rollout):
            groups[episode.id].episodes.append(episode)

    play(
        range(settings.group_size if settings.advantage == "group" else 1),
        lambda _: None,
        list(groups.values()),
    )
    if settings.advantage == "branch":
        for id, group in groups.items():
            if own := [turn for turn in group.episodes[0].turns if turn.member == member]:
                groups[id] = replace(group, branch_key=_fork_among(own, derive_seed(seed, id, "branch")))
        forked = [group for group in groups.values() if group.branch_key]
        play(range(1, settings.group_size), _trunk_of, forked)
    return list(groups.values())


def _fork_among(turns: Sequence[Turn], seed: int) -> str:
    """Favours the turns that the member was unsure of: a certain turn's branches would all be alike."""
    doubts = [_LEAST_DOUBT + 1 - (turn.reply.confidence or 0.0) for turn in turns]
    return random.Random(seed).choices(turns, doubts)[0].call.key


def _trunk_of(group: Group) -> Script:
    turns = group.episodes[0].turns
    fork = [turn.call.key for turn in turns].index(group.branch_key or "")
    earlier = {turn.call.key: turn.reply for turn in turns[:fork]}
    return lambda call: earlier.get(call.key)


def trajectories_of(
    groups: Sequence[Group], member: str, reward: Reward, question_cost: float
) -> list[Trajectory]:
    """A failed episode teaches nothing. A branch is credited for the turn at which it forks, and no other."""
    finished = [(group, episode) for group in groups for episode in group.episodes if episode.error is None]
    earned = call_reward(reward, [(group.example, episode) for group, episode in finished])
    return [
        Trajectory(group.slot, role, turns, reward_for(role, given) - question_cost * episode.questions_asked)
        for (group, episode), given in zip(finished, earned, strict=True)
        for role, turns in _credited_turns(group, episode, member).items()
    ]


def _credited_turns(group: Group, episode: Episode, member: str) -> dict[str, list[Turn]]:
    by_role = defaultdict(list)
    for turn in episode.turns:
        if turn.member == member and not turn.replayed and group.branch_key in (None, turn.call.key):
            by_role[turn.call.role].append(_without_forced_tail(turn))
    return by_role


def _without_forced_tail(turn: Turn) -> Turn:
    """Once only one choice is left, its remaining tokens were not sampled, and get no loss."""
    tokens = turn.reply.tokens
    if not tokens or not tokens.allowed:
        return turn
    end = 1 + max((step for step, options in enumerate(tokens.allowed) if len(options) > 1), default=0)
    cut = replace(
        tokens, reply_ids=tokens.reply_ids[:end], logprobs=tokens.logprobs[:end], allowed=tokens.allowed[:end]
    )
    return replace(turn, reply=replace(turn.reply, tokens=cut))
