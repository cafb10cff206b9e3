"""Ops that move pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tfbridge.errors import one_of, whole_number
from tfbridge.vision.program import HEIGHT, METHODS, WIDTH, Code, Draws, Op, Program


def checked_size(size: Sequence[int]) -> tuple[int, int]:
    """A (height, width) argument."""
    if not hasattr(size, "__len__") or len(size) != 2:
        raise ValueError(f"size must be (height, width), not {size!r}")
    return whole_number("height", size[0], 1), whole_number("width", size[1], 1)


@dataclass
class Resize(Op):
    """Resize to `size`, (height, width), with the pixels that TensorFlow gives.

    | `method` | TensorFlow |
    |---|---|
    | `bilinear` | `tf.image.resize` |
    | `antialias` | `tf.image.resize(antialias=True)` |
    | `nearest` | `tf.image.resize(method="nearest")` |
    | `tf1` | `tf.compat.v1.image.resize_bilinear` |
    | `tf1_nearest` | `tf.compat.v1.image.resize_nearest_neighbor` |
    """

    size: tuple[int, int]
    method: str = "bilinear"

    def __post_init__(self) -> None:
        self.size = checked_size(self.size)
        one_of("method", self.method, METHODS)

    def compile(self, program: Program, draws: Draws, leader: Program | None) -> None:
        program.add(Code.RESIZE, *self.size, METHODS.index(self.method))
        program.sizes[:, HEIGHT : WIDTH + 1] = self.size
