"""Where some arrays lie in each group of a file, in a form that many groups can afford."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfbridge import errors
from tfbridge.errors import ArgumentError, CorruptDataError, Error
from tfbridge.order.refs import Integers
from tfbridge.sources.hdf5.companions import Companion, companions_of
from tfbridge.sources.hdf5.groups import group_names
from tfbridge.sources.hdf5.handles import inspecting
from tfbridge.sources.hdf5.layout import Access, Storage, in_slabs, require_readable, storage_of
from tfbridge.sources.hdf5.links import find, why_broken
from tfbridge.sources.hdf5.schema import Table
from tfbridge.storage import cache
from tfbridge.storage.files import DataFile, Stamp

# A line describes one group's array: these, its shape, and its chunks' shape. All lines are
# followed by each chunk's offset and size. native/bind_storage.cpp reads this too.
ACCESS, ITEM_BYTES, FIRST_CHUNK, SHAPE = range(4)


class Wanted(NamedTuple):
    """An array that each group has. Integers or strings of `any_width` may differ in theirs."""

    path: str
    dtype: np.dtype[Any]
    rank: int
    any_width: bool = False

    @property
    def line_length(self) -> int:
        return SHAPE + 2 * self.rank


class Fault(NamedTuple):
    """Why a group cannot be read."""

    kind: str
    problem: str
    field: str | None

    @staticmethod
    def of(error: Error) -> Fault:
        start = str(Error.at(error.path or "", "", field=error.field))
        return Fault(type(error).__name__, str(error).removeprefix(start), error.field)

    @property
    def error_class(self) -> type[Error]:
        found: type[Error] = getattr(errors, self.kind, Error)
        return found


@dataclass(frozen=True)
class Located:
    stamp: Stamp
    groups: list[str]
    faults: dict[int, Fault]
    tables: list[Integers]  # one for each wanted array
    companions: dict[tuple[int, int], list[Companion]] = field(default_factory=dict)

    def lines(self, place: int, wanted: Wanted) -> Integers:
        shape = len(self.groups), wanted.line_length
        return self.tables[place][: shape[0] * shape[1]].reshape(shape)


# Raises unless a group has all that is wanted, and gives those datasets.
Check = Callable[[str, h5py.Group], list[h5py.Dataset]]


def located(
    file: DataFile, episodes: str | Sequence[str], wanted: Sequence[Wanted], check: Check, key: str
) -> Located:
    """`key` tells one `check` from another."""
    file = file.pinned()
    stamp = file.stamp()
    cached = cache.Entry(f"hdf5 groups 1 {key}", file.location, tuple(stamp))
    if (numbers := cached.load()) is None:
        with cached.claimed(waits=True):
            if (numbers := cached.load()) is None:
                with file.unchanged(stamp), inspecting(file) as root:
                    found = _looked_up(file, root, stamp, episodes, wanted, check)
                # The stamp does not cover other files, where a fault may lie too.
                if not (found.companions or found.faults):
                    cached.save(_packed(found))
                return found
    return _unpacked(numbers, stamp)


def _looked_up(
    file: DataFile,
    root: h5py.File,
    stamp: Stamp,
    episodes: str | Sequence[str],
    wanted: Sequence[Wanted],
    check: Check,
) -> Located:
    names = [*group_names(file.name, root, episodes)]
    lines = [np.ones((len(names), one.line_length), np.int64) for one in wanted]
    chunks: list[list[Integers]] = [[] for _ in wanted]
    ends, found = [table.size for table in lines], Located(stamp, names, {}, [])
    for number, name in enumerate(names):
        try:
            datasets = check(file.name, group_at(file.name, root, name))
            each = [
                _storage(file, root, stamp, *pair) for pair in zip(wanted, datasets, strict=True)
            ]
        except ArgumentError:
            raise
        except Error as error:
            found.faults[number] = Fault.of(error)
            continue
        for place, (dataset, storage) in enumerate(zip(datasets, each, strict=True)):
            shape = dataset.shape + dataset.dtype.shape
            sides = storage.chunk_shape if len(storage.chunks) else (1,) * len(shape)
            lines[place][number] = (
                storage.access,
                dataset.dtype.base.itemsize,
                ends[place],
                *shape,
                *sides,
            )
            chunks[place].append(storage.chunks.ravel())
            ends[place] += storage.chunks.size
            if storage.companions:
                found.companions[place, number] = [*storage.companions]
    found.tables.extend(
        np.concatenate([one.ravel(), *own]) for one, own in zip(lines, chunks, strict=True)
    )
    return found


def group_at(name: str, root: h5py.File, path: str) -> h5py.Group:
    if (group := find(root, path or "/")) is None and (why := why_broken(root, path)):
        raise why.kind.at(name, why.problem)
    return group


def _storage(
    file: DataFile, root: h5py.File, stamp: Stamp, wanted: Wanted, dataset: h5py.Dataset
) -> Storage:
    require_readable(file, wanted.path, root, dataset)
    is_alike = (
        wanted.any_width and dataset.dtype.kind == wanted.dtype.kind and dataset.dtype.isnative
    )
    table = Table(wanted.path, dataset.shape[1:], dataset.dtype if is_alike else wanted.dtype)
    storage = storage_of(root, dataset, table, whole_rows=False)
    if (storage.chunks < 0).any() or (storage.chunks.sum(axis=1) > stamp.size).any():
        raise CorruptDataError.at(file.name, "data lies outside the file", field=wanted.path)
    if file.remote and storage.access == Access.RANGES:
        return in_slabs(storage, table)
    if storage.access < Access.H5PY_CHUNKS:
        return storage
    return Storage(storage.access, companions=companions_of(file.name, wanted.path, root, dataset))


def _packed(found: Located) -> Integers:
    names = json.dumps(found.groups).encode()
    parts = [np.frombuffer(names + b" " * (-len(names) % 8), np.int64), *found.tables]
    return np.concatenate([[len(parts), *map(len, parts)], *parts])


def _unpacked(numbers: Integers, stamp: Stamp) -> Located:
    sizes, rest = np.split(numbers[1:], numbers[:1])
    names, *tables = np.split(rest, np.cumsum(sizes[:-1]))
    return Located(stamp, json.loads(names.tobytes()), {}, tables)
