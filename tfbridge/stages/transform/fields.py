"""Columns of images and masks, on their way through ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfbridge.columns.images import (
    Encoded,
    as_clips,
    as_encoded,
    computed,
    holds_bytes,
    refuse_encoded_rows,
)
from tfbridge.columns.kinds import (
    Blaming,
    Column,
    Grouped,
    Unequal,
    resolved,
)
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import ArgumentError, RowError, SchemaError
from tfbridge.features import Image
from tfbridge.ragged import Ragged
from tfbridge.vision.program import CHANNELS, Clips, Op, Program, compile_ops, looks_channels_first
from tfbridge.vision.targets import Masks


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
        self.is_channels_first = layout == "channels_first" and not isinstance(column, Encoded)
        with self.blamed():
            self._items = _channels_last(column, memory) if self.is_channels_first else column
            self.clips = self._as_clips(checks_layout=not (layout or isinstance(column, Encoded)))

    def _as_clips(self, *, checks_layout: bool) -> Clips:
        clips = as_clips(self._items, self._memory)
        if checks_layout:
            _check_layout(clips.sizes, clips.rank)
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

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            error.row, error.field = int(self.rows[error.row]) if len(self.rows) else 0, self._name
            raise


class MaskField(Field):
    """Ids are only ever copied, so the bytes of each pass through the kernels as channels."""

    def __init__(self, masks: Masks, *arguments: Any) -> None:
        self._fill = masks.fill
        super().__init__(masks.field, *arguments)

    def _as_clips(self, *, checks_layout: bool) -> Clips:
        items: Any = self._items
        if isinstance(items, Encoded):
            channels = 1 if items.declared.channels == 1 else None
            items = Encoded(
                items.images,
                Image(
                    channels,
                    dtype=items.declared.dtype,
                    palette=False,
                    orient=items.declared.orient,
                ),
            )
        items = resolved(items, Memory())
        refuse_encoded_rows(items)
        first = items[0] if isinstance(items, Unequal) else getattr(items, "values", items)
        if not isinstance(first, np.ndarray) or first.dtype.hasobject:
            raise RowError(
                SchemaError, 0, "a mask must be an array; declare it as tb.Image or tb.Raw"
            )
        self._dtype, self._is_flat = first.dtype, first.ndim - isinstance(items, np.ndarray) == 2
        if (fill := np.array(self._fill).astype(self._dtype)) != self._fill:
            raise RowError(
                ArgumentError, 0, f"a mask of {self._dtype} cannot hold fill={self._fill}"
            )
        self._items = _each_array(self._as_bytes, items)
        clips = as_clips(self._items, self._memory)
        if checks_layout and not self._is_flat:
            _check_layout(clips.sizes // [1, 1, 1, self._dtype.itemsize], clips.rank)
        return replace(clips, mask_fill=fill.tobytes())

    def _as_bytes(self, ids: Array) -> Array:
        ids = np.ascontiguousarray(ids, self._dtype)
        return (ids[..., None] if self._is_flat else ids).view(np.uint8)

    def _computed(self, programs: list[Program]) -> list[Column]:
        columns = super()._computed([replace(one, channels_first=False) for one in programs])
        return [
            _each_array(partial(self._as_ids, program.channels_first), column)
            for program, column in zip(programs, columns, strict=True)
        ]

    def _as_ids(self, channels_first: bool, values: Array) -> Array:
        ids = values.view(self._dtype)
        if self._is_flat:
            return ids[..., 0]
        return np.ascontiguousarray(np.moveaxis(ids, -1, -3)) if channels_first else ids


def _each_array(change: Callable[[Array], Array], column: Any) -> Column:
    if isinstance(column, Ragged):
        return Ragged(_each_array(change, column.values), column.offsets)
    return Unequal(map(change, column)) if isinstance(column, Unequal) else change(column)


def _channels_last(column: Any, memory: Memory) -> Any:
    column = resolved(column, memory)
    if isinstance(column, Ragged):
        return Ragged(_channels_last(column.values, memory), column.offsets)
    if isinstance(column, Unequal):
        return Unequal(np.moveaxis(one, -3, -1) if one.ndim > 2 else one for one in column)
    return np.moveaxis(column, -3, -1) if getattr(column, "ndim", 0) > 3 else column


def _check_layout(sizes: Array, rank: int) -> None:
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
