"""Windows as references, where the episodes' lengths are known without loading them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfbridge.columns.names import is_among
from tfbridge.errors import Error
from tfbridge.features import Int, Raw
from tfbridge.order.refs import Block, BlockReader, Blocks, Computed, Integers, Refs, concatenate
from tfbridge.order.shares import Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import CursorAfter, Node, Traits
from tfbridge.runtime.task import Loaded, Task, Window
from tfbridge.stages.cutting import TimeAxes, whole_episodes
from tfbridge.stages.planning import Planning, check_progress
from tfbridge.stages.windows.frame import (
    EPISODE,
    INDEXES,
    IS_PAD,
    EpisodeNumbers,
    Frame,
    check_free,
)
from tfbridge.stages.windows.held import OwnWindows

_MOST_EPISODES = 65_536  # that are planned at once
_FAULTY = -1  # as an episode's size


class Windows(Planning):
    """A reference is its episode's, with a step as its offset and all the steps as its size."""

    name = "windows"
    _numbers: EpisodeNumbers

    def __init__(self, input: Node, offsets: Any, pad: str | None, stride: int) -> None:
        names = input.field_names()
        self._frame = frame = Frame.of(offsets, pad, stride, names)
        self.whole = "episode_index"
        self.overlaps, lead = frame.overlaps, next(iter(frame.offsets))
        others = {
            name: input.has_steps(name, lead) for name in names or () if name not in frame.offsets
        }
        others |= dict.fromkeys(frame.repeated, False)
        repeated = [name for name in others if others[name] is False]
        self._window = Window(frame.offsets, repeated, TimeAxes(input, lead))
        check_free(self._window.repeated, frame.offsets)
        # With all names known, nothing else need be read.
        kept = [name for name in others if not others[name]]
        self._read = None if names is None else [*frame.offsets, *kept]
        self._are_all_known = names is not None and None not in others.values()
        stepwise = input.with_sources(
            lambda one: one.stepwise(frame.offsets, self._window.repeated)
        )
        is_planned = stepwise.traits.seeks and not any(map(input.changer, frame.offsets))
        super().__init__(stepwise if is_planned else input, [*frame.offsets])

    def own_traits(self) -> Traits:
        traits = super().own_traits()
        return replace(traits, count_varies=traits.planned and traits.rows_vary)

    def describe(self) -> list[str]:
        frame = self._frame
        return [f"windows(reach={frame.reach}, stride={frame.stride})"]

    def title(self) -> str:
        return f"windows({', '.join(self._fields)})"

    def signature(self) -> object:
        offsets = {name: own.tolist() for name, own in self._frame.offsets.items()}
        return self.describe(), offsets, self._frame.pad, self._frame.repeated

    def features(self) -> dict[str, Any]:
        stored = super().features()
        features = {name: one for name, one in stored.items() if is_among(name, self._read)}
        for name, offsets in self._frame.offsets.items():
            features[name + IS_PAD] = Raw("bool", offsets.shape)
        return features | dict.fromkeys(INDEXES, Int())

    def field_names(self) -> list[str] | None:
        if not (self._read and self._are_all_known):
            return None
        return [*self._read, *(name + IS_PAD for name in self._fields), *INDEXES]

    def changer(self, field: str) -> str | None:
        if field in INDEXES:
            return None
        return self.input.changer(field) if field in self._window.repeated else self.name

    def may_vary(self, field: str) -> bool:
        is_own = field.removesuffix(IS_PAD) in self._fields or field in INDEXES
        return not is_own and self.input.may_vary(field)

    def has_steps(self, field: str, lead: str) -> bool | None:
        return None

    def opened(self, context: Context) -> Node:
        window = self._window._replace(has_steps=TimeAxes(self.input, self._fields[0]))
        if not self.traits.planned:
            return OwnWindows(self.input, self._frame, window, self._read).opened(context)
        node = super().opened(replace(context, origin=()))
        assert isinstance(node, Windows)
        node._numbers, node._window = EpisodeNumbers(self.input, context.reader.count), window
        return node

    def count(self, epoch: int) -> int:
        return self.remembered(epoch, lambda: sum(map(len, self.order(epoch, None, 0))))

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        episodes, wanted, barren = BlockReader(self.input.order(epoch, None, 0)), 1, 0
        while blocks := episodes.read(wanted):
            yield (windows := self._windows(concatenate(blocks)))
            check_progress(self, barren := 0 if len(windows) else barren + wanted)
            wanted = min(2 * wanted, _MOST_EPISODES)

    def block(self, epoch: int, share: Share | None) -> Block:
        return self._windows(self.input.block(epoch, None).resolve())

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        pass

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        return lambda rows: ()

    def bytes_read(self, refs: Refs) -> int:
        return 0  # a window's size does not follow its episode's

    def load(self, refs: Refs, task: Task) -> Loaded:
        if (are_faulty := refs.size == _FAULTY).any():
            return self._without_faulty(refs, are_faulty, task)
        wanted = partial(is_among, wanted=task.fields)
        named = {
            n: own for n, own in self._frame.offsets.items() if wanted(n) or wanted(n + IS_PAD)
        }
        window = self._window._replace(
            offsets=named, repeated=[*filter(wanted, self._window.repeated)]
        )
        read = self._read and [name for name in self._read if name in named or wanted(name)]
        if read == []:
            loaded = Loaded(refs, {})
        else:
            # Fields that nothing declares are told by their values, beside one that has steps.
            window = window if self._are_all_known else self._window
            asking = task._replace(
                window=window, fields=read if self._are_all_known else self._read
            )
            loaded = self.input.load(self._frame.episodes(refs), asking._replace(keeps_turn=False))
            loaded.refs = refs if loaded.kept is None else refs.gather(loaded.kept)
        loaded = task.sound(self, loaded, lambda rows: self._frame.finished(rows, task.memory))
        if len(loaded) and wanted(EPISODE):
            loaded.columns[EPISODE] = self._numbers.of(loaded.refs)
        return loaded.only(task.fields)

    def _windows(self, episodes: Refs) -> Computed:
        episodes = Refs(episodes.table.copy())
        lengths, *others = (self.input.lengths_of(field, episodes) for field in self._fields)
        for other in others:
            lengths[other != lengths] = _FAULTY
        episodes.size[:], counts = lengths, self._frame.counts(lengths)
        for row in np.flatnonzero(lengths == _FAULTY).tolist():
            self._refuse_unless_skipped(episodes.slice(row, row + 1))
            counts[row] = 1  # so that the reader that gets it reports it
        ends = np.cumsum(counts)
        starts = ends - counts

        def at(positions: Integers) -> Refs:
            rows = np.searchsorted(ends, positions, side="right")
            return self._frame.references(episodes, rows, positions - starts[rows])

        return Computed(at, int(ends[-1]) if len(ends) else 0)

    def _refuse_unless_skipped(self, episode: Refs) -> None:
        policy = self.locate(episode, self.context.reader.count, self._fields[0]).policy
        if not (policy and policy.skips):
            self._meet_faults(episode, Task.alone(self.context.equipment.scratch))

    def _meet_faults(self, episodes: Refs, task: Task) -> None:
        own = task._replace(fields=self._fields, singly=False)
        if len(whole_episodes(self.input, episodes, own, self._fields)):
            raise Error("an episode's length has changed during the pass; start another")

    def _without_faulty(self, refs: Refs, are_faulty: Any, task: Task) -> Loaded:
        self._meet_faults(refs.gather(np.flatnonzero(are_faulty)), task)
        if not len(rows := np.flatnonzero(~are_faulty)):
            return Loaded(refs, {}).take(rows)
        own = self.load(refs.gather(rows), task)
        return Loaded(own.refs, own.columns, rows[own.places], own.error, int(rows[own.end]))
