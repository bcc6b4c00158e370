"""One PPO update of one member, top to bottom. Every recipe is this update under other settings."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from immo.agents.local import LocalAgent
from immo.config.training import PpoSettings
from immo.core.episode import Turn
from immo.training import objective
from immo.training.advantages import Row, groups_that_count, set_critic_advantages, set_group_advantages
from immo.training.learner import Learner
from immo.training.rollouts import Trajectory
from immo.utils import processes
from immo.utils.errors import UserError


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
    counted = [Row.of(trajectory, settings.mask_truncated_completions) for trajectory in trajectories]
    if with_critic:
        rows = counted = [row for row in counted if row.places]
    else:
        groups = groups_that_count(counted, settings)
        set_group_advantages(groups, settings)
        counted = [row for group in groups for row in group]
        rows = _with_gradient(counted, settings, kl_coef)
    count = sum(processes.gather(len(rows)))
    if not count:
        return {"trajectories": 0}

    gap = _score_before_update(learner, reference, rows, settings)
    kl = sum(processes.gather(sum(row.kl for row in rows))) / count
    if not kl <= settings.max_kl:
        raise UserError(
            f"{learner.agent.name} has run away from its reference: the KL per trajectory is {kl:.3g}, and "
            f"ppo.max_kl is {settings.max_kl:g}. The last checkpoint is intact. "
            "In a new run, raise ppo.kl_coef or lower the learning rate."
        )
    explained = set_critic_advantages(rows, settings, kl_coef, learner.agent.name) if with_critic else None
    if settings.loss_type == "rloo":
        set_group_advantages(groups, settings, kl_coef)
    learnt = _optimize(learner, rows, counted, settings, kl_coef, seed, rate_scale)
    return {"trajectories": count, "kl": kl, "explained_variance": explained, **gap, **learnt}


def _with_gradient(rows: Sequence[Row], settings: PpoSettings, kl_coef: float) -> list[Row]:
    """Those that need a forward pass. The KL term alone is no reason to take a step."""
    with_advantage = [row for row in rows if row.advantages_T.any()]
    all_have_loss = settings.entropy_coef or (kl_coef and any(processes.gather(bool(with_advantage))))
    return [row for row in rows if row.places] if all_have_loss else with_advantage


@torch.no_grad()
def _score_before_update(
    learner: Learner, reference: LocalAgent, rows: Sequence[Row], settings: PpoSettings
) -> dict[str, float | None]:
    """Returns the gap between the sampler's log-probabilities and the learner's, if those were scored."""
    with_critic, sampled = settings.advantage == "gae", [row.old_T for row in rows]

    def score_reference(batch: list[Row]) -> None:
        for row, logprobs_T in _split(batch, reference.score(_turns(batch)).logprobs_N):
            row.reference_T = logprobs_T

    def score_policy(batch: list[Row]) -> None:
        scores = learner.agent.score(_turns(batch))
        for row, logprobs_T in _split(batch, scores.logprobs_N):
            row.old_T = logprobs_T
        for row, values_T in _split(batch, learner.values(scores.hidden_ND)) if with_critic else ():
            row.values_T = values_T

    learner.over_micro_batches(rows, score_reference)
    if learner.agent.samples_exactly and not with_critic:
        return {"sampler_gap": None}
    learner.over_micro_batches(rows, score_policy)

    log_ratios = [row.old_T - sampled_T for row, sampled_T in zip(rows, sampled, strict=True)]
    gaps = [log_ratio_T.abs() for log_ratio_T in log_ratios]
    statistics: dict[str, float | None] = {
        "sampler_gap": max(processes.gather(max((gap_T.max().item() for gap_T in gaps), default=0.0))),
        "sampler_gap_mean": objective.moments(gaps)[0],
    }
    if settings.vllm_importance_sampling_correction and not learner.agent.samples_exactly:
        outside = []
        for row, log_ratio_T in zip(rows, log_ratios, strict=True):
            row.correction_T, outside_T = objective.importance_weights(
                log_ratio_T,
                settings.vllm_importance_sampling_mode,
                settings.vllm_importance_sampling_clip_min,
                settings.vllm_importance_sampling_clip_max,
            )
            outside.append(outside_T.float())
        statistics["sampler_clip_fraction"] = objective.moments(outside)[0]
    return statistics


def _optimize(
    learner: Learner,
    rows: Sequence[Row],
    counted: Sequence[Row],
    settings: PpoSettings,
    kl_coef: float,
    seed: int,
    rate_scale: float,
) -> dict[str, float]:
    """`rows` are run through the model. The other `counted` ones have no loss, but count in its mean."""
    tokens = _by_slot(counted, [len(row.old_T) for row in counted])
    sequences = _by_slot(counted, [1] * len(counted))
    with_loss = _by_slot(rows, [1] * len(rows)).keys()
    slots, shuffler = sorted(sequences), random.Random(seed)
    parts = min(settings.num_mini_batches, len(slots))
    totals: Counter[str] = Counter()
    norm = divisors = 0.0
    for _ in range(settings.num_ppo_epochs):
        shuffler.shuffle(slots)
        for part in range(parts):
            chosen = set(slots[part::parts])
            if chosen.isdisjoint(with_loss):
                continue
            own_tokens = sum(tokens[slot] for slot in chosen)
            divisor: float = sum(sequences[slot] for slot in chosen) if settings.loss_type else own_tokens
            if settings.loss_type == "dapo":
                divisor = tokens.total() / parts
            elif settings.loss_type == "dr_grpo":
                divisor *= learner.agent.settings.max_new_tokens
            # The entropy bonus is a mean over tokens, whatever the rest is divided by.
            entropy_coef = settings.entropy_coef * divisor / own_tokens
            mine = learner.over_micro_batches(
                [row for row in rows if row.trajectory.slot in chosen],
                partial(_backpropagate, learner, settings, kl_coef, entropy_coef),
            )
            for sums in (sums for share in processes.gather(mine) for sums in share):
                totals.update(sums)
            norm = learner.step(divisor, rate_scale)
            divisors += divisor
    scored, policy_loss = totals.pop("tokens"), totals.pop("policy_loss") / divisors
    return {"grad_norm": norm, "policy_loss": policy_loss, **{k: sum_ / scored for k, sum_ in totals.items()}}


def _backpropagate(
    learner: Learner, settings: PpoSettings, kl_coef: float, entropy_coef: float, rows: list[Row]
) -> dict[str, float]:
    """Returns sums over the tokens, each at its trajectory's weight."""
    scores = learner.agent.score(_turns(rows))
    device, lengths = scores.logprobs_N.device, [len(row.old_T) for row in rows]

    def joined(name: str) -> Tensor:
        return torch.cat([getattr(row, name) for row in rows]).to(device)

    def per_token(by_row: Sequence[float]) -> Tensor:
        return torch.tensor(by_row, dtype=torch.float32).repeat_interleave(torch.tensor(lengths)).to(device)

    weights_N, lengths_N = per_token([row.trajectory.weight for row in rows]), per_token(lengths)

    def total(values_N: Tensor) -> Tensor:
        return (values_N * weights_N).sum()

    old_N = joined("old_T")
    if settings.loss_type == "rloo":
        old_N = objective.old_for_sequence_ratios(scores.logprobs_N, old_N, lengths)
    policy_N, clipped_N = objective.policy_loss(
        scores.logprobs_N, old_N, joined("advantages_T"), settings.cliprange, settings.epsilon_high
    )
    if rows[0].correction_T is not None:
        policy_N = policy_N * joined("correction_T")
    sums = {
        "policy_loss": total(policy_N / lengths_N if settings.loss_type in ("grpo", "rloo") else policy_N),
        "clip_fraction": total(clipped_N),
        "entropy": total(scores.entropy_N),
        "tokens": weights_N.sum(),
    }
    if settings.advantage == "gae":
        values_N = learner.values(scores.hidden_ND)
        sums["value_loss"] = total(
            objective.value_loss(values_N, joined("values_T"), joined("returns_T"), settings.cliprange_value)
        )
        loss = sums["policy_loss"] + settings.vf_coef * sums["value_loss"]
    elif settings.loss_type == "rloo":  # Its KL is in the reward.
        loss = total(policy_N)
    else:
        kl_N = objective.kl_loss(scores.logprobs_N, joined("reference_T"))
        loss = sums["policy_loss"] + kl_coef * total(
            kl_N / lengths_N if settings.loss_type == "grpo" else kl_N
        )
    if entropy_coef:
        loss = loss - entropy_coef * total(objective.entropy(scores.logprobs_NV))
    loss.backward()
    return {name: value.item() for name, value in sums.items()}


def _by_slot(rows: Sequence[Row], counts: Sequence[int]) -> Counter[int]:
    """Sums over all ranks, with each row at its trajectory's weight."""
    mine = [(row.trajectory.slot, row.trajectory.weight * n) for row, n in zip(rows, counts, strict=True)]
    sums: Counter[int] = Counter()
    for slot, count in (pair for share in processes.gather(mine) for pair in share):
        sums[slot] += count
    return sums


def _turns(rows: Sequence[Row]) -> list[Turn]:
    return [turn for row in rows for turn in row.turns]


def _split(rows: Sequence[Row], values_N: Tensor) -> list[tuple[Row, Tensor]]:
    return list(zip(rows, values_N.cpu().split([len(row.old_T) for row in rows]), strict=True))
