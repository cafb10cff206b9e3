"""Finds the records in a TFRecord file. Their payloads are checked later, when they are loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.errors import CorruptDataError, Error, UnsupportedError
from tfbridge.storage.compression import BLOCK_BYTES, BrokenStreamError, compression_of, read_blocks
from tfbridge.storage.signatures import other_codec, seems_to_be

MAX_RECORD_BYTES = 2**31 - 1  # also protobuf's limit
HEADER_BYTES = 12
FOOTER_BYTES = 4
OVERHEAD_BYTES = HEADER_BYTES + FOOTER_BYTES
REMEDY = 'restore the file, or pass on_error="skip" to read what is intact'
_BEST_DEFLATE_RATIO = 1032


class OutOfMemoryError(Error, MemoryError):
    """A record is within the limit, but not within this process's memory."""

    skippable = False


def out_of_memory(name: str, record: int, offset: int) -> OutOfMemoryError:
    problem = "memory ran out while reading this record; allow more, or load fewer at a time"
    return OutOfMemoryError.at(name, problem, record=record, offset=offset)


class Frames(NamedTuple):
    """Consecutive whole records, with the offset at which each starts and the last ends."""

    first_record: int
    records: native.Records
    offsets: NDArray[np.int64]


def declared_length(head: bytes) -> int | None:
    """The payload length in a record's header; None if these bytes are not one."""
    bounds, problem = native.find_frames(head[:HEADER_BYTES], 0, MAX_RECORD_BYTES)
    intact = len(bounds) > 1 or problem == "oversize"
    return int.from_bytes(head[:8], "little") if intact else None


def detect_compression(head: bytes) -> str | None:
    """A plain file may start like gzip or zlib, so an intact header outranks any magic."""
    return compression_of(head) if declared_length(head) is None else None


def foreign_file(name: str, head: bytes) -> Error | None:
    """The error for a file that is plainly something else."""
    kind = seems_to_be(head) if declared_length(head) is None else None
    if kind is None:
        return None
    if kind.endswith("decompress it first") and (codec := other_codec(head)):
        problem = f"it is compressed with {codec}, and only gzip and zlib are read; decompress it"
        return UnsupportedError.at(name, problem, record=0, offset=0)
    problem = f"this is not a TFRecord file: it seems to be {kind}"
    return CorruptDataError.at(name, problem, record=0, offset=0)


def broken(name: str, record: int, offset: int, rest: bytes) -> Error:
    """The error for where the framing stops making sense; `rest` is the data from there."""
    if record == 0 and (foreign := foreign_file(name, rest)):
        return foreign
    length = declared_length(rest)
    if len(rest) < HEADER_BYTES:
        problem = "the file is cut short inside a record's header"
    elif length is None and not any(rest[:HEADER_BYTES]):
        problem = "there are zero bytes where a record should start"
    elif length is None:
        problem = "the record's length fails its checksum"
        problem += ", so this is damaged or not a TFRecord file" if record == 0 else ""
    elif length > MAX_RECORD_BYTES:
        problem = f"the record claims {length:,} bytes, above the limit of {MAX_RECORD_BYTES:,}"
    else:
        problem = f"the file is cut short: it ends inside this record of {length:,} bytes"
    return CorruptDataError.at(name, f"{problem}; {REMEDY}", record=record, offset=offset)


def hop(name: str, stream: BinaryIO, size: int) -> Iterator[NDArray[np.int64]]:
    """Where each record of a plain file ends. Large payloads are passed over unread."""
    record = offset = 0
    wanted = 1 << 16
    while offset < size:
        stream.seek(offset)
        block = stream.read(wanted)
        bounds, _ = native.find_frames(block, 0, MAX_RECORD_BYTES)
        ends = bounds[1:][bounds[1:] <= size - offset] + offset
        if not len(ends):
            raise broken(name, record, offset, block)
        yield ends
        wanted = HEADER_BYTES if ends[-1] - offset > len(ends) * BLOCK_BYTES // 4 else BLOCK_BYTES
        record, offset = record + len(ends), int(ends[-1])


def walk(
    name: str,
    stream: BinaryIO,
    size: int,
    compression: str | None,
    record: int = 0,
    offset: int = 0,
    group_bytes: int = 0,
) -> Iterator[Frames]:
    """Every record from where `stream` stands, which is at this `record` and `offset`."""
    most = size * (_BEST_DEFLATE_RATIO if compression else 1)
    framer = native.Framer(MAX_RECORD_BYTES, min(max(most - offset, 0), 2**63))
    start = offset

    def taken() -> Frames:
        nonlocal record, offset
        records, ends = framer.take()
        record, offset = record + len(records), start + int(ends[-1])
        return Frames(record - len(records), records, ends + start)

    failure: type[Exception] | str | None = None
    try:
        for block in read_blocks(stream, compression):
            piece = memoryview(block)
            while piece:
                piece = piece[framer.feed(piece) :]
                # The first come at once, and later ones in larger groups, which cost less.
                if framer.ready_bytes > (group_bytes if offset > start else 0):
                    yield taken()
            if framer.is_stuck:
                break
    except BrokenStreamError as error:
        failure = str(error)
    except MemoryError:
        failure = MemoryError
    if framer.ready_bytes:
        yield taken()
    if failure is MemoryError:
        raise out_of_memory(name, record, offset)
    if failure:
        raise CorruptDataError.at(name, f"{failure}; {REMEDY}", record=record, offset=offset)
    if rest := framer.rest():
        raise broken(name, record, offset, rest)
