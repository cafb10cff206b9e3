"""Columns of sound files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from tfbridge.audio import decoding
from tfbridge.audio.containers import BadSound
from tfbridge.columns.kinds import Column, FileBytes, Grouped
from tfbridge.columns.memory import Memory
from tfbridge.errors import RowError
from tfbridge.features import Audio
from tfbridge.order.refs import Integers
from tfbridge.ragged import Ragged


@dataclass(frozen=True, slots=True)
class Sounds(FileBytes):
    declared: Audio
    usual_rate: int | None = None  # of its dataset, if none is declared

    def headers(self) -> Iterator[tuple[bytes, decoding.Header]]:
        for row in range(len(self.files)):
            try:
                data, header = decoding.opened(self.files[row])
                decoding.check(header, self.declared, self.usual_rate)
            except BadSound as error:
                raise RowError(error.kind, row, str(error)) from None
            yield data, header

    def lengths(self) -> Integers:
        """From the headers alone."""
        return np.array([header.length(self.declared) for _, header in self.headers()], np.int64)

    def resolve(self, memory: Memory) -> Column:
        opened, declared = [*self.headers()], self.declared
        offsets = np.cumsum([0, *(header.length(declared) for _, header in opened)])
        values = memory.empty((int(offsets[-1]), declared.channels), np.float32)
        for row, (start, stop) in enumerate(pairwise(offsets.tolist())):
            try:
                decoding.decode(*opened[row], declared, values[start:stop])
            except BadSound as error:
                raise RowError(error.kind, row, str(error)) from None
        if declared.length is None:
            return Ragged(values, offsets)
        return values.reshape(len(opened), declared.length, declared.channels)


def sounds_in(column: Any) -> Sounds | None:
    while isinstance(column, Grouped):
        column = column.items
    return column if isinstance(column, Sounds) else None


def at_usual_rate(column: Any, rate: int) -> Any:
    """The same sounds, of which any at another rate is refused."""
    if isinstance(column, Grouped):
        return replace(column, items=at_usual_rate(column.items, rate))
    return replace(column, usual_rate=rate)
