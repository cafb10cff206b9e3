"""Data files, and reading byte ranges from many of them with few descriptors."""

from __future__ import annotations

import os
import resource
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.errors import FileChangedError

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
    location: str

    @staticmethod
    def named(name: str, directory: str | None = None) -> DataFile:
        """`directory` is what a relative name is relative to, if not the current one."""
        return DataFile(
            name, os.path.join(directory, name) if directory else os.path.realpath(name)
        )

    def open(self) -> BinaryIO:
        return open(self.location, "rb", buffering=0)

    def local_path(self) -> str:
        """A path for libraries that open files themselves."""
        return self.location

    def stamp(self) -> Stamp:
        return Stamp.of(os.stat(self.location))

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def check_unchanged(self, before: Stamp, now: Stamp) -> None:
        if (before.size, before.modified_ns) != (now.size, now.modified_ns):
            raise self.changed()

    def changed(self) -> FileChangedError:
        return FileChangedError.at(self.name, FileChangedError.PROBLEM)


class RangeReader:
    """Reads ranges of many files in one call, outside the GIL.

    Files stay open while the process has descriptors to spare; the rest are opened for each call.
    """

    def __init__(self, files: tuple[DataFile, ...]) -> None:
        self._files = files
        self._table = native.FileTable(len(files))
        self._descriptors: list[int] = []
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._budget = _MOST_KEPT_OPEN if allowed < 0 else min(allowed // 4, _MOST_KEPT_OPEN)

    def attach(self, index: int, stamp: Stamp) -> None:
        """Make a file readable, provided that it is still the version with this stamp."""
        file, descriptor = self._files[index], -1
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
        *,
        frames: bool = False,
    ) -> None:
        """Fill bytes `offsets[i]` to `offsets[i + 1]` of `out` from `starts[i]` of `files[i]`.

        With `frames`, each range is checked as a TFRecord frame; a bad one raises `native.Fault`.
        """
        try:
            self._table.read(files, starts, offsets, out, frames)
        except native.Fault as fault:
            row, problem, _, number, _ = fault.args
            file = self._files[files[row]]
            if problem == "errno":
                raise OSError(number, os.strerror(number), file.name) from None
            if problem in ("short", "changed"):
                raise file.changed() from None
            raise

    def close(self) -> None:
        while self._descriptors:
            descriptor = self._descriptors.pop()
            _kept_open.discard(descriptor)
            os.close(descriptor)
