"""Memory that a worker lends to the training process, and fills again once it is given back.

torch makes a shared file for each tensor, and its fresh pages cost several times what loading does.
Here the receiver opens a segment through /proc and locks it. The kernel ends the lock with the last
mapping, in whatever process, so nothing that can still be seen is ever overwritten.
"""

from __future__ import annotations

import fcntl
import os
import resource
import weakref
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tfbridge import native
from tfbridge.columns.memory import LARGE_BYTES, Array, Memory
from tfbridge.columns.spares import Block, Spares, next_stagger

_MOST_SEGMENTS = 64


class Ticket(NamedTuple):
    """Gives one process, once, some bytes of a segment."""

    path: str
    inode: int
    start: int
    size: int

    def redeem(self) -> Array:
        descriptor = os.open(self.path, os.O_RDWR)
        try:
            status = os.fstat(descriptor)
            if status.st_ino != self.inode:
                raise FileNotFoundError("the worker that loaded this batch has ended")
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            mapped = native.map_file(descriptor, status.st_size, True)
        finally:
            os.close(descriptor)
        mapped[:8].view(np.int64)[0] += 1
        return mapped[self.start : self.start + self.size]


class _Segment(Block):
    def __init__(self, capacity: int) -> None:
        self._descriptor = descriptor = os.memfd_create("tfbridge")
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.start = next_stagger()  # before it lies the number of tickets that were redeemed
        os.ftruncate(descriptor, self.start + capacity)
        mapped = native.map_file(descriptor, self.start + capacity, True)
        super().__init__(mapped[self.start :].data)
        self._name = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino
        self._issued, self._redeemed = 0, mapped[:8].data.cast("q")
        self.address = mapped.ctypes.data

    def ticket(self, address: int, size: int) -> Ticket:
        self._issued += 1
        return Ticket(*self._name, address - self.address, size)

    def is_expected(self) -> bool:
        return self._redeemed[0] != self._issued

    def is_free(self) -> bool:
        if not super().is_free() or self.is_expected():
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True


class Segments(Spares[_Segment]):
    """A process's segments."""

    def __init__(self) -> None:
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # each takes a descriptor
        most = _MOST_SEGMENTS if allowed < 0 else min(allowed // 4, _MOST_SEGMENTS)
        super().__init__(_Segment, most)

    def bytes(self, size: int) -> Array | None:
        try:
            return self.lend(size, np.dtype(np.uint8))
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
        _by_process.setdefault(process, Segments() if _locks_follow_mappings() else None)
    return _by_process[process]


def _locks_follow_mappings() -> bool:
    try:
        os.readlink(f"/proc/{os.getppid()}/exe")  # needs the right that the parent will need
        segment = _Segment(1)
        received = segment.ticket(segment.address, 1).redeem()
    except (OSError, AttributeError):
        return False
    locked = not segment.is_free()
    del received
    return locked and segment.is_free()


class SharedMemory(Memory):
    """For a worker process: large arrays reach the parent without a copy."""

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        size = prod(shape) * np.dtype(dtype).itemsize
        segments = own_segments() if size >= LARGE_BYTES else None
        block = segments.bytes(size) if segments else None
        return np.empty(shape, dtype) if block is None else block.view(dtype).reshape(shape)
