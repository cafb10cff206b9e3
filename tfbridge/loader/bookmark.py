"""Where a Loader's next pass starts, and which position its state describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tfbridge.runtime.delivery import Note
from tfbridge.runtime.state import Position

# A loop that takes each of its batches from a new pass must not get the same one for ever.
_PEEKS_AT_A_LOADED_POSITION = 8


@dataclass
class Trail:
    """How far one pass has come."""

    start: Position
    reached: Position
    previous: Position  # one batch ago
    alone: bool  # whether each worker has an order of its own
    is_resumed: bool
    may_be_peek: bool  # until a second batch is asked for
    given: int = 0
    is_counted: bool = False  # among the epochs of the dataset's random stages
    is_read_ahead: bool = False  # by a thread that the Loader does not know
    # Waits to learn what the first step really was, if its batch came before the ranks had met.
    settle: Callable[[], Sequence[Note]] | None = None

    def advance(self, notes: Sequence[Note]) -> None:
        """Move past a delivered item, and the batches that went with its step."""
        self.previous = self.settled()
        self.reached = self._one_step_on(notes)
        self.given += 1

    def settled(self) -> Position:
        if self.settle and (notes := self.settle()):
            self.reached = self._one_step_on(notes)
        self.settle = None
        return self.reached

    def _one_step_on(self, notes: Sequence[Note]) -> Position:
        before = self.previous
        marks, next_worker = [*before.marks], before.next_worker
        for note in notes:
            if note.mark is not None:
                marks[note.worker * self.alone] = note.mark
                # Steps of a shared order go round the workers, however many there are on resuming.
                next_worker = note.worker + 1 if self.alone else note.mark[0][-1]
        return Position(before.epoch, marks, next_worker, before.steps + 1, notes[-1].in_tail)


class Bookmark:
    """Follows whichever came last: a batch from any open pass, a pass's end, or a new start."""

    def __init__(self, upcoming: Position) -> None:
        self.upcoming = upcoming
        self.latest: Trail | None = None
        self._newest: Trail | None = None  # the last to begin, unless a new start was chosen since
        self._is_loaded, self._peeks_left = False, 1

    def __getstate__(self) -> dict[str, object]:
        latest = self.latest and replace(self.latest, reached=self.latest.settled(), settle=None)
        return {**vars(self), "latest": latest, "_newest": None}

    def position(self, *, one_behind: bool) -> Position:
        if self.latest is None:
            return self.upcoming
        return self.latest.previous if one_behind else self.latest.settled()

    def load(self, position: Position) -> None:
        self.upcoming, self.latest, self._newest = position, None, None
        self._is_loaded = True
        self._peeks_left = _PEEKS_AT_A_LOADED_POSITION if position.marks else 1

    def choose(self, epoch: int, *, afresh: bool = False) -> None:
        """A position that is already in that epoch is kept, unless `afresh`."""
        self.give_back(self.kept_peek())
        if afresh or epoch != self.upcoming.epoch:
            self.upcoming, self._is_loaded = Position(epoch), False
        self.latest, self._newest, self._peeks_left = None, None, max(self._peeks_left, 1)

    def kept_peek(self) -> Trail | None:
        """A pass that has given one batch from a loaded position, and is still open."""
        trail = self._newest
        is_kept = trail and trail.may_be_peek and trail.given == 1 and trail.start.marks
        return trail if is_kept else None

    def begin(self, orders: int, *, alone: bool) -> Trail:
        """Begin a pass, with a mark for each order that its workers read."""
        start, self.upcoming = self.upcoming, Position(self.upcoming.epoch + 1)
        begun = replace(start, marks=start.marks or [()] * orders)
        trail = Trail(start, begun, begun, alone, self._is_loaded, self._peeks_left > 0)
        self.latest = self._newest = trail
        self._is_loaded, self._peeks_left = False, max(self._peeks_left - 1, 0)
        return trail

    def confirm(self, trail: Trail) -> None:
        """The pass is no peek."""
        trail.may_be_peek = False
        if trail is self._newest:
            self._peeks_left = 0

    def give_back(self, trail: Trail | None) -> None:
        """Undo a peek, unless something has happened since."""
        if trail and trail is self._newest:
            self.upcoming, self._is_loaded, self._newest = trail.start, trail.is_resumed, None
        if trail is self.latest:
            self.latest = None

    def end(self) -> None:
        self.latest = None
