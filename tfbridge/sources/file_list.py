"""Lists of `path [label]` lines: which lines are entries, and which column holds the label."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tfbridge.errors import Error, UnsupportedError, redacted
from tfbridge.sources.list_labels import OWN_LABELS, checked_kinds, kind_of
from tfbridge.sources.list_lines import (
    GAP,
    MOST_CELLS_IN_A_PATH,
    Line,
    Row,
    lines_of,
    split,
    unquoted,
)
from tfbridge.sources.list_paths import Folder
from tfbridge.sources.splits import other_splits, require_same_numbers
from tfbridge.storage import media
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import local_path
from tfbridge.storage.remote import is_remote, is_web

_MOST_TITLE_LINES = 10

_PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,4}$")
_PATH_HEADING = re.compile(r"\b(file|path|image|img|video|name|id)_?(name|path|id)?s?\b", re.I)


class FileList:
    """The files that a list names, under `root` or else beside it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        root: str | os.PathLike[str] | None,
        options: StorageOptions = None,
    ) -> None:
        self._place, self._options, self._has_root = _place(path), options, root is not None
        self._name = redacted(self._place)
        name, mark, query = (
            self._place.partition("?") if is_web(self._place) else (self._place, "", "")
        )
        beside = os.path.dirname(name) + mark + query  # a signature may cover the whole folder
        self._folder = Folder(beside if root is None else _place(root), options)
        self._rows, self._header = self._read()
        self.files = [row.file for row in self._rows.values()]

    def labels(self, classes: Collection[str] | None) -> list[Any] | None:
        """Numbers or names. A label that is among `classes` is a name, however it is spelled."""
        known = set(() if classes is None else classes)
        typed = [self._label(line, row, known) for line, row in self._rows.items()]
        self._require_one_column()
        same = {unicodedata.normalize("NFC", name): name for name in known}  # é has two codings
        labels = [same.setdefault(unicodedata.normalize("NFC", one), one) for one in typed]
        if known.issuperset(labels):
            return labels
        lines: dict[str, int] = {}
        for line, label in zip(self._rows, labels, strict=True):
            lines.setdefault(label, line.number)
        headed_tags = "tags" in _words(self._header.lower())[1:]
        kinds = checked_kinds(self._name, lines, known, headed_tags=headed_tags)
        if classes is None and str in kinds.values():
            self._require_same_numbers(sorted(kinds), _named_label)
        return [kind(label) for label in labels if (kind := kinds[label])] or None

    def require_same_folders(self, classes: Sequence[str]) -> None:
        """Refuse classes, taken from folders, that another split's list would number otherwise."""
        self._require_same_numbers(classes, _folder_name)

    def _require_same_numbers(self, classes: Sequence[str], name_of: Callable[[Row], str]) -> None:
        others = {
            other: set(map(name_of, _rows_of_other(other.path, self._options))) - {""}
            for other in other_splits(self._name, self._options)
        }
        require_same_numbers(self._name, classes, others)

    def _read(self) -> tuple[dict[Line, Row], str]:
        rows: dict[Line, Row] = {}
        titles: dict[str, int] = {}
        folder, delimiter = self._folder, ""
        for line in lines_of(self._place, self._options):
            number, text, _ = line
            row = split(text, folder.exact, delimiter) or split(text, folder.in_any_case, delimiter)
            if row and text.count('"') % 2 and '"' not in row.file:
                raise Error.at(self._name, f"line {number} has a quote that is not closed")
            if row:
                rows[line], delimiter = row, delimiter or row.delimiter
            elif not (text.startswith("#") or text in titles):  # joined lists repeat their header
                if rows or len(titles) == _MOST_TITLE_LINES or _names_media(text):
                    raise self._no_file(number, text)
                titles[text] = number
        for text, number in titles.items():
            if not rows or _could_be_entry(text, list(rows.values())):
                raise self._no_file(number, text)
        if not rows:
            raise FileNotFoundError(f"{self._name!r} lists no files")
        return rows, next(reversed(titles), "")

    def _no_file(self, number: int, line: str) -> Exception:
        later = GAP.split(line, MOST_CELLS_IN_A_PATH)[1:]
        if any(self._folder.exact(unquoted(cell)) for cell in later):
            problem = f"line {number}, {line[:200]!r}, has something before its path"
            return Error.at(self._name, f"{problem}; lines are `path` or `path label`")
        advice = "correct the line or root=" if self._has_root else "give root="
        folder = self._folder.path
        where = redacted(folder) if is_remote(folder) else os.path.abspath(folder)
        return FileNotFoundError(
            f"{self._name!r}, line {number}: {redacted(line)[:200]!r} names no file under "
            f"{where!r}. Lines are `path` or `path label`; "
            f"{advice} if the files are elsewhere"
        )

    def _label(self, line: Line, row: Row, known: Collection[str]) -> str:
        label = " ".join(row.cells)
        if len(row.cells) > 1 and label not in known:
            raise Error.at(
                self._name,
                f"line {line.number} has {len(row.cells)} columns after its path, "
                f"{row.cells[:5]}, and a list has one label. Put a name with spaces in double "
                f"quotes, write decimals with a point and remove other columns; {OWN_LABELS}",
            )
        return label

    def _require_one_column(self) -> None:
        # People also type tabs to line labels up. A table's rows are equally long, or have titles.
        widths = {line.tabs for line in self._rows}
        aligned = len(widths) > 1 and len(re.findall(r"\t+", self._header)) < 2
        columns: dict[int, int] = {}
        for line, row in self._rows.items():
            if row.cells:
                blanks = 0 if aligned and row.delimiter == "\t" else row.blanks
                columns.setdefault(blanks + 2, line.number)
        if len(columns) > 1:
            (first, first_line), (second, second_line), *_ = columns.items()
            raise Error.at(
                self._name,
                f"line {second_line} has its label in column {second}, but line {first_line} in "
                f"column {first}, and a list has one column of labels. Remove other columns; "
                f"{OWN_LABELS}",
            )


