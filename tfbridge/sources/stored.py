"""What the sources that read files share."""

from __future__ import annotations

import os

from tfbridge.runtime.source import Source
from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.remote import is_remote


class StoredSource(Source):
    def __init__(self, files: tuple[str, ...], options: StorageOptions) -> None:
        self.files, self._options, self._directory = files, options, os.getcwd()
        self.remote = any(map(is_remote, files))

    def file(self, index: int) -> DataFile:
        return DataFile.named(self.files[index], self._options, self._directory)

    def all_files(self) -> tuple[DataFile, ...]:
        return tuple(DataFile.named(name, self._options) for name in self.files)

    def fingerprint(self, file: int) -> object:
        return self.file(file).pinned().fingerprint()
