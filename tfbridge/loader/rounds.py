"""One rank's side of the rounds in which ranks share out their batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tfbridge.columns.collate import example_of
from tfbridge.columns.tree import size_of
from tfbridge.errors import Error
from tfbridge.loader import dealing
from tfbridge.loader.channel import Channel, packed
from tfbridge.loader.dealing import Piece
from tfbridge.order.refs import Integers
from tfbridge.order.shares import Reader, lost_batches, lost_tail
from tfbridge.runtime.cursor import Position
from tfbridge.runtime.passes import Item
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.queries import finished
from tfbridge.runtime.takes import Outcome
from tfbridge.runtime.task import Unfinished


class Ballot(IntEnum):
    """What a rank may say in any round, in place of a count."""

    FAILED = -1
    LEFT = -2


class OtherRankError(Error):
    """Another rank has ended the rounds."""

    ballot = Ballot.FAILED


class Step(NamedTuple):
    item: Item
    used: int  # how many of this rank's own batches are past after it


class _Rows(NamedTuple):
    examples: list[Any]
    table: Integers


class Hand:
    """The batches that this rank has loaded and not yet given out."""

    def __init__(self, arrivals: Iterator[Item]) -> None:
        self._arrivals = arrivals
        self.batches: list[Item] = []
        self.outcome = Outcome()
        self._notes: list[list[Item]] = [[]]  # each batch's, after those of empty items before it

    def fill(self, depth: int) -> int:
        while len(self.batches) < depth and (item := next(self._arrivals, None)):
            self.outcome = self.outcome.merged(item.report.takes) if item.report else self.outcome
            self._notes[-1].append(item.without_value())
            if item.value is not None:
                self.batches.append(item)
                self._notes.append([])
        return min(len(self.batches), depth)

    def notes(self, count: int | None = None) -> list[Item]:
        return [note for notes in self._notes[:count] for note in notes]

    def discard(self, count: int) -> None:
        del self.batches[:count], self._notes[:count]


class Rounds:
    """Works out each step with the other ranks. Nothing leaves the hand, so it may be asked again.

    Where several processes have one shard, as with model parallelism, the first of each share
    among themselves, and so do the second.
    """

    def __init__(self, plan: Plan, reader: Reader, start: Position, hand: Hand) -> None:
        self._plan, self._reader, self._hand = plan, reader, hand
        self._is_fresh, self._in_tail = not (start.steps or any(start.cursors)), start.in_tail
        self.leaves_out = False

    def join(self, channel: Channel, process: int, processes: int) -> None:
        self._channel, self._process, self._processes = channel, process, processes
        self._team: list[int] = []
        self._depth = 2

    def note_step(self) -> None:
        self._is_fresh = self._in_tail = False

    def steps(self) -> list[Step]:
        """The next step, or the last two, or none at the end."""
        ranks, batch = self._reader.world_size, self._plan.traits.batch
        counts = self._at_hand = self._counts()
        total = sum(counts)
        if total >= 2 * ranks or total == ranks:
            return self._carried_out([dealing.whole_step(counts)], last=False)
        if total and batch and self._plan.can_regroup:
            own = [one.unfinished and len(one.unfinished.table) for one in self._hand.batches]
            left = self._swapped(dict.fromkeys(range(ranks), own))
            sizes = [left[rank] for rank in range(ranks)]
            is_split = batch.is_bucketed
            steps = (
                dealing.split_steps(sizes) if is_split else dealing.last_steps(sizes, batch.size)
            )
            if steps:
                return self._carried_out(steps[self._in_tail :], last=True)
        if 0 < total < ranks and self._is_fresh:
            raise Error(
                f"{total} items cannot give each of {ranks} ranks a step; use more data, or "
                ".shard(even=False) if ranks need not stay in step"
            )
        if total and not (self._plan.traits.shuffled or (batch and batch.drop_last)):
            raise (lost_batches if batch and batch.is_bucketed else lost_tail)(total % ranks, ranks)
        if total < ranks:
            return []
        return self._carried_out([dealing.whole_step(counts)], last=True, is_partial=True)

    def say(self, numbers: int | Mapping[int, int]) -> list[int]:
        """One round: a number for all, or one for each process. Returns what each said here."""
        about = self._reader.rank, *self._hand.outcome
        if isinstance(numbers, int):
            rows = self._channel.tell([[int(numbers), *about]] * self._processes)
        else:
            rows = self._channel.tell(
                [[numbers.get(to, 0), *about] for to in range(self._processes)]
            )
        said = [row[0] for row in rows]
        if isinstance(numbers, Ballot):
            return said
        if Ballot.FAILED in said:
            raise OtherRankError(
                "another rank failed while loading its data; its own error says why"
            )
        if Ballot.LEFT in said:
            error = OtherRankError(
                "another rank has left this pass, so they cannot stay in step. Leave it at the "
                "same step on all ranks, or use .shard(even=False)"
            )
            error.ballot = Ballot.LEFT
            raise error
        self._shards = [row[1] for row in rows]
        self._team = self._team or self._own_team()
        for row in rows:
            self._hand.outcome = self._hand.outcome.merged(Outcome(*row[2:]))
        return said

    def _own_team(self) -> list[int]:
        """The process that stands for each rank."""
        holders: list[list[int]] = [
            [] for _ in range(max(*self._shards, self._reader.world_size - 1) + 1)
        ]
        for process, shard in enumerate(self._shards):
            holders[shard].append(process)
        if len(holders) != self._reader.world_size or len({*map(len, holders)}) > 1:
            raise Error(
                f"the process group's ranks have the shards {self._shards}, and not each of "
                f"{self._reader.world_size} equally often. Give tb.Loader the group= that shares "
                "the data, or use .shard(even=False)"
            )
        replica = holders[self._reader.rank].index(self._process)
        return [processes[replica] for processes in holders]

    def _counts(self) -> list[int]:
        while True:
            said = self.say(self._hand.fill(self._depth))
            counts = [said[process] for process in self._team]
            if said != [counts[shard] for shard in self._shards]:
                raise Error(
                    "processes with the same shard have different numbers of batches; give them "
                    "the same data and functions, or give tb.Loader the group= that shares the data"
                )
            depth, self._depth = self._depth, dealing.depth_needed(counts, self._depth)
            if depth == self._depth:
                return counts

    def _swapped(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """Send values to ranks, and return those that ranks sent here."""
        parcels = {self._team[rank]: packed(value) for rank, value in values.items()}
        sizes = self.say({process: len(parcel) for process, parcel in parcels.items()})
        arrived = self._channel.swap(parcels, sizes)
        return {self._shards[process]: value for process, value in arrived.items()}

    def _carried_out(
        self, steps: Sequence[dealing.Step], *, last: bool, is_partial: bool = False
    ) -> list[Step]:
        own, batches = self._reader.rank, self._hand.batches
        outgoing: defaultdict[int, dict[Piece, Any]] = defaultdict(dict)
        given_out, any_moves = [0] * len(self._team), False
        for step in steps:
            for rank, pieces in enumerate(step):
                for piece in pieces:
                    any_moves |= piece.rank != rank
                    given_out[piece.rank] = max(given_out[piece.rank], piece.place + 1)
                    if piece.rank == own:
                        outgoing[rank][piece] = _content(batches[piece.place], piece.rows)
        contents = outgoing.pop(own, {})
        if any_moves:
            for arrived in self._swapped(outgoing).values():
                contents |= arrived
        items = [self._assembled([contents[one] for one in step[own]]) for step in steps]
        if last:
            self.leaves_out = given_out[own] < len(batches) and is_partial
            given_out = self._at_hand
        *earlier, final = items
        in_tail = [one._replace(in_tail=True, given_out=[0] * len(given_out)) for one in earlier]
        return [
            *(Step(one, 0) for one in in_tail),
            Step(final._replace(given_out=given_out), given_out[own]),
        ]

    def _assembled(self, contents: Sequence[Item | _Rows]) -> Item:
        if isinstance(contents[0], Item):
            return contents[0]
        parts = [part for part in contents if isinstance(part, _Rows)]
        examples = [row for part in parts for row in part.examples]
        table = np.concatenate([part.table for part in parts])
        value = finished(self._plan, self._reader, Unfinished(examples, table))
        return Item(value, examples=len(table), size=size_of(value))


def bare(item: Item) -> Item:
    """A batch without what ties it to its reader."""
    return Item(item.value, examples=item.examples, size=item.size)


def _content(item: Item, rows: range | None) -> Item | _Rows:
    if rows is None:
        return bare(item)
    assert item.unfinished is not None
    batch, table = item.unfinished
    return _Rows([example_of(batch, row) for row in rows], table[rows.start : rows.stop])
