"""What the sources share whose records are whole files."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection

import numpy as np

from tfbridge.columns.kinds import Column, Columns
from tfbridge.columns.memory import Memory
from tfbridge.errors import RowError, UnsupportedError
from tfbridge.features import Feature
from tfbridge.order.refs import Integers, Refs
from tfbridge.sources.labelled import Labels
from tfbridge.sources.stored import StoredSource
from tfbridge.storage.files import StorageOptions

MAX_FILE_BYTES = 1 << 30


class WholeFiles(StoredSource):
    field: str
    noun: str
    has_index = True

    def __init__(
        self, files: tuple[str, ...], options: StorageOptions, declared: Feature, labels: Labels
    ) -> None:
        super().__init__(files, options)
        self._labels, self.class_names = labels, labels.class_names
        self.features = {self.field: declared, **labels.features}

    @abstractmethod
    def column(self, files: list[bytes]) -> Column: ...

    def count(self, file: int) -> int:
        return 1

    def known_counts(self) -> Integers:
        return np.ones(len(self.files), np.int64)

    def content(self, index: int, row: int) -> bytes:
        file = self.file(index).pinned()
        if (stamp := file.stamp()).size > MAX_FILE_BYTES:
            problem = f"the file is above the limit of {MAX_FILE_BYTES:,} bytes for {self.noun}"
            raise RowError(UnsupportedError, row, problem, self.field)
        with file.open() as stream:
            content = stream.read()
        file.check_unchanged(stamp)
        return content

    def load(self, refs: Refs, memory: Memory) -> Columns:
        contents = [*map(self.content, refs.file.tolist(), range(len(refs)))]
        return {self.field: self.column(contents), **self._labels.columns(refs)}

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        return self.load(refs, memory) if self.field in fields else self._labels.columns(refs)

    def signature(self) -> object:
        return super().signature(), self._labels.signature()

    @property
    def caches_facts(self) -> bool:
        return False  # labels are at hand, and a file has few records

    def keys(self, refs: Refs) -> list[str]:
        return [self._key_name(file) for file in refs.file.tolist()]
