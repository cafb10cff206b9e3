"""Write TFRecord files that appear under their names whole, or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import struct
import threading
import warnings
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Self

from tfbridge import native
from tfbridge.encoding import Declaration, encode_example
from tfbridge.errors import one_of
from tfbridge.storage import framing
from tfbridge.storage.patterns import local_path, shard_names

_BUFFER_BYTES_PER_SHARD = 1 << 20
_BUFFER_BYTES_IN_ALL = 128 << 20
_STREAM_HEADERS = {None: b"", "gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "zlib": b"\x78\x9c"}
_LAST_DEFLATE_BLOCK = b"\x03\x00"


class TFRecordWriter:
    """Writes examples to a TFRecord file, or in turn to the N shards of `name@N`.

        with tb.TFRecordWriter("train@8.tfrecord") as writer:
            writer.write({"pixels": pixels, "label": 3})

    `compression` is "gzip" or "zlib"; None means gzip for a name ending in `.gz`, and otherwise
    none. `features` declares fields as a dataset does: those are checked, and stored so that the
    same declaration reads them. Other fields are stored by the type of their values.

    Missing folders are made. The files, listed in `files`, appear when the writer is closed, and
    replace any of the same names. If the `with` block raises, nothing is written or replaced.
    Threads may share a writer; processes may not.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        compression: str | None = None,
        features: Mapping[str, Declaration] | None = None,
    ) -> None:
        name = local_path(path)
        compression = _choose_compression(compression, name)
        self._features = _checked_features(features)
        self.files: tuple[str, ...] = shard_names(name)
        for file in self.files:
            _check_destination(file)
        buffer_bytes = min(_BUFFER_BYTES_PER_SHARD, _BUFFER_BYTES_IN_ALL // len(self.files))
        self._shards = [_Shard(file, compression, buffer_bytes) for file in self.files]
        self._records = 0
        self._closed = False
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._unfinished = weakref.finalize(self, _abandon, name, self._shards, self._process)
        with self._discarding_on_failure():
            for shard in self._shards:
                shard.create()

    def write(
        self, example: Mapping[str, Any] | bytes, *, sequences: Mapping[str, Any] | None = None
    ) -> None:
        """Add one record: a dict of Python, NumPy or torch values, or bytes to store as they are.

        Integers and booleans are stored as an int64 list, floats as a float32 list, and bytes and
        text as a bytes list; arrays are flattened. `sequences` maps names to one value per step,
        and makes the record a SequenceExample. A refused example leaves the writer usable.
        """
        payload = self._payload(example, sequences)
        if len(payload) > framing.MAX_RECORD_BYTES:
            raise ValueError(
                f"a record holds at most {framing.MAX_RECORD_BYTES:,} bytes, and this one has "
                f"{len(payload):,}: split it into several"
            )
        record = native.frame_record(payload)
        self._require_own_process()
        with self._lock:
            self._require_open()
            with self._discarding_on_failure():
                self._shards[self._records % len(self._shards)].append(record)
                self._records += 1

    def close(self) -> None:
        """Finish the files and give them their final names. Closing again does nothing."""
        self._require_own_process()
        with self._lock:
            if self._closed:
                return
            self._require_open()
            with self._discarding_on_failure():
                # All are on disk before any is renamed, so a full disk cannot mix old and new.
                for shard in self._shards:
                    shard.finish()
                for shard in self._shards:
                    os.replace(shard.temporary, shard.destination)
            self._unfinished.detach()
            self._closed = True
            for folder in {os.path.dirname(shard.destination) for shard in self._shards}:
                _sync_folder(folder)

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.close()
        elif os.getpid() == self._process:
            with self._lock:
                self._discard()

    def __reduce__(self) -> str:
        raise TypeError("a TFRecordWriter cannot be copied or sent: give each process its own")

    def _payload(self, example: object, sequences: object) -> bytes:
        if isinstance(example, bytes | bytearray | memoryview):
            if sequences is not None:
                raise TypeError("sequences= goes with a dict of context fields, not with bytes")
            return bytes(example)
        if not isinstance(example, Mapping):
            raise TypeError(
                f"write() takes a dict of fields or a record's bytes, not {type(example).__name__}"
            )
        if not (sequences is None or isinstance(sequences, Mapping)):
            raise TypeError(f"sequences must be a dict of fields, not {type(sequences).__name__}")
        return encode_example(example, sequences, self._features)

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("this TFRecordWriter belongs to another process: give each its own")

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"the writer of {self.files[0]!r} is closed")
        if not self._unfinished.alive:
            raise ValueError(f"{self.files[0]!r} was discarded after an earlier error")

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._discard()
            raise

    def _discard(self) -> None:
        if self._unfinished.detach():
            for shard in self._shards:
                shard.discard()


