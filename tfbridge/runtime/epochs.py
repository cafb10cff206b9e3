"""Counts a dataset's passes, whichever processes read them.

A DataLoader iterates its workers' copies of a dataset, never the parent's, and does not tell
them which pass it is. So the counts live in one small anonymous file that child processes
inherit, and the workers of a pass meet there to agree on its epoch.
"""

from __future__ import annotations

import fcntl
import json
import multiprocessing
import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from torch.utils.data import get_worker_info

_UNFINISHED_PASSES_KEPT = 1024
_MOST_RETIRED = 256


def is_spawning() -> bool:
    """Whether the pickling in progress is for a child process that is being started."""
    return get_spawning_popen() is not None


class _Ledger:
    """A JSON object shared with child processes."""

    _own: _Ledger | None = None
    _threads = threading.RLock()  # file locks only keep other processes out

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._retired: list[str] = []

    @classmethod
    def get(cls) -> _Ledger:
        with cls._threads:
            if cls._own is None and hasattr(os, "memfd_create"):
                cls._own = _Ledger(os.memfd_create("tfbridge-epochs"))
            elif cls._own is None:
                with tempfile.TemporaryFile() as file:
                    cls._own = _Ledger(os.dup(file.fileno()))
            return cls._own

    @classmethod
    def after_fork(cls) -> None:
        cls._threads = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self._descriptor),)

    def forget_with(self, owner: object, name: str) -> None:
        """Drop this process's entry for `name` at some edit after `owner` has been collected."""
        weakref.finalize(owner, self._retire, name)
        if len(self._retired) > _MOST_RETIRED:  # a Loader makes no edits of its own
            with self.edit():
                pass

    def _retire(self, name: str) -> None:
        self._retired.append(f"{name} {os.getpid()}")

    @contextmanager
    def edit(self) -> Iterator[dict[str, Any]]:
        with self._threads:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                stored = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
                entries = json.loads(stored or b"{}")
                while self._retired:
                    entries.pop(self._retired.pop(), None)
                yield entries
                # One write, padded over the old text, so that being killed cannot tear it.
                os.pwrite(self._descriptor, json.dumps(entries).encode().ljust(len(stored)), 0)
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


os.register_at_fork(after_in_child=_Ledger.after_fork)


def _inherit(handle: Any) -> _Ledger:
    return _Ledger(handle.detach())


class Epochs:
    """One dataset's counter. A copy, or another rank that inherits it, counts on alone."""

    def __init__(self, first: int = 0, chosen: int = 0, times_chosen: int = 0) -> None:
        self.chosen = chosen
        """The last `set`, for Loaders and derived datasets to follow."""
        self.times_chosen = times_chosen
        self._first = first  # for a training process with no entry yet
        self._name = uuid.uuid4().hex
        self._ledger = _Ledger.get()
        self._ledger.forget_with(self, self._name)
        self._worker_passes = 0
        self._worker_next: int | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._first = self.peek()
        if is_spawning():
            return super().__reduce_ex__(protocol)
        return Epochs, (self._first, self.chosen, self.times_chosen)

    def peek(self) -> int:
        with self._entry() as entry:
            return int(entry["next"])

    def set(self, epoch: int) -> None:
        self.chosen = epoch
        self.times_chosen += 1
        if get_worker_info():
            # Each worker makes this call at its own time, so the ledger cannot serve them.
            self._worker_next = epoch
        else:
            self.resume_at(epoch)

    def resume_at(self, epoch: int) -> None:
        """Make `epoch` the next pass's."""
        with self._entry() as entry:
            entry["next"] = self._first = epoch

    def begin(self) -> int:
        """The epoch of the pass that starts now."""
        worker = get_worker_info()
        if self._worker_next is not None:
            self._worker_next += 1
            return self._worker_next - 1
        with self._entry() as entry:
            if worker:
                return self._join(entry, worker.id, worker.num_workers, worker.seed - worker.id)
            entry["next"] = self._first = int(entry["next"]) + 1
            return self._first - 1

    def _join(self, entry: dict[str, Any], worker: int, workers: int, seed: int) -> int:
        """Join the pass that a sibling worker began, or begin it."""
        self._worker_passes += 1
        token = [seed, workers, self._worker_passes]
        # Seeds can repeat, but a parent numbers its children, and starts a pass's together.
        numbers = getattr(multiprocessing.current_process(), "_identity", None) or [worker]
        eldest = numbers[-1] - worker
        passes = entry["passes"]
        for begun in passes:
            if begun["token"] == token and abs(begun["eldest"] - eldest) < workers:
                break
        else:
            begun = {"token": token, "eldest": eldest, "epoch": entry["next"], "joined": 0}
            entry["next"] += 1
            passes.append(begun)
        begun["joined"] += 1
        unfinished = [other for other in passes if other["joined"] < other["token"][1]]
        entry["passes"] = unfinished[-_UNFINISHED_PASSES_KEPT:]
        return int(begun["epoch"])

    @contextmanager
    def _entry(self) -> Iterator[dict[str, Any]]:
        parent = multiprocessing.parent_process() if get_worker_info() else None
        trainer = parent.pid if parent else os.getpid()
        with self._ledger.edit() as entries:
            yield entries.setdefault(f"{self._name} {trainer}", {"next": self._first, "passes": []})
