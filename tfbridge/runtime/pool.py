"""Threads that work ahead of a consumer, whose results are taken in order."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from tfbridge.forks import Waiting

Result = TypeVar("Result")

THREAD_PREFIX = "tfbridge-load"
_CLOSE_SECONDS = 30  # a user's function or a network file may never return


class Job(Generic[Result]):
    """After a job that `is_heavy`, no other is drawn until its result has been taken."""

    __slots__ = ("_outcome", "_unfinished", "_work", "is_done", "is_heavy")

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work: Any = work
        self._outcome: list[Any] = []
        self.is_done = self.is_heavy = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            self._outcome += self._work(), None
        except BaseException as error:
            self._outcome += None, error
        self._work, self.is_done = None, True
        self._unfinished.release()

    def wait(self) -> None:
        if not self.is_done:
            with Waiting(), self._unfinished:  # the caller may be loading for an outer dataset
                pass

    def take(self) -> Result:
        """Only once, so that neither a result nor an error's frames stay alive here."""
        self.wait()
        if self._outcome[1] is not None:
            raise self._outcome.pop()
        result: Result = self._outcome.pop(0)
        return result

    def discard(self) -> None:
        self._outcome.clear()


class Pool:
    """Runs jobs in the order in which they came, so one may wait for an earlier one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._waiting: SimpleQueue[tuple[Job[Any], set[Job[Any]]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Job[Any], pending: set[Job[Any]]) -> None:
        pending.add(job)
        self._waiting.put((job, pending))
        if len(self._threads) < self.size:
            thread = threading.Thread(target=self._serve, name=THREAD_PREFIX, daemon=True)
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while entry := self._waiting.get():
            entry[0].run()
            entry[1].discard(entry[0])
            del entry


class Jobs:
    """One user's jobs on a shared pool. Each should end early once `is_closed`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self.is_closed = pool, False
        self._pending: set[Job[Any]] = set()

    def submit(self, work: Callable[[], Result]) -> Job[Result]:
        job = Job(work)
        self._pool.submit(job, self._pending)
        return job

    def close(self) -> None:
        self.is_closed = True
        while unfinished := [job for job in self._pending.copy() if not job.is_done]:
            unfinished[0].wait()


class Ahead(Iterator[Result]):
    """The results of jobs, of which up to `depth` are drawn before they are asked for.

    An error in drawing is raised in its turn. `clean_up` must wait for the jobs that are running.
    """

    def __init__(self, jobs: Iterator[Job[Result]], depth: int, clean_up: Callable[[], None]):
        self._jobs, self._depth, self._clean_up = jobs, depth, clean_up
        self._drawn: deque[Job[Result]] = deque()
        self._has_ended = self._is_heavy = False

    def __next__(self) -> Result:
        while not self._has_ended and self._has_room(len(self._drawn)):
            self._draw()
        if not self._drawn:
            raise StopIteration
        return self._drawn.popleft().take()

    def fill(self) -> float:
        """The share of `depth` that is ready and waiting."""
        return sum(job.is_done for job in self._drawn.copy()) / self._depth

    def close(self) -> None:
        self._has_ended, self._jobs = True, iter(())
        try:
            self._clean_up()
        finally:
            while self._drawn:
                self._drawn.pop().discard()

    def _has_room(self, drawn: int) -> bool:
        return drawn < (1 if self._is_heavy else self._depth)

    def _draw(self) -> bool:
        drawing = Job(self._jobs.__next__)
        drawing.run()
        if drawing._outcome[1] is None:
            self._drawn.append(job := drawing.take())
            self._is_heavy = job.is_heavy
            return True
        self._has_ended = True
        if isinstance(drawing._outcome[1], StopIteration):
            drawing.discard()
            return False
        self._drawn.append(drawing)  # type: ignore[arg-type]
        return True


class AheadOnThread(Ahead[Result]):
    """Draws and cleans up on a thread of its own, so no ready result waits for a later job."""

    def __init__(self, jobs: Iterator[Job[Result]], depth: int, clean_up: Callable[[], None]):
        super().__init__(jobs, depth, clean_up)
        self._arrived: SimpleQueue[bool] = SimpleQueue()
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._is_closed, self._process = False, os.getpid()
        self._thread = threading.Thread(target=self._run, name=THREAD_PREFIX, daemon=True)
        self._thread.start()

    def __next__(self) -> Result:
        with Waiting():
            has_arrived = self._arrived.get()
        if not has_arrived or self._is_closed:
            self._arrived.put(False)
            raise StopIteration
        result = self._drawn.popleft().take()
        self._taken.put(None)
        return result

    def close(self, *, may_be_collecting: bool = False) -> None:
        if os.getpid() != self._process:
            return  # a forked child has this object but not its thread
        self._is_closed = True
        self._taken.put(None)
        # The garbage collector can call this on one of the very threads that it would wait for.
        if not (may_be_collecting and threading.current_thread().name.startswith(THREAD_PREFIX)):
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        untaken = 0
        while not self._is_closed:
            if self._has_ended or not self._has_room(untaken):
                self._taken.get()
                untaken -= 1
                continue
            if self._draw():
                untaken += 1
                self._arrived.put(True)
            if self._has_ended:
                self._arrived.put(False)
        self._arrived.put(False)
        super().close()