def _place(path: str | os.PathLike[str]) -> str:
    return text if is_remote(text := os.fsdecode(path)) else local_path(path)


def _words(line: str) -> list[str]:
    return [word.strip("\"'") for word in GAP.split(line)]


def _names_media(line: str) -> bool:
    return any(media.suffix_of(word) in media.ALL for word in _words(line))


def _could_be_entry(line: str, rows: list[Row]) -> bool:
    """A first file that is missing must not pass for a header."""
    first, *rest = _words(line)
    has_suffix = bool(media.suffix_of(rows[0].file))
    if [first, *rest] == ["0", "1"] and has_suffix:  # pandas numbers its columns
        return False
    if _PATH_HEADING.fullmatch(first):
        return False
    if rest and any(row.cells == rest for row in rows):
        return True
    if _PATH_LIKE.search(first):  # unless it is such as image/path or file.name
        titled = _PATH_HEADING.fullmatch(re.split(r"[/\\.]", first)[-1])
        return not titled or any(kind_of(word) in (int, float) for word in rest)
    return not has_suffix and not _PATH_HEADING.search(line)


def _rows_of_other(other: str, options: StorageOptions) -> Iterator[Row]:
    """Those of another split's list, whose files may be under another root."""

    def by_suffix(path: str) -> str | None:
        return path if media.suffix_of(path) in media.ALL else None

    with suppress(OSError, UnsupportedError):
        if is_remote(other) or os.path.isfile(other):
            texts = (line.text for line in lines_of(other, options) if line.text[0] != "#")
            yield from filter(None, (split(text, by_suffix) for text in texts))


def _named_label(row: Row) -> str:
    label = " ".join(row.cells)
    return label if kind_of(label) is str else ""


def _folder_name(row: Row) -> str:
    return os.path.basename(os.path.dirname(os.path.normpath(row.file.replace("\\", "/"))))
