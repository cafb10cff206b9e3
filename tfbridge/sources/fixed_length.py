"""Files of fixed-length records, such as CIFAR's and MNIST's: plain or gzipped."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from tfbridge import native
from tfbridge.columns.kinds import Columns, Scattered
from tfbridge.columns.memory import Memory, numpy_dtype
from tfbridge.dataset import Dataset
from tfbridge.errors import CorruptDataError, Error, whole_number
from tfbridge.features import Raw
from tfbridge.order.refs import Integers, Refs
from tfbridge.sources.stored import StoredSource, recompressed
from tfbridge.storage import cache
from tfbridge.storage.compression import BrokenStreamError, read_blocks
from tfbridge.storage.files import DataFile, RangeReader, Stamp, StorageOptions, Versions
from tfbridge.storage.patterns import Files, resolve

_GZIP_MAGIC = b"\x1f\x8b\x08"
_RECORDS_IN_A_BLOCK = 8192


class FixedLengthSource(StoredSource):
    rowwise = True

    def __init__(
        self,
        files: tuple[str, ...],
        options: StorageOptions,
        fields: Mapping[str, Raw],
        header: int,
        footer: int,
    ) -> None:
        super().__init__(files, options)
        self.features = dict(fields)
        self._header, self._footer = header, footer
        sizes = [raw.dtype.itemsize * math.prod(raw.fixed_shape) for raw in fields.values()]
        self._ends = dict(zip(fields, accumulate(sizes), strict=True))
        self._size = sum(sizes)
        self._data = self.all_files()
        self._compression = tuple(map(self._detect, self._data))
        self.seekable = not self.remote and not any(self._compression)
        self.countable = not self.remote or not any(self._compression)

    def open(self) -> None:
        self._ranges, self._versions = RangeReader(self._data), Versions()

    def close(self) -> None:
        self._ranges.close()

    def count(self, file: int) -> int:
        data, stamp = self._current(file)
        if self.seekable:
            self._ranges.attach(file, stamp)
        if not self._compression[file]:
            return self._records_in(file, stamp.size)
        cached = _cached_size(data, stamp)
        size = cached.built(lambda: np.array([sum(map(len, self._blocks(file, data)))]))
        return self._records_in(file, int(size[0]))

    def scan(self, file: int, start: int, stop: int | None) -> Iterator[Refs]:
        data, stamp = self._current(file)
        plain = not self._compression[file]
        record = start if plain else 0
        total = self._header + record * self._size if record else 0
        end_byte = self._header + stop * self._size + self._footer if plain and stop else None
        pending = bytearray()
        for block in self._blocks(file, data, total, end_byte):
            pending += block[max(self._header - total, 0) :]
            total += len(block)
            reached = max(self._whole_records(total), record)
            end = reached if stop is None else min(reached, stop)
            for first in range(max(record, start), end, _RECORDS_IN_A_BLOCK):
                bounds = np.arange(first, min(first + _RECORDS_IN_A_BLOCK, end) + 1)
                edges = (bounds - record) * self._size
                held = native.Records.copies(native.Spans.cut(pending, edges))
                yield Refs.of(file, bounds[:-1], size=self._size, data=held)
            if end == stop:
                return
            del pending[: (reached - record) * self._size]
            record = reached
        if not plain and (cached := _cached_size(data, stamp)).load() is None:
            cached.save(np.array([total]))
        self._records_in(file, total)

    def load(self, refs: Refs, memory: Memory) -> Columns:
        if refs.data is not None:
            records = refs.data.spans()
        else:
            offsets = np.arange(len(refs) + 1) * self._size
            block = memory.scratch([len(refs) * self._size], np.uint8)
            self._ranges.read(refs.file, self._header + refs.record * self._size, offsets, block)
            records = native.Spans.cut(block, offsets)
        columns: Columns = {}
        for (name, end), start in zip(self._ends.items(), [0, *self._ends.values()], strict=False):
            raw, spans = self.features[name], records.trimmed(start, self._size - end)
            columns[name] = Scattered(spans, numpy_dtype(raw.dtype), raw.fixed_shape)
        return columns

    def bytes_read(self, refs: Refs) -> int:
        return len(refs) * self._size

    def offsets(self, refs: Refs) -> list[int]:
        return [self._header + record * self._size for record in refs.record.tolist()]

    def sizes(self, file: int) -> Integers:
        return np.broadcast_to(np.int64(self._size), 2**59)  # as many as any file has

    def describe(self) -> str:
        return f"fixed length({self._size}, {self._header}, {self._footer})"

    def _current(self, file: int) -> tuple[DataFile, Stamp]:
        data = self._data[file].pinned()
        stamp = self._versions.held(data, data.stamp())
        # Nothing else would tell compressed bytes from records.
        if not data.remote and self._detect(data) != self._compression[file]:
            raise recompressed(data)
        return data, stamp

    def _detect(self, file: DataFile) -> str | None:
        """Records may begin with any bytes, so gzip's magic alone does not decide."""
        file = file.pinned()
        head = file.head(4096)
        if not head.startswith(_GZIP_MAGIC):
            return None
        if (file.stamp().size - self._header - self._footer) % self._size:
            return "gzip"
        try:
            next(read_blocks(io.BytesIO(head), "gzip"), None)
        except BrokenStreamError:
            return None
        return "gzip"

    def _blocks(
        self, file: int, data: DataFile, total: int = 0, stop: int | None = None
    ) -> Iterator[bytes]:
        stamp = self._versions.held(data, data.stamp())
        with data.unchanged(stamp), data.open_run(stop) if stop else data.open() as stream:
            stream.seek(total)
            try:
                for block in read_blocks(stream, self._compression[file]):
                    data.check_unchanged(stamp)
                    total += len(block)
                    yield block
            except BrokenStreamError as error:
                raise self._damage(file, total, str(error)) from None

    def _whole_records(self, size: int) -> int:
        return max(size - self._header - self._footer, 0) // self._size

    def _records_in(self, file: int, size: int) -> int:
        body = size - self._header - self._footer
        if body < 0:
            raise self._damage(file, size, f"its {size} bytes are fewer than its header and footer")
        if body % self._size:
            problem = f"the last record has {body % self._size} of its {self._size} bytes"
            raise self._damage(
                file, size, f"{problem}; check the fields, header_bytes and footer_bytes"
            )
        return body // self._size

    def _damage(self, file: int, size: int, problem: str) -> Error:
        record = self._whole_records(size)
        offset = self._header + record * self._size
        field = next(name for name, end in self._ends.items() if offset + end + self._footer > size)
        problem += '; on_error="skip" reads the records before it'
        return CorruptDataError.at(
            self._data[file].name, problem, record=record, offset=offset, field=field
        )


