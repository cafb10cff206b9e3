"""Split expressions, such as `train[:10%]+test`, as runs of records in shards."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tfbridge.sources.tfds.folder import Folder

_TERM = re.compile(r"([\w-]+)(?:\[([^\]]+)\])?")
_BOUND = re.compile(r"(?:(-?[\d_.]+)(%|shard)?)?")
_FORMS = "write it like 'train', 'train[:10%]', 'train[5:20]', 'train[2shard]', 'a+b' or 'all'"


class Piece(NamedTuple):
    """Records `start` to `stop` of a shard that should hold `length`."""

    path: str
    start: int
    stop: int
    length: int


def pieces_of(folder: Folder, expression: str) -> list[Piece]:
    if not isinstance(expression, str):
        raise TypeError(f"split is a string, not {expression!r}; {_FORMS}")
    pieces = []
    for split, selector in _terms(folder, expression):
        lengths, first = folder.lengths(split), 0
        try:
            start, stop = _bounds(selector, lengths)
        except ValueError as error:
            raise ValueError(f"cannot read the split {expression!r}: {error}") from None
        for number, length in enumerate(lengths):
            low, high = max(start - first, 0), min(stop - first, length)
            if low < high:
                pieces.append(Piece(folder.shard(split, number), low, high, length))
            first += length
    if not pieces:
        raise ValueError(f"the split {expression!r} holds no records")
    return pieces


def _terms(folder: Folder, expression: str) -> Iterator[tuple[str, str]]:
    for term in expression.split("+"):
        found = _TERM.fullmatch(term.strip())
        if not found:
            raise ValueError(f"cannot read the split {expression!r}: {_FORMS}")
        if found[0] == "all":
            yield from ((split, ":") for split in folder.splits)
        elif found[1] in folder.splits:
            yield found[1], found[2] or ":"
        elif found[1] == "all":
            raise ValueError(f"'all' cannot be sliced; slice each of {list(folder.splits)}")
        else:
            raise ValueError(f"there is no split {found[1]!r}; there are {list(folder.splits)}")


def _bounds(selector: str, lengths: list[int]) -> tuple[int, int]:
    texts, total = selector.split(":"), sum(lengths)
    ends = [end for text in texts if (end := _BOUND.fullmatch(text))]
    units = {end[2] for end in ends if end[2]}
    if len(ends) != len(texts) or len(ends) > 2 or len(units) > 1:
        raise ValueError(_FORMS)
    if len(ends) == 1:
        if units != {"shard"}:
            raise ValueError(_FORMS)
        if not -len(lengths) <= (shard := int(ends[0][1])) < len(lengths):
            raise ValueError(f"it has {len(lengths)} shards")
        return sum(lengths[:shard]), sum(lengths[:shard]) + lengths[shard]

    def place(text: str) -> int:
        if units == {"shard"}:
            return sum(lengths[: int(text)])
        if units and abs(float(text)) > 100:
            raise ValueError("a percentage is between -100 and 100")
        # As in TFDS, halves go to the even number, and a negative end is rounded before it wraps.
        record = round(float(text) * total / 100) if units else int(text)
        if abs(record) > total:
            raise ValueError(f"it has {total:,} records")
        return record + total if record < 0 else record

    start, stop = ends[0][1], ends[1][1]
    return place(start) if start else 0, place(stop) if stop else total
