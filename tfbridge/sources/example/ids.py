"""Declarations of strings that are given as ids."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge import native
from tfbridge.errors import SchemaError, redacted, whole_number
from tfbridge.features import ShapeLike, StringIds
from tfbridge.ipc.shared import SharedArray
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import local_path
from tfbridge.storage.remote import is_remote
from tfbridge.storage.text import read_text

MAX_WORDS = 1 << 30
_UNKNOWN = "[UNK]"
_SECOND_COLUMN = re.compile(r'.*\t.*|.+[,; ] ?[0-9.]+| *[0-9]+[,; ].+| *".*,')
_LINES_LOOKED_AT = 1000


@dataclass(frozen=True, init=False, repr=False)
class Hashed(StringIds):
    """Stored strings as int64 ids, equal to `tf.strings.to_hash_bucket_fast`.

    ```python
    data = tb.TFRecordDataset("clicks.tfrecord", {"site": tb.Hashed(1_000_000)})
    ```

    `default` is a string that stands in for an absent feature. `size` is the number of ids.
    """

    buckets: int = 0

    def __init__(self, buckets: int, shape: ShapeLike = (), *, default: Any = None) -> None:
        self._set(buckets=whole_number("buckets", buckets, 1, 2**63 - 1))
        super().__init__(shape, default=default)

    @property
    def size(self) -> int:
        return self.buckets

    def converter(self) -> native.Ids:
        return native.Ids(self.buckets, None)


class _Vocabulary:
    """One flat table, which workers share."""

    def __init__(self, words: native.Spans, file: str | None) -> None:
        if not 0 < len(words) <= MAX_WORDS:
            where = f" in {file!r}" if file else ""
            raise ValueError(f"a vocabulary has 1 to {MAX_WORDS:,} words, not {len(words)}{where}")
        table, repeated = native.vocabulary_table(words)
        if repeated >= 0:
            first = int(native.Ids(0, table).of(words.take(np.array([repeated])))[0])
            word = words[repeated].decode(errors="backslashreplace")
            if file:
                problem = f"lines {first + 1} and {repeated + 1} are both {word!r}; remove one"
                raise SchemaError.at(file, problem)
            raise ValueError(f"the vocabulary has {word!r} twice; give each word once")
        self.table, self.size = SharedArray(table), len(words)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Vocabulary) and self.table.digest == other.table.digest

    def __hash__(self) -> int:
        return hash(self.table.digest)

    def __repr__(self) -> str:
        return f"<{self.size:,} words, {self.table.digest}>"


@dataclass(frozen=True, init=False, repr=False)
class Lookup(StringIds):
    """Stored strings as int64 ids, as Keras's `StringLookup` gives them.

    ```python
    data = tb.TFRecordDataset("clicks.tfrecord", {"device": tb.Lookup(["phone", "tablet"])})
    ```

    Args:
        vocabulary: a list of `str` or `bytes`, or a UTF-8 file with a word on each line.
        oov: how many ids, from 0, unknown strings are hashed into. The words follow them. With 0,
            an unknown string is an error.
        default: a string that stands in for an absent feature.

    `size` is the number of ids.
    """

    vocabulary: Any = None
    oov: int = 1

    def __init__(
        self,
        vocabulary: str | os.PathLike[str] | Iterable[str | bytes],
        *,
        oov: int = 1,
        shape: ShapeLike = (),
        default: Any = None,
    ) -> None:
        oov = whole_number("oov", oov, 0, 2**62)
        if isinstance(vocabulary, str | os.PathLike):
            name = os.fspath(vocabulary)
            name = name if is_remote(name) else local_path(name)
            words, file = _lines(DataFile.named(name)), redacted(name)
        else:
            words, file = _listed(vocabulary, oov), None
        if oov and _UNKNOWN.encode() in words.take(np.arange(min(len(words), 2))).copies():
            raise ValueError(
                f"{file or 'the vocabulary'} starts with the entries that Keras adds, which would "
                f"move every id. Give a list in which {_UNKNOWN!r} stands first, oov={oov} times, "
                "or leave those entries out; a mask token is not supported"
            )
        self._set(vocabulary=_Vocabulary(words, file), oov=oov)
        super().__init__(shape, default=default)
        if self.default and self.converter().of(native.Spans.of([*self.default])).min() < 0:
            raise ValueError("with oov=0, the default must be in the vocabulary")

    @property
    def size(self) -> int:
        return int(self.oov + self.vocabulary.size)

    def converter(self) -> native.Ids:
        return native.Ids(self.oov, self.vocabulary.table.values)


def _listed(vocabulary: Any, oov: int) -> native.Spans:
    if isinstance(vocabulary, set | frozenset):
        raise TypeError("a set has no order, so its ids would change from run to run; sort it")
    words = vocabulary.tolist() if hasattr(vocabulary, "tolist") else [*vocabulary]
    if isinstance(vocabulary, dict) and [*vocabulary.values()] != [*range(oov, oov + len(words))]:
        raise ValueError(f"ids follow the words' order, from {oov}; give a list in that order")
    if all(word == _UNKNOWN for word in words[:oov]):  # as Keras's get_vocabulary() starts
        del words[:oov]
    if (spans := native.Spans.of_strings(words)) is None:
        raise TypeError("a vocabulary is a file's name, or a list of str or bytes")
    return spans


def _lines(file: DataFile) -> native.Spans:
    """With no Python string for each."""
    text = np.frombuffer(read_text(file).rstrip("\n").encode() + b"\n", np.uint8)
    bounds = np.concatenate([[0], np.flatnonzero(text == ord("\n")) + 1])
    if len(text) == 1:
        return native.Spans.of([])
    if (blank := np.diff(bounds) == 1).any():
        problem = (
            f"line {blank.argmax() + 1} is empty, which would move the ids after it; remove it"
        )
        raise SchemaError.at(file.name, problem)
    lines = native.Spans.cut(text, bounds).trimmed(0, 1)
    spread = lines.take(np.arange(1, len(lines), len(lines) // _LINES_LOOKED_AT + 1)).texts()
    if re.fullmatch(rb'[\[{]\s*(["\'].*)?', lines[0]) and text[-2] in b"]}":
        problem = "this seems to be JSON; load it, and give its words as a list"
        raise SchemaError.at(file.name, problem)
    if spread and all(map(_SECOND_COLUMN.fullmatch, spread)):
        problem = (
            f"its lines seem to have a second column, as in {spread[0]!r}; keep only the words, "
            "or if those are whole words, give them as a list"
        )
        raise SchemaError.at(file.name, problem)
    return lines
