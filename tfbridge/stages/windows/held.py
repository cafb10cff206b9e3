"""Windows on columns: each reader cuts up the episodes that it has loaded."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np

from tfbridge.columns.images import Encoded
from tfbridge.columns.moving import size_of_column
from tfbridge.errors import RowError
from tfbridge.order.files import FileShuffle
from tfbridge.order.refs import Integers, Refs
from tfbridge.runtime.cursor import Cursor
from tfbridge.runtime.node import Node, Traits
from tfbridge.runtime.reading import Drawn, Pace, Stream
from tfbridge.runtime.task import Loaded, Task, Window
from tfbridge.stages.cutting import cut, whole_episodes
from tfbridge.stages.holding import Holding, Lot, held_bytes
from tfbridge.stages.planning import check_progress
from tfbridge.stages.shuffle import Shuffle
from tfbridge.stages.windows.frame import EPISODE, EpisodeNumbers, Frame

_LOT_BYTES, _MOST_IN_A_LOT = 8 << 20, 16_384
_LEAST_SHARE_OF_PIXELS = 1 / 16

_Group = tuple[Loaded, Callable[[int], Cursor | None]]


class OwnWindows(Holding):
    """Its cursor is its input's before an episode, and how many windows of that are made.

    Each row has its own copy of its steps, with images still encoded, so it keeps no episode alive.
    """

    name = "windows"

    def __init__(self, input: Node, frame: Frame, window: Window, read: list[str] | None) -> None:
        self._frame, self._window, self._read = frame, window, read
        super().__init__(input)

    def own_traits(self) -> Traits:
        return self.held_traits(self.input.traits)

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        """A buffer holds few episodes' windows, so the episodes must come in another order."""
        traits = self.input.traits
        if traits.shuffled or shuffle.seed is None:
            return None
        size = None if traits.seeks and not traits.endless else 1
        self.inputs = (Shuffle(self.input, size, shuffle.seed, True),)
        return self

    def weight_of(self, ref: Refs) -> int:
        """Its own bytes, unless those are so few that it may be a blank frame."""
        columns = self.load(ref, Task.alone(self.context.equipment.scratch)).columns.values()
        pixels = 0
        for column in columns:
            if isinstance(images := getattr(column, "items", column), Encoded):
                with suppress(RowError):  # a bad image is met when it is delivered
                    pixels += int(images.clips().sizes.prod(axis=1).sum())
        return max(held_bytes(ref), int(pixels * _LEAST_SHARE_OF_PIXELS))

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        (inner, made), context, barren = cursor or ((), 0), self.context, 0
        numbers = EpisodeNumbers(self.input, context.reader.count)
        stream: Stream[_Group] = Stream(self.input, context.reader, Cursor.of(inner), context)

        def work(drawn: Drawn, task: Task) -> tuple[tuple[Loaded, Any], bool, int]:
            own = task._replace(fields=self._read)
            episodes = whole_episodes(stream.root, drawn.refs, own, self._frame.offsets)
            return (episodes, drawn.cursor_after), len(episodes) > 0, task.size(episodes)

        pace = Pace.of_rows(as_examples=self.input.traits.calls)
        with closing(stream.ahead(stream.rows(epoch, pace), work, pace)) as results:
            for episodes, cursor_after in map(stream.checked, results):
                barren += len(episodes)
                for row in range(len(episodes)):
                    for lot in self._lots_of(episodes, row, made, numbers, cursor_after):
                        barren = 0
                        yield lot
                        del lot
                    made = 0
                check_progress(self, barren)
                if episodes.error:
                    raise episodes.error

    def _lots_of(
        self,
        episodes: Loaded,
        row: int,
        first: int,
        numbers: EpisodeNumbers,
        cursor_after: Callable[[int], Cursor | None],
    ) -> Iterator[Lot]:
        episode, frame = episodes.take(np.array([row])), self._frame
        count, before = (
            int(frame.counts(episode.refs.size)[0]),
            cursor_after(int(episode.places[0])),
        )
        sizes = {name: size_of_column(column) for name, column in episode.columns.items()}
        steps = max(int(episode.refs.size[0]), 1)
        each = sum(
            sizes[n] * frame.offsets[n].size // steps if n in frame.offsets else sizes[n]
            for n in sizes
        )
        most = min(_LOT_BYTES // max(each, 1) + 1, _MOST_IN_A_LOT)
        for start in range(first, count, most):
            own = np.arange(start, min(start + most, count))
            windows = self._cut(episode, own)
            windows.columns[EPISODE] = numbers.of(episode.refs).repeat(len(own))
            yield Lot(self.hold(windows), partial(_restart, before or (), start))

    def _cut(self, episode: Loaded, numbers: Integers) -> Loaded:
        rows, task = np.zeros_like(numbers), Task.alone(self.context.equipment.scratch)
        windows = Loaded(self._frame.references(episode.refs, rows, numbers), {})

        def finished() -> Loaded:
            windows.columns = cut(episode, rows, windows.refs, self._window, task.scratch)
            return windows.holding(self._frame.finished(windows, task.memory))

        return task.resolved(self, task.placed(self, windows.refs, finished), but_files=True)


def _restart(cursor: Any, first: int, row: int) -> tuple[int, Any]:
    return row, (cursor, first + row)
