"""The other files that a dataset's rows lie in. For what they lack, HDF5 silently gives zeros."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple, NoReturn

import h5py

from tfbridge.errors import CorruptDataError, UnsupportedError
from tfbridge.sources.hdf5.filters import require_filters
from tfbridge.sources.hdf5.handles import is_io_error
from tfbridge.sources.hdf5.links import find, located
from tfbridge.sources.hdf5.live import BEHIND_ANOTHER, is_live
from tfbridge.storage.files import DataFile, Stamp

_DEEPEST = 32
_WIDEST_GAP = 16  # how far past a missing numbered source to look for another
_ALL_ROWS = range(2**63 - 1)


class Companion(NamedTuple):
    file: DataFile
    stamp: Stamp
    rows: range  # of the dataset; others do not depend on this file

    @staticmethod
    def at(place: str, rows: range) -> Companion:
        file = DataFile.named(os.path.abspath(place))
        return Companion(file, file.stamp(), rows)


class _Incomplete(Exception):
    """Says what a dataset needs."""


def companions_of(name: str, path: str, root: h5py.File, dataset: h5py.Dataset) -> list[Companion]:
    """Raises unless all that the dataset refers to is there, at any depth."""
    try:
        found = [*_Search(name, path).below(dataset, 0)]
    except _Incomplete as lack:
        raise CorruptDataError.at(name, str(lack), field=path) from None
    linked = [] if dataset.file == root else [Companion.at(dataset.file.filename, _ALL_ROWS)]
    return found + linked


class _Search:
    def __init__(self, name: str, path: str) -> None:
        self._name, self._path = name, path
        self._done: dict[tuple[str, str], tuple[tuple[int, ...], list[Companion]]] = {}

    def below(self, dataset: h5py.Dataset, depth: int) -> Iterator[Companion]:
        yield from _raw_files(dataset)
        if not dataset.is_virtual:
            return
        if depth == _DEEPEST:
            raise _Incomplete("the virtual dataset is among its own sources; make it again")
        plist, found = dataset.id.get_create_plist(), set[Companion]()
        for number in range(plist.get_virtual_count()):
            rows = _rows_in(plist.get_virtual_vspace(number))
            names = plist.get_virtual_filename(number), plist.get_virtual_dsetname(number)
            if any("%b" in name.replace("%%", "") for name in names):
                files = self._numbered(dataset, *names, depth)
            else:
                file, path = (_spelt(name, 0) for name in names)
                shape, files = self._source(dataset, file, path, depth) or _lacking(file, path)
                _require_within(plist, number, shape, f"{path} in {file}")
            found.update(one._replace(rows=_ALL_ROWS if depth else rows) for one in files)
        yield from found

    def _numbered(self, dataset: h5py.Dataset, file: str, path: str, depth: int) -> list[Companion]:
        """Sources named by a pattern. HDF5 ends the dataset at the first that is missing."""
        files: list[Companion] = []
        missing = None
        for block in count():
            source = self._source(dataset, _spelt(file, block), _spelt(path, block), depth)
            if source and missing is not None:
                _lacking(_spelt(file, missing), _spelt(path, missing))
            if source:
                files += source[1]
            elif missing is None:
                missing = block
            elif block > missing + _WIDEST_GAP:
                break
        return files

    def _source(
        self, dataset: h5py.Dataset, name: str, path: str, depth: int
    ) -> tuple[tuple[int, ...], list[Companion]] | None:
        """A source's shape and files, or None if it is not there."""
        place = dataset.file.filename if name == "." else _located(dataset, name)
        if place is None:
            return None
        if (place, path) not in self._done:
            if is_live(DataFile.named(os.path.abspath(place))):
                problem = f"the virtual dataset needs {path!r} in {place!r}, {BEHIND_ANOTHER}"
                raise UnsupportedError.at(self._name, problem, field=self._path)
            with _open_source(place) as root:
                source = find(root, path)
                if not isinstance(source, h5py.Dataset):
                    return None
                require_filters(self._name, self._path, source)
                own = [Companion.at(one, _ALL_ROWS) for one in {place, source.file.filename}]
                files = [*own, *self.below(source, depth + 1)]
                self._done[place, path] = source.shape or (), files
        return self._done[place, path]


def _open_source(place: str) -> h5py.File:
    try:
        return h5py.File(place, "r")
    except OSError as error:
        if is_io_error(error):
            raise OSError(error.errno, error.strerror, place) from None
        problem = f"the virtual dataset needs {place!r}, which cannot be opened: {error}"
        raise _Incomplete(problem) from None


def _lacking(file: str, path: str) -> NoReturn:
    source = f"{path} in {file}"
    raise _Incomplete(f"the virtual dataset needs {source!r}, which is missing; restore it")


def _spelt(pattern: str, block: int) -> str:
    return re.sub("%[%b]", lambda found: "%" if found[0] == "%%" else str(block), pattern)


def _located(dataset: h5py.Dataset, name: str) -> str | None:
    own = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    return located(dataset.file, name, [*os.environ.get("HDF5_VDS_PREFIX", "").split(":"), own])


def _bounds(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The corners of a selection, if it is a part of its space that has an end."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None
    if space.is_regular_hyperslab():
        _, _, counts, blocks = space.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in counts + blocks:
            return None
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = space.get_select_bounds()
    return corners


def _rows_in(space: Any) -> range:
    corners = _bounds(space)
    return range(corners[0][0], corners[1][0] + 1) if corners else _ALL_ROWS


def _require_within(plist: Any, number: int, shape: tuple[int, ...], source: str) -> None:
    target = plist.get_virtual_vspace(number)
    if target.get_select_type() == h5py.h5s.SEL_NONE:
        return
    taken = plist.get_virtual_srcspace(number)
    if corners := _bounds(taken):
        last = corners[1]
        fits = len(last) == len(shape) and all(map(int.__lt__, last, shape))
    else:
        whole = taken.get_select_type() == h5py.h5s.SEL_ALL
        fits = not whole or target.get_select_npoints() <= math.prod(shape)
    if not fits:
        raise _Incomplete(
            f"the virtual dataset takes more than {source!r} holds, which is {list(shape)}; "
            "restore that, or make the virtual dataset again"
        )


def _raw_files(dataset: h5py.Dataset) -> Iterator[Companion]:
    if not dataset.external:
        return
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    left = dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external:
        used, place = min(size, left), os.path.abspath(os.path.join(prefix, os.fsdecode(name)))
        if not used:
            continue
        if not os.path.isfile(place):
            raise _Incomplete(f"its values lie in {place!r}, which is missing; put that file there")
        companion, left = Companion.at(place, _ALL_ROWS), left - used
        if companion.stamp.size < offset + used:
            raise _Incomplete(
                f"its values lie in {place!r}, which has {companion.stamp.size:,} of the "
                f"{offset + used:,} bytes needed; restore that file"
            )
        yield companion
