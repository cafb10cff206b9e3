"""Where each record of a TFRecord file starts: found by scanning, or read from an index file."""

from __future__ import annotations

from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import CorruptDataError, Error, UnsupportedError, printable
from tfbridge.storage import cache, framing
from tfbridge.storage.files import DataFile, Stamp
from tfbridge.storage.text import read_lines

_HEADERS_PROBED = 16
_CLAIMED_FROM_BYTES = 1 << 17  # a smaller file is scanned as fast as it is locked


class Index(NamedTuple):
    """`offsets` has one entry for each intact record, then the end of the last."""

    offsets: NDArray[np.int64]
    stamp: Stamp
    damage: CorruptDataError | None = None


class WrongIndexError(CorruptDataError):
    """An index file does not describe its data file."""

    skippable = False


def wrong_index(index: DataFile, data: DataFile, reason: str) -> Error:
    return WrongIndexError.at(
        index.name,
        f"this index does not match {printable(data.name)}: {reason}. Give the indexes in the "
        "order of their files, or leave out index=, which is never needed",
    )


def entry(file: DataFile, stamp: Stamp) -> cache.Entry:
    return cache.Entry("tfrecord offsets", file.location, tuple(stamp))


def scanned(file: DataFile, compression: str | None) -> Index:
    """The file's index, from the cache if it is there."""
    stamp = file.stamp()
    cached = entry(file, stamp)
    if (offsets := cached.load()) is not None:
        return Index(offsets, stamp)
    if stamp.size < _CLAIMED_FROM_BYTES:
        return _scan(file, compression, stamp, cached)
    with cached.claimed(waits=True):  # readers start at different files, and so share the work
        offsets = cached.load()
        return _scan(file, compression, stamp, cached) if offsets is None else Index(offsets, stamp)


def _scan(file: DataFile, compression: str | None, stamp: Stamp, cached: cache.Entry) -> Index:
    ends, damage = [np.zeros(1, np.int64)], None
    with file.open() as stream:
        try:
            if compression or file.remote:
                walk = framing.walk(file.name, stream, stamp.size, compression)
                ends.extend(frames.offsets[1:] for frames in walk)
            else:
                ends.extend(framing.hop(file.name, stream, stamp.size))
        except CorruptDataError as error:
            damage = error
    file.check_unchanged(stamp)
    offsets = np.concatenate(ends)
    del ends
    return Index(offsets if damage else cached.save(offsets), stamp, damage)


def listed(file: DataFile, compression: str | None, index: DataFile) -> Index:
    """The index in a file of `offset size` lines, as the tfrecord package and DALI write it."""
    stamp, index = file.stamp(), index.pinned()
    version = (tuple(stamp), index.location, tuple(index.stamp()))
    cached = cache.Entry("listed offsets", file.location, version)
    if (offsets := cached.load()) is not None:
        return Index(offsets, stamp)
    offsets = _parse(file, index)
    if not compression:
        if offsets[-1] != stamp.size:
            reason = f"it covers {offsets[-1]:,} bytes and the file has {stamp.size:,}"
            raise wrong_index(index, file, reason)
        if not file.remote:
            with file.open() as stream:
                _probe(stream, offsets, file, index)
    return Index(cached.save(offsets), stamp)


def _parse(file: DataFile, index: DataFile) -> NDArray[np.int64]:
    try:
        lines = read_lines(index)
    except UnsupportedError as error:
        error.skippable = False  # skipping would lose the intact records that it lists
        raise
    offsets = [0]
    for number, line in lines:
        parts = line.split()
        if len(parts) != 2 or not all(part.isdecimal() and len(part) < 18 for part in parts):
            reason = f"line {number} should be an offset and a size, not {line[:40]!r}"
            raise wrong_index(index, file, reason)
        offset, size = map(int, parts)
        if offset != offsets[-1]:
            reason = f"line {number} starts at {offset}, where {offsets[-1]} must come next"
            raise wrong_index(index, file, reason)
        if not 0 <= size - framing.OVERHEAD_BYTES <= framing.MAX_RECORD_BYTES:
            raise wrong_index(index, file, f"no record has the size on line {number}, {size}")
        offsets.append(offset + size)
    return np.array(offsets)


def _probe(stream: BinaryIO, offsets: NDArray[np.int64], file: DataFile, index: DataFile) -> None:
    """Refuse a wrong index early. Loading checks every record against it anyway."""
    count = len(offsets) - 1
    for record in range(0, count, count // _HEADERS_PROBED + 1):
        stream.seek(offsets[record])
        length = offsets[record + 1] - offsets[record] - framing.OVERHEAD_BYTES
        if framing.declared_length(stream.read(framing.HEADER_BYTES)) != length:
            raise wrong_index(index, file, f"record {record} is not where the index says")
