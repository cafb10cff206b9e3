"""Builds a plan's order for one reader."""

from __future__ import annotations

from dataclasses import replace

from tfbridge.order.deal import Deal, Reader
from tfbridge.order.files import Catalog, Files, RepeatedFiles
from tfbridge.order.records import Buffered, Order, Permuted, Repeated, Window, Windowed
from tfbridge.order.steps import Batches, RepeatedSteps, Steps, WindowedSteps
from tfbridge.runtime.plan import Batch, Plan, Repeat, Shuffle, Stage

# How `shuffle()` mixes data that cannot seek.
SHUFFLE_BYTES = 256 << 20
MIXED_FILES = 16


def build_steps(plan: Plan, catalog: Catalog, reader: Reader) -> Steps:
    """The plan's steps. Those of an unbatched plan are `Batches` of one."""
    stages: list[Stage] = [
        s for s in plan.stages if isinstance(s, Shuffle | Repeat | Window | Batch)
    ]
    split = next((i for i, stage in enumerate(stages) if isinstance(stage, Batch)), len(stages))
    batch = next((stage for stage in stages if isinstance(stage, Batch)), Batch(1, False))
    # A lone reader's run is the whole order, and it need not count any file to know that.
    by_files = plan.by_files and reader.count > 1
    order = _record_order(plan, stages[:split], catalog, by_files)
    steps: Steps = Batches(order, Deal(reader, batch.size, batch.drop_last, plan.even), by_files)
    for stage in stages[split:]:
        if isinstance(stage, Repeat):
            steps = RepeatedSteps(steps, stage.count)
        elif isinstance(stage, Window):
            steps = WindowedSteps(steps, stage)
    return steps


def _record_order(plan: Plan, stages: list[Stage], catalog: Catalog, by_files: bool) -> Order:
    window, rest = _leading_window(stages)
    unshuffled = Files(catalog, plan.cycle_length, plan.block_length)
    files = _prepared_for_shuffles(unshuffled, rest, plan.source.seekable, by_files)
    if by_files or files is not unshuffled:
        files, stages = replace(files, window=window), rest
    order: Order = files
    if (
        by_files
        and len(stages) > 1
        and isinstance(repeat := stages[0], Repeat)
        and isinstance(stages[1], Window)
    ):
        window, stages = _leading_window(stages[1:])
        order = RepeatedFiles(files, repeat.count, window)
    for stage in stages:
        if isinstance(stage, Repeat):
            order = Repeated(order, stage.count)
        elif isinstance(stage, Window):
            order = Windowed(order, stage)
        elif isinstance(stage, Shuffle) and stage.buffer_size is not None:
            order = Buffered(order, stage.buffer_size, stage.seed)
        elif isinstance(stage, Shuffle) and plan.source.seekable:
            order = Permuted(order, stage.seed)
        elif isinstance(stage, Shuffle):
            order = Buffered(order, SHUFFLE_BYTES, stage.seed, in_bytes=True)
    return order


def _leading_window(stages: list[Stage]) -> tuple[Window, list[Stage]]:
    window, rest = Window(), list(stages)
    while rest and isinstance(first := rest[0], Window):
        window = window.then(first)
        del rest[0]
    return window, rest


def _prepared_for_shuffles(
    files: Files, stages: list[Stage], seekable: bool, by_files: bool
) -> Files:
    """Let the first shuffle that asks for it reorder the files."""
    for stage in stages:
        if isinstance(stage, Window):
            break  # reordering the files would change what it chose
        if not isinstance(stage, Shuffle):
            continue
        sizeless = stage.buffer_size is None
        if sizeless and seekable:
            # File order still decides which records a reader's own run holds.
            seed = stage.seed if by_files and stage.shuffle_files else None
            return replace(files, shuffle_seed=seed, at_once=True)
        if stage.shuffle_files:
            return replace(files, shuffle_seed=stage.seed, mixing=MIXED_FILES if sizeless else 1)
    return files
