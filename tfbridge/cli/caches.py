"""`tfbridge cache`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tfbridge.storage import cache, stores


def summary(directory: str | None, *, clear: bool) -> dict[str, Any]:
    """What is left after any clearing. Only the default directory has indexes."""
    place = stores.default_directory() if directory is None else Path(directory).expanduser()
    if directory is not None and not place.is_dir():
        raise NotADirectoryError(f"{directory!r} is no directory; name the one given to cache()")
    if clear:
        for folder in stores.folders(place):
            stores.remove(folder)
        if directory is None:
            cache.clear()
    indexes = [path.stat().st_size for path in cache.entries()] if directory is None else []
    datasets = [*map(stores.size_of, stores.folders(place))]
    return {
        "directory": str(cache.directory() if directory is None else place),
        "indexes": len(indexes),
        "datasets": len(datasets),
        "bytes": sum(indexes) + sum(datasets),
    }
