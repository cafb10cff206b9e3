"""Tells whether a dataset is being read inside another's generator or function.

The outer dataset has already shared out the work, so the inner one is read whole.
"""

from __future__ import annotations

import threading
from typing import Any

from torch.utils.data import get_worker_info


class _Thread(threading.local):
    enclosing: Enclosing | None = None


_thread = _Thread()


class Enclosing:
    """Surrounds a user's code. A generator's has its `epoch`, and counts the passes inside it."""

    __slots__ = ("_outer", "epoch", "passes", "worker")

    def __init__(self, epoch: int | None = None) -> None:
        self.epoch, self.worker = epoch, get_worker_info()
        self.passes: dict[object, int] = {}

    def __enter__(self) -> None:
        self._outer, _thread.enclosing = _thread.enclosing, self

    def __exit__(self, *details: object) -> None:
        _thread.enclosing = self._outer


def current() -> Enclosing | None:
    return _thread.enclosing


def own_worker() -> Any:
    """This process's `WorkerInfo`, unless it is a worker of an enclosing dataset."""
    worker, enclosing = get_worker_info(), current()
    return None if enclosing and enclosing.worker is worker else worker
