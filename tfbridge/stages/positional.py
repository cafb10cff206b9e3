"""What the stages share that can say which row stands at any position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tfbridge.errors import FileChangedError
from tfbridge.order.random import EPOCH_LIMIT, SCATTER
from tfbridge.order.refs import Block, Blocks, Computed, Integers, Refs
from tfbridge.order.shares import WHOLE, Part, Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.facts import check_fixed
from tfbridge.runtime.node import CursorAfter, Node
from tfbridge.runtime.plan import Sharing
from tfbridge.runtime.queries import count_of


def seekable_count(input: Node, asker: str) -> int:
    """The rows of an input whose every row can be had by its position."""
    check_fixed(input, asker)
    check_seeks(input, asker)
    return count_of(input)


def check_seeks(input: Node, asker: str) -> None:
    if not input.traits.seeks:
        cause = next(one for one in input.walk() if not one.traits.seeks)
        what = "compressed or remote files" if cause.source else f"the rows of {cause.name}"
        raise ValueError(
            f"{asker} needs data that can seek, and {what} can only be read in sequence. Store "
            f"them first, as in data.cache().{asker.split()[0]}(...)"
        )


def with_own_draws(refs: Refs, positions: Integers) -> Refs:
    """Rows that may come twice in an epoch, as if each position had an epoch of its own."""
    scattered = (positions.astype(np.uint64) + np.uint64(1)) * SCATTER
    refs.epoch[:] = (refs.epoch.astype(np.uint64) + scattered) % np.uint64(EPOCH_LIMIT)
    return refs


class Positional(Node):
    """Its inputs had `input_count` rows each when it was built, and it gives `size`."""

    input_count: int
    size: int
    _part = WHOLE

    @property
    def keeps_order_in_runs(self) -> bool:
        return True

    def rows_at(self, epoch: int) -> Callable[[Integers], Refs]:
        raise NotImplementedError

    def as_stored(self) -> Node:
        return self  # its positions count its inputs' rows as they are

    def input_block(self, input: Node, epoch: int) -> Block:
        block = input.block(epoch, None)
        if len(block) != self.input_count:
            raise FileChangedError(
                f"the data had {self.input_count:,} records when {self.name} was called, and now "
                f"has {len(block):,}; make the dataset again"
            )
        return block

    def opened(self, context: Context) -> Node:
        """Whatever its readers' runs, it reads all of its inputs' order."""
        node = super().opened(replace(context, sharing=Sharing.GLOBAL, origin=()))
        node.context = context
        return node

    def count(self, epoch: int) -> int:
        return self._part.clip(self.size)[1]

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        first, size = self._part.clip(self.size)
        start, size = share.among(size) if share else (0, size)
        yield Computed(self.rows_at(epoch), first + start + size, first + start)

    def sliced(self, part: Part) -> Node:
        node = self.over(*self.inputs)
        node._part = self._part.then(part)
        return node

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        pass

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        return lambda rows: ()
