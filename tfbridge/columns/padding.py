"""Pads arrays that differ along axes other than the first."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.columns.memory import Array, Memory
from tfbridge.columns.sequences import pad_bytes
from tfbridge.errors import ArgumentError, RowError, whole_number
from tfbridge.order.refs import Integers

Axes = tuple[int, ...]


def checked_axes(axis: Any) -> dict[str, Axes]:
    if not isinstance(axis, Mapping | None):
        raise TypeError(f'axis names each field\'s, as in {{"mel": -1}}, not {axis!r}')
    return {
        field: tuple(
            whole_number("axis", one, None) for one in (own if isinstance(own, Sequence) else [own])
        )
        for field, own in (axis or {}).items()
    }


class VaryingAxes:
    """Which axes of a field its lengths describe. It must be the same in every batch.

    They are those that are stated, or declared, or else those that vary in the first batch and in
    any shapes that `others` gives.
    """

    def __init__(self, stated: Mapping[str, Axes], features: Mapping[str, Any]) -> None:
        self.stated, self._features = stated, features
        self._known: dict[str, tuple[Axes, Integers]] = {}  # with the first shape

    def of(self, field: str, shapes: Integers, others: Callable[[], list[Axes]]) -> Axes:
        if field not in self._known:
            self._known.setdefault(field, (self._first(field, shapes, others), shapes[0]))
        axes, first = self._known[field]
        if len(first) != shapes.shape[1] or field in self.stated:
            first = shapes[0]
        differs = shapes != first
        differs[:, [axis for axis in axes if axis < len(first)]] = False
        if differs.any():
            row, varying = int(differs.any(axis=1).argmax()), _varying(np.vstack([first, shapes]))
            problem = (
                f"this has shape {shapes[row].tolist()} and another has {first.tolist()}, but its "
                f"lengths were taken along axis {_shown(axes)}; say which axes vary with "
                f"axis={{{field!r}: {_shown(varying)}}}"
            )
            raise RowError(ArgumentError, row, problem, field)
        return axes

    def _first(self, field: str, shapes: Integers, others: Callable[[], list[Axes]]) -> Axes:
        count = shapes.shape[1]
        if stated := self.stated.get(field):
            if not all(-count <= axis < count for axis in stated):
                raise ValueError(f"{field!r} has {count} axes, so axis cannot be {_shown(stated)}")
            return tuple(sorted({axis % count for axis in stated}))
        declared = getattr(self._features.get(field), "shape", ())
        free = tuple(axis for axis, size in enumerate(declared) if size is None)
        if free and len(declared) == count:
            sizes = np.array([size or 0 for size in declared])
            if ((shapes == sizes) | (sizes == 0)).all():
                return free
        more = [] if _varying(shapes) else [shape for shape in others() if len(shape) == count]
        return _varying(np.vstack([shapes, *more])) or (0,)


def _varying(shapes: Integers) -> Axes:
    return tuple(np.flatnonzero((shapes != shapes[0]).any(axis=0)).tolist())


def _shown(axes: Axes) -> int | Axes:
    return axes[0] if len(axes) == 1 else axes


def padded_along(
    arrays: Sequence[Array], axes: Axes, multiple: int, pad: float, field: str, memory: Memory
) -> tuple[Array, Integers]:
    """The batch, and each row's lengths: one number, or one for each of several axes."""
    shapes = np.array([array.shape for array in arrays])
    largest, dtype = shapes.max(axis=0), np.result_type(*{array.dtype for array in arrays})
    largest[[*axes]] += -largest[[*axes]] % multiple
    dense = memory.empty((len(arrays), *largest.tolist()), dtype)
    dense[...] = np.frombuffer(pad_bytes(pad, dtype, field), dtype)
    for row, array in zip(dense, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return dense, np.ascontiguousarray(shapes[:, axes[0] if len(axes) == 1 else [*axes]])
