"""`shuffle`."""

from __future__ import annotations

from dataclasses import replace

from tfbridge.errors import Error, flag, whole_number
from tfbridge.order import shuffle
from tfbridge.order.files import FileShuffle
from tfbridge.order.refs import Blocks
from tfbridge.order.shares import Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Node, Traits
from tfbridge.runtime.plan import Sharing

MAX_ENDLESS_BUFFER = 250_000_000  # a finite dataset never fills a larger one

# How `shuffle()` mixes data that cannot seek.
SHUFFLE_BYTES = 256 << 20
MIXED_FILES = 16
LANE_BYTES, LANE_FILES = 32 << 20, 2


class Shuffle(Node):
    name = "shuffle"
    is_random = True

    def __init__(self, input: Node, size: int | None, seed: int, shuffle_files: bool) -> None:
        if size is not None:
            limit = MAX_ENDLESS_BUFFER if input.traits.endless else None
            size = whole_number("buffer_size", size, 1, limit)
        elif input.traits.endless and input.traits.seeks:
            raise ValueError(
                "shuffle() needs a buffer_size after an endless repeat(); swap the two"
            )
        self._size, self._seed = size, whole_number("seed", seed, None)
        self._shuffles_files = flag("shuffle_files", shuffle_files)
        super().__init__(input)

    def own_traits(self) -> Traits:
        return replace(self.input.traits, shuffled=True, reordered_by="shuffle", most_permuted=0)

    def describe(self) -> list[str]:
        return [f"shuffle({self._size}, seed={self._seed}, shuffle_files={self._shuffles_files})"]

    def title(self) -> str:
        return f"shuffle({self._size or ''})"

    def as_stored(self) -> Node:
        return self.input.as_stored()

    def opened(self, context: Context) -> Node:
        is_weighed = context.is_weighed or not (self._size or context.lanes)
        node = super().opened(replace(context, is_weighed=is_weighed))
        if self._is_uniform:
            # File order still decides which records a reader's own run holds.
            in_runs = context.sharing is Sharing.RUNS and self._shuffles_files
            files = FileShuffle(self._seed if in_runs else None, at_once=True)
        elif self._shuffles_files:
            files = FileShuffle(
                self._seed, 1 if self._size else LANE_FILES if context.lanes else MIXED_FILES
            )
        else:
            return node
        return node.with_files_shuffled(files) or node

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        inner = self.input.with_files_shuffled(shuffle)
        return inner and self.over(inner)

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        if self._is_uniform:
            self._check_size(epoch)
            yield shuffle.permuted(self.input.block(epoch, share), self._seed, epoch)
            return
        size = self._size
        if self.context.lanes and not size:
            # In records, so that a machine that resumes need not learn the sizes of finished files.
            size = LANE_BYTES // (self.input.record_bytes() + shuffle.BOOKKEEPING_BYTES) + 1
        yield from shuffle.buffered(
            self.input.order(epoch, share, 0),
            size or SHUFFLE_BYTES,
            self._seed,
            epoch,
            self.context.monitor.watch_shuffle,
            in_bytes=not size,
        )

    @property
    def _is_uniform(self) -> bool:
        return self._size is None and self.traits.seeks

    def _check_size(self, epoch: int) -> None:
        most = self.input.traits.most_permuted
        if most and (count := self.input.count(epoch)) > most:
            raise Error(
                f"shuffle() cannot follow a mix of {count:,} records, as every reader would first "
                f"make all of its draws; the limit is {most:,}. Shuffle the inputs, as in "
                "tb.mix([a.shuffle(), b.shuffle()])"
            )
