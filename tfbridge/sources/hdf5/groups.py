"""Finds the groups that `episodes=` names in a file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any

import h5py

from tfbridge.errors import SchemaError
from tfbridge.sources.hdf5.links import as_text, find, why_broken

_MOST_LISTED = 8


def group_names(name: str, root: h5py.File, episodes: str | Sequence[str]) -> Iterator[str]:
    """Paths from the root, which is itself "". One that is a broken link is left to be met.

    Each is looked at only in its turn, since there may be thousands.
    """
    if not isinstance(episodes, str):
        return _listed(name, root, episodes)
    pattern = episodes.strip("/")
    listed = find(root, pattern) if pattern else None
    if (
        isinstance(listed, h5py.Dataset)
        and listed.ndim == 1
        and h5py.check_string_dtype(listed.dtype)
    ):
        return _listed(name, root, [*map(as_text, listed[()])])
    paths: Iterator[str] = iter([""])
    for part in filter(None, pattern.split("/")):
        parents = [*paths]
        paths = chain.from_iterable(map(partial(_matching, root, part=part), parents))
        if (first := next(paths, None)) is None:
            names = sorted(map(as_text, find(root, parents[0] or "/") or ()), key=natural)
            more = f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
            problem = (
                f"no group matches episodes={episodes!r}; {parents[0] or 'the file'!r} holds "
                f'{names[:_MOST_LISTED]}{more}. If the file is one episode, give episodes="/"'
            )
            raise SchemaError.at(name, problem)
        paths = chain([first], paths)
    return paths


def natural(path: str) -> list[Any]:
    """Sorts demo_2 before demo_10."""
    parts = re.split(r"([0-9]+)", path)
    return [
        (len(n := part.lstrip("0")), n, part) if at % 2 else part for at, part in enumerate(parts)
    ]


def _matching(root: h5py.File, parent: str, part: str) -> Iterable[str]:
    stored: list[bytes] = []
    if (group := find(root, parent or "/")) is not None:
        group.id.links.iterate(stored.append)  # many times faster than iterating the group
    names = [*map(as_text, stored)]
    matches = [part] if part in names else [one for one in names if fnmatchcase(one, part)]
    for name in sorted(matches, key=natural):
        if _is_group(root, path := f"{parent}/{name}".lstrip("/")):
            yield path


def _is_group(root: h5py.File, path: str) -> bool:
    found = find(root, path or "/")
    return isinstance(found, h5py.Group) or (found is None and why_broken(root, path) is not None)


def _listed(name: str, root: h5py.File, names: Sequence[str]) -> Iterator[str]:
    """robomimic's lists name `demo_0` for `data/demo_0`, so a name may lie one group down."""
    seen, tops = set[str](), None
    for given in (one.strip("/") for one in names):
        found = [given] * _is_group(root, given)
        if not found:
            tops = [*_matching(root, "", "*")] if tops is None else tops
            found = [path for top in tops if _is_group(root, path := f"{top}/{given}")]
        if len(found) != 1:
            problem = f"may be any of {found}; give its whole path" if found else "is no group here"
            raise SchemaError.at(name, f"the episode {given!r} {problem}")
        if found[0] in seen:
            problem = f"the episode {given!r} is listed twice; to repeat one, use select or sample"
            raise SchemaError.at(name, problem)
        seen.add(found[0])
        yield found[0]
