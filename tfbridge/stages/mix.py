"""`mix`: one global order where every input can seek, and otherwise each reader's own."""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tfbridge.errors import one_of, whole_number
from tfbridge.order.draws import LONGEST_RUN, Run, Sampler
from tfbridge.order.refs import (
    Block,
    BlockReader,
    Blocks,
    Computed,
    Integers,
    Refs,
    Skipped,
    concatenate,
    joined,
    unread,
)
from tfbridge.order.shares import ENDLESS, WHOLE, Part, Reader, Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import CursorAfter, Node, Traits
from tfbridge.runtime.plan import Sharing
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.holding import Group, Holding, Lot, as_loaded
from tfbridge.stages.joining import Joining, check_agreement

MAX_PERMUTED = 100_000_000
_FEW_INPUTS = 4
_ALL_OF_IT = "whole"  # starts the cursor of an input that a reader reads all of


class _Drawn(NamedTuple):
    """The origin of a global mix: a place from which it can draw on. It only saves time."""

    epoch: int = -1
    drawn: int = 0
    retired: Sequence[int] = ()
    taken: Sequence[int] = ()  # from each input
    origins: Sequence[Any] = ()  # of each input


class Mix(Joining):
    name = "mix"
    is_random = True
    _recent: deque[_Drawn]
    _part = WHOLE

    def __init__(
        self, inputs: Sequence[Node], weights: Sequence[float] | None, seed: int, stop: str
    ) -> None:
        one_of("stop", stop, ("all", "first"))
        shares = [1.0] * len(inputs) if weights is None else [*map(float, weights)]
        sound = all(0 <= share < math.inf for share in shares) and sum(shares) > 0
        if len(shares) != len(inputs) or not sound:
            raise ValueError(
                f"mix needs one weight for each of its {len(inputs)} datasets, none negative and "
                f"some positive, not {shares}"
            )
        self.used = [place for place, share in enumerate(shares) if share]
        if any(inputs[place].traits.batch for place in self.used):
            raise ValueError("mix takes unbatched datasets; call batch on the mix")
        seed = whole_number("seed", seed, None)
        self.sampler = Sampler(tuple(filter(None, shares)), seed, stop == "first")
        check_agreement([inputs[place] for place in self.used])
        super().__init__(*(inputs[place] for place in self.used))

    def own_traits(self) -> Traits:
        each, first = [one.traits for one in self.inputs], self.sampler.stops_at_first
        traits = super().own_traits()
        seeks = traits.seeks and not traits.by_files
        # Stopping at the first, the length depends on the draws, so they must not vary by epoch.
        varies = len(each) > 1 and not (first and seeks) and traits.reordered_by != "shuffle"
        traits = replace(
            traits,
            endless=all(one.endless for one in each) if first else traits.endless,
            reordered_by="mix" if varies else traits.reordered_by,
            rows_vary=traits.rows_vary or (first and bool(traits.reordered_by)),
            most_permuted=MAX_PERMUTED,
        )
        return traits if seeks else Holding.held_traits(traits)

    @property
    def level(self) -> str:  # type: ignore[override]
        return "references" if self.traits.seeks else "columns"

    def describe(self) -> list[str]:
        stop = "first" if self.sampler.stops_at_first else "all"
        return [f"mix({list(self.sampler.weights)}, {self.sampler.seed}, {stop})"]

    def title(self) -> str:
        return f"mix({', '.join(f'{weight:g}' for weight in self.sampler.weights)})"

    def why_uncounted(self) -> str:
        return "each reader mixes its own shares where an input cannot seek. Use cache() on that"

    def why_by_files(self) -> str:
        return self.why_uncounted()

    def opened(self, context: Context) -> Node:
        if not self.traits.seeks:
            return _OwnMix(self).opened(context)
        node, hint = copy.copy(self), _Drawn(*context.origin)
        origins = hint.origins or [()] * len(self.inputs)
        node.context, node._recent = context, deque([hint], maxlen=2)
        node.inputs = tuple(
            one.opened(replace(own, origin=origin, sharing=Sharing.GLOBAL))
            for one, own, origin in zip(self.inputs, self.contexts(context), origins, strict=True)
        )
        return node

    def count(self, epoch: int) -> int:
        return self._part.clip(self._count(epoch))[1]

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        if share is None:
            return self._blocks(epoch, skipped, LONGEST_RUN)
        # Concatenated with data that is shared by files, it too is shared in runs.
        first, size = self._part.clip(self._count(epoch))
        start, size = share.among(size)
        rows = BlockReader(self._blocks(epoch, 0, LONGEST_RUN))
        rows.skip(first + start)
        return rows.stream(size)

    def block(self, epoch: int, share: Share | None) -> Block:
        return joined(
            self.order(epoch, share, 0) if share else self._blocks(epoch, 0, MAX_PERMUTED)
        )

    def sliced(self, part: Part) -> Node | None:
        if self.context.sharing is not Sharing.RUNS:
            return None  # the later stage can then cut the global order itself
        node = self.over(*self.inputs)
        node._part = self._part.then(part)
        return node

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        pass

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        hint = self._recent[0]  # the latest run may start after these rows
        return lambda rows: hint

    def load(self, refs: Refs, task: Task) -> Loaded:
        return self.load_by_input(refs, task)

    def _blocks(self, epoch: int, skipped: int, longest: int) -> Blocks:
        hint = _Drawn(*self.context.origin)
        if hint.epoch != epoch or sum(hint.taken) > skipped:
            hint = _Drawn(epoch, taken=[0] * len(self.inputs))
        yield Skipped(unread, sum(hint.taken))
        taken, inputs = [*hint.taken], []
        for one, count in zip(self.inputs, taken, strict=True):
            inputs.append(BlockReader(one.order(epoch, None, count)))
            inputs[-1].skip(count)
        stream = 0 if self.sampler.stops_at_first else epoch
        for run in self.sampler.runs(inputs, stream, hint.drawn, hint.retired, longest):
            firsts = ([run.parts[at]] if at in run.parts else [] for at in range(len(inputs)))
            origins = [
                one.origin_after(own)(0) for one, own in zip(self.inputs, firsts, strict=True)
            ]
            self._recent.append(_Drawn(epoch, run.drawn, run.retired, taken, origins))
            taken = [sum(pair) for pair in zip(taken, run.draws.counts, strict=True)]
            yield run.block(self.first_files)

    def _count(self, epoch: int) -> int:
        counts = tuple(one.count(epoch) for one in self.inputs)
        if not self.sampler.stops_at_first or min(counts) > ENDLESS // 2:
            return sum(counts)
        return _draws_until_one_ends(self.sampler, counts)


