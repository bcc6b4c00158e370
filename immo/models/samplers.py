"""A sampler turns prompt ids and images into reply ids and log-probabilities, under the given weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from immo.config.members import MemberSettings
from immo.models.base import Base
from immo.models.decoder import Decoder
from immo.models.decoding import Row


@dataclass(frozen=True, slots=True)
class Weights:
    """The learner's weights as they are now: its adapter, if it has one, and the parameters that train."""

    adapter: str | None
    version: int
    parameters: Mapping[str, nn.Parameter] = field(compare=False)


class Sampler(Protocol):
    def complete(self, rows: Sequence[Row], weights: Weights) -> None:
        """Fill in every row. Nothing that was computed with other weights may be used."""


class OwnSampler:
    """Our decoder: on the learner's model or, with `sampler_dtype`, on a copy in that precision."""

    def __init__(
        self, name: str, settings: MemberSettings, learner: Base, seed: int, stored: Path | None
    ) -> None:
        dtype = getattr(torch, settings.sampler_dtype) if settings.sampler_dtype else None
        self.has_copy = dtype not in (None, learner.family.model.dtype)
        self.base = Base.open(settings, seed, stored, dtype) if self.has_copy else learner
        self.decoder = Decoder(name, self.base, settings.batch_size, settings.kv_cache_mb)
        self._lora = settings.lora
        self._adapter: str | None = None
        self._copied: Weights | None = None

    def complete(self, rows: Sequence[Row], weights: Weights) -> None:
        if self.has_copy and weights != self._copied:
            self._copy(weights)
        self.base.use(self._adapter if self.has_copy else weights.adapter)
        self.base.family.set_training(False)
        self.decoder.use_weights(weights.version)
        self.decoder.complete(rows)

    @torch.no_grad()
    def _copy(self, weights: Weights) -> None:
        if self._lora and weights.adapter and not self._adapter:
            self._adapter = self.base.add_adapter(self._lora, 0, None, weights.parameters)
        model = self.base.family.model
        own = self.base.adapter_parameters(self._adapter) if self._adapter else dict(model.named_parameters())
        for name, parameter in weights.parameters.items():
            own[name].copy_(parameter)
        self._copied = weights
