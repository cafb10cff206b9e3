"""Has a user's functions run one call at a time and in order, on threads that load side by side."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tfbridge.forks import Waiting


class Line:
    """One stream's tasks, in the order in which they were drawn. A reader's share `calls`."""

    def __init__(self, calls: threading.Lock) -> None:
        self.calls, self.changed = calls, threading.Condition()
        self.turns: dict[Turn, None] = {}
        self.waiting = 0
        self.places: dict[object, threading.Semaphore] = {}  # for each concurrent function

    def join(self) -> Turn:
        turn = Turn(self)
        self.turns[turn] = None
        return turn

    def wake(self) -> None:
        if self.waiting:
            with self.changed:
                self.changed.notify_all()


class Turn:
    """One task's place in the line, which it gives up at the end of a `with` block."""

    __slots__ = (
        "_held",
        "_line",
        "_passed",
        "_taken_at",
        "concurrent",
        "in_order",
        "on_examples",
        "waited",
    )

    def __init__(self, line: Line) -> None:
        self._line = line
        self._held: object = None  # the function at which it took the lock
        self._passed: tuple[object, ...] = ()
        self.waited = self.in_order = self.concurrent = self.on_examples = self._taken_at = 0.0

    @contextmanager
    def running(self, function: object, threads: int) -> Iterator[None]:
        """Surrounds a function's calls. The turn is kept afterwards, for one that comes next."""
        if threads == 1:
            if self._held is None:
                self._take(function)
            yield
            return
        self.release()
        places = self._line.places.setdefault(function, threading.Semaphore(threads))
        asked = time.perf_counter()
        with Waiting():
            places.acquire()
        began = time.perf_counter()
        self.waited += began - asked
        try:
            yield
            self.concurrent += time.perf_counter() - began
        finally:
            places.release()

    def release(self) -> None:
        if self._held is not None:
            self._passed, self._held = (*self._passed, self._held), None
            self.in_order += time.perf_counter() - self._taken_at
            self._line.calls.release()
            self._line.wake()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.release()
        del self._line.turns[self]
        self._line.wake()

    def _take(self, function: object) -> None:
        line, began = self._line, time.perf_counter()
        with Waiting():
            with line.changed:
                line.waiting += 1
                line.changed.wait_for(lambda: self._is_next(function))
                line.waiting -= 1
            line.calls.acquire()
        self._held, self._taken_at = function, time.perf_counter()
        self.waited += self._taken_at - began

    def _is_next(self, function: object) -> bool:
        turns = self._line.turns.copy()
        return next(turn for turn in turns if turn is self or function not in turn._passed) is self
