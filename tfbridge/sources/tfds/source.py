"""TFRecord shards whose lengths the metadata gives."""

from __future__ import annotations

import copy
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tfbridge.columns.kinds import Blaming, Columns
from tfbridge.columns.memory import Memory
from tfbridge.errors import CorruptDataError, Error
from tfbridge.order.refs import Refs
from tfbridge.sources.example.inference import surveyed
from tfbridge.sources.example.parser import ExampleParser
from tfbridge.sources.example.survey import Survey
from tfbridge.sources.tfds.absent_texts import AbsentTexts
from tfbridge.sources.tfds.folder import INFO
from tfbridge.sources.tfds.layout import Layout
from tfbridge.sources.tfds.splits import Piece
from tfbridge.sources.tfrecord import TFRecordSource
from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.record_index import Index


class WrongCountError(CorruptDataError):
    """A shard does not hold as many records as the metadata says."""

    skippable = False  # slices and the readers' shares rest on the counts


class TFDSSource(TFRecordSource):
    """The whole shard of each piece."""

    decodes_images = True
    rowwise = False  # whether items are stacked depends on the others in their batch

    def __init__(self, pieces: list[Piece], options: StorageOptions, skip_errors: bool) -> None:
        super().__init__(tuple(piece.path for piece in pieces), options, None, skip_errors)
        self._pieces, self.countable = pieces, True
        self._layouts: list[Layout] = []

    def lay_out(
        self, layouts: list[Layout], features: Mapping[str, Any], texts: AbsentTexts
    ) -> None:
        self._layouts, self.features, self._texts = layouts, features, texts

    def survey(self) -> Survey:
        return surveyed(self.first_payloads(), lambda _: self._skip_errors)

    def open(self) -> None:
        super().open()
        stored = {key: one for layout in self._layouts for key, one in layout.stored.items()}
        self._parser = ExampleParser(stored, declarable=False)
        self._indexes: dict[int, Index] = {}
        self._locks = [threading.Lock() for _ in self.files]

    def count(self, file: int) -> int:
        return self._pieces[file].length

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        length = self.count(file)
        reached, end = start, length if stop is None else stop
        # At a shard's end, read on, to see that the count left nothing out.
        for refs in super().scan(file, start, None if end == length else end):
            reached += len(refs)
            if reached > end:
                raise self._wrong_count(file, "more")
            yield refs
        if reached < end:
            raise self._wrong_count(file, "fewer")

    def load(self, refs: Refs, memory: Memory) -> Columns:
        if refs.data is None:
            for file in set(refs.file.tolist()):
                index = self._indexes.get(file) or self._attach(file)
                intact = len(index.offsets) - 1
                if index.damage and refs.record[refs.file == file].max() >= intact:
                    raise copy.copy(index.damage)
        parsed = super().load(refs, memory)
        self._texts.check(parsed, self.first_payloads)
        columns: Columns = {}
        for layout in self._layouts:
            with Blaming(layout.name):
                columns[layout.name] = layout.column(parsed, memory)
        return columns

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        return self.load(refs, memory)  # images stay encoded until they are read

    def signature(self) -> object:
        return super().signature(), self.decodes_images, [one.length for one in self._pieces]

    def describe(self) -> str:
        return "tfds"

    def _detect(self, file: DataFile) -> None:
        """TFDS never compresses a shard, so none is opened to see."""

    def _attach(self, file: int) -> Index:
        """Index a shard when its first record is wanted."""
        with self._locks[file]:
            if file not in self._indexes:
                index, piece = self._index(file), self._pieces[file]
                found = len(index.offsets) - 1
                if found > piece.length or (found < piece.length and not index.damage):
                    raise self._wrong_count(file, f"{found:,}")
                if found:
                    self._offsets.set(file, index.offsets)
                    self._ranges.attach(file, index.stamp)
                self._indexes[file] = index
            return self._indexes[file]

    def _wrong_count(self, file: int, found: str) -> Error:
        return WrongCountError.at(
            self._data[file].name,
            f"{INFO} gives this shard {self._pieces[file].length:,} records, but it has {found}; "
            "copy or prepare the folder again",
        )
