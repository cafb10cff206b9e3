"""Keeps `take` and `skip` from making a split that leaks, or giving less than was asked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tfbridge.errors import Error
from tfbridge.order.deal import ENDLESS
from tfbridge.order.records import Settle, Window
from tfbridge.runtime.plan import Cut, Generated, Plan, splits

_BITS = 62  # they travel between ranks as an int64


def cut_of(plan: Plan, name: str, count: int) -> Cut:
    """The stage for `take(count)` or `skip(count)`."""
    records, reorderer = count * (plan.batch.size if plan.batch else 1), plan.reordered_by
    if count and reorderer:
        advice = (
            f"so a training and a validation set would share records. Put take and skip before "
            f"{reorderer}; to continue a run, use tb.Loader's load_state_dict"
        )
        if name == "skip" and not plan.batch:
            raise ValueError(
                f"skip cannot follow {reorderer}: it would leave out other records in each "
                f"epoch, {advice}"
            )
        if splits(plan.cuts, name, records):
            raise ValueError(
                f"take and skip cannot split a dataset after {reorderer}: they would cut another "
                f"order in each epoch, {advice}"
            )
    if count:
        plan.cuts.add((name, records))
    edge = {"start" if name == "skip" else "stop": count}
    return Cut(**edge, records=records, siblings=plan.cuts)


def check_readers(stage: Window, *, counted: bool) -> None:
    """For a `take` or `skip` of which each of several readers would make its own choice."""
    is_half = isinstance(stage, Cut) and stage.is_half
    if counted and is_half:
        raise Error(
            "take and skip cannot split these batches: readers share the data by files, so which "
            "records a step holds depends on how many readers there are. Put take and skip "
            "before batch"
        )
    if not counted and (is_half or stage.start):
        raise Error(
            f"{'skip' if stage.start else 'take'} cannot split data of unknown counts among "
            "several readers: which records it chose would depend on how many readers there are. "
            "Put take and skip before filter or flat_map, give remote files their index=, or "
            "split inside the generator"
        )


def split_generators(plan: Plan, is_split: bool = False) -> Iterator[Generated]:
    """The generators whose order a `take` or a `skip` of a split rests on."""
    is_split |= any(isinstance(stage, Cut) and stage.is_half for stage in plan.stages)
    if is_split and isinstance(plan.source, Generated):
        yield plan.source
    for inner in plan.inputs:
        yield from split_generators(inner, is_split)


class Outcome(NamedTuple):
    """How readers' parts of each `take` came out, with a bit for each."""

    short: int = 0
    spare: int = 0

    def merged(self, other: Outcome) -> Outcome:
        """Raises if one reader fell short while another had more."""
        both = Outcome(self.short | other.short, self.spare | other.spare)
        if both.short & both.spare:
            raise Error(
                "take is divided evenly among readers where counts are unknown, and one ran out "
                "while another had more, so it would give too few. Take fewer, put take before "
                "filter or flat_map, or use one reader"
            )
        return both

    def check_unshared(self) -> None:
        """For ranks that cannot compare their outcomes."""
        if self.short:
            raise Error(
                "take is divided evenly among readers where counts are unknown, and this one ran "
                "out while other ranks may have more. Take fewer, leave take out to read all, or "
                "put it before filter or flat_map"
            )


class Takes:
    """Collects one reader's outcome."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._short: set[int] = set()
        self._spare: set[int] = set()
        self.outcome = Outcome()

    def settler(self, stage: Window) -> Settle | None:
        if stage.stop >= ENDLESS:
            return None
        windows = [one for one in self.plan.all_stages if isinstance(one, Window)]
        place = next(place for place, one in enumerate(windows) if one is stage)
        return partial(self._settle, 1 << place % _BITS)

    def _settle(self, bit: int, short: bool, read_on: Callable[[], object]) -> None:
        if short:
            self._short.add(bit)
        elif bit not in self._spare and _finds_more(read_on):
            self._spare.add(bit)
        self.outcome = Outcome(sum(self._short), sum(self._spare))


def _finds_more(read_on: Callable[[], object]) -> bool:
    try:
        return bool(read_on())
    except Exception:  # a fault in what was not taken harms nobody
        return True
