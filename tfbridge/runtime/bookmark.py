"""Where a Loader's next pass starts, and which position its state describes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tfbridge.runtime.delivery import Note
from tfbridge.runtime.state import Position


@dataclass
class Trail:
    """How far one pass has come."""

    start: Position
    reached: Position
    previous: Position  # one batch ago
    given: int = 0


class Bookmark:
    """Follows whichever came last: a batch from any open pass, a pass's end, or a new start."""

    def __init__(self, epoch: int) -> None:
        self.upcoming = Position(epoch)
        self.latest: Trail | None = None

    def position(self, *, one_behind: bool) -> Position:
        if self.latest is None:
            return self.upcoming
        return self.latest.previous if one_behind else self.latest.reached

    def restart_at(self, position: Position) -> None:
        self.upcoming, self.latest = position, None

    def choose(self, epoch: int) -> None:
        """A position that is already in that epoch is kept."""
        self.restart_at(self.upcoming if epoch == self.upcoming.epoch else Position(epoch))

    def begin(self, orders: int) -> Trail:
        """Begin a pass, with a mark for each order that its workers read."""
        start, self.upcoming = self.upcoming, Position(self.upcoming.epoch + 1)
        begun = replace(start, marks=start.marks or [()] * orders)
        self.latest = Trail(start, begun, begun)
        return self.latest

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

    def end(self) -> None:
        self.latest = None
