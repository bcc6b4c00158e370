"""Keys and values of earlier prompts, found again by the longest common prefix of ids."""

from bisect import bisect_left, insort

from torch import Tensor

from immo.agents.inputs import common_length
from immo.agents.lru import TensorLru

Key = tuple[int, ...]


class PrefixCache:
    """States are [2 * layers, heads, tokens, head width].

    They are held in blocks, each under the ids up to its end, so prompts that begin alike share memory.
    A prompt's blocks are used from last to first, so none is evicted before those that continue it.
    """

    def __init__(self, megabytes: int, block_tokens: int = 64) -> None:
        self._megabytes, self._block_tokens = megabytes, block_tokens
        self.clear()

    def clear(self) -> None:
        self._blocks: TensorLru[Key] = TensorLru(self._megabytes)
        self._sorted: list[Key] = []

    def longest(self, key: Key) -> list[Tensor]:
        """The known states, in pieces to be joined along the tokens."""
        # In sorted order, the longest common prefix is with a neighbour.
        at = bisect_left(self._sorted, key)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        length, best = max(((common_length([key, other]), other) for other in neighbours), default=(0, ()))
        pieces = []
        for start in reversed(range(0, length, self._block_tokens)):
            block = self._blocks.get(best[: start + self._block_tokens])
            assert block is not None
            pieces.append(block[:, :, : length - start])
        return pieces[::-1]

    def store(self, key: Key, states: Tensor) -> None:
        at = bisect_left(self._sorted, key)
        if not self._blocks.budget or (at < len(self._sorted) and self._sorted[at][: len(key)] == key):
            return
        before = self._sorted[at - 1] if at else ()
        if len(before) % self._block_tokens and key[: len(before)] == before:
            self._blocks.discard(self._sorted.pop(at - 1))
        for start in reversed(range(0, len(key), self._block_tokens)):
            end = start + self._block_tokens
            if self._blocks.get(key[:end]) is None:
                insort(self._sorted, key[:end])
                for evicted in self._blocks.put(key[:end], states[:, :, start:end].clone()):
                    del self._sorted[bisect_left(self._sorted, evicted)]
