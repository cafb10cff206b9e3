"""The folders that `cache()` fills. Each has a few TFRecord files, and beside each its progress.

A file grows under a lock of its own. Its progress is replaced after its bytes are on disk, so a
writer that was killed is continued from there.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tfbridge.storage import cache

LAYOUT = "tfbridge-cache-1"  # a folder's name starts with it, so each version has its own


def default_directory() -> Path:
    return cache.directory() / "datasets"


def folders(directory: Path) -> list[Path]:
    """Only those that this module names, since the directory may be shared with others."""
    return sorted(directory.glob(f"tfbridge-cache-[0-9]*-{'[0-9a-f]' * 32}"))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.tfrecord"))


def remove(folder: Path) -> None:
    shutil.rmtree(folder)


class Progress(NamedTuple):
    size: int = 0
    records: int = 0
    cursor: Any = ()
    layouts: dict[str, Any] = {}  # noqa: RUF012
    is_done: bool = False


class Part:
    """One of a store's files."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self._progress = self.path.with_suffix(".json")

    def progress(self) -> Progress:
        """As at the start, if what was stored has gone or is cut short."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            progress, size = (
                Progress(**json.loads(self._progress.read_bytes())),
                self.path.stat().st_size,
            )
            if size == progress.size or (size > progress.size and not progress.is_done):
                return progress
        return Progress()

    @contextmanager
    def claimed(self, *, waits: bool) -> Iterator[bool]:
        with self._explaining():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = cache.locked(self.path.with_suffix(".lock"), waits=waits)
        try:
            yield lock is not None
        finally:
            if lock:
                lock.release()

    @contextmanager
    def appending(self, progress: Progress) -> Iterator[BinaryIO]:
        with self._explaining():
            if not progress.size:
                self._progress.unlink(missing_ok=True)
            file = open(self.path, "ab", buffering=0)  # noqa: SIM115
        with file:
            file.truncate(progress.size)
            yield file

    def append(self, file: BinaryIO, content: bytes) -> None:
        with self._explaining():
            rest = memoryview(content)
            while rest:
                rest = rest[file.write(rest) :]

    def save(self, file: BinaryIO, progress: Progress) -> None:
        with self._explaining():
            os.fsync(file.fileno())
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(progress._asdict()))
            os.replace(draft, self._progress)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = (
                "make room and run again, and it will go on" if is_full else "allow writing there"
            )
            error.strerror = f"{error.strerror}; {remedy}, or give cache() another directory"
            error.filename = str(self.path)
            raise
