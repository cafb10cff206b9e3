"""The arithmetic of sharing records among ranks and workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tfbridge.errors import Error

# The length of an endless order: beyond any real one, and still an integer to compute with.
ENDLESS = 1 << 200


@dataclass(frozen=True)
class Reader:
    """One worker of one rank."""

    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def index(self) -> int:
        return self.rank * self.workers + self.worker

    @property
    def count(self) -> int:
        return self.world_size * self.workers


def even_part(total: int, parts: int, index: int) -> tuple[int, int]:
    """The start and size of one of `parts` nearly equal parts."""
    size, spare = divmod(total, parts)
    return size * index + min(index, spare), size + (index < spare)


@dataclass(frozen=True)
class Part:
    """What `skip` and `take` leave: positions from `start` up to `stop`."""

    start: int = 0
    stop: int = ENDLESS**2

    def then(self, later: Part) -> Part:
        start = min(self.start + later.start, self.stop)
        return Part(start, min(self.start + later.stop, self.stop))

    def divided(self, index: int, readers: int) -> Part:
        """One reader's part of this, where readers cannot know each other's counts."""
        return Part(*(even_part(edge, readers, index)[1] for edge in (self.start, self.stop)))

    def clip(self, length: int) -> tuple[int, int]:
        """The start and size of this part of an order of some length."""
        start = min(self.start, length)
        return start, min(self.stop, length) - start


WHOLE = Part()


@dataclass(frozen=True)
class Share:
    """How much of an order is one reader's, when each reader takes its own run of the files.

    `among(n)` is how many of the first n records go to earlier readers, and how many to this one.
    Each stage passes its share on to its input, and at the files the two numbers are the run's
    start and length. So every reader ends up with just the records that its batches need.
    """

    reader: Reader
    among: Callable[[int], tuple[int, int]]

    @staticmethod
    def even(reader: Reader) -> Share:
        return Share(reader, lambda count: even_part(count, reader.count, reader.index))

    def after(self, start: int) -> Share:
        """The share of what follows the first `start` records."""
        ahead, own = self.among(start)

        def among(count: int) -> tuple[int, int]:
            all_ahead, all_own = self.among(start + count)
            return all_ahead - ahead, all_own - own

        return Share(self.reader, among)

    def then(self, length: int, rest: Share) -> Share:
        """This share for `length` records, and `rest` from there on."""

        def among(count: int) -> tuple[int, int]:
            first, second = self.among(min(count, length)), rest.among(max(count - length, 0))
            return first[0] + second[0], first[1] + second[1]

        return Share(self.reader, among)


def lost_tail(records: int, ranks: int) -> Error:
    return Error(
        f"{ranks} ranks cannot share the last {records} of these records one at a time, and "
        "without a shuffle the same ones would be left out in every epoch. Use batches of 2 or "
        "more; or .shard(even=False) if ranks need not stay in step, as in evaluation; or "
        ".batch(1, drop_last=True) to leave them out"
    )


def lost_batches(batches: int, ranks: int) -> Error:
    return Error(
        f"bucket's last batches cannot be split to give each of {ranks} ranks one, and without a "
        f"shuffle much the same {batches} would be left out in every epoch. Allow larger "
        "batches; or use .shard(even=False) if ranks need not stay in step, as in evaluation"
    )


@dataclass(frozen=True)
class Schedule:
    """Cuts an order into steps, and a step into one batch for each rank."""

    reader: Reader
    batch_size: int = 1
    drop_last: bool = False
    even: bool = True

    @property
    def full_step(self) -> int:
        return self.reader.world_size * self.batch_size

    @property
    def lookahead(self) -> int:
        """With at least this many records left, the next step is a full one."""
        return self.full_step + (self.reader.world_size if self.reader.world_size > 1 else 0)

    def check_enough(self, records: int) -> None:
        ranks = self.reader.world_size
        if self.even and ranks > 1 and records < ranks:
            raise Error(
                f"{records} records cannot give each of {ranks} ranks a step; use more data, or "
                ".shard(even=False) if ranks need not stay in step"
            )

    def check_tail(self, records: int, used: int, steps: int) -> None:
        """With batches of one, refuse to come to the end of `records` and leave some out."""
        self.check_enough(records)
        ranks = self.reader.world_size
        if (left := max(records - used, 0) % ranks) and steps > records // ranks:
            raise lost_tail(left, ranks)

    def step_size(self, left: int) -> int:
        """How many records the next step takes over all ranks; 0 ends the pass."""
        ranks, full = self.reader.world_size, self.full_step
        if left >= full:
            too_few_after = 0 < left - full < ranks
            can_shrink = self.batch_size > 1 and not self.drop_last
            return (left + 1) // 2 if too_few_after and can_shrink else full
        if self.drop_last:
            return 0 if self.even else left - left % self.batch_size
        return 0 if self.even and left < ranks else left

    def own_batch(self, step_size: int) -> tuple[int, int]:
        """The start and size of this rank's part of a step."""
        unit = self.batch_size if self.drop_last else 1
        start, size = even_part(step_size // unit, self.reader.world_size, self.reader.rank)
        return start * unit, size * unit

    def _step_sizes(self, records: int) -> tuple[int, list[int]]:
        """A number of full steps, and the sizes of the few steps after them."""
        full = max(records // self.full_step - 1, 0)
        left, tail = records - full * self.full_step, []
        while size := self.step_size(left):
            tail.append(size)
            left -= size
        return full, tail

    def full_steps(self, records: int) -> int:
        """How many steps are sure to be full ones."""
        return self._step_sizes(records)[0]

    def delivered(self, records: int, steps: int = ENDLESS**2) -> int:
        """How many of the records some rank receives, in the first `steps`."""
        full, tail = self._step_sizes(records)
        return min(full, steps) * self.full_step + sum(tail[: max(steps - full, 0)])

    def steps(self, records: int) -> int:
        """How many batches this rank receives."""
        self.check_enough(records)
        full, tail = self._step_sizes(records)
        return full + sum(self.own_batch(size)[1] > 0 for size in tail)

    def share(self, records: int, first_worker: int = 0) -> Share:
        """This reader's share, when the rank's steps go round its workers from `first_worker`."""
        reader, (full, tail) = self.reader, self._step_sizes(records)

        def among(count: int) -> tuple[int, int]:
            whole = min(count // self.full_step, full)
            # Worker w has step j if j + first_worker is w, modulo the number of workers.
            until = even_part(first_worker + whole, reader.workers, reader.worker)
            before = even_part(first_worker, reader.workers, reader.worker)
            ahead = (whole * reader.rank + until[0] - before[0]) * self.batch_size
            own = (until[1] - before[1]) * self.batch_size
            count -= whole * self.full_step
            for step, size in enumerate(tail if whole == full else [self.full_step], whole):
                start, length = self.own_batch(size)
                reached = min(max(count - start, 0), length)
                worker = (first_worker + step) % reader.workers
                ahead += min(max(count, 0), start) + reached * (worker < reader.worker)
                own += reached * (worker == reader.worker)
                count -= size
            return ahead, own

        # Records that no step takes are spread too, so that a shuffle varies which they are.
        return Share(reader, among).then(self.delivered(records), Share.even(reader))
