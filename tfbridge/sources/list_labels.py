"""Tells whether a list's labels are numbers or names, and refuses what only looks like a name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from tfbridge.errors import Error
from tfbridge.sources.list_lines import GAP
from tfbridge.sources.list_paths import folded

OWN_LABELS = "or pass labels= with one for each file"

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]*,[0-9]+([eE][-+]?[0-9]+)?")
# Digits with signs, units of money, brackets or gaps, but not a name such as 20-29, 60+ or <5.
_NUMBER_LIKE = re.compile(r"(?=.*\d)(?!\d+(-\d+)+$|\d+\+$)[-+\u2212\d\s.,;|'\u2019%$€£¥()\[\]=\"]+")
_JOINED = re.compile(r"[;|\t]|,\S|^\[(.*['\",].*)?\]$|^[({]['\"].*[)}]$")  # or Python's list
_MISSING = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)|<NA>|N/A|NaN|nan|NULL|NA")
_CODE = re.compile(r"[A-Z]{2}")  # among these, NA is Namibia or North America


def kind_of(label: str) -> type | None:
    if _INTEGER.fullmatch(label):
        return int
    return float if _DECIMAL.fullmatch(label) else str if label else None


def checked_kinds(
    path: str, lines: Mapping[str, int], known: Collection[str], *, headed_tags: bool
) -> dict[str, type | None]:
    """The type of each label, given the first line that has it. Those in `known` may be odd."""
    kinds = {label: kind_of(label) for label in lines}
    names = {label: lines[label] for label, kind in kinds.items() if kind is str}
    _refuse_ambiguous(path, names, known, headed_tags)
    first = next(iter(lines))
    for label, kind in kinds.items():
        if kind != kinds[first] and {kind, kinds[first]} != {int, float}:
            found, other = (f"the label {one!r}" if one else "no label" for one in (label, first))
            problem = f"line {lines[label]} has {found}, but line {lines[first]} has {other}"
            raise Error.at(path, problem)
    decimals = [label for label, kind in kinds.items() if kind is float]
    if decimals and int in kinds.values() and all(map(_THOUSANDS.fullmatch, decimals)):
        raise Error.at(
            path,
            f"line {lines[decimals[0]]}: among whole numbers, the point in {decimals[0]!r} may "
            f"mark thousands; write {decimals[0].replace('.', '')} or {decimals[0]}0",
        )
    return kinds


def _refuse_ambiguous(
    path: str, names: Mapping[str, int], known: Collection[str], headed_tags: bool
) -> None:
    spellings: dict[str, str] = {}
    several = _joined_by_commas(names) | _joined_by_spaces(names, headed_tags)
    codes = len(names) > 1 and all(map(_CODE.fullmatch, names))
    as_name = "If it is one class's name, list the names in classes="
    for name, line in names.items():
        twin = spellings.setdefault(" ".join(folded(name).rstrip(".").split()), name)
        parts = GAP.split(name)
        if name in known:
            continue
        if _DECIMAL_COMMA.fullmatch(name):
            problem = "has a decimal comma or a thousands separator; write it as 1234.5"
        elif _NUMBER_LIKE.fullmatch(name):
            problem = f"is not one plain number; write it as 1234.5, {OWN_LABELS}"
        elif _MISSING.fullmatch(name) and not codes:
            problem = "seems to mark a missing value; label that file or remove its line"
        elif name in several or _JOINED.search(name) or (parts[1:] and set(parts) <= names.keys()):
            problem = f"seems to be several labels; keep one, {OWN_LABELS}"
        elif twin != name and len(name) > 1:  # A and a are classes of handwriting
            problem = f"is spelled {twin!r} on line {names[twin]}; spell both alike"
        else:
            continue
        raise Error.at(path, f"line {line}: the label {name!r} {problem}. {as_name}")


def _joined_by_commas(names: Collection[str]) -> set[str]:
    """Names such as `cat, dog` beside `cat` or `dog, bird`, if most with a comma are like that.

    Synonyms, as in `tench, Tinca tinca`, seldom recur, and `Lyon, France` keeps each in its place.
    """
    lists = {name: name.split(", ") for name in names if ", " in name}
    firsts = {name.split(", ")[0] for name in names}
    found = {
        name
        for name, (first, *rest) in lists.items()
        if first in names or not firsts.isdisjoint(set(rest) - {first})
    }
    return found if 2 * len(found) >= len(lists) else set()


def _joined_by_spaces(names: Collection[str], headed_tags: bool) -> set[str]:
    """Names such as `clear primary water` beside `clear primary` and `haze primary`.

    Tags recur in any place, and most long sets of them are another set and one more. A word that
    real names share, as in `hot dog` or `playing piano`, is always their last or their first.
    """
    phrases = {name: name.split() for name in names if " " in name and "," not in name}
    if headed_tags:
        return set(phrases)
    users: defaultdict[str, list[list[str]]] = defaultdict(list)
    for words in phrases.values():
        for word in set(words):
            users[word].append(words)
    roaming = {
        word
        for word, found in users.items()
        if len(found) > 2 and all(any(words[end] != word for words in found) for end in (0, -1))
    }
    sets = {frozenset(words) for words in phrases.values()}
    long = {name: frozenset(words) for name, words in phrases.items() if len(words) > 2}
    extended = {
        name
        for name, words in long.items()
        if words & roaming and any(words - {word} in sets for word in words)
    }
    return extended if 2 * len(extended) >= len(long) else set()
