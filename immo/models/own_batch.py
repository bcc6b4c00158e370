"""A batch that is stepped through the model's own hooks for `generate`, over its own kind of cache.

Each prompt is read alone, so no padding can disturb it. The rows are then stacked, and step together, if
their caches are of kinds that are known to allow that. Otherwise each steps alone.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as caches

from immo.models.base import Base
from immo.models.inputs import Context
from immo.models.own_inputs import Inputs

_PER_TOKEN = {"attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"}
_STACKABLE = (
    caches.DynamicLayer,
    caches.LinearAttentionLayer,
    caches.LinearAttentionAndFullAttentionLayer,
    caches.DummyLayer,
)


class _Rows:
    """One row, or several stacked."""

    def __init__(self, base: Base, context: Context) -> None:
        self.ids_BT, self.inputs = base.own_inputs.of(context)
        model = base.family.model
        cached = "cache" in inspect.signature(model.forward).parameters
        self.inputs |= {"use_cache": cached}
        if cached and model._supports_default_dynamic_cache() and not model.config.is_encoder_decoder:
            self.inputs["cache"] = _new_cache(base.family.text_config)
        self.moving: set[str] = set()

    def advance(self, base: Base, first: bool) -> Tensor:
        model, before = base.family.model, dict(self.inputs)
        unread = None if first or not before["use_cache"] else 1
        inputs = model.prepare_inputs_for_generation(
            self.ids_BT, next_sequence_length=unread, is_first_iteration=first, **before
        )
        _, logits_BV, outputs = base.family.run((slice(None), -1), inputs)
        self.inputs = model._update_model_kwargs_for_generation(
            outputs, self.inputs, model.config.is_encoder_decoder
        )
        self.moving = {name for name, value in self.inputs.items() if value is not before.get(name)}
        return logits_BV

    @property
    def stackable(self) -> bool:
        layers = getattr(self.inputs.get("cache"), "layers", ())
        attending = [layer for layer in layers if isinstance(layer, caches.DynamicLayer)]
        return (
            bool(layers)
            and self.moving <= _PER_TOKEN
            and all(type(layer) in _STACKABLE for layer in layers)
            and all(caches.DynamicLayer.get_seq_length(a) == self.ids_BT.shape[1] for a in attending)
            and ("position_ids" in self.inputs or not attending)
        )

    def keep(self, order: Sequence[int]) -> None:
        rows = torch.tensor(order, device=self.ids_BT.device)
        self.ids_BT = self.ids_BT[rows]
        self.inputs["cache"].reorder_cache(rows)
        self.inputs |= {name: self.inputs[name][..., rows, :] for name in self.inputs.keys() & _PER_TOKEN}


class OwnBatch:
    admits_midway = False
    steps_per_read = 1

    def __init__(self, base: Base) -> None:
        self._base = base
        self._parts: list[_Rows] = []
        self._first = Context(())

    def admit(self, contexts: Sequence[Context], room: int) -> Tensor:
        distinct = {context: _Rows(self._base, context) for context in dict.fromkeys(contexts)}
        logits = {context: rows.advance(self._base, first=True) for context, rows in distinct.items()}
        self._parts, self._first = [distinct[context] for context in contexts], contexts[0]
        if len(contexts) > 1 and all(rows.stackable for rows in distinct.values()):
            self._parts = [_stacked(self._parts)]
        else:
            self._parts = [copy.deepcopy(r) if r in self._parts[:i] else r for i, r in enumerate(self._parts)]
        return torch.cat([logits[context] for context in contexts])

    def keep(self, order: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        if order and len(self._parts[0].ids_BT) > 1:
            self._parts[0].keep(order)
        else:
            self._parts = [self._parts[index] for index in order]

    def step(self, tokens_B: Tensor) -> Tensor:
        for rows, new_B1 in zip(self._parts, tokens_B[:, None].chunk(len(self._parts)), strict=True):
            rows.ids_BT = torch.cat([rows.ids_BT, new_B1], 1)
        ids = self._parts[0].ids_BT[0]
        if len(ids) == self._base.family.rope_limit + 1:  # Such a row is alone, and its states are now stale.
            return self.admit([replace(self._first, ids=tuple(ids.tolist()))], 0)
        return torch.cat([rows.advance(self._base, first=False) for rows in self._parts])


def _new_cache(text_config: Any) -> Any:
    """A window is kept by the mask. The cache holds every token, so that all layers pad alike."""
    cache = caches.DynamicCache(config=text_config)
    for index, kind in enumerate(caches.get_layer_types_and_kwargs(text_config)[0]):
        if kind == "sliding_attention":
            cache.layers[index] = caches.DynamicLayer()
    return cache


def _stacked(parts: Sequence[_Rows]) -> _Rows:
    """Takes over the longest row, whose counters fit the padded width."""
    longest = max(parts, key=lambda rows: rows.ids_BT.shape[1])
    cache = longest.inputs["cache"]
    for index, layer in enumerate(cache.layers):
        layers = [rows.inputs["cache"].layers[index] for rows in parts]
        if isinstance(layer, caches.DynamicLayer):
            layer.keys = _padded_left([each.keys for each in layers], tokens=-2, rows=0)
            layer.values = _padded_left([each.values for each in layers], tokens=-2, rows=0)
        for kind in (
            ("conv_states", "recurrent_states") if isinstance(layer, caches.LinearAttentionLayer) else ()
        ):
            for key, state in getattr(layer, kind).items():
                if state is not None:
                    getattr(layer, kind)[key] = torch.cat([getattr(each, kind)[key] for each in layers])
    names = _PER_TOKEN.intersection(*(rows.inputs for rows in parts))
    inputs: Inputs = {name: _padded_left([rows.inputs[name] for rows in parts], -1, -2) for name in names}
    longest.ids_BT = _padded_left([rows.ids_BT for rows in parts], tokens=-1, rows=0)
    longest.inputs = inputs | {"cache": cache, "use_cache": True}
    return longest


def _padded_left(tensors: Sequence[Tensor], tokens: int, rows: int) -> Tensor:
    """`tokens` and `rows` are the dimensions that are padded and joined."""
    width, later = max(tensor.shape[tokens] for tensor in tensors), (0, 0) * (-tokens - 1)
    return torch.cat(
        [torch.nn.functional.pad(t, (*later, width - t.shape[tokens], 0)) for t in tensors], rows
    )
