"""`filter`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tfbridge.errors import SchemaError, flag
from tfbridge.order.refs import Refs
from tfbridge.runtime.node import Node
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.flat_map import Flattening, InnerMap
from tfbridge.stages.map import Map, checked_function

_UNBATCHABLE = (
    "This is the batch that filter(batched=True) is given. Do that before the filter, or give it "
    "fields= with only those that its function reads."
)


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
        super().__init__(InnerMap(input, self.name, test, threads))

    def signature(self) -> object:
        return self.name, self._is_batched, sorted(self._fields or ())

    def field_names(self) -> list[str] | None:
        return self.input.input.field_names()

    def changer(self, field: str) -> str | None:
        return self.input.input.changer(field)

    def has_steps(self, field: str, lead: str) -> bool | None:
        return self.input.input.has_steps(field, lead)

    def may_vary(self, field: str) -> bool:
        return self.input.input.may_vary(field)

    def children(self, calling: Map, refs: Refs, task: Task) -> Loaded:
        # The function sees views, and the rows that it keeps are copied afterwards.
        input = calling.input
        are_kept = input.traits.calls or not input.loader.source  # they may be what is held
        asking = task._replace(own_rows=are_kept)
        if self._is_batched:
            try:
                given, mask = calling.call_on_batch(refs, asking, self._fields)
            except SchemaError as mismatch:
                if "cannot batch" in str(mismatch):
                    mismatch.add_note(_UNBATCHABLE)
                raise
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
    # A copy, so that changes to it are never kept, however its row is held.
    return bool(function(dict(example) if type(example) is dict else example))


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
