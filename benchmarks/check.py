"""The value check: a shuffled, endless stream must hold the expected examples and no others."""

import numpy as np

from benchmarks.spec import Columns


def find_mismatch(delivered: Columns, expected: Columns, tolerance: float) -> str | None:
    """Describes the first difference, or returns None. Order and repeats are ignored."""
    if delivered.keys() != expected.keys():
        return f"fields are {sorted(delivered)}, expected {sorted(expected)}"
    for name, column in expected.items():
        if _layout(delivered[name]) != _layout(column):
            return f"{name!r} is {_layout(delivered[name])}, expected {_layout(column)}"
    if len({len(column) for column in delivered.values()}) > 1:
        return "fields hold different numbers of examples"

    # A tolerance for pixels must not excuse a wrong label or index.
    limits = {name: 0 if expected[name].dtype == np.int64 else tolerance for name in expected}
    unseen = set(range(_count(expected)))
    for row in _distinct_rows(delivered):
        # Whole examples are matched, so fields that drift out of step are caught too.
        gaps = {name: _gaps(delivered[name][row], column) for name, column in expected.items()}
        wrong_fields = np.sum([gap > limits[name] for name, gap in gaps.items()], axis=0)
        matches = np.flatnonzero(wrong_fields == 0)
        if not matches.size:
            nearest = np.lexsort((np.max(list(gaps.values()), axis=0), wrong_fields))[0]
            name = max(gaps, key=lambda name: gaps[name][nearest] - limits[name])
            return (
                f"example {row} matches no record: {name!r} differs from the nearest by "
                f"{gaps[name][nearest]:g} (tolerance {limits[name]:g})"
            )
        unseen.difference_update(matches.tolist())
    if unseen:
        return f"{len(unseen)} of {_count(expected)} records were never delivered"
    return None


def _count(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _layout(column: np.ndarray) -> str:
    # Some peers give a scalar as a list of one.
    shape = [] if column.shape[1:] == (1,) else list(column.shape[1:])
    return f"{column.dtype}{shape}"


def _distinct_rows(columns: Columns) -> list[int]:
    first: dict[bytes, int] = {}
    for row in range(_count(columns)):
        first.setdefault(b"".join(column[row].tobytes() for column in columns.values()), row)
    return list(first.values())


def _gaps(value: np.ndarray, column: np.ndarray) -> np.ndarray:
    """The largest absolute difference between `value` and each row of `column`."""
    value, column = value.reshape(1, -1), column.reshape(len(column), -1)
    # Subtracting in this order cannot wrap unsigned values, and keeps large integers exact.
    gaps = (np.maximum(value, column) - np.minimum(value, column)).max(axis=1)
    return np.nan_to_num(np.abs(gaps.astype(np.float64)), nan=np.inf)
