"""Walks local folders, and matches globs against them."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator

WILDCARD = re.compile(r"[*?]|\[.+\]")
# Hadoop and Beam keep unfinished shards in these.
UNFINISHED_FOLDERS = ("_temporary", "beam-temp-")


def parts_of(path: str) -> tuple[str, list[str]]:
    parts = [part for part in path.split(os.sep) if part]
    if path.endswith(os.sep) or os.path.isdir(path):
        parts += ["**", "*"]
    elif parts[-1:] == ["**"]:
        parts.append("*")
    return os.sep if os.path.isabs(path) else "", parts


def fits(names: list[str], parts: list[str]) -> bool:
    """Whether a glob's parts would match a path that need not exist yet."""
    if not names or not parts:
        return not names and not parts
    if names[0] == parts[0]:
        return fits(names[1:], parts[1:])
    if names[0].startswith(".") and not parts[0].startswith("."):
        return False
    if parts[0] == "**":
        return fits(names, parts[1:]) or fits(names[1:], parts)
    return fnmatch.fnmatchcase(names[0], parts[0]) and fits(names[1:], parts[1:])


def matches(folder: str, parts: list[str]) -> Iterator[str]:
    """Match one part at a time, so that a real name with brackets wins wherever it stands."""
    if not parts:
        yield folder
    elif parts[0] == "**":
        for below in _folders_under(folder, set()):
            yield from matches(below, parts[1:])
    elif os.path.lexists(literal := os.path.join(folder, parts[0])):
        yield from matches(literal, parts[1:])
    elif WILDCARD.search(parts[0]):
        for entry in entries_of(folder, hidden=parts[0].startswith(".")):
            if fnmatch.fnmatchcase(entry.name, parts[0]):
                yield from matches(os.path.join(folder, entry.name), parts[1:])


def files_under(folder: str) -> Iterator[str]:
    for below in _folders_under(folder, set()):
        yield from (os.path.join(below, e.name) for e in entries_of(below) if not e.is_dir())


def _folders_under(folder: str, visited: set[str]) -> Iterator[str]:
    """A folder and all below it, each once however many links lead to it."""
    real = os.path.realpath(folder)
    if real not in visited:
        visited.add(real)
        yield folder
        for entry in entries_of(folder):
            if entry.is_dir():
                yield from _folders_under(os.path.join(folder, entry.name), visited)


def entries_of(folder: str, *, hidden: bool = False) -> list[os.DirEntry[str]]:
    if not os.path.isdir(folder or os.curdir):
        return []
    with os.scandir(folder or os.curdir) as listing:
        entries = [entry for entry in listing if _is_listed(entry, hidden)]
    return sorted(entries, key=lambda entry: os.fsencode(entry.name))


def _is_listed(entry: os.DirEntry[str], hidden: bool) -> bool:
    if entry.name.startswith(".") and not hidden:
        return False
    if entry.is_dir():
        return not entry.name.startswith(UNFINISHED_FOLDERS)
    # A dangling link stays, so that missing data is an error and not a smaller dataset.
    return entry.is_file() or entry.is_symlink()
