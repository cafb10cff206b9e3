"""Makes forking safe while threads are loading.

A child inherits every lock as it stood, without the thread that would release it. Loading takes
locks that are not ours to replace: those of imports, codecs and global random generators. So a
fork waits for a moment when no thread is `Working`.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tfbridge.errors import Error

Value = TypeVar("Value")

# Work that has lasted this long is waiting for something, and is unlikely to hold such a lock.
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.001

_process = os.getpid()
_working: dict[Working, tuple[int, float]] = {}  # each with its thread and its start
_gate = threading.RLock()
_forking = 0  # how many of this fork's hooks hold the gate


class Working:
    """Surrounds a thread's work."""

    __slots__ = ()

    def __enter__(self) -> None:
        _working[self] = threading.get_ident(), time.monotonic()
        if _forking:
            del _working[self]
            with _gate:
                _working[self] = threading.get_ident(), time.monotonic()

    def __exit__(self, *details: object) -> None:
        _working.pop(self, None)


def _is_quiet() -> bool:
    own, recent = threading.get_ident(), time.monotonic() - _PATIENCE_SECONDS
    return not any(thread != own and began > recent for thread, began in _working.copy().values())


def _before() -> None:
    """Threads are not held back meanwhile, as one may need another's result to finish."""
    global _forking
    _gate.acquire()
    deadline = time.monotonic() + 2 * _PATIENCE_SECONDS
    _forking += 1
    while _forking == 1 and not _is_quiet() and time.monotonic() < deadline:
        _forking = 0
        _gate.release()
        try:
            time.sleep(_POLL_SECONDS)
        finally:
            _gate.acquire()
            _forking = 1


def _in_parent() -> None:
    global _forking
    _forking -= 1
    _gate.release()


def _in_child() -> None:
    global _process, _gate, _forking
    _process, _gate, _forking = os.getpid(), threading.RLock(), 0
    _working.clear()


def wait_first() -> None:
    """Call this again after registering a fork hook that takes a lock which loading needs."""
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


wait_first()


class Owner:
    """The process in which a pass began."""

    __slots__ = ("_process",)

    def __init__(self) -> None:
        self._process = _process

    def is_here(self) -> bool:
        return self._process == _process

    def check(self) -> None:
        if self._process != _process:
            raise Error(
                "this pass began in the parent process, and its threads and workers do not follow "
                "it through a fork; call iter() in the child to begin a pass of its own"
            )


class cached_property(Generic[Value]):
    """As functools', without the lock that Python 3.11 shares among all of a class's objects."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
