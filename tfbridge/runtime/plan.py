"""A dataset as plain data: its source, its stages and its settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tfbridge.forks import cached_property
from tfbridge.order.deal import ENDLESS, Reader
from tfbridge.order.mix import Sampler
from tfbridge.order.records import Window
from tfbridge.runtime.source import Source
from tfbridge.vision.program import Op


@dataclass(frozen=True)
class Shuffle:
    buffer_size: int | None
    seed: int
    shuffle_files: bool


@dataclass(frozen=True)
class Repeat:
    count: int | None


@dataclass(frozen=True)
class Batch:
    size: int
    drop_last: bool


@dataclass(frozen=True)
class Map:
    function: Callable[..., Any]
    seed: int | None = None  # with one, the function also gets a random generator
    threads: int = 1

    @property
    def is_random(self) -> bool:
        return self.seed is not None


@dataclass(frozen=True)
class Transform:
    groups: tuple[tuple[tuple[str, ...], tuple[Op, ...]], ...]  # (fields, their ops)
    seed: int
    layout: str | None = None

    @property
    def is_random(self) -> bool:
        return any(op.draws for _, ops in self.groups for op in ops)


@dataclass(frozen=True, eq=False)
class Cut(Window):
    """A `take` or a `skip`, which knows the others that were made of the same order."""

    records: int = 0  # where it cuts, in one rank's records
    siblings: set[tuple[str, int]] = field(default_factory=set)

    @property
    def is_half(self) -> bool:
        """Whether it is one half of a split."""
        return splits(self.siblings, "skip" if self.start else "take", self.records)


def splits(cuts: set[tuple[str, int]], name: str, records: int) -> bool:
    """Whether one of `cuts` keeps only records that this `take` or `skip` leaves out."""
    if name == "take":
        return records > 0 and any(other == "skip" and at >= records for other, at in cuts)
    return any(other == "take" and at <= records for other, at in cuts)


Stage: TypeAlias = Shuffle | Repeat | Window | Batch | Map | Transform


def _has_stream(stage: Stage) -> bool:
    return isinstance(stage, Map | Transform) and stage.seed is not None


class Shard(NamedTuple):
    """Which part of its data a generator should give: part `index` of `count`.

    `seed` is the same for all readers and differs in each epoch.
    """

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    epoch: int
    seed: int


@dataclass(frozen=True)
class Generated:
    """The values that a function yields. One that waits may yield `WAITING`, to be cancellable."""

    WAITING: ClassVar[object] = object()

    function: Callable[[Shard], Any]
    copied: bool = False  # whether the function might write again to arrays that it has yielded
    sharded: bool = True  # not so for a queue, which is one reader's own


@dataclass(frozen=True)
class Flattened:
    """The values in the lists that a plan yields: how `filter` and `flat_map` run."""

    inner: Plan
    name: str


@dataclass(frozen=True)
class Mix:
    inputs: tuple[Plan, ...]
    sampler: Sampler

    @cached_property
    def stream_moves(self) -> tuple[int, ...]:
        """An input that would draw as an earlier one does gets the streams after theirs."""
        moves, taken, streams = [], set[tuple[int | None, int]](), 0
        for plan in self.inputs:
            moves.append(streams if plan.draws & taken else 0)
            taken |= replace(plan, first_stream=moves[-1]).draws
            streams += sum(map(_has_stream, plan.all_stages))
        return tuple(moves)


Origin: TypeAlias = Source | Generated | Flattened | Mix


@dataclass(frozen=True)
class Plan:
    source: Origin
    stages: tuple[Stage, ...] = ()
    cycle_length: int = 1
    block_length: int = 1
    with_key: bool = False
    skip_errors: bool = False
    max_errors: int = 100
    by: str = "auto"
    rank: int | None = None
    world_size: int | None = None
    even: bool = True
    threads: int | None = None
    read_ahead: int | None = None
    first_stream: int = 0  # of random draws; an input's may be moved past those of other inputs
    # What `take` and `skip` have cut from this order. Plans that keep the order share the set.
    cuts: set[tuple[str, int]] = field(default_factory=set, compare=False)

    def then(self, stage: Stage) -> Plan:
        cuts = set() if isinstance(stage, Shuffle | Repeat | Window) else self.cuts
        return replace(self, stages=(*self.stages, stage), cuts=cuts)

    def over(self, source: Origin) -> Plan:
        """A new plan, with this one's settings for sharing, threads and errors."""
        kept = (
            "skip_errors",
            "max_errors",
            "by",
            "rank",
            "world_size",
            "even",
            "threads",
            "read_ahead",
        )
        return Plan(source, **{name: getattr(self, name) for name in kept})

    @property
    def inputs(self) -> list[Plan]:
        """The plans that this one reads. Only the outermost plan keeps ranks in step."""
        source = self.source
        moved = [(source.inner, 0)] if isinstance(source, Flattened) else []
        if isinstance(source, Mix):
            moved = [*zip(source.inputs, source.stream_moves, strict=True)]
        return [
            replace(
                plan,
                by=plan.by if self.by == "auto" else self.by,
                even=False,
                threads=self.threads or plan.threads,
                first_stream=self.first_stream + move,
            )
            for plan, move in moved
        ]

    @property
    def streams(self) -> list[int]:
        """Which stream of random draws each stage has, counting on from those of its inputs."""
        inner = sum(_has_stream(stage) for plan in self.inputs for stage in plan.all_stages)
        return [*accumulate(map(_has_stream, self.stages), initial=self.first_stream + inner)][:-1]

    @property
    def draws(self) -> set[tuple[int | None, int]]:
        """The seed and stream of every stage that draws, its inputs' too."""
        own = {
            (stage.seed, stream)
            for stage, stream in zip(self.stages, self.streams, strict=True)
            if isinstance(stage, Map | Transform) and stage.is_random
        }
        return own.union(*(plan.draws for plan in self.inputs))

    def file_slots(self, readers: int) -> int:
        """How many file numbers its references use. A generator has one for each reader."""
        if isinstance(self.source, Source):
            return len(self.source.files)
        return sum(plan.file_slots(readers) for plan in self.inputs) if self.inputs else readers

    def first_files(self, readers: int) -> list[int]:
        """Where each input's file numbers start."""
        return [0, *accumulate(plan.file_slots(readers) for plan in self.inputs)]

    def locate(self, file: int, readers: int) -> tuple[Source | None, int]:
        """The source that a file number belongs to, and its number there."""
        for plan in self.inputs:
            if file < (slots := plan.file_slots(readers)):
                return plan.locate(file, readers)
            file -= slots
        return self.source if isinstance(self.source, Source) else None, file

    @property
    def sources(self) -> list[Source]:
        if isinstance(self.source, Source):
            return [self.source]
        return [source for plan in self.inputs for source in plan.sources]

    @property
    def files(self) -> list[str]:
        return [file for source in self.sources for file in source.files]

    @property
    def all_stages(self) -> list[Stage]:
        """Those of its inputs too."""
        return [*(stage for plan in self.inputs for stage in plan.all_stages), *self.stages]

    @property
    def shuffled(self) -> bool:
        """Whether any record may come last."""
        inherited = bool(self.inputs) and all(plan.shuffled for plan in self.inputs)
        return inherited or any(isinstance(stage, Shuffle) for stage in self.stages)

    @property
    def reordered_by(self) -> str | None:
        """The stage that changes the order from epoch to epoch, if any does."""
        if any(isinstance(stage, Shuffle) for stage in self.all_stages):
            return "shuffle"
        mix = self.source if isinstance(self.source, Mix) else None
        if mix and len(mix.inputs) > 1 and not (mix.sampler.stop_at_first and self.seekable):
            return "mix"
        return next(filter(None, (plan.reordered_by for plan in self.inputs)), None)

    @property
    def batch(self) -> Batch | None:
        return next((stage for stage in self.stages if isinstance(stage, Batch)), None)

    @property
    def seekable(self) -> bool:
        if isinstance(self.source, Mix):
            return all(plan.seekable and not plan.by_files for plan in self.inputs)
        return isinstance(self.source, Source) and self.source.seekable

    @property
    def on_values(self) -> bool:
        """Whether the stages order loaded values, not references."""
        return not isinstance(self.source, Source) and not self.seekable

    @property
    def may_wait(self) -> bool:
        """Whether a value may be long in coming, even until the consumer has had the last."""
        return isinstance(self.source, Generated) or any(plan.may_wait for plan in self.inputs)

    @property
    def countable(self) -> bool:
        return self.source.countable if isinstance(self.source, Source) else self.seekable

    @property
    def by_files(self) -> bool:
        return self.by == "files" or (self.by == "auto" and not self.seekable)

    def is_alone(self, reader: Reader) -> bool:
        """Whether a reader cannot know the others' counts, so has its own buffers and tail."""
        return self.on_values or (self.by_files and not self.countable and reader.count > 1)

    def needs_vote(self, reader: Reader) -> bool:
        """Whether ranks can only stay in step by telling each other what they have."""
        return self.even and reader.world_size > 1 and self.is_alone(reader)

    @property
    def endless(self) -> bool:
        inner = [plan.endless for plan in self.inputs]
        stops = isinstance(self.source, Mix) and self.source.sampler.stop_at_first
        endless = all(inner) if stops else any(inner)
        for stage in self.stages:
            if isinstance(stage, Repeat):
                endless = stage.count is None or (endless and stage.count > 0)
            elif isinstance(stage, Window):
                endless &= stage.stop >= ENDLESS
        return endless
