"""PPO's arithmetic, with TRL's semantics. Pure functions over one trajectory's tokens or many."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from immo.utils import processes

# Logs of probability ratios. exp() overflows float32 at 89, and one token swamps a batch long before.
_MAX_POLICY_LOG_RATIO = 20.0
_MAX_KL_LOG_RATIO = 5.0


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


def group_advantages(
    rewards: Sequence[float], leave_one_out: bool = True, scaled: bool = False, deviation: float | None = None
) -> list[float]:
    """Each reward less the mean of the others, or of all.

    scaled: divide by `deviation`, or else by the group's own. Without that, a tiny gap stays tiny.
    """
    mean, count = statistics.fmean(rewards), len(rewards)
    if len(set(rewards)) == 1:
        return [0.0] * count
    leads = [(reward - mean) * count / (count - 1) if leave_one_out else reward - mean for reward in rewards]
    if not scaled:
        return leads
    deviation = statistics.stdev(rewards) if deviation is None else deviation
    return [lead / (deviation + 1e-4) for lead in leads]


def moments(rows: Sequence[Tensor]) -> tuple[float, float]:
    """The mean and unbiased variance of all tokens on all ranks."""
    values_N = torch.cat([torch.zeros(0), *rows]).double()
    shares = processes.gather((len(values_N), values_N.sum().item(), values_N.square().sum().item()))
    count, total, squares = map(sum, zip(*shares, strict=True))
    mean = total / max(count, 1)
    return mean, max(squares - count * mean**2, 0.0) / max(count - 1, 1)


def whitened(rows: Sequence[Tensor]) -> list[Tensor]:
    mean, variance = moments(rows)
    return [(row - mean) * (variance + 1e-8) ** -0.5 for row in rows]


def policy_loss(
    logprobs_N: Tensor, old_N: Tensor, advantages_N: Tensor, cliprange: float, upper: float | None = None
) -> tuple[Tensor, Tensor]:
    """The loss of each token, and whether it was clipped. `upper` replaces `cliprange` above 1."""
    ratio_N = (logprobs_N - old_N).clamp(max=_MAX_POLICY_LOG_RATIO).exp()
    limited_N = ratio_N.clamp(1 - cliprange, 1 + (upper or cliprange))
    plain_N, clipped_N = -advantages_N * ratio_N, -advantages_N * limited_N
    return torch.maximum(plain_N, clipped_N), clipped_N > plain_N


def old_for_sequence_ratios(logprobs_N: Tensor, old_N: Tensor, lengths: list[int]) -> Tensor:
    """Under these, each token has its whole sequence's ratio, and their gradients add up to that ratio's."""
    new_N = logprobs_N.detach()
    return new_N - torch.cat([part.sum().expand_as(part) for part in (new_N - old_N).split(lengths)])


def importance_weights(
    log_ratio_T: Tensor, mode: str, lowest: float | None, highest: float | None
) -> tuple[Tensor, Tensor]:
    """From the learner's log-probabilities less the sampler's. Also whether each was outside the bounds."""
    if mode.startswith("sequence"):
        log_ratio_T = log_ratio_T.sum().expand_as(log_ratio_T)
    ratio_T = log_ratio_T.clamp(max=_MAX_POLICY_LOG_RATIO).exp()
    limited_T = ratio_T.clamp(lowest or 0.0, highest)
    outside_T = limited_T != ratio_T
    return limited_T if mode.endswith("truncate") else ratio_T.masked_fill(outside_T, 0.0), outside_T


def entropy(logprobs_NV: Tensor) -> Tensor:
    """With a gradient that stays finite where a restricted token has a log-probability of -inf."""
    return -(logprobs_NV.exp() * logprobs_NV.nan_to_num(neginf=0.0)).sum(-1)


def value_loss(values_N: Tensor, old_N: Tensor, returns_N: Tensor, cliprange_value: float) -> Tensor:
    clipped_N = values_N.clamp(old_N - cliprange_value, old_N + cliprange_value)
    return 0.5 * torch.maximum((values_N - returns_N) ** 2, (clipped_N - returns_N) ** 2)


def kl_loss(logprobs_N: Tensor, reference_N: Tensor) -> Tensor:
    """The k3 estimate: never negative, with a gradient that can stand in a loss.

    Past the limit it goes on as a straight line: the token is still pulled back, with a bounded gradient.
    """
    log_ratio_N = reference_N - logprobs_N
    limited_N = log_ratio_N.clamp(max=_MAX_KL_LOG_RATIO)
    return limited_N.exp() * (1 + log_ratio_N - limited_N) - log_ratio_N - 1


def adapted_kl_coef(kl_coef: float, kl: float, target: float, trajectories: int, horizon: int) -> float:
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * trajectories / horizon)
