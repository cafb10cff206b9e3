"""TFRecord shards whose lengths the metadata gives."""

from __future__ import annotations

import copy
import threading
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tfbridge.columns.kinds import Blaming, Column, Columns
from tfbridge.columns.memory import Memory
from tfbridge.errors import CorruptDataError, Error
from tfbridge.order.refs import Integers, Refs
from tfbridge.sources.example.inference import surveyed
from tfbridge.sources.example.parser import ExampleParser
from tfbridge.sources.example.steps import Cut, Reading
from tfbridge.sources.example.survey import Survey
from tfbridge.sources.tfds.absent_texts import AbsentTexts
from tfbridge.sources.tfds.folder import INFO
from tfbridge.sources.tfds.layout import Layout
from tfbridge.sources.tfds.splits import Piece
from tfbridge.sources.tfrecord import TFRecordSource
from tfbridge.storage.counts import Stated
from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.record_index import Index


class WrongCountError(CorruptDataError):
    """A shard does not hold as many records as the metadata says."""

    skippable = False  # slices and the readers' shares rest on the counts


class TFDSSource(TFRecordSource):
    """The whole shard of each piece."""

    features: Mapping[str, Any]
    decodes_images = True
    rowwise = False  # whether items are stacked depends on the others in their batch

    def __init__(self, pieces: list[Piece], options: StorageOptions, skip_errors: bool) -> None:
        super().__init__(tuple(piece.path for piece in pieces), options, None, skip_errors)
        self._pieces, self.countable = pieces, True
        self._stated = [Stated(piece.length) for piece in pieces]
        self._layouts: list[Layout] = []

    def lay_out(
        self, layouts: list[Layout], features: Mapping[str, Any], texts: AbsentTexts
    ) -> None:
        self._layouts, self.features, self._texts = layouts, features, texts

    def survey(self) -> Survey:
        return surveyed(self.first_payloads(), lambda _: self._skip_errors)

    def open(self) -> None:
        super().open()
        self._indexes: dict[int, Index] = {}
        self._locks = [threading.Lock() for _ in self.files]

    def known_counts(self) -> None:
        """A shard is indexed when it is reached, so its order is listed a shard at a time."""

    def load(self, refs: Refs, memory: Memory) -> Columns:
        return self.load_fields(refs, self.features, memory)

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        if refs.data is None:
            for file in set(refs.file.tolist()):
                index = self._indexes.get(file) or self._attach(file)
                intact = len(index.offsets) - 1
                if index.damage and refs.record[refs.file == file].max() >= intact:
                    raise copy.copy(index.damage)
        layouts = [layout for layout in self._layouts if layout.name in fields]
        if (names := tuple(layout.name for layout in layouts)) not in self._parsers:
            stored = {key: one for layout in layouts for key, one in layout.stored.items()}
            self._parsers[names] = ExampleParser(stored, declarable=False)
        parsed = self._load(refs, self._parsers[names], memory)
        self._texts.check(parsed, self.first_payloads)
        columns: Columns = {}
        for layout in layouts:
            with Blaming(layout.name):
                columns[layout.name] = layout.column(parsed, memory)
        return columns

    def sounds(self) -> dict[str, Any]:
        return {layout.name: layout.audio for layout in self._layouts if layout.audio}

    def has_steps(self, field: str, lead: str) -> bool | None:
        own, leading = (self.features.get(name) for name in (field, lead))
        if own is None or leading is None:
            return None
        # Steps lie in one sequence, or else side by side at the top.
        is_beside = own.keys[0] == leading.keys[0] or len(own.keys) == len(leading.keys) == 1
        return bool(is_beside and own.first_axis == leading.first_axis != ())

    def reading(self, field: str, *, in_steps: bool) -> Reading | None:
        layout = next(one for one in self._layouts if one.name == field)
        if not in_steps:
            return Reading([*map(Cut, layout.stored)], layout.stored, partial(self._column, layout))
        if not layout.is_one_list:
            return None
        described, ((key, feature),) = self.features[field], layout.stored.items()
        if not (cut := Cut.of(key, feature)):
            return None
        free = Layout(
            replace(described, lengths=(None,) * len(described.lengths)),
            self.decodes_images,
            layout.audio,
        )
        return Reading([cut._replace(steps=described.first_axis[0])], free.stored, free.column)

    def _column(self, layout: Layout, parsed: Columns, memory: Memory) -> Column:
        self._texts.check(parsed, self.first_payloads)
        return layout.column(parsed, memory)

    def _readable(self, file: int) -> Index:
        return self._attach(file)

    def lengths(self, file: int, field: str) -> Integers | None:
        lengths = super().lengths(file, field)
        return lengths if lengths is not None and len(lengths) == self.count(file) else None

    def signature(self) -> object:
        lengths = [one.length for one in self._pieces]
        return super().signature(), self.decodes_images, self.sounds(), lengths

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
