"""A generator cannot be closed while it runs, nor read while it closes. This iterator can."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any


class Closable(Iterator[Any]):
    """Runs `generate(closed)`, which should return when it finds that event set."""

    def __init__(self, generate: Callable[[threading.Event], Generator[Any, None, None]]) -> None:
        self._closed, self._busy = threading.Event(), threading.Lock()
        self._generator = generate(self._closed)
        self.is_started = False

    def __next__(self) -> Any:
        with self._busy:
            self.is_started = True
            return next(self._generator)

    def close(self) -> None:
        self._closed.set()
        # Waiting would never end in a signal handler that has interrupted `__next__`.
        if self._busy.acquire(blocking=False):
            try:
                self._generator.close()
            finally:
                self._busy.release()
