"""A batch of a decoder-only model, over key-value states that are computed once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from immo.models.base import Base
from immo.models.inputs import Context, common_length, padded, to_device
from immo.models.prefixes import PrefixCache

_SHORTEST_SHARED_PREFIX = 8
_PREFILL_TOKENS = 2048
_PADDING_SLACK = 64

Pieces = Sequence[Tensor]


class _ReservedLayer(DynamicLayer):  # type: ignore[misc]
    """Writes into room set aside beforehand, where DynamicLayer copies all its states at every token."""

    def __init__(self, keys_BHTD: Tensor, values_BHTD: Tensor, filled: int) -> None:
        super().__init__()
        self._room = keys_BHTD, values_BHTD
        self.keys, self.values = (room[:, :, :filled] for room in self._room)
        self.device, self.is_initialized = keys_BHTD.device, True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values


class _States:
    """Rows' states side by side, padded on the left so that all end at `cursor`, with room after it."""

    def __init__(self, rows: Sequence[Pieces], room: int) -> None:
        self.cursor = max(map(_tokens_in, rows))
        self.starts = [self.cursor - _tokens_in(row) for row in rows]
        like = next(piece for row in rows for piece in row)
        layers, heads, _, width = like.shape
        self.all_LBHTD = like.new_empty(layers, len(rows), heads, self.cursor + room, width)
        for index, (row, at) in enumerate(zip(rows, self.starts, strict=True)):
            self.all_LBHTD[:, index, :, :at] = 0
            for piece in row:
                self.all_LBHTD[:, index, :, at : at + piece.shape[2]] = piece
                at += piece.shape[2]

    def row(self, index: int, length: int | None = None) -> Tensor:
        start = self.starts[index]
        return self.all_LBHTD[:, index, :, start : self.cursor if length is None else start + length]

    def extend(self, tokens: int) -> dict[str, Any]:
        """The model's inputs for appending this many tokens to every row."""
        live, device = self.all_LBHTD[:, : len(self.starts)], self.all_LBHTD.device
        layers = [_ReservedLayer(live[i], live[i + 1], self.cursor) for i in range(0, len(live), 2)]
        self.cursor += tokens
        starts_B1 = to_device(self.starts, device)[:, None]
        positions_BT = torch.arange(self.cursor, device=device) - starts_B1
        return {
            "cache": Cache(layers=layers),
            "attention_mask": positions_BT >= 0,
            "position_ids": positions_BT[:, -tokens:],
        }

    def keep(self, order: Sequence[int]) -> None:
        for to, source in enumerate(order):
            if to != source:
                self.all_LBHTD[:, to, :, : self.cursor] = self.all_LBHTD[:, source, :, : self.cursor]
        self.starts = [self.starts[source] for source in order]


class KvBatch:
    admits_midway = True
    steps_per_read = 1

    def __init__(self, base: Base, prefixes: PrefixCache) -> None:
        self._base, self._family, self._prefixes = base, base.family, prefixes
        self._states: _States | None = None
        self._keys: list[tuple[int, ...]] = []

    def admit(self, contexts: Sequence[Context], room: int) -> Tensor:
        keys = [context.key(self._family) for context in contexts]
        distinct = dict(zip(keys, contexts, strict=True))
        shared = min(common_length(keys), min(map(len, keys)) - 1)
        known = self._prefixes.longest(keys[0][:shared])
        if len(distinct) > 1 and shared - _tokens_in(known) >= _SHORTEST_SHARED_PREFIX:
            [(opening, _)] = self._prefill([(contexts[0], known, shared)])
            self._prefixes.store(keys[0][:shared], opening)

        # The last token is always run, for its logits.
        work = [(context, self._prefixes.longest(key[:-1]), len(key)) for key, context in distinct.items()]
        done = dict(zip(distinct, self._prefill(work), strict=True))
        earlier = [[self._states.row(index)] for index in range(len(self._keys))] if self._states else []
        self._states = _States(earlier + [[done[key][0]] for key in keys], room)
        self._keys += keys
        return torch.stack([done[key][1] for key in keys])

    def keep(self, order: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        assert self._states
        for index in sorted(set(range(len(self._keys))) - set(order)):
            states = self._states.row(index)
            self._prefixes.store((*self._keys[index], *replies[index])[: states.shape[2]], states)
        self._states.keep(order)
        self._keys = [self._keys[index] for index in order]

    def step(self, tokens_B: Tensor) -> Tensor:
        assert self._states
        embeds_B1D = self._family.embed(tokens_B[:, None], ())
        return self._family.forward((slice(None), -1), inputs_embeds=embeds_B1D, **self._states.extend(1))[1]

    def _prefill(self, work: Sequence[tuple[Context, Pieces, int]]) -> list[tuple[Tensor, Tensor]]:
        """For each (context, known states, end): the states up to `end`, and the logits there."""
        begins = [_tokens_in(known) for _, known, _ in work]
        lengths = [end - begin for (_, _, end), begin in zip(work, begins, strict=True)]
        results: dict[int, tuple[Tensor, Tensor]] = {}
        for group in _groups_of_like_length(lengths):
            contexts, knowns, ends = zip(*(work[index] for index in group), strict=True)
            embeds_BTD = self._embed(contexts, [begins[index] for index in group], ends)
            at = (list(range(len(group))), [lengths[index] - 1 for index in group])
            if not any(knowns):
                cache = DynamicCache()
                logits_BV = self._family.forward(at, inputs_embeds=embeds_BTD, cache=cache)[1]
                all_LBHTD = torch.stack([t for layer in cache.layers for t in (layer.keys, layer.values)])
                rows = [all_LBHTD[:, row, :, :end] for row, end in enumerate(ends)]
            else:
                states = _States(knowns, embeds_BTD.shape[1])
                inputs = states.extend(embeds_BTD.shape[1])
                inputs["position_ids"] = inputs["position_ids"].clamp(max=max(ends) - 1)
                logits_BV = self._family.forward(at, inputs_embeds=embeds_BTD, **inputs)[1]
                rows = [states.row(row, end) for row, end in enumerate(ends)]
            results |= zip(group, zip(rows, logits_BV, strict=True), strict=True)
        return [results[index] for index in range(len(work))]

    def _embed(self, contexts: Sequence[Context], begins: Sequence[int], ends: Sequence[int]) -> Tensor:
        """Embeds each context from its begin to its end. An image that lies before that is not looked at."""
        token = self._family.image_token_id
        pieces = [context.ids[begin:end] for context, begin, end in zip(contexts, begins, ends, strict=True)]
        images = [c.images if token in piece else () for c, piece in zip(contexts, pieces, strict=True)]
        features = [
            None if whole is None else whole[context.ids[:begin].count(token) :][: piece.count(token)]
            for whole, context, begin, piece in zip(
                self._base.features.of(images), contexts, begins, pieces, strict=True
            )
        ]
        return self._family.embed(padded(pieces, self._family.device)[0], features)


def _tokens_in(pieces: Pieces) -> int:
    return sum(piece.shape[2] for piece in pieces)


def _groups_of_like_length(lengths: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        with_padding = lengths[groups[-1][0]] * (len(groups[-1]) + 1) if groups else 0
        if not groups or with_padding > min(_PREFILL_TOKENS, 1.1 * (real + lengths[index]) + _PADDING_SLACK):
            groups.append([])
            real = 0
        groups[-1].append(index)
        real += lengths[index]
    return groups
