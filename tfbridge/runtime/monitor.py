"""What all parts of one reader's pass share: whether it is cancelled, its faults, its progress."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from tfbridge.errors import Error
from tfbridge.runtime.costs import Meter
from tfbridge.runtime.node import Node
from tfbridge.runtime.takes import Takes

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2

Faults: TypeAlias = set[tuple[str | None, object]]  # those that count towards max_errors

log = logging.getLogger("tfbridge")


class CancelledError(Exception):
    """The pass was closed while this work was in progress."""


class Monitor:
    """Only the `first` reader shows progress. Skipped faults are logged, or go to `report_to`."""

    def __init__(
        self,
        root: Node,
        *,
        first: bool,
        report_to: Callable[[Error], None] | None = None,
        faults: Faults | None = None,
    ) -> None:
        self._report = report_to or partial(log.warning, "skipped %s")
        self.cancelled = False
        self.takes, self.meter = Takes(root), Meter()
        self.calls = threading.Lock()  # held while a user's function runs
        self.skipped = self.replaced = 0
        self.shuffle_fill: float | None = None
        self._lock = threading.Lock()
        self._faults = set() if faults is None else faults
        self._visible = first and bool(sys.stderr) and sys.stderr.isatty()
        self._next_line = time.monotonic() + _QUIET_SECONDS
        self._shown = False

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise CancelledError

    def skip(self, error: Error, limit: int, *, count: bool = True) -> None:
        """Pass over a fault. One that comes round again in a later epoch is only counted."""
        with self._lock:
            self.skipped += count
            if (error.path, error.fault or error.record) in self._faults:
                return
            self._faults.add((error.path, error.fault or error.record))
            if len(self._faults) > limit:
                raise error._as_last_of(f"more than max_errors={limit} faults")
        if count:
            self._report(error)

    def watch_shuffle(self, fill: float) -> None:
        self.shuffle_fill = fill
        self.progress("filling the shuffle buffer", fill)

    def progress(self, task: str, done: float) -> None:
        """Show a line on a terminal, if the wait for the first batch is long."""
        if self._visible and done < 1 and (now := time.monotonic()) >= self._next_line:
            self._next_line, self._shown = now + _REFRESH_SECONDS, True
            bar = "#" * round(20 * done)
            print(
                f"\r\x1b[Ktfbridge: {task} [{bar:.<20}] {done:.0%}",
                end="",
                file=sys.stderr,
                flush=True,
            )

    def end_progress(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._visible = self._shown = False
