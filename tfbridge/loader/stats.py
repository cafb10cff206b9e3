"""Adds up what a Loader has delivered."""

from __future__ import annotations

import time
from functools import reduce
from typing import Any

from tfbridge.loader.bottleneck import Setup, verdict
from tfbridge.runtime.costs import Costs, Meter
from tfbridge.runtime.passes import Item, Report


class Stats:
    """The clock runs only during passes."""

    def __init__(self) -> None:
        self.stopped_early = 0
        self._examples = self._bytes = self._skipped = self._replaced = 0
        self._seconds = self._waited = self._starting = 0.0
        self._items = 0
        self._reports: dict[int, Report] = {}
        self._clock = 0.0
        self._setup: Setup | None = None
        self._earlier_costs, self.moving = Costs(), Meter()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_earlier_costs": self._costs_before_reports(), "moving": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, moving=Meter())

    def _costs_before_reports(self) -> Costs:
        return self._earlier_costs.plus(self.moving.total)

    def begin_pass(self, setup: Setup) -> None:
        self._setup = setup
        self._skipped += sum(report.skipped for report in self._reports.values())
        self._replaced += sum(report.replaced for report in self._reports.values())
        self._earlier_costs = self._with_reported(self._earlier_costs)
        self._reports, self._clock = {}, time.perf_counter()

    def tick(self, *, waited: bool) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._seconds += self._clock - before
        self._waited += (self._clock - before) * waited
        if not self._starting and waited:
            self._starting = self._seconds

    def take_report(self, note: Item) -> None:
        if note.report:
            self._reports[note.worker] = note.report

    def count(self, note: Item) -> None:
        self._items += 1
        self._examples += note.examples
        self._bytes += note.size

    def _with_reported(self, costs: Costs) -> Costs:
        return reduce(Costs.plus, (one.costs for one in [*self._reports.values()]), costs)

    def summary(self) -> dict[str, Any]:
        reports, seconds = list(self._reports.values()), self._seconds or float("inf")
        fills = [report.shuffle_fill for report in reports if report.shuffle_fill is not None]
        costs = self._with_reported(self._costs_before_reports())
        # The first wait is for indexes and buffers, and says nothing of a long run.
        steady = (seconds - self._starting) or seconds
        waiting = (self._waited - self._starting) / steady
        setup = self._setup if self._items > 1 else None
        named = verdict(costs, steady, waiting, setup) if setup else (None, None)
        return {
            "bottleneck": named[0],
            "advice": named[1],
            "examples": self._examples,
            "examples_per_second": self._examples / seconds,
            "bytes_per_second": self._bytes / seconds,
            "wait_fraction": self._waited / seconds,
            "read_ahead_fill": sum(one.read_ahead_fill for one in reports) / (len(reports) or 1),
            "shuffle_fill": sum(fills) / len(fills) if fills else None,
            "skipped": self._skipped + sum(report.skipped for report in reports),
            "replaced": self._replaced + sum(report.replaced for report in reports),
            "stopped_early": self.stopped_early,
        }
