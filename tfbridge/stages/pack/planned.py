"""Packs on references, where the documents' lengths are known without loading them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tfbridge.errors import FileChangedError
from tfbridge.features import Feature, Int
from tfbridge.order.packing import STRETCH, Packing, Pieces
from tfbridge.order.refs import (
    COLUMNS,
    EPOCH,
    Block,
    BlockReader,
    Blocks,
    Computed,
    Integers,
    Refs,
    Skipped,
    concatenate,
    end_to_end,
    grouped_rows,
    inverse,
    items_of,
    unread,
)
from tfbridge.order.shares import Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import CursorAfter, Node, Traits
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.pack.held import OwnPack
from tfbridge.stages.pack.rows import ADDED, Rows, references
from tfbridge.stages.planning import Planning, check_progress

_MOST_ROWS = 1 << 18  # in a stretch, however long its documents
_STRETCHES_KEPT = 128  # where rows are looked up by position; each takes about 0.7 MB
_STRETCH = "stretch"  # which each reference carries, with its row there as its offset
# A piece is its document's reference, and then these.
_WHOLE_LENGTH, _START, _LENGTH, _PLACE = range(COLUMNS, COLUMNS + 4)


class _Start(NamedTuple):
    """The origin: the first row of a stretch, and its first token. It only saves time."""

    epoch: int = -1
    row: int = 0
    document: int = 0
    token: int = 0
    origin: Any = ()  # the input's, at that document or before


class _Stretch:
    """Some rows, and all that loading them needs."""

    def __init__(self, planned: _Planned, length: int) -> None:
        start, documents, lengths, _, (pieces, _, _) = planned
        self.start, self.rows, self._bounds = start, pieces.rows, pieces.bounds
        self._refs = references(documents, pieces)
        self._refs.offset[:] = np.arange(self.rows)
        # One line for each piece, since each NumPy call of this size gives up the GIL.
        self._lines = np.empty((len(pieces.document), _PLACE + 1), np.int64)
        self._lines[:, :COLUMNS] = documents.table.take(pieces.document, axis=0)
        self._lines[:, _START], self._lines[:, _LENGTH] = pieces.start, pieces.length
        self._lines[:, _WHOLE_LENGTH] = lengths[pieces.document]
        self._lines[:, _PLACE] = pieces.places(length) % length

    def refs(self, rows: Integers | None = None) -> Refs:
        table = self._refs.table.copy() if rows is None else self._refs.table.take(rows, axis=0)
        return Refs(table, {_STRETCH: np.full(len(table), self, object)})

    def lines(self, rows: Integers) -> tuple[Integers, Integers]:
        """Those rows' pieces, and how many each has."""
        counts, first, last = self._bounds[rows + 1] - self._bounds[rows], rows[0], rows[-1]
        if last - first == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
            return self._lines[self._bounds[first] : self._bounds[last + 1]], counts
        return self._lines.take(items_of(self._bounds, rows)[0], axis=0), counts


class _Planned(NamedTuple):
    start: _Start
    documents: Refs
    lengths: Integers
    is_last: bool
    packing: Packing


