"""`tfbridge index`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.inspecting import inspect
from tfbridge.dataset import plan_of
from tfbridge.errors import redacted
from tfbridge.storage import cache, counts, remote
from tfbridge.storage.file_set import FileSet, naming_errors
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import local_path
from tfbridge.storage.sizes import sizes_of


def index(patterns: list[str], to: str | None = None) -> dict[str, Any]:
    found = formats.find(patterns)
    if to and not (found.format == formats.TFRECORD and redacted(to).endswith(".json")):
        raise tb.Error("--to stores the counts of TFRecord files, in a name that ends in .json")
    data: tb.Dataset
    if found.format == formats.TFRECORD:
        data = tb.TFRecordDataset(found.files, parse=False)
    elif found.format == formats.VIDEO:
        data = tb.VideoDataset(found.files, frames=1, clips="all")
    else:
        data = inspect(patterns, 1, tfds=False).dataset
    report = {"files": len(found.files), "records": 0, "cache": str(cache.directory())}
    if not to:
        return report | {"records": record_count(data)}
    each = plan_of(_countable(data)).root.stored_counts(len(found.files), 1).tolist()
    files = [*map(DataFile.named, found.files)]
    _store(counts.encoded(files, each, sizes_of(found.files)), to)
    return report | {"records": sum(each), "counts": redacted(to)}


def _store(content: bytes, to: str) -> None:
    if remote.is_remote(to):
        system, path = remote.locate(to, None)
        remote.with_retries(to, lambda: system.pipe_file(path, content))
        return
    with FileSet([local_path(to)]) as files, naming_errors(to):
        Path(files.staged[0]).write_bytes(content)


def _countable(data: tb.Dataset) -> tb.Dataset:
    return tb.Dataset(plan_of(data).sources[0].changed(countable=True))


def record_count(data: tb.Dataset) -> int:
    """All records, also of remote files, which `len` will not count."""
    return len(_countable(data))
