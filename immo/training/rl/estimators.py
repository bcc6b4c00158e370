"""From trajectories' rewards to an advantage for each token. All ranks call an estimator together."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from immo.config.training import PpoSettings, reward_name
from immo.core.episode import Turn
from immo.training.rl.rollouts import Trajectory, by_group, rewards_differ
from immo.utils import processes
from immo.utils.own_code import OwnCodeFailed, blaming
from immo.utils.plugins import load_function


@dataclass(slots=True)
class TrainingRow:
    """The turns of a trajectory that get loss, with one entry per token in each tensor.

    places: where those turns are in the trajectory. sampled_T: the sampler's log-probabilities.
    scored_T: the learner's before the update, if a pass has given them.
    """

    trajectory: Trajectory
    places: list[int]
    lengths: list[int]
    sampled_T: Tensor
    scored_T: Tensor | None = None
    reference_T: Tensor | None = None
    values_T: Tensor = field(init=False)
    advantages_T: Tensor = field(init=False)
    returns_T: Tensor = field(init=False)

    @classmethod
    def of(cls, trajectory: Trajectory, without_cut_off: bool) -> Self:
        sampled = {
            place: turn.reply.tokens.logprobs
            for place, turn in enumerate(trajectory.turns)
            if turn.reply.tokens and not (without_cut_off and turn.reply.cut_off)
        }
        logprobs_T = torch.tensor([logprob for logprobs in sampled.values() for logprob in logprobs])
        return cls(trajectory, list(sampled), list(map(len, sampled.values())), logprobs_T)

    @property
    def turns(self) -> list[Turn]:
        return [self.trajectory.turns[place] for place in self.places]

    @property
    def old_T(self) -> Tensor:
        return self.sampled_T if self.scored_T is None else self.scored_T

    @property
    def kl(self) -> float:
        return 0.0 if self.reference_T is None else (self.old_T - self.reference_T).sum().item()


def moments(rows: Sequence[Tensor]) -> tuple[float, float]:
    """The mean and unbiased variance of all tokens on all ranks."""
    values_N = torch.cat([torch.zeros(0), *rows]).double()
    shares = processes.gather((len(values_N), values_N.sum().item(), values_N.square().sum().item()))
    count, total, squares = map(sum, zip(*shares, strict=True))
    mean = total / max(count, 1)
    return mean, max(squares - count * mean**2, 0.0) / max(count - 1, 1)


@dataclass(frozen=True)
class Critic:
    """Generalised advantage estimation from a value head, whitened over the step."""

    settings: PpoSettings
    member: str

    def counted(self, rows: Sequence[TrainingRow], with_equal_groups: bool) -> list[TrainingRow]:
        """The rows that the loss is a mean over."""
        return [row for row in rows if row.places]

    def assign(self, rows: Sequence[TrainingRow], kl_coef: float) -> dict[str, float | None]:
        """Sets `advantages_T`, with the KL taken from the reward at this weight. Returns any metrics."""
        advantages, gamma, lam = [], self.settings.gamma, self.settings.lam
        lam = lam.get(self.member, 1.0) if isinstance(lam, dict) else lam
        for row in rows:
            to_come = [row.trajectory.reward_from(place) for place in row.places]
            reference_T = row.old_T if row.reference_T is None else row.reference_T
            rewards_T = penalised_rewards(to_come[-1], row.old_T, reference_T, kl_coef)
            for turn in range(len(to_come) - 1):
                rewards_T[sum(row.lengths[: turn + 1]) - 1] += to_come[turn] - to_come[turn + 1]
            advantages.append(generalised_advantages(rewards_T, row.values_T, gamma, lam))
            row.returns_T = advantages[-1] + row.values_T
        for row, advantages_T in zip(rows, whitened(advantages), strict=True):
            row.advantages_T = advantages_T
        unexplained, whole = moments(advantages)[1], moments([row.returns_T for row in rows])[1]
        return {"explained_variance": 1 - unexplained / whole if whole > 1e-8 else None}


@dataclass(frozen=True)
class GroupBaseline:
    """A turn is compared with the other rollouts' turns in the same place, by the reward from there on."""

    settings: PpoSettings
    member: str

    def counted(self, rows: Sequence[TrainingRow], with_equal_groups: bool) -> list[TrainingRow]:
        return [row for group in _groups(rows) if with_equal_groups or self.teaches(group) for row in group]

    def assign(self, rows: Sequence[TrainingRow], kl_coef: float) -> dict[str, float | None]:
        deviation = None
        if self.settings.scale_rewards == "batch":
            rewards = [row.trajectory.reward - kl_coef * row.kl for row in rows]
            deviation = moments([torch.tensor(rewards, dtype=torch.float64)])[1] ** 0.5
        for group in _groups(rows):
            by_place = [self.compare(rewards, deviation) for rewards in _rewards_by_place(group, kl_coef)]
            for at, row in enumerate(group):
                by_turn = zip(row.places, row.lengths, strict=True)
                row.advantages_T = torch.tensor([by_place[p][at] for p, n in by_turn for _ in range(n)])
        return {}

    def teaches(self, group: Sequence[TrainingRow]) -> bool:
        return rewards_differ([row.trajectory for row in group])

    def compare(self, rewards: Sequence[float], deviation: float | None) -> list[float]:
        return group_advantages(rewards, self.settings.leave_one_out, self.settings.reward_scale, deviation)


