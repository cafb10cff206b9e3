"""Where a Loader's next pass starts, and which position its state describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import add

from tfbridge.runtime.cursor import Position
from tfbridge.runtime.passes import Item

# A loop that takes each of its batches from a new pass must not get the same one for ever.
_PEEKS_AT_A_LOADED_POSITION = 8


@dataclass
class Progress:
    """How far one pass has come."""

    start: Position
    reached: Position
    previous: Position  # one batch ago
    independent: bool  # whether each worker has an order of its own
    is_resumed: bool
    may_be_peek: bool  # until a second batch is asked for
    given: int = 0
    is_counted: bool = False  # among the epochs of the dataset's random stages
    is_read_ahead: bool = False  # by a thread that the Loader does not know
    # Waits to learn what the first step really was, if its batch came before the ranks had met.
    settle: Callable[[], Sequence[Item]] | None = None

    def advance(self, notes: Sequence[Item]) -> None:
        """Move past a delivered item, and the batches that went with its step."""
        self.previous = self.settled()
        self.reached = self._one_step_on(notes)
        self.given += 1

    def settled(self) -> Position:
        if self.settle and (notes := self.settle()):
            self.reached = self._one_step_on(notes)
        self.settle = None
        return self.reached

    def _one_step_on(self, notes: Sequence[Item]) -> Position:
        before = self.previous
        cursors, next_worker = [*before.cursors], before.next_worker
        for note in notes:
            if note.cursor is not None:
                cursors[note.worker * self.independent] = note.cursor
                # Steps of a shared order go round the workers, however many there are on resuming.
                next_worker = note.worker + 1 if self.independent else note.cursor.step
        last = notes[-1]
        earlier = before.given_out or [0] * len(last.given_out) * (
            not before.steps and not any(before.cursors)
        )
        given_out = [*map(add, earlier, last.given_out)]
        replay = 0 if any(note.cursor for note in notes) else before.replay
        steps = before.steps + 1
        return Position(before.epoch, cursors, next_worker, steps, last.in_tail, given_out, replay)


class Positions:
    """Follows whichever came last: a batch from any open pass, a pass's end, or a new start."""

    def __init__(self, upcoming: Position) -> None:
        self.upcoming = upcoming
        self.latest: Progress | None = None
        # The last to begin, unless a new start was chosen since.
        self._newest: Progress | None = None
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
        self._peeks_left = _PEEKS_AT_A_LOADED_POSITION if position.cursors else 1

    def choose(self, epoch: int, *, afresh: bool = False) -> None:
        """A position that is already in that epoch is kept, unless `afresh`."""
        self.give_back(self.kept_peek())
        if afresh or epoch != self.upcoming.epoch:
            self.upcoming, self._is_loaded = Position(epoch), False
        self.latest, self._newest, self._peeks_left = None, None, max(self._peeks_left, 1)

    def kept_peek(self) -> Progress | None:
        """A pass that has given one batch from a loaded position, and is still open."""
        progress = self._newest
        is_kept = (
            progress and progress.may_be_peek and progress.given == 1 and progress.start.cursors
        )
        return progress if is_kept else None

    def begin(self, orders: int, *, independent: bool) -> Progress:
        """Begin a pass, with a cursor for each order that its workers read."""
        start, self.upcoming = self.upcoming, Position(self.upcoming.epoch + 1)
        begun = replace(start, cursors=start.cursors or [None] * orders)
        progress = Progress(start, begun, begun, independent, self._is_loaded, self._peeks_left > 0)
        self.latest = self._newest = progress
        self._is_loaded, self._peeks_left = False, max(self._peeks_left - 1, 0)
        return progress

    def confirm(self, progress: Progress) -> None:
        """The pass is no peek."""
        progress.may_be_peek = False
        if progress is self._newest:
            self._peeks_left = 0

    def give_back(self, progress: Progress | None) -> None:
        """Undo a peek, unless something has happened since."""
        if progress and progress is self._newest:
            self.upcoming, self._is_loaded, self._newest = progress.start, progress.is_resumed, None
        if progress is self.latest:
            self.latest = None

    def end(self) -> None:
        self.latest = None
