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
_working: dict[int, float] = {}  # since when, for each thread
_gate = threading.RLock()
_forking = 0  # how many of this fork's hooks hold the gate


def _begin_work(thread: int) -> None:
    _working[thread] = time.monotonic()
    if _forking:
        del _working[thread]
        with _gate:
            _working[thread] = time.monotonic()


class Working:
    """Surrounds a thread's work, which does not begin while a fork is waiting."""

    __slots__ = ("_is_outermost",)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._is_outermost = thread not in _working
        if self._is_outermost:
            _begin_work(thread)

    def __exit__(self, *details: object) -> None:
        if self._is_outermost:
            _working.pop(threading.get_ident(), None)


class Waiting:
    """Surrounds a wait for another thread, which a fork may be holding back."""

    __slots__ = ("_was_working",)

    def __enter__(self) -> None:
        self._was_working = _working.pop(threading.get_ident(), None) is not None

    def __exit__(self, *details: object) -> None:
        if self._was_working:
            _begin_work(threading.get_ident())


def allow_fork() -> None:
    """For a point in long work at which no such lock is held."""
    if _forking:
        with Waiting():
            pass


def _is_quiet() -> bool:
    own, recent = threading.get_ident(), time.monotonic() - _PATIENCE_SECONDS
    return not any(thread != own and began > recent for thread, began in _working.copy().items())


def _before() -> None:
    global _forking
    _gate.acquire()
    _forking += 1
    while not _is_quiet():
        time.sleep(_POLL_SECONDS)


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
