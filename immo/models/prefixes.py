"""Keys and values of earlier prompts, found again by the longest common prefix of ids."""

from bisect import bisect_left, insort

from cachetools import LRUCache
from torch import Tensor

from immo.models.inputs import common_length

Key = tuple[int, ...]


class PrefixCache:
    """States are [2 * layers, heads, tokens, head width].

    They are held in blocks, each under the ids up to its end, so prompts that begin alike share memory.
    A prompt's blocks are used from last to first, so none is evicted before those that continue it.
    """

    def __init__(self, megabytes: int, block_tokens: int = 64) -> None:
        self._megabytes, self._block_tokens = megabytes, block_tokens
        self._weights_version = 0
        self.clear()

    def use_weights(self, version: int) -> None:
        """States hold only for the weights that they were computed with."""
        if version != self._weights_version:
            self._weights_version = version
            self.clear()

    def clear(self) -> None:
        self._blocks: LRUCache[Key, Tensor] = LRUCache(self._megabytes * 2**20, lambda block: block.nbytes)
        self._sorted: list[Key] = []

    def longest(self, key: Key) -> list[Tensor]:
        """The known states, in pieces to be joined along the tokens."""
        # In sorted order, the longest common prefix is with a neighbour.
        at = bisect_left(self._sorted, key)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        length, best = max(((common_length([key, other]), other) for other in neighbours), default=(0, ()))
        pieces = []
        for start in reversed(range(0, length, self._block_tokens)):
            pieces.append(self._blocks[best[: start + self._block_tokens]][:, :, : length - start])
        return pieces[::-1]

    def store(self, key: Key, states: Tensor) -> None:
        at = bisect_left(self._sorted, key)
        too_large = states[:, :, : self._block_tokens].nbytes > self._blocks.maxsize
        if too_large or (at < len(self._sorted) and self._sorted[at][: len(key)] == key):
            return
        before = self._sorted[at - 1] if at else ()
        if len(before) % self._block_tokens and key[: len(before)] == before:
            del self._blocks[self._sorted.pop(at - 1)]
        for start in reversed(range(0, len(key), self._block_tokens)):
            end = start + self._block_tokens
            if self._blocks.get(key[:end]) is None:
                block = states[:, :, start:end].clone()
                while self._blocks.currsize + block.nbytes > self._blocks.maxsize:
                    del self._sorted[bisect_left(self._sorted, self._blocks.popitem()[0])]
                self._blocks[key[:end]] = block
                insort(self._sorted, key[:end])
