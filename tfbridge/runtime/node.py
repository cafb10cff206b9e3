"""The one protocol of sources and stages. A dataset is a tree of nodes.

A node is immutable. Each pass works on copies that `opened` makes, and which may keep state.
Most methods forward to the node's input, so a stage overrides only what it changes.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np

from tfbridge.columns import moving
from tfbridge.columns.memory import Array
from tfbridge.order.refs import Block, Blocks, Integers, Refs, joined
from tfbridge.order.shares import Part, Share
from tfbridge.source import Source

if TYPE_CHECKING:
    from tfbridge.order.files import FileShuffle
    from tfbridge.runtime.context import Context
    from tfbridge.runtime.cursor import Cursor
    from tfbridge.runtime.task import Loaded, Task

MAX_DEPTH = 150  # pickling and running a chain are recursive

Counts: TypeAlias = tuple[int, ...]
Step: TypeAlias = tuple[list[Block], Counts]
CursorAfter: TypeAlias = Callable[[int], Any]


class Batching(NamedTuple):
    size: int
    drop_last: bool
    is_bucketed: bool = False  # `size` is only a bound, and batches may be split but not joined


@dataclass(frozen=True)
class Traits:
    """What is true of a node's output, before any of it is read."""

    seeks: bool = False  # any row can be loaded by its reference alone
    counted: bool = False  # the number of rows can be known beforehand
    by_files: bool = True  # each reader takes its own run of the files, if it can know their counts
    held: bool = False  # its rows were loaded or made by this reader
    endless: bool = False
    shuffled: bool = False  # any row may come last
    reordered_by: str | None = None  # the stage that changes the order from epoch to epoch
    rows_vary: bool = False  # epochs differ in which rows they have, not only in their order
    count_varies: bool = False  # and in how many items
    planned: bool = False  # a stage has planned it on lengths, for all readers at once
    sliced: bool = False  # `take` or `skip` has chosen among its rows
    may_wait: bool = False  # a row may be long in coming, even until the last has been consumed
    batch: Batching | None = None
    calls: bool = False  # loading calls a user's function, so no row may be loaded twice
    maps_batches: bool = False  # such a function follows `batch`
    skips: bool = False  # some of its bad records are passed over
    rowwise: bool = False  # several batches may be loaded as one, and cut apart
    most_permuted: int = 0  # if there is a limit to the rows that can be put in any order
    epochs_in_pass: int = 1
    streams: int = 0  # how many of its stages have a stream of random draws
    draws: frozenset[tuple[int, int]] = frozenset()  # the seed and stream of each that draws

    def with_stream(self, seed: int, *, draws: bool) -> Traits:
        own = {(seed, self.streams)} if draws else set()
        return replace(self, streams=self.streams + 1, draws=self.draws | own)


class Policy(NamedTuple):
    """What to do about a source's bad records."""

    skips: bool = False
    max_errors: int = 100


class Place(NamedTuple):
    """Where a row came from. A generator's has no policy."""

    file: str
    record: int
    policy: Policy | None = None
    offsets: Callable[[], list[int] | None] = list  # only to be asked of a record that was read
    name: Callable[[], str] = str  # what its file calls it, if anything


IDENTITY = "\ud801"
"""Stands for a field whose number tells each stored record from every other."""


class Fact(NamedTuple):
    """A stored field's value, or the length of its first axis."""

    field: str
    is_length: bool
    asker: str  # for errors
    stand_in: int | None = None  # for a record that is skipped, which is otherwise an error


