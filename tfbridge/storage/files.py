"""Data files, and reading byte ranges from many of them with few descriptors."""

from __future__ import annotations

import io
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.errors import FileChangedError
from tfbridge.storage import remote
from tfbridge.storage.cache import UNVERSIONED
from tfbridge.storage.disk_cache import CachedStream, DiskCache
from tfbridge.storage.streams import Reading, RemoteStream

StorageOptions: TypeAlias = remote.StorageOptions

_MOST_KEPT_OPEN = 4096
_kept_open: set[int] = set()  # over all datasets of this process


class Stamp(NamedTuple):
    """Tells one version of a file from another."""

    size: int
    modified_ns: int
    changed_ns: int  # unlike the modification time, tools cannot set this back

    @staticmethod
    def of(status: os.stat_result) -> Stamp:
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class DataFile:
    """A file under the name that the user gave, still found if the working directory changes."""

    name: str
    location: str = field(repr=False)  # a URL may hold secrets

    remote: ClassVar[bool] = False

    @staticmethod
    def named(name: str, options: StorageOptions = None, directory: str | None = None) -> DataFile:
        """`directory` is what a relative name is relative to, if not the current one."""
        if remote.is_remote(name):
            return RemoteFile(remote.redacted(name), name, options)
        return DataFile(
            name, os.path.join(directory, name) if directory else os.path.realpath(name)
        )

    def open(self, stop: int | None = None, *, read_ahead: bool = True) -> BinaryIO:
        """`stop` promises that nothing from there on is needed. A reader that cannot say, and
        may leave off anywhere, turns off `read_ahead`."""
        return open(self.location, "rb", buffering=0)

    def open_run(self, stop: int | None) -> BinaryIO:
        """As `open`, for a reader that is sure to go on up to `stop`, or to the end."""
        return self.open(stop)

    def stamp(self) -> Stamp:
        return Stamp.of(os.stat(self.location))

    def head(self, size: int) -> bytes:
        with self.open(size) as stream:
            return stream.read(size)

    def fingerprint(self) -> tuple[int, int]:
        return self.stamp().size, native.crc32c(self.head(4096))

    def check_unchanged(self, before: Stamp, now: Stamp | None = None) -> None:
        if before[:2] != (now or self.stamp())[:2]:
            raise self.changed()

    @contextmanager
    def unchanged(self, before: Stamp) -> Iterator[None]:
        """Surrounds reading. A change looks like damage, but must not be skipped as that is."""
        try:
            yield
        except Exception:
            self.check_unchanged(before)
            raise
        self.check_unchanged(before)

    def changed(self) -> FileChangedError:
        return FileChangedError.at(self.name, FileChangedError.PROBLEM)

    def pinned(self, hold_up_to: int = 0) -> DataFile:
        """This file, for several uses in a row. A remote one is asked about, or fetched, once."""
        return self

    def held_to(self, stamp: Stamp) -> DataFile:
        """This file, whose remote bytes must be of the version that `stamp()` once gave."""
        return self

    def through(self, disk: DiskCache | None) -> DataFile:
        """This file, whose remote bytes are kept in that cache."""
        return self


class _RemoteStamp(Stamp):
    """Keeps the store's own word for the version, which each request is held to."""

    version: remote.Version


@dataclass(frozen=True)
class RemoteFile(DataFile):
    options: StorageOptions = field(default=None, compare=False, repr=False)  # may hold secrets
    known: Stamp | None = field(default=None, compare=False)
    content: bytes | None = field(default=None, compare=False, repr=False)
    disk: DiskCache | None = field(default=None, compare=False)

    remote: ClassVar[bool] = True

    def open(self, stop: int | None = None, *, read_ahead: bool = True) -> BinaryIO:
        return self._stream(stop, Reading.ONWARDS if read_ahead else Reading.ANYWHERE)

    def open_run(self, stop: int | None) -> BinaryIO:
        return self._stream(stop, Reading.TO_THE_END)

    def _stream(self, stop: int | None, reading: Reading) -> BinaryIO:
        if self.content is not None:
            return io.BytesIO(self.content)
        version = cast(_RemoteStamp, self.stamp()).version
        fetching = partial(RemoteStream, self.location, self.options, version, reading=reading)
        if self.disk and version.mark:
            return cast(BinaryIO, CachedStream(self.disk, self.location, version, stop, fetching))
        return cast(BinaryIO, fetching(stop))

    def through(self, disk: DiskCache | None) -> DataFile:
        return replace(self, disk=disk)

    def stamp(self) -> Stamp:
        if self.known:
            return self.known
        version = remote.describe(self.location, self.options)
        stamp = _RemoteStamp(
            version.size, native.crc32c(version.mark.encode()), 0 if version.mark else UNVERSIONED
        )
        stamp.version = version
        return stamp

    def check_unchanged(self, before: Stamp, now: Stamp | None = None) -> None:
        """Asks nothing of the store: each request for bytes checks the version."""
        if now := now or self.known:
            super().check_unchanged(before, now)

    def held_to(self, stamp: Stamp) -> DataFile:
        return replace(self, known=stamp)

    def pinned(self, hold_up_to: int = 0) -> DataFile:
        file = replace(self, known=self.stamp())
        if file.content is not None or file.stamp().size > hold_up_to:
            return file
        with file.open() as stream:
            return replace(file, content=stream.read())


