"""A batch whose rows are lists of slots in a pool. No states are copied, and prompts are not padded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from immo.models.attention import attend_without_repeating
from immo.models.base import Base
from immo.models.families import EncoderDecoder
from immo.models.inputs import Context, common_length, to_device
from immo.models.paged.attention import Paging
from immo.models.paged.pool import NO_SLOTS, SlotCache, Slots, pool_of
from immo.models.paged.stepper import Stepper, hidden_states, table_of
from immo.models.prefixes import Key
from immo.utils.terminal import say

# On a CPU, contiguous states are faster, and steps past a reply's end are not free.
DEVICES = ("cuda",)
_PREFILL_TOKENS = 8192


def can_page(base: Base) -> bool:
    """Whether every layer attends to every token, through our attention, and the device has its kernel."""
    family, text = base.family, base.family.text_config
    # Other rotations depend on the longest row, which they read back from the device.
    rope = (getattr(text, "rope_parameters", None) or {}).get("rope_type", "default")
    return (
        family.device.type in DEVICES
        and base.states == "uniform"
        and not isinstance(family, EncoderDecoder)
        and not getattr(text, "sliding_window", None)
        and rope in ("default", "linear", "llama3", "yarn")
        and type(family.language_model).__module__.startswith("transformers.models.")
        and attend_without_repeating(text)
        and _kernel_runs(base)
    )


def _kernel_runs(base: Base) -> bool:
    """Triton is missing on Windows, needs a C compiler, and leaves out old cards."""
    family, empty_0HD = base.family, pool_of(base).states[0]
    states_1HD = empty_0HD.new_zeros(1, *empty_0HD.shape[1:])
    query_1H1D = states_1HD.new_zeros(1, family.text_config.num_attention_heads, 1, states_1HD.shape[2])
    table_1W, starts, zero = (to_device(values, family.device) for values in ([[0] * 16], [0, 1], [0]))
    key_1H1D = torch.zeros_like(states_1HD)[:, :, None]
    try:
        Paging([states_1HD] * 2, table_1W, starts, zero, zero, 1).attend(
            0, query_1H1D, key_1H1D, key_1H1D, 1.0
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        say(f"{family.settings.label} decodes without CUDA graphs, which is slower. Triton failed: {cause}")
        return False
    return True


@dataclass(slots=True)
class _Prompt:
    """known: how many of its tokens have states already, or get them from a prompt before it."""

    context: Context
    known: int
    slots: Slots


@dataclass(slots=True)
class _Row:
    key: Key
    slots: Slots
    length: int


class PagedBatch:
    admits_midway = True
    steps_per_read = 8

    def __init__(self, base: Base, cache: SlotCache, stepper: Stepper) -> None:
        self._base, self._family, self._cache, self._stepper = base, base.family, cache, stepper
        self._rows: list[_Row] = []
        self._placed = False

    def admit(self, contexts: Sequence[Context], room: int) -> Tensor:
        keys = [context.key(self._family) for context in contexts]
        prompts, before = {}, None
        for key, context in sorted(dict(zip(keys, contexts, strict=True)).items()):
            # The last token is always run, for its logits.
            cached = self._cache.longest(key[:-1])
            shared = common_length([key[:-1], before]) if before else 0
            prompts[key], before = _Prompt(context, max(len(cached), shared), cached), key

        count = sum(len(key) - prompt.known for key, prompt in prompts.items()) + room * len(keys)
        live = [row.slots for row in self._rows] + [prompt.slots for prompt in prompts.values()]
        free = self._cache.allocate(count, live)
        previous = NO_SLOTS
        for key, prompt in prompts.items():
            known = prompt.slots if len(prompt.slots) == prompt.known else previous[: prompt.known]
            own, free = free[: len(key) - prompt.known], free[len(key) - prompt.known :]
            prompt.slots = previous = np.concatenate([known, own])
        for key, own in zip(keys, free.reshape(len(keys), room), strict=True):
            self._rows.append(_Row(key, np.concatenate([prompts[key].slots, own]), len(key)))
        self._placed = False

        logits_PV = torch.cat([self._prefill(group) for group in _passes(list(prompts.values()))])
        places = {key: place for place, key in enumerate(prompts)}
        return logits_PV[to_device([places[key] for key in keys], self._family.device)]

    def keep(self, order: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        for index in sorted(set(range(len(self._rows))) - set(order)):
            row = self._rows[index]
            key = (*row.key, *replies[index])[: min(row.length, len(row.slots))]
            self._cache.store(key, row.slots[: len(key)])
        self._rows, self._placed = [self._rows[index] for index in order], False

    def step(self, tokens_B: Tensor) -> Tensor:
        rows = self._rows
        if not self._placed:
            self._stepper.place(
                [row.slots for row in rows], [row.length for row in rows], self.steps_per_read
            )
            self._placed = True
        for row in rows:
            row.length += 1
        return self._stepper.step(tokens_B)

    def _prefill(self, prompts: Sequence[_Prompt]) -> Tensor:
        """The logits after each prompt."""
        model, device = self._family.language_model, self._family.device
        lengths = [len(prompt.slots) - prompt.known for prompt in prompts]
        starts = to_device([0, *accumulate(lengths)], device)
        positions_N = to_device(np.concatenate([np.arange(p.known, len(p.slots)) for p in prompts]), device)
        slots_N = to_device(np.concatenate([p.slots[p.known :] for p in prompts]), device)
        # Triton compiles again for a width that 16 does not divide.
        width = max(len(prompt.slots) for prompt in prompts) // 16 * 16 + 16
        table_RW = to_device(table_of([prompt.slots for prompt in prompts], len(prompts), width), device)
        paging = Paging(self._cache.pool.states, table_RW, starts, positions_N, slots_N, max(lengths))
        hidden_ND = hidden_states(model.get_decoder(), self._embed(prompts), positions_N, paging)
        return torch.as_tensor(model.get_output_embeddings()(hidden_ND[starts[1:] - 1]).float())

    def _embed(self, prompts: Sequence[_Prompt]) -> Tensor:
        """As `Family.embed`, but the host finds the placeholders. Images in known parts are skipped."""
        family, token = self._family, self._family.image_token_id
        pieces = [prompt.context.ids[prompt.known :] for prompt in prompts]
        images = [
            p.context.images if token in piece else () for p, piece in zip(prompts, pieces, strict=True)
        ]
        ids: list[int] = []
        places, features = [], []
        for prompt, piece, whole_ND in zip(prompts, pieces, self._base.features.of(images), strict=True):
            if whole_ND is not None:
                found = [at for at, each in enumerate(piece, len(ids)) if each == token]
                features.append(whole_ND[prompt.context.ids[: prompt.known].count(token) :][: len(found)])
                places += found[: len(features[-1])]
            ids += piece
        for at in places:
            ids[at] = 0  # The placeholder may have no embedding.
        embeds_ND: Tensor = family.language_model.get_input_embeddings()(to_device(ids, family.device))
        if places:
            embeds_ND.index_copy_(0, to_device(places, family.device), torch.cat(features).to(embeds_ND))
        return embeds_ND


def _passes(prompts: Sequence[_Prompt]) -> Iterator[list[_Prompt]]:
    group: list[_Prompt] = []
    tokens = 0
    for prompt in prompts:
        if group and tokens + len(prompt.slots) - prompt.known > _PREFILL_TOKENS:
            yield group
            group, tokens = [], 0
        group.append(prompt)
        tokens += len(prompt.slots) - prompt.known
    yield group