def _cached_size(file: DataFile, stamp: Stamp) -> cache.Entry:
    return cache.Entry("inflated size", file.location, tuple(stamp))


class FixedLengthDataset(Dataset):
    """Records of one size, each a run of `tb.Raw` fields. Gzip is told from content.

    ```python
    fields = {"label": tb.Raw("uint8", ()), "image": tb.Raw("uint8", (3, 32, 32))}
    cifar = tb.FixedLengthDataset("data_batch_*.bin", fields)
    ```

    Args:
        files: a path, glob, directory, `name@N`, or a list of these.
        fields: the parts of a record, in order: `{"label": tb.Raw("uint8", ()), ...}`.
        header_bytes: bytes to pass over at the start of each file.
        footer_bytes: bytes to pass over at its end.
        on_error: `"skip"` logs a partial last record and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, spelled `path:index` as by TensorFlow's `FixedLengthRecordReader`.
        with_index: add `index`, the record's position in the stored order.
        storage_options: for fsspec, such as credentials or an endpoint.
    """

    def __init__(
        self,
        files: Files,
        fields: Mapping[str, Raw],
        *,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
        storage_options: StorageOptions = None,
    ) -> None:
        declared = list(fields.values()) if isinstance(fields, Mapping) else []
        if not declared or any(not isinstance(raw, Raw) or raw.variable for raw in declared):
            raise ValueError(f"fields must map names to tb.Raw of fixed shapes, not {fields!r}")
        header = whole_number("header_bytes", header_bytes)
        footer = whole_number("footer_bytes", footer_bytes)
        source = FixedLengthSource(
            resolve(files, storage_options), storage_options, fields, header, footer
        )
        super().__init__(
            source,
            on_error=on_error,
            max_errors=max_errors,
            with_key=with_key,
            with_index=with_index,
        )
