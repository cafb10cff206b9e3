"""Checks loaded documents, and fills rows with their pieces."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import Columns
from tfbridge.columns.memory import Memory
from tfbridge.columns.names import ROOT
from tfbridge.columns.sequences import as_ragged, column_named, in_rows
from tfbridge.errors import RowError, SchemaError, one_of, whole_number
from tfbridge.order.packing import Packer, Pieces
from tfbridge.order.random import EPOCH_LIMIT, SCATTER
from tfbridge.order.refs import Refs
from tfbridge.runtime.node import Node
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.pad import checked_pad

MAX_LENGTH = 100_000_000
ADDED = SEGMENTS, POSITIONS = "segment_ids", "positions"


@dataclass(frozen=True)
class Rows:
    packer: Packer
    pads: dict[str, float]  # for each field

    @staticmethod
    def of(length: int, fields: str | Iterable[str], method: str, pad: Any, overlong: str) -> Rows:
        one_of("method", method, ("concat", "best_fit"))
        one_of("overlong", overlong, ("raise", "split", "truncate"))
        if method == "concat" and overlong == "truncate":
            raise ValueError('concat keeps every token; to truncate, give method="best_fit"')
        names = (
            [*fields] if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
        )
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f'pack takes a field or several, as in "input_ids", not {fields!r}')
        if taken := next((name for name in names if name in ADDED), None):
            raise ValueError(f"pack makes {taken!r} itself; give that field another name in a map")
        pad = checked_pad(pad, names)
        pads = {name: pad.get(name, 0) if isinstance(pad, dict) else pad for name in names}
        return Rows(Packer(whole_number("length", length, 1, MAX_LENGTH), method, overlong), pads)

    def documents(self, input: Node, refs: Refs, task: Task, memory: Memory) -> Loaded:
        """Those that can be packed, with a Ragged for each field."""
        own = task._replace(memory=memory, fields=[*self.pads], for_batch=False, keeps_turn=False)
        loaded = own.resolved(input, input.load(refs, own).only(own.fields))
        task.sizes.append(loaded.size())
        loaded = own.sound(input, loaded, lambda rows: self._checked(rows, task.scratch))
        if len(loaded) and ROOT in loaded.columns:  # each is sound, but they do not go together
            loaded.columns = own.placed(input, loaded.refs, self._checked, loaded, task.scratch)
        return loaded

    def filled(self, documents: Columns, pieces: Pieces, places: Any, memory: Memory) -> Columns:
        """`places` are where the pieces start, were the rows laid end to end."""
        shape, columns = (pieces.rows, self.packer.length), dict[str, Any]()
        size = pieces.rows * self.packer.length
        for name, pad in self.pads.items():
            ragged: Any = documents[name]
            starts, values = ragged.offsets[pieces.document] + pieces.start, ragged.values
            # Joined documents were parsed into their places, unless much else would be kept too.
            is_full = pieces.length.sum() == size and len(values) < size + size // 4
            if is_full and (starts - places == starts[0]).all():
                columns[name] = values[starts[0] : starts[0] + size].reshape(
                    *shape, *values.shape[1:]
                )
            else:
                own = starts, places, pieces.length
                columns[name] = in_rows(values, own, shape, pad, name, memory)
        columns[SEGMENTS], columns[POSITIONS] = memory.empties(2, shape, np.int64)
        native.number_pieces(places, pieces.length, columns[SEGMENTS], columns[POSITIONS])
        return columns

    def _checked(self, rows: Loaded, memory: Memory) -> Columns:
        columns: dict[str, Any] = {}
        for name in self.pads:
            column = column_named(rows.columns, len(rows), name, "pack", memory)
            columns[name] = as_ragged(column, name, one_dtype=True)
        if len(columns) == 1 and not self.packer.refuses_overlong:
            return columns
        (first, lengths), *others = ((name, np.diff(one.offsets)) for name, one in columns.items())
        for name, own in others:
            for row in np.flatnonzero(own != lengths)[:1].tolist():
                problem = (
                    f"its length is {own[row]:,} and that of {first!r} is {lengths[row]:,}, but "
                    "pack needs them equal; leave the field out, or mend it in a map"
                )
                raise RowError(SchemaError, row, problem, name)
        for row in np.flatnonzero(self.packer.is_refused(lengths))[:1].tolist():
            problem = (
                f"its length, {lengths[row]:,}, is over that of a row, {self.packer.length:,}; "
                'give pack overlong="split" or overlong="truncate"'
            )
            raise RowError(SchemaError, row, problem, first)
        return columns


def references(documents: Refs, pieces: Pieces) -> Refs:
    """A row is known by its first piece, and has random draws of its own."""
    firsts = pieces.bounds[:-1]
    refs = Refs(documents.table[pieces.document[firsts]])
    turns = pieces.start[firsts].astype(np.uint64) + np.uint64(1)
    refs.epoch[:] = (refs.epoch.astype(np.uint64) * SCATTER + (turns << 20)) % np.uint64(
        EPOCH_LIMIT
    )
    return refs
