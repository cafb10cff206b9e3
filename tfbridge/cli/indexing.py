"""`tfbridge index`."""

from __future__ import annotations

from typing import Any

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.inspecting import inspect
from tfbridge.dataset import plan_of
from tfbridge.storage import cache


def index(patterns: list[str]) -> dict[str, Any]:
    found = formats.find(patterns)
    data: tb.Dataset
    if found.format == formats.TFRECORD:
        data = tb.TFRecordDataset(found.files, parse=False)
    elif found.format == formats.VIDEO:
        data = tb.VideoDataset(found.files, frames=1, clips="all")
    else:
        data = inspect(patterns, 1, tfds=False).dataset
    return {
        "files": len(found.files),
        "records": record_count(data),
        "cache": str(cache.directory()),
    }


def record_count(data: tb.Dataset) -> int:
    """All records, also of remote files, which `len` will not count."""
    return len(tb.Dataset(plan_of(data).sources[0].changed(countable=True)))
