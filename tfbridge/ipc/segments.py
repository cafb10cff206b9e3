"""Memory that a worker lends to the training process, and fills again once it is given back.

torch makes a shared file for each tensor, and its fresh pages cost several times what loading does.
Here the receiver opens a segment through /proc, and says when it has let go of each part
(`leases.py`). So nothing that can still be seen is ever overwritten.
"""

from __future__ import annotations

import os
import resource
import weakref
from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from numpy.typing import DTypeLike

from tfbridge import native
from tfbridge.columns.memory import LARGE_BYTES, Array, Memory, is_copied
from tfbridge.columns.spares import Block, Spares, next_stagger
from tfbridge.ipc.leases import HEADER_BYTES, IS_INHERITED, REDEEMED, RETURNED, Ticket

_MOST_SEGMENTS = 256
_SMALL_ROW_BYTES = 64


class _Segment(Block):
    def __init__(self, capacity: int) -> None:
        descriptor = os.memfd_create("tfbridge")
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.start = next_stagger()  # which leaves room for the header
        os.ftruncate(descriptor, self.start + capacity)
        mapped = native.map_file(descriptor, self.start + capacity, True)
        super().__init__(mapped[self.start :].data)
        self._name = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino
        self._issued, self._header = 0, mapped[:HEADER_BYTES].data.cast("q")
        self.address = mapped.ctypes.data

    def ticket(self, address: int, size: int) -> Ticket:
        self._issued += 1
        return Ticket(*self._name, address - self.address, size)

    def is_expected(self) -> bool:
        return self._header[REDEEMED] != self._issued

    def is_spent(self) -> bool:
        return bool(self._header[IS_INHERITED]) and not self.is_expected()

    def is_free(self) -> bool:
        is_back = self._header[RETURNED] == self._issued and not self._header[IS_INHERITED]
        return is_back and super().is_free()


class Segments(Spares[_Segment]):
    """A process's segments."""

    def __init__(self) -> None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # each takes a descriptor
        most = _MOST_SEGMENTS if allowed < 0 else min(allowed // 4, _MOST_SEGMENTS)
        super().__init__(_Segment, most)

    def bytes(self, size: int) -> Array | None:
        try:
            return self.lend(size, np.dtype(np.uint8))[0]
        except OSError:  # out of descriptors or of mappings
            return None

    def holds(self, address: int) -> bool:
        with self._lock:
            return self._find(address) is not None

    def ticket(self, address: int, size: int) -> Ticket | None:
        with self._lock:
            segment = self._find(address)
            return segment.ticket(address, size) if segment else None

    def _find(self, address: int) -> _Segment | None:
        for segment in self._known:
            if 0 <= address - segment.address - segment.start < segment.capacity:
                return segment
        return None


_by_process: dict[int, Segments | None] = {}


def own_segments() -> Segments | None:
    """None where the system cannot do this."""
    process = os.getpid()
    if process not in _by_process:
        # Two threads may be here at once, and replacing the first's would void its tickets.
        _by_process.setdefault(process, Segments() if _can_be_opened() else None)
    return _by_process[process]


def _can_be_opened() -> bool:
    try:
        os.readlink(f"/proc/{os.getppid()}/exe")  # needs the right that the parent will need
        segment = _Segment(1)
        os.close(os.open(segment.ticket(segment.address, 1).path, os.O_RDWR))
    except (OSError, AttributeError):
        return False
    return True


class SharedMemory(Memory):
    """For a worker process: large arrays reach the parent without a copy."""

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        size = prod(shape) * np.dtype(dtype).itemsize
        segments = own_segments() if size >= LARGE_BYTES else None
        block = segments.bytes(size) if segments else None
        return np.empty(shape, dtype) if block is None else block.view(dtype).reshape(shape)

    def empties(self, count: int, shape: Sequence[int], dtype: DTypeLike) -> list[Array]:
        """Columns of a few numbers are copied when they are sent, so they need no segments."""
        if prod(shape[1:]) * np.dtype(dtype).itemsize <= _SMALL_ROW_BYTES:
            return self.scratches(count, shape, dtype)
        return [self.empty(shape, dtype) for _ in range(count)]

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
        """Small ones are copied when they are sent."""
        is_small = is_copied(array, len(sizes))
        return self.tensor(array).split_with_sizes(sizes) if is_small else self.views(array, sizes)
