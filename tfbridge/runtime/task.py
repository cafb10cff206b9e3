"""One load through a tree: what is asked of it, what it gives, and what it does about faults."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfbridge.columns import moving
from tfbridge.columns.collate import collate, has_rows
from tfbridge.columns.copying import copied
from tfbridge.columns.kinds import (
    Blaming,
    Collated,
    Columns,
    Deferred,
    Objects,
    as_batch,
    as_examples,
    is_encoded,
)
from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.names import ROOT, is_among, keys_to, picked
from tfbridge.errors import Error, RowError
from tfbridge.order.refs import Integers, Refs, concatenate, inverse
from tfbridge.runtime.node import Node, Policy
from tfbridge.runtime.turns import Line, Turn

Value = TypeVar("Value")

_ROW_BYTES = 128  # what a row costs beyond its values


@dataclass(slots=True)
class Loaded:
    """The rows that a node gave, of those that it was asked for. The others were skipped.

    Where examples are delivered singly, an `error` comes after the rows before it, so that it has
    the same place however they were grouped. `end` is that place.
    """

    refs: Refs
    columns: Columns
    kept: Integers | None = None  # each row's place among those asked for, unless all are here
    error: BaseException | None = None
    end: int = 0

    def __len__(self) -> int:
        return len(self.refs)

    @property
    def places(self) -> Integers:
        return np.arange(len(self)) if self.kept is None else self.kept

    def size(self) -> int:
        return sum(moving.size_of_column(column) for column in self.columns.values())

    def holding(self, columns: Columns) -> Loaded:
        return Loaded(self.refs, columns, self.kept, self.error, self.end)

    def only(self, fields: Collection[str] | None) -> Loaded:
        """Without the columns that will not be read, which so are never decoded."""
        if fields is None:
            return self
        own = {name: one for name, one in self.columns.items() if is_among(name, fields)}
        if isinstance(examples := self.columns.get(ROOT), Objects):
            are_there = all(keys_to(one, field) for one in examples for field in fields)
            own[ROOT] = Objects(picked(one, fields, "") for one in examples if are_there)
        else:
            are_there = all(any(is_among(name, [field]) for name in own) for field in fields)
        return self.holding(own) if are_there else self  # whoever reads them says what is missing

    def take(self, rows: Integers) -> Loaded:
        columns = self.columns.items() if len(rows) else ()
        own = {name: moving.taken(column, rows) for name, column in columns}
        return Loaded(self.refs.gather(rows), own, self.places[rows], self.error, self.end)

    def until(self, place: int, error: BaseException) -> Loaded:
        loaded = self.take(np.flatnonzero(self.places < place))
        loaded.error, loaded.end = error, place
        return loaded


class Unfinished(NamedTuple):
    """A batch before the functions that follow `batch`, so that its rows can join other batches."""

    batch: Any  # or the list of its examples, as it always is once they are regrouped
    table: Integers  # of its references


class Window(NamedTuple):
    """Each reference has a step as its offset, and its episode's number of steps as its size."""

    offsets: Mapping[str, Integers]  # a single number for a field that gets no window axis
    repeated: Collection[str]  # fields that are known to have no steps
    # For any other field: given, for each episode, whether it has an item for every step.
    has_steps: Callable[[str, Callable[[], Array]], bool]

    def steps(self, field: str, refs: Refs, memory: Memory) -> Integers:
        """[row, place in the window], where the nearest step stands for one that is not there."""
        wanted = memory.scratch((len(refs), self.offsets[field].size), np.int64)
        np.add(refs.offset[:, None], self.offsets[field], out=wanted)
        np.minimum(np.maximum(wanted, 0, out=wanted), refs.size[:, None] - 1, out=wanted)
        return wanted


