"""Columns of images, on their way through ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfbridge.columns.images import (
    Encoded,
    as_clips,
    as_encoded,
    computed,
    holds_bytes,
)
from tfbridge.columns.kinds import (
    Blaming,
    Column,
    Grouped,
    Unequal,
    resolved,
)
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import ArgumentError, RowError
from tfbridge.ragged import Ragged
from tfbridge.vision.program import CHANNELS, Clips, Op, Program, compile_ops, looks_channels_first


class Field:
    """A column as a flat run of images or clips. Rows that hold lists of images are unpacked."""

    def __init__(
        self, name: str, column: Column, rows: int, layout: str | None, memory: Memory
    ) -> None:
        self._name, self._memory = name, memory
        self._levels: list[Grouped] = []
        self.rows = np.arange(rows)  # the row of each item
        if isinstance(column, list) and holds_bytes(column):
            with Blaming(name):
                column = as_encoded(column)
        while isinstance(column, Grouped):
            self._levels.append(column)
            self.rows = self.rows.repeat(np.diff(column.offsets))
            column = column.items
        # Decoded images are channels-last, whatever is said of arrays.
        layout = "channels_last" if isinstance(column, Encoded) else layout
        with self.blamed():
            self.clips = self._as_clips(column, layout)

    def _as_clips(self, column: Column, layout: str | None) -> Clips:
        self.is_channels_first = layout == "channels_first"
        self._items = channels_last(column, self._memory) if self.is_channels_first else column
        clips = as_clips(self._items, self._memory)
        if layout is None:
            check_layout(clips.sizes, clips.rank)
        return clips

    def beside(self, rows: Array, lead: Field) -> Clips:
        """Stands for this field in those records: with its first item's size, or else `lead`'s."""
        sizes = lead.clips.sizes.copy()
        sizes[self.rows[::-1]] = self.clips.sizes[::-1]
        return replace(self.clips, sizes=sizes[rows])

    def results(self, programs: list[Program]) -> list[Column]:
        with self.blamed():
            columns = self._computed(programs)
        with Blaming(self._name):
            for level in reversed(self._levels):
                columns = [*map(level.around, columns)]
        return columns

    def _computed(self, programs: list[Program]) -> list[Column]:
        return computed(programs, self.clips, self._items, self._memory)

    def blamed(self) -> Blaming:
        return Blaming(self._name, self.rows)


def channels_last(column: Any, memory: Memory) -> Any:
    column = resolved(column, memory)
    if isinstance(column, Ragged):
        return Ragged(channels_last(column.values, memory), column.offsets)
    if isinstance(column, Unequal):
        return Unequal(np.moveaxis(one, -3, -1) if one.ndim > 2 else one for one in column)
    return np.moveaxis(column, -3, -1) if getattr(column, "ndim", 0) > 3 else column


def check_layout(sizes: Array, rank: int) -> None:
    for row in np.flatnonzero(sizes[:, CHANNELS] > 4).tolist():
        if looks_channels_first(shape := sizes[row, -rank:].tolist()):
            raise RowError(
                ArgumentError,
                row,
                f"{shape} seems to have its channels first. Give transform "
                'layout="channels_first", or layout="channels_last" if the last axis is channels',
            )


def compiled(
    fields: list[Field], ops: Sequence[Op], draws: list[Array], count: int
) -> Iterator[tuple[int, Program]]:
    # Fields whose items pair up are cropped in step. So are others, such as an image and its
    # masks, if the first has one item for each record; otherwise they only share the draws.
    paired: dict[bytes, list[int]] = {}
    for place, field in enumerate(fields):
        paired.setdefault(field.rows.tobytes(), []).append(place)
    lead = fields[0] if np.array_equal(fields[0].rows, np.arange(count)) else None
    for own in paired.values():
        rows, places = fields[own[0]].rows, range(len(fields)) if lead else own
        clips = [
            fields[at].clips if at in own or not lead else fields[at].beside(rows, lead)
            for at in places
        ]
        with fields[own[0]].blamed():
            programs = compile_ops(ops, clips, [one[rows] for one in draws], places, len(fields))
        for program in (one for one in programs if one.place in own):
            field = fields[program.place]
            program.channels_first |= field.is_channels_first and program.rank > 2
            yield program.place, program
