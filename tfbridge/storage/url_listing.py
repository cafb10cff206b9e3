"""Lists what a URL holds: an object store's keys, or the links on a web server's index pages."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator
from urllib.parse import unquote

from tfbridge.storage import remote
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.globs import UNFINISHED_FOLDERS, WILDCARD
from tfbridge.storage.shard_sets import Listing

_HIDDEN = (".", *UNFINISHED_FOLDERS)


def listing(url: str, shards: tuple[str, ...], options: StorageOptions) -> Listing:
    """Every file that a URL names. `shards` is what it stands for if nothing has its name."""
    system, path = remote.locate(url, options)
    web = remote.is_web(url)
    # On the web, ? starts a query, and only a slash tells a folder from a file.
    is_glob = "*" in url.partition("?")[0] if web else bool(WILDCARD.search(path))
    if not (web and (is_glob or url.endswith("/"))):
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
    folder = WILDCARD.split(path)[0].rpartition("/")[0] if is_glob else path.rstrip("/")
    names = path.rpartition("/")[2] if is_glob else "*"
    if web:
        parts = path[len(folder) + 1 :].split("/") if is_glob else ["**"]
        found = {*_linked(folder + "/", parts, options)}
    else:
        method = system.glob if is_glob else system.find
        entries = remote.with_retries(url, lambda: method(path, detail=True))
        # Consoles mark a folder with an empty object whose name ends in a slash.
        found = {n for n, info in entries.items() if info["type"] != "directory" and n[-1] != "/"}
    listed = [
        n for n in found if not any(p.startswith(_HIDDEN) for p in n[len(folder) :].split("/"))
    ]
    # Listings drop the scheme, and for some stores the host.
    prefix = url.rstrip("/").removesuffix(path.strip("/"))
    paths = [prefix + name.lstrip("/") for name in listed]
    return Listing(url, paths, names or "*", directory=not is_glob)


def children(folder: str, options: StorageOptions) -> dict[str, bool]:
    """The names in a folder that are not hidden, each with whether it is a folder itself."""
    if remote.is_web(folder):
        found = dict(_links(folder.rstrip("/") + "/", options))
    else:
        system, path = remote.locate(folder, options)
        found = {
            name.rpartition("/")[2]: entry["type"] == "directory"
            for entry in remote.with_retries(folder, lambda: system.ls(path, detail=True))
            if (name := entry["name"].strip("/")) != path.strip("/")
        }
    return {name: found[name] for name in found if not name.startswith(_HIDDEN)}


def _linked(folder: str, parts: list[str], options: StorageOptions) -> Iterator[str]:
    """A glob over index pages. fsspec's own silently leaves out a page that fails to load."""
    deep = parts[0] == "**"
    rest = parts[1:] or ["*"] if deep else parts
    for name, is_folder in _links(folder, options):
        if is_folder and deep:
            yield from _linked(f"{folder}{name}/", parts, options)
        if fnmatch.fnmatchcase(unquote(name), unquote(rest[0] or "*")):
            if not is_folder and len(rest) == 1:
                yield folder + name
            elif is_folder and len(rest) > 1:
                yield from _linked(f"{folder}{name}/", rest[1:], options)


def _links(folder: str, options: StorageOptions) -> Iterator[tuple[str, bool]]:
    """The names on an index page, each with whether it is a folder."""
    system, _ = remote.locate(folder, options)
    for link in remote.with_retries(folder, lambda: system.ls(folder, detail=False)):
        name = link.removeprefix(folder).removeprefix("./")
        stem = name.removesuffix("/")
        # Other links lead elsewhere, or sort the page.
        if stem not in ("", ".", "..") and not re.search("[/?#]", stem):
            yield stem, name != stem
