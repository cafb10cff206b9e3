"""The receiving side of a worker's segments.

Mapping one costs about as much as loading it did, so mappings are kept for as long as they are in
use. A segment starts with a few numbers, through which this side tells the worker when it is free.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from tfbridge import native
from tfbridge.columns.memory import Array

# How many tickets were redeemed, and given back; and whether a forked child may still see it.
REDEEMED, RETURNED, IS_INHERITED = range(3)
HEADER_BYTES = 24
_KEPT_SECONDS = 0.5


class Ticket(NamedTuple):
    """Gives one process, once, some bytes of a segment."""

    path: str
    inode: int
    start: int
    size: int

    def redeem(self) -> Array:
        content, header = _mappings.of(self.path, self.inode)
        # Every view of this refers to it, because a memoryview lies between it and the mapping.
        array = np.frombuffer(content, np.uint8, self.size, self.start)
        lease = weakref.ref(array, _give_back)
        _leases[id(lease)] = lease, header
        header[REDEEMED] += 1
        return array


def _give_back(lease: object) -> None:
    if _leases and (entry := _leases.pop(id(lease), None)):
        entry[1][RETURNED] += 1


class _Mappings:
    """A thread lets go of those that were not used lately, since their worker may have ended."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, int], tuple[Any, Any]] = {}
        self._older = dict(self._recent)
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def of(self, path: str, inode: int) -> tuple[Any, Any]:
        if found := self._recent.get((path, inode)):
            return found
        found = self._older.get((path, inode)) or _mapped(path, inode)
        with self._lock:
            self._recent[path, inode] = found
            if not self._thread:
                self._thread = threading.Thread(
                    target=self._age, name="tfbridge-unmap", daemon=True
                )
                self._thread.start()
        return found

    def release(self) -> None:
        self._recent, self._older = {}, {}
        self._wake.set()

    def _age(self) -> None:
        while True:
            self._wake.wait(_KEPT_SECONDS)
            self._wake.clear()
            with self._lock:
                self._recent, self._older = {}, self._recent
                if not self._older:
                    self._thread = None
                    return


def _mapped(path: str, inode: int) -> tuple[Any, Any]:
    descriptor = os.open(path, os.O_RDWR)
    try:
        status = os.fstat(descriptor)
        if status.st_ino != inode:
            raise FileNotFoundError("the worker that loaded this batch has ended")
        content = native.map_file(descriptor, status.st_size, True).data
    finally:
        os.close(descriptor)
    return content, content[:HEADER_BYTES].cast("q")


def release_mappings() -> None:
    """For when workers have ended. Batches keep the mappings that they lie in."""
    _mappings.release()


def _before_fork() -> None:
    for _, header in _leases.copy().values():
        header[IS_INHERITED] = 1


def _in_child() -> None:
    global _mappings
    _leases.clear()
    _mappings = _Mappings()


_leases: dict[int, tuple[object, Any]] = {}
_mappings = _Mappings()
os.register_at_fork(before=_before_fork, after_in_child=_in_child)