class Node:
    name: str
    """What users call it."""

    level = "references"
    """What it works on, for `explain`."""

    is_random = False
    """Whether it does something else in each epoch."""

    epochs_in_pass = 1
    """How many of its input's epochs one of its own uses."""

    calls_at_once = 1
    """How many threads its function asks for."""

    runs_users_code = False
    """Whether its results depend on code that cannot be compared."""

    repeats_rows = False
    """Whether it may give a record more than once in an epoch."""

    overlaps = False
    """Whether its neighbouring rows share values, so that a split must not part them."""

    whole: str | None = None
    """If they do, the field that says what each is cut from."""

    source: Source | None = None
    context: Context  # once opened

    def __init__(self, *inputs: Node) -> None:
        """A subclass sets its arguments first, since this asks for `own_traits`."""
        self.inputs = inputs
        self.depth: int = 1 + max((one.depth for one in inputs), default=0)
        if self.depth > MAX_DEPTH:
            raise ValueError(
                f"a chain has at most {MAX_DEPTH} stages; join several functions into one map"
            )
        self.traits = self.own_traits()
        # What `take` and `skip` have cut from this order. Stages that keep it share the set.
        self.cuts: set[tuple[str, int]] = set()

    @property
    def input(self) -> Node:
        return self.inputs[0]

    # What it is.

    def own_traits(self) -> Traits:
        return self.input.traits

    def describe(self) -> list[str]:
        """The arguments that decide its order. Saved state must match them."""
        return [self.name]

    def title(self) -> str:
        """For `explain`."""
        return self.describe()[0]

    def why_uncounted(self) -> str:
        """For `explain`, of the stage that loses the count: why, and what would restore it."""
        return f"{self.name} decides as it goes how many rows there are. Use cache() after it"

    def why_by_files(self) -> str:
        """Likewise, of the stage that ends the global order."""
        return f"each reader runs {self.name} on its own rows. Use cache() after it"

    def has_generator(self) -> bool:
        return any(not (node.inputs or node.source) for node in self.walk())

    def walk(self) -> Iterator[Node]:
        """Every node, after its inputs."""
        for one in self.inputs:
            yield from one.walk()
        yield self

    def cause_of(self, trait: str, value: bool) -> Node | None:
        """The first stage from which a trait has this value up to here, if it has it here."""
        if getattr(self.traits, trait) != value:
            return None
        return next(filter(None, (one.cause_of(trait, value) for one in self.inputs)), self)

    def over(self, *inputs: Node) -> Self:
        """The same stage on other inputs."""
        node = copy.copy(self)
        node.inputs = inputs
        node.traits = node.own_traits()
        return node

    def with_own_cuts(self) -> Self:
        """For a copy that has another order."""
        self.cuts = set()
        return self

    def with_sources(self, change: Callable[[Source], Source]) -> Node:
        return self.over(*(one.with_sources(change) for one in self.inputs))

    def as_stored(self) -> Node:
        """The same rows, once, in the order in which they are stored."""
        return self.over(*(one.as_stored() for one in self.inputs))

    def signature(self) -> object:
        """Plain values that change whenever what it does to its input may, its code aside."""
        return self.describe()

    def features(self) -> dict[str, Any]:
        """What each stored field holds."""
        return {name: one for input in self.inputs for name, one in input.features().items()}

    def class_names(self) -> dict[str, list[str]]:
        """What the numbers of each stored label field stand for."""
        return {name: one for input in self.inputs for name, one in input.class_names().items()}

    def field_names(self) -> list[str] | None:
        """Its fields, if they can be known without reading."""
        return self.input.field_names()

    def changer(self, field: str) -> str | None:
        """The stage after which a field may not be as it is stored, if there is one."""
        return next(filter(None, (one.changer(field) for one in self.inputs)), None)

    def may_vary(self, field: str) -> bool:
        """Whether a field's shape may differ between rows. It may unless declared otherwise."""
        return not self.inputs or any(one.may_vary(field) for one in self.inputs)

    def has_steps(self, field: str, lead: str) -> bool | None:
        """Whether a field's first axis is time, given that `lead`'s is. None if not declared."""
        return self.input.has_steps(field, lead) if self.inputs else None

    def ties_world_size(self, cursor: Cursor) -> bool:
        """Whether a global order can be resumed from here only by as many ranks."""
        return bool(self.traits.batch) and self.input.ties_world_size(cursor)

    def facts(self, fact: Fact) -> Array | None:
        """For every row of a fixed order, if that takes less than reading this node."""
        return None

    def selected(self, positions: Integers) -> Node | None:
        """This node with only those rows, which rise, if its files can take that over."""
        return None

    @property
    def keeps_order_in_runs(self) -> bool:
        """Whether the runs of readers that share it by files, laid end to end, are its order."""
        return False

    def file_count(self, readers: int) -> int:
        """How many file numbers its references use."""
        return sum(one.file_count(readers) for one in self.inputs)

    def stored_counts(self, files: int, readers: int) -> Integers:
        """How many records each of its first files has, with those that a selection leaves out.
        One that cannot be counted has room for 2^32."""
        parts = [np.full(0 if self.inputs else files, 2**32)]
        for one in self.inputs:
            own = min(one.file_count(readers), files - sum(map(len, parts)))
            parts += [one.stored_counts(own, readers)] if own else []
        return np.concatenate(parts)

    def stored_records(self, refs: Refs, readers: int) -> Integers:
        """The places of these rows among those."""
        if len(self.inputs) == 1:
            return self.input.stored_records(refs, readers)
        records, first = refs.record.copy(), 0
        for one in self.inputs:
            rows = np.flatnonzero(
                (first <= refs.file) & (refs.file < first + one.file_count(readers))
            )
            records[rows] = one.stored_records(refs.gather(rows).moved(-first), readers)
            first += one.file_count(readers)
        return records

    def locate(self, ref: Refs, readers: int, field: str | None = None) -> Place:
        """For errors. File numbers run on from one input's to the next."""
        for one in self.inputs[:-1]:
            if ref.file[0] < (files := one.file_count(readers)):
                return one.locate(ref, readers, field)
            ref = ref.moved(-files)
        return self.inputs[-1].locate(ref, readers, field)

    def opened(self, context: Context) -> Node:
        """A copy for one reader. What must be closed goes to `context.resources`."""
        node = copy.copy(self)
        each = zip(self.inputs, self.contexts(context), strict=True)
        node.context, node.inputs = context, tuple(one.opened(own) for one, own in each)
        return node

    def contexts(self, context: Context) -> list[Context]:
        """One for each input."""
        return [context] * len(self.inputs)

    # Its order, once opened.

    def count(self, epoch: int) -> int:
        """Rows over all readers, or after `batch` this rank's steps. It may count every file."""
        return self.input.count(epoch)

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        """One epoch: the global order, or with a `share`, one reader's own.

        The first `skipped` rows will not be looked at, so `Skipped` may stand for them.
        """
        return self.input.order(epoch, share, skipped)

    def block(self, epoch: int, share: Share | None) -> Block:
        """The same order, to be read at any position."""
        return joined(self.order(epoch, share, 0))

    def lengths_of(self, field: str, refs: Refs) -> Integers:
        """A stored field's length in some rows of data that can seek; -1 in a bad record."""
        return self.input.lengths_of(field, refs)

    def bytes_read(self, refs: Refs) -> int:
        """What its sources know beforehand of the memory that loading these takes."""
        return self.input.bytes_read(refs)

    def sliced(self, part: Part) -> Node | None:
        """An input that takes over a later `take` or `skip`, to choose alike for any readers."""
        return None

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        """An input that shuffles its files for a later `shuffle`."""
        return None

    def record_bytes(self) -> int:
        """About how many bytes a reference carries. Every reader finds the same number."""
        return max(one.record_bytes() for one in self.inputs)

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        """Shown what a resumed pass is about to skip, so that finished files need not be read."""
        self.input.dry_run(skipped)

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        """These rows leave the order now. Gives `Cursor.origin` after any number of them."""
        return self.input.origin_after(blocks)

    # After `batch`, an order is one of steps.

    def steps(self, epoch: int, first: int, counts: Counts, needed: int) -> Iterator[Step]:
        """Each of this rank's batches after `counts`, but empty where it is another worker's.

        `first` is the place of the epoch's first step in the rank's whole pass, which fixes its
        worker. At most `needed` will be read.
        """
        return self.input.steps(epoch, first, counts, needed)

    def counts_after(self, epoch: int, steps: int) -> tuple[int, Counts]:
        """How many of the first `steps` can be passed over by arithmetic, and the counts there."""
        return self.input.counts_after(epoch, steps)

    def examples_in(self, epoch: int, steps: int) -> int:
        """How many examples all ranks receive in the first `steps`."""
        return self.input.examples_in(epoch, steps)

    # Its values, once opened. Several threads call this at once.

    def load(self, refs: Refs, task: Task) -> Loaded:
        return self.input.load(refs, task)

    def load_batches(
        self, refs: Refs, edges: list[int], task: Task
    ) -> tuple[Loaded, list[int], list[Any]]:
        """If it is `rowwise`: its rows, and the edges and batches among them."""
        loaded, edges = task.cut(self, refs, edges)
        return loaded, edges, moving.as_batches(loaded.columns, edges, task.memory)

    @property
    def origin(self) -> Node:
        """The nearest node that begins an order."""
        return self.input.origin if type(self).origin_after is Node.origin_after else self

    @property
    def loader(self) -> Node:
        """The nearest node that does something to values."""
        return self.input.loader if type(self).load is Node.load else self


class Change(Node):
    """A stage that changes values and leaves the order alone. It runs on delivered rows only."""

    level = "columns"

    def __init__(self, input: Node) -> None:
        super().__init__(input)
        self.cuts = input.cuts

    def facts(self, fact: Fact) -> Array | None:
        return self.input.facts(fact)

    def selected(self, positions: Integers) -> Node | None:
        inner = self.input.selected(positions)
        return inner and self.over(inner).with_own_cuts()

    @property
    def keeps_order_in_runs(self) -> bool:
        return self.input.keeps_order_in_runs

    def block(self, epoch: int, share: Share | None) -> Block:
        return self.input.block(epoch, share)

    def sliced(self, part: Part) -> Node | None:
        inner = self.input.sliced(part)
        return inner and self.over(inner)

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        inner = self.input.with_files_shuffled(shuffle)
        return inner and self.over(inner)