class Versions:
    """Holds each file to the version that a pass first met, on which its counts rest."""

    def __init__(self) -> None:
        self._first: dict[str, Stamp] = {}

    def pinned(self, file: DataFile) -> DataFile:
        """A remote file is not asked about again: each request for its bytes checks them."""
        return file.held_to(first) if (first := self._first.get(file.location)) else file

    def held(self, file: DataFile, stamp: Stamp) -> Stamp:
        file.check_unchanged(self._first.setdefault(file.location, stamp), stamp)
        return stamp


class RangeReader:
    """Reads ranges of many files in one call, outside the GIL.

    Files stay open while the process has descriptors to spare; the rest are opened for each call.
    """

    def __init__(self, files: tuple[DataFile, ...]) -> None:
        self._files = files
        self._table = native.FileTable(len(files))
        self._descriptors: list[int] = []
        self._remote: dict[int, DataFile] = {}
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._budget = _MOST_KEPT_OPEN if allowed < 0 else min(allowed // 4, _MOST_KEPT_OPEN)

    def attach(self, index: int, stamp: Stamp) -> None:
        """Make a file readable, provided that it is still the version with this stamp."""
        file, descriptor = self._files[index], -1
        if file.remote:
            self._remote[index] = file.held_to(stamp)
            return
        if len(_kept_open) < self._budget:
            descriptor = os.open(file.location, os.O_RDONLY)
            self._descriptors.append(descriptor)
            _kept_open.add(descriptor)
            file.check_unchanged(stamp, Stamp.of(os.fstat(descriptor)))
        location = os.fsencode(file.location)
        self._table.set(index, location, descriptor, stamp.size, stamp.modified_ns)

    def read(
        self,
        files: NDArray[np.int64],
        starts: NDArray[np.int64],
        offsets: NDArray[np.int64],
        out: NDArray[Any],
    ) -> None:
        """Fill bytes `offsets[i]` to `offsets[i + 1]` of `out` from `starts[i]` of `files[i]`."""
        if self._remote and any(file in self._remote for file in files.tolist()):
            self._read_one_by_one(files.tolist(), starts.tolist(), offsets.tolist(), out)
            return
        try:
            self._table.read(files, starts, offsets, out)
        except native.Fault as fault:
            raise self._explained(fault, files) from None

    def read_rows(
        self,
        files: NDArray[np.int64],
        rows: NDArray[np.int64],
        bases: NDArray[np.int64],
        step: int,
        out: NDArray[Any],
    ) -> None:
        """For local files: fill the i-th part of `out` from `bases[files[i]] + rows[i] * step`."""
        try:
            self._table.read_rows(files, rows, bases, step, out)
        except native.Fault as fault:
            raise self._explained(fault, files) from None

    def read_boxes(
        self, arrays: native.OffsetTable, files: NDArray[np.int64], *boxes: Any
    ) -> NDArray[np.int64]:
        """For local files: `native.FileTable.read_boxes`."""
        try:
            return self._table.read_boxes(arrays, files, *boxes)
        except native.Fault as fault:
            raise self._explained(fault, files) from None

    def read_one(self, file: int, start: int, size: int) -> memoryview:
        if file in self._remote:
            out = np.empty(size, np.uint8)
            self._read_one_by_one([file], [start], [0, size], out)
            return out.data
        try:
            return memoryview(self._table.read_one(file, start, size))
        except native.Fault as fault:
            raise self._explained(fault, np.array([file])) from None

    def payloads(
        self, offsets: native.OffsetTable, files: NDArray[np.int64], records: NDArray[np.int64]
    ) -> native.Spans:
        """The checked payloads of local TFRecord frames. A bad one raises `native.Fault`."""
        try:
            return self._table.payloads(offsets, files, records)
        except native.Fault as fault:
            raise self._explained(fault, files) from None

    def feed(
        self, offsets: native.OffsetTable, files: NDArray[np.int64], records: NDArray[np.int64]
    ) -> native.Feed:
        """As `payloads`, to be read while they are parsed."""
        return self._table.feed(offsets, files, records)

    def _explained(self, fault: native.Fault, files: NDArray[np.int64]) -> Exception:
        row, problem, _, number, _ = fault.args
        file = self._files[int(files[row])]
        if problem == "errno":
            return OSError(number, os.strerror(number), file.name)
        return file.changed() if problem in ("short", "changed") else native.Fault(*fault.args)

    def _read_one_by_one(
        self, files: list[int], starts: list[int], offsets: list[int], out: NDArray[Any]
    ) -> None:
        flat, first = out.reshape(-1).view(np.uint8), 0
        for last in range(1, len(files) + 1):
            stop = starts[first] + offsets[last] - offsets[first]
            if last < len(files) and (files[last], starts[last]) == (files[first], stop):
                continue  # neighbours share a request
            file = self._remote.get(files[first], self._files[files[first]])
            with file.open(stop) as stream:
                stream.seek(starts[first])
                if (
                    cast(Any, stream).readinto(flat[offsets[first] : offsets[last]])
                    != stop - starts[first]
                ):
                    raise file.changed()
            first = last

    def close(self) -> None:
        while self._descriptors:
            descriptor = self._descriptors.pop()
            _kept_open.discard(descriptor)
            os.close(descriptor)
