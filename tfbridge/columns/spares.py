"""Fresh pages cost more to touch than most batches cost to fill, so large blocks are used again."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

LINE_BYTES, _PAGE_BYTES = 64, 4096
_lines = cycle(range(LINE_BYTES, _PAGE_BYTES, LINE_BYTES))


def next_stagger() -> int:
    """Where in its page a block starts. Columns that are filled side by side would otherwise
    compete for the same few lines of the processor's cache."""
    return next(_lines)


class Block:
    """Memory that is free once nothing refers to any part of what it lent."""

    def __init__(self, content: memoryview) -> None:
        self._content, self.capacity = content, len(content)
        self._user: Callable[[], object] = lambda: None

    @staticmethod
    def on_heap(capacity: int) -> Block:
        room = np.empty(capacity + _PAGE_BYTES, np.uint8)
        return Block(room[(next_stagger() - room.ctypes.data) % _PAGE_BYTES :][:capacity].data)

    def lend(self, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        # Every view of this refers to it, and not to the block, because a memoryview lies between.
        array = np.frombuffer(self._content, dtype, count)
        self._user = weakref.ref(array)
        return array

    def is_free(self) -> bool:
        return self._user() is None

    def is_expected(self) -> bool:
        """Whether someone will still ask for it, so that it must stay known."""
        return False

    def is_spent(self) -> bool:
        """Whether it will never be free."""
        return False


Kind = TypeVar("Kind", bound=Block)


class Spares(Generic[Kind]):
    """Knows up to `most` blocks. One that is forgotten lasts for as long as it is in use."""

    def __init__(self, make: Callable[[int], Kind], most: int) -> None:
        self._make, self._most = make, most
        self._lock = threading.Lock()
        self._known: list[Kind] = []  # the latest to be lent is last
        self._most_in_use = 0

    def lend(self, count: int, dtype: np.dtype[Any], arrays: int = 1) -> list[NDArray[Any]]:
        capacity = _capacity_for(count * dtype.itemsize)
        with self._lock:
            free = (b for b in reversed(self._known) if b.capacity == capacity and b.is_free())
            lent = []
            for block in [*islice(free, arrays)]:
                self._known.remove(block)
                self._known.append(block)
                lent.append(block.lend(count, dtype))
            while len(lent) < arrays:
                self._make_room(capacity)
                self._known.append(block := self._make(capacity))
                lent.append(block.lend(count, dtype))
            return lent

    def _make_room(self, capacity: int) -> None:
        known = self._known = [block for block in self._known if not block.is_spent()]
        free = [block for block in known if block.is_free()]
        spare = sum(block.capacity for block in free)
        in_use = capacity + sum(block.capacity for block in known) - spare
        self._most_in_use = max(self._most_in_use, in_use)
        # Where sizes vary, spares of every size would pile up.
        while spare > self._most_in_use:
            spare -= free[0].capacity
            known.remove(free.pop(0))
        if (excess := len(known) + 1 - self._most) > 0:
            for block in [one for one in known if not one.is_expected()][:excess]:
                known.remove(block)


def _capacity_for(size: int) -> int:
    """Rounded up by at most an eighth, so that a block fits batches of nearly its size."""
    grain = 1 << (size.bit_length() - 4)
    return -(-size // grain) * grain
