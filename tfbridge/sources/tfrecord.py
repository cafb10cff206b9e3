"""TFRecord files: plain, gzip or zlib."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import Columns
from tfbridge.columns.memory import Memory
from tfbridge.dataset import Dataset
from tfbridge.errors import (
    CorruptDataError,
    Error,
    RowError,
    UnsupportedError,
    flag,
    printable,
    redacted,
    whole_number,
)
from tfbridge.features import Bytes, Feature, FeatureList
from tfbridge.order.refs import Integers, Refs
from tfbridge.source import Source
from tfbridge.sources.example.absence import Unseen
from tfbridge.sources.example.inference import Payloads, inferred_schema
from tfbridge.sources.example.parser import ExampleParser
from tfbridge.sources.example.sampling import Sample
from tfbridge.sources.example.steps import Cut, Reading, StepReader, of_any_length
from tfbridge.sources.stored import StoredSource, recompressed
from tfbridge.storage import counts, framing, record_index
from tfbridge.storage.files import DataFile, RangeReader, Stamp, StorageOptions, Versions
from tfbridge.storage.patterns import Files, is_index_file, resolve
from tfbridge.storage.signatures import HEAD_BYTES
from tfbridge.storage.staging import require_whole

# A small file is scanned faster than a cache entry is made, which tells when there are many.
_MANY_FILES, _SMALL_FILE_BYTES = 1000, 1 << 16
_NO_MEMORY = "memory ran out in the batch that starts here; allow more, or load fewer at a time"
_FRAME_PROBLEMS = {
    "header": "the record's length fails its checksum",
    "length": "the record is not where the file's index says; if you gave index=, leave it out",
    "payload": "the record's data fails its checksum",
}


class TFRecordSource(StoredSource):
    """Gives payloads as they are, until `declare` is called."""

    rowwise = True
    _stated: Sequence[counts.Stated] = ()
    _stepwise: tuple[Collection[str], Collection[str]] = (), ()  # named and repeated fields

    def __init__(
        self,
        files: tuple[str, ...],
        options: StorageOptions,
        index: Files | None,
        skip_errors: bool,
    ) -> None:
        super().__init__(files, options)
        self.features: Mapping[str, Feature] = {"record": Bytes()}
        self._parse = self._inferred = False
        self._skip_errors = skip_errors
        self.unseen: Unseen | None = None
        self._data = self.all_files()
        self._folders = {
            data.location.rpartition(os.sep)[0] or os.sep for data in self._data if not data.remote
        }
        self._require_whole()
        # Remote files are read in sequence whatever they are, so each is looked at in its turn.
        local = enumerate(() if self.remote else self._data)
        self._compression = {file: self._detect(data) for file, data in local}
        self.seekable = not self.remote and not any(self._compression.values())
        self.countable = not self.remote or index is not None
        self._listed: tuple[DataFile, ...] = ()
        index = index[0] if isinstance(index, list | tuple) and len(index) == 1 else index
        if isinstance(index, str | os.PathLike) and redacted(os.fspath(index)).endswith(".json"):
            is_beside = os.fspath(index).partition(":")[0] == files[0].partition(":")[0]
            options = options if is_beside or not self.remote else None  # they are for one store
            (name,) = resolve(index, options)
            self._counts_file = DataFile.named(name, options)
            stated = counts.of_files(
                self._data, _stated_in(self._counts_file, options), self._counts_file
            )
            self._stated = [] if self.seekable else stated  # whose offsets are needed anyway
            for file, (records, size) in enumerate(self._stated):  # no reader would open these
                if not records and size not in (None, self._data[file].stamp().size):
                    raise self._wrong_count(file, "changed since")
        elif index is not None:
            self._listed = tuple(
                DataFile.named(name, options)
                for name in resolve(index, options, wanted=is_index_file)
            )
            if len(self._listed) != len(files):
                raise ValueError(
                    f"index= names {len(self._listed)} files for {len(files)} data files; give "
                    "one for each, in the same order"
                )

    def declare(self, features: Mapping[str, Feature], *, inferred: bool = False) -> None:
        """Parse payloads as Examples with these features."""
        ExampleParser(features)  # refuse bad declarations now, not in a worker
        self.features, self._parse, self._inferred = features, True, inferred

    def open(self) -> None:
        self._require_whole()  # a writer may have been killed since the last pass
        self._parser = (
            ExampleParser(self.features, inferred=self._inferred) if self._parse else None
        )
        self._ranges = RangeReader(self._data)
        self._offsets = native.OffsetTable(len(self.files))
        self._versions = Versions()
        self._parsers: dict[tuple[str, ...], ExampleParser] = {}  # of some of the fields
        self._loaded_bytes, self._watching = 0, threading.Lock()
        readings = self._readings()
        self._steps = readings and StepReader(
            readings, self._data, self._ranges, self._offsets, self._readable
        )
        self._is_fed = False  # whether the last load held only a few records at a time

    def after_pass(self) -> None:
        if self.unseen:
            self.unseen.settle(self.sample())

    def close(self) -> None:
        self._ranges.close()

    def known_counts(self) -> Integers | None:
        return np.array([one.records for one in self._stated]) if self._stated else None

    def count(self, file: int) -> int:
        if self._stated:
            return self._stated[file].records
        index = self._index(file)
        if self.seekable:
            self._offsets.set(file, index.offsets)
            self._ranges.attach(file, index.stamp)
        else:
            self._versions.held(self._data[file], index.stamp)
        if index.damage:
            self._check_compression(file)
            raise index.damage
        return len(index.offsets) - 1

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        if not self._stated:
            yield from self._unchanged_scan(file, start, stop)
            return
        length = self._stated[file].records
        reached, end = start, length if stop is None else stop
        # At a file's end, read on, to see that the count left nothing out.
        for refs in self._unchanged_scan(file, start, None if end == length else end):
            reached += len(refs)
            if reached > end:
                raise self._wrong_count(file, "more")
            yield refs
            del refs
        if reached < end:
            raise self._wrong_count(file, "fewer")

    def _wrong_count(self, file: int, found: str) -> Error:
        problem = (
            f"it gives {printable(self._data[file].name)} {self._stated[file].records:,} records, "
            f"but that has {found}. {counts.AGAIN}"
        )
        return record_index.WrongIndexError.at(self._counts_file.name, problem)

    def _unchanged_scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        data = self._versions.pinned(self._data[file]).pinned()
        if file not in self._compression:
            self._compression[file] = self._detect(data)
        stamp = self._versions.held(data, data.stamp())
        if self._stated and self._stated[file].size not in (None, stamp.size):
            raise self._wrong_count(file, "changed since")
        try:
            with data.unchanged(stamp):
                yield from self._scan(file, data, stamp, start, stop)
        except CorruptDataError:
            self._check_compression(file)
            raise

    def _scan(
        self, file: int, data: DataFile, stamp: Stamp, start: int, stop: int | None
    ) -> Iterator[Refs]:
        compression = self._compression[file]
        listed = self._index(file).offsets if self._listed else None
        reached, offset, end = 0, 0, None
        if listed is not None and stop == len(listed) - 1:
            stop = None  # read on, to see that the index left nothing out
        if listed is not None and not compression:
            reached, offset, end = (
                start,
                int(listed[start]),
                int(listed[-1 if stop is None else stop]),
            )
        ends = [np.zeros(1, np.int64)]
        with data.open_run(end) if stop is None or end else data.open() as stream:
            stream.seek(offset)
            place = reached, offset, self.scan_bytes
            for frames in framing.walk(data.name, stream, stamp.size, compression, *place):
                data.check_unchanged(stamp)
                first, offsets = frames.first_record, frames.offsets
                reached = first + len(offsets) - 1
                if listed is None:
                    ends.append(offsets[1:])
                elif not np.array_equal(offsets, listed[first : reached + 1]):
                    raise self._wrong_index(file, "the records start at other offsets")
                low, high = max(start, first), reached if stop is None else min(stop, reached)
                if low < high:
                    kept = slice(low - first, high - first + 1)
                    starts, sizes = offsets[kept][:-1], np.diff(offsets[kept])
                    own = frames.records[low - first : high - first]
                    ready = [
                        Refs.of(file, np.arange(low, high), offset=starts, size=sizes, data=own)
                    ]
                    del own, frames  # or they would be kept while it reads on
                    yield ready.pop()
                if high == stop:
                    return
        if listed is None and not (len(self.files) >= _MANY_FILES and _is_small(data, stamp)):
            # With this, resuming need not read the file again.
            if (cached := record_index.entry(data, stamp)).load() is None:
                cached.save(np.concatenate(ends))
        elif listed is not None and reached != len(listed) - 1:
            raise self._wrong_index(file, f"the file has only {reached} records")

    def load(self, refs: Refs, memory: Memory) -> Columns:
        return self._load(refs, self._parser, memory)

    def load_fields(self, refs: Refs, fields: Collection[str], memory: Memory) -> Columns:
        if not self._parser or (self.unseen and self.unseen.names):
            return self.load(refs, memory)
        if (names := tuple(fields)) not in self._parsers:
            self._parsers[names] = ExampleParser({name: self.features[name] for name in names})
        return self._load(refs, self._parsers[names], memory)

    def _load(self, refs: Refs, parser: ExampleParser | None, memory: Memory) -> Columns:
        is_watched = bool(self.unseen and self.unseen.names)
        self._is_fed = is_fed = bool(parser and parser.has_fixed_sizes and not is_watched)
        if parser and is_fed:
            if refs.data is None:
                feed = self._ranges.feed(self._offsets, refs.file, refs.record)
            else:
                feed = native.frame_feed(refs.data)
            if (fed := parser.parse_feed(feed, memory)) is not None:
                return fed
        try:
            if refs.data is None:
                payloads = self._ranges.payloads(self._offsets, refs.file, refs.record)
            else:
                payloads = native.checked_payloads(refs.data.spans())
            if not parser:
                return {"record": payloads.copies()}
        except native.Fault as fault:
            raise _bad_frame(fault) from None
        except MemoryError:
            raise RowError(framing.OutOfMemoryError, 0, _NO_MEMORY) from None
        columns = parser.parse(payloads, memory)
        if self.unseen and is_watched:
            size = int(payloads.sizes().sum()) + framing.OVERHEAD_BYTES * len(refs)
            with self._watching:  # no batch gets past a search that will refuse it
                self._loaded_bytes += size
                # One reader searches for all, and counts its progress as theirs.
                by_all = self._loaded_bytes * self.reader.count if self.reader.index == 0 else 0
                self.unseen.watch(columns, by_all, self.sample())
        return columns

    def stepwise(self, named: Collection[str], repeated: Collection[str]) -> Source:
        return self.changed(_stepwise=(named, repeated)) if self.seekable else self

    def load_steps(
        self, refs: Refs, steps: Mapping[str, Integers], repeated: Collection[str], memory: Memory
    ) -> Columns | None:
        if not self._steps or (self.unseen and self.unseen.names):
            return None
        return self._steps.load(refs, steps, repeated, memory)

    def lengths(self, file: int, field: str) -> Integers | None:
        return self._steps.lengths(file, field) if self._steps else None

    def reading(self, field: str, *, in_steps: bool) -> Reading | None:
        """None if the field's bytes cannot be read alone."""
        feature = self.features[field]
        if not self._parse or not (cut := Cut.of(field, feature) if in_steps else Cut(field)):
            return None
        if isinstance(feature, FeatureList) and not in_steps:
            return None
        stored = {field: of_any_length(feature) if in_steps else feature}
        return Reading([cut], stored, lambda parsed, _: parsed[field])

    def _readings(self) -> dict[str, Reading] | None:
        named, repeated = self._stepwise
        wanted = [name for name in self.features if name in named or name in repeated]
        each = {name: self.reading(name, in_steps=name in named) for name in wanted}
        readings = {name: one for name, one in each.items() if one}
        return readings if len(readings) == len(each) > 0 else None

    def _readable(self, file: int) -> record_index.Index:
        """The index of a file that has been counted."""
        return self._index(file)

    def bytes_read(self, refs: Refs) -> int:
        if refs.data is not None or self._is_fed:
            return super().bytes_read(refs)
        return self._offsets.total_size(refs.file, refs.record)

    def sizes(self, file: int) -> Integers:
        return np.diff(self._index(file).offsets)

    def signature(self) -> object:
        return super().signature(), self._parse

    def describe(self) -> str:
        return "tfrecord"

    def offsets(self, refs: Refs) -> list[int]:
        found = self._offsets.starts(refs.file, refs.record) if self.seekable else refs.offset
        return [*found.tolist()]

    def keys(self, refs: Refs) -> list[str]:
        pairs = zip(refs.file.tolist(), self.offsets(refs), strict=True)
        return [f"{self._key_name(file)}:{offset}" for file, offset in pairs]

    def sample(self) -> Sample:
        return Sample(len(self.files), self._opened, remote=self.remote)

    def first_payloads(self) -> Payloads:
        """(file, record, payload) of the intact records from the start, with no indexing.

        Damage is left for reading to report in its place, unless nothing can be read before it.
        """
        found = False
        for file in range(len(self.files)):
            try:
                data, compression = self._opened(file)
                for record, payload in _payloads(data, compression):
                    if isinstance(payload, bytes):
                        found = True
                        yield data.name, record, payload
                    elif not self._skip_errors:
                        raise payload
            except (CorruptDataError, UnsupportedError):
                if not self._skip_errors and not found:
                    raise

    def _require_whole(self) -> None:
        require_whole(self._folders, (data.location for data in self._data))

    def _detect(self, file: DataFile) -> str | None:
        head = file.head(HEAD_BYTES)
        compression = framing.detect_compression(head)
        foreign = framing.foreign_file(file.name, head)
        if foreign and not self._skip_errors:
            raise foreign
        return None if foreign else compression

    def _check_compression(self, file: int) -> None:
        if not self.remote and self._detect(self._data[file]) != self._compression[file]:
            raise recompressed(self._data[file])

    def _opened(self, file: int) -> tuple[DataFile, str | None]:
        data = self._data[file].pinned()
        if file not in self._compression:
            self._compression[file] = self._detect(data)
        return data, self._compression[file]

    def _index(self, file: int) -> record_index.Index:
        data, compression = self._opened(file)
        if self._listed:
            return record_index.listed(data, compression, self._listed[file])
        if len(self.files) >= _MANY_FILES and self.seekable and (index := _small_index(data)):
            return index
        return record_index.scanned(data, compression)

    def _wrong_index(self, file: int, reason: str) -> Error:
        return record_index.wrong_index(self._listed[file], self._data[file], reason)


