"""Read small text files, such as indexes and lists, whichever editor or system saved them."""

from __future__ import annotations

import codecs
import io
import os
import re

from tfbridge.errors import CorruptDataError
from tfbridge.storage.files import DataFile

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_CHARACTERS_PER_READ = 1 << 16
_FETCHED_WHOLE_BYTES = 8 << 20
_NOT_TEXT = "expected lines of text (UTF-8, or UTF-16 with a byte order mark), but found {}"


def read_lines(path: str | os.PathLike[str] | DataFile) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its line number counted from 1."""
    data = path if isinstance(path, DataFile) else DataFile.named(os.fspath(path))
    data = data.pinned(_FETCHED_WHOLE_BYTES)
    name, start = data.name, data.head(4)
    encoding = next((codec for marks, codec in _ENCODINGS if start.startswith(marks)), "utf-8-sig")
    pieces = []
    with io.TextIOWrapper(data.open(), encoding) as file:
        try:
            # In pieces, so that a large data file given by mistake is refused at once.
            while piece := file.read(_CHARACTERS_PER_READ):
                if _CONTROL_CHARACTER.search(piece):
                    raise CorruptDataError.at(name, _NOT_TEXT.format("binary data"))
                pieces.append(piece)
        except UnicodeDecodeError:
            problem = _NOT_TEXT.format("binary data or another encoding")
            raise CorruptDataError.at(name, problem) from None
    lines = enumerate(map(str.strip, "".join(pieces).split("\n")), start=1)
    return [(number, line) for number, line in lines if line]
