"""Loads episodes, patches, and rows whose fields are more than plain datasets."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import Blaming, Column, Columns, Unequal, grouped
from tfbridge.columns.memory import Memory
from tfbridge.errors import ArgumentError, Error, RowError, SchemaError
from tfbridge.features import Int, Shape
from tfbridge.order.refs import Integers, Refs
from tfbridge.source import Source
from tfbridge.sources.hdf5 import anndata, schema
from tfbridge.sources.hdf5.boxes import Boxes, BoxReader, each_box
from tfbridge.sources.hdf5.field import HDF5Field
from tfbridge.sources.hdf5.grid import Grid
from tfbridge.sources.hdf5.groups import group_names
from tfbridge.sources.hdf5.handles import inspecting
from tfbridge.sources.hdf5.layout import Access
from tfbridge.sources.hdf5.located import (
    ACCESS,
    ITEM_BYTES,
    SHAPE,
    Fault,
    Located,
    Wanted,
    group_at,
    located,
)
from tfbridge.sources.hdf5.members import Member, Value, members_of
from tfbridge.sources.stored import StoredSource
from tfbridge.storage.files import StorageOptions

ORIGIN, VOLUME = "origin", "volume_index"

_FILES_SAMPLED = 16
_PIECE_BYTES = 4 << 20
_RECORDS_IN_A_BLOCK = 4096
_STAY = 4  # a chunk is wanted for about this many times as long as one of its rows waits


class GroupedSource(StoredSource):
    """The first sound group decides the fields.

    With no `grid`, an example is a whole group. With one it is a box of a group's arrays, which
    `form` says to give as a "row", a "window" or a "patch". `place` has the files and their
    options, or is a source of them.
    """

    rowwise = True

    def __init__(
        self,
        place: StoredSource | tuple[tuple[str, ...], StorageOptions],
        keys: Mapping[str, HDF5Field] | None,
        episodes: str | Sequence[str],
        grid: Grid | None,
        form: str,
        skip_errors: bool,
        skip_short: bool,
    ) -> None:
        if isinstance(place, StoredSource):
            super().__init__(place.files, place._options)
            self._directory, self.by = place._directory, place.by
        else:
            super().__init__(*place)
        self._episodes, self._grid, self._form = episodes, grid, form
        self._skip_errors, self._skip_short = skip_errors, skip_short
        self.overlaps, self._data = (
            bool(grid and grid.overlaps),
            getattr(place, "_data", None) or self.all_files(),
        )
        self._members = self._first_members(keys)
        self._arrays = {name: one for name, one in self._members.items() if one.wanted}
        if not self._arrays:
            raise ValueError("keys must name a dataset with rows, beside any attributes")
        self._wanted: list[Wanted] = []
        for member in self._members.values():
            member.place = len(self._wanted)
            self._wanted += member.wanted
        self._key = ascii([episodes, *self._members.values()])
        self.features = {name: one.feature(self._shape(one)) for name, one in self._members.items()}
        if form == "patch" and grid:
            self._check_patches(grid)
            self.features |= {ORIGIN: Int((grid.axes,)), VOLUME: Int()}
            self.whole = VOLUME
        if not skip_errors:
            self._located(0)  # a wrong pattern or list is then refused at once
        self.categories = self._categories()
        self.class_names = {name: [*map(str, own)] for name, own in self.categories.items()}
        self.seekable = not self.remote and (
            form in ("episode", "patch") or not self._shares_chunks()
        )

    def open(self) -> None:
        self._reader = BoxReader(self._data, self._wanted)
        self._extents = native.OffsetTable(len(self.files))  # of each group, along the grid's axes
        self._ends: dict[int, Integers] = {}  # of each group's records, if a file has several
        self._faulty: dict[int, dict[int, Fault]] = {}  # of groups that are skipped

    def close(self) -> None:
        self._reader.close()

    def count(self, file: int) -> int:
        found = self._reader.located.get(file) or self._located(file)
        counts = self._counts(file, found)
        if file not in self._reader.located:
            if self._grid:
                self._extents.set(
                    file, np.ascontiguousarray(self._leading(found, self._grid.axes)[0]).ravel()
                )
            if self._grid and len(counts) > 1:
                self._ends[file] = np.cumsum(counts)
            if faults := self._faults(found):
                self._faulty[file] = faults
            self._reader.attach(file, found)
        return int(counts.sum())

    def describe(self) -> str:
        grid, groups = self._grid, "" if self._episodes == "/" else f", {self._episodes!r:.200}"
        if grid and self._form != "patch":
            return f"hdf5({grid.size[0]}, {grid.stride[0]})"
        return (
            f"hdf5 patches({grid.size}, {grid.stride}{groups})"
            if grid
            else f"hdf5 episodes({groups[2:]})"
        )

    def fingerprint(self, file: int) -> object:
        own = super().fingerprint(file)
        return own if isinstance(self._episodes, str) else (own, self._episodes)

    def signature(self) -> object:
        listed = self.files if self._form == "patch" else ()  # which number the volumes
        return super().signature(), self._key, self._form, self.categories, *listed

    def records_name(self, file: int) -> object:
        return super().records_name(file), self._episodes, *(one.path for one in self._wanted)

    def stamp(self, file: int) -> tuple[str, object] | None:
        data, others = self._data[file].pinned(), []
        with suppress(Error):  # reading reports it
            companions = self._located(file).companions.values()
            others = [tuple(one.stamp) for own in companions for one in own]
        return data.location, (tuple(data.stamp()), others)

    def record_name(self, file: int, record: int) -> str:
        found = self._located(file)
        return found.groups[np.searchsorted(np.cumsum(self._counts(file, found)), record, "right")]

    def keys(self, refs: Refs) -> list[str]:
        if self._grid:
            return super().keys(refs)
        pairs = zip(refs.file.tolist(), refs.record.tolist(), strict=True)
        names = ((file, self._reader.located[file].groups[record]) for file, record in pairs)
        return [f"{self._key_name(file)}:{name or '/'}" for file, name in names]

    def has_steps(self, field: str, lead: str) -> bool | None:
        if lead not in self.features:
            return None
        if field not in self._arrays or lead not in self._arrays:
            return False if field in self.features else None
        own, leading = (self._shape(self._arrays[name])[:1] for name in (field, lead))
        return own == leading != ()

    def stepwise(self, named: Collection[str], repeated: Collection[str]) -> Source:
        return self.changed(seekable=not self.remote)

    def lengths(self, file: int, field: str) -> Integers | None:
        found, axis = self._reader.located[file], self._time_axis(field)
        if axis is None or found.faults:
            return None
        extents = self._extents_of(self._arrays[field], found)
        return (
            extents[:, axis].repeat(self._counts(file, found)) if axis < extents.shape[1] else None
        )

    def piece_length(self, file: int) -> int:
        self.count(file)
        found, size = self._reader.located[file], self._record_bytes(file)
        rows = max(_STAY * self._chunk_rows(found), _PIECE_BYTES // size)
        return max(rows // self._grid.stride[0], 1) if self._grid else 1

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        count = self.count(file)
        size, stop = (
            _STAY * self._record_bytes(file) * bool(self._grid),
            count if stop is None else stop,
        )
        for first in range(start, stop, _RECORDS_IN_A_BLOCK):
            yield Refs.of(file, np.arange(first, min(first + _RECORDS_IN_A_BLOCK, stop)), size=size)

    def load(self, refs: Refs, memory: Memory) -> Columns:
        return self.load_fields(refs, self.features, memory)

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        boxes, columns = self._boxes(refs), dict[str, Column]()
        for name in (name for name in self._members if name in fields):
            with Blaming(name):
                columns[name] = self._column(self._members[name], boxes, memory)
        if self._form != "patch":
            return columns
        volumes = boxes.file.copy() if self._episodes == "/" else boxes.file << 32 | boxes.group
        places = {ORIGIN: boxes.starts, VOLUME: volumes}
        return columns | {name: places[name] for name in places if name in fields}

    def load_steps(
        self, refs: Refs, steps: Mapping[str, Integers], repeated: Collection[str], memory: Memory
    ) -> Columns | None:
        axes = {name: self._time_axis(name) for name in steps}
        if not all(
            axis is not None and self._arrays[name].can_cut(axis + 1) for name, axis in axes.items()
        ):
            return None
        boxes, columns = (
            self._boxes(refs),
            self.load_fields(refs, repeated, memory) if repeated else {},
        )
        for name, own in steps.items():
            # Steps that follow each other are read as one run.
            are_first = np.ones(own.shape, bool)
            are_first[:, 1:] = own[:, 1:] != own[:, :-1] + 1
            firsts = np.flatnonzero(are_first)
            rows, sizes = firsts // own.shape[1], np.diff(firsts, append=own.size)
            runs = _one_axis_on(boxes.take(rows), own.ravel()[firsts], sizes)
            with Blaming(name, rows):
                columns[name] = self._items(self._arrays[name], runs, memory)
        return {name: columns[name] for name in self.features if name in columns}

    def _first_members(self, keys: Mapping[str, HDF5Field] | None) -> dict[str, Member]:
        """With skipping on, a group that cannot be read is passed over."""
        faults: list[Error] = []
        for file in self._data:
            try:
                with inspecting(file) as root:
                    for path in group_names(file.name, root, self._episodes):
                        try:
                            return self._members_in(
                                file.name, group_at(file.name, root, path), keys
                            )
                        except (ValueError, TypeError) as error:
                            mistake = error  # the user's, which `inspecting` would call damage
                            break
                        except Error as error:
                            error.args = (_within(path, error),)
                            if not (self._skip_errors and error.skippable):
                                raise
                            faults.append(error)
                    else:
                        continue
                raise mistake
            except Error as error:
                if not (self._skip_errors and error.skippable):
                    raise
                faults.append(error)
        raise faults[0] if faults else ValueError(f"episodes={self._episodes!r} lists no group")

    def _members_in(
        self, name: str, group: h5py.Group, keys: Mapping[str, HDF5Field] | None
    ) -> dict[str, Member]:
        members: dict[str, Member] = {}
        everything = schema.all_keys(name, group, scalars=not self._grid) if keys is None else ()
        for label, given in (keys or {path: HDF5Field(path) for path in everything}).items():
            own = anndata.member_at(given.path.lstrip("/"), name, group)
            if own and given != HDF5Field(given.path):
                raise ValueError(f"{given.path!r} is an AnnData group, which HDF5Field cannot cut")
            free = self._grid.axes if self._grid else 1
            for column, member in (
                [(label, own)] if own else members_of(label, given, name, group, free)
            ):
                if members.setdefault(column, member) is not member:
                    raise ValueError(
                        f"two fields would be named {column!r}; rename them with keys="
                    )
                member.check(name, group)
        return members

    def _check_patches(self, grid: Grid) -> None:
        for added in {ORIGIN, VOLUME} & self.features.keys():
            raise ValueError(f"patches come with their {added!r}; rename that field with keys=")
        for name, member in self._arrays.items():
            if not member.can_cut(grid.axes):
                raise ValueError(
                    f"a patch of {grid.axes} axes cannot be cut from {name!r}: it has too few, or "
                    "its index or feature changes them. Leave it out with keys="
                )

    def _categories(self) -> dict[str, list[Any]]:
        members = {
            n: one for n, one in self._members.items() if isinstance(one, anndata.Categorical)
        }
        each: dict[str, list[list[Any]]] = {name: [] for name in members}
        for file in self._data if members else ():
            try:
                with inspecting(file) as root:
                    for path in group_names(file.name, root, self._episodes):
                        for name, member in members.items():
                            each[name].append(
                                member.own_names(file.name, group_at(file.name, root, path))
                            )
            except Error as error:
                if not (self._skip_errors and error.skippable):
                    raise
        for name, member in members.items():
            member.agree_on(each[name])
        return {name: member.names for name, member in members.items()}

    def _shares_chunks(self) -> bool:
        """Whether, in a sample of the files, many examples lie in one compressed chunk."""
        assert self._grid
        for file in range(0, len(self.files), len(self.files) // _FILES_SAMPLED + 1):
            with suppress(Error):  # reading reports it
                if self._chunk_rows(self._located(file)) > self._grid.size[0]:
                    return True
        return False

    def _chunk_rows(self, found: Located) -> int:
        each = ((one, found.lines(place, one)) for place, one in enumerate(self._wanted))
        return max(
            int(
                lines[
                    ~np.isin(lines[:, ACCESS], (Access.RANGES, Access.H5PY_ROWS)), SHAPE + one.rank
                ].max(initial=1)
            )
            for one, lines in each
        )

    def _record_bytes(self, file: int) -> int:
        found = self._reader.located[file]
        each = (
            found.lines(place, one)[:, ITEM_BYTES : SHAPE + one.rank]
            for place, one in enumerate(self._wanted)
        )
        total = sum(
            int((own[:, 0] * own[:, SHAPE - ITEM_BYTES :].prod(axis=1)).sum()) for own in each
        )
        return max(total // max(self.count(file), 1), 1)

    def _located(self, file: int) -> Located:
        return located(self._data[file], self._episodes, self._wanted, self._datasets, self._key)

    def _datasets(self, name: str, group: h5py.Group) -> list[h5py.Dataset]:
        return [one for member in self._members.values() for one in member.check(name, group)]

    def _extents_of(self, member: Member, found: Located) -> Integers:
        wanted = member.wanted[0]
        return member.extents(found.lines(member.place, wanted)[:, SHAPE : SHAPE + wanted.rank])

    def _leading(self, found: Located, axes: int) -> list[Integers]:
        return [self._extents_of(member, found)[:, :axes] for member in self._arrays.values()]

    def _faults(self, found: Located) -> dict[int, Fault]:
        faults = dict(found.faults)
        leading = self._leading(found, self._grid.axes) if self._grid else []
        for field, own in zip(self._arrays, leading, strict=False):
            for group in np.flatnonzero((own != leading[0]).any(axis=1)).tolist():
                problem = (
                    f"the datasets differ in length: this is {own[group].tolist()} and "
                    f"{next(iter(self._arrays))!r} is {leading[0][group].tolist()}; choose some "
                    "that agree with keys="
                )
                faults.setdefault(group, Fault(SchemaError.__name__, problem, field))
        return faults

    def _counts(self, file: int, found: Located) -> Integers:
        """Each group's records. One that is skipped has one, so that its reader reports it."""
        name, grid, faults = self._data[file].name, self._grid, self._faults(found)
        skips_groups = self._skip_errors and (not grid or len(found.groups) > 1)
        for group, fault in () if skips_groups else faults.items():
            error = fault.error_class.at(name, fault.problem, field=fault.field)
            error.args = (_within(found.groups[group], error),)
            raise error
        if not grid:
            return np.ones(len(found.groups), np.int64)
        lead, extents = next(iter(self._arrays)), self._leading(found, grid.axes)[0]
        counts: Integers = grid.counts(extents).prod(axis=1)
        counts[[*faults]] = 1
        for group in (
            () if self._skip_short else np.flatnonzero((counts == 0) & (extents[:, 0] > 0))[:1]
        ):
            problem = (
                f"it is {extents[group].tolist()}, too small for a {self._form} of {[*grid.size]}; "
                f'use a smaller {self._form}, or pass short="skip" to leave such data out'
            )
            raise _at(ArgumentError, name, found.groups[group], problem, lead)
        return counts

    def _shape(self, member: Member) -> Shape:
        """Of one example."""
        if not self._grid or not member.wanted:
            return member.shape
        return (*(self._grid.size if self._form != "row" else ()), *member.shape[self._grid.axes :])

    def _time_axis(self, field: str) -> int | None:
        """Which axis of an array is an example's first, where that is all of one of its axes."""
        axis = {"episode": 0, "row": 1}.get(self._form)
        return axis if field in self._arrays and self._shape(self._arrays[field]) else None

    def _boxes(self, refs: Refs) -> Boxes:
        """Over the grid's axes, or none."""
        files, groups, grid = refs.file, refs.record, self._grid
        if not grid:
            self._require_sound(files, groups)
            return Boxes(files, groups, *np.empty((2, len(refs), 0), np.int64))
        groups, numbers = np.zeros(len(refs), np.int64), refs.record.copy()
        for file in self._ends.keys() & {*files.tolist()} if self._ends else ():
            rows, ends = files == file, self._ends[file]
            groups[rows] = np.searchsorted(ends, numbers[rows], side="right")
            numbers[rows] -= np.append(0, ends)[groups[rows]]
        self._require_sound(files, groups)
        extents = [
            self._extents.values(files, groups * grid.axes + axis) for axis in range(grid.axes)
        ]
        origins = grid.origins(np.stack(extents, axis=1), numbers)
        return Boxes(files, groups, origins, np.tile(grid.size, (len(refs), 1)))

    def _require_sound(self, files: Integers, groups: Integers) -> None:
        for row in np.flatnonzero(np.isin(files, [*self._faulty])).tolist() if self._faulty else ():
            if fault := self._faulty[int(files[row])].get(int(groups[row])):
                raise RowError(fault.error_class, row, fault.problem, fault.field)

    def _column(self, member: Member, boxes: Boxes, memory: Memory) -> Column:
        if isinstance(member, Value):
            return member.column(self._reader, boxes.file, boxes.group)
        shape, count, axes = self._shape(member), len(boxes.file), boxes.starts.shape[1]
        is_ragged = shape[:1] == (None,) and None not in shape[1:] and member.can_cut(axes + 1)
        if is_ragged or not self._grid:
            lengths = member.extents(self._reader.shapes(member.place, boxes.file, boxes.group))[
                :, axes
            ]
            boxes = _one_axis_on(boxes, np.zeros_like(lengths), lengths)
        if self._are_unequal(member, boxes):
            rows = each_box(partial(member.items, self._reader, memory=memory), boxes)
            lead = (
                self._grid.size if self._grid and self._form != "row" else (-1,) * (not self._grid)
            )
            return Unequal(one.reshape(*lead, *one.shape[1:]) for one in rows)
        items: Any = member.items(self._reader, boxes, memory)
        if is_ragged or not self._grid:
            offsets = np.concatenate([[0], np.cumsum(boxes.sizes[:, -1])])
            return grouped(items, offsets, fixed=shape[0] is not None)
        if self._form == "patch" and isinstance(items, np.ndarray):
            return items.reshape(count, *self._grid.size, *items.shape[1:])
        for size in reversed(self._grid.size) if self._form != "row" else ():
            items = grouped(items, np.arange(0, _length(items, boxes) + 1, size), fixed=True)
        return items  # type: ignore[no-any-return]

    def _items(self, member: Member, boxes: Boxes, memory: Memory) -> Column:
        if not self._are_unequal(member, boxes):
            return member.items(self._reader, boxes, memory)
        each = each_box(partial(member.items, self._reader, memory=memory), boxes)
        return Unequal(item for run in each for item in run)

    def _are_unequal(self, member: Member, boxes: Boxes) -> bool:
        """Whether their groups differ in an axis that they leave out."""
        if not member.has_free_sizes:
            return False
        rest = member.extents(self._reader.shapes(member.place, boxes.file, boxes.group))[
            :, boxes.starts.shape[1] :
        ]
        return bool((rest != rest[0]).any())


def _length(items: Any, boxes: Boxes) -> int:
    return len(items) if hasattr(items, "__len__") else int(boxes.sizes.prod(axis=1).sum())


def _one_axis_on(boxes: Boxes, starts: Integers, sizes: Integers) -> Boxes:
    return boxes._replace(
        starts=np.column_stack([boxes.starts, starts]), sizes=np.column_stack([boxes.sizes, sizes])
    )


def _at(kind: type[Error], file: str, group: str, problem: str, field: str | None) -> Error:
    return kind.at(file, f"in {group!r}, {problem}" if group else problem, field=field)


def _within(group: str, error: Error) -> str:
    """Its message, with the group that it is about."""
    place = str(Error.at(error.path or "", "", field=error.field))
    return str(error).replace(place, f"{place}in {group!r}, ", 1) if group else str(error)
