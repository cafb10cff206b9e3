"""Checks what `-00003-of-00008` in a name says about the files that belong with it."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tfbridge.errors import Error, printable, redacted
from tfbridge.storage import media

_SHARD = re.compile(r"(.*[^0-9]|)([0-9]{1,6})([-_]of[-_])([0-9]{1,6})([-_.].*|)", re.DOTALL)
_COMPRESSED = re.compile(r"\.(gz|gzip|z|zlib|zz)$", re.IGNORECASE)


class Listing(NamedTuple):
    """The files that one pattern names."""

    pattern: str
    paths: Sequence[str]
    names: str | None = None  # the glob that their names match, unless they were named outright
    directory: bool = False


class MissingShardsError(FileNotFoundError):
    """A glob or directory would match shards that are not there."""

    missing: Sequence[str] = ()
    present: Sequence[str] = ()  # every file that was found, by any of the patterns


class _Shard(NamedTuple):
    folder: str
    stem: str
    number_text: str
    joint: str
    count_text: str
    suffix: str

    @property
    def number(self) -> int:
        return int(self.number_text)

    @property
    def total(self) -> int:
        return int(self.count_text)

    @property
    def series(self) -> tuple[str, ...]:
        """What all of a set share. Their suffixes may differ, by a record count or a hash."""
        return self.stem, self.joint, self.count_text

    @property
    def plain_suffix(self) -> str:
        return _COMPRESSED.sub("", self.suffix)

    @property
    def has_tensorflow_name(self) -> bool:
        widths = len(self.number_text), len(self.count_text)
        return self.stem.endswith("-") and self.joint == "-of-" and widths == (5, 5)

    def sibling(self, number: int) -> str:
        digits = len(self.number_text)
        return f"{self.stem}{number:0{digits}d}{self.joint}{self.count_text}{self.suffix}"

    def pattern(self) -> str:
        if self.has_tensorflow_name:
            return f"{self.folder}{self.stem[:-1]}@{self.total}{self.suffix}"
        return f"{self.folder}{self.stem}*{self.joint}{self.count_text}{self.suffix}"


def require_whole_sets(listings: Sequence[Listing]) -> None:
    """Refuse a glob or directory that holds a set twice, or would match a shard that is missing."""
    found = [(listing, list(_shards_in(listing.paths))) for listing in listings]
    parts = _incomplete(dict.fromkeys(shard for _, shards in found for shard in shards))
    problems, missing = [], []
    for listing, shards in found:
        if listing.names is None:
            continue
        _refuse_repeats(listing.pattern, shards)
        own = set(shards)
        for part in (part for part in parts if not own.isdisjoint(part)):
            if names := _missing_from(part, listing.names):
                folder = next(shard.folder for shard in part if shard in own)
                missing += [folder + name for name in names]
                problems.append(
                    f"{redacted(listing.pattern)!r} lacks {len(names)} of a set of {part[0].total} "
                    f"shards, such as {printable(folder + names[0])}{_or_last(part, names[0])}. "
                    "Fetch what is missing; or, to read a part of the set, list its files or give "
                    "a glob that matches only those"
                )
    if problems:
        error = MissingShardsError(problems[0])
        error.missing = list(dict.fromkeys(missing))
        error.present = [path for listing in listings for path in listing.paths]
        raise error


def _shards_in(paths: Iterable[str]) -> Iterator[_Shard]:
    for path in paths:
        if "of" in path and media.suffix_of(path) not in media.ALL:  # not page-001-of-120.png
            folder, slash, name = redacted(path).rpartition("/")
            if match := _SHARD.fullmatch(name):
                shard = _Shard(folder + slash, *match.groups())
                if shard.number <= shard.total > 0:
                    yield shard


def _grouped(shards: Iterable[_Shard], key: Callable[[_Shard], Hashable]) -> list[list[_Shard]]:
    groups = defaultdict(list)
    for shard in shards:
        groups[key(shard)].append(shard)
    return list(groups.values())


def _sets(shards: Iterable[_Shard], key: Callable[[_Shard], Hashable]) -> Iterator[list[_Shard]]:
    """Folders with no shard in common hold one set between them, as on several disks."""
    for group in _grouped(shards, key):
        places = {(shard.folder, shard.number) for shard in group}
        spread = len(places) == len({number for _, number in places})
        yield from [group] if spread else _grouped(group, lambda shard: shard.folder)


def _incomplete(shards: Iterable[_Shard]) -> list[list[_Shard]]:
    """Shards of one suffix that are a whole set stand alone. The rest may complete each other."""
    alike = _sets(shards, lambda shard: (shard.series, shard.plain_suffix))
    rest = (shard for one in alike if _lacks_some(one) for shard in one)
    return list(filter(_lacks_some, _sets(rest, lambda shard: shard.series)))


def _lacks_some(shards: list[_Shard]) -> bool:
    return all(_absent(shards, first) for first in _first_numbers(shards))


def _first_numbers(shards: list[_Shard]) -> tuple[int, ...]:
    """Some tools count from 1, which only the first or last shard shows."""
    numbers = {shard.number for shard in shards}
    if 0 not in numbers and shards[0].total in numbers:
        return (1,)
    return (0,) if 0 in numbers or shards[0].has_tensorflow_name else (0, 1)


def _absent(shards: list[_Shard], first: int) -> list[int]:
    """The numbers that occur less often than some other does."""
    times = Counter(shard.number for shard in shards)
    most = max(times.values())
    return [number for number in range(first, first + shards[0].total) if times[number] < most]


def _missing_from(shards: list[_Shard], glob: str) -> list[str]:
    """The absent names that a glob would match, wherever the numbers start."""
    suffixes = {(shard.number, shard.suffix) for shard in shards}
    narrowest = sorted(shards, key=lambda shard: len(shard.number_text))

    def name(number: int) -> str:
        lacking = (one for one in narrowest if (number, one.suffix) not in suffixes)
        return next(lacking, narrowest[0]).sibling(number)

    readings = (map(name, _absent(shards, first)) for first in _first_numbers(shards))
    return min((fnmatch.filter(names, glob) for names in readings), key=len)


def _or_last(shards: list[_Shard], name: str) -> str:
    unsure = len(_first_numbers(shards)) > 1 and name == shards[0].sibling(0)
    return f" (or number {shards[0].total}, if they count from 1)" * unsure


def _refuse_repeats(pattern: str, shards: Iterable[_Shard]) -> None:
    """Writing `t@4` replaces no file of `t@8`, and `gzip -k` leaves each shard beside its copy."""
    for group in _grouped(shards, lambda shard: (shard.folder, shard.stem, shard.plain_suffix)):
        seen: dict[int, _Shard] = {}
        for shard in group:
            is_recounted = shard.count_text != group[0].count_text
            other = group[0] if is_recounted else seen.setdefault(shard.number, shard)
            if other != shard:
                raise Error(
                    f"{redacted(pattern)!r} matches two sets of shards of one name, whose records "
                    f"may be the same. Give one, {other.pattern()!r} or {shard.pattern()!r}, or a "
                    "list of both"
                )
