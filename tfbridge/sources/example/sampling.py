"""Stretches of records from all over a dataset, within a budget of bytes."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import BinaryIO

from tfbridge import native
from tfbridge.errors import CorruptDataError, UnsupportedError
from tfbridge.storage import framing
from tfbridge.storage.files import DataFile

LOCAL_BYTES = 64 << 20
_REMOTE_BYTES = 4 << 20
_MOST_FILES, _FILES_OF_LARGE_DATA, _REMOTE_FILES = 1024, 16, 4
_STRETCHES_IN_FILE = 4

# open_file(number) gives a file and its compression.
OpenFile = Callable[[int], tuple[DataFile, str | None]]


class Sample:
    """All intact records if they fit the budget. Otherwise evenly spaced files, each from its
    start and, where it can seek, from evenly spaced places up to its end."""

    def __init__(self, count: int, open_file: OpenFile, *, remote: bool) -> None:
        self._count, self._open = count, open_file
        self._budget = _REMOTE_BYTES if remote else LOCAL_BYTES
        self._most_files = (_REMOTE_FILES,) * 2 if remote else (_MOST_FILES, _FILES_OF_LARGE_DATA)
        self.is_whole = False
        """Whether the stretches that were last read left nothing out."""
        self.stored_bytes = 0
        """An estimate for all files."""

    def stretches(self) -> Generator[native.Spans, None, None]:
        """Payloads, which last only until the next stretch is asked for."""
        most, of_large_data = self._most_files
        files = [(file, kind, file.stamp().size) for file, kind in self._spaced(most)]
        total = sum(size for _, _, size in files)
        self.stored_bytes = total * self._count // max(len(files), 1)
        if total > self._budget:
            files = [files[place] for place in _spaced(len(files), of_large_data)]
            total = sum(size for _, _, size in files)
        is_whole = len(files) == self._count
        for file, compression, size in files:
            budget = self._budget * size // max(total, 1)
            in_one = compression or file.remote or size <= budget
            part = budget // _STRETCHES_IN_FILE
            last = _STRETCHES_IN_FILE - 1
            starts = [0] if in_one else [(size - part) * n // last for n in range(last + 1)]
            with file.open() as stream:
                for start in starts:
                    limit = budget if in_one else part
                    ended = yield from _stretch(file, stream, size, compression, start, limit)
                    is_whole &= ended and not start
        self.is_whole = is_whole

    def whole_files(self) -> Iterator[tuple[DataFile, Generator[native.Spans, None, None]]]:
        """Every file, with stretches that read nothing until they are asked for."""
        return ((file, _whole(file, kind)) for file, kind in self._spaced(self._count))

    def _spaced(self, most: int) -> Iterator[tuple[DataFile, str | None]]:
        for number in _spaced(self._count, most):
            with suppress(CorruptDataError, UnsupportedError):  # reading reports it
                yield self._open(number)


def _spaced(count: int, most: int) -> list[int]:
    """With the first and the last."""
    return (
        [*range(count)] if count <= most else [(count - 1) * n // (most - 1) for n in range(most)]
    )


def _whole(file: DataFile, compression: str | None) -> Generator[native.Spans, None, None]:
    with file.open() as stream:
        yield from _stretch(file, stream, file.stamp().size, compression, 0, 2**63)


def _stretch(
    file: DataFile, stream: BinaryIO, size: int, compression: str | None, start: int, limit: int
) -> Generator[native.Spans, None, bool]:
    """Returns whether it reached the file's end. Damage is left for reading to report."""
    stream.seek(start)
    if start:
        if (found := native.next_header(stream.read(limit))) < 0:
            return False
        start = stream.seek(start + found)
    try:
        for frames in framing.walk(file.name, stream, size, compression, 0, start):
            if frames.offsets[0] - start > limit:
                return False
            yield native.checked_payloads(frames.records.spans())
    except (CorruptDataError, UnsupportedError, native.Fault):
        return False
    return True
