"""Adds up where a reader's time goes. It reads clocks for each task, never for each row."""

from __future__ import annotations

import threading
import time
from operator import add
from typing import NamedTuple

from tfbridge import native

# A look at the GIL can take 10 ms of one thread, so they grow rarer by this much each time.
_SAMPLE_STEP_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 5.0
_TALLY_SECONDS = 0.03


class Costs(NamedTuple):
    """In seconds, summed over threads."""

    computing: float = 0.0  # on a core, or waiting for one
    blocked: float = 0.0  # loading, but asleep
    in_order: float = 0.0  # in functions that run one call at a time
    concurrent: float = 0.0  # in those that do not
    on_examples: float = 0.0  # making single examples, and batching those of a function
    moving: float = 0.0  # sending batches to another process or a device
    gil_samples: int = 0
    gil_held: int = 0

    def plus(self, other: Costs) -> Costs:
        return Costs(*map(add, self, other))


class _Tally(threading.local):
    """One thread's loading since it last asked the scheduler, which is too slow for every task."""

    runnable: float | None = None
    seconds = due = 0.0


class Meter:
    def __init__(self) -> None:
        self.total, self._lock, self._tally = Costs(), threading.Lock(), _Tally()
        self._next_sample = time.perf_counter() + 2 * _SAMPLE_STEP_SECONDS

    def add(self, costs: Costs) -> None:
        with self._lock:
            self.total = self.total.plus(costs)

    def add_moving(self, seconds: float) -> None:
        self.add(Costs(moving=seconds))

    def begin(self) -> float:
        """The time, for `end` on the same thread."""
        if self._tally.runnable is None:
            self._tally.runnable = native.runnable_seconds()
        return time.perf_counter()

    def end(self, began: float, waited: float = 0, *in_python: float) -> None:
        """Count a piece of loading, of which `waited` seconds went to waiting for other threads."""
        now, tally = time.perf_counter(), self._tally
        tally.seconds += now - began - waited
        if any(in_python):
            in_order, concurrent, on_examples = in_python
            self.add(Costs(0, 0, in_order, concurrent, on_examples))
        if now < tally.due or tally.runnable is None:
            return
        computing = min(native.runnable_seconds() - tally.runnable, tally.seconds)
        blocked = tally.seconds - computing
        tally.runnable, tally.seconds, tally.due = None, 0.0, now + _TALLY_SECONDS
        if is_due := now > self._next_sample:
            pause = _SAMPLE_STEP_SECONDS * (1 + self.total.gil_samples)
            self._next_sample = now + min(pause, _LONGEST_PAUSE_SECONDS)
        # On a busy machine a thread that waits for the GIL does not sleep in every tally.
        sleeps = blocked > computing / 10 or self.total.blocked > self.total.computing / 10
        held = is_due and sleeps and native.is_gil_held()
        self.add(Costs(computing, blocked, gil_samples=is_due, gil_held=held))
