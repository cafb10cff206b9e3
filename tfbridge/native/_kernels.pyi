from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Integers: TypeAlias = NDArray[np.int64]
_Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]

class Fault(Exception):
    """Bad data in one row. `args` is (row, problem, column, found, step)."""

def has_avx2() -> bool: ...
def has_avx512() -> bool: ...
def has_hardware_crc() -> bool: ...

class Spans:
    """Many byte strings that stay in the memory they came from."""

    @staticmethod
    def of(objects: list[Any]) -> Spans: ...
    @staticmethod
    def of_strings(strings: list[Any], /) -> Spans | None: ...
    @staticmethod
    def cut(buffer: _Buffer, offsets: _Integers) -> Spans: ...
    @staticmethod
    def joined(parts: Sequence[Spans], /) -> Spans: ...
    def take(self, rows: _Integers, /) -> Spans: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> bytes: ...
    def sizes(self) -> _Integers: ...
    def all_of_size(self, size: int, /) -> bool: ...
    def trimmed(self, front: int, back: int, /) -> Spans: ...
    def heads(self, size: int, /) -> Spans: ...
    def parts(self, starts: _Integers, stops: _Integers, /) -> Spans: ...
    def starting_at(self, first: int, /) -> Spans: ...
    def copies(self) -> list[bytes]: ...
    def texts(self) -> list[str]: ...
    def join_into(self, out: _Buffer) -> None: ...

class Records:
    """Byte strings that each have their own memory, shared among the arrays that hold them."""

    @staticmethod
    def blanks(count: int, /) -> Records: ...
    @staticmethod
    def copies(spans: Spans, /) -> Records: ...
    @staticmethod
    def packed(count: int, arrays: list[NDArray[Any]], others: Sequence[Spans], /) -> Records:
        """A record for each row of all these columns."""

    @staticmethod
    def joined(parts: Sequence[Records], /) -> Records: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> Records: ...
    def __setitem__(self, rows: _Integers, values: Records, /) -> None: ...
    def pop(self, rows: _Integers, /) -> Records:
        """As `take`, leaving blanks."""

    def take(self, rows: _Integers, /) -> Records: ...
    def spans(self) -> Spans: ...

def unpack(records: Spans, arrays: list[NDArray[Any]], others: int, /) -> list[Spans]:
    """Undo `Records.packed`: fill the arrays, and return the other columns."""

class Framer:
    """Copies each TFRecord frame out of a stream's pieces as they come."""

    def __init__(self, max_payload: int, most_bytes: int, /) -> None: ...
    @property
    def ready_bytes(self) -> int:
        """The memory that the whole frames take."""

    @property
    def is_stuck(self) -> bool:
        """Whether a header is damaged, or claims too much."""

    def feed(self, piece: _Buffer, /) -> int:
        """How many of its bytes were used. It stops after a large frame."""

    def take(self) -> tuple[Records, _Integers]:
        """The whole frames; and where each starts and the last ends, from the first fed."""

    def rest(self) -> bytes:
        """The start of what follows them."""

def scatter(
    arrays: list[NDArray[Any]], rows: _Integers, outs: list[NDArray[Any]], out_rows: int, /
) -> None:
    """`outs[c][rows] = arrays[c]` for every column."""

def crc32c(data: _Buffer, /) -> int: ...
def crc32c_of_each(spans: Spans, /) -> _Integers: ...
def frame_record(payload: _Buffer, /) -> bytes: ...
def find_frames(block: _Buffer, start: int, max_payload: int, /) -> tuple[_Integers, str]:
    """`start` and the end of each frame whose header is in the block; and any problem met."""

def next_header(block: _Buffer, /) -> int: ...
def checked_payloads(frames: Spans, /) -> Spans: ...
def map_file(descriptor: int, size: int, writable: bool, /) -> NDArray[np.uint8]: ...

class Feed:
    """Checked payloads that are read as they are parsed."""

    def __len__(self) -> int: ...

def frame_feed(frames: Records, /) -> Feed: ...

