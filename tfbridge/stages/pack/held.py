"""Packs on columns: each reader packs the documents that it has loaded."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from tfbridge.columns.kinds import sliced
from tfbridge.columns.sequences import check_alike
from tfbridge.order.packing import STRETCH, Packing
from tfbridge.order.refs import Refs, concatenate
from tfbridge.ragged import Ragged
from tfbridge.runtime.cursor import Cursor
from tfbridge.runtime.node import Node, Traits
from tfbridge.runtime.reading import Drawn, Pace, Stream
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.holding import Holding, Lot
from tfbridge.stages.pack.rows import Rows, references
from tfbridge.stages.planning import check_progress

_MOST_TOKENS = 1 << 25  # in a stretch, however long its documents


class OwnPack(Holding):
    """Its cursor is its input's before a document, and how many tokens of that are used."""

    name = "pack"

    def __init__(self, input: Node, rows: Rows) -> None:
        self._rows, self._packer = rows, rows.packer
        super().__init__(input)

    def own_traits(self) -> Traits:
        return self.held_traits(self.input.traits)

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        inner, token = cursor or ((), 0)
        waiting, since_row = _Waiting(), 0
        with closing(self._documents(epoch, inner)) as groups:
            while (group := next(groups, None)) is not None or waiting.count:
                if group is not None:
                    waiting.add(group)
                    check_progress(self, since_row := since_row + len(group))
                while waiting.count and (group is None or self._is_enough(waiting, token)):
                    documents = waiting.joined()
                    ragged: Any = next(iter(documents.columns.values()))
                    lengths = np.diff(ragged.offsets[: self._most_documents + 1])
                    packing = self._packer.plan(lengths, token, _MOST_TOKENS, is_last=group is None)
                    if packing.pieces.rows:
                        since_row = 0
                        yield self._lot(documents, packing)
                    waiting.drop(packing.next_document)
                    token = packing.next_token

    @property
    def _most_documents(self) -> int:
        return STRETCH if self._packer.method == "best_fit" else 2**62

    def _is_enough(self, waiting: _Waiting, token: int) -> bool:
        """Whether more documents could not change the next rows."""
        if self._packer.method == "concat":
            return waiting.tokens - token >= self._packer.length
        return waiting.count >= STRETCH or waiting.tokens >= _MOST_TOKENS

    def _documents(self, epoch: int, cursor: Any) -> Generator[Loaded, None, None]:
        """Their references carry the way to the input's cursor before each."""
        context = self.context
        stream: Stream[Loaded] = Stream(self.input, context.reader, Cursor.of(cursor), context)

        def work(drawn: Drawn, task: Task) -> tuple[Loaded, bool, int]:
            loaded = self._rows.documents(stream.root, drawn.refs, task, task.scratch)
            if self._packer.overlong == "truncate":
                loaded.columns = {name: self._cut(one) for name, one in loaded.columns.items()}
            after = np.full(len(loaded), drawn.cursor_after, object)
            loaded.refs = Refs(loaded.refs.table, {"after": after, "place": loaded.places})
            return loaded, len(loaded) > 0, task.size(loaded)

        pace = Pace.of_rows(as_examples=self.input.traits.calls)
        models: dict[str, Any] = {}
        with closing(stream.ahead(stream.rows(epoch, pace), work, pace)) as results:
            for loaded in map(stream.checked, results):
                if len(loaded):
                    Task.placed(stream.root, loaded.refs, _check_alike, models, loaded)
                    yield loaded
                if loaded.error:
                    raise loaded.error

    def _cut(self, ragged: Any) -> Ragged:
        lengths = np.diff(ragged.offsets)
        if lengths.max() <= self._packer.length:
            return ragged  # type: ignore[no-any-return]
        places = np.arange(len(ragged.values)) - ragged.offsets[:-1].repeat(lengths)
        offsets = np.cumsum([0, *lengths.clip(max=self._packer.length)])
        return Ragged(ragged.values[places < self._packer.length], offsets)

    def _lot(self, documents: Loaded, packing: Packing) -> Lot:
        pieces, memory = packing.pieces, self.context.equipment.scratch
        places = pieces.places(self._packer.length)
        columns = self._rows.filled(documents.columns, pieces, places, memory)
        refs = self.hold(Loaded(references(documents.refs, pieces), columns))
        return Lot(refs, partial(self._restart, documents.refs.carried, packing))

    def _restart(self, carried: dict[str, Any], packing: Packing, row: int) -> tuple[int, Any]:
        pieces, document, token = packing
        if row < pieces.rows and self._packer.method == "best_fit":
            row = document = token = 0
        elif row < pieces.rows:
            first = pieces.bounds[row]
            document, token = int(pieces.document[first]), int(pieces.start[first])
        # Where a document is not begun, the cursor is the one after the last, which is at hand.
        at = document - (document > 0 and not token)
        cursor = carried["after"][at](int(carried["place"][at]) + document - at)
        return row, (cursor or (), token)


class _Waiting:
    """Documents that are in no row yet."""

    def __init__(self) -> None:
        self._groups: list[Loaded] = []
        self.count = self.tokens = 0

    def add(self, group: Loaded) -> None:
        ragged: Any = next(iter(group.columns.values()))
        self._groups.append(group)
        self.count, self.tokens = self.count + len(group), self.tokens + len(ragged.values)

    def joined(self) -> Loaded:
        if len(groups := self._groups) > 1:
            columns = {
                name: _joined([one.columns[name] for one in groups]) for name in groups[0].columns
            }
            self._groups = [Loaded(concatenate([one.refs for one in groups]), {**columns})]
        return self._groups[0]

    def drop(self, count: int) -> None:
        whole = self.joined()
        self._groups, self.count, self.tokens = [], 0, 0
        if count < len(whole):
            columns = {name: sliced(one, count, len(whole)) for name, one in whole.columns.items()}
            self.add(Loaded(whole.refs.slice(count, len(whole)), columns))


def _joined(parts: Sequence[Any]) -> Ragged:
    values = [part.values for part in parts if len(part.values)] or [parts[0].values]
    lengths = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
    return Ragged(np.concatenate(values), np.cumsum(lengths))


def _check_alike(models: dict[str, Any], group: Loaded) -> None:
    """With the first tokens of each field, which `models` keeps."""
    ragged: Any
    for name, ragged in group.columns.items():
        if len(ragged.values):
            model = models.setdefault(name, ragged.values[:1].copy())
            row = int(np.argmax(ragged.offsets > 0)) - 1
            check_alike(model, ragged.values[:1], row, name, one_dtype=True)
