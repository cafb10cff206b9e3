"""The threads that feed a queue: TensorFlow's queue runner and coordinator in one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from tfbridge.queues.exchange import CancelledError, Exchange, Interruptible, OutOfRangeError

Producer: TypeAlias = Callable[[], Iterable[Any] | None]


class Producers:
    """Closes the queue when the last thread ends, and fails it when any does."""

    def __init__(
        self, functions: Sequence[Producer], exchange: Exchange, enqueue: Callable[[Any], None]
    ) -> None:
        self._exchange, self._enqueue = exchange, enqueue
        self._running, self._lock = len(functions), threading.Lock()
        self._stopping = False
        self._threads = [
            Interruptible(target=self._run, args=(one,), name=f"tfbridge-producer-{n}", daemon=True)
            for n, one in enumerate(functions)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self, failure: BaseException | None = None) -> None:
        self._stopping = True
        self._exchange.cancel(failure)
        for thread in self._threads:
            thread.interrupt()

    def join(self) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _run(self, function: Producer) -> None:
        try:
            self._produce(function)
        except BaseException as error:
            error.add_note(f"Raised in the queue's thread {threading.current_thread().name}.")
            self.stop(error)
        with self._lock:
            self._running -= 1
            last = not self._running
        if last:
            with suppress(CancelledError):
                self._exchange.close()

    def _produce(self, function: Producer) -> None:
        elements = None
        try:
            elements = function()
            for element in () if elements is None else elements:
                self._enqueue(element)
        except OutOfRangeError:
            pass  # a queue that it reads has ended
        except CancelledError:
            if not (self._stopping or self._exchange.closed):
                raise
        finally:
            if isinstance(elements, Generator):
                elements.close()  # so that its files close now, not at some later collection
