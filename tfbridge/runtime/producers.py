"""The three things that make values for one reader: a generator, a flattened plan and a mix."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from tfbridge.order.deal import Reader
from tfbridge.order.random import epoch_pair
from tfbridge.order.refs import Refs
from tfbridge.ragged import is_variable, mark_variable
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.plan import Flattened, Generated, Mix, Plan, Shard
from tfbridge.runtime.values import Value

_DRAWS = 256


class Item(NamedTuple):
    """One batch or example: None if its records were skipped. `mark` resumes just after it."""

    value: Any
    mark: Any
    refs: Refs
    row: int
    examples: int

    def key(self) -> tuple[int, int, int]:
        file, record, epoch = self.refs.table[self.row, :3].tolist()
        return epoch, file, record


# read(plan, epoch, mark) gives this reader's items of an inner plan.
Read = Callable[[Plan, int, Any], Generator[Item, None, None]]


def produce(
    plan: Plan, reader: Reader, monitor: Monitor, read: Read, epoch: int, mark: Any
) -> Generator[Value, None, None]:
    if isinstance(plan.source, Generated):
        return _generated(plan.source, reader, monitor, epoch, mark)
    if isinstance(plan.source, Flattened):
        return _flattened(read(plan.inputs[0], epoch, mark), mark)
    assert isinstance(plan.source, Mix)
    return _mixed(plan.source, plan.inputs, reader, read, epoch, mark)


def _generated(
    source: Generated, reader: Reader, monitor: Monitor, epoch: int, mark: Any
) -> Generator[Value, None, None]:
    """A generator can only be resumed by running it again."""
    (start,) = mark or (0,)
    values: Iterator[Any] = iter(
        source.function(Shard(reader.index, reader.count, epoch, epoch_pair(0, epoch)[0]))
    )
    try:
        number = 0
        for value in values:
            monitor.check_cancelled()
            if value is None:
                raise TypeError("the generator yielded None, not an example")
            if value is Generated.WAITING:
                continue
            if number >= start:
                own = _copied(value) if source.copied else value
                yield Value(own, (epoch, reader.index, number), (number,))
            number += 1
    finally:
        if close := getattr(values, "close", None):
            close()


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Tensor):
        return mark_variable(value.clone()) if is_variable(value) else value.clone()
    if type(value) is dict:
        return {name: _copied(item) for name, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _flattened(items: Generator[Item, None, None], mark: Any) -> Generator[Value, None, None]:
    with closing(items):
        for item in items:
            epoch, file, record = item.key()
            for place, value in enumerate(item.value or ()):
                # Each child gets random draws of its own, as if from an epoch of its own.
                own_epoch = (epoch * 0x9E3779B97F4A7C15 + (place + 1 << 40)) % 2**63
                yield Value(value, (own_epoch, file, record), None if place else mark)
            mark = item.mark


def _mixed(
    source: Mix, inputs: list[Plan], reader: Reader, read: Read, epoch: int, mark: Any
) -> Generator[Value, None, None]:
    """The mark is (draws made, retired inputs, each input's mark)."""
    drawn, retired, marks = mark or (0, (), [()] * len(inputs))
    retired, marks = tuple(retired), list(marks)
    stream = (epoch * reader.count + reader.index) % 2**64
    first_files = [0, *accumulate(len(plan.files) or reader.count for plan in inputs)]
    with ExitStack() as stack:
        items = [
            stack.enter_context(closing(read(plan, epoch, own)))
            for plan, own in zip(inputs, marks, strict=True)
        ]
        while len(retired) < len(inputs):
            for place in source.sampler.choices(stream, drawn, _DRAWS, retired).tolist():
                before, drawn = (drawn, retired, tuple(marks)), drawn + 1
                item = next(items[place], None)
                if item is None and source.sampler.stop_at_first:
                    return
                if item is None:
                    retired += (place,)
                    break
                marks[place] = item.mark
                if item.value is not None:
                    own_epoch, file, record = item.key()
                    yield Value(item.value, (own_epoch, first_files[place] + file, record), before)