class _Shard:
    """A file in the making.

    Between flushes it holds no descriptor and no compressor, so thousands can be in progress.
    Each flush is compressed alone and ends on a byte boundary; the pieces join into one stream,
    as they must, because TensorFlow may stop silently at the end of the first.
    """

    def __init__(self, path: str, compression: str | None, buffer_bytes: int) -> None:
        self.destination = os.path.realpath(path)
        folder = os.path.dirname(self.destination)
        self.temporary = os.path.join(folder, f".tfbridge-{secrets.token_hex(8)}.tmp")
        self._compression = compression
        self._buffer_bytes = buffer_bytes
        self._pending = bytearray()
        self._update_checksum = zlib.crc32 if compression == "gzip" else zlib.adler32
        self._checksum = self._update_checksum(b"")
        self._size = 0

    def create(self) -> None:
        with self._naming_errors():
            os.makedirs(os.path.dirname(self.temporary), exist_ok=True)
            with open(self.temporary, "xb") as file:
                file.write(_STREAM_HEADERS[self._compression])

    def append(self, record: bytes) -> None:
        self._pending += record
        if len(self._pending) >= self._buffer_bytes:
            self._flush(last=False)

    def finish(self) -> None:
        self._flush(last=True)

    def discard(self) -> None:
        self._pending = bytearray()
        with contextlib.suppress(OSError):
            os.remove(self.temporary)

    def _flush(self, *, last: bool) -> None:
        content, self._pending = self._pending, bytearray()
        # Append mode would silently start again if someone had removed the file.
        with self._naming_errors(), open(self.temporary, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(self._compress(content) if self._compression and content else content)
            if last:
                file.write(self._trailer())
                file.flush()
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = self.destination
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.strerror = f"{error.strerror}; nothing was kept, so make room and write again"
            raise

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


def _choose_compression(compression: object, name: str) -> str | None:
    if compression is None:
        return "gzip" if name.lower().endswith(".gz") else None
    choice = compression.lower() if isinstance(compression, str) else compression
    one_of("compression", choice, (None, "gzip", "zlib"))
    return str(choice)


def _checked_features(features: object) -> dict[str, Declaration]:
    if features is None:
        return {}
    if not isinstance(features, Mapping):
        raise TypeError(f"features must be a dict of declarations, not {features!r}")
    for name, feature in features.items():
        if not isinstance(feature, Declaration):
            raise TypeError(
                f"features[{name!r}] must be a tb.Int(), tb.Float(), tb.Bytes(), tb.Text(), "
                f"tb.Raw(...) or tb.SerializedTensor(...), not {feature!r}"
            )
    return dict(features)


def _check_destination(path: str) -> None:
    if not os.path.basename(path) or os.path.isdir(path):
        example = os.path.join(path, "data.tfrecord")
        raise IsADirectoryError(f"{path!r} is a directory: name a file, such as {example!r}")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path!r} is a pipe or a device, and only regular files can be written")


def _sync_folder(folder: str) -> None:
    """Make the new names survive a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _abandon(name: str, shards: list[_Shard], owner: int) -> None:
    # A forked child drops its copy of the writer while the parent is still writing.
    if os.getpid() == owner:
        for shard in shards:
            shard.discard()
        warnings.warn(
            f"{name!r} was not written, because its TFRecordWriter was never closed: "
            "use a with block, or call close()",
            RuntimeWarning,
            stacklevel=1,
        )
