"""Runs programs on a batch, and decodes no more of each image than they read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.vision.program import AREA, Allocate, Clips, Code, Integers, Program
from tfbridge.vision.raster import Region

_REDUCTIONS = np.array([1, 2, 4, 8])


def run(
    programs: Sequence[Program], clips: Clips, empty: Allocate, scratch: Allocate
) -> list[NDArray[Any]]:
    """Each program's results, end to end in one flat array."""
    if clips.may_reduce is not None:
        programs, clips = _reduced(programs, clips)
    outs = [empty([int(one.sizes.prod(axis=1).sum())], one.dtype) for one in programs]
    jobs = [(one.transformer(clips), out) for one, out in zip(programs, outs, strict=True)]
    if isinstance(clips.pixels, native.Spans):
        if any(one.needs_fractions for one in programs):
            clips.require_fractions()
        for transformer, out in jobs:
            transformer.run(clips.pixels, out)
        return outs
    # One at a time, so that each is transformed while it is still in the processor's cache.
    counts = clips.sizes.prod(axis=1)
    if len(programs) == 1 and not programs[0].length and not programs[0].channels_first:
        canvas, starts, jobs = outs[0], np.cumsum(counts) - counts, []
    else:
        canvas, starts = scratch([int(counts.max(initial=0))], np.uint8), np.zeros_like(counts)
    regions = np.array([_region_needed(one, clips) for one in programs])
    needed = np.hstack([regions[..., :2].min(axis=0), regions[..., 2:].max(axis=0)])
    each = zip(clips.sizes.tolist(), starts.tolist(), needed.tolist(), strict=True)
    for row, ((_, *shape), start, region) in enumerate(each):
        pixels = np.ndarray(shape, np.uint8, canvas, start)
        clips.pixels(row, pixels, Region(*region))
        for transformer, out in jobs:
            transformer.run_row(row, pixels, out)
    return outs


def _region_needed(program: Program, clips: Clips) -> Integers:
    """A `Region` for each input."""
    height, width = clips.sizes[:, AREA].T
    is_mirrored = np.zeros(len(width), bool)
    for code, a, b, c, d, *_ in program.each_step():
        if (code == Code.CROP).all():
            left = np.where(is_mirrored, width - b - d, b)
            return np.stack([a, left, a + c, left + d], axis=1).astype(np.int64)
        if not ((code == Code.FLIP) & (b == 0)).all():  # only left to right is followed
            break
        is_mirrored ^= a != 0
    return np.stack([0 * height, 0 * width, height, width], axis=1)


def _reduced(programs: Sequence[Program], clips: Clips) -> tuple[list[Program], Clips]:
    """For smaller inputs, where every program starts by shrinking them at least as much."""
    shrinks = np.min([_shrinking(one, clips) for one in programs], axis=0) * clips.may_reduce
    by = _REDUCTIONS[np.searchsorted(_REDUCTIONS[1:], shrinks, side="right"), None]
    sizes, smaller = clips.sizes.copy(), []
    sizes[:, AREA] = -(-sizes[:, AREA] // by)
    for program in programs:
        smaller.append(program := replace(program, steps=program.steps.copy()))
        whole = sizes[:, AREA]
        for step in program.each_step():
            if (step[0] == Code.CROP).all():
                corner, size = np.round(step[1:3].T / by), np.ceil(step[3:5].T / by)
                size = np.minimum(size, whole)
                step[1:3], step[3:5], whole = np.minimum(corner, whole - size).T, size.T, size
            elif not (step[0] == Code.FLIP).all():
                break
    return smaller, replace(clips, sizes=sizes)


def _shrinking(program: Program, clips: Clips) -> NDArray[Any]:
    """How many times each input is shrunk by a resize that only crops and flips come before."""
    size = clips.sizes[:, AREA].T
    for code, a, b, c, d, *_ in program.each_step():
        if (code == Code.RESIZE).all():
            least: NDArray[Any] = np.minimum(size[0] / a, size[1] / b)
            return least
        if (code == Code.CROP).all():
            size = np.stack([c, d])
        elif not (code == Code.FLIP).all():
            break
    return np.ones(len(clips.sizes))
