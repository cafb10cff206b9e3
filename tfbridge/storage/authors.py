"""Notes which rank or worker wrote a file, so that its siblings do not replace it.

A lock cannot do this, since one may close before the other opens. The note is an extended
attribute, or a file in a hidden folder where the disk has none.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tfbridge.storage.staging import digest

VERSION = 1
_ATTRIBUTE = "user.tfbridge.author"
_FOLDER = ".tfbridge-authors"


class Author(NamedTuple):
    """Siblings are two ranks of one `job`, or two workers of one `loader` (None outside workers).

    A job that is run again looks the same, so what was written before `since` is not its own.
    """

    job: str
    since: float
    rank: int
    loader: str | None
    worker: int

    def sign(self, staged: str, destination: str) -> None:
        note = {"version": VERSION, "time": time.time(), "file": _identity(staged)}
        content = json.dumps(note | self._asdict()).encode()
        try:
            os.setxattr(staged, _ATTRIBUTE, content)
        except (AttributeError, OSError):
            beside = _beside(destination)
            beside.parent.mkdir(exist_ok=True)
            with suppress(OSError):  # those who share the folder share this
                beside.parent.chmod(beside.parents[1].stat().st_mode)
            beside.unlink(missing_ok=True)
            beside.write_bytes(content)

    def sibling_who_wrote(self, path: str) -> str | None:
        note = _note(path)
        if note is None or note["job"] != self.job:
            return None
        if note["rank"] != self.rank:
            return f"rank {note['rank']}" if note["time"] >= self.since else None
        if self.loader and note["loader"] == self.loader and note["worker"] != self.worker:
            return f"worker {note['worker']}"
        return None


def process_start(pid: int) -> float:
    """When a process began, or 0 if the system does not tell."""
    try:
        ticks = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (AttributeError, OSError):
        return 0
    return time.time() - age


def _note(path: str) -> dict[str, Any] | None:
    try:
        try:
            content = os.getxattr(path, _ATTRIBUTE)
        except (AttributeError, OSError):
            content = _beside(path).read_bytes()
        note: dict[str, Any] = json.loads(content)
        return note if note["version"] == VERSION and note["file"] == _identity(path) else None
    except (OSError, ValueError):
        return None


def _identity(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]


def _beside(path: str) -> Path:
    folder, name = os.path.split(path)
    return Path(folder, _FOLDER, digest(name))
