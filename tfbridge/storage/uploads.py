"""Puts finished files into a store. Nothing there is ever replaced.

A store cannot rename a set of files at once. So the first shard arrives last, and readers refuse
the set until it has. Each upload is conditional, so a second writer fails at its first file.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tfbridge.errors import Error, redacted
from tfbridge.storage import remote
from tfbridge.storage.files import DataFile, StorageOptions

_AT_A_TIME = 8


def exists(url: str, options: StorageOptions) -> bool:
    try:
        remote.info(url, options)
    except (FileNotFoundError, PermissionError):  # writing may be all that is allowed
        return False
    return True


def require_free(urls: Sequence[str], options: StorageOptions, advice: str) -> None:
    if remote.is_web(urls[0]) or remote.is_chained(urls[0]) or urls[0].endswith("/"):
        raise ValueError(
            f"{redacted(urls[0])!r} cannot be written; name a file on a disk or in a store"
        )
    with ThreadPoolExecutor(_AT_A_TIME) as pool:
        for url, is_taken in zip(
            urls, pool.map(partial(exists, options=options), urls), strict=True
        ):
            if is_taken:
                raise _taken(url, advice)


def upload(unsent: dict[str, str], options: StorageOptions, advice: str) -> None:
    """Sends each path to its URL, and forgets it. So after a failure it may be called again."""

    def send(path: str) -> None:
        _put(path, unsent[path], options, advice)
        del unsent[path]

    paths = [*unsent]
    with ThreadPoolExecutor(_AT_A_TIME) as pool:
        for part in (paths[-1:], paths[1:-1], paths[: len(paths) > 1]):
            [*pool.map(send, part)]


def _put(path: str, url: str, options: StorageOptions, advice: str) -> None:
    system, place = remote.locate(url, options)
    failures: list[None] = []
    try:
        send = partial(system.put_file, path, place, mode="create")
        remote.with_retries(url, send, lambda: failures.append(None))
    except FileExistsError:
        # Only the reply to an earlier try may have been lost.
        if not failures or DataFile.named(url, options).fingerprint() != _fingerprint(path):
            raise _taken(url, advice) from None
    system.invalidate_cache()


def _fingerprint(path: str) -> object:
    return DataFile.named(os.path.abspath(path)).fingerprint()


def _taken(url: str, advice: str) -> Error:
    return Error.at(
        url, f"this exists, and a store's files are never replaced; remove it, or {advice}"
    )