@lru_cache(64)
def _draws_until_one_ends(sampler: Sampler, counts: tuple[int, ...]) -> int:
    inputs = [BlockReader([Computed(unread, min(count, 2**62))]) for count in counts]
    return sum(len(run.draws) for run in sampler.runs(inputs, 0))


class _Feed:
    """One input of a reader's own mix: its rows, and its cursor after any number of them."""

    def __init__(self, groups: Iterator[Group], cursor: Any) -> None:
        self.rows, self.taken = BlockReader(self._blocks(groups)), 0
        self._ends: deque[tuple[int, int, Callable[[int], Any]]] = deque([(0, 0, lambda _: cursor)])

    def cursors(self, count: int) -> CursorAfter:
        """The next `count` rows are taken. Gives the cursor after any number of those."""
        first, self.taken = self.taken, self.taken + count
        while self._ends[0][1] < first:
            self._ends.popleft()
        groups = [*self._ends]

        def after(rows: int) -> Any:
            start, _, cursor_after = next(one for one in groups if one[1] >= first + rows)
            return cursor_after(first + rows - start) or ()

        return after

    def _blocks(self, groups: Iterator[Group]) -> Blocks:
        for refs, places, asked, cursor_after, _ in groups:
            start = self._ends[-1][1]
            self._ends.append((start, start + asked, cursor_after))
            refs.size[:] = 1
            if len(refs) < asked:  # a skipped record uses up its draw, as a row of no size
                rows = np.full(asked, len(refs))
                rows[places] = np.arange(len(refs))
                refs = concatenate([refs, unread(rows[:1])]).gather(rows)
            yield refs
            del refs


class _OwnMix(Holding, Joining):
    """Its cursor is the draws made, the retired inputs, and each input's cursor."""

    name = "mix"

    def __init__(self, mix: Mix) -> None:
        self._sampler = mix.sampler
        self.inputs, self.traits = mix.inputs, mix.traits

    def own_traits(self) -> Traits:
        return self.traits

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        drawn, retired, cursors = cursor or (0, (), [()] * len(self.inputs))
        reader, contexts = self.context.reader, self.contexts(self.context)
        with ExitStack() as stack:
            feeds = [
                _Feed(stack.enter_context(closing(self._share(one, context, epoch, own))), own)
                for one, context, own in zip(self.inputs, contexts, cursors, strict=True)
            ]
            inputs, stream = [feed.rows for feed in feeds], epoch * reader.count + reader.index
            yield from map(
                partial(self._lot, feeds), self._sampler.runs(inputs, stream, drawn, retired)
            )

    def _lot(self, feeds: list[_Feed], run: Run) -> Lot:
        drawn, retired, draws, _ = run
        cursors = [feed.cursors(count) for feed, count in zip(feeds, draws.counts, strict=True)]
        refs = run.block(self.first_files).resolve()
        places: Integers = np.flatnonzero(refs.size)

        def restart(row: int) -> tuple[int, Any]:
            made = int(places[row]) if row < len(places) else len(draws)
            counts = np.bincount(draws.find(np.arange(made))[0], minlength=len(cursors)).tolist()
            own = [after(count) for after, count in zip(cursors, counts, strict=True)]
            return row, (drawn + made, retired, own)

        return Lot(refs if len(places) == len(refs) else refs.gather(places), restart)

    def _share(
        self, input: Node, context: Context, epoch: int, cursor: Any
    ) -> Generator[Group, None, None]:
        """An endless input ends only for a reader whose share is empty. That one reads all of it,
        so that it does not train on other proportions."""
        # With many inputs, large tasks would take too much memory.
        small = input.traits.calls or len(self.inputs) > _FEW_INPUTS
        depth = max(context.equipment.read_ahead // len(self.inputs), 2)
        groups = partial(
            self.groups, input, context, make=as_loaded, as_examples=small, depth=depth
        )
        is_whole, reader = bool(cursor) and cursor[0] == _ALL_OF_IT, context.reader
        if not is_whole:
            yield from groups(epoch, cursor)
        if is_whole or (input.traits.endless and reader.count > 1):
            own_epoch = epoch * reader.count + reader.index
            with closing(
                groups(own_epoch, cursor[1] if is_whole else (), reader=Reader())
            ) as whole:
                for group in whole:
                    yield group._replace(cursor_after=partial(_as_whole, group.cursor_after))


def _as_whole(cursor_after: Callable[[int], Any], rows: int) -> Any:
    return _ALL_OF_IT, cursor_after(rows) or ()
