"""The sizes of many files, with few requests."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tfbridge.storage import remote
from tfbridge.storage.files import StorageOptions

_LISTED_FROM = 64  # files in one folder
_REQUESTS_AT_A_TIME = 16


def sizes_of(
    names: Sequence[str], options: StorageOptions = None, directory: str = ""
) -> list[int | None]:
    """None for a local name that is no file. `directory` is what such names are relative to."""
    found = _remote_sizes([*dict.fromkeys(filter(remote.is_remote, names))], options)
    return [
        found[name] if name in found else _local_size(os.path.join(directory, name))
        for name in names
    ]


def _local_size(path: str) -> int | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # reading reports it
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _remote_sizes(urls: list[str], options: StorageOptions) -> dict[str, int]:
    if not urls:
        return {}
    folders = Counter(url.rpartition("/")[0] for url in urls if _can_be_listed(url))
    crowded = [folder for folder, count in folders.items() if count >= _LISTED_FROM]
    sizes: dict[str, int] = {}
    with ThreadPoolExecutor(_REQUESTS_AT_A_TIME) as pool:
        for listed in pool.map(lambda folder: _listed_sizes(folder, options), crowded):
            sizes.update(listed)
        rest = [url for url in urls if url not in sizes]
        found = pool.map(lambda url: remote.describe(url, options)[0], rest)
        sizes.update(zip(rest, found, strict=True))
    return sizes


def _can_be_listed(url: str) -> bool:
    return not (remote.is_web(url) or remote.is_chained(url))


def _listed_sizes(folder: str, options: StorageOptions) -> dict[str, int]:
    remote.locate(folder, options)[0].invalidate_cache()
    try:
        entries = remote.entries(folder, options)
    except PermissionError:  # reading may be allowed where listing is not
        return {}
    files = (entry for entry in entries if entry["type"] == "file")
    return {f"{folder}/{one['name'].rpartition('/')[2]}": one["size"] for one in files}
