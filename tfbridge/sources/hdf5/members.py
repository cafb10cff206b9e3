"""The fields of a group: what each checks of a file, and how it makes its column of boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import h5py
import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import Column, Unequal, row_of
from tfbridge.columns.memory import Array, Memory
from tfbridge.errors import RowError, SchemaError, UnsupportedError
from tfbridge.features import Bytes, Feature, Raw, Shape, Text
from tfbridge.order.refs import Integers
from tfbridge.sources.example.parser import decoded
from tfbridge.sources.hdf5 import netcdf, schema
from tfbridge.sources.hdf5.boxes import Boxes, BoxReader, each_box
from tfbridge.sources.hdf5.field import HDF5Field, View
from tfbridge.sources.hdf5.layout import values_of
from tfbridge.sources.hdf5.links import as_stored, find
from tfbridge.sources.hdf5.located import Wanted


class Member:
    """`wanted` are its arrays, which follow `place` among all."""

    wanted: Sequence[Wanted] = ()
    place = 0
    shape: Shape
    """With its first axis, unless it is one value for the group. None where groups may differ."""

    has_free_sizes = False

    def check(self, name: str, group: h5py.Group) -> list[h5py.Dataset]:
        """Its arrays in a group, if they fit."""
        raise NotImplementedError

    def feature(self, shape: Shape) -> Any:
        """What an example of that shape holds."""
        raise NotImplementedError

    def extents(self, shapes: Integers) -> Integers:
        """Its own shapes, from those of its first array."""
        return shapes

    def can_cut(self, axes: int) -> bool:
        """Whether boxes may be asked for over so many leading axes."""
        return axes == 1

    def items(self, reader: BoxReader, boxes: Boxes, memory: Memory) -> Column:
        """A row for each position in the boxes. A RowError's row is a box."""
        raise NotImplementedError


@dataclass(frozen=True)
class Unsized:
    """Stands for a declaration whose later axes may differ too."""

    dtype: str
    shape: Shape
    variable = True

    def __repr__(self) -> str:
        return f"<{self.dtype} {[*self.shape]}>"


def numbers_of(dtype: np.dtype[Any], shape: Shape) -> Any:
    return Unsized(dtype.name, shape) if None in shape[1:] else Raw(dtype.name, shape)