class Rejection(GroupBaseline):
    """Rejection sampling: a group's best rollouts are imitated, if they earned more than 0."""

    def counted(self, rows: Sequence[TrainingRow], with_equal_groups: bool) -> list[TrainingRow]:
        best = [(max(row.trajectory.reward for row in group), group) for group in _groups(rows)]
        return [row for reward, group in best for row in group if row.trajectory.reward == reward > 0]

    def compare(self, rewards: Sequence[float], deviation: float | None) -> list[float]:
        return [1.0] * len(rewards)


class OwnEstimator(GroupBaseline):
    """The user's function from a group's rewards to their advantages."""

    def teaches(self, group: Sequence[TrainingRow]) -> bool:
        return any(any(self.compare(rewards, None)) for rewards in _rewards_by_place(group, 0.0))

    def compare(self, rewards: Sequence[float], deviation: float | None) -> list[float]:
        function, name = load_function(self.settings.advantage), reward_name(self.settings.advantage)
        with blaming(f"The estimator {name} failed on the rewards {rewards}"):
            advantages = [float(advantage) for advantage in function(list(rewards))]
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise OwnCodeFailed(
                f"The estimator {name} gave {advantages} for the rewards {rewards}. "
                "It must give one finite number for each."
            )
        return advantages


# `branch` differs from `group` in how its rollouts are played, and not in how they are compared.
ESTIMATORS: dict[str, type[Critic | GroupBaseline]] = {
    "gae": Critic,
    "group": GroupBaseline,
    "branch": GroupBaseline,
    "rejection": Rejection,
}


def estimator_for(settings: PpoSettings, member: str) -> Critic | GroupBaseline:
    return ESTIMATORS.get(settings.advantage, OwnEstimator)(settings, member)


def penalised_rewards(score: float, logprobs_T: Tensor, reference_T: Tensor, kl_coef: float) -> Tensor:
    rewards_T = -kl_coef * (logprobs_T - reference_T)
    rewards_T[-1] += score
    return rewards_T


def generalised_advantages(rewards_T: Tensor, values_T: Tensor, gamma: float, lam: float) -> Tensor:
    """The tokens run through all of a role's turns, so its first question shares in the final reward."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards_T.tolist()), reversed(values_T.tolist()), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.append(advantage)
        next_value = value
    return torch.tensor(advantages[::-1])


def whitened(rows: Sequence[Tensor]) -> list[Tensor]:
    mean, variance = moments(rows)
    return [(row - mean) * (variance + 1e-8) ** -0.5 for row in rows]


def group_advantages(
    rewards: Sequence[float], leave_one_out: bool = True, scale: str = "none", deviation: float | None = None
) -> list[float]:
    """Each reward less the mean of the others, or of all.

    scale: as `ppo.scale_rewards`. deviation: that of the whole step, for `batch`.
    """
    mean, count = statistics.fmean(rewards), len(rewards)
    if len(set(rewards)) == 1:
        return [0.0] * count
    leads = [(reward - mean) * count / (count - 1) if leave_one_out else reward - mean for reward in rewards]
    if scale == "none":
        return leads
    if scale == "mean":
        # For right and wrong answers this is MaxRL (arXiv 2602.02710). Rewards of both signs may add up to 0.
        return [lead / statistics.fmean(map(abs, rewards)) for lead in leads]
    deviation = statistics.stdev(rewards) if deviation is None else deviation
    return [lead / (deviation + 1e-4) for lead in leads]


def _groups(rows: Sequence[TrainingRow]) -> list[list[TrainingRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[by_group(row.trajectory)].append(row)
    return list(groups.values())


def _rewards_by_place(group: Sequence[TrainingRow], kl_coef: float) -> list[list[float]]:
    places = range(max(len(row.trajectory.turns) for row in group))
    return [[row.trajectory.reward_from(place) - kl_coef * row.kl for row in group] for place in places]
