"""Appends records to a TFRecord file: plain, gzip or zlib."""

from __future__ import annotations

import os
import struct
import zlib

from tfbridge import native
from tfbridge.errors import one_of
from tfbridge.storage import framing
from tfbridge.storage.file_set import FileSet, naming_errors

BUFFER_BYTES = 1 << 20
_STREAM_HEADERS = {None: b"", "gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "zlib": b"\x78\x9c"}
_LAST_DEFLATE_BLOCK = b"\x03\x00"


def choose_compression(compression: object, name: str) -> str | None:
    if compression is None:
        return "gzip" if name.lower().endswith(".gz") else None
    choice = compression.lower() if isinstance(compression, str) else compression
    one_of("compression", choice, (None, "gzip", "zlib"))
    return str(choice)


def check_size(size: int) -> None:
    if size > framing.MAX_RECORD_BYTES:
        raise ValueError(
            f"a record holds at most {framing.MAX_RECORD_BYTES:,} bytes, and this one has "
            f"{size:,}: split it into several"
        )


def framed(payload: bytes) -> bytes:
    check_size(len(payload))
    return native.frame_record(payload)


class RecordFile:
    """One of a set's files, in the making.

    Between flushes it holds no descriptor and no compressor, so thousands can be in progress.
    Each flush is compressed alone and ends on a byte boundary; the pieces join into one stream,
    as they must, because TensorFlow may stop silently at the end of the first.
    """

    def __init__(
        self, files: FileSet, number: int, compression: str | None, buffer_bytes: int = BUFFER_BYTES
    ) -> None:
        self._path, self._destination = files.staged[number], files.destinations[number]
        self._compression = compression
        self._buffer_bytes = buffer_bytes
        self._pending = bytearray()
        self._update_checksum = zlib.crc32 if compression == "gzip" else zlib.adler32
        self._checksum = self._update_checksum(b"")
        self._size = 0
        with naming_errors(self._destination), open(self._path, "xb") as file:
            file.write(_STREAM_HEADERS[compression])

    def append(self, record: bytes) -> None:
        """Add a record that is `framed`."""
        self._pending += record
        if len(self._pending) >= self._buffer_bytes:
            self._flush(last=False)

    def finish(self) -> None:
        self._flush(last=True)

    def _flush(self, *, last: bool) -> None:
        content, self._pending = self._pending, bytearray()
        # Append mode would silently start again if someone had removed the file.
        with naming_errors(self._destination), open(self._path, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(self._compress(content) if self._compression and content else content)
            if last:
                file.write(self._trailer())
                file.flush()
                os.fsync(file.fileno())

    def _compress(self, content: bytearray) -> bytes:
        self._checksum = self._update_checksum(content, self._checksum)
        self._size += len(content)
        deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
        return deflater.compress(content) + deflater.flush(zlib.Z_SYNC_FLUSH)

    def _trailer(self) -> bytes:
        if self._compression == "gzip":
            return _LAST_DEFLATE_BLOCK + struct.pack("<II", self._checksum, self._size % 2**32)
        if self._compression == "zlib":
            return _LAST_DEFLATE_BLOCK + struct.pack(">I", self._checksum)
        return b""
