"""Read text files, such as indexes, lists and metadata."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tfbridge.errors import UnsupportedError
from tfbridge.storage.files import DataFile

MAX_TEXT_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 1 << 16
_FETCHED_WHOLE_BYTES = 8 << 20


def read_text(file: DataFile) -> str:
    """All of a file's text, with every kind of line ending as a newline."""
    with _opened(file) as text:
        return text.read()


def read_lines(path: str | os.PathLike[str] | DataFile) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its line number counted from 1."""
    file = path if isinstance(path, DataFile) else DataFile.named(os.fspath(path))
    return [(number, kept) for number, line in numbered_lines(file) if (kept := line.strip())]


def numbered_lines(file: DataFile) -> Iterator[tuple[int, str]]:
    """Every line as it stands, without its ending."""
    with _opened(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line := line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                problem = (
                    f"line {number} is above the limit of {MAX_LINE_CHARACTERS:,} characters; "
                    "give a text file with one entry on each line"
                )
                raise UnsupportedError.at(file.name, problem)
            yield number, line


@contextmanager
def _opened(file: DataFile) -> Iterator[TextIO]:
    if not file.remote and _is_endless(file):
        raise ValueError(f"{file.name!r} is a pipe or a device; save its content to a file first")
    file = file.pinned(_FETCHED_WHOLE_BYTES)
    if file.stamp().size > MAX_TEXT_BYTES:
        problem = f"the file is above the limit of {MAX_TEXT_BYTES:,} bytes for text"
        raise UnsupportedError.at(file.name, problem)
    with io.TextIOWrapper(file.open(), "utf-8-sig") as text:
        try:
            yield text
        except UnicodeDecodeError:
            problem = "this is not UTF-8 text; if it is text in another encoding, save it as UTF-8"
            raise UnsupportedError.at(file.name, problem) from None


def _is_endless(file: DataFile) -> bool:
    """Whether opening or reading it might never end. A shell's `<(...)` has only a name."""
    path = file.location if os.path.exists(file.location) else file.name
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
