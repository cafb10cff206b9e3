"""Reads one field of every file of a source, once, and keeps it in the index cache."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from tfbridge import native
from tfbridge.columns.memory import BFLOAT16, Array
from tfbridge.forks import Working
from tfbridge.order.refs import BlockReader, Integers, Refs, concatenate
from tfbridge.runtime.catalog import OpenCatalog
from tfbridge.runtime.facts import concatenated, loaded_facts, planning_fact
from tfbridge.runtime.node import Fact, Node
from tfbridge.runtime.pool import THREAD_PREFIX, Ahead, Jobs
from tfbridge.runtime.reading import Drawn, Pace
from tfbridge.runtime.state import digest
from tfbridge.runtime.task import Task
from tfbridge.storage.cache import Entry

_KIND = "facts 1"
_LARGEST_CACHED_ROW = 1024  # bytes; larger values are read as fast from where they lie


class StoredLengths:
    """One field's lengths in any records of a source. A file is scanned when first asked for."""

    def __init__(self, node: Node, catalog: OpenCatalog, field: str) -> None:
        self._scan = partial(facts_by_file, node, catalog, planning_fact(field))
        self._table = native.OffsetTable(catalog.file_count)
        self._are_known = np.zeros(catalog.file_count, bool)

    def of(self, refs: Refs) -> Integers:
        unknown = () if self._are_known.all() else refs.file[~self._are_known[refs.file]]
        if len(unknown):
            files = np.unique(unknown).tolist()
            for file, lengths in zip(files, self._scan(files), strict=True):
                self._table.set(file, lengths)
            self._are_known[files] = True
        return self._table.values(refs.file, refs.record)


def facts_by_file(
    node: Node, catalog: OpenCatalog, fact: Fact, files: Sequence[int] | None = None
) -> list[Array]:
    """`node` is the opened one that reads the catalog's source."""
    source, monitor = catalog.source, node.context.monitor
    files = range(catalog.file_count) if files is None else files
    kind = f"{_KIND} {digest([fact.field, fact.is_length, fact.stand_in, source.signature()])}"
    is_cached = source.caches_facts
    found: dict[int, Array] = {}
    pace = Pace.of_rows(as_examples=False)

    def find(file: int, *, waits: bool) -> None:
        monitor.check_cancelled()
        values = _known_lengths(catalog, file, fact.field) if fact.is_length else None
        if values is None:
            stamp = source.stamp(file) if is_cached else None
            entry = stamp and Entry(kind, stamp[0], stamp[1])
            build = partial(_scanned, node, catalog, fact, file, pace)
            values = _through(entry, build, waits) if entry else build()
        if values is not None:
            found[file] = values
            monitor.progress(f"reading {fact.field!r}", len(found) / len(files))

    with ThreadPoolExecutor(catalog.threads, f"{THREAD_PREFIX}-facts") as executor:
        try:
            # A file that another process is reading is left until the others are done.
            for waits in (False, True):
                [*executor.map(partial(find, waits=waits), [n for n in files if n not in found])]
        except BaseException:
            monitor.cancelled = True
            raise
    return [found[file] for file in files]


def _known_lengths(catalog: OpenCatalog, file: int, field: str) -> Integers | None:
    if not catalog.source.offers("lengths") or not catalog.source.seekable:
        return None
    if not catalog.count(file):
        return np.empty(0, np.int64)
    with Working():
        return catalog.source.lengths(file, field)


def _through(entry: Entry, build: Callable[[], Array], waits: bool) -> Array | None:
    if (stored := entry.load()) is None:
        with entry.claimed(waits=waits) as is_claimed:
            if not is_claimed:
                return None
            if (stored := entry.load()) is None:
                values = build()
                if (encoded := _encoded(values)) is not None:
                    entry.save(encoded)
                return values
    return _decoded(stored)


def _scanned(node: Node, catalog: OpenCatalog, fact: Fact, file: int, pace: Pace) -> Array:
    equipment = node.context.equipment

    def work(refs: Refs) -> Array:
        task = Task.alone(equipment.scratch)
        equipment.monitor.check_cancelled()
        with Working():
            values = loaded_facts(node, refs, fact, task)
        pace.note(len(refs), 0, max([values.nbytes, *task.sizes]))
        return values

    rows, jobs = BlockReader(catalog.records(file)), Jobs(equipment.pool)
    groups = iter(lambda: rows.read(min(pace.size, rows.at_hand())), [])
    drawn = (
        jobs.submit(partial(work, part.refs))
        for blocks in groups
        for part in pace.parts(node.bytes_read, Drawn(concatenate(blocks), lambda rows: None))
    )
    with closing(Ahead(drawn, equipment.threads + 1, jobs.close)) as results:
        return concatenated([*results], fact)


def _encoded(values: Array) -> Integers | None:
    """A JSON header, and then the numbers, or the strings' offsets and bytes."""
    if values.dtype != object:
        if values.itemsize * math.prod(values.shape[1:]) > _LARGEST_CACHED_ROW:
            return None
        kind, parts = (
            "bfloat16" if values.dtype == BFLOAT16 else values.dtype.str,
            [values.tobytes()],
        )
    elif (kinds := {*map(type, values)}) in ({str}, {bytes}):
        kind = kinds.pop().__name__
        strings = (
            [one.encode(errors="surrogatepass") for one in values] if kind == "str" else values
        )
        parts = [np.cumsum([0, *map(len, strings)]).tobytes(), *strings]
        if sum(map(len, parts)) > _LARGEST_CACHED_ROW * len(values):
            return None
    else:
        return None
    header = json.dumps([kind, values.shape]).encode().ljust(256)
    content = b"".join([header, *parts, bytes(-sum(map(len, parts)) % 8)])
    return np.frombuffer(content, np.int64)


def _decoded(stored: Integers) -> Array:
    kind, shape = json.loads(stored[:32].tobytes())
    body, count = stored[32:], math.prod(shape)
    if kind not in ("str", "bytes"):
        return np.frombuffer(body, BFLOAT16 if kind == "bfloat16" else kind, count).reshape(shape)
    strings = native.Spans.cut(body[count + 1 :], body[: count + 1]).copies()
    values = (one.decode(errors="surrogatepass") for one in strings) if kind == "str" else strings
    return np.fromiter(values, object, count)
