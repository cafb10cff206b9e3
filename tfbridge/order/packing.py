"""Which piece of which document goes into which row, from the documents' lengths alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbridge import native
from tfbridge.order.refs import Integers, ascending, numbered_within

STRETCH = 8192
"""How many documents are planned together."""


class Pieces(NamedTuple):
    """Row i holds the pieces from `bounds[i]` to `bounds[i + 1]`, end to end. None is empty."""

    document: Integers
    start: Integers  # in its document
    length: Integers
    bounds: Integers

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    def places(self, row_length: int) -> Integers:
        """Where each starts, were the rows laid end to end."""
        before = np.cumsum(self.length) - self.length
        shifts = np.arange(self.rows) * row_length - before[self.bounds[:-1]]
        places: Integers = before + shifts.repeat(np.diff(self.bounds))
        return places


class Packing(NamedTuple):
    """Some rows, and the first token that is in none of them."""

    pieces: Pieces
    next_document: int
    next_token: int


@dataclass(frozen=True)
class Packer:
    length: int
    method: str
    overlong: str

    @property
    def refuses_overlong(self) -> bool:
        return self.method == "best_fit" and self.overlong == "raise"

    def is_refused(self, lengths: Integers) -> np.ndarray:
        return (lengths > self.length) & self.refuses_overlong

    def plan(self, lengths: Integers, first_token: int, most: int, *, is_last: bool) -> Packing:
        """Rows for one or more documents, from a token of the first on, with about `most` tokens
        at most. Unless no document follows these, `concat` leaves what does not fill a row."""
        if self.method == "concat":
            return self._joined(lengths, first_token, most, is_last)
        if self.overlong == "truncate":
            lengths = lengths.clip(max=self.length)
        return self._fitted(lengths[: np.searchsorted(np.cumsum(lengths), most) + 1])

    def _joined(self, lengths: Integers, first_token: int, most: int, is_last: bool) -> Packing:
        size, ends = self.length, np.cumsum(lengths) - first_token
        begins, total = ends - lengths, int(ends[-1])
        rows = min(-(-total // size) if is_last else total // size, most // size + 1)
        stop = min(total, rows * size)
        low, high = begins.clip(0, stop), ends.clip(0, stop)
        document, turn = numbered_within(
            np.where(high > low, (high - 1) // size - low // size + 1, 0)
        )
        row = low[document] // size + turn
        start = np.maximum(low[document], row * size)
        length = np.minimum(high[document], (row + 1) * size) - start
        bounds = np.searchsorted(row, np.arange(rows + 1))
        done = int(np.searchsorted(ends, stop, side="right"))
        token = stop - int(begins[done]) if done < len(lengths) else 0
        return Packing(Pieces(document, start - begins[document], length, bounds), done, token)

    def _fitted(self, lengths: Integers) -> Packing:
        document, turn = numbered_within(-(-lengths // self.length))
        start = turn * self.length
        length = np.minimum(lengths[document] - start, self.length)
        longest_first = ascending(self.length - length)
        # A row takes the place of its longest piece, so the order says nothing of their lengths.
        row = np.empty_like(document)
        row[longest_first] = longest_first[native.best_fit(length[longest_first], self.length)]
        order = ascending(row)
        bounds = np.append(np.flatnonzero(np.diff(row[order], prepend=-1)), len(row))
        return Packing(
            Pieces(document[order], start[order], length[order], bounds), len(lengths), 0
        )
