"""A base's keys and values, one token to a slot. Rows that begin alike name the same slots."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from immo.models.base import Base
from immo.models.families import Family
from immo.models.inputs import common_length
from immo.models.prefixes import Key

Slots = NDArray[np.int64]

NO_SLOTS: Slots = np.zeros(0, np.int64)
# Every prompt that is kept costs time whenever rows join a batch.
_MOST_PROMPTS = 2048

_pools: "WeakKeyDictionary[Base, Pool]" = WeakKeyDictionary()


def pool_of(base: Base) -> "Pool":
    if base not in _pools:
        _pools[base] = Pool(base.family)
    return _pools[base]


def release_pools() -> None:
    """For when memory has run out. A pool is otherwise kept, since CUDA graphs hold its addresses."""
    for pool in _pools.values():
        pool.release()


class Pool:
    """states: each layer's keys and then its values, as [slots, heads, head width].

    Slot 0 is no row's: padding writes there. version: changes when the states move.
    """

    def __init__(self, family: Family) -> None:
        text = family.text_config
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self._empty: Tensor = family.language_model.get_input_embeddings().weight.new_empty(0, heads, width)
        self._count = 2 * text.num_hidden_layers
        self.slot_bytes: int = self._count * heads * width * self._empty.itemsize
        self.caches: WeakSet[SlotCache] = WeakSet()
        self.version = 0
        self.release()

    def release(self) -> None:
        self.states: list[Tensor] = [self._empty] * self._count
        self.size, self.version = 0, self.version + 1
        for cache in self.caches:
            cache.clear()

    def grow(self, size: int) -> None:
        self.version += 1
        for index, old in enumerate(self.states):  # One at a time, so that the pool is never there twice.
            self.states[index] = old.new_zeros(size, *old.shape[1:])
            self.states[index][: self.size] = old[: self.size]
        self.size = size


class SlotCache:
    """The slots of one member's earlier prompts. A slot that no prompt or live row names is free."""

    def __init__(self, pool: Pool, megabytes: int) -> None:
        self.pool, self._budget = pool, max(megabytes, 0) * 2**20 // pool.slot_bytes
        self._weights_version = 0
        self.clear()
        pool.caches.add(self)

    def use_weights(self, version: int) -> None:
        """States hold only for the weights that they were computed with."""
        if version != self._weights_version:
            self._weights_version = version
            self.clear()

    def clear(self) -> None:
        self._prompts: dict[Key, Slots] = {}  # The oldest first.
        self._sorted: list[Key] = []

    def longest(self, key: Key) -> Slots:
        # In sorted order, the longest common prefix is with a neighbour.
        at = bisect_left(self._sorted, key)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        length, best = max(((common_length([key, other]), other) for other in neighbours), default=(0, ()))
        return self._prompts[best][:length] if length else NO_SLOTS

    def store(self, key: Key, slots: Slots) -> None:
        if not self._budget:
            return
        at = bisect_left(self._sorted, key)
        for other in self._sorted[max(at - 1, 0) : at + 1]:
            if key[: len(other)] == other:
                self._forget(other)
        self._prompts[key] = slots
        insort(self._sorted, key)

    def allocate(self, count: int, live: Sequence[Slots]) -> Slots:
        """Free slots. Old prompts go until the member is within its budget, and then the pool grows.

        What goes does not depend on the pool's size, so a resumed run repeats the same arithmetic.
        """
        pool = self.pool
        self._evict(self._budget - count, live)
        others = [slots for cache in pool.caches if cache is not self for slots in cache._prompts.values()]
        is_free = np.ones(max(pool.size, 1), bool)
        is_free[np.concatenate([[0], *others])] = False
        allowed = int((~is_free).sum()) + self._budget
        is_free[np.concatenate([NO_SLOTS, *live, *self._prompts.values()])] = False
        free = np.flatnonzero(is_free)
        if len(free) < count:
            needed = len(is_free) + count - len(free)
            pool.grow(min(2 * needed, allowed) if needed <= allowed else needed + needed // 8)
            free = np.concatenate([free, np.arange(len(is_free), pool.size)])
        return free[:count]

    def _evict(self, room: int, live: Sequence[Slots]) -> None:
        newest_first = list(reversed(self._prompts))
        # Each slot counts toward the newest that names it. Live rows are the newest of all.
        owner = np.full(self.pool.size, len(newest_first) + 1)
        for age, slots in zip(range(len(newest_first), 0, -1), self._prompts.values(), strict=True):
            owner[slots] = age
        owner[np.concatenate([NO_SLOTS, *live])] = 0
        held = np.bincount(owner, minlength=len(newest_first) + 1).cumsum()[1 : len(newest_first) + 1]
        for key in newest_first[min(int((held <= room).sum()), _MOST_PROMPTS) :]:
            self._forget(key)

    def _forget(self, key: Key) -> None:
        del self._prompts[key], self._sorted[bisect_left(self._sorted, key)]
