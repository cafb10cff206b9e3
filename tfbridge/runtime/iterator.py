"""What iterating a dataset gives."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch.utils.data import get_worker_info

from tfbridge.errors import Error
from tfbridge.forks import Owner
from tfbridge.ipc.segments import SharedMemory
from tfbridge.ipc.sending import for_dataloader
from tfbridge.order.shares import Reader
from tfbridge.runtime import nesting
from tfbridge.runtime.cursor import Cursor, Position
from tfbridge.runtime.epochs import Epochs
from tfbridge.runtime.handshake import Handshake
from tfbridge.runtime.passes import ReaderPass
from tfbridge.runtime.peers import Peers, peers_of_pass
from tfbridge.runtime.placement import Rank
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.queries import Length
from tfbridge.runtime.state import States
from tfbridge.runtime.takes import Outcome


def cannot_vote(reason: str) -> Error:
    return Error(
        "this dataset's counts are unknown, so ranks would take different numbers of steps and "
        f"hang DDP: {reason}. If ranks need not stay in step, use .shard(even=False)"
    )


@dataclass
class _Progress:
    """What must outlive a pass that is dropped."""

    epochs: Epochs
    rank: Rank
    start: Position
    is_first: bool  # only then can it be a peek
    is_resumed: bool
    handshake: Handshake | None = None
    given: int = 0
    is_recorded: bool = False
    end_pass: Callable[[], None] | None = None

    def record(self) -> None:
        if not self.is_recorded:
            self.is_recorded = True
            self.epochs.lineage.record(self.rank, self.start.epoch, resumed=self.is_resumed)

    def leave(self) -> None:
        if self.end_pass:
            self.end_pass()
        if self.handshake:
            self.handshake.leave(self.given)
        if self.given == 1 and not self.is_recorded:
            self.epochs.give_back(self.start)


class DatasetIterator:
    """One reader's pass. It speaks `StatefulDataLoader`'s protocol.

    Nothing starts before the first read, where a failure is an error and does not kill a worker.
    """

    def __init__(
        self,
        plan: Plan,
        find_reader: Callable[[], Reader],
        epochs: Epochs,
        peers: Peers | None,
        length: Length | None,
    ) -> None:
        self._plan, self._find_reader, self._epochs = plan, find_reader, epochs
        self._inherited_peers, self._length = peers, length
        self._states = States(plan)
        self._in_worker = get_worker_info() is not None
        self._loaded: Position | None = None
        self._progress: _Progress | None = None
        self._cursor: Cursor | None = None
        self._items: ReaderPass | None = None
        self._leave: Callable[[], object] = tuple
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        items, progress = self._items or self._start(), self._begin()
        self._owner.check()
        try:
            if progress.given >= self._due:
                self._check(progress)
            for item in items:
                self._cursor = item.cursor
                if items.takes.outcome != self._outcome:
                    self._compare_takes(items.takes.outcome)
                if item.value is not None:
                    if progress.handshake and progress.given and self._is_last(item.cursor):
                        progress.handshake.end(progress.given)
                    progress.given += 1
                    return (
                        for_dataloader(item.value, self._is_ours, self._is_batched)
                        if self._is_sent
                        else item.value
                    )
            self._end(progress, items)
        except BaseException:
            progress.record()
            self.close()
            raise
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Stop the threads and close the files now, rather than when the iterator is dropped."""
        self._closed = True
        if self._items:
            self._items.close()
        self._leave()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item that this iterator gave."""
        reader = self._find_reader()
        # A worker reads ahead at once, so its pass has as good as begun.
        if self._progress or self._loaded or self._in_worker:
            position = Position(self._begin().start.epoch, [self._cursor])
        else:
            upcoming = self._epochs.upcoming(Rank(reader.rank, reader.world_size))
            position = Position(upcoming.epoch, upcoming.cursors or [None])
        return self._states.save(position, reader)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position. The dataset's next pass is the epoch after it."""
        self._states = States(self._plan)
        position, reader = self._states.load(state), self._find_reader()
        elastic = reader.workers == state["sharing"]["workers"] == 1
        self._states.check_sharing(state, reader, elastic=elastic)
        self.close()
        self._loaded, self._progress = position, None
        self._items, self._closed = None, False
        self._epochs.resume_at(position.epoch + 1)

    def _begin(self) -> _Progress:
        if self._progress is None:
            reader = self._find_reader()
            rank, loaded = Rank(reader.rank, reader.world_size), self._loaded
            start, is_first = (loaded, not self._in_worker) if loaded else self._epochs.begin(rank)
            self._progress = _Progress(self._epochs, rank, start, is_first, loaded is not None)
            (self._cursor,) = start.cursors or [None]
        return self._progress

    def _start(self) -> ReaderPass:
        plan, reader = self._plan, self._find_reader()
        if plan.needs_vote(reader) and not plan.traits.endless:
            raise cannot_vote("use tb.Loader, under which they share their batches out")
        progress, self._reader = self._begin(), reader
        if not progress.is_first:
            progress.record()
        if not reader.worker and (peers := peers_of_pass(plan, None, self._inherited_peers)):
            independent, random = plan.is_independent(reader), self._epochs.lineage.is_random
            progress.handshake = Handshake(
                peers, plan, progress.start, independent=independent, random=random
            )
        self._owner, self._due = Owner(), 1 - self._in_worker
        self._is_sent = nesting.own_worker() is not None
        self._is_ours = not any(node.runs_users_code for node in self._plan.root.walk())
        self._is_batched = plan.traits.batch is not None
        memory = SharedMemory() if self._is_sent else None
        self._items = ReaderPass(plan, reader, progress.start.epoch, self._cursor, memory)
        self._outcome = Outcome()
        if plan.length_varies:
            progress.end_pass = self._epochs.open_pass(progress.start.epoch)
        self._leave = weakref.finalize(self, progress.leave)
        return self._items

    def _check(self, progress: _Progress) -> None:
        progress.record()
        self._due = max(2 * progress.given, 1) if progress.handshake else sys.maxsize
        if progress.handshake:
            progress.handshake.check(progress.given)

    def _is_last(self, cursor: Cursor | None) -> bool:
        """A loop that knows the length may never ask for the end."""
        length = self._length and self._length.at(self._begin().start.epoch)
        if length is None or cursor is None:
            return False
        return 0 <= length - cursor.step < self._reader.workers

    def _compare_takes(self, outcome: Outcome) -> None:
        self._outcome, reader = outcome, self._reader
        if reader.world_size > 1:
            outcome.check_unshared()
        elif any(outcome):
            self._epochs.pooled(self._begin().start.epoch, reader.workers, outcome)

    def _end(self, progress: _Progress, items: ReaderPass) -> None:
        progress.record()
        self._compare_takes(items.takes.outcome)
        if self._plan.needs_vote(self._reader) and self._reader.workers == 1:
            raise cannot_vote("this rank's share is empty, and only tb.Loader can make up for it")
        if progress.handshake:
            progress.handshake.end(progress.given)