class Plain(Member):
    """A dataset, or one column of it. Its first `free` axes may differ between groups."""

    def __init__(self, given: HDF5Field, field: schema.Field, dataset: Any, free: int) -> None:
        self._given, self._field, table = given, field, field.table
        self._stored = (len(dataset), *table.row_shape)
        self._view = view = self._view_of(self._stored, ValueError)
        self.wanted = [Wanted(table.path, table.dtype, len(self._stored), table.dtype.kind == "S")]
        if (given.index or given.unpack) and (
            field.is_string or field.ragged_dtype or field.members
        ):
            raise ValueError(
                f"index and unpack are for arrays of numbers, and {given.path!r} is none"
            )
        free = min(free, len(view.shape))
        shape: Shape = (None,) * free + view.shape[free:]
        if given.feature:
            self._check_bytes()
            shape = (None,) * len(shape)
        elif given.shape is not None:
            shape = (None,) * (len(shape) - len(given.shape) == 1) + given.shape
            if len(shape) != len(view.shape):
                raise ValueError(
                    f"a row of {given.path!r} is {[*view.shape[1:]]}, so its shape cannot be "
                    f"{[*given.shape]}"
                )
            shape = (None,) * free * (free > 1) + shape[free * (free > 1) :]
        self._checked = shape
        self.shape = shape[:1] if given.feature else shape + field.shape[len(table.row_shape) :]
        self.has_free_sizes = None in shape[1:] and not given.feature
        self._unpacked = netcdf.unpacked_dtype(dataset) if given.unpack else None

    def __repr__(self) -> str:
        return repr((self._given, self._field, self._checked, self._stored[1:], self._unpacked))

    def check(self, name: str, group: h5py.Group) -> list[h5py.Dataset]:
        table, refuse = self._field.table, partial(SchemaError.at, name, field=self._given.path)
        if (dataset := schema.dataset_at(name, group, table.path)) is None:
            raise refuse(f"there is no such dataset. {schema.contents(group)}")
        if self._given.unpack is None:
            netcdf.require_not_packed(name, table.path, dataset)
        elif self._given.unpack and self._unpacked is None and netcdf.unpacked_dtype(dataset):
            raise refuse(
                "this one is packed, and the first file's is not; list a packed file first"
            )
        stored, dtype = dataset.shape + dataset.dtype.shape, dataset.dtype.base
        is_alike = values_of(dtype) == values_of(table.dtype) and len(stored) == len(self._stored)
        is_alike &= dtype.kind == table.dtype.kind and not (
            dtype.names and dtype.itemsize > table.dtype.itemsize
        )
        if not (is_alike and self._fits(stored, refuse)):
            raise refuse(schema.other_rows(table, dataset, given=self._given))
        return [dataset]

    def feature(self, shape: Shape) -> Any:
        if self._given.feature:
            return self._given.feature.with_shape((*shape, *self._given.feature.shape))
        field = self._field
        if field.is_string:
            return (Text if field.is_text else Bytes)(shape)
        if (item := field.ragged_dtype) is not None:
            return numbers_of(item, (*shape, None))
        return numbers_of(self._unpacked or field.dtype, shape)

    def extents(self, shapes: Integers) -> Integers:
        if not self._given.index:
            return shapes
        kinds, rows = np.unique(shapes, axis=0, return_inverse=True)
        views = [View.of(self._given.index, one).shape for one in kinds.tolist()]
        return np.array(views)[rows.ravel()]

    def can_cut(self, axes: int) -> bool:
        is_stored = axes <= len(self._stored) and not (self._given.feature and axes > 1)
        return is_stored and all(pick is None for pick in self._view.picks[:axes])

    def items(self, reader: BoxReader, boxes: Boxes, memory: Memory) -> Column:
        """The groups must agree in the axes that the boxes leave out, unless rows are bytes."""
        axes, view = boxes.starts.shape[1], self._view
        starts, sizes = np.empty((2, len(boxes.file), len(view.sizes)), np.int64)
        starts[:], sizes[:] = view.starts, view.sizes
        if self._given.index or None in self._checked[1:]:
            shapes = reader.shapes(self.place, boxes.file, boxes.group)
            kinds, rows = np.unique(shapes, axis=0, return_inverse=True)
            views = [View.of(self._given.index, one) for one in kinds.tolist()]
            starts[:], sizes[:] = np.array([one[:2] for one in views])[rows.ravel()].swapaxes(0, 1)
            view = views[0]
            if (
                len(views) > 1
                and len({repr((v.sizes[axes:], v.picks)) for v in views}) > 1
                and self._given.index
            ):
                return self._one_by_one(reader, boxes, memory)
        starts[:, :axes] += boxes.starts
        sizes[:, :axes] = boxes.sizes
        flat = reader.read(self.place, Boxes(boxes.file, boxes.group, starts, sizes), memory)
        counts = boxes.sizes.prod(axis=1)
        try:
            if self._given.feature:
                return _decoded(self._given.feature, _spans(flat, counts, sizes), memory)
            items = flat.reshape(int(counts.sum()), *view.sizes[axes:])
            for axis, pick in reversed([*enumerate(view.picks[axes:], 1)]):
                items = items if pick is None else items.take(pick, axis)
            column: Any = self._field.column(items, memory)
        except RowError as error:
            error.row = row_of(np.cumsum([0, *counts]), error.row)
            raise
        if self._unpacked is None:
            return column  # type: ignore[no-any-return]
        path = self._field.table.path
        read = partial(netcdf.packing_at, path)
        groups = zip(boxes.file.tolist(), boxes.group.tolist(), strict=True)
        packings = [reader.value(*group, path, read) for group in groups]
        return netcdf.unpacked(column, packings, counts, memory.empty(column.shape, self._unpacked))

    def _one_by_one(self, reader: BoxReader, boxes: Boxes, memory: Memory) -> Column:
        """Where an index takes as much of each group, but out of boxes of other sizes."""
        return np.concatenate([*each_box(partial(self.items, reader, memory=memory), boxes)])

    def _view_of(self, stored: Sequence[int], refuse: Any) -> View:
        try:
            view = View.of(self._given.index, stored)
        except IndexError as error:
            raise refuse(f"{self._given!r} does not fit: {error}") from None
        if 0 in view.shape[1:] and self._given.index:
            raise refuse(f"{self._given!r} leaves nothing of rows of {[*stored[1:]]}")
        return view

    def _fits(self, stored: tuple[int, ...], refuse: Any) -> bool:
        pairs = zip(self._checked, self._view_of(stored, refuse).shape, strict=True)
        return all(size in (None, own) for size, own in pairs)

    def _check_bytes(self) -> None:
        field, axes = self._field, len(self._stored) - 1
        is_listed = field.is_string or field.ragged_dtype == np.uint8
        if field.members or not (
            axes == 0 if is_listed else axes == 1 and field.dtype.itemsize == 1
        ):
            raise ValueError(
                f"a feature decodes bytes, and a row of {self._given.path!r} is {field.dtype} "
                f"{[*field.shape]}; leave feature= out"
            )


