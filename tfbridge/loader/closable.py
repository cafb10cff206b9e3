"""A generator cannot be closed while it runs, nor read while it closes. This iterator can."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

from tfbridge.forks import Owner


class Closable(Iterator[Any]):
    """Runs `generate(closed)`, which should return when it finds that event set."""

    def __init__(self, generate: Callable[[threading.Event], Generator[Any, None, None]]) -> None:
        self._closed, self._busy = threading.Event(), threading.Lock()
        self._generator = generate(self._closed)
        self._owner: Owner | None = None

    @property
    def is_started(self) -> bool:
        return self._owner is not None

    def __next__(self) -> Any:
        self._owner = self._owner or Owner()
        self._owner.check()
        with self._busy:
            return next(self._generator)

    def close(self) -> None:
        self._closed.set()
        # Waiting would never end in a signal handler that has interrupted `__next__`.
        if self._busy.acquire(blocking=False):
            try:
                self._generator.close()
            finally:
                self._busy.release()
