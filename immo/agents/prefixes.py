"""Keys and values of earlier prompts, found again by the longest common prefix of ids."""

from bisect import bisect_left

from torch import Tensor

from immo.agents.inputs import common_length
from immo.agents.lru import TensorLru

Key = tuple[int, ...]


class PrefixCache:
    """States are [2 * layers, heads, tokens, head width]."""

    def __init__(self, megabytes: int) -> None:
        self._megabytes = megabytes
        self.clear()

    def clear(self) -> None:
        self._states: TensorLru[Key] = TensorLru(self._megabytes)
        self._sorted: list[Key] = []

    def longest(self, key: Key) -> Tensor | None:
        # In sorted order, the longest common prefix is with a neighbour.
        at = bisect_left(self._sorted, key)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        length, best = max(((common_length([key, other]), other) for other in neighbours), default=(0, ()))
        states = self._states.get(best) if length else None
        return None if states is None else states[:, :, :length]

    def store(self, key: Key, states: Tensor) -> None:
        if states.nbytes > self._states.budget:
            return
        at = bisect_left(self._sorted, key)
        if at < len(self._sorted) and self._sorted[at][: len(key)] == key:
            return
        if at and key[: len(self._sorted[at - 1])] == self._sorted[at - 1]:
            at -= 1
            self._states.discard(self._sorted.pop(at))
        self._sorted.insert(at, key)
        for evicted in self._states.put(key, states.clone()):
            del self._sorted[bisect_left(self._sorted, evicted)]
