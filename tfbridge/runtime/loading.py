"""Turns references into delivered values: load, transform, map and batch."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from tfbridge import forks
from tfbridge.errors import Error, RowError
from tfbridge.order.random import record_words
from tfbridge.order.refs import Integers, Refs
from tfbridge.ragged import collate, example_of, has_rows
from tfbridge.runtime.columns import Blaming, Columns, as_batch, as_examples, resolved
from tfbridge.runtime.copying import ReuseGuard, copied
from tfbridge.runtime.memory import Memory
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.plan import Batch, Map, Plan, Transform
from tfbridge.runtime.source import Source
from tfbridge.runtime.transforms import (
    FusedTransform,
    only_decodes,
    transform_batch,
    transform_examples,
)
from tfbridge.runtime.turns import Turn, is_in_order
from tfbridge.runtime.values import size_of
from tfbridge.storage.files import DataFile

Value = TypeVar("Value")
Chosen = list[int] | None  # some rows, or all
Attempt = Callable[[Refs, Chosen], Value]
Numbered = tuple[int, Map | Transform]  # with its stream of random draws

# Unbatched records are loaded in groups, which end at the first of these limits.
_GROUP_SECONDS = 0.05
_GROUP_BYTES = 1 << 22
_LARGEST_GROUP = 512
_SIZED = (np.ndarray, list)


@runtime_checkable
class Sliced(Protocol):
    """A source that may start partway into a file. Errors count records from the file's start."""

    def first_record(self, file: int) -> int: ...


class Unfinished(NamedTuple):
    """A batch before the stages that follow `batch`, so that its rows can join other batches."""

    batch: Any
    table: Integers  # of its references


@dataclass(slots=True)
class Loaded:
    """One batch, or several single examples. None stands for an item whose records were skipped.

    `error` belongs after the items, so that it comes at the same place however they were grouped.
    """

    items: list[Any]
    skipped: list[tuple[Error, int]] = field(default_factory=list)  # each with its max_errors
    examples: int = 1  # in each item
    error: BaseException | None = None
    size: int = 0  # of single examples before any map, in bytes
    unfinished: Unfinished | None = None


