"""Splits a list's lines into a path and cells, as people type and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfbridge.storage.files import DataFile, StorageOptions
from tfbridge.storage.text import numbered_lines

GAP = re.compile(r"[\s,;|]+")
MOST_CELLS_IN_A_PATH = 64

_SPACES = " \xa0"
_DELIMITERS = "\t,;|" + _SPACES
_PADDING = _DELIMITERS + "\ufeff\x1a"
_QUOTED = re.compile(r"['\u2018\u201c\"](.*)['\u2019\u201d\"]")


class Line(NamedTuple):
    number: int
    text: str
    tabs: int  # with those that were stripped from its ends


class Row(NamedTuple):
    file: str
    cells: list[str]  # those after the path, without blank ones
    blanks: int = 0  # blank cells between the path and the first of those
    delimiter: str = ""


def lines_of(name: str, options: StorageOptions) -> Iterator[Line]:
    for number, line in numbered_lines(DataFile.named(name, options)):
        if line.replace('""', "").strip().strip(_PADDING):
            yield Line(number, line.strip().strip(_PADDING), line.count("\t"))


def split(line: str, find: Callable[[str], str | None], usual: str = "") -> Row | None:
    """Paths may hold delimiters, so a line is split where that gives a file.

    `usual` is the list's own delimiter. Others serve only a line that it cannot split.
    """
    for delimiter in filter(line.__contains__, dict.fromkeys(usual + _DELIMITERS)):
        for skip_spaces in (True, False):  # the second keeps those within a path
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=skip_spaces))
            for count in reversed(range(1, min(len(cells), MOST_CELLS_IN_A_PATH))):
                path = unquoted(delimiter.join(cells[:count]))
                if cells[count - 1].strip() and (file := find(path)):
                    rest = list(map(unquoted, cells[count:]))
                    filled = list(filter(None, rest))
                    blanks = rest.index(filled[0]) if filled and delimiter not in _SPACES else 0
                    return Row(file, filled, blanks, delimiter)
    if file := find(line) or find(unquoted(line)):
        return Row(file, [])
    # A spreadsheet quotes a whole line that it took for one cell.
    whole = next(csv.reader([line]))
    return split(whole[0], find, usual) if len(whole) == 1 and whole[0] != line else None


def unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell := cell.strip())
    return quoted[1].strip() if quoted else cell
