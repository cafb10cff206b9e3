"""Fields that lie inside a user's values, as columns of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tfbridge.columns.images import holds_bytes
from tfbridge.columns.kinds import (
    Collated,
    Column,
    Columns,
    Objects,
    Unequal,
)
from tfbridge.columns.memory import Array
from tfbridge.columns.names import (
    ROOT,
    Nested,
    field_of,
    no_such_field,
    parted,
    parts_of,
    updated,
)
from tfbridge.columns.tree import each_leaf
from tfbridge.ragged import Ragged, is_variable


def with_own_columns(
    given: Columns, names: list[str], count: int
) -> tuple[Columns, dict[str, bool]]:
    """The columns, with one for each name, taken out of a user's values where it lay in them.

    For each that came from single examples, also whether those have a variable length.
    """
    columns, listed = dict(given), {}
    for name in names:
        whole = columns.get(ROOT)
        if name in columns:
            pass
        elif isinstance(whole, Collated):
            columns[name] = _of_batch(name, _field(whole.batch, name), count)
        elif isinstance(whole, Objects):
            columns[name] = Objects(_field(example, name) for example in whole)
            columns[ROOT] = Objects(updated(example, {name: None}) for example in whole)
        else:
            raise no_such_field(columns, name, "transform")
        if isinstance(values := columns[name], Objects):
            columns[name], listed[name] = _listed(values), all(map(is_variable, values))
    return columns, listed


def _field(item: Any, name: str) -> Any:
    if isinstance(value := field_of(item, name, "transform"), Mapping):
        raise no_such_field(item, name, "transform")
    return value


def _of_batch(name: str, value: Any, count: int) -> Column:
    if len(value) != count:
        raise ValueError(
            f"{name!r} has {len(value)} rows in a batch of {count} records; put transform "
            "before the map that changed it"
        )
    if isinstance(value, Ragged):
        return Ragged(_array(value.values), _array(value.offsets))
    return _listed(value) if isinstance(value, list | tuple) else _array(value)


def _listed(rows: Sequence[Any]) -> Column:
    is_text = any(isinstance(one, str) for one in each_leaf([*rows], into_lists=True))
    return list(rows) if is_text or holds_bytes(list(rows)) else Unequal(map(_array, rows))


def _array(value: Any) -> Array:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def with_views(given: Columns, name: str, views: dict[str, Column]) -> Columns:
    """With `name/view` for each view, in place of a field."""
    columns = {key: one for key, one in given.items() if key != name}
    *parents, last = parts_of(next(key for key in given if key == name))
    for view, column in views.items():
        key = Nested.of((*parents, f"{last}/{view}")) if parents else f"{last}/{view}"
        if key in columns:
            raise ValueError(
                f"the view {view!r} would replace the field {key!r}; give it another name"
            )
        columns[key] = column
    if isinstance(whole := columns.get(ROOT), Collated):
        columns[ROOT] = Collated(parted(whole.batch, name, views))
    elif isinstance(whole, Objects):
        columns[ROOT] = Objects(parted(example, name, views) for example in whole)
    return columns
