"""The file in which `tfbridge index --to` stores how many records some TFRecord files have."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tfbridge.errors import UnsupportedError, printable
from tfbridge.storage.files import DataFile
from tfbridge.storage.record_index import WrongIndexError
from tfbridge.storage.remote import links_of
from tfbridge.storage.text import read_text

FORMAT, VERSION = "tfbridge counts", 1
AGAIN = "Run `tfbridge index FILES --to COUNTS.json` again"


class Stated(NamedTuple):
    records: int
    size: int | None = None


def _place(file: DataFile) -> str:
    """Without the archive that may hold it."""
    return links_of(file.name)[1] if file.remote else os.path.abspath(file.name)


def encoded(files: Sequence[DataFile], counts: Sequence[int], sizes: Sequence[int | None]) -> bytes:
    """Files are named from the folder that they share, so the data may be moved or copied."""
    names = [*map(_place, files)]
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    shared = len([*takewhile(lambda parts: len({*parts}) == 1, levels)])
    rows = {
        "/".join(name.split("/")[shared:]): {"records": count, "bytes": size}
        for name, count, size in zip(names, counts, sizes, strict=True)
    }
    return json.dumps({"format": FORMAT, "version": VERSION, "files": rows}, indent=1).encode()


def stored_in(index: DataFile) -> dict[str, Stated]:
    try:
        stored = json.loads(read_text(index))
        if stored["format"] != FORMAT:
            raise ValueError
        if stored["version"] != VERSION:
            problem = f"these counts have version {stored['version']!r}; upgrade tfbridge"
            raise UnsupportedError.at(index.name, problem)
        rows = {name: Stated(one["records"], one["bytes"]) for name, one in stored["files"].items()}
        if all(
            type(number) is int and 0 <= number < 2**50 for row in rows.values() for number in row
        ):
            return rows
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        pass
    raise WrongIndexError.at(index.name, f"this is not as `tfbridge index --to` writes it. {AGAIN}")


def of_files(files: Sequence[DataFile], rows: dict[str, Stated], index: DataFile) -> list[Stated]:
    found = []
    for file in files:
        parts = _place(file).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        if (name := next(filter(rows.__contains__, endings), None)) is None:
            problem = f"it has no count for {printable(file.name)}. {AGAIN}, on all the files"
            raise WrongIndexError.at(index.name, problem)
        found.append(rows[name])
    return found
