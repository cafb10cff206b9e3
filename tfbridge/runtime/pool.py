"""Threads that work ahead of a consumer and deliver in order."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from tfbridge.forks import Waiting

Task = TypeVar("Task")
Result = TypeVar("Result")
_Box: TypeAlias = SimpleQueue[tuple[Any, BaseException | None]]

THREAD_PREFIX = "tfbridge-load"
_CLOSE_SECONDS = 30  # a user's function or a network file may never return


class OrderedPool(Generic[Task, Result]):
    """Runs `work` on each task, with at most `read_ahead` results started and not yet taken.

    The threads draw the tasks themselves, so the consumer never waits for ordering while a
    result is ready. `clean_up` runs once the pool is closed and its last thread has left.
    After a task that `is_heavy`, no other is drawn until its result has been taken.
    """

    def __init__(
        self,
        tasks: Iterator[Task],
        work: Callable[[Task], Result],
        clean_up: Callable[[], None],
        threads: int,
        read_ahead: int,
        is_heavy: Callable[[Task], bool] = lambda task: False,
    ) -> None:
        self._is_heavy = is_heavy
        self._heavy: _Box | None = None
        self._lightened: SimpleQueue[None] = SimpleQueue()
        self._tasks, self._work, self._clean_up = tasks, work, clean_up
        self._drawing = threading.Lock()
        self._room: SimpleQueue[None] = SimpleQueue()
        # One for each task, in order. They are made ahead, so the consumer wakes once for each.
        self._boxes: SimpleQueue[_Box | None] = SimpleQueue()
        self._unclaimed: deque[_Box] = deque()
        self._stopped = False
        self._process = os.getpid()
        self._running = threads
        self._last_two = [None]  # the last thread and `close` each try to pop; the later cleans up
        self._read_ahead, self._finished, self._taken = read_ahead, 0, 0
        self._threads = [
            threading.Thread(target=self._serve, name=f"{THREAD_PREFIX}-{number}", daemon=True)
            for number in range(threads)
        ]
        for _ in range(read_ahead):
            self._make_room()
        for thread in self._threads:
            thread.start()

    def take(self) -> Result | None:
        """The next result, or None after the last. A task's error is raised in its turn."""
        box = self._boxes.get()
        if box is None:
            self._boxes.put(None)
            return None
        result: Result
        with Waiting():  # the caller may be loading for an outer dataset
            result, error = box.get()
        if error is not None:
            try:
                raise error
            finally:
                del error  # or its traceback would keep this frame's batches alive
        if result is None:
            return None
        self._taken += 1
        if box is self._heavy:
            self._lightened.put(None)
        self._make_room()
        return result

    def fill(self) -> float:
        """The share of `read_ahead` that is ready and waiting."""
        return max(self._finished - self._taken, 0) / self._read_ahead

    def close(self, *, nested: bool = False) -> None:
        """Call this once. `nested` says that the caller is an outer pool's thread."""
        if os.getpid() != self._process:
            return  # a forked child has this object but not its threads
        self._stop()
        # The garbage collector can call this on one of the very threads that it would wait for.
        if nested or not threading.current_thread().name.startswith(THREAD_PREFIX):
            deadline = time.monotonic() + _CLOSE_SECONDS
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
        self._leave()

    def _make_room(self) -> None:
        box: _Box = SimpleQueue()
        self._unclaimed.append(box)
        self._boxes.put(box)
        self._room.put(None)

    def _leave(self) -> None:
        try:
            self._last_two.pop()
        except IndexError:
            self._tasks = iter(())
            self._discard_results()
            self._clean_up()

    def _discard_results(self) -> None:
        """An error that was never taken refers to its frames, and they to its box and this pool."""
        with suppress(Empty):
            while box := self._boxes.get_nowait():
                with suppress(Empty):
                    box.get_nowait()
        self._boxes.put(None)

    def _stop(self) -> None:
        self._stopped = True
        self._lightened.put(None)
        for _ in self._threads:
            self._room.put(None)

    def _serve(self) -> None:
        while self._serve_one():
            pass
        with self._drawing:
            self._running -= 1
            if self._running:
                return
        self._boxes.put(None)  # which comes before any box that the next lines miss
        while self._unclaimed:
            self._unclaimed.popleft().put((None, None))
        self._leave()

    def _serve_one(self) -> bool:
        self._room.get()
        with self._drawing:
            if self._heavy and not self._stopped:
                self._lightened.get()
                self._heavy = None
            if self._stopped:
                return False
            box = self._unclaimed.popleft()
            try:
                task = next(self._tasks)
                self._heavy = box if self._is_heavy(task) else None
            except BaseException as error:
                box.put((None, None if isinstance(error, StopIteration) else error))
                self._stop()
                return False
        try:
            result = self._work(task)
            self._finished += 1
            box.put((result, None))
        except BaseException as error:
            box.put((None, error))
        return True
