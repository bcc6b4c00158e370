"""One token for every row, in a few fixed shapes. On a GPU each shape is replayed as a CUDA graph."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from immo.models.base import Base
from immo.models.inputs import to_device
from immo.models.paged.attention import Paging
from immo.models.paged.pool import Slots, pool_of

_FEWEST_ROWS = 16
_ROWS_APART = 64
_NARROWEST_TABLE = 1024


def table_of(rows: Sequence[Slots], height: int, width: int) -> Slots:
    table = np.zeros((height, width), np.int64)
    for index, slots in enumerate(rows):
        table[index, : len(slots)] = slots
    return table


def hidden_states(decoder: Any, embeds_ND: Tensor, positions_N: Tensor, paging: Paging) -> Tensor:
    # transformers passes a mask of four dimensions on as it is, and makes none of its own.
    unused_mask = embeds_ND.new_empty(1, 1, 0, 0)
    outputs = decoder(
        inputs_embeds=embeds_ND[None],
        position_ids=positions_N[None],
        attention_mask=unused_mask,
        use_cache=False,
        paging=paging,
    )
    return torch.as_tensor(outputs.last_hidden_state[0])


def step_logits(
    model: Any, states: list[Tensor], table_RW: Tensor, tokens_R: Tensor, positions_R: Tensor, last: int
) -> Tensor:
    """It reads nothing back, so it can be captured or compiled whole. last: the model's last position."""
    starts = torch.arange(len(tokens_R) + 1, device=tokens_R.device)
    slots_R = table_RW.gather(1, positions_R[:, None])[:, 0]
    paging = Paging(states, table_RW, starts, positions_R, slots_R, 1)
    embeds_RD = model.get_input_embeddings()(tokens_R)
    hidden_RD = hidden_states(model.get_decoder(), embeds_RD, positions_R.clamp(max=last), paging)
    return torch.as_tensor(model.get_output_embeddings()(hidden_RD).float())


class Stepper:
    """One member's. Its graphs read the weights where they lie, so they follow training."""

    def __init__(self, base: Base) -> None:
        self._base, self._pool, self._device = base, pool_of(base), base.family.device
        self._table_RW = torch.zeros(0, 0, dtype=torch.long)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._captured_for: object = None
        self.uses_graphs = self._device.type == "cuda"

    def place(self, rows: Sequence[Slots], positions: Sequence[int], overrun: int) -> None:
        """positions: of each row's next token. A row may take `overrun` steps past its last slot."""
        self._count = len(rows)
        self._height = _FEWEST_ROWS if len(rows) <= _FEWEST_ROWS else _rounded_up(len(rows), _ROWS_APART)
        width = _rounded_up(max(map(len, rows)) + overrun, _NARROWEST_TABLE)
        if self._height > len(self._table_RW) or width > self._table_RW.shape[1]:
            height, width = max(self._height, len(self._table_RW)), max(width, self._table_RW.shape[1])
            self._table_RW = torch.zeros(height, width, dtype=torch.long, device=self._device)
            self._tokens_R, self._positions_R = (self._table_RW.new_zeros(height) for _ in range(2))
        table = table_of(rows, self._height, self._table_RW.shape[1])
        self._table_RW[: self._height] = to_device(table, self._device)
        padding = [0] * (self._height - len(rows))
        self._positions_R[: self._height] = to_device([*positions, *padding], self._device)

    def step(self, tokens_B: Tensor) -> Tensor:
        """The logits hold until the next step."""
        self._tokens_R[: self._count] = tokens_B
        logits_RV = self._replay() if self.uses_graphs else self._logits()
        self._positions_R[: self._count] += 1
        return logits_RV[: self._count]

    def _logits(self) -> Tensor:
        family, inputs = self._base.family, (self._table_RW, self._tokens_R, self._positions_R)
        table_RW, tokens_R, positions_R = (tensor[: self._height] for tensor in inputs)
        last = family.text_config.max_position_embeddings - 1
        return step_logits(family.language_model, self._pool.states, table_RW, tokens_R, positions_R, last)

    def _replay(self) -> Tensor:
        if (now := (self._pool.version, self._table_RW.shape, self._base._active)) != self._captured_for:
            self._graphs, self._captured_for = {}, now
        with torch.cuda.device(self._device):
            if self._height not in self._graphs:
                self._graphs[self._height] = self._capture()
            graph, logits_RV = self._graphs[self._height]
            graph.replay()
        return logits_RV

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        stream, graph = _capture_stream(self._device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._logits()  # Kernels and workspaces cannot be set up during a capture.
        memory = next((other.pool() for other, _ in self._graphs.values()), None)
        # Other threads may use the GPU meanwhile.
        with _no_collection(), torch.cuda.graph(graph, memory, stream, "thread_local"):
            return graph, self._logits()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an unloaded member's graphs would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
