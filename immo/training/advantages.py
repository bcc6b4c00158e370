"""From trajectories' rewards to an advantage for each token that gets loss."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from immo.config.training import PpoSettings
from immo.core.episode import Turn
from immo.training import objective
from immo.training.rollouts import Trajectory, by_group, rewards_differ


@dataclass(slots=True)
class Row:
    """The turns of a trajectory that get loss, with one entry per token in each tensor.

    places: where those turns are in the trajectory. old_T: the learner's log-probabilities before the update.
    correction_T: each token's weight for the gap to the sampler, if there can be one.
    """

    trajectory: Trajectory
    places: list[int]
    lengths: list[int]
    old_T: Tensor
    correction_T: Tensor | None = None
    reference_T: Tensor = field(init=False)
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
    def kl(self) -> float:
        return (self.old_T - self.reference_T).sum().item() if self.places else 0.0


def groups_that_count(rows: Iterable[Row], settings: PpoSettings) -> list[list[Row]]:
    """TRL's losses count a group whose rewards are all equal. The default loss, and DAPO, leave it out."""
    keeps_equal = settings.loss_type and not settings.max_resample_times
    groups: dict[tuple[int, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[by_group(row.trajectory)].append(row)
    return [g for g in groups.values() if keeps_equal or rewards_differ([row.trajectory for row in g])]


def set_group_advantages(
    groups: Sequence[Sequence[Row]], settings: PpoSettings, kl_coef: float = 0.0
) -> None:
    """A turn is compared with the other rollouts' turns in the same place, by the reward from there on.

    All ranks must call it together. `kl_coef` takes each trajectory's KL from its reward.
    """

    def reward(row: Row, place: int) -> float:
        return row.trajectory.reward_from(place) - (kl_coef * row.kl if kl_coef else 0.0)

    deviation = None
    if settings.scale_rewards == "batch":
        rewards = [reward(row, 0) for group in groups for row in group]
        deviation = objective.moments([torch.tensor(rewards, dtype=torch.float64)])[1] ** 0.5
    for group in groups:
        by_place = [
            objective.group_advantages(
                [reward(row, place) for row in group],
                leave_one_out=settings.leave_one_out,
                scaled=settings.scale_rewards != "none",
                deviation=deviation,
            )
            for place in range(max(len(row.trajectory.turns) for row in group))
        ]
        for at, row in enumerate(group):
            by_turn = zip(row.places, row.lengths, strict=True)
            row.advantages_T = torch.tensor([by_place[place][at] for place, n in by_turn for _ in range(n)])


def set_critic_advantages(
    rows: Sequence[Row], settings: PpoSettings, kl_coef: float, member: str
) -> float | None:
    """Returns the share of the returns' variance that the values explain."""
    advantages = []
    lam = settings.lam.get(member, 1.0) if isinstance(settings.lam, dict) else settings.lam
    for row in rows:
        to_come = [row.trajectory.reward_from(place) for place in row.places]
        rewards_T = objective.penalised_rewards(to_come[-1], row.old_T, row.reference_T, kl_coef)
        for turn in range(len(to_come) - 1):
            rewards_T[sum(row.lengths[: turn + 1]) - 1] += to_come[turn] - to_come[turn + 1]
        advantages.append(objective.generalised_advantages(rewards_T, row.values_T, settings.gamma, lam))
        row.returns_T = advantages[-1] + row.values_T
    for row, advantages_T in zip(rows, objective.whitened(advantages), strict=True):
        row.advantages_T = advantages_T
    unexplained, whole = objective.moments(advantages)[1], objective.moments([r.returns_T for r in rows])[1]
    return 1 - unexplained / whole if whole > 1e-8 else None