class Loading:
    """Runs a plan's stages that need values. Every method may run on several threads.

    `source` loads columns, or is a function that gives examples which are already loaded.
    """

    def __init__(
        self,
        plan: Plan,
        source: Source | Callable[[Refs, Turn], Loaded],
        memory: Memory,
        monitor: Monitor,
        readers: int,
    ) -> None:
        self._plan, self._monitor, self._readers = plan, monitor, readers
        self._source = source if isinstance(source, Source) else None
        self._fetch = None if isinstance(source, Source) else source
        self._fused: list[FusedTransform] = []
        self._per_example: list[Numbered] = []
        self._per_batch: list[Numbered] = []
        batched = False
        for stage, stream in zip(plan.stages, plan.streams, strict=True):
            batched |= isinstance(stage, Batch)
            fusable = isinstance(source, Source) and not self._per_example and not self._per_batch
            if isinstance(stage, Transform) and fusable:
                self._fused.append(FusedTransform(stage, stream))
            elif isinstance(stage, Map | Transform):
                (self._per_batch if batched else self._per_example).append((stream, stage))
        self._guards = {id(one): ReuseGuard() for one in plan.stages if isinstance(one, Map)}
        self._runs = _runs(self._per_example)
        # Arrays that are split into examples first are not the ones that get delivered.
        self._memory = memory if plan.batch and not self._per_example else Memory()
        self._delivered = memory
        self.group_size = 1

    def batch(self, refs: Refs, turn: Turn, keep_unfinished: bool = False) -> Loaded:
        if self._fetch is None:
            loaded = Loaded([None])
            refs, sound = self._sound(lambda own, _: self._columns(own), refs, loaded)
            columns = sound or {}
            by_example = (
                as_examples(columns, len(refs), self._memory) if self._per_example else None
            )
        else:
            loaded = self._fetch(refs, turn)
            by_example = [example for example in loaded.items if example is not None]
            refs = refs.gather(np.flatnonzero([example is not None for example in loaded.items]))
        batch = None
        if by_example is not None:
            refs, batch = self._collated(by_example, refs, turn, loaded)
        elif len(refs):
            batch = self._placed(refs, lambda: as_batch(columns, self._memory))
        unfinished = Unfinished(copied(batch), refs.table) if keep_unfinished else None
        if self._per_batch:
            refs, batch = self.finished(batch, refs, turn, loaded)
        return Loaded([batch], loaded.skipped, len(refs), unfinished=unfinished)

    def finished(self, batch: Any, refs: Refs, turn: Turn, loaded: Loaded) -> tuple[Refs, Any]:
        """A batch after the stages that follow `batch`, and the records that are still in it."""
        for stream, stage in self._per_batch:
            if not len(refs):
                break
            with turn.running(stage):
                if isinstance(stage, Map):
                    batch = self._call(stage, stream, batch, refs, 0)
                else:
                    attempt = partial(self._transformed_batch, stream, stage, batch)
                    refs, batch = self._sound(attempt, refs, loaded, has_rows(batch, len(refs)))
        return refs, batch

    def examples(self, refs: Refs, turn: Turn) -> Loaded:
        began, waited = time.perf_counter(), turn.waited
        loaded = Loaded([])
        try:
            self._add_examples(refs, loaded, turn)
        except Exception as error:
            loaded.error = error
        for run in self._runs:
            self._change_each(run, refs, loaded, turn)
        turn.release()
        seconds = time.perf_counter() - began - (turn.waited - waited)
        fitting = len(refs) * _GROUP_SECONDS / max(seconds, 1e-6)
        # A map may make its examples larger, or keep what it was given out of sight.
        first = next((item for item in loaded.items if item is not None), None)
        size = max(loaded.size, len(refs) * size_of(first), 1)
        fitting = min(fitting, len(refs) * _GROUP_BYTES / size)
        self.group_size = max(1, min(int(fitting), 2 * self.group_size, _LARGEST_GROUP))
        return loaded

    def _add_examples(self, refs: Refs, loaded: Loaded, turn: Turn) -> None:
        examples: list[Any]
        if self._fetch is not None:
            fetched = self._fetch(refs, turn)
            examples, loaded.skipped = fetched.items, fetched.skipped
            loaded.size += fetched.size or len(refs) * size_of(examples[0])
        else:
            try:
                columns = self._columns(refs)
                examples = as_examples(columns, len(refs), self._memory)
                loaded.size += size_of(columns)
            except Error as error:
                if len(refs) > 1:
                    for row in range(len(refs)):
                        self._add_examples(refs.slice(row, row + 1), loaded, turn)
                    return
                self._pass_over(error, loaded)
                examples = [None]
        loaded.items += examples

    def _change_each(self, run: list[Numbered], refs: Refs, loaded: Loaded, turn: Turn) -> None:
        """An error cuts the examples off at its own."""
        examples, row = loaded.items, 0
        try:
            with turn.running(run[0][1]):
                for row, example in enumerate(examples):
                    if example is not None:
                        _, changed = self._changed(run, [example], refs.slice(row, row + 1), loaded)
                        examples[row] = changed[0] if changed else None
        except Exception as error:
            loaded.error = error
            del examples[row:]

    def _sound(
        self, attempt: Attempt[Value], refs: Refs, loaded: Loaded, can_skip: bool = True
    ) -> tuple[Refs, Value | None]:
        """The records for which `attempt` works, and its result. After a fault, each is tried."""
        try:
            return refs, attempt(refs, None)
        except Error as error:
            if not can_skip:
                error.drop_skip_advice()
                raise
            self._pass_over(error, Loaded([]))
        sound = []
        for row in range(len(refs)):
            try:
                attempt(refs.slice(row, row + 1), [row])
                sound.append(row)
            except Error as error:
                self._pass_over(error, loaded)
        refs = refs.gather(np.array(sound, np.int64))
        return refs, attempt(refs, sound) if sound else None

    def _pass_over(self, error: Error, loaded: Loaded) -> None:
        if self._plan.skip_errors or not self._plan.sources:  # a generator has no on_error
            error.drop_skip_advice()
        if not (self._plan.skip_errors and error.skippable):
            raise error
        loaded.skipped.append((error.with_traceback(None), self._plan.max_errors))

    def _columns(self, refs: Refs) -> Columns:
        source, count = self._source, len(refs)
        assert source is not None

        def load() -> Columns:
            columns = source.load(refs, self._memory)
            for name, column in columns.items():
                if isinstance(column, _SIZED) and len(column) != count:
                    rows = f"{len(column)} rows of {name!r} for {count} records"
                    raise ValueError(f"{type(source).__name__}.load gave {rows}")
            for stage in self._fused:
                columns = stage.apply(columns, refs, self._memory)
            for name, column in columns.items():
                if type(column) is not np.ndarray:
                    with Blaming(name):
                        columns[name] = resolved(column, self._memory)
            return columns

        columns = self._placed(refs, load)
        if self._plan.with_key:
            columns["key"] = source.keys(refs)
        return columns

    def _collated(
        self, examples: list[Any], refs: Refs, turn: Turn, loaded: Loaded
    ) -> tuple[Refs, Any]:
        for run in self._runs:
            if not examples:
                break
            stream, stage = run[0]
            with turn.running(stage):
                last = run is self._runs[-1]
                if last and isinstance(stage, Transform) and only_decodes(stage, examples):
                    # Decoding straight into the batch saves a copy of every image.
                    attempt = partial(self._transformed_batch, stream, stage, collate(examples))
                    return self._sound(attempt, refs, loaded)
                refs, examples = self._changed(run, examples, refs, loaded)
        if not (self._per_batch and is_in_order(self._per_batch[0][1])):
            turn.release()
        return refs, collate(examples) if examples else None

    def _changed(
        self, run: list[Numbered], examples: list[Any], refs: Refs, loaded: Loaded
    ) -> tuple[Refs, list[Any]]:
        stream, stage = run[0]
        if isinstance(stage, Transform):
            attempt = partial(self._transformed_examples, stream, stage, examples)
            refs, transformed = self._sound(attempt, refs, loaded)
            return refs, transformed or []
        changed = []
        for row, example in enumerate(examples):
            for stream, stage in run:
                assert isinstance(stage, Map)
                example = self._call(stage, stream, example, refs, row)
            changed.append(example)
        return refs, changed

    def _transformed_examples(
        self, stream: int, stage: Transform, examples: list[Any], refs: Refs, rows: Chosen
    ) -> list[Any]:
        own = examples if rows is None else [examples[row] for row in rows]
        return self._placed(refs, lambda: transform_examples(stage, stream, own, refs))

    def _transformed_batch(
        self, stream: int, stage: Transform, batch: Any, refs: Refs, rows: Chosen
    ) -> Any:
        own = batch if rows is None else collate([example_of(batch, row) for row in rows])
        memory = self._delivered
        return self._placed(refs, lambda: transform_batch(stage, stream, own, refs, memory))

    def _call(self, stage: Map, stream: int, value: Any, refs: Refs, row: int) -> Any:
        self._monitor.check_cancelled()
        forks.allow_fork()
        arguments = [value]
        if stage.seed is not None:
            words = record_words(stage.seed, stream << 32, refs.slice(row, row + 1), 4)
            arguments.append(np.random.default_rng(words[0]))
        try:
            result = self._guards[id(stage)].call(stage.function, *arguments)
        except StopIteration as error:  # which would otherwise end the pass in silence
            raise RuntimeError("a map function raised StopIteration") from error
        except Exception as error:
            file, record = self._place(refs, row)
            error.add_note(f"in a map function, from record {record} of {file!r}")
            raise
        if result is None:
            raise TypeError(f"the map function {stage.function!r} returned None, not its result")
        return result

    def _place(self, refs: Refs, row: int) -> tuple[str, int]:
        source, file = self._plan.locate(int(refs.file[row]), self._readers)
        first = source.first_record(file) if isinstance(source, Sliced) else 0
        name = source.files[file] if source else "a generator"
        return DataFile.named(name).name, first + int(refs.record[row])  # without a URL's secrets

    def _placed(self, refs: Refs, action: Callable[[], Value]) -> Value:
        """Run `action`, and give an error about one of its rows the file and record."""
        try:
            return action()
        except RowError as error:
            ref = refs.slice(error.row, error.row + 1)
            offsets = self._source.offsets(ref) if self._source is not None else None
            file, record = self._place(ref, 0)
            placed = error.kind.at(
                file,
                error.problem,
                record=record,
                offset=offsets[0] if offsets else None,
                field=error.field,
            )
            placed.fault = error.fault
        raise placed


def _runs(stages: list[Numbered]) -> list[list[Numbered]]:
    """Neighbouring functions that run in order go together, so that they are called as a plain
    loop would call them. Any other stage stands alone."""
    runs: list[list[Numbered]] = []
    for one in stages:
        if runs and is_in_order(runs[-1][-1][1]) and is_in_order(one[1]):
            runs[-1].append(one)
        else:
            runs.append([one])
    return runs
