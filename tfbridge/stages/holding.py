"""What the stages share whose rows a reader makes for itself, so that no other can count them."""

from __future__ import annotations

import copy
import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tfbridge.columns.kinds import as_examples
from tfbridge.columns.packing import Layout, Packed, packed, unpacked
from tfbridge.columns.tree import size_of
from tfbridge.order.refs import Block, Blocks, Computed, Integers, Refs, grouped_rows
from tfbridge.order.shares import Reader, Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.cursor import Cursor
from tfbridge.runtime.node import CursorAfter, Node, Traits
from tfbridge.runtime.reading import Drawn, Pace, Stream
from tfbridge.runtime.task import Loaded, Task


class Replay(NamedTuple):
    """The origin: from where rows must be made again, to refill every later buffer.

    On resuming, bare references stand in for the rows before that, so the buffers go through the
    same states without them.
    """

    finished: Sequence[Sequence[int]] = ()  # each earlier epoch, and its number of rows
    epoch: int = -1
    made: int = 0  # the rows of that epoch which are not made again
    cursor: Any = ()  # the stage's own, from which it makes the next
    weight: int = 0  # of one row in a buffer


class Lot(NamedTuple):
    """Some rows. `restart(n)` gives row n or an earlier one, and the cursor that makes it again."""

    refs: Refs
    restart: Callable[[int], tuple[int, Any]]


class Group(NamedTuple):
    """What a stage made of some rows of its input."""

    refs: Refs
    parents: Integers  # for each of those, its place among the input's
    asked: int  # how many the input's were, up to any error
    cursor_after: Callable[[int], Cursor | None]  # a number of the input's
    error: BaseException | None


def restart_at_parent(
    parents: Integers, asked: int, cursor_after: Callable[[int], Cursor | None], row: int
) -> tuple[int, Any]:
    """`Lot.restart`, for the rows of a `Group`."""
    parent = int(parents[row]) if row < len(parents) else asked
    return int(parents.searchsorted(parent)), cursor_after(parent) or ()


def as_loaded(input: Node, refs: Refs, task: Task) -> Loaded:
    return input.load(refs, task)


def held_bytes(ref: Refs) -> int:
    """What one row takes as it is held."""
    objects = 0 if ref.held is None else size_of(ref.held.tolist())
    return max(int(ref.carried["data"].spans().sizes()[0]) + objects, 1)


class _Token:
    """Carried by every row of a lot. One that is dropped never leaves the order, but is freed."""

    __slots__ = ("__weakref__",)


@dataclass(slots=True)
class _Entry:
    first: int  # its first row's serial number
    stop: int
    token: Callable[[], object]
    start: Replay  # just before that row, but for the cursor
    restart: Callable[[int], tuple[int, Any]]

    def replay(self, serial: int) -> Replay:
        row, cursor = self.restart(serial - self.first)
        return self.start._replace(made=self.start.made + row, cursor=cursor)


