"""`take` and `skip`, of records or of steps. They never make a split that leaks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tfbridge.columns.memory import Array
from tfbridge.errors import Error, whole_number
from tfbridge.order.files import FileShuffle
from tfbridge.order.refs import BlockReader, Blocks, Integers
from tfbridge.order.shares import ENDLESS, WHOLE, Part, Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Counts, Fact, Node, Step, Traits
from tfbridge.runtime.plan import Sharing
from tfbridge.runtime.takes import Settle

_STEPS_WALKED = 256  # passing over more by arithmetic is worth counting every file


class Slice(Node):
    """`kind` is "take" or "skip". Its count is the steps that it has read."""

    name = "slice"
    _settle: Settle | None = None

    def __init__(self, input: Node, kind: str, count: int) -> None:
        traits, self._kind, self._siblings = input.traits, kind, input.cuts
        self._records = 0  # where it cuts, in one rank's records
        if count == -1:
            self._part = WHOLE if kind == "take" else Part(stop=0)
        else:
            count = whole_number("n", count)
            self._part = Part(stop=count) if kind == "take" else Part(start=count)
            self._records = count * (traits.batch.size if traits.batch else 1)
        if self._records:
            self._check_order(traits)
            self._siblings.add((kind, self._records))
        super().__init__(input)

    def own_traits(self) -> Traits:
        traits, ends = self.input.traits, self._part.stop < ENDLESS
        return replace(
            traits,
            endless=traits.endless and not ends,
            sliced=True,
            rows_vary=traits.rows_vary or bool(traits.reordered_by),
            count_varies=traits.count_varies and not traits.endless,
        )

    def describe(self) -> list[str]:
        part = self._part
        return [f"take({part.stop})" if part.stop < ENDLESS else f"skip({part.start})"]

    def facts(self, fact: Fact) -> Array | None:
        values = self.input.facts(fact)
        return None if values is None else values[slice(self._part.start, self._part.stop)]

    def selected(self, positions: Integers) -> Node | None:
        return self.input.selected(positions + min(self._part.start, 2**62))

    @property
    def keeps_order_in_runs(self) -> bool:
        return self.input.keeps_order_in_runs and self.traits.counted

    def opened(self, context: Context) -> Node:
        inner = replace(
            context, fixed_for="take" if self._is_half else context.fixed_for, rows_at_once=1
        )
        node = super().opened(inner)
        assert isinstance(node, Slice)
        if context.is_independent and context.reader.count > 1 and self._part.stop < ENDLESS:
            node._settle = context.monitor.takes.settler(self)
        in_runs = context.sharing is Sharing.RUNS and not self.traits.batch
        return (node.input.sliced(self._part) if in_runs else None) or node

    def sliced(self, part: Part) -> Node | None:
        return self.input.sliced(self._part.then(part))

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        inner = self.sliced(WHOLE)
        return inner and inner.with_files_shuffled(shuffle)

    def count(self, epoch: int) -> int:
        return self._part.clip(self.input.count(epoch))[1]

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        reader = self.context.reader
        # Rank by rank, so that ranks get equally many.
        part = self._own_part(reader.worker * reader.world_size + reader.rank, reader.count)
        start, size = part.start, part.stop - part.start
        if share:
            start, size = part.clip(self.input.count(epoch))
            even = Share.even(share.reader)
            widened = even.then(start, share.then(size, even))
            start, size, share = even.among(start)[1], share.among(size)[1], widened
        rows = BlockReader(self.input.order(epoch, share, start + min(skipped, size)))
        rows.skip(start)
        for block in rows.stream(size):
            size -= len(block)
            yield block
            del block
        if self._settle:
            self._settle(size > 0, lambda: rows.available(1))

    def steps(self, epoch: int, first: int, counts: Counts, needed: int) -> Iterator[Step]:
        context = self.context
        part = self._own_part(context.reader.worker, context.reader.workers)
        if context.sharing is Sharing.RUNS and self._is_half:
            raise Error(
                "take and skip cannot split these batches: readers share the data by files, so "
                "which records a step holds depends on how many readers there are. Use split, "
                "or put take and skip before batch"
            )
        if not counts and part.start > _STEPS_WALKED and self.traits.counted:
            counts = self.counts_after(epoch, 0)[1]
        read, *inner = counts or (0,)
        needed = part.then(Part(stop=needed)).stop
        steps = self.input.steps(epoch, first - part.start, (*inner,), needed)
        while read < part.stop and (step := next(steps, None)):
            read += 1
            if read > part.start:
                yield step[0], (read, *step[1])
            del step
        if self._settle:
            self._settle(read < part.stop, lambda: next(steps, None))

    def counts_after(self, epoch: int, steps: int) -> tuple[int, Counts]:
        read, inner = self.input.counts_after(epoch, min(self._part.start + steps, self._part.stop))
        return max(read - self._part.start, 0), (read, *inner)

    def examples_in(self, epoch: int, steps: int) -> int:
        part = self._part.then(Part(stop=steps))
        return self.input.examples_in(epoch, part.stop) - self.input.examples_in(epoch, part.start)

    @property
    def _is_half(self) -> bool:
        """Whether another slice of the same order keeps only records that this leaves out."""
        if self._kind == "take":
            later = (kind == "skip" and at >= self._records for kind, at in self._siblings)
            return self._records > 0 and any(later)
        return any(kind == "take" and at <= self._records for kind, at in self._siblings)

    def _own_part(self, index: int, readers: int) -> Part:
        if not self.context.is_independent or self.context.reader.count == 1:
            return self._part
        if self._is_half or self._part.start:
            raise Error(
                f"{self._kind} cannot split data of unknown counts among "
                "several readers: which records it chose would depend on how many readers there "
                "are. Use split, or take and skip, before filter or flat_map or after cache(); or "
                "give remote files their index="
            )
        return self._part.divided(index, readers)

    def _check_order(self, traits: Traits) -> None:
        if not (reorderer := traits.reordered_by):
            return
        advice = (
            f"so a training and a validation set would share records. Put split, or take "
            f"and skip, before {reorderer}; to continue a run, use tb.Loader's load_state_dict"
        )
        if self._kind == "skip" and not traits.batch:
            raise ValueError(
                f"skip cannot follow {reorderer}: it would leave out other records in each "
                f"epoch, {advice}"
            )
        if self._is_half:
            raise ValueError(
                f"take and skip cannot split a dataset after {reorderer}: they would cut another "
                f"order in each epoch, {advice}"
            )