def _stated_in(file: DataFile, options: StorageOptions) -> dict[str, counts.Stated]:
    from tfbridge.sources.tfds.folder import INFO, Folder  # which imports this module

    folder, _, name = file.location.rpartition(f"/{INFO}")
    if not folder:
        return counts.stored_in(file)
    tfds = Folder(folder + name, options)
    return {
        os.path.basename(redacted(tfds.place_of(split, shard))): counts.Stated(length)
        for split, known in tfds.splits.items()
        for shard, length in enumerate(known.lengths or ())
    }


def _is_small(file: DataFile, stamp: Stamp) -> bool:
    return stamp.size <= _SMALL_FILE_BYTES and not file.remote


def _small_index(file: DataFile) -> record_index.Index | None:
    """None unless the file is small and its framing is whole."""
    stamp = file.stamp()
    if not _is_small(file, stamp):
        return None
    bounds, _ = native.find_frames(file.head(stamp.size), 0, framing.MAX_RECORD_BYTES)
    return record_index.Index(bounds, stamp) if bounds[-1] == stamp.size else None


def _bad_frame(fault: native.Fault) -> RowError:
    row, problem = fault.args[:2]
    return RowError(CorruptDataError, row, f"{_FRAME_PROBLEMS[problem]}; {framing.REMEDY}")


