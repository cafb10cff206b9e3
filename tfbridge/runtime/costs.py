"""Adds up where a reader's time goes. It reads clocks for each task, never for each row."""

from __future__ import annotations

import threading
import time
from operator import add
from typing import NamedTuple

from tfbridge import native

# A look at the GIL can take 10 ms of one thread, so they grow rarer by this much each time.
_SAMPLE_STEP_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 5.0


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


class Meter:
    def __init__(self) -> None:
        self.total, self._lock = Costs(), threading.Lock()
        self._next_sample = time.perf_counter() + 2 * _SAMPLE_STEP_SECONDS

    def add(self, costs: Costs) -> None:
        with self._lock:
            self.total = self.total.plus(costs)

    def add_moving(self, seconds: float) -> None:
        self.add(Costs(moving=seconds))

    def begin(self) -> tuple[float, float]:
        """This thread's clocks, for `end`."""
        return time.perf_counter(), native.runnable_seconds()

    def end(self, began: tuple[float, float], waited: float = 0, *in_python: float) -> None:
        """Count a piece of loading, of which `waited` seconds went to waiting for other threads."""
        now, computing = time.perf_counter(), native.runnable_seconds() - began[1]
        if is_due := now > self._next_sample:
            pause = _SAMPLE_STEP_SECONDS * (1 + self.total.gil_samples)
            self._next_sample = now + min(pause, _LONGEST_PAUSE_SECONDS)
        blocked = max(now - began[0] - computing - waited, 0)
        held = is_due and blocked > computing / 10 and native.is_gil_held()
        in_order, concurrent, on_examples = in_python or (0, 0, 0)
        self.add(Costs(computing, blocked, in_order, concurrent, on_examples, 0, is_due, held))
