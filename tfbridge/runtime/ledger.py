"""What a training process shares with its workers: one small anonymous file that they inherit."""

from __future__ import annotations

import fcntl
import json
import multiprocessing
import os
import struct
import threading
import uuid
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import DupFd
from typing import Any

from torch.utils.data import get_worker_info

from tfbridge.ipc.shared import anonymous_file

_MOST_RETIRED = 256
# The file starts with where each bucket's JSON lies, so an edit reads only a few entries.
_BUCKETS, _PLACE = 1024, struct.Struct("II")


def _own_key(name: str) -> str:
    """Ranks that were forked from one process have one ledger, and entries of their own."""
    parent = multiprocessing.parent_process() if get_worker_info() else None
    return f"{name} {parent.pid if parent else os.getpid()}"


class Ledger:
    """Named JSON objects, shared with child processes."""

    _own: Ledger | None = None
    _threads = threading.RLock()  # file locks only keep other processes out

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._retired: list[str] = []

    @classmethod
    def get(cls) -> Ledger:
        with cls._threads:
            cls._own = cls._own or Ledger(anonymous_file("tfbridge-epochs"))
            return cls._own

    @classmethod
    def after_fork(cls) -> None:
        cls._threads = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self._descriptor),)

    def name_for(self, owner: object) -> str:
        """A new name, whose entry is dropped at some edit after `owner` has been collected."""
        name = uuid.uuid4().hex
        weakref.finalize(owner, self._retire, name)
        if len(self._retired) > _MOST_RETIRED:  # there may be no other edits
            with self.edit(name):
                pass
        return name

    def _retire(self, name: str) -> None:
        self._retired.append(f"{name} {os.getpid()}")

    @contextmanager
    def edit(self, name: str) -> Iterator[dict[str, Any]]:
        """This training process's entry of that name."""
        key = _own_key(name)
        with self._threads:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                while self._retired:
                    with self._bucket(retired := self._retired.pop()) as entries:
                        entries.pop(retired, None)
                with self._bucket(key) as entries:
                    yield entries.setdefault(key, {})
                    if not entries[key]:
                        del entries[key]
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    @contextmanager
    def _bucket(self, key: str) -> Iterator[dict[str, Any]]:
        """One write makes each change, so that being killed cannot tear it."""
        descriptor, at = self._descriptor, zlib.crc32(key.encode()) % _BUCKETS * _PLACE.size
        start, room = _PLACE.unpack(os.pread(descriptor, _PLACE.size, at) or bytes(_PLACE.size))
        old = os.pread(descriptor, room, start).rstrip() or b"{}"
        entries = json.loads(old)
        yield entries
        if (new := json.dumps(entries).encode()) == old:
            return
        if len(new) <= room:
            os.pwrite(descriptor, new.ljust(room), start)
            return
        start, room = max(os.fstat(descriptor).st_size, _BUCKETS * _PLACE.size), 2 * len(new)
        os.pwrite(descriptor, new.ljust(room), start)
        os.pwrite(descriptor, _PLACE.pack(start, room), at)


os.register_at_fork(after_in_child=Ledger.after_fork)


def _inherit(handle: Any) -> Ledger:
    return Ledger(handle.detach())
