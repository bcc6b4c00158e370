from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from torch import Tensor

K = TypeVar("K", bound=Hashable)


class TensorLru(Generic[K]):
    """Tensors within a budget of memory. The least recently used go first."""

    def __init__(self, megabytes: int) -> None:
        self.budget = megabytes * 2**20
        self.size = 0
        self._entries: OrderedDict[K, Tensor] = OrderedDict()

    def get(self, key: K) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: K, value: Tensor) -> list[K]:
        """Returns the keys that had to go, which may include this one."""
        self.discard(key)
        self._entries[key] = value
        self.size += value.nbytes
        evicted = []
        while self.size > self.budget and self._entries:
            evicted.append(next(iter(self._entries)))
            self.discard(evicted[-1])
        return evicted

    def discard(self, key: K) -> None:
        if key in self._entries:
            self.size -= self._entries.pop(key).nbytes
