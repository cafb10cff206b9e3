"""Fields that mark places in an image, and follow it as it moves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import ArgumentError, RowError, SchemaError, one_of
from tfbridge.vision.program import Code, Integers, Program

Floats: TypeAlias = NDArray[np.float64]

# For each format, the matrix that takes a box to (left, top, right, bottom).
_TO_EDGES: dict[str, Any] = {
    "xyxy": np.eye(4),
    "yxyx": np.eye(4)[[1, 0, 3, 2]],
    "xywh": np.eye(4) + np.eye(4, k=2),
    "cxcywh": np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)),
}
_MOST_NORMALIZED = 2  # marks do reach a little past their images


class Move(NamedTuple):
    """What one step does to the points (x, y) of each item, and the extent that it leaves."""

    linear: Floats
    shift: Floats
    extent: Floats
    is_stored: bool = False  # whether the points that it is given are the user's own

    def of(self, points: Floats) -> Floats:
        """`points` is [item, any number, 2]."""
        moved: Floats = points @ self.linear.transpose(0, 2, 1) + self.shift[:, None]
        return moved


def moves(program: Program, extent: Integers, rows: Integers) -> Iterator[Move]:
    """For items in these rows of a program whose inputs have `extent`. The first does nothing."""
    size = extent[rows].astype(np.float64)
    still = np.tile(np.eye(2), (len(rows), 1, 1))
    yield Move(still, np.zeros_like(size), size)
    for step in program.each_step():
        if (step[0] > Code.WARP).all():
            continue
        code, arguments = step[0, rows], step[1:, rows].T
        first, second, third = (arguments[:, [at + 1, at]] for at in (0, 2, 4))  # as (x, y)
        linear, shift, after = still.copy(), np.zeros_like(size), size.copy()
        at = code == Code.CROP
        shift[at], after[at] = -first[at], second[at]
        at = code == Code.RESIZE
        linear[at], after[at] = still[at] * (first[at] / size[at])[:, None], first[at]
        at = code == Code.PAD
        shift[at], after[at] = third[at], first[at]
        at = code == Code.FLIP
        linear[at] *= 1 - 2 * arguments[at, None, :2]
        for turn in range(3):
            at = (code == Code.ROT90) & (arguments[:, 0] > turn)
            linear[at], after[at] = [[0, 1], [-1, 0]] @ linear[at], after[at, ::-1]
        at = (code == Code.FLIP) | (code == Code.ROT90)
        shift[at] = after[at] * (linear[at].sum(axis=2) < 0)
        at = code == Code.WARP
        back = arguments[at, 4:].reshape(-1, 2, 3)
        linear[at], after[at] = np.linalg.inv(back[..., :2]), first[at]
        shift[at] = -(linear[at] @ back[..., 2:])[..., 0]
        yield Move(linear, shift, size := after)


def _names(name: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(one, str) for one in names):
        raise TypeError(f"{name} must name fields, not be {given!r}")
    return names


def _require(sound: Any, values: Floats, problem: str, kind: Any) -> None:
    if not sound.all():
        item = int(np.argmin(sound))
        raise RowError(kind, item, f"{values[item].round(4).tolist()} {problem}")


def _in_pixels(points: Floats, stored: Floats, start: Move, normalized: bool) -> Floats:
    """The wrong scale would give marks that are far too small, or remove them all."""
    extent = start.extent
    if not start.is_stored:
        return points * extent[:, None] if normalized else points
    flat = points.reshape(len(points), 2 * points.shape[1])
    _require(np.isfinite(flat).all(axis=1), stored, "is not a place in an image", SchemaError)
    if normalized:
        problem = "seems to be in pixels, so leave out normalized=True"
        _require(flat.max(axis=1) <= _MOST_NORMALIZED, stored, problem, ArgumentError)
        return points * extent[:, None]
    if flat.size and abs(flat).max() <= _MOST_NORMALIZED and extent.min() > 8:
        problem = "seems to be in fractions of the image, so give normalized=True"
        _require((flat % 1 == 0).all(axis=1), stored, problem, ArgumentError)
    return points


@dataclass(frozen=True)
class Masks:
    """A field of ids that follows the image, by nearest pixels. New areas get `fill`."""

    field: str
    fill: int = 0

    def __post_init__(self) -> None:
        _names("field", [self.field])

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,)


@dataclass(frozen=True)
class Boxes:
    """Boxes [N, 4] that follow the image. They are clipped to it, and removed if nothing is left.

    Args:
        field: its name, or the names of four fields that hold one number of each box.
        format: `"xyxy"`, `"xywh"` (COCO), `"cxcywh"` (YOLO) or `"yxyx"` (TensorFlow).
        normalized: whether the numbers are fractions of the image, rather than pixels.
        labels: fields with a row for each box, which goes when its box does.
    """

    field: str | Sequence[str]
    format: str = "xyxy"
    normalized: bool = False
    labels: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        one_of("format", self.format, tuple(_TO_EDGES))
        if len(self.fields) not in (1, 4):
            raise ValueError(f"Boxes takes one field or four, not {self.field!r}")
        object.__setattr__(self, "field", self.fields if len(self.fields) > 1 else self.fields[0])
        object.__setattr__(self, "labels", _names("labels", self.labels))

    @property
    def fields(self) -> tuple[str, ...]:
        return _names("field", self.field)

    def edges(self, boxes: Floats) -> Floats:
        """As (left, top, right, bottom)."""
        return np.dot(boxes, _TO_EDGES[self.format])  # type: ignore[no-any-return]

    def moved(self, boxes: Floats, path: Sequence[Move]) -> tuple[Floats, NDArray[np.bool_]]:
        """The boxes, and which of them are left."""
        corners = self.edges(boxes).reshape(-1, 2, 2)
        corners = _in_pixels(corners, boxes, path[0], self.normalized)
        problem = f'ends before it starts, as a box of format="{self.format}"; is that its format?'
        _require((corners[:, 0] <= corners[:, 1]).all(axis=1), boxes, problem, SchemaError)
        kept = np.ones(len(boxes), bool)
        for move in path:
            four = move.of(corners[:, [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1]])
            corners = np.stack([four.min(axis=1), four.max(axis=1)], axis=1)
            corners = corners.clip(0, move.extent[:, None])
            kept &= (corners[:, 1] - corners[:, 0] > 1e-6).all(axis=1)
        corners = corners / path[-1].extent[:, None] if self.normalized else corners
        return corners.reshape(-1, 4) @ np.linalg.inv(_TO_EDGES[self.format]), kept


@dataclass(frozen=True)
class Keypoints:
    """Points [..., 2] of (x, y) that follow the image, or [..., 3] with a visibility.

    A point that leaves the image keeps its row, and its visibility becomes 0.

    Args:
        field: its name.
        normalized: whether x and y are fractions of the image, rather than pixels.
        pairs: the places of left and right points, which are swapped when the image is mirrored.
    """

    field: str
    normalized: bool = False
    pairs: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        _names("field", [self.field])
        pairs = np.array(self.pairs if len(self.pairs) else np.empty((0, 2), int))
        are_places = pairs.dtype.kind == "i" and (pairs >= 0).all()
        if pairs.shape[1:] != (2,) or not are_places or len(np.unique(pairs)) < pairs.size:
            raise ValueError(f"pairs must be like [(1, 2), (3, 4)], not {self.pairs!r}")
        object.__setattr__(self, "pairs", tuple(map(tuple, pairs.tolist())))

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.field,)

    def moved(self, stored: Floats, path: Sequence[Move]) -> tuple[Floats, NDArray[np.bool_]]:
        """The points, from [N, 2 or 3], and which have been mirrored."""
        result = stored.copy()
        is_marked = (stored[:, 2:] != 0).all(axis=1) & ~np.isnan(stored[:, :2]).any(axis=1)
        points = np.where(is_marked[:, None], stored[:, :2], 0)[:, None]
        points = _in_pixels(points, stored, path[0], self.normalized)
        inside, mirrored = np.ones(len(stored), bool), np.zeros(len(stored), bool)
        for move in path:
            points = move.of(points)
            inside &= ((points[:, 0] >= -1e-6) & (points[:, 0] <= move.extent + 1e-6)).all(axis=1)
            mirrored ^= np.linalg.det(move.linear) < 0
        result[is_marked, :2] = (points[:, 0] / (path[-1].extent if self.normalized else 1))[
            is_marked
        ]
        result[~inside, 2:] = 0
        return result, mirrored


Target: TypeAlias = Boxes | Masks | Keypoints
