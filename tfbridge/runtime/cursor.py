"""Where a reader is in its pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Cursor(NamedTuple):
    """Just after one item. Cursors are stored in checkpoints, so their meaning must not change."""

    # What each stage has counted, from the last one down to `batch`; then this rank's steps.
    counts: tuple[int, ...]
    # What the stage that begins the order must remember. Each such stage has a type for it.
    origin: Any = ()

    @staticmethod
    def of(stored: Sequence[Any] | None) -> Cursor | None:
        """None is the start."""
        return Cursor(tuple(stored[0]), stored[1]) if stored else None

    @property
    def step(self) -> int:
        return self.counts[-1]


def stored(value: Any) -> Any:
    """Cursors as nothing but lists, numbers and strings."""
    if value is None or isinstance(value, tuple | list):
        return [*map(stored, value or ())]
    return value


@dataclass
class Position:
    """Just after the last item that a rank delivered. With no cursors, the start of `epoch`."""

    epoch: int
    # One if readers share an order; one for each worker if they are independent.
    cursors: list[Cursor | None] = field(default_factory=list)
    next_worker: int = 0
    steps: int = 0  # that this rank has taken in the epoch; 0 if that is not known
    # Whether the first of the two last steps, into which ranks have regrouped their rows, is past.
    in_tail: bool = False
    # Where ranks vote: how many of each one's own batches are past, if that is known.
    given_out: list[int] = field(default_factory=list)
    replay: int = 0  # this rank's batches after the cursors that are past already

    @staticmethod
    def of(fields: Any) -> Position:
        cursors = [*map(Cursor.of, fields["cursors"])]
        rest = (fields[name] for name in ("next_worker", "steps", "in_tail", "given_out", "replay"))
        return Position(fields["epoch"], cursors, *rest)

    def stored(self) -> dict[str, Any]:
        return {**vars(self), "cursors": stored(self.cursors)}
