"""One PPO update of one member, top to bottom."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from immo.agents.local import LocalAgent
from immo.config.training import PpoSettings
from immo.core.episode import Turn
from immo.training import objective
from immo.training.learner import Learner
from immo.training.rollouts import Trajectory
from immo.utils import processes
from immo.utils.errors import UserError


@dataclass(slots=True)
class _Row:
    """A trajectory, with one entry per token in each tensor."""

    trajectory: Trajectory
    old_T: Tensor
    reference_T: Tensor = field(init=False)
    values_T: Tensor = field(init=False)
    advantages_T: Tensor = field(init=False)
    returns_T: Tensor = field(init=False)

    @property
    def turns(self) -> list[Turn]:
        return self.trajectory.turns


def update(
    learner: Learner,
    reference: LocalAgent,
    trajectories: Sequence[Trajectory],
    settings: PpoSettings,
    *,
    kl_coef: float,
    seed: int,
    rate_scale: float = 1.0,
) -> dict[str, float | None]:
    """`trajectories` are this rank's. Returns statistics over all ranks; none if no group has a signal."""
    with_critic = settings.advantage == "gae"
    rows = [_Row(trajectory, _sampled_logprobs(trajectory)) for trajectory in trajectories]
    if not with_critic:
        rows = _with_group_advantages(rows)
    count = sum(processes.gather(len(rows)))
    if not count:
        return {"trajectories": 0}

    gap = _score_before_update(learner, reference, rows, with_critic)
    kl = sum(processes.gather(sum((row.old_T - row.reference_T).sum().item() for row in rows))) / count
    if not kl <= settings.max_kl:
        raise UserError(
            f"{learner.agent.name} has run away from its reference: the KL per trajectory is {kl:.3g}, and "
            f"ppo.max_kl is {settings.max_kl:g}. The last checkpoint is intact. "
            "In a new run, raise ppo.kl_coef or lower the learning rate."
        )
    explained = _estimate_advantages(rows, settings, kl_coef, learner.agent.name) if with_critic else None

    totals: Counter[str] = Counter()
    shuffler, norm = random.Random(seed), 0.0
    slots = sorted({slot for share in processes.gather([r.trajectory.slot for r in rows]) for slot in share})
    for _ in range(settings.num_ppo_epochs):
        shuffler.shuffle(slots)
        for part in range(min(settings.num_mini_batches, len(slots))):
            chosen = set(slots[part :: settings.num_mini_batches])
            mini_batch = [row for row in rows if row.trajectory.slot in chosen]
            mine = learner.over_micro_batches(
                mini_batch, lambda b: _backpropagate(learner, b, settings, kl_coef)
            )
            sums = [result for share in processes.gather(mine) for result in share]
            norm = learner.step(int(sum(result["tokens"] for result in sums)), rate_scale)
            for result in sums:
                totals.update(result)
    tokens = totals.pop("tokens")
    return {
        "trajectories": count,
        "kl": kl,
        "explained_variance": explained,
        "sampler_gap": gap,
        "grad_norm": norm,
        **{name: total / tokens for name, total in totals.items()},
    }


def _sampled_logprobs(trajectory: Trajectory) -> Tensor:
    return torch.tensor(
        [p for turn in trajectory.turns if turn.reply.tokens for p in turn.reply.tokens.logprobs]
    )


def _with_group_advantages(rows: Sequence[_Row]) -> list[_Row]:
    """Leaves out the groups whose rewards are all equal: they have nothing to teach."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.trajectory.slot, row.trajectory.role].append(row)
    kept = []
    for group in groups.values():
        rewards = [row.trajectory.reward for row in group]
        if len(set(rewards)) > 1:
            for row, advantage in zip(group, objective.group_advantages(rewards), strict=True):
                row.advantages_T = torch.full_like(row.old_T, advantage)
            kept += group
    return kept


@torch.no_grad()
def _score_before_update(
    learner: Learner, reference: LocalAgent, rows: Sequence[_Row], with_critic: bool
) -> float | None:
    """Returns the largest gap between sampled and scored log-probabilities, if they were scored again."""

    def score_reference(batch: list[_Row]) -> None:
        for row, logprobs_T in _split(batch, reference.score(_turns(batch)).logprobs_N):
            row.reference_T = logprobs_T

    def score_policy(batch: list[_Row]) -> float:
        scores = learner.agent.score(_turns(batch))
        gap = (scores.logprobs_N.cpu() - torch.cat([row.old_T for row in batch])).abs().max().item()
        for row, logprobs_T in _split(batch, scores.logprobs_N):
            row.old_T = logprobs_T
        for row, values_T in _split(batch, learner.values(scores.hidden_ND)) if with_critic else ():
            row.values_T = values_T
        return gap

    learner.over_micro_batches(rows, score_reference)
    if learner.agent.samples_exactly and not with_critic:
        return None
    return max(processes.gather(max(learner.over_micro_batches(rows, score_policy), default=0.0)))


def _estimate_advantages(
    rows: Sequence[_Row], settings: PpoSettings, kl_coef: float, member: str
) -> float | None:
    """Returns the share of the returns' variance that the values explain."""
    advantages = []
    lam = settings.lam.get(member, 1.0) if isinstance(settings.lam, dict) else settings.lam
    for row in rows:
        rewards_T = objective.penalised_rewards(row.trajectory.reward, row.old_T, row.reference_T, kl_coef)
        advantages.append(objective.generalised_advantages(rewards_T, row.values_T, settings.gamma, lam))
        row.returns_T = advantages[-1] + row.values_T
    for row, advantages_T in zip(rows, objective.whitened(advantages), strict=True):
        row.advantages_T = advantages_T
    unexplained, whole = objective.moments(advantages)[1], objective.moments([r.returns_T for r in rows])[1]
    return 1 - unexplained / whole if whole > 1e-8 else None


def _backpropagate(
    learner: Learner, rows: list[_Row], settings: PpoSettings, kl_coef: float
) -> dict[str, float]:
    """Returns sums over the tokens, each at its trajectory's weight."""
    scores = learner.agent.score(_turns(rows))

    def joined(name: str) -> Tensor:
        return torch.cat([getattr(row, name) for row in rows]).to(scores.logprobs_N.device)

    weights_N = torch.cat([torch.full_like(row.old_T, row.trajectory.weight) for row in rows])

    def total(values_N: Tensor) -> Tensor:
        return (values_N * weights_N.to(values_N.device)).sum()

    policy_N, clipped_N = objective.policy_loss(
        scores.logprobs_N, joined("old_T"), joined("advantages_T"), settings.cliprange
    )
    sums = {
        "policy_loss": total(policy_N),
        "clip_fraction": total(clipped_N),
        "entropy": total(scores.entropy_N),
    }
    if settings.advantage == "gae":
        values_N = learner.values(scores.hidden_ND)
        sums["value_loss"] = total(
            objective.value_loss(values_N, joined("values_T"), joined("returns_T"), settings.cliprange_value)
        )
        loss = sums["policy_loss"] + settings.vf_coef * sums["value_loss"]
    else:
        loss = sums["policy_loss"] + kl_coef * total(
            objective.kl_loss(scores.logprobs_N, joined("reference_T"))
        )
    loss.backward()
    return {name: value.item() for name, value in sums.items()} | {"tokens": weights_N.sum().item()}


def _turns(rows: Sequence[_Row]) -> list[Turn]:
    return [turn for row in rows for turn in row.turns]


def _split(rows: Sequence[_Row], values_N: Tensor) -> list[tuple[_Row, Tensor]]:
    return list(zip(rows, values_N.cpu().split([len(row.old_T) for row in rows]), strict=True))
