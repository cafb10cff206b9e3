"""Adds up what a Loader has delivered."""

from __future__ import annotations

import time
from typing import Any

from tfbridge.runtime.passes import Item, Report


class Stats:
    """The clock runs only during passes."""

    def __init__(self) -> None:
        self.stopped_early = 0
        self._examples = self._bytes = self._skipped = self._replaced = 0
        self._seconds = self._waited = 0.0
        self._reports: dict[int, Report] = {}
        self._clock = 0.0

    def begin_pass(self) -> None:
        self._skipped += sum(report.skipped for report in self._reports.values())
        self._replaced += sum(report.replaced for report in self._reports.values())
        self._reports, self._clock = {}, time.perf_counter()

    def tick(self, *, waited: bool) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self._seconds += self._clock - before
        self._waited += (self._clock - before) * waited

    def take_report(self, note: Item) -> None:
        if note.report:
            self._reports[note.worker] = note.report

    def count(self, note: Item) -> None:
        self._examples += note.examples
        self._bytes += note.size

    def summary(self) -> dict[str, Any]:
        reports, seconds = list(self._reports.values()), self._seconds or float("inf")
        fills = [report.shuffle_fill for report in reports if report.shuffle_fill is not None]
        return {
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
