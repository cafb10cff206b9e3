"""Parts of videos, as annotations list them."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tfbridge.errors import redacted


class Segments:
    """For each, the place of its video in `files`, and its start and end in seconds."""

    def __init__(self, listed: Iterable[Sequence[Any]], files: Sequence[str]) -> None:
        names, places, times = _names_of(files), [], []
        for number, segment in enumerate(listed):
            try:
                file, start, end = segment
                times.append((float(start), float(end)))
            except (TypeError, ValueError):
                problem = f"must be (file, start, end), in seconds, not {segment!r}"
                raise ValueError(f"segment {number} {problem}") from None
            if not 0 <= times[-1][0] < times[-1][1]:
                raise ValueError(
                    f"segment {number} must have 0 <= start < end, not {start} and {end}"
                )
            places.append(_place(number, file, files, names))
        if not places:
            raise ValueError("segments is empty")
        self.places, self.times = np.array(places), np.array(times)

    def overlap(self) -> bool:
        order = np.lexsort((self.times[:, 0], self.places))
        places, (starts, ends) = self.places[order], self.times[order].T
        return bool(((places[1:] == places[:-1]) & (starts[1:] < ends[:-1])).any())

    def signature(self) -> str:
        return hashlib.sha256(self.times.tobytes()).hexdigest()


def _names_of(files: Sequence[str]) -> dict[str, set[int]]:
    """Every end of each path, with and without its suffix."""
    names: dict[str, set[int]] = defaultdict(set)
    for place, path in enumerate(files):
        parts = os.path.abspath(path).split("/")
        for name in (path, *("/".join(parts[start:]) for start in range(len(parts)))):
            names[name].add(place)
            names[os.path.splitext(name)[0]].add(place)
    return names


def _place(number: int, file: Any, files: Sequence[str], names: dict[str, set[int]]) -> int:
    if isinstance(file, Integral):
        raise TypeError(f"segment {number} must name its file, as str({file}) or a path")
    name = os.fspath(file)
    found = names.get(name) or names.get(os.path.abspath(name)) or set()
    if len(found) == 1:
        return min(found)
    start = f"segment {number} names {redacted(name)!r}"
    if not found:
        raise ValueError(f"{start}, which is not among the videos, such as {redacted(files[0])!r}")
    both = " and ".join(repr(redacted(files[place])) for place in sorted(found)[:2])
    raise ValueError(f"{start}, which fits {both}; give more of its path")