def _payloads(file: DataFile, compression: str | None) -> Iterator[tuple[int, bytes | Error]]:
    with file.open() as stream:
        for frames in framing.walk(file.name, stream, file.stamp().size, compression):
            for row, offset in enumerate(frames.offsets[:-1].tolist()):
                record, frame = frames.first_record + row, frames.records[row : row + 1].spans()
                try:
                    yield record, native.checked_payloads(frame)[0]
                except native.Fault as fault:
                    problem = _bad_frame(fault).problem
                    yield (
                        record,
                        CorruptDataError.at(file.name, problem, record=record, offset=offset),
                    )


def _declared(
    features: Mapping[str, Feature] | None, sequence_features: Mapping[str, Feature] | None
) -> dict[str, Feature]:
    declared: dict[str, Feature] = {}
    for given, sequence in ((features, False), (sequence_features, True)):
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f'features are a dict such as {{"label": tb.Int()}}, not {given!r}')
        for name, feature in (given or {}).items():
            if not isinstance(name, str) or not isinstance(feature, Feature):
                raise TypeError(
                    f"a feature is a name and a declaration such as tb.Int(), tb.Float((3,)) or "
                    f"tb.Bytes(), not {name!r}: {feature!r}"
                )
            if name in declared:
                raise ValueError(f"{name!r} is in both features and sequence_features")
            wrap = sequence and not isinstance(feature, FeatureList)
            declared[name] = FeatureList(feature) if wrap else feature
    return declared


