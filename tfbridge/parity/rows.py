"""Batches from either framework, as plain records that can be matched."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tfbridge.ragged import Ragged

# Each field is an array of numbers, or of bytes objects. Ragged values are flat, beside "/lengths".
Row: TypeAlias = dict[str, NDArray[Any]]

_SKETCH_VALUES = 64


def _leaves(item: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(item, Mapping) or (not path and isinstance(item, tuple | list)):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _leaves(value, f"{path}/{key}" if path else str(key))
    else:
        yield path or "value", _plain(item)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, Ragged | list | tuple):
        return [*map(_plain, value)]
    if hasattr(value, "to_list"):  # TensorFlow's ragged values
        return value.to_list()
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return value
    array = value.numpy() if hasattr(value, "numpy") else np.asarray(value)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
        return _plain(array.tolist())
    return array.astype(np.float32) if str(getattr(array, "dtype", "")) == "bfloat16" else array


def _add(row: Row, name: str, value: Any) -> None:
    leaf = value
    while isinstance(leaf, list) and leaf:
        leaf = next((inner for inner in leaf if not isinstance(inner, list) or inner), [])
    if (
        isinstance(value, list)
        and len({len(v) for v in value if isinstance(v, list) or np.ndim(v)}) > 1
    ):
        row[f"{name}/lengths"] = np.array([len(inner) for inner in value])
        _add(row, name, [item for inner in value for item in inner])
    else:
        row[name] = np.array(value, object if isinstance(leaf, bytes) else None)


def read(
    items: Iterable[Any], batched: bool | None, like: Row | None = None
) -> tuple[list[Row], list[int] | None]:
    """The records and batch sizes. Unless told, fields of one length make an item a batch."""
    rows: list[Row] = []
    sizes = []
    for item in items:
        fields = dict(_leaves(item))
        lengths = {len(v) if isinstance(v, list) or np.ndim(v) else None for v in fields.values()}
        if batched is None and like is not None:
            arrays = [(k, v) for k, v in fields.items() if isinstance(v, np.ndarray) and k in like]
            if arrays and all(like[name].ndim == array.ndim for name, array in arrays):
                batched = False  # it has the axes of one of the other side's records
        batched = len(lengths) == 1 and None not in lengths if batched is None else batched
        records = zip(*fields.values(), strict=True) if batched else [tuple(fields.values())]
        before = len(rows)
        for values in records:
            rows.append({})
            for name, value in zip(fields, values, strict=True):
                _add(rows[-1], name, value)
        sizes.append(len(rows) - before)
    return rows, sizes if batched else None


def _canonical(array: NDArray[Any]) -> bytes:
    """Equal real values get equal bytes, whatever their type, and unequal ones never do."""
    if not array.size:
        return b""
    if array.dtype == object:
        return repr(array.tolist()).encode()
    if array.dtype.kind == "c":
        return b"c" + array.astype(np.complex128).tobytes()
    if array.dtype.kind != "f" and max(-int(array.min()), int(array.max())) > 2**53:
        return b"i" + repr(array.tolist()).encode()  # a float would round these
    return b"f" + array.astype(np.float64).tobytes()


def identity(row: Row) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for name, array in sorted(row.items()):
        digest.update(ascii((name, array.shape if array.size else 0)).encode())
        digest.update(_canonical(array))
    return digest.digest()


def error(ours: NDArray[Any] | None, theirs: NDArray[Any] | None) -> tuple[float, str]:
    """The largest difference in a field, and what it is."""
    if ours is None or theirs is None:
        return math.inf, f"only {'ours' if theirs is None else 'the reference'} has it"
    if not ours.size and not theirs.size:
        return 0, ""
    if ours.shape != theirs.shape:
        return math.inf, f"shape {list(ours.shape)} against {list(theirs.shape)}"
    unequal = np.flatnonzero((ours != theirs) & ((ours == ours) | (theirs == theirs)))
    if not len(unequal):
        return 0, ""
    first, second = ours.ravel()[unequal], theirs.ravel()[unequal]
    if ours.dtype == object or theirs.dtype == object:
        return math.inf, f"{first[0]!r:.40} against {second[0]!r:.40}"
    # Python's integers cannot overflow or round.
    gaps = np.abs(first.astype(object) - second.astype(object)).astype(float)
    worst = int(np.nan_to_num(gaps, nan=math.inf).argmax())
    gap = math.inf if math.isnan(gaps[worst]) else float(gaps[worst])
    return gap, f"{first[worst]} against {second[worst]}"


def sketches(rows: list[Row]) -> NDArray[np.float64]:
    """A few numbers for each record, near each other where the records are."""
    names = sorted({name for row in rows for name in row})
    found = np.zeros((len(rows), len(names), _SKETCH_VALUES))
    for sketch, row in zip(found, rows, strict=True):
        for part, name in zip(sketch, names, strict=True):
            flat = row.get(name, np.empty(0)).ravel()
            values = flat[:: len(flat) // _SKETCH_VALUES + 1]
            if values.dtype == object:
                values = np.frombuffer(
                    hashlib.blake2b(repr(values.tolist()).encode()).digest(), np.uint8
                )
            part[: len(values)] = np.nan_to_num(values.real.astype(np.float32), posinf=0, neginf=0)
    spread = found.std(axis=0)
    scaled: NDArray[np.float64] = (found - found.mean(axis=0)) / np.where(spread > 0, spread, 1)
    return scaled.reshape(len(rows), -1).compress(spread.ravel() > 0, axis=1)
