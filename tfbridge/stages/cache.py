"""`cache`: a source that builds itself from a chain."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tfbridge import native
from tfbridge.columns import moving, storing
from tfbridge.columns.kinds import as_examples, for_examples
from tfbridge.columns.names import leaves
from tfbridge.errors import CorruptDataError, Error, FileChangedError, RowError
from tfbridge.order.refs import grouped_rows
from tfbridge.ragged import Ragged
from tfbridge.runtime.cursor import Cursor, stored
from tfbridge.runtime.facts import check_fixed
from tfbridge.runtime.monitor import Faults, Monitor
from tfbridge.runtime.node import Node, Policy
from tfbridge.runtime.queries import scanned
from tfbridge.runtime.task import Task
from tfbridge.source import Columns, Memory, Reader, Refs, Source
from tfbridge.stages.read import Read
from tfbridge.stages.read.selection import Selection
from tfbridge.storage import framing, record_index, stores
from tfbridge.storage.files import DataFile, RangeReader
from tfbridge.storage.record_file import framed
from tfbridge.storage.remote import is_remote

_MOST_PARTS = 16
_SAVING_SECONDS = 1.0
_EXAMPLES_COMPARED = 4


def cached(input: Node, directory: str | os.PathLike[str] | None, version: object) -> Node:
    check_fixed(input, "cache")
    if not (version is None or isinstance(version, str | int)):
        raise TypeError(f'version is text or a whole number, such as "v1", not {version!r}')
    for node in input.walk():
        if node.source and node.source.random:
            raise ValueError(
                f"cache cannot follow {node.title()}, which gives each epoch other values; for "
                'video, give clips="center", "uniform" or "all"'
            )
        if version is None and node.runs_users_code:
            raise ValueError(
                f"cache cannot tell when the code of this chain's {node.name} changes, so it needs "
                'a version that names it, as in cache(version="tokens-1"). Give another whenever '
                "you change it"
            )
    if directory is not None and is_remote(os.fspath(directory)):
        raise ValueError("cache needs a local or mounted directory, not a URL")
    place = stores.default_directory() if directory is None else Path(directory).expanduser()
    return Read(Cache(input, place.absolute(), version), Policy())


class Cache(Source):
    """Each of its files holds one reader's run of the input, so several processes can build it."""

    rowwise = True
    _stamps: Sequence[object] = ()  # once it is built; before that, its key says what it will hold

    def __init__(self, input: Node, directory: Path, version: object) -> None:
        self._version, self._key = version, _key_of(input, version)
        self.features = {} if input.field_names() is None else input.features()
        self.class_names = {
            name: own for name, own in input.class_names().items() if not input.changer(name)
        }
        self.overlaps = any(node.overlaps for node in input.walk())
        self._has_code = any(map(_runs_code, input.walk()))
        self._original, self._input, count = input, input, 1
        if input.keeps_order_in_runs:
            self._input = input.with_sources(lambda one: one.changed(by="files"))
            sources = [node.source for node in input.walk() if node.source]
            streamed = [len(one.files) for one in sources if not one.seekable]
            count = min([_MOST_PARTS, *streamed])
        folder = directory / f"{stores.LAYOUT}-{self._key}"
        self.files = tuple(str(folder / f"{number:02}.tfrecord") for number in range(count))
        # These are shared with its copies.
        self._checked: list[None] = []
        self._faults: Faults = set()

    def open(self) -> None:
        self._data = tuple(map(DataFile.named, self.files))
        self._progress = self._built()
        self._stamps = [tuple(data.stamp()) for data in self._data]
        self._layouts = {
            number: layout
            for one in self._progress
            for number, layout in storing.layouts_of(one.layouts).items()
        }
        self._ranges, self._offsets = RangeReader(self._data), native.OffsetTable(len(self.files))

    def close(self) -> None:
        self._ranges.close()

    def count(self, file: int) -> int:
        if not self._progress[file].records:
            return 0
        index = record_index.scanned(self._data[file], None)
        if index.damage or len(index.offsets) - 1 != self._progress[file].records:
            raise CorruptDataError.at(self.files[file], _DAMAGED)
        self._offsets.set(file, index.offsets)
        self._ranges.attach(file, index.stamp)
        return len(index.offsets) - 1

    def load(self, refs: Refs, memory: Memory) -> Columns:
        try:
            records = self._ranges.payloads(self._offsets, refs.file, refs.record)
        except native.Fault as fault:
            raise RowError(CorruptDataError, fault.args[0], _DAMAGED) from None
        return _decoded(records, self._layouts, memory)

    def bytes_read(self, refs: Refs) -> int:
        return self._offsets.total_size(refs.file, refs.record)

    def has_steps(self, field: str, lead: str) -> bool | None:
        return self._original.has_steps(field, lead)

    def may_vary(self, field: str) -> bool:
        return self._original.may_vary(field)

    def describe(self) -> str:
        return "cache"

    def signature(self) -> object:
        return self._key

    def stamp(self, file: int) -> tuple[str, object]:
        return self.files[file], self._stamps and self._stamps[file]

    def records_name(self, file: int) -> object:
        return self.files[file]

    def fingerprint(self, file: int) -> object:
        return self._version, [node.describe() for node in self._original.walk()]

    def file_sizes(self, files: Sequence[int]) -> list[int | None]:
        progress = self._built()
        return [progress[file].size for file in files]

    def _built(self) -> list[stores.Progress]:
        parts = [*map(stores.Part, self.files)]
        progress = [part.progress() for part in parts]
        if not self._checked or not all(one.is_done for one in progress):
            if _key_of(self._original, self._version) != self._key:
                raise FileChangedError(
                    "a file has changed since cache was called; make the dataset again"
                )
            if self._has_code and not self._checked:
                for number in {0, len(parts) // 2, len(parts) - 1}:
                    self._compare(number, progress[number])
            self._checked[:] = [None]
        monitor = Monitor(self._input, first=self.reader.index == 0)
        try:
            # A part that another process is building is left until the others are done.
            for waits, number in ((waits, n) for waits in (False, True) for n in range(len(parts))):
                if not progress[number].is_done:
                    with parts[number].claimed(waits=waits) as is_claimed:
                        if is_claimed:
                            progress[number] = self._build(parts[number], number, monitor)
        except Exception as error:
            if self._has_code and any(part.progress().records for part in parts):
                error.add_note(_KEPT)
            raise
        finally:
            monitor.end_progress()
        return progress

    def _records(
        self, number: int, cursor: Any, layouts: storing.Layouts
    ) -> Generator[tuple[list[bytes], Cursor | None], None, None]:
        reader, work = Reader(number, len(self.files)), partial(_encoded, layouts)
        return scanned(
            self._input,
            work,
            reader=reader,
            cursor=Cursor.of(cursor),
            asker="cache",
            faults=self._faults,
        )

    def _build(self, part: stores.Part, number: int, monitor: Monitor) -> stores.Progress:
        if (progress := part.progress()).is_done:
            return progress
        size, count, cursor, _, _ = progress
        layouts, due = storing.layouts_of(progress.layouts), 0.0

        def now(*, is_done: bool) -> stores.Progress:
            named = {str(key): layout for key, layout in layouts.copy().items()}
            return stores.Progress(size, count, stored(cursor), named, is_done)

        with (
            part.appending(progress) as file,
            closing(self._records(number, cursor, layouts)) as groups,
        ):
            for records, cursor in groups:  # noqa: B007
                part.append(file, content := b"".join(map(framed, records)))
                size, count = size + len(content), count + len(records)
                monitor.progress("building the cache", number / len(self.files))
                if time.monotonic() > due > 0:
                    part.save(file, now(is_done=False))
                if time.monotonic() > due:
                    due = time.monotonic() + _SAVING_SECONDS
            part.save(file, progress := now(is_done=True))
        return progress

    def _compare(self, number: int, progress: stores.Progress) -> None:
        """Compute a part's first examples afresh, as a guard against a forgotten new version."""
        count = min(progress.records, _EXAMPLES_COMPARED)
        looked_for = count + (progress.is_done and count < _EXAMPLES_COMPARED)  # and then its end
        if not looked_for:
            return
        layouts = storing.layouts_of(progress.layouts)
        with open(self.files[number], "rb") as file:
            walk = framing.walk(self.files[number], file, progress.size, None)
            frames = (one.records[at : at + 1] for one in walk for at in range(len(one.records)))
            try:
                before = [native.checked_payloads(one.spans())[0] for one in islice(frames, count)]
            except (native.Fault, CorruptDataError):
                raise CorruptDataError.at(self.files[number], _DAMAGED) from None
        with closing(self._records(number, (), layouts)) as groups:
            now = [*islice((record for records, _ in groups for record in records), looked_for)]
        for record, (old, new) in enumerate(zip_longest(before, now, fillvalue=b"")):
            if old != new and (field := _first_difference(old, new, layouts)) is not None:
                raise Error.at(
                    self.files[number],
                    f"this is not what the chain gives now, so its code has changed since version "
                    f"{self._version!r} was stored, or another chain has that version, or it is "
                    "random. Give cache a new version",
                    record=record,
                    field=field or None,
                )


_KEPT = (
    "What cache has stored so far is kept. If you change what the chain gives for those examples, "
    "give it a new version."
)
_DAMAGED = "this file of a cache is damaged; delete it, and it will be built again"


def _runs_code(node: Node) -> bool:
    source = node.source
    while isinstance(source, Selection):
        source = source.source
    return node.runs_users_code or (isinstance(source, Cache) and source._has_code)


def _key_of(input: Node, version: object) -> str:
    parts = [version, *(node.signature() for node in input.walk())]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _encoded(
    layouts: storing.Layouts, root: Node, refs: Refs, task: Task
) -> tuple[list[bytes], int]:
    loaded = root.load(refs, task)
    task.turn.release()
    if (loaded := task.resolved(root, loaded)).error:
        raise loaded.error
    records = storing.encoded(loaded.columns, len(loaded), layouts) if len(loaded) else []
    return records, task.size(loaded)


def _decoded(records: native.Spans, layouts: storing.Layouts, memory: Memory) -> Columns:
    numbers = storing.layout_numbers(records)
    if (numbers == numbers[0]).all():
        return storing.decoded(records, layouts[int(numbers[0])], memory)
    groups = [*grouped_rows(numbers.astype(np.int64))]
    parts = [
        for_examples(storing.decoded(records.take(rows), layouts[n], Memory()))
        for n, rows in groups
    ]
    return moving.as_whole_examples(parts, [rows for _, rows in groups], Memory())


def _first_difference(old: bytes, new: bytes, layouts: storing.Layouts) -> str | None:
    """The field in which two records differ beyond rounding, or "" if they have other fields."""
    if old[:4] != new[:4]:
        return ""
    memory = Memory()
    columns = for_examples(_decoded(native.Spans.of([old, new]), layouts, memory))
    before, now = (dict(leaves(one)) for one in as_examples(columns, 2, memory))
    return next((name for name in before if not _is_close(before[name], now[name])), None)


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, Ragged):
        return _is_close(one.values, other.values) and _is_close(one.offsets, other.offsets)
    if isinstance(one, bytes | str | list):
        return bool(one == other)
    one, other = (x if torch.is_tensor(x) else torch.from_numpy(np.array(x)) for x in (one, other))
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    # Another processor or thread count sums in another order.
    precision = torch.finfo(one.dtype).eps
    rounding = max(4 * precision, precision ** (2 / 3))
    scale = float(one.nan_to_num(0, 0, 0).abs().double().median()) if one.numel() else 0
    return torch.allclose(one, other, rounding, rounding * scale, equal_nan=True)
