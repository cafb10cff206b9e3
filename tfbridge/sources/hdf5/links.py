"""Finds a file's datasets by name, and says why a name leads nowhere.

A name's bytes that are not UTF-8 are kept as surrogate escapes, as in Python's file names.
"""

from __future__ import annotations

import os
import posixpath
from collections import deque
from typing import Any, NamedTuple

import h5py

from tfbridge.errors import CorruptDataError, Error, UnsupportedError
from tfbridge.sources.hdf5.live import BEHIND_ANOTHER, is_live
from tfbridge.sources.hdf5.values import opened
from tfbridge.storage.files import DataFile

_MOST_LINKS = 16  # HDF5 follows no more


class Break(NamedTuple):
    """Why a name cannot be followed."""

    problem: str
    kind: type[Error] = CorruptDataError


class Listing(NamedTuple):
    datasets: dict[str, h5py.Dataset]  # each once, under its own name rather than a link's
    broken: dict[str, Break]


def as_text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="surrogateescape")


def as_stored(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def find(group: h5py.Group, path: str) -> Any:
    """The object at a path; None if there is none, or a link leads nowhere or in a circle."""
    try:
        found = group.get(as_stored(path))
    except (RuntimeError, UnicodeError):  # h5py decodes the error message, which has the name
        return None
    return opened(found) if isinstance(found, h5py.Dataset) else found


def located(holder: h5py.File, name: str, prefixes: list[str]) -> str | None:
    """The file that HDF5 takes for one that `holder` names, by its order of searching."""
    relative = os.path.basename(name) if os.path.isabs(name) else name
    own = holder.filename
    folders = [
        *filter(None, prefixes),
        os.path.dirname(own),
        "",
        os.path.dirname(os.path.realpath(own)),
    ]
    places = [name] * os.path.isabs(name) + [os.path.join(one, relative) for one in folders]
    return next(filter(os.path.isfile, places), None)


def why_broken(root: h5py.File, path: str, followed: int = 0) -> Break | None:
    """For a path that `find` cannot follow. None if it merely names nothing, or a circle."""
    group, here = root, "/"
    for name in filter(None, path.split("/")):
        if not isinstance(group, h5py.Group) or not group.id.links.exists(as_stored(name)):
            return None
        if (inner := find(group, name)) is None:
            return _why_link_is_broken(root, group, here, name, followed)
        group, here = inner, posixpath.join(here, name)
    return None


def _why_link_is_broken(
    root: h5py.File, group: h5py.Group, here: str, name: str, followed: int
) -> Break | None:
    links, stored = group.id.links, as_stored(name)
    kind = links.get_info(stored).type
    if kind == h5py.h5l.TYPE_EXTERNAL:
        file, target = links.get_val(stored)
        return _why_file_is_not_reached(group.file, os.fsdecode(file), as_text(target))
    if kind != h5py.h5l.TYPE_SOFT:
        return Break("its header is damaged; restore the file")
    target = posixpath.normpath(posixpath.join(here, as_text(links.get_val(stored))))
    parent, base = posixpath.split(target)
    holder = find(root, parent)
    if followed == _MOST_LINKS:
        return None
    if isinstance(holder, h5py.Group) and holder.id.links.exists(as_stored(base)):
        return why_broken(root, target, followed + 1)
    gone = f"it links to {target!r}, which the file does not hold; restore that"
    return why_broken(root, target, followed + 1) or Break(gone)


def _why_file_is_not_reached(holder: h5py.File, file: str, target: str) -> Break:
    link = f"it links to {target!r} in {file!r}"
    prefixes = os.environ.get("HDF5_EXT_PREFIX", "").split(":")
    place = None if holder.driver == "fileobj" else located(holder, file, prefixes)
    if place and is_live(DataFile.named(os.path.abspath(place))):
        return Break(f"{link}, {BEHIND_ANOTHER}", UnsupportedError)
    return Break(f"{link}, which is missing or cannot be opened; put that file beside this one")


def listing(root: h5py.File) -> Listing:
    found, broken = {}, {}
    seen: set[Any] = set()
    waiting = deque([("", root)])
    while waiting:
        path, item = waiting.popleft()
        if item is None:
            if why := why_broken(root, path):
                broken[path] = why
            continue
        if item.id in seen:
            continue
        seen.add(item.id)
        if isinstance(item, h5py.Dataset):
            found[path] = item
        elif isinstance(item, h5py.Group):
            for name in sorted(map(as_text, item), reverse=True):
                hard = item.id.links.get_info(as_stored(name)).type == h5py.h5l.TYPE_HARD
                child = (f"{path}/{name}" if path else name, find(item, name))
                (waiting.appendleft if hard else waiting.append)(child)
    return Listing(dict(sorted(found.items())), dict(sorted(broken.items())))
