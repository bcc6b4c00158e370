"""What sampling and scoring both feed to a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from immo.models.families import Family
from immo.models.features import HashedImage


@dataclass(frozen=True, slots=True)
class Context:
    """Token ids, the images that their placeholders stand for, and the text that they begin with."""

    ids: tuple[int, ...]
    images: tuple[HashedImage, ...] = ()
    text: str = ""

    def key(self, family: Family) -> tuple[int, ...]:
        """The ids with each image's identity in its first placeholder: equal prefixes have equal states."""
        if not self.images:
            return self.ids
        key = list(self.ids)
        placeholders = [at for at, token in enumerate(key) if token == family.image_token_id]
        for at, hashed in zip(placeholders[:: family.tokens_per_image], self.images, strict=False):
            key[at] = -int(hashed.digest, 16)
        return tuple(key)


def common_length(keys: Sequence[tuple[int, ...]]) -> int:
    return len(os.path.commonprefix(keys))  # noqa: RUF071


def to_device(values: Any, device: torch.device) -> Tensor:
    """From pinned memory: a plain copy to a GPU waits for all the work that is queued there."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Right-padded ids, and a mask that comes from the lengths: the pad token may be the end token."""
    width = max(map(len, rows))
    ids_BT = to_device([[*row, *[0] * (width - len(row))] for row in rows], device)
    lengths_B1 = to_device([[len(row)] for row in rows], device)
    return ids_BT, torch.arange(width, device=device) < lengths_B1


def restricted_logprobs(
    logits_NV: Tensor, temperatures: Sequence[float], allowed: Sequence[Sequence[int]]
) -> Tensor:
    """The distribution that is sampled from, and therefore the one that is scored. Greedy counts as 1."""
    if any(temperature not in (0.0, 1.0) for temperature in temperatures):
        logits_NV = logits_NV / to_device([[t or 1.0] for t in temperatures], logits_NV.device)
    pairs = [(row, token) for row, tokens in enumerate(allowed) for token in tokens]
    if pairs:
        rows, tokens = map(list, zip(*pairs, strict=True))
        banned_NV = torch.zeros_like(logits_NV, dtype=torch.bool)
        banned_NV[sorted(set(rows))] = True
        banned_NV[rows, tokens] = False
        logits_NV = logits_NV.masked_fill(banned_NV, -torch.inf)
    return logits_NV.log_softmax(-1)


def is_out_of_memory(error: RuntimeError) -> bool:
    words = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in words or "allocate memory" in words
