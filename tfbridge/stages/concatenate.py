"""`concatenate`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tfbridge.columns.memory import Array
from tfbridge.order.draws import Sampler
from tfbridge.order.files import FileShuffle
from tfbridge.order.refs import Block, BlockReader, Blocks, Computed, Integers, Refs, joined
from tfbridge.order.shares import Part, Share
from tfbridge.runtime.context import Context
from tfbridge.runtime.facts import concatenated, facts_of
from tfbridge.runtime.node import IDENTITY, CursorAfter, Fact, Node, Traits
from tfbridge.runtime.queries import count_of
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.holding import Holding, Lot, as_loaded, restart_at_parent
from tfbridge.stages.joining import Joining, check_agreement


class Concatenate(Joining):
    name = "concatenate"
    _mixing_seed: int | None = None  # if a later buffer must be fed from all inputs at once

    def __init__(self, inputs: Sequence[Node]) -> None:
        # A sum of many datasets stays flat.
        inputs = [
            own for one in inputs for own in (one.inputs if type(one) is Concatenate else [one])
        ]
        if any(one.traits.batch for one in inputs):
            raise ValueError("concatenate takes unbatched datasets; call batch on the result")
        if any(one.traits.endless for one in inputs[:-1]):
            raise ValueError("what follows an endless dataset would never be read; use tb.mix")
        _check_alike(inputs)
        super().__init__(*inputs)

    def own_traits(self) -> Traits:
        traits = super().own_traits()
        # Only its last input's rows can come last.
        traits = replace(traits, shuffled=self.inputs[-1].traits.shuffled)
        # A plan for all readers cannot be shared in runs of files.
        is_counted = traits.counted and not (traits.planned and traits.by_files)
        return traits if is_counted else Holding.held_traits(traits)

    @property
    def level(self) -> str:  # type: ignore[override]
        return "references" if self.traits.counted else "columns"

    def describe(self) -> list[str]:
        return [f"concatenate({len(self.inputs)})"]

    def title(self) -> str:
        return self.name

    def facts(self, fact: Fact) -> Array | None:
        if fact.field == IDENTITY and any(one.facts(fact) is None for one in self.inputs):
            return None
        return concatenated([facts_of(one, fact) for one in self.inputs], fact)

    def selected(self, positions: Integers) -> Node | None:
        starts = [0, *accumulate(map(count_of, self.inputs))]
        bounds = pairwise(np.searchsorted(positions, starts).tolist())
        each = zip(self.inputs, starts, bounds, strict=False)
        views = [one.selected(positions[low:high] - start) for one, start, (low, high) in each]
        return self.over(*filter(None, views)).with_own_cuts() if all(views) else None

    def opened(self, context: Context) -> Node:
        return super().opened(context) if self.traits.counted else _OwnInTurn(self).opened(context)

    def count(self, epoch: int) -> int:
        return sum(one.count(epoch) for one in self.inputs)

    def order(self, epoch: int, share: Share | None, skipped: int) -> Blocks:
        shares = self._shares(epoch, share)
        if self._mixing_seed is None:
            for place, (one, own) in enumerate(zip(self.inputs, shares, strict=True)):
                for block in one.order(epoch, own, skipped):
                    skipped = max(skipped - len(block), 0)
                    yield _moved(block, int(self.first_files[place]))
                    del block
            return
        pairs = [*zip(self.inputs, shares, strict=True)]
        sizes = [own.among(one.count(epoch))[1] if own else one.count(epoch) for one, own in pairs]
        inputs = [BlockReader(one.order(epoch, own, 0)) for one, own in pairs]
        empty = [place for place, size in enumerate(sizes) if not size]
        stream = epoch * share.reader.count + share.reader.index if share else epoch
        sampler = Sampler(tuple(map(float, sizes)), self._mixing_seed, False)
        for run in sampler.runs(inputs, stream, 0, empty):
            block = run.block(self.first_files)
            yield block if self.traits.seeks else block.resolve()
            del run, block

    def block(self, epoch: int, share: Share | None) -> Block:
        each = zip(self.inputs, self._shares(epoch, share), self.first_files.tolist(), strict=False)
        return joined(_moved(one.block(epoch, own), first) for one, own, first in each)

    def sliced(self, part: Part) -> Node | None:
        if self.traits.count_varies:
            return None
        starts = [0, *accumulate(one.count(0) for one in self.inputs)]
        views = [
            one.sliced(Part(max(part.start - start, 0), max(part.stop - start, 0)))
            for one, start in zip(self.inputs, starts, strict=False)
        ]
        return self.over(*filter(None, views)) if all(views) else None

    def with_files_shuffled(self, shuffle: FileShuffle) -> Node | None:
        if self._mixing_seed is not None or self.traits.endless:
            return None
        node = self.over(*(one.with_files_shuffled(shuffle) or one for one in self.inputs))
        node._mixing_seed = None if shuffle.at_once else shuffle.seed
        return node

    def dry_run(self, skipped: Callable[[], Blocks]) -> None:
        pass

    def origin_after(self, blocks: Sequence[Block]) -> CursorAfter:
        return lambda rows: ()

    def load(self, refs: Refs, task: Task) -> Loaded:
        return self.load_by_input(refs, task)

    def _shares(self, epoch: int, share: Share | None) -> Sequence[Share | None]:
        if share is None:
            return [None] * len(self.inputs)
        return [*map(share.after, [0, *accumulate(one.count(epoch) for one in self.inputs[:-1])])]


def _check_alike(inputs: Sequence[Node]) -> None:
    """As far as can be known without reading."""
    check_agreement(inputs)
    known = [(one, names) for one in inputs if (names := one.field_names()) is not None]
    for other, names in known[1:]:
        first, wanted = known[0]
        if {*names} != {*wanted}:
            raise ValueError(
                f"concatenate needs the same fields in each dataset, not {wanted} and {names}; "
                "choose the fields to read, or make them alike with map"
            )
        features = first.features(), other.features()
        for name in (name for name in names if not (first.changer(name) or other.changer(name))):
            one, two = (
                str(getattr(own.get(name), "dtype", "")).removeprefix("torch.") for own in features
            )
            if one != two and {one, two}.isdisjoint({"", "None"}):
                raise ValueError(
                    f"concatenate would mix {one} and {two} values of {name!r}; declare one dtype, "
                    "or convert them with map"
                )


def _moved(block: Block, files: int) -> Block:
    if isinstance(block, Refs) or not files:
        return block.moved(files) if isinstance(block, Refs) else block
    at = block.at
    return Computed(lambda positions: at(positions).moved(files), block.stop, block.start)


class _OwnInTurn(Holding, Joining):
    """Where a count is unknown. Its cursor is the input that it has reached, and that one's."""

    name = "concatenate"

    def __init__(self, node: Concatenate) -> None:
        self.inputs, self.traits = node.inputs, node.traits

    def own_traits(self) -> Traits:
        return self.traits

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        first, own = cursor or (0, ())
        contexts = self.contexts(self.context)
        for place, input in [*enumerate(self.inputs)][first:]:
            groups = self.groups(
                input, contexts[place], epoch, own, as_loaded, as_examples=input.traits.calls
            )
            with closing(groups):
                for refs, parents, asked, cursor_after, _ in groups:
                    restart = partial(restart_at_parent, parents, asked, cursor_after)
                    refs.file[:] += self.first_files[place]
                    yield Lot(refs, partial(_in_input, place, restart))
                    del refs
            own = ()


def _in_input(place: int, restart: Callable[[int], tuple[int, Any]], row: int) -> tuple[int, Any]:
    row, cursor = restart(row)
    return row, (place, cursor)
