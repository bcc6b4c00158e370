"""The one decode loop."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from immo.models.batches import Batch
from immo.models.inputs import Context, restricted_logprobs
from immo.utils.errors import UserError

Ids = tuple[int, ...]


@dataclass(slots=True)
class Row:
    """One reply in the making.

    options: the reply must be one of these. forced: it is this one, and is only scored.
    """

    context: Context
    max_tokens: int
    is_complete: Callable[[list[int]], bool]
    temperature: float = 0.0
    seed: int = 0
    options: Sequence[Ids] = ()
    forced: Ids = ()
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    allowed: list[Ids] = field(default_factory=list)
    done: bool = False

    def restart(self) -> None:
        self.ids, self.logprobs, self.allowed = [], [], []

    def draw(self) -> float:
        """A uniform number that depends on the row's seed and position alone."""
        return min(random.Random(self.seed + len(self.ids)).random(), 1 - 1e-6)

    def open_options(self) -> list[Ids]:
        return [option for option in dict.fromkeys(self.options) if list(option[: len(self.ids)]) == self.ids]

    def next_allowed(self) -> Ids:
        return tuple(sorted({option[len(self.ids)] for option in self.open_options()}))

    def append(self, token: int, logprob: float, allowed: Ids) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        if not self.options:
            self.done = len(self.ids) >= self.max_tokens or self.is_complete(self.ids)
            return
        self.allowed.append(allowed)
        first, *others = self.open_options()
        if not others:  # The rest is certain, and needs no model.
            rest = first[len(self.ids) :]
            self.ids += rest
            self.logprobs += [0.0] * len(rest)
            self.allowed += [(token,) for token in rest]
            self.done = True


@torch.no_grad()
def decode(batch: Batch, rows: Sequence[Row], batch_size: int) -> None:
    """Complete every row. Finished rows leave the batch, and waiting ones join once it is half empty."""
    waiting = sorted(rows, key=lambda row: (len(row.context.ids), row.context.ids))
    live: list[Row] = []
    logits: list[Tensor] = []
    while waiting or live:
        if waiting and (not live or (batch.admits_midway and len(live) <= batch_size // 2)):
            joining, waiting = waiting[: batch_size - len(live)], waiting[batch_size - len(live) :]
            live += joining
            room = max(row.max_tokens - len(row.ids) for row in live)
            logits.append(batch.admit([row.context for row in joining], room))
        _sample(live, torch.cat(logits) if len(logits) > 1 else logits[0])
        if any(row.done for row in live):
            order = _fill_gaps([not row.done for row in live])
            batch.keep(order)
            live = [live[index] for index in order]
        logits = [batch.step([row.ids[-1] for row in live])] if live else []


def _sample(rows: Sequence[Row], logits_BV: Tensor) -> None:
    allowed = [row.next_allowed() if row.options else () for row in rows]
    logprobs_BV = restricted_logprobs(logits_BV, [row.temperature for row in rows], allowed)
    tokens = logprobs_BV.argmax(-1).tolist()
    if sampled := [index for index, row in enumerate(rows) if row.temperature]:
        cumulative_HV = logprobs_BV[sampled].exp().cumsum(-1)
        draws_H1 = torch.tensor([[rows[index].draw()] for index in sampled], device=logits_BV.device)
        drawn_H1 = torch.searchsorted(cumulative_HV, draws_H1 * cumulative_HV[:, -1:], right=True)
        for index, token in zip(sampled, drawn_H1[:, 0].tolist(), strict=True):
            tokens[index] = min(token, logits_BV.shape[1] - 1)
    tokens = [
        row.forced[len(row.ids)] if row.forced else token for row, token in zip(rows, tokens, strict=True)
    ]
    chosen_B = logprobs_BV[list(range(len(rows))), tokens]
    if chosen_B.isnan().any():
        raise UserError(
            "A model's logits are NaN. Use float32 or bfloat16, or train with a lower learning rate."
        )
    for row, token, logprob, options in zip(rows, tokens, chosen_B.tolist(), allowed, strict=True):
        row.append(token, logprob, options)


def _fill_gaps(stays: Sequence[bool]) -> list[int]:
    """The rows that stay, the last ones moved into the gaps, so that few states have to move."""
    count = sum(stays)
    movers = (index for index in range(count, len(stays)) if stays[index])
    return [index if stays[index] else next(movers) for index in range(count)]
