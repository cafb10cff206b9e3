"""Follows Lightning's epochs, which it does not always name truly or in time.

- With no length, it reads a batch before it names the epoch, and stays one batch ahead.
- With `max_steps`, a checkpoint from an epoch's end resumes with what is left of that epoch, even
  if that is nothing, under the next number. Its numbers are one too high from then on.
- With several loaders it starts the shorter ones again, and ends an epoch of unknown length once
  each has ended. Its checkpoints forget which have.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from tfbridge.errors import Error

_FRAMES_SEARCHED = 8


class Outlook(NamedTuple):
    """What Lightning will do next."""

    epoch: int
    finishes_previous: bool  # the number is new, but its count of batches goes on
    none_left: bool


def outlook() -> Outlook | None:
    """None unless Lightning is calling, to set up its training loaders."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_code.co_qualname == "_FitLoop.setup_data":
            loop = frame.f_locals["self"]
            epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
            if epochs.processed < epochs.started:
                return Outlook(epochs.processed + batches.is_last_batch, False, False)
            goes_on = loop.restarting and loop.is_resuming and batches.current.ready > 0
            return Outlook(epochs.processed, goes_on, batches.is_last_batch)
        frame = frame.f_back
    return None


@dataclass
class Trainer:
    """Turns Lightning's numbers into a Loader's epochs."""

    named: int | None = None
    shift: int = 0  # how many epochs it has counted twice
    has_ended: bool = False  # whether a pass has ended in the named epoch
    is_read_ahead: bool = False
    _outlook: Outlook | None = None
    _is_resuming: bool = False
    _is_named_early: bool = False
    _may_be_empty: bool = False
    _ends_owed: int = 0

    def saved(self) -> dict[str, Any]:
        shift = self.shift + self._may_be_empty  # it saves only after a batch or a whole epoch
        return {"named": self.named, "shift": shift, "has_ended": self.has_ended}

    @staticmethod
    def loaded(saved: Mapping[str, Any] | None, epoch: int) -> Trainer:
        """`epoch` is the state's own, for one that was saved with no trainer."""
        return Trainer(**saved or {"named": epoch}, _is_resuming=True)

    def expect(self, upcoming: Outlook) -> None:
        if not self._is_named_early:  # a shorter loader may start again before the name comes
            self._outlook = upcoming

    def announce(self, named: int) -> int | None:
        """The epoch to start, or None to go on as things are."""
        was_named_early, self._is_named_early = self._is_named_early, False
        if not was_named_early:
            return self._name(named, is_sized=True)
        if self.named is not None and named > self.named:
            raise Error(
                f"epoch {named} was chosen after epoch {self.named} had begun. Give this loader a "
                "length through Trainer(limit_train_batches=)"
            )
        return None

    def before_reading(self) -> int | None:
        """As `announce`, for a pass that is read before its epoch has been named."""
        if self._outlook is None:
            return None
        self._is_named_early = self.is_read_ahead = True
        return self._name(self._outlook.epoch, is_sized=False)

    def ends_at_once(self) -> bool:
        """Whether this pass should give nothing, to end what Lightning thinks is still going on."""
        self._ends_owed -= 1
        return self._ends_owed >= 0

    def note_reading(self) -> None:
        """Lightning has asked for a pass's second batch."""
        self._may_be_empty = False

    def _name(self, named: int, *, is_sized: bool) -> int | None:
        was_resuming, self._is_resuming = self._is_resuming, False
        upcoming, self._outlook = self._outlook, None
        finishes = was_resuming and upcoming is not None and upcoming.finishes_previous
        none_left = finishes and upcoming is not None and upcoming.none_left
        is_next = named - 1 == self.named
        if was_resuming and (named == self.named or (finishes and is_next and not none_left)):
            self.shift += is_next
            self.named, self._ends_owed = named, self.has_ended
            return None
        self.shift += self._may_be_empty and is_next
        self.named, self.has_ended, self._may_be_empty = named, False, none_left
        self._ends_owed = sys.maxsize if none_left and is_sized else 0
        return max(named - self.shift, 0)