class FileTable:
    def __init__(self, count: int, /) -> None: ...
    def set(self, file: int, path: bytes, descriptor: int, size: int, mtime_ns: int, /) -> None: ...
    def read(
        self, files: _Integers, starts: _Integers, offsets: _Integers, out: _Buffer, /
    ) -> None:
        """Fill bytes `offsets[i]` to `offsets[i + 1]` of `out` from `starts[i]` of `files[i]`."""

    def read_rows(
        self, files: _Integers, rows: _Integers, bases: _Integers, step: int, out: _Buffer, /
    ) -> None:
        """Fill the i-th of equal parts of `out` from `bases[files[i]] + rows[i] * step`."""

    def read_boxes(
        self,
        arrays: OffsetTable,
        files: _Integers,
        lines: _Integers,
        starts: _Integers,
        sizes: _Integers,
        item_bytes: int,
        out: _Buffer,
        /,
    ) -> _Integers:
        """Lay boxes of arrays end to end. Gives those that are left, as not stored plainly."""

    def read_one(self, file: int, start: int, size: int, /) -> bytes: ...
    def payloads(self, offsets: OffsetTable, files: _Integers, records: _Integers, /) -> Spans:
        """Read these TFRecord frames, and check them as `checked_payloads` does."""

    def feed(self, offsets: OffsetTable, files: _Integers, records: _Integers, /) -> Feed: ...

class OffsetTable:
    def __init__(self, count: int, /) -> None: ...
    def set(self, file: int, offsets: _Integers, /) -> None: ...
    def total_size(self, files: _Integers, records: _Integers, /) -> int: ...
    def starts(self, files: _Integers, records: _Integers, /) -> _Integers: ...
    def values(self, files: _Integers, records: _Integers, /) -> _Integers:
        """For a table that holds one number for each record, in place of offsets."""

class Parsed:
    def value_offsets(self, column: int, /) -> _Integers: ...
    def cell_offsets(self, column: int, /) -> _Integers: ...
    def decode(self, column: int, out: _Buffer, /) -> None: ...
    def strings(self, column: int, /) -> Spans: ...

class Ids:
    def __init__(self, buckets: int, table: _Buffer | None) -> None: ...
    def of(self, strings: Spans, /) -> _Integers: ...

def vocabulary_table(words: Spans, /) -> tuple[NDArray[np.uint8], int]:
    """A table for `Ids`, and the first word that repeats, or -1."""

def frame_examples(
    columns: Sequence[tuple[bytes, int, _Buffer | Spans, _Integers]], rows: int, /
) -> tuple[bytes, _Integers]:
    """Each column is (key, kind, values, offsets): see writing.h. Gives frames and their bounds."""

class Sound:
    def __init__(self, library: tuple[int, ...], file: _Buffer, /) -> None: ...
    def header(self) -> tuple[int, int, int] | None:
        """Frames, rate and channels, if it could be opened."""

    def read(self, out: NDArray[np.float32]) -> int: ...

class Parser:
    def __init__(
        self,
        columns: Sequence[tuple[bytes, int, bool, bool, int, bytes | None, Ids | None]],
        closed: bool,
        /,
    ) -> None:
        """Each column is (key, kind, sequence, variable, count, fallback, ids): see example.h."""

    def parse(self, records: Spans, direct_outputs: list[NDArray[Any]], /) -> Parsed: ...
    def parse_feed(
        self, feed: Feed, direct_outputs: list[NDArray[Any]], scratch: NDArray[Any], /
    ) -> bool:
        """Only direct columns are kept. False at any fault, which `parse` can then explain."""

def describe_record(record: bytes, /) -> list[tuple[bool, bytes, list[tuple[int, int]]]] | None:
    """(is a feature list, key, (kind, count) of each cell) for each entry; None if malformed."""

def find_steps(records: Spans, key: bytes, unit: int, size: int, /) -> tuple[_Integers, _Integers]:
    """Each record's steps, or -1; and each step's start, size and CRC-32C. See steps.h."""

