"""`map` and `random_map`, and how every stage calls a user's function."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from tfbridge import forks
from tfbridge.columns.copying import ReuseGuard
from tfbridge.columns.kinds import Collated, Objects
from tfbridge.columns.names import ROOT, picked
from tfbridge.errors import whole_number
from tfbridge.order.random import record_words
from tfbridge.order.refs import Refs
from tfbridge.runtime.context import Context
from tfbridge.runtime.node import Change, Node, Traits
from tfbridge.runtime.placement import MAX_THREADS
from tfbridge.runtime.task import Loaded, Task


def checked_function(function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r}")
    return function


class Calling(Change):
    """A stage that gives values to a user's function."""

    runs_users_code = True
    _guard: ReuseGuard

    def __init__(self, input: Node, function: Callable[..., Any]) -> None:
        self._function = checked_function(function)
        super().__init__(input)

    def opened(self, context: Context) -> Node:
        node = super().opened(context)
        assert isinstance(node, Calling)
        node._guard = ReuseGuard()
        return node

    def _end_turn(self, task: Task) -> None:
        if not task.keeps_turn:
            task.turn.release()

    def _call(self, value: Any, refs: Refs, row: int | None, words: Any) -> Any:
        """`row` is None for a batch."""
        first = row or 0
        self.context.monitor.check_cancelled()
        forks.allow_fork()
        arguments = (value,) if words is None else (value, np.random.default_rng(words[first]))
        try:
            result = self._guard.call(self._function, *arguments)
        except StopIteration as error:  # which would otherwise end the pass in silence
            raise RuntimeError(f"a {self.name} function raised StopIteration") from error
        except Exception as error:
            place = self.locate(refs.slice(first, first + 1), self.context.reader.count)
            where = "in a batch that starts at" if row is None else "from"
            kind = self.name.removeprefix("random_")
            error.add_note(f"in a {kind} function, {where} record {place.record} of {place.file!r}")
            raise
        if result is None:
            raise TypeError(f"the function {self._function!r} returned None, not its result")
        return result


class Map(Calling):
    """With a `seed`, the function also gets a random generator."""

    name = "map"
    # Neighbouring functions that run in order go together, so that they are called as a plain
    # loop would call them. These are they, with this one last, and what they read.
    _earlier: tuple[Map, ...]
    _feeder: Node

    def __init__(
        self, input: Node, function: Callable[..., Any], threads: int, seed: int | None = None
    ) -> None:
        self._seed = seed
        self.calls_at_once = whole_number("threads", threads, 1, MAX_THREADS)
        self.is_random = seed is not None
        if self.is_random:
            self.name = "random_map"
        self.level = "columns" if input.traits.batch else "examples"
        super().__init__(input, function)

    def own_traits(self) -> Traits:
        traits = self.input.traits
        traits = replace(traits, calls=True, maps_batches=bool(traits.batch), rowwise=False)
        return traits if self._seed is None else traits.with_stream(self._seed, draws=True)

    def describe(self) -> list[str]:
        return ["map" if self._seed is None else f"random_map(seed={self._seed})"]

    def field_names(self) -> list[str] | None:
        return None

    def changer(self, field: str) -> str | None:
        return self.name

    def may_vary(self, field: str) -> bool:
        return True

    def opened(self, context: Context) -> Node:
        node = super().opened(context)
        assert isinstance(node, Map)
        node._earlier, node._feeder = (), node.input
        before = node.input.loader
        in_order = self.calls_at_once == before.calls_at_once == 1
        if isinstance(before, Map) and in_order and not self.traits.batch:
            node._earlier, node._feeder = (*before._earlier, before), before._feeder
        return node

    def load(self, refs: Refs, task: Task) -> Loaded:
        if self.traits.batch:
            given, result = self.call_on_batch(refs, task)
            return given.holding({ROOT: Collated(result)})
        given, results = self.call_on_each(refs, task)
        return given.holding({ROOT: Objects(results)})

    def argument(
        self, refs: Refs, task: Task, fields: Collection[str] | None
    ) -> tuple[Loaded, Any]:
        """Some rows, and what a function of batches is given of them: None if all were skipped."""
        return task.batch(self.input, refs, fields)

    def call_on_batch(
        self, refs: Refs, task: Task, fields: Collection[str] | None = None
    ) -> tuple[Loaded, Any]:
        """What the function was given, and its result."""
        given, batch = self.argument(refs, self._asking(task, fields), fields)
        if batch is None:
            return given, None
        task.sizes.append(given.size())
        with task.turn.running(self._guard, self.calls_at_once):
            batch = batch if fields is None else picked(batch, fields, self.name)
            result = self._call(batch, given.refs, None, self._generators(given.refs.slice(0, 1)))
        self._end_turn(task)
        return given, result

    def call_on_each(
        self, refs: Refs, task: Task, fields: Collection[str] | None = None
    ) -> tuple[Loaded, list[Any]]:
        """What the function was given, and its results."""
        asking = self._asking(task, fields)._replace(memory=task.scratch, for_batch=False)
        given, examples = asking.examples(self._feeder, self._feeder.load(refs, asking))
        task.sizes.append(given.size())
        earlier = [(one, one._generators(given.refs)) for one in self._earlier]
        own, results = self._generators(given.refs), list[Any]()
        if earlier:
            given.columns = {ROOT: (examples := Objects(examples))}
        try:
            with task.turn.running(self._guard, self.calls_at_once):
                for row, example in enumerate(examples):
                    for one, words in earlier:
                        examples[row] = example = one._call(example, given.refs, row, words)
                    example = example if fields is None else picked(example, fields, self.name)
                    results.append(self._call(example, given.refs, row, own))
        except Exception as error:
            if not task.singly:
                raise
            given = given.until(int(given.places[len(results)]), error)
        self._end_turn(task)
        return given, results

    def _asking(self, task: Task, fields: Collection[str] | None) -> Task:
        fields = None if self.input.traits.calls else fields
        return task._replace(fields=fields, keeps_turn=self.calls_at_once == 1)

    def _generators(self, refs: Refs) -> Any:
        """What seeds each row's generator."""
        if self._seed is None:
            return None
        stream = self.context.first_stream + self.input.traits.streams
        return record_words(self._seed, stream << 32, refs, 4)
