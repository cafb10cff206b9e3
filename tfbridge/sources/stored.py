"""What the sources that read files share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache

from tfbridge.errors import FileChangedError
from tfbridge.source import Source
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.remote import is_remote
from tfbridge.storage.sizes import sizes_of


def recompressed(file: DataFile) -> FileChangedError:
    problem = "the file's compression changed after the dataset was made; make the dataset again"
    return FileChangedError.at(file.name, problem)


class StoredSource(Source):
    _disk: DiskCache | None = None
    _data: tuple[DataFile, ...] = ()  # `all_files`, if a subclass keeps them

    def __init__(self, files: tuple[str, ...], options: StorageOptions) -> None:
        self.files, self._options, self._directory = files, options, os.getcwd()
        self.remote = any(map(is_remote, files))

    def file(self, index: int) -> DataFile:
        return DataFile.named(self.files[index], self._options, self._directory).through(self._disk)

    def through(self, disk: DiskCache) -> Source:
        own = self.changed(_disk=disk)
        own._data = tuple(file.through(disk) for file in self._data)
        return own

    def all_files(self) -> tuple[DataFile, ...]:
        real_folder = cache(os.path.realpath)  # resolving every path in full is slow for many

        def named(name: str) -> DataFile:
            if is_remote(name) or os.path.islink(name):
                return DataFile.named(name, self._options)
            folder, base = os.path.split(name)
            return DataFile(name, os.path.join(real_folder(folder), base))

        return tuple(map(named, self.files))

    def file_sizes(self, files: Sequence[int]) -> list[int | None]:
        return sizes_of([self.files[file] for file in files], self._options, self._directory)

    def version(self, file: int) -> tuple[int, int] | None:
        name = self.files[file]
        try:
            status = os.stat(name if name.startswith("/") else f"{self._directory}/{name}")
        except (OSError, ValueError):  # a URL, or a missing file, which reading reports
            return None
        return status.st_size, status.st_mtime_ns

    def signature(self) -> object:
        return self.describe(), [*self.features.items()]

    def records_name(self, file: int) -> object:
        name = self.files[file]
        return name if is_remote(name) else os.path.normpath(os.path.join(self._directory, name))

    def stamp(self, file: int) -> tuple[str, object] | None:
        data = self.file(file).pinned()
        return data.location, tuple(data.stamp())

    def fingerprint(self, file: int) -> object:
        return self.file(file).pinned().fingerprint()