class Pack(Planning):
    name = "pack"
    _latest: _Start

    def __init__(
        self,
        input: Node,
        length: int,
        fields: str | Iterable[str],
        method: str,
        pad: Any,
        overlong: str,
    ) -> None:
        self._rows = Rows.of(length, fields, method, pad, overlong)
        self._packer = self._rows.packer
        super().__init__(input, [*self._rows.pads])

    def own_traits(self) -> Traits:
        traits = super().own_traits()
        if traits.planned and self._packer.method == "concat":  # only the sum of lengths counts
            traits = replace(traits, count_varies=traits.rows_vary)
        return replace(traits, rowwise=not traits.calls)

    def describe(self) -> list[str]:
        length, method, overlong = vars(self._packer).values()
        return [f"pack({length}, {self._fields[0]!r}, method={method}, overlong={overlong})"]

    def title(self) -> str:
        return f"pack({self._packer.length}, {self._packer.method})"

    def signature(self) -> object:
        return self.describe(), self._rows.pads

    def features(self) -> dict[str, Any]:
        stored, length = super().features(), self._packer.length
        own = {name: stored.get(name) for name in self._fields}
        for name, one in own.items():
            own[name] = (
                one.with_shape((length, *one.shape[1:])) if isinstance(one, Feature) else one
            )
        return own | dict.fromkeys(ADDED, Int((length,)))

    def class_names(self) -> dict[str, list[str]]:
        return {}

    def field_names(self) -> list[str] | None:
        return None if self.input.field_names() is None else [*self._fields, *ADDED]

    def changer(self, field: str) -> str:
        return self.name

    def may_vary(self, field: str) -> bool:
        return False

    def opened(self, context: Context) -> Node:
        if not self.traits.planned:
            return OwnPack(self.input, self._rows).opened(context)
        start = _Start(*context.origin)
        node = super().opened(replace(context, origin=start.origin))
        assert isinstance(node, Pack)
        node.context, node._latest = context, start
        return node

    def count(self, epoch: int) -> int:
        def rows() -> int:
            stretches = self._stretches(self.input.order(epoch, None, 0), _Start(epoch))
            return sum(one.packing.pieces.rows for one in stretches)

        return self.remembered(epoch, rows)

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        start = _Start(*self.context.origin)
        if start.epoch != epoch or start.row > skipped:
            start = _Start(epoch)
        yield Skipped(unread, start.row)
        documents = self.input.order(epoch, None, start.document)
        yield from (
            _Stretch(one, self._packer.length).refs() for one in self._stretches(documents, start)
        )

    def block(self, epoch: int, share: Share | None) -> Block:
        documents, marks, firsts = self.input.block(epoch, None), [], [0]
        for one in self._stretches([documents], _Start(epoch)):
            marks.append((one.start, len(one.documents), one.is_last))
            firsts.append(firsts[-1] + one.packing.pieces.rows)

        @lru_cache(_STRETCHES_KEPT)
        def rows_of(number: int) -> Computed:
            start, count, is_last = marks[number]
            own = documents.slice(start.document, start.document + count).resolve()
            stretch = _Stretch(self._planned(start, own, is_last), self._packer.length)
            return Computed(stretch.refs, stretch.rows)

        return end_to_end(rows_of, np.array(firsts))

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        pass

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        if blocks and isinstance(first := blocks[0], Refs) and len(first):
            self._latest = first.carried[_STRETCH][0].start
        start = self._latest
        return lambda rows: start

    def bytes_read(self, refs: Refs) -> int:
        return 0  # its rows are all of one size

    def load(self, refs: Refs, task: Task) -> Loaded:
        lines, pieces, places = _contents(refs, self._packer.length)
        wanted = Refs(lines[:, :COLUMNS].copy())
        memory = task.memory if self._packer.method == "concat" else task.scratch
        documents, loaded = self._rows.documents(self.input, wanted, task, memory), Loaded(refs, {})
        if documents.kept is not None:
            loaded, pieces, places = self._without_lost(loaded, pieces, places, documents)
        if len(loaded):
            self._check_lengths(documents, lines[documents.places, _WHOLE_LENGTH])
            loaded.columns = self._rows.filled(documents.columns, pieces, places, task.memory)
        return loaded.only(task.fields)

    def _stretches(self, blocks: Iterable[Block], start: _Start) -> Iterator[_Planned]:
        """Each has rows. The documents that it leaves begin the next."""
        order, left = BlockReader(blocks), unread(np.arange(0))
        order.skip(start.document)
        origins, last_row_at = deque[tuple[int, Any]](), start.document
        wanted = STRETCH
        while True:
            origins.append((start.document + len(left), self.input.origin_after([])(0)))
            while len(origins) > 1 and origins[1][0] <= start.document:
                origins.popleft()
            documents = concatenate([left, *order.read(wanted - len(left))])
            if not len(documents):
                return
            start = start._replace(origin=origins[0][1])
            stretch = self._planned(start, documents, len(documents) < wanted)
            pieces, done, token = stretch.packing
            start = _Start(start.epoch, start.row + pieces.rows, start.document + done, token)
            left = documents.slice(done, len(documents))
            wanted = max(STRETCH, len(left) * (1 if pieces.rows else 2))
            if pieces.rows:
                last_row_at = start.document
                yield stretch
            check_progress(self, start.document + len(left) - last_row_at)

    def _planned(self, start: _Start, documents: Refs, is_last: bool) -> _Planned:
        lengths, *others = (self.input.lengths_of(field, documents) for field in self._fields)
        are_faulty = self._packer.is_refused(lengths) | (lengths < 0)
        for other in others:
            are_faulty |= other != lengths
        lengths[are_faulty] = 1
        most = _MOST_ROWS * self._packer.length
        packing = self._packer.plan(lengths, start.token, most, is_last=is_last)
        return _Planned(start, documents, lengths, is_last, packing)

    def _without_lost(
        self, asked: Loaded, pieces: Pieces, places: Integers, documents: Loaded
    ) -> tuple[Loaded, Pieces, Integers]:
        """A skipped document becomes padding, and a row of nothing else is skipped too."""
        rows = np.arange(pieces.rows).repeat(np.diff(pieces.bounds))
        are_kept = np.isin(pieces.document, documents.places)
        if documents.error:
            asked.error, asked.end = documents.error, int(rows[pieces.document >= documents.end][0])
            are_kept &= rows < asked.end
        kept, firsts, rows = np.unique(rows[are_kept], return_index=True, return_inverse=True)
        own = Pieces(
            np.searchsorted(documents.places, pieces.document[are_kept]),
            pieces.start[are_kept],
            pieces.length[are_kept],
            np.append(firsts, len(rows)),
        )
        length = self._packer.length
        return asked.take(kept), own, places[are_kept] % length + rows * length

    def _check_lengths(self, documents: Loaded, planned: Integers) -> None:
        ragged: Any = documents.columns[self._fields[0]]
        for row in np.flatnonzero(np.diff(ragged.offsets) != planned)[:1].tolist():
            place = self.locate(documents.refs.slice(row, row + 1), self.context.reader.count)
            problem = "this record's length has changed during the pass; start another"
            raise FileChangedError.at(place.file, problem, record=place.record)


def _contents(refs: Refs, length: int) -> tuple[Integers, Pieces, Integers]:
    """A line for each document of some rows, their pieces, and where those start in the rows."""
    stretches = refs.carried[_STRETCH]
    addresses = np.fromiter(map(id, stretches), np.int64, len(refs))
    groups = [rows for _, rows in grouped_rows(addresses)]
    parts = [stretches[rows[0]].lines(refs.offset[rows]) for rows in groups]
    lines, counts = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    bounds = np.concatenate([[0], np.cumsum(counts)])
    if len(parts) > 1:
        own, bounds = items_of(bounds, inverse(np.concatenate(groups)))
        lines = lines.take(own, axis=0)
    # A document that goes on into the next row is loaded once.
    are_first = lines[:, _START] == 0
    later = np.flatnonzero(~are_first)
    are_first[later] = (lines[later, :EPOCH] != lines[later - 1, :EPOCH]).any(axis=1) | (later == 0)
    pieces = Pieces(np.cumsum(are_first) - 1, lines[:, _START], lines[:, _LENGTH], bounds)
    places = lines[:, _PLACE] + (np.arange(len(refs)) * length).repeat(np.diff(bounds))
    return lines.compress(are_first, axis=0), pieces, places
