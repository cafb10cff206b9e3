"""AnnData's groups that stand for one column: sparse matrices and categoricals."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import numpy as np

from tfbridge.columns.kinds import Column
from tfbridge.columns.memory import Memory
from tfbridge.errors import (
    CorruptDataError,
    Error,
    FileChangedError,
    RowError,
    SchemaError,
    UnsupportedError,
)
from tfbridge.features import Int, Raw, Shape
from tfbridge.order.refs import Integers, items_of
from tfbridge.sources.hdf5.boxes import Boxes, BoxReader
from tfbridge.sources.hdf5.handles import inspecting
from tfbridge.sources.hdf5.links import as_text, find
from tfbridge.sources.hdf5.located import Wanted
from tfbridge.sources.hdf5.members import Member
from tfbridge.sources.hdf5.schema import CATEGORICAL, CSR, dataset_at, encoding_of
from tfbridge.storage.files import DataFile

_POSITIONS = np.dtype(np.int64)
_MATRIX = re.compile("X|raw/X|layers/[^/]+")
_OTHER_COLUMNS = "its var names differ from the first file's, so its columns mean other things"
_ALIGN = "; align the files with anndata, and write them again"


def member_at(path: str, name: str, group: h5py.Group) -> Member | None:
    kind = encoding_of(find(group, path))
    if kind == "csc_matrix":
        problem = "it is stored by columns, so rows cannot be read; write it again with .tocsr()"
        raise UnsupportedError.at(name, problem, field=path)
    if kind == CATEGORICAL:
        return Categorical(path)
    return Sparse(path, name, group) if kind == CSR else None


def _parts(name: str, group: h5py.Group, path: str, kind: str, *parts: str) -> list[h5py.Dataset]:
    found = [dataset_at(name, group, f"{path}/{part}") for part in parts]
    if encoding_of(find(group, path)) != kind or any(one is None or one.ndim != 1 for one in found):
        problem = f"it is a {kind} in the first file, and not here; store it alike in all"
        raise SchemaError.at(name, problem, field=path)
    return found


def _strings(stored: Any) -> list[Any]:
    """Newer versions keep strings in a group, beside a mask."""
    values = (stored["values"] if isinstance(stored, h5py.Group) else stored)[()].tolist()
    return [as_text(one) if isinstance(one, bytes) else one for one in values]


class Sparse(Member):
    """A `csr_matrix`, whose rows are made dense."""

    def __init__(self, path: str, name: str, group: h5py.Group) -> None:
        self._path = path
        self._dtype = _parts(name, group, path, CSR, "data")[0].dtype.newbyteorder("=")
        self.shape, self._columns = (None, self._width(group)), _column_names(group, self._path)
        self.wanted = [
            Wanted(f"{path}/indptr", _POSITIONS, 1, any_width=True),
            Wanted(f"{path}/indices", _POSITIONS, 1, any_width=True),
            Wanted(f"{path}/data", self._dtype, 1),
        ]

    def __repr__(self) -> str:
        return repr((CSR, self._path, self._dtype, self.shape, self._columns))

    def check(self, name: str, group: h5py.Group) -> list[h5py.Dataset]:
        parts = starts, places, values = _parts(
            name, group, self._path, CSR, "indptr", "indices", "data"
        )
        own, first = (values.dtype.name, self._width(group)), (self._dtype.name, self.shape[1])
        problem = None
        if own != first:
            problem = "rows are {} [{}] here, but {} [{}] in the first file".format(*own, *first)
        elif _column_names(group, self._path) != self._columns:
            problem = _OTHER_COLUMNS
        if problem:
            raise SchemaError.at(name, problem + _ALIGN, field=self._path)
        if (
            len(places) != len(values)
            or len(starts) != find(group, self._path).attrs["shape"][0] + 1
        ):
            raise CorruptDataError.at(name, "the matrix's parts differ in length", field=self._path)
        return parts

    def feature(self, shape: Shape) -> Any:
        return Raw(self._dtype.name, shape)

    def extents(self, shapes: Integers) -> Integers:
        return shapes - 1

    def items(self, reader: BoxReader, boxes: Boxes, memory: Memory) -> Column:
        counts, width = boxes.sizes[:, 0], self.shape[1] or 0
        bounds = reader.read(self.place, boxes._replace(sizes=boxes.sizes + 1), memory).astype(
            np.int64
        )
        lasts = np.cumsum(counts + 1) - 1
        lengths, owners = (
            np.delete(np.diff(bounds), lasts[:-1]),
            np.arange(len(counts)).repeat(counts),
        )
        starts, stops = bounds[lasts - counts], bounds[lasts]
        totals = reader.shapes(self.place + 1, boxes.file, boxes.group)[:, 0]
        _require((starts >= 0) & (stops <= totals), np.arange(len(counts)))
        _require(lengths >= 0, owners)
        filled = boxes._replace(starts=starts[:, None].copy(), sizes=(stops - starts)[:, None])
        places, values = (reader.read(self.place + part, filled, memory) for part in (1, 2))
        rows = np.arange(len(lengths)).repeat(lengths)
        _require((places >= 0) & (places < width), owners[rows])
        out = memory.empty((len(lengths), width), self._dtype)
        out[...] = 0
        np.add.at(out.reshape(-1), rows * width + places, values)  # as SciPy sums duplicates
        return out

    def _width(self, group: h5py.Group) -> int:
        return int(find(group, self._path).attrs["shape"][1])


def _column_names(group: h5py.Group, path: str) -> str | None:
    """A digest of them, for a matrix whose columns are the variables."""
    parent = path.rpartition("/")[0]
    variables = find(group, "raw/var" if parent == "raw" else "var")
    if parent not in ("", "raw", "layers") or "_index" not in getattr(variables, "attrs", ()):
        return None
    names = _strings(variables[variables.attrs["_index"]])
    return hashlib.sha256(ascii(names).encode()).hexdigest()


def check_dense_columns(files: Sequence[DataFile], paths: Iterable[str]) -> None:
    """A dense matrix is read as any dataset is, which would not notice other variables."""
    matrices = [one for path in paths if _MATRIX.fullmatch(one := path.lstrip("/"))]
    first = None
    for file in files if matrices and len(files) > 1 else ():
        own = None
        with suppress(Error), inspecting(file) as root:  # reading reports it
            own = {path: _column_names(root, path) for path in matrices}
        if own and not any((first := first or own).values()):
            return
        for path in (path for path in own or () if own and first and own[path] != first[path]):
            raise SchemaError.at(file.name, _OTHER_COLUMNS + _ALIGN, field=path)


def _require(are_sound: Any, boxes: Integers) -> None:
    if not are_sound.all():
        problem = "the sparse matrix points outside itself; restore the file"
        raise RowError(CorruptDataError, int(boxes[are_sound.argmin()]), problem)


class Categorical(Member):
    """Codes that mean the same in every file, once `agree_on` has been called. -1 is missing."""

    shape = (None,)

    def __init__(self, path: str) -> None:
        self._path, self.names = path, list[Any]()
        self.wanted = [Wanted(f"{path}/codes", _POSITIONS, 1, any_width=True)]

    def __repr__(self) -> str:
        return repr((CATEGORICAL, self._path))

    def own_names(self, name: str, group: h5py.Group) -> list[Any]:
        self.check(name, group)
        return _strings(find(group, f"{self._path}/categories"))

    def agree_on(self, each: Iterable[list[Any]]) -> None:
        """Names that all files share keep their order. Others are sorted."""
        kinds = {*map(tuple, each)}
        every = {name for own in kinds for name in own}
        self.names = (
            [*kinds.pop()]
            if len(kinds) == 1
            else sorted(every, key=lambda one: (isinstance(one, str), one))
        )

    def check(self, name: str, group: h5py.Group) -> list[h5py.Dataset]:
        return _parts(name, group, self._path, CATEGORICAL, "codes")

    def feature(self, shape: Shape) -> Any:
        return Int(shape)

    def items(self, reader: BoxReader, boxes: Boxes, memory: Memory) -> Column:
        codes = reader.read(self.place, boxes, memory).astype(np.int64)
        offsets = np.concatenate([[0], np.cumsum(boxes.sizes[:, 0])])
        names = boxes.file * (boxes.group.max() + 1) + boxes.group
        for name, first in zip(*np.unique(names, return_index=True), strict=True):
            file, group, box = int(boxes.file[first]), int(boxes.group[first]), int(first)
            numbers = reader.value(file, group, self._path, partial(self._numbers, box))
            own = items_of(offsets, np.flatnonzero(names == name))[0]
            if (are_wild := (codes[own] < -1) | (codes[own] >= len(numbers) - 1)).any():
                box = int(np.searchsorted(offsets, own[are_wild.argmax()], side="right")) - 1
                raise RowError(CorruptDataError, box, "a code has no category; restore the file")
            codes[own] = numbers[codes[own]]
        return codes

    def _numbers(self, box: int, group: h5py.Group) -> Integers:
        shared = {name: number for number, name in enumerate(self.names)}
        own = self.own_names("", group)
        if not shared.keys() >= {*own}:
            raise RowError(FileChangedError, box, "it has new categories; make the dataset again")
        return np.array([*map(shared.__getitem__, own), -1])