def tensor_contents(
    protos: Spans, dtype: int, shape: Sequence[int], row_bytes: int, /
) -> Spans | None: ...
def tensor_header(proto: bytes, /) -> tuple[int, list[int], bytes] | None: ...
def field_runs(message: bytes, field: int, /) -> list[bytes]: ...
def encode_varints(values: _Integers, /) -> bytes: ...
def decode_varints(run: _Buffer, /) -> _Integers: ...
def philox_words(a: int, b: int, start: int, count: int, /) -> NDArray[np.uint32]: ...
def record_words(
    seed: int, stream: int, epochs: _Integers, files: _Integers, records: _Integers, each: int, /
) -> NDArray[np.uint32]: ...
def permute(positions: _Integers, size: int, a: int, b: int, /) -> _Integers: ...
def place_pieces(
    values: _Buffer,
    start: _Integers,
    to: _Integers,
    lengths: _Integers,
    pad: bytes,
    out: _Buffer,
    /,
) -> None:
    """Copy runs of items into `out`, and fill the rest with the item `pad`. `to` rises."""

def number_pieces(
    to: _Integers, lengths: _Integers, segments: _Integers, positions: _Integers
) -> None:
    """Fill two tables of rows: see sequences.h."""

def best_fit(lengths: _Integers, capacity: int, /) -> _Integers:
    """Each length's row, as the place of the length that began it."""

class Draws:
    """A run of weighted draws: see draws.h."""

    def __init__(
        self,
        seed: int,
        stream: int,
        ends: Sequence[float],
        start: int,
        most: int,
        limits: Sequence[int],
        /,
    ) -> None: ...
    def __len__(self) -> int: ...
    @property
    def counts(self) -> list[int]: ...
    @property
    def short_input(self) -> int: ...
    def find(self, positions: _Integers, /) -> tuple[_Integers, _Integers]: ...

class ShuffleBuffer:
    def __init__(self, capacity: int, a: int, b: int, /) -> None: ...
    @property
    def slots(self) -> int: ...
    @property
    def weight(self) -> int: ...
    def push(self, weights: _Integers, /) -> _Integers: ...
    def draw(self, most: int, ended: bool, /) -> _Integers: ...

class Transformer:
    def __init__(
        self,
        shapes: _Integers,
        is_float: bool,
        steps: NDArray[np.float64],
        constants: Sequence[float],
        out_shapes: _Integers,
        out_is_float: bool,
        channels_first: bool,
        /,
    ) -> None: ...
    def run(self, clips: Spans, out: _Buffer, /) -> None: ...
    def run_row(self, row: int, clip: _Buffer, out: _Buffer, /) -> None:
        """Fill only this row's part of `out`."""

class JpegDecoder:
    """Data that cannot be decoded raises ValueError, with libjpeg's message."""

    def __init__(self, library: bytes, own_huffman: bool = True) -> None:
        """`library` is, or links to, libjpeg-turbo; RuntimeError if not."""
    def header(self, data: _Buffer, /) -> tuple[int, int, int, int, bool, int]:
        """Height, width, components, bits, whether it has Adobe's segment, and its own size."""
    def decode(
        self,
        data: _Buffer,
        out: NDArray[np.uint8],
        top: int,
        left: int,
        reduction: int,
        accurate: bool,
        /,
    ) -> bool:
        """Fill `out` from that corner of the reduced image; IndexError if outside. Gives whether
        our own Huffman decoder did the reading."""

class Inflater:
    def __init__(self, library: bytes, /) -> None:
        """`library` is, or links to, libdeflate; RuntimeError if not."""
    def inflate(self, streams: Spans, sizes: _Integers, /) -> list[NDArray[np.uint8] | None]:
        """None for a zlib stream that does not hold exactly its size."""

def unfilter_png(filtered: _Buffer, out: _Buffer, row_bytes: int, pixel_bytes: int, /) -> bool:
    """False if a row's filter is unknown."""

def runnable_seconds() -> float: ...
def is_gil_held() -> bool: ...