class TFRecordDataset(Dataset):
    """Examples or SequenceExamples from TFRecord files, with both checksums checked.

    ```python
    data = tb.TFRecordDataset("train-*.tfrecord", {"image": tb.Image(3), "label": tb.Int()})
    ```

    Args:
        files: a path, glob, directory, `name@N`, or a list of these. Compression is told from
            content.
        features: what to read, such as `{"label": tb.Int()}`. If neither this nor
            `sequence_features` is given, both are inferred: from all records, or a sample if they
            are over 64 MiB.
        sequence_features: what one step of each feature list holds.
        absent: declared features that this data may lack altogether. Any other that no record has
            is an error, even with a default.
        parse: False gives `{"record": bytes}`, for any payload.
        index: the counts that `tfbridge index --to` stored, or TFDS's dataset_info.json, or index
            files of the `tfrecord` package or DALI. With it, remote files have a length.
        cycle_length: how many files to interleave, as in tf.data.
        block_length: how many records to take from each in turn.
        on_error: `"skip"` logs a damaged or mismatched record and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, spelled `path:offset` as by TensorFlow's `TFRecordReader`.
        with_index: add `index`, the record's position in the stored order.
        storage_options: for fsspec, such as credentials or an endpoint.
    """

    def __init__(
        self,
        files: Files,
        features: Mapping[str, Feature] | None = None,
        *,
        sequence_features: Mapping[str, Feature] | None = None,
        absent: Iterable[str] = (),
        parse: bool = True,
        index: Files | None = None,
        cycle_length: int = 1,
        block_length: int = 1,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
        storage_options: StorageOptions = None,
    ) -> None:
        cycle_length = whole_number("cycle_length", cycle_length, 1)
        block_length = whole_number("block_length", block_length, 1)
        declared = _declared(features, sequence_features)
        absent = [absent] if isinstance(absent, str) else [*absent]
        if undeclared := [name for name in absent if name not in declared]:
            raise ValueError(f"absent= names {undeclared[0]!r}, which is not a declared feature")
        if callable(parse):
            raise TypeError(
                "parse is True or False. To parse with a function, pass parse=False and add "
                '.map(lambda example: fn(example["record"]))'
            )
        if not flag("parse", parse) and declared:
            raise ValueError("parse=False gives each record's bytes, so it takes no features")
        source = TFRecordSource(
            resolve(files, storage_options), storage_options, index, on_error == "skip"
        )
        if parse and features is None and sequence_features is None:
            schema = inferred_schema(source.first_payloads(), source.sample(), on_error == "skip")
            source.declare(schema, inferred=True)
        elif parse:
            source.declare(declared)
            first, name = source.first_payloads, source.files[0]
            source.unseen = Unseen(name, declared, absent, first, source.sample())
        source.cycle_length, source.block_length = cycle_length, block_length
        super().__init__(
            source,
            on_error=on_error,
            max_errors=max_errors,
            with_key=with_key,
            with_index=with_index,
        )
