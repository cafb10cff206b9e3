"""Reads a TFRecord file past its damage, by searching for the next intact header."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfbridge import native
from tfbridge.errors import CorruptDataError, Error
from tfbridge.storage import framing
from tfbridge.storage.compression import BLOCK_BYTES, BrokenStreamError, read_blocks
from tfbridge.storage.files import DataFile
from tfbridge.storage.signatures import HEAD_BYTES

_LEAST_WINDOW = 256


def recovered(file: DataFile) -> Iterator[native.Spans | Error]:
    """Runs of intact payloads, and the faults between them. A fault takes one record number."""
    file = file.pinned()
    head = file.head(HEAD_BYTES)
    if foreign := framing.foreign_file(file.name, head):
        yield foreign
        return
    search = _Search(file.name)
    failure = None
    with file.unchanged(file.stamp()), file.open() as stream:
        try:
            for block in read_blocks(stream, framing.detect_compression(head)):
                yield from search.feed(block)
        except BrokenStreamError as error:
            failure = f"{error}, so nothing after this can be read"
        except MemoryError:
            raise framing.out_of_memory(file.name, search.record, search.offset) from None
    if failure:
        yield CorruptDataError.at(file.name, failure, record=search.record, offset=search.offset)
    else:
        yield from search.finish()


class _Search:
    def __init__(self, name: str) -> None:
        self.record = self.offset = 0
        self._name = name
        self._pending = bytearray()
        self._lost = False  # between damage and the next header
        # How far to look ahead. It shrinks at a fault, or each of many would cost a whole block.
        self._window = _LEAST_WINDOW

    def feed(self, block: bytes) -> Iterator[native.Spans | Error]:
        self._pending += block
        while self._found_header():
            ahead = self._pending[: self._window]
            bounds, problem = native.find_frames(ahead, 0, framing.MAX_RECORD_BYTES)
            bounds = bounds[bounds <= len(self._pending)]
            if len(bounds) == 1 and not problem:
                return
            if len(bounds) == 1:
                yield self._lose_framing()
                continue
            frames = bytes(self._pending[: bounds[-1]])
            try:
                payloads = native.checked_payloads(native.Spans.cut(frames, bounds))
                bad = None
            except native.Fault as fault:
                bad = fault.args[0]
                payloads = native.checked_payloads(native.Spans.cut(frames, bounds[: bad + 1]))
            self._window = min(2 * self._window, BLOCK_BYTES) if bad is None else _LEAST_WINDOW
            yield payloads
            self._pass(int(bounds[len(payloads)]), len(payloads))
            if bad is not None:
                problem = "the record's data fails its checksum"
                yield CorruptDataError.at(
                    self._name, problem, record=self.record, offset=self.offset
                )
                size = int(np.diff(bounds)[bad])
                # If bytes were lost from it, the next record starts before its declared end.
                after = bytes(self._pending[size : size + framing.HEADER_BYTES])
                in_place = framing.declared_length(after) is not None
                self._pass(size if in_place else 1, 1)
                self._lost = not in_place

    def finish(self) -> Iterator[native.Spans | Error]:
        while self._found_header() and self._pending:
            yield self._lose_framing()
            yield from self.feed(b"")

    def _found_header(self) -> bool:
        if self._lost:
            at = native.next_header(self._pending)
            self._lost = at < 0
            self._pass(max(len(self._pending) - framing.HEADER_BYTES, 0) if self._lost else at, 0)
        return not self._lost

    def _lose_framing(self) -> Error:
        error = framing.broken(
            self._name, self.record, self.offset, bytes(self._pending[:HEAD_BYTES])
        )
        self._pass(1, 1)
        self._lost, self._window = True, _LEAST_WINDOW
        return error

    def _pass(self, size: int, records: int) -> None:
        del self._pending[:size]
        self.offset += size
        self.record += records
