"""Where a Loader's next pass starts, and which position its state describes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tfbridge.runtime.delivery import Note
from tfbridge.runtime.state import Position


@dataclass(eq=False)
class Trail:
    """How far one pass has come."""

    start: Position
    reached: Position
    previous: Position  # one batch ago
    given: int = 0
    is_cancelled: bool = False


class Bookmark:
    """Follows the pass that gave the last batch. Several may be open, as when a loop peeks."""

    def __init__(self, epoch: int) -> None:
        self.upcoming = Position(epoch)
        self.latest: Trail | None = None  # None between passes
        self._open: list[Trail] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": []}

    @property
    def is_in_pass(self) -> bool:
        return self.latest in self._open

    def position(self, *, one_behind: bool) -> Position:
        if self.latest is None:
            return self.upcoming
        return self.latest.previous if one_behind else self.latest.reached

    def restart_at(self, position: Position) -> None:
        self.upcoming = position
        if not self.is_in_pass:
            self.latest = None

    def cancel_passes(self) -> None:
        """None of them will move the position again."""
        for trail in self._open:
            trail.is_cancelled = True
        self._open = []

    @contextmanager
    def following(self, orders: int) -> Iterator[Trail]:
        """Begin a pass, with a mark for each order that its workers read."""
        start, self.upcoming = self.upcoming, Position(self.upcoming.epoch + 1)
        begun = replace(start, marks=start.marks or [()] * orders)
        self.latest = trail = Trail(start, begun, begun)
        self._open.append(trail)
        try:
            yield trail
            if not trail.is_cancelled:
                self.latest = None
        finally:
            self._open = [other for other in self._open if other is not trail]
            # Of two unfinished passes, the shorter was the peek.
            if self.latest is trail and self._open:
                self.latest = max([*self._open, trail], key=lambda one: one.given)

    def advance(self, trail: Trail, note: Note, *, alone: bool) -> None:
        """Move past a delivered item. Workers that are `alone` have an order each."""
        assert note.mark is not None
        marks = [*trail.reached.marks]
        marks[note.worker * alone] = note.mark
        # Steps of a shared order go round the workers, however many there are on resuming.
        next_worker = note.worker + 1 if alone else note.mark[0][-1]
        trail.previous = trail.reached
        trail.reached = Position(trail.start.epoch, marks, next_worker)
        trail.given += 1
        self.latest = trail
