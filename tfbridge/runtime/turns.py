"""Has a user's functions run one call at a time and in order, on threads that load side by side."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tfbridge.forks import Waiting
from tfbridge.runtime.plan import Map, Stage


def is_in_order(stage: Stage) -> bool:
    return isinstance(stage, Map) and stage.threads == 1


class Line:
    """One pool's tasks, in the order in which they were drawn. A reader's pools share `calls`."""

    def __init__(self, calls: threading.Lock) -> None:
        self.calls, self.changed = calls, threading.Condition()
        self.turns: dict[Turn, None] = {}
        self.waiting = 0
        self.places: dict[int, threading.Semaphore] = {}  # for each concurrent function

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

    __slots__ = ("_held", "_line", "_passed", "waited")

    def __init__(self, line: Line) -> None:
        self._line = line
        self._held: int | None = None  # the stage at which it took the lock
        self._passed: tuple[int, ...] = ()
        self.waited = 0.0

    @contextmanager
    def running(self, stage: Stage) -> Iterator[None]:
        """Surrounds a stage. The turn is kept afterwards, for a function that comes next."""
        if is_in_order(stage):
            if self._held is None:
                self._take(id(stage))
            yield
            return
        self.release()
        if isinstance(stage, Map):
            places = self._line.places.setdefault(id(stage), threading.Semaphore(stage.threads))
            with Waiting():
                places.acquire()
            try:
                yield
            finally:
                places.release()
        else:
            yield

    def release(self) -> None:
        if self._held is not None:
            self._passed, self._held = (*self._passed, self._held), None
            self._line.calls.release()
            self._line.wake()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.release()
        del self._line.turns[self]
        self._line.wake()

    def _take(self, stage: int) -> None:
        line, began = self._line, time.perf_counter()
        with Waiting():
            with line.changed:
                line.waiting += 1
                line.changed.wait_for(lambda: self._is_next(stage))
                line.waiting -= 1
            line.calls.acquire()
        self._held = stage
        self.waited += time.perf_counter() - began

    def _is_next(self, stage: int) -> bool:
        turns = self._line.turns.copy()
        return next(turn for turn in turns if turn is self or stage not in turn._passed) is self