class Holding(Node):
    """Its references carry their rows, packed, and a serial number as their offset."""

    level = "columns"
    _running: Generator[Block, None, None] | None = None

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        """This reader's rows, from the start if the cursor is empty."""
        raise NotImplementedError

    @staticmethod
    def held_traits(traits: Traits) -> Traits:
        own = replace(traits, seeks=False, counted=False, by_files=True, held=True)
        own = replace(own, planned=False, count_varies=False)
        return replace(own, calls=False, rowwise=True, most_permuted=0)

    def opened(self, context: Context) -> Node:
        """Its inputs are opened for each epoch."""
        node = copy.copy(self)
        node.context = context
        node._begin(Replay(*context.origin))
        context.resources.callback(node._end_epoch)
        return node

    def count(self, epoch: int) -> int:
        raise TypeError("the number of rows is not known before they are made")

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        self._end_epoch()  # `take` may have left the last one early
        self._running = self._epoch(epoch)
        return self._running

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        pass

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        serials = np.concatenate([block.resolve().offset for block in blocks])
        np.frombuffer(self._waiting, np.uint8)[serials - self._base] = 0
        entries, oldest = self._settled()

        @cache
        def oldest_of_each() -> list[int]:
            return np.minimum.accumulate(serials[::-1])[::-1].tolist()  # type: ignore[no-any-return]

        def after(rows: int) -> Replay:
            serial = oldest if rows == len(serials) else min(oldest, oldest_of_each()[rows])
            place = bisect_right(entries, serial, key=lambda entry: entry.first) - 1
            return entries[place].replay(serial)

        return after

    def bytes_read(self, refs: Refs) -> int:
        return int(refs.carried["data"].spans().sizes().sum())

    def load(self, refs: Refs, task: Task) -> Loaded:
        layouts = refs.carried["layout"]
        if len(self._layouts) == 1 or layouts.min() == layouts.max():
            return self._unpacked(refs, None, task)
        own = task._replace(memory=task.scratch, for_batch=False)
        parts = [self._unpacked(refs.gather(rows), rows, own) for _, rows in grouped_rows(layouts)]
        return task.merged(self, parts)

    def hold(self, loaded: Loaded) -> Refs:
        """References that carry these rows. Only images may still be deferred."""
        if not len(loaded):
            return Refs(loaded.refs.table.copy())
        layout, data, objects = packed(loaded.columns, len(loaded), self.context.equipment.scratch)
        with self._numbering:
            number = self._numbers.setdefault(layout, len(self._layouts))
            self._layouts[number] = layout
        carried = {"data": data, "layout": np.full(len(loaded), number, np.int32)}
        if objects is not None:
            carried["held"] = np.fromiter(objects, object, len(loaded))
        return Refs(loaded.refs.table.copy(), carried)

    def groups(
        self,
        input: Node,
        context: Context,
        epoch: int,
        cursor: Any,
        make: Callable[[Any, Refs, Task], Loaded],
        *,
        as_examples: bool,
        reader: Reader | None = None,
        depth: int | None = None,
    ) -> Generator[Group, None, None]:
        """What `make(opened input, references, task)` gives for this reader's part of an input."""
        stream: Stream[Group] = Stream(input, reader or context.reader, Cursor.of(cursor), context)

        def work(drawn: Drawn, task: Task) -> tuple[Group, bool, int]:
            loaded = make(stream.root, drawn.refs, task := task._replace(own_rows=True))
            task.turn.release()
            # A damaged image must be skipped before it has a place in the order.
            loaded = task.resolved(stream.root, loaded, but_files=not input.traits.skips)
            asked = loaded.end if loaded.error else drawn.count
            refs = self.hold(loaded)
            group = Group(refs, loaded.places, asked, drawn.cursor_after, loaded.error)
            return group, len(task.skipped) < asked, task.size(loaded)

        pace = Pace.of_rows(as_examples=as_examples)
        with closing(stream.ahead(stream.rows(epoch, pace), work, pace, depth=depth)) as results:
            for group in map(stream.checked, results):
                error = group.error
                yield group
                del group
                if error is not None:
                    raise error

    def _begin(self, resumed: Replay) -> None:
        self._resumed, self._weight = resumed, resumed.weight
        self._finished = {int(epoch): count for epoch, count in resumed.finished}
        self._numbers: dict[Layout, int] = {}
        self._layouts: dict[int, Layout] = {}
        self._numbering = threading.Lock()
        self._entries: deque[_Entry] = deque()
        self._waiting, self._base = bytearray(), 0  # whether each row from `_base` on is buffered

    def _end_epoch(self) -> None:
        if self._running:
            self._running.close()

    def _epoch(self, epoch: int) -> Generator[Block, None, None]:
        if epoch in self._finished:
            yield self._bare(self._finished[epoch])
            return
        finished, resumed = tuple(self._finished.items()), self._resumed
        made, cursor = (resumed.made, resumed.cursor) if epoch == resumed.epoch else (0, ())
        try:
            yield self._bare(made)
            with closing(self.lots(epoch, cursor)) as lots:
                for refs, restart in lots:
                    if len(refs):
                        weigh = self.weight_of if self.context.is_weighed else held_bytes
                        self._weight = self._weight or weigh(refs.slice(0, 1))
                        self._enter(refs, Replay(finished, epoch, made, (), self._weight), restart)
                        made += len(refs)
                        yield refs
                    del refs
        finally:
            self._finished[epoch] = made

    def _bare(self, count: int) -> Computed:
        return Computed(lambda at: Refs.of(0, at, size=self._weight), count)

    def weight_of(self, ref: Refs) -> int:
        """What every row counts for in a buffer, from the first."""
        memory = self.context.equipment.scratch
        columns = unpacked(self._packed(ref), memory, for_batch=False)
        return max(size_of(Task.placed(self, ref, as_examples, columns, 1, memory)), 1)

    def _enter(self, refs: Refs, start: Replay, restart: Callable[[int], tuple[int, Any]]) -> None:
        first, token = self._base + len(self._waiting), _Token()
        refs.offset[:], refs.size[:] = np.arange(first, first + len(refs)), self._weight
        refs.carried["token"] = np.full(len(refs), token, object)
        self._entries.append(_Entry(first, first + len(refs), weakref.ref(token), start, restart))
        self._waiting += b"\1" * len(refs)

    def _settled(self) -> tuple[list[_Entry], int]:
        """The oldest row that is still buffered, or else the next; and the entries up to it."""
        entries, past = self._entries, list[_Entry]()
        while True:
            entry = entries[0]
            found = self._waiting.find(1, 0, entry.stop - self._base) if entry.token() else -1
            if found >= 0 or len(entries) == 1:
                return [*past, entry], self._base + found if found >= 0 else entry.stop
            past.append(entries.popleft())
            del self._waiting[: entry.stop - self._base]
            self._base = entry.stop

    def _packed(self, refs: Refs) -> Packed:
        layout = self._layouts[int(refs.carried["layout"][0])]
        objects = None if refs.held is None or refs.held[0] is None else refs.held.tolist()
        return Packed(layout, refs.carried["data"], objects)

    def _unpacked(self, refs: Refs, rows: Integers | None, task: Task) -> Loaded:
        columns = unpacked(self._packed(refs), task.memory, for_batch=task.for_batch)
        loaded = Loaded(Refs(refs.table), columns, rows)
        return loaded.only(task.fields)
