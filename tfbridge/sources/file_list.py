"""Lists of `path [label]` lines, as people type them and spreadsheets save them."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tfbridge.errors import Error, UnsupportedError
from tfbridge.sources.splits import other_splits, require_same_numbers
from tfbridge.storage import media
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import local_path
from tfbridge.storage.text import numbered_lines

_DELIMITERS = "\t,;| \xa0"
_PADDING = _DELIMITERS + "\ufeff\x1a"
_GAP = re.compile(r"[\s,;|]+")
_MOST_CELLS_IN_A_PATH = 64
_MOST_TITLE_LINES = 10

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]*,[0-9]+([eE][-+]?[0-9]+)?")
# Digits with signs, units of money, brackets or gaps, but not a name such as 20-29, 60+ or <5.
_NUMBER_LIKE = re.compile(r"(?=.*\d)(?!\d+(-\d+)+$|\d+\+$)[-+\u2212\d\s.,;|'\u2019%$€£¥()\[\]=\"]+")
_QUOTED = re.compile(r"['\u2018\u201c\"](.*)['\u2019\u201d\"]")
_PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,4}$")
_PATH_HEADING = re.compile(r"\b(file|path|image|img|video|name|id)_?(name|path|id)?s?\b", re.I)

_OWN_LABELS = "or pass labels= with one for each file"


class _Entry(NamedTuple):
    line: int
    file: str
    cells: list[str]  # those after the path


class FileList:
    """The files that a list names, under `root` or else beside it."""

    def __init__(self, path: str | os.PathLike[str], root: str | os.PathLike[str] | None) -> None:
        self._name = local_path(path)
        self._folder = os.path.dirname(self._name) if root is None else local_path(root)
        self._folded: dict[str, dict[str, list[str]]] = {}
        self._entries = self._read()
        self.files = [entry.file for entry in self._entries]

    def labels(self, classes: Collection[str] | None) -> list[Any] | None:
        """Numbers or names. A label that is among `classes` is a name, however it is spelled."""
        known = set(() if classes is None else classes)
        typed = (self._label(entry, known) for entry in self._entries)
        same = {unicodedata.normalize("NFC", name): name for name in known}  # é has two codings
        labels = [same.setdefault(unicodedata.normalize("NFC", one), one) for one in typed]
        if known.issuperset(labels):
            return labels
        lines: dict[str, int] = {}
        for entry, label in zip(self._entries, labels, strict=True):
            lines.setdefault(label, entry.line)
        kinds = {label: _kind(label) for label in lines}
        names = {label: lines[label] for label, kind in kinds.items() if kind is str}
        self._refuse_ambiguous(names, known)
        first = labels[0]
        for label, kind in kinds.items():
            if kind != kinds[first] and {kind, kinds[first]} != {int, float}:
                found, other = (
                    f"the label {one!r}" if one else "no label" for one in (label, first)
                )
                problem = f"line {lines[label]} has {found}, but line {lines[first]} has {other}"
                raise Error.at(self._name, problem)
        decimals = [label for label, kind in kinds.items() if kind is float]
        if decimals and int in kinds.values() and all(map(_THOUSANDS.fullmatch, decimals)):
            raise Error.at(
                self._name,
                f"line {lines[decimals[0]]}: among whole numbers, the point in {decimals[0]!r} may "
                f"mark thousands; write {decimals[0].replace('.', '')} or {decimals[0]}0",
            )
        if names and classes is None:
            others = {other: _names_in(other) for other in other_splits(self._name)}
            require_same_numbers(self._name, sorted(names), others)
        return [kind(label) for label in labels if (kind := kinds[label])] or None

    def _read(self) -> list[_Entry]:
        entries: list[_Entry] = []
        titles: dict[str, int] = {}
        for number, line in _lines(self._name):
            found = _split(line, self._exact) or _split(line, self._in_any_case)
            if found and line.count('"') % 2 and '"' not in found[0]:
                raise Error.at(self._name, f"line {number} has a quote that is not closed")
            if found:
                entries.append(_Entry(number, *found))
            elif not (line.startswith("#") or line in titles):  # joined lists repeat their header
                if entries or len(titles) == _MOST_TITLE_LINES or _names_media(line):
                    raise self._no_file(number, line)
                titles[line] = number
        for line, number in titles.items():
            if not entries or _could_be_entry(line, entries):
                raise self._no_file(number, line)
        if not entries:
            raise FileNotFoundError(f"{self._name!r} lists no files")
        return entries

    def _exact(self, path: str) -> str | None:
        for spelling in dict.fromkeys((path, path.replace("\\", "/"))):
            if os.path.isfile(file := os.path.join(self._folder, spelling)):
                return file
        return None

    def _in_any_case(self, path: str) -> str | None:
        """Windows and macOS would find it, so lists made there can differ from the disk."""
        path = path.replace("\\", "/")
        found = "/" if path.startswith("/") else self._folder
        for part in filter(None, path.split("/")):
            if not os.path.exists(os.path.join(found, part)):
                matches = self._folded_names(found).get(_folded(part), [])
                if len(matches) != 1:
                    return None
                part = matches[0]
            found = os.path.join(found, part)
        return found if os.path.isfile(found) else None

    def _folded_names(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._folded:
            names = self._folded[folder] = {}
            with suppress(OSError):
                for name in os.listdir(folder or os.curdir):
                    names.setdefault(_folded(name), []).append(name)
        return self._folded[folder]

    def _no_file(self, number: int, line: str) -> Exception:
        later = _GAP.split(line, _MOST_CELLS_IN_A_PATH)[1:]
        if any(self._exact(_unquoted(cell)) for cell in later):
            problem = f"line {number}, {line[:200]!r}, has something before its path"
            return Error.at(self._name, f"{problem}; lines are `path` or `path label`")
        return FileNotFoundError(
            f"{self._name!r}, line {number}: {line[:200]!r} names no file under "
            f"{os.path.abspath(self._folder)!r}. Lines are `path` or `path label`; "
            "give root= if the files are elsewhere"
        )

    def _label(self, entry: _Entry, known: Collection[str]) -> str:
        label = " ".join(entry.cells)
        if len(entry.cells) > 1 and label not in known:
            raise Error.at(
                self._name,
                f"line {entry.line} has {len(entry.cells)} columns after its path, "
                f"{entry.cells[:5]}, and a list has one label. Put a name with spaces in double "
                f"quotes, write decimals with a point and remove other columns; {_OWN_LABELS}",
            )
        return label

    def _refuse_ambiguous(self, names: dict[str, int], known: Collection[str]) -> None:
        spellings: dict[str, str] = {}
        as_name = "If it is one class's name, list the names in classes="
        for name, line in names.items():
            twin = spellings.setdefault(" ".join(_folded(name).rstrip(".").split()), name)
            parts = _GAP.split(name)
            if name in known:
                continue
            if _DECIMAL_COMMA.fullmatch(name):
                problem = "has a decimal comma or a thousands separator; write it as 1234.5"
            elif _NUMBER_LIKE.fullmatch(name):
                problem = f"is not one plain number; write it as 1234.5, {_OWN_LABELS}"
            elif re.search(r"[;|\t]|,\S", name) or (parts[1:] and all(p in names for p in parts)):
                problem = f"seems to be several labels; keep one, {_OWN_LABELS}"
            elif twin != name and len(name) > 1:  # A and a are classes of handwriting
                problem = f"is spelled {twin!r} on line {names[twin]}; spell both alike"
            else:
                continue
            raise Error.at(self._name, f"line {line}: the label {name!r} {problem}. {as_name}")


def _lines(name: str) -> Iterator[tuple[int, str]]:
    for number, line in numbered_lines(DataFile.named(name)):
        if line.replace('""', "").strip().strip(_PADDING):
            yield number, line.strip().strip(_PADDING)


def _split(line: str, find: Callable[[str], str | None]) -> tuple[str, list[str]] | None:
    """Paths may hold delimiters, so a line is split where that gives a file."""
    for delimiter in filter(line.__contains__, _DELIMITERS):
        for skip_spaces in (True, False):  # the second keeps those within a path
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=skip_spaces))
            for count in reversed(range(1, min(len(cells), _MOST_CELLS_IN_A_PATH))):
                if file := find(_unquoted(delimiter.join(cells[:count]))):
                    return file, [cell for cell in map(_unquoted, cells[count:]) if cell]
    if file := find(line) or find(_unquoted(line)):
        return file, []
    # A spreadsheet quotes a whole line that it took for one cell.
    whole = next(csv.reader([line]))
    return _split(whole[0], find) if len(whole) == 1 and whole[0] != line else None


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell := cell.strip())
    return quoted[1].strip() if quoted else cell


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _kind(label: str) -> type | None:
    if _INTEGER.fullmatch(label):
        return int
    return float if _DECIMAL.fullmatch(label) else str if label else None


def _names_media(line: str) -> bool:
    return any(media.suffix_of(word.strip("\"'")) in media.ALL for word in _GAP.split(line))


def _could_be_entry(line: str, entries: list[_Entry]) -> bool:
    """A first file that is missing must not pass for a header."""
    words = [word.strip("\"'") for word in _GAP.split(line)]
    if words == ["0", "1"] and media.suffix_of(entries[0].file):  # pandas numbers its columns
        return False
    if _PATH_LIKE.search(words[0]) or any(entry.cells == words[1:] != [] for entry in entries):
        return not (_PATH_HEADING.fullmatch(words[0]))
    return not media.suffix_of(entries[0].file) and not _PATH_HEADING.search(line)


def _names_in(other: str) -> set[str]:
    """The named labels of another split's list, whose files may be under another root."""

    def by_suffix(path: str) -> str | None:
        return path if media.suffix_of(path) in media.ALL else None

    with suppress(OSError, UnsupportedError):
        if os.path.isfile(other):
            found = (_split(line, by_suffix) for _, line in _lines(other) if line[0] != "#")
            labels = {" ".join(entry[1]) for entry in found if entry}
            return {label for label in labels if _kind(label) is str}
    return set()