def _decoded(feature: Feature, rows: native.Spans, memory: Memory) -> Column:
    if isinstance(feature, Text):
        return [schema.texts(one.rstrip(b"\0"), row) for row, one in enumerate(rows.copies())]
    return decoded(feature, rows, memory)


def _spans(flat: Array, counts: Integers, sizes: Integers) -> native.Spans:
    if flat.dtype.hasobject:
        return native.Spans.of(flat.tolist())
    widths = sizes[:, 1:].prod(axis=1).repeat(counts) * flat.itemsize
    return native.Spans.cut(flat.view(np.uint8), np.concatenate([[0], np.cumsum(widths)]))


class Value(Member):
    """An attribute, or a dataset with no axes. It is the same for all of a group's examples."""

    def __init__(self, key: str, name: str, group: h5py.Group) -> None:
        self._key = key
        self._model = model = self._checked(name, group)
        is_text = isinstance(model, str | bytes | list)
        self.shape = np.shape(model)
        kind = type(np.ravel(np.array(model, object))[0]) if is_text and np.size(model) else str
        self._feature = (
            (Text if kind is str else Bytes)(self.shape)
            if is_text
            else Raw(model.dtype.name, model.shape)
        )

    def __repr__(self) -> str:
        return repr((self._key, self._feature))

    def check(self, name: str, group: h5py.Group) -> list[h5py.Dataset]:
        value = self._checked(name, group)
        if _kind(value) != _kind(self._model):
            problem = f"this is {_kind(value)} here, but {_kind(self._model)} in the first group"
            raise SchemaError.at(name, problem, field=self._key)
        return []

    def feature(self, shape: Shape) -> Any:
        return self._feature

    def column(self, reader: BoxReader, files: Integers, groups: Integers) -> Column:
        pairs = [*zip(files.tolist(), groups.tolist(), strict=True)]
        known = {pair: reader.value(*pair, self._key, self._read) for pair in {*pairs}}
        values = [known[pair] for pair in pairs]
        if not isinstance(self._model, np.ndarray):
            return values
        is_alike = len({value.shape for value in known.values()}) == 1
        return np.array(values) if is_alike else Unequal(map(np.array, values))

    def _read(self, group: h5py.Group) -> Any:
        dataset = find(group, self._key)
        value = (
            dataset[()]
            if isinstance(dataset, h5py.Dataset)
            else group.attrs[as_stored(self._key[1:])]
        )
        if isinstance(dataset, h5py.Dataset) and isinstance(value, bytes):
            string = h5py.check_string_dtype(dataset.dtype)
            value = value.decode(errors="surrogateescape") if string.encoding == "utf-8" else value
        if (array := np.asarray(value)).dtype.kind in "OSU":
            return array.tolist()
        return array.astype(array.dtype.newbyteorder("="))

    def _checked(self, name: str, group: h5py.Group) -> Any:
        is_there = find(group, self._key) is not None
        if not is_there and not (
            self._key.startswith("@") and as_stored(self._key[1:]) in group.attrs
        ):
            problem = f"there is no such value; the attributes are {[*group.attrs][:40]}"
            raise SchemaError.at(name, problem, field=self._key)
        value = self._read(group)
        items = np.ravel(np.array(value, object)) if not isinstance(value, np.ndarray) else ()
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        if not (
            value.size if is_numeric else len(items) and {*map(type, items)} in ({str}, {bytes})
        ):
            problem = "this is neither numbers nor text; leave it out with keys="
            raise UnsupportedError.at(name, problem, field=self._key)
        return value


def _kind(value: Any) -> str:
    kind = value.dtype.name if isinstance(value, np.ndarray) else "text"
    return f"{kind} with {np.ndim(value)} axes" if np.ndim(value) else kind


def members_of(
    label: str, given: HDF5Field, name: str, group: h5py.Group, free: int
) -> Iterator[tuple[str, Member]]:
    """A compound dataset gives one for each column."""
    path = given.path.lstrip("/")
    found = find(group, path)
    is_value = found.shape == () if isinstance(found, h5py.Dataset) else path.startswith("@")
    if is_value and given != HDF5Field(given.path):
        raise ValueError(f"{given.path!r} is one value for its group, so HDF5Field cannot cut it")
    if is_value:
        yield label, Value(path, name, group)
        return
    for column, field in schema.select(name, group, {label: path}).items():
        yield column, Plain(given, field, find(group, field.table.path), free)
