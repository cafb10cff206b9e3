"""What was measured, and the ratios drawn from it."""

import statistics
from dataclasses import dataclass, field

OURS = "tfbridge"


@dataclass
class Result:
    """One contender's rounds. Memory is in bytes and time in seconds."""

    name: str
    label: str
    absent: bool = False
    error: str | None = None
    rates: list[float] = field(default_factory=list)
    first_batches: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    import_memory: int = 0
    disk_bytes: list[int] = field(default_factory=list)

    @property
    def valid(self) -> bool:
        return bool(self.rates) and self.error is None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def spread(self) -> float:
        return (max(self.rates) - min(self.rates)) / self.rate

    @property
    def first_batch(self) -> float:
        return statistics.median(self.first_batches)

    @property
    def peak(self) -> float:
        return statistics.median(self.peaks)


@dataclass
class Comparison:
    """Results of the same rounds, with the ratio that tfbridge must reach, if there is one."""

    title: str
    results: list[Result]
    required: float | None = None
    # The label that ratios refer to, where that is not the fastest peer.
    against: str | None = None
    note: str = ""
    unit: str = "Examples"

    @property
    def baseline(self) -> Result | None:
        candidates = [
            result
            for result in self.results
            if (result.label == self.against if self.against else result.name != OURS)
        ]
        valid = [result for result in candidates if result.valid]
        return max(valid, key=lambda result: result.rate, default=None)

    def ratio(self, result: Result) -> float | None:
        baseline = self.baseline
        return result.rate / baseline.rate if baseline and result.valid else None

    def met(self, result: Result) -> bool | None:
        ratio = self.ratio(result)
        if result.name != OURS or ratio is None or self.required is None:
            return None
        # A peer that failed might have been the fastest.
        if any(other.error for other in self.results):
            return None
        return ratio >= self.required
