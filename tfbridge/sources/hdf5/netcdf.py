"""netCDF's packed numbers, unpacked as xarray does."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import h5py
import numpy as np

from tfbridge.columns.memory import Array
from tfbridge.errors import ArgumentError
from tfbridge.order.refs import Integers
from tfbridge.sources.hdf5.links import as_text, find

_SCALE, _OFFSET = "scale_factor", "add_offset"
_FILLS = "_FillValue", "missing_value"


class Packing(NamedTuple):
    scale: Any
    offset: Any
    fills: tuple[Any, ...]
    kind: str | None  # of integers that are stored with the other sign


def is_packed(dataset: h5py.Dataset) -> bool:
    return _SCALE in dataset.attrs or _OFFSET in dataset.attrs


def require_not_packed(name: str, path: str, dataset: h5py.Dataset) -> None:
    if is_packed(dataset):
        problem = (
            f"it has a {_SCALE} or an {_OFFSET}, so its stored numbers are not its values. Give "
            f"the key as tb.HDF5Field({path!r}, unpack=True), or unpack=False for those numbers"
        )
        raise ArgumentError.at(name, problem, field=path)


def packing_at(path: str, group: h5py.Group) -> Packing:
    return _packing(find(group, path))


def _packing(dataset: h5py.Dataset) -> Packing:
    attributes = dataset.attrs
    scale, offset = (
        np.ravel(attributes[n])[0] if n in attributes else None for n in (_SCALE, _OFFSET)
    )
    fills = [one for name in _FILLS for one in np.ravel(attributes.get(name, ())) if one == one]
    sign = attributes.get("_Unsigned", "")
    stated = as_text(sign) if isinstance(sign, str | bytes) else ""
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((dataset.dtype.kind, stated))
    return Packing(scale, offset, tuple(fills), kind)


def unpacked_dtype(dataset: h5py.Dataset) -> np.dtype[Any] | None:
    """None if there is nothing to apply."""
    (scale, offset, fills, kind), stored = _packing(dataset), dataset.dtype
    if scale is not None and scale.dtype.kind == "f":
        is_exact = stored.kind == "f" or stored.itemsize != 4
        if offset is None or (offset.dtype == scale.dtype and is_exact):
            return np.dtype(str(scale.dtype.name))
    if scale is not None or offset is not None:
        return np.dtype(np.float64)
    if fills:
        return np.dtype(
            np.float32 if stored.itemsize <= (4 if stored.kind == "f" else 2) else float
        )
    return np.dtype(f"{kind}{stored.itemsize}") if kind else None


def unpacked(stored: Array, packings: Sequence[Packing], counts: Integers, out: Array) -> Array:
    """Each packing is for so many rows."""
    start = 0
    for packing, run in groupby(zip(packings, counts.tolist(), strict=True), lambda pair: pair[0]):
        stop = start + sum(count for _, count in run)
        raw, values = stored[start:stop], out[start:stop]
        values[...] = raw.view(f"{packing.kind}{raw.itemsize}") if packing.kind else raw
        for fill in packing.fills:
            values[raw == fill] = np.nan
        if packing.scale is not None:
            values *= packing.scale
        if packing.offset is not None:
            values += packing.offset
        start = stop
    return out
