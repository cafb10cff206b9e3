"""Checks what `-00003-of-00008` in a name says about the files that belong with it."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tfbridge.errors import Error, printable, redacted
from tfbridge.storage import media

_SHARD = re.compile(r"(.*[-_.]|)([0-9]{3,6})-of-([0-9]{3,6})(\.[^/]*|)", re.DOTALL)


class Listing(NamedTuple):
    """The files that one pattern names."""

    pattern: str
    paths: Sequence[str]
    names: str | None = None  # the glob that their names match, unless they were named outright
    directory: bool = False


class _Set(NamedTuple):
    stem: str
    digits: int
    count_text: str
    suffix: str

    def name(self, number: int) -> str:
        return f"{self.stem}{number:0{self.digits}d}-of-{self.count_text}{self.suffix}"

    def pattern(self) -> str:
        if self.stem.endswith("-") and self.digits == len(self.count_text) == 5:
            return f"{self.stem[:-1]}@{int(self.count_text)}{self.suffix}"
        return f"{self.stem}*-of-{self.count_text}{self.suffix}"

    def absent(self, numbers: set[int]) -> Iterator[int]:
        count = int(self.count_text)
        first = int(count in numbers and 0 not in numbers)  # some tools count from 1
        return (number for number in range(first, first + count) if number not in numbers)


def require_whole_sets(listings: Sequence[Listing]) -> None:
    """Refuse a glob or directory that mixes two sets, or would match a shard that is missing."""
    found = [(listing, _sets_in(listing.paths)) for listing in listings]
    by_folder: defaultdict[_Set, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for _, sets in found:
        for (folder, shards), numbers in sets.items():
            by_folder[shards][folder] |= numbers
    present = {shards: _pooled(folders) for shards, folders in by_folder.items()}
    for listing, sets in found:
        if listing.names is None:
            continue
        _refuse_mixed(listing.pattern, sets)
        for folder, shards in sets:
            names = map(shards.name, shards.absent(present[shards][folder]))
            if missing := fnmatch.filter(names, listing.names):
                raise FileNotFoundError(
                    f"{redacted(listing.pattern)!r} lacks {len(missing)} of a set of "
                    f"{int(shards.count_text)} shards, such as "
                    f"{printable(redacted(folder + missing[0]))}. Fetch what is missing; or, to "
                    "read a part of the set, list its files or give a glob that matches only those"
                )


def _sets_in(paths: Iterable[str]) -> dict[tuple[str, _Set], set[int]]:
    sets: defaultdict[tuple[str, _Set], set[int]] = defaultdict(set)
    for path in paths:
        if "-of-" in path and media.suffix_of(path) not in media.ALL:  # not page-001-of-120.png
            folder, slash, name = redacted(path).rpartition("/")
            if shard := _SHARD.fullmatch(name):
                shards = _Set(shard[1], len(shard[2]), shard[3], shard[4])
                sets[folder + slash, shards].add(int(shard[2]))
    return sets


def _pooled(folders: dict[str, set[int]]) -> dict[str, set[int]]:
    """Folders with no shard in common hold one set between them, as on several disks."""
    together = set[int]().union(*folders.values())
    spread = len(together) == sum(map(len, folders.values()))
    return dict.fromkeys(folders, together) if spread else folders


def _refuse_mixed(pattern: str, sets: Iterable[tuple[str, _Set]]) -> None:
    """Writing `t@4` replaces no file of `t@8`."""
    first: dict[tuple[str, str, str], _Set] = {}
    for folder, shards in sets:
        other = first.setdefault((folder, shards.stem, shards.suffix), shards)
        if other.count_text != shards.count_text:
            raise Error(
                f"{redacted(pattern)!r} matches two sets of shards of one name, whose records "
                f"may be the same. Give one, {folder + other.pattern()!r} or "
                f"{folder + shards.pattern()!r}, or a list of both"
            )
