"""Lists what a URL holds: an object store's keys, or the links on a web server's index pages."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import unquote

from tfbridge.storage import remote
from tfbridge.storage.globs import UNFINISHED_FOLDERS, WILDCARD
from tfbridge.storage.remote import StorageOptions
from tfbridge.storage.shard_sets import Listing

_HIDDEN = (".", *UNFINISHED_FOLDERS)
_FOLDERS_AT_A_TIME = 16


def listing(url: str, shards: tuple[str, ...], options: StorageOptions) -> Listing:
    """Every file that a URL names. `shards` is what it stands for if nothing has its name."""
    caches, own, outer = remote.links_of(url)
    web = remote.is_web(own)
    # On the web, ? starts a query, and only a slash tells a folder from a file.
    is_glob = "*" in own.partition("?")[0] if web else bool(WILDCARD.search(own))
    # Asking the Hub about a glob as a name would list its folder once more.
    if not ((web and (is_glob or own.endswith("/"))) or (remote.is_hub(own) and "*" in own)):
        try:
            if remote.info(url, options)["type"] != "directory":
                return Listing(url, (url,))
            is_glob = False
        except (FileNotFoundError, PermissionError):  # some stores hide what is missing
            if not is_glob and shards == (url,):
                raise
            if not is_glob:
                for shard in (shards[0], shards[-1]):  # any other is missed when it is read
                    remote.info(shard, options)
                return Listing(url, shards)
    folder = WILDCARD.split(own)[0].rpartition("/")[0] if is_glob else own.removesuffix("/")
    parts = own[len(folder) + 1 :].split("/") if is_glob else ["**"]
    if web and caches:  # fsspec's caches would list it in their own way
        found = _matches(folder, "", parts, (options or {}).get(own.partition(":")[0]))
        paths = [caches + name for name in found]
    else:
        paths = [name + outer for name in _matches(caches + folder, outer, parts, options)]
    return Listing(url, paths, (parts[-1] if is_glob else "") or "*", directory=not is_glob)


def children(folder: str, options: StorageOptions) -> dict[str, bool]:
    """The names in a folder that are not hidden, each with whether it is a folder itself."""
    if remote.is_web(folder):
        found = dict(_links(folder.rstrip("/") + "/", options))
    else:
        # Consoles mark a folder with an empty object whose name ends in a slash.
        found = {
            entry["name"].strip("/").rpartition("/")[2]: (
                entry["type"] == "directory" or entry["name"].endswith("/")
            )
            for entry in remote.entries(folder, options)
        }
    return {name: found[name] for name in found if not name.startswith(_HIDDEN)}


def _matches(top: str, outer: str, parts: list[str], options: StorageOptions) -> set[str]:
    """A glob, a level at a time. A listing that fails is an error."""
    web = remote.is_web(top)
    spelt = unquote if web else str

    def step(
        place: tuple[str, tuple[str, ...]],
    ) -> tuple[list[str], list[tuple[str, tuple[str, ...]]]]:
        folder, parts = place
        deep = parts[0] == "**"
        pattern, *rest = parts[1:] or ["*"] if deep else parts
        if not (web or deep or WILDCARD.search(pattern)) and rest:
            return [], [(f"{folder}/{pattern}", (*rest,))]
        if deep and not rest and (flat := _all_keys(folder + outer, options)) is not None:
            names = (
                key for key in flat if fnmatch.fnmatchcase(key.rpartition("/")[2], pattern or "*")
            )
            return [f"{folder}/{name}" for name in names], []
        listed: dict[str, bool] = {}
        with suppress(*() if web else (FileNotFoundError, NotADirectoryError)):
            listed = children(f"{folder}/{outer}", options)
        fitting = [n for n in listed if fnmatch.fnmatchcase(spelt(n), spelt(pattern or "*"))]
        below = [(f"{folder}/{name}", parts) for name in listed if deep and listed[name]]
        below += [(f"{folder}/{name}", (*rest,)) for name in fitting if rest and listed[name]]
        return [f"{folder}/{name}" for name in fitting if not (rest or listed[name])], below

    found, level = set[str](), [(top, (*parts,))]
    with ThreadPoolExecutor(_FOLDERS_AT_A_TIME) as pool:
        while level:
            results = [*pool.map(step, level)]
            found.update(name for names, _ in results for name in names)
            level = [*dict.fromkeys(place for _, below in results for place in below)]
    return found


def _all_keys(folder: str, options: StorageOptions) -> list[str] | None:
    """Below a folder, in a store that lists them all at once."""
    if not folder.startswith(("s3://", "s3a://", "gs://", "gcs://")):
        return None
    system, path = remote.locate(folder, options)
    prefix = path.rstrip("/") + "/"
    entries = remote.with_retries(folder, lambda: system.find(path, detail=True)).items()
    files = (n for n, info in entries if info["type"] != "directory" and n.startswith(prefix))
    keys = (name.removeprefix(prefix) for name in files if not name.endswith("/"))
    return [key for key in keys if not any(part.startswith(_HIDDEN) for part in key.split("/"))]


def _links(folder: str, options: StorageOptions) -> Iterator[tuple[str, bool]]:
    """The names on an index page, each with whether it is a folder."""
    system, _ = remote.locate(folder, options)
    for link in remote.with_retries(folder, lambda: system.ls(folder, detail=False)):
        name = link.removeprefix(folder).removeprefix("./")
        stem = name.removesuffix("/")
        # Other links lead elsewhere, or sort the page.
        if stem not in ("", ".", "..") and not re.search("[/?#]", stem):
            yield stem, name != stem
