"""`filter`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tfbridge.errors import flag
from tfbridge.order.refs import Refs
from tfbridge.runtime.node import Node
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.flat_map import Calling, Flattening
from tfbridge.stages.map import Map, checked_function


class Filter(Flattening):
    name = "filter"

    def __init__(
        self,
        input: Node,
        function: Callable[[Any], Any],
        batched: bool,
        fields: str | Iterable[str] | None,
        threads: int,
    ) -> None:
        self._is_batched, self._fields = flag("batched", batched), _checked_fields(fields)
        self.sees_examples = input.traits.calls or not self._is_batched
        self.level = "columns" if self._is_batched else "examples"
        test = partial(_mask if self._is_batched else _verdict, checked_function(function))
        super().__init__(Calling(input, self.name, test, threads))

    def children(self, calling: Map, refs: Refs, task: Task) -> Loaded:
        # The function sees views, and the rows that it keeps are copied afterwards.
        asking = task._replace(own_rows=calling.input.traits.calls)
        if self._is_batched:
            given, mask = calling.call_on_batch(refs, asking, self._fields)
            mask = _checked_length(mask, len(given)) if len(given) else ()
        else:
            given, mask = calling.call_on_each(refs, asking, self._fields)
        rows = np.flatnonzero(mask)
        if self._fields is None or calling.input.traits.calls or not len(rows):
            return given.take(rows)
        places = given.places[rows]
        kept = calling.input.load(refs.gather(places), task)
        error, end = (kept.error, places[kept.end]) if kept.error else (given.error, given.end)
        return Loaded(kept.refs, kept.columns, places[kept.places], error, int(end))


def _checked_fields(fields: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    names = (
        tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else (fields,)
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'fields names one or more fields, as in ["label"], not {fields!r}')
    return names


def _verdict(function: Callable[[Any], Any], example: Any) -> bool:
    return bool(function(example))


def _mask(function: Callable[[Any], Any], batch: Any) -> NDArray[np.bool_]:
    result = function(batch)
    mask = np.array(result.numpy(force=True) if torch.is_tensor(result) else result)
    if mask.dtype != np.bool_ or mask.ndim != 1:
        raise TypeError(
            "with batched=True, a filter function returns True or False for each row, as in "
            f'batch["label"] != 0, not {mask.dtype} values of shape {list(mask.shape)}'
        )
    return mask


def _checked_length(mask: NDArray[np.bool_], rows: int) -> NDArray[np.bool_]:
    if len(mask) != rows:
        raise ValueError(
            f"a filter function returned {len(mask)} values for a batch of {rows} rows"
        )
    return mask