class Task(NamedTuple):
    """A node passes `_replace`d copies to its inputs."""

    memory: Memory  # for what is delivered
    scratch: Memory
    turn: Turn
    skipped: list[tuple[Error, int]]  # each with its max_errors
    sizes: list[int]  # in bytes, of what was read or given to functions
    singly: bool  # whether the rows are delivered one at a time
    for_batch: bool = False  # whether they reach a batch with no function between
    fields: Collection[str] | None = None  # the only ones that will be read
    own_rows: bool = False  # whether examples may be kept for long, and so must not be views
    keeps_turn: bool = False  # whether a function that runs in order comes next
    unfinished: list[Unfinished] | None = None  # gains this batch, if ranks may regroup it
    window: Window | None = None  # asks for these steps of each row, and not for all
    regrouped: Unfinished | None = None  # is loaded in place of the references

    @staticmethod
    def alone(memory: Memory) -> Task:
        """For a load that calls no function, outside any stream."""
        return Task(memory, memory, Line(threading.Lock()).join(), [], [], singly=False)

    def sound(self, node: Node, given: Loaded, attempt: Callable[[Loaded], Columns]) -> Loaded:
        """What `attempt` makes of the rows for which it works. After a fault, it is tried on parts.

        `node` is any whose file numbers the rows have.
        """
        if not len(given):
            return given
        try:
            return given.holding(self.placed(node, given.refs, attempt, given))
        except Error as error:
            if not self.singly:
                _check_skippable(node, given, error)
        parts, waiting = list[Loaded](), np.array_split(np.arange(len(given)), 2)[::-1]
        end: tuple[int, Error] | None = None
        while waiting and not end:
            if not len(part := given.take(rows := waiting.pop())):
                continue
            try:
                parts.append(part.holding(self.placed(node, part.refs, attempt, part)))
            except Error as error:
                if len(rows) > 1:
                    waiting += np.array_split(rows, 2)[::-1]
                else:
                    end = self._pass_over(node, part, error)
        if parts and self.singly:
            sound = self.merged(node, parts)
        else:
            places = np.concatenate([given.places[:0], *(part.places for part in parts)])
            sound = given.take(np.searchsorted(given.places, places))
            sound.columns = self.placed(node, sound.refs, attempt, sound) if parts else {}
        return sound.until(*end) if end and not (sound.error and sound.end < end[0]) else sound

    def resolved(self, node: Node, loaded: Loaded, *, but_files: bool = False) -> Loaded:
        """With no deferred columns."""
        names = [
            name
            for name, column in loaded.columns.items()
            if type(column) is not np.ndarray
            and isinstance(column, Deferred)
            and not (but_files and is_encoded(column))
        ]

        def resolve(rows: Loaded) -> Columns:
            columns: dict[str, Any] = dict(rows.columns)
            for name in names:
                with Blaming(name):
                    columns[name] = columns[name].resolve(self.memory)
            return columns

        return self.sound(node, loaded, resolve) if names else loaded

    def merged(self, node: Node, parts: Sequence[Loaded]) -> Loaded:
        """Parts whose places lie among the same rows, as one."""
        for step in ("as they are", "resolved", "as examples"):
            if len(parts) > 1:
                but_files = step == "as they are"
                parts = [self.resolved(node, part, but_files=but_files) for part in parts]
            failed = min((one for one in parts if one.error), key=lambda one: one.end, default=None)
            if failed is not None and failed.error:
                parts = [part.until(failed.end, failed.error) for part in parts]
            parts = [part for part in parts if len(part)] or parts[:1]
            if len(parts) == 1:
                return parts[0]
            places = np.concatenate([part.places for part in parts])
            order = _sorting(places)
            rows = np.split(inverse(order), np.cumsum([*map(len, parts[:-1])]))
            whole = partial(moving.as_whole_examples, own_rows=self.own_rows)
            merge = whole if step == "as examples" else moving.merged
            if (columns := merge([part.columns for part in parts], rows, self.memory)) is not None:
                break
        refs = concatenate([part.refs for part in parts]).gather(order)
        return Loaded(refs, columns or {}, places[order], parts[0].error, parts[0].end)

    def examples(self, node: Node, loaded: Loaded) -> tuple[Loaded, list[Any]]:
        loaded, began = self.resolved(node, loaded), time.perf_counter()
        examples = as_examples(loaded.columns, len(loaded), self.memory, own_rows=self.own_rows)
        self.turn.on_examples += time.perf_counter() - began
        return loaded, examples

    def batch(
        self, node: Node, refs: Refs, fields: Collection[str] | None = None
    ) -> tuple[Loaded, Any]:
        """Load a node's rows as one batch: None if all were skipped."""
        is_first = not node.traits.maps_batches
        if is_first and self.regrouped:
            batch = collate(self.regrouped.batch)
            return Loaded(refs, {ROOT: Collated(batch)}), batch
        loaded = self.resolved(node, node.load(refs, self))
        if not len(loaded):
            return loaded, None
        began = time.perf_counter()
        batch = self.placed(node, loaded.refs, as_batch, loaded.only(fields).columns, self.memory)
        self.turn.on_examples += (time.perf_counter() - began) * (ROOT in loaded.columns)
        if is_first and self.unfinished is not None:
            self.unfinished.append(Unfinished(copied(batch), loaded.refs.table))
        return loaded, batch

    def cut(self, node: Node, refs: Refs, edges: list[int]) -> tuple[Loaded, list[int]]:
        """Load several batches as one. Gives their edges among the rows that were not skipped."""
        loaded = self.resolved(node, node.load(refs, self))
        return loaded, edges if loaded.kept is None else loaded.kept.searchsorted(edges).tolist()

    def size(self, loaded: Loaded) -> int:
        """About how many bytes a load takes. A map may keep what it was given out of sight."""
        return max([loaded.size(), *self.sizes]) + _ROW_BYTES * len(loaded)

    @staticmethod
    def placed(node: Node, refs: Refs, action: Callable[..., Value], *arguments: Any) -> Value:
        """Run `action`, and give an error about one of its rows the file and record."""
        try:
            return action(*arguments)
        except RowError as error:
            place = node.locate(
                refs.slice(error.row, error.row + 1), node.context.reader.count, error.field
            )
            placed = error.kind.at(
                place.file,
                f"in {name!r}, {error.problem}" if (name := place.name()) else error.problem,
                record=place.record,
                offset=next(iter(place.offsets() or ()), None),
                field=error.field,
            )
            placed.fault, placed.row = error.fault, error.row
        raise placed

    def _pass_over(self, node: Node, row: Loaded, error: Error) -> tuple[int, Error] | None:
        """Skip one row; or else where the rows end, and why."""
        try:
            policy = _check_skippable(node, row, error)
        except Error:
            if not self.singly:
                raise
            return int(row.places[0]), error
        self.skipped.append((error.with_traceback(None), policy.max_errors))
        return None


def _check_skippable(node: Node, rows: Loaded, error: Error) -> Policy:
    ref = rows.refs.slice(error.row, error.row + 1)
    policy = node.locate(ref, node.context.reader.count, error.field).policy
    whole = rows.columns.get(ROOT)
    can_part = not isinstance(whole, Collated) or has_rows(whole.batch, len(rows))
    if policy is None or policy.skips or not can_part:  # a generator has no on_error
        error.drop_skip_advice()
    if policy is None or not (policy.skips and error.skippable and can_part):
        raise error
    return policy


def _sorting(places: Integers) -> Integers:
    """As `argsort`. The places differ, and are usually all that there are."""
    return inverse(places) if places.max() < len(places) else np.argsort(places)
