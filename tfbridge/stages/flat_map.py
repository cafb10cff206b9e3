"""`flat_map`, and what `filter` shares with it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tfbridge.columns.copying import copied
from tfbridge.columns.kinds import Objects
from tfbridge.columns.names import ROOT
from tfbridge.order.random import SCATTER
from tfbridge.order.refs import Refs
from tfbridge.runtime.node import Node, Traits
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.holding import Holding, Lot, restart_at_parent
from tfbridge.stages.map import Map, checked_function


class InnerMap(Map):
    """Calls the function of the stage above it, and is no stage of its own."""

    def __init__(self, input: Node, name: str, function: Callable[..., Any], threads: int) -> None:
        self.name = name
        super().__init__(input, function, threads)

    def describe(self) -> list[str]:
        return []


class Flattening(Holding):
    """Makes any number of rows of each of its input's. Its cursor is its input's."""

    sees_examples = True

    def children(self, calling: Map, refs: Refs, task: Task) -> Loaded:
        """Each has its parent's reference and place."""
        raise NotImplementedError

    def own_traits(self) -> Traits:
        return self.held_traits(self.input.traits)

    @property
    def keeps_order_in_runs(self) -> bool:
        return self.input.keeps_order_in_runs

    def lots(self, epoch: int, cursor: Any) -> Generator[Lot, None, None]:
        own = self.groups(
            self.input, self.context, epoch, cursor, self.children, as_examples=self.sees_examples
        )
        with closing(own):
            for refs, parents, asked, cursor_after, _ in own:
                # Each child gets random draws of its own, as if from an epoch of its own.
                places = np.arange(1, len(refs) + 1) - np.searchsorted(parents, parents)
                epochs = refs.epoch.astype(np.uint64) * SCATTER + (places.astype(np.uint64) << 40)
                refs.epoch[:] = epochs & np.uint64(2**63 - 1)
                yield Lot(refs, partial(restart_at_parent, parents, asked, cursor_after))
                del refs


class FlatMap(Flattening):
    name = "flat_map"
    level = "examples"

    def __init__(self, input: Node, function: Callable[[Any], Iterable[Any]], threads: int) -> None:
        listed = partial(_listed, checked_function(function))
        super().__init__(InnerMap(input, self.name, listed, threads))

    def children(self, calling: Map, refs: Refs, task: Task) -> Loaded:
        given, lists = calling.call_on_each(refs, task)
        rows = np.arange(len(given)).repeat([*map(len, lists)])
        return given.holding({}).take(rows).holding({ROOT: Objects(chain.from_iterable(lists))})


def _listed(function: Callable[[Any], Iterable[Any]], example: Any) -> list[Any]:
    result = function(example)
    # A generator may write again to what it has yielded.
    each = map(copied, result) if isinstance(result, Iterator) else result
    examples = [None] if isinstance(result, Mapping) else list(each)
    if any(one is None for one in examples):
        raise TypeError("a flat_map function returns or yields examples, not one dict or None")
    return examples
