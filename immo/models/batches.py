"""The rows that are being decoded, and the model's state for them."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from immo.models.base import Base
from immo.models.families import EncoderDecoder
from immo.models.inputs import Context, padded, to_device
from immo.models.kv_batch import KvBatch
from immo.models.own_batch import OwnBatch
from immo.models.prefixes import PrefixCache


class Batch(Protocol):
    """steps_per_read: how many tokens are picked before the host reads them, and finished rows leave."""

    admits_midway: bool
    steps_per_read: int

    def admit(self, contexts: Sequence[Context], room: int) -> Tensor:
        """Add rows and return their first logits. No row will take more than `room` further steps."""

    def keep(self, order: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        """Keep the rows in `order`. One that moves only ever takes the place of one that is dropped.

        replies: what each of the present rows has said.
        """

    def step(self, tokens_B: Tensor) -> Tensor:
        """Append a token to every row and return the next logits."""


def new_batch(base: Base, prefixes: PrefixCache, past_rope_limit: bool) -> Batch:
    if isinstance(base.family, EncoderDecoder):
        return _EncodedBatch(base, base.family)
    if base.states == "none":
        return _RecomputedBatch(base)
    return KvBatch(base, prefixes) if base.states == "uniform" and not past_rope_limit else OwnBatch(base)


class _EncodedBatch:
    """An encoder reads both ways, so no prefix of a prompt can be reused."""

    admits_midway = False
    steps_per_read = 1

    def __init__(self, base: Base, family: EncoderDecoder) -> None:
        self._features, self._family = base.features, family

    def admit(self, contexts: Sequence[Context], room: int) -> Tensor:
        ids_BS, self._mask_BS = padded([context.ids for context in contexts], self._family.device)
        features = self._features.of([context.images for context in contexts])
        self._encoded_BSD = self._family.encode(ids_BS, self._mask_BS, features)
        self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        return self.step(to_device([self._family.decoder_start_id] * len(contexts), self._family.device))

    def keep(self, order: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        rows = torch.tensor(order, dtype=torch.long, device=self._family.device)
        self._cache.batch_select_indices(rows)
        self._encoded_BSD, self._mask_BS = self._encoded_BSD[rows], self._mask_BS[rows]

    def step(self, tokens_B: Tensor) -> Tensor:
        inputs = self._family.decoder_inputs(tokens_B[:, None], self._encoded_BSD, self._mask_BS)
        return self._family.forward((slice(None), -1), cache=self._cache, **inputs)[1]


class _RecomputedBatch:
    """For text models without a cache that we can hold: slow, but right for any of them."""

    admits_midway = False
    steps_per_read = 1

    def __init__(self, base: Base) -> None:
        self._family = base.family
        self._rows: list[tuple[int, ...]] = []

    def admit(self, contexts: Sequence[Context], room: int) -> Tensor:
        self._rows = [context.ids for context in contexts]
        return self._logits()

    def keep(self, order: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        self._rows = [self._rows[index] for index in order]

    def step(self, tokens_B: Tensor) -> Tensor:
        self._rows = [(*row, token) for row, token in zip(self._rows, tokens_B.tolist(), strict=True)]
        return self._logits()

    def _logits(self) -> Tensor:
        at = (list(range(len(self._rows))), [len(row) - 1 for row in self._rows])
        return self._family.forward(at, input_ids=padded(self._rows, self._family.device)[0])[1]
