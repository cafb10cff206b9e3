"""Who waits for whom: a queue's blocking, closing and cancelling.

Each call joins a line, and whichever thread holds the lock serves both lines as far as it can. So
the outcome depends on the order of the calls, never on which thread wakes first.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from tfbridge.errors import Error
from tfbridge.queues.stores import AtRandom, InOrder

ONE_PROCESS = (
    "a queue belongs to the process that made it, and its threads do not follow it into "
    "DataLoader workers. Use num_workers=0, or tb.from_generator to produce in each worker"
)


class OutOfRangeError(Error):
    """A queue is closed and has too few elements left: the end of its input."""


class CancelledError(Error):
    """A queue was closed before this call could finish."""


class Interruptible(threading.Thread):
    """A thread that can be called out of its wait on any queue."""

    interrupted = False
    waiting_for: threading.Event | None = None

    def interrupt(self) -> None:
        self.interrupted = True
        if self.waiting_for:
            self.waiting_for.set()


class _Call:
    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.wake: threading.Event | None = None

    def finish(self, error: BaseException | None = None) -> None:
        self.done, self.error = True, error
        if self.wake:
            self.wake.set()


class _Put(_Call):
    def __init__(self, items: Iterable[Any], closes: bool = False) -> None:
        super().__init__()
        self.items, self.closes = deque(items), closes


class _Take(_Call):
    def __init__(self, count: int, or_fewer: bool) -> None:
        super().__init__()
        self.count, self.or_fewer = count, or_fewer
        self.items: list[Any] = []


class Exchange:
    """Passes elements between threads. `floor` of them stay behind until it is closed."""

    def __init__(self, store: InOrder | AtRandom, capacity: int, floor: int) -> None:
        self.capacity, self.closed = capacity, False
        self.failure: BaseException | None = None
        self.failure_raised = False
        self._store, self._floor = store, floor
        self._puts: deque[_Put] = deque()
        self._takes: deque[_Take] = deque()
        self._lock, self._process = threading.Lock(), os.getpid()

    def size(self) -> int:
        with self._locked():
            return len(self._store.items)

    def put(self, items: list[Any], timeout: float | None) -> None:
        if items:
            self._run(_Put(items), self._puts, timeout)

    def take(self, count: int, or_fewer: bool, timeout: float | None) -> list[Any]:
        call = _Take(count, or_fewer)
        if count:
            self._run(call, self._takes, timeout)
        return call.items

    def close(self) -> None:
        self._run(_Put((), closes=True), self._puts, None)

    def cancel(self, failure: BaseException | None = None) -> None:
        """Close at once. With a `failure`, every dequeue raises it from now on."""
        with self._locked():
            self.closed = True
            if self.failure is None:
                self.failure = failure
            self._serve()

    def _locked(self) -> threading.Lock:
        # Checked first, because a fork may have copied the lock while it was held.
        if os.getpid() != self._process:
            raise Error(ONE_PROCESS)
        return self._lock

    def _run(self, call: _Call, line: deque[Any], timeout: float | None) -> None:
        with self._locked():
            line.append(call)
            self._serve()
            if not call.done:
                call.wake = threading.Event()
        if call.wake:
            try:
                interrupted = _wait(call.wake, timeout)
            finally:
                self._withdraw(call, line)
            if not call.done and interrupted:
                raise CancelledError("the queue that this thread feeds has stopped")
            if not call.done:
                raise TimeoutError(
                    f"still blocked after {timeout} s, on a queue holding {self.size()} of "
                    f"{self.capacity} elements"
                )
        if call.error is not None:
            self.failure_raised |= call.error is self.failure
            raise call.error

    def _withdraw(self, call: _Call, line: deque[Any]) -> None:
        with self._lock:
            if not call.done:
                line.remove(call)
                if isinstance(call, _Take):
                    self._store.put_back(call.items)
                self._serve()

    def _serve(self) -> None:
        self._serve_puts()
        while self._serve_takes() and self._puts:
            self._serve_puts()

    def _serve_puts(self) -> None:
        stored = self._store.items
        while self._puts:
            call = self._puts[0]
            if self.closed:
                self._puts.popleft().finish(CancelledError("the queue is closed"))
                continue
            while call.items and len(stored) < self.capacity:
                stored.append(call.items.popleft())
            if call.items:
                return
            self.closed = call.closes
            self._puts.popleft().finish()

    def _serve_takes(self) -> bool:
        """Returns whether any room was made."""
        store, taken = self._store, False
        while self._takes:
            call = self._takes[0]
            if self.failure is not None:
                self._takes.popleft().finish(self.failure)
                continue
            if self.closed and len(call.items) + len(store.items) < call.count:
                # Even a short batch is drawn afresh, which TensorFlow's seeded order depends on.
                store.put_back(call.items)
                call.items, left = [], len(store.items)
                if not (call.or_fewer and left):
                    problem = f"the queue is closed with {left} elements; {call.count} were wanted"
                    self._takes.popleft().finish(OutOfRangeError(problem))
                    continue
                call.count = left
            floor = 0 if self.closed else self._floor
            while len(call.items) < call.count and len(store.items) > floor:
                call.items.append(store.take())
                taken = True
            if len(call.items) < call.count:
                break
            self._takes.popleft().finish()
        return taken


def _wait(event: threading.Event, timeout: float | None) -> bool:
    """Returns whether this thread has been interrupted."""
    thread = threading.current_thread()
    if not isinstance(thread, Interruptible):
        event.wait(timeout)
        return False
    thread.waiting_for = event
    if not thread.interrupted:
        event.wait(timeout)
    return thread.interrupted
