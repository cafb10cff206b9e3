"""Memory that a worker lends to the training process, and fills again once it is given back.

torch makes a shared file for each tensor, and its fresh pages cost several times what loading does.
Here the receiver opens a segment through /proc and locks it. The kernel ends the lock with the last
mapping, in whatever process, so nothing that can still be seen is ever overwritten.
"""

from __future__ import annotations

import fcntl
import os
import resource
import threading
import weakref
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tfbridge import native
from tfbridge.runtime.memory import LARGE_BYTES, Array, Memory, capacity_for

_HEADER_BYTES = 64  # starts with the number of tickets that have been redeemed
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


class _Segment:
    def __init__(self, capacity: int) -> None:
        self._descriptor = descriptor = os.memfd_create("tfbridge")
        weakref.finalize(self, os.close, descriptor).atexit = False
        os.ftruncate(descriptor, _HEADER_BYTES + capacity)
        self._mapped = native.map_file(descriptor, _HEADER_BYTES + capacity, True)
        self._name = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino
        self._issued, self._redeemed = 0, self._mapped[:8].data.cast("q")
        self._user: Callable[[], Array | None] = lambda: None
        self.address, self.capacity = self._mapped.ctypes.data, capacity

    def lend(self, size: int) -> Array:
        # Every view of this refers to it, and not to the mapping, since a memoryview lies between.
        array = np.frombuffer(self._mapped.data, np.uint8, size, _HEADER_BYTES)
        self._user = weakref.ref(array)
        return array

    def ticket(self, address: int, size: int) -> Ticket:
        self._issued += 1
        return Ticket(*self._name, address - self.address, size)

    def is_expected(self) -> bool:
        return self._redeemed[0] != self._issued

    def is_free(self) -> bool:
        if self._user() is not None or self.is_expected():
            return False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True


class Segments:
    """A process's segments. One that is dropped from here lasts for as long as it is in use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: list[_Segment] = []  # the latest to be lent is last
        self._most_in_use = 0
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # each takes a descriptor
        self._most = _MOST_SEGMENTS if allowed < 0 else min(allowed // 4, _MOST_SEGMENTS)

    def lend(self, size: int) -> Array | None:
        capacity = capacity_for(size)
        with self._lock:
            for segment in self._known:
                if segment.capacity == capacity and segment.is_free():
                    self._known.remove(segment)
                    break
            else:
                self._make_room(capacity)
                try:
                    segment = _Segment(capacity)
                except OSError:  # out of descriptors or of mappings
                    return None
            self._known.append(segment)
            return segment.lend(size)

    def holds(self, address: int) -> bool:
        with self._lock:
            return self._find(address) is not None

    def ticket(self, address: int, size: int) -> Ticket | None:
        with self._lock:
            segment = self._find(address)
            return segment.ticket(address, size) if segment else None

    def _find(self, address: int) -> _Segment | None:
        for segment in self._known:
            if 0 <= address - segment.address - _HEADER_BYTES < segment.capacity:
                return segment
        return None

    def _make_room(self, capacity: int) -> None:
        known = self._known
        free = [segment for segment in known if segment.is_free()]
        in_use = capacity + _bytes(known) - _bytes(free)
        self._most_in_use = max(self._most_in_use, in_use)
        # Where sizes vary, spares of every size would pile up.
        while _bytes(free) > self._most_in_use:
            known.remove(free.pop(0))
        excess = max(len(known) + 1 - self._most, 0)
        for segment in [one for one in known if not one.is_expected()][:excess]:
            known.remove(segment)


def _bytes(segments: list[_Segment]) -> int:
    return sum(segment.capacity for segment in segments)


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
        block = segments.lend(size) if segments else None
        return np.empty(shape, dtype) if block is None else block.view(dtype).reshape(shape)
