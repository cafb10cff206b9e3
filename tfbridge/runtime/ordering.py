"""Builds a plan's order for one reader."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tfbridge.order.deal import ENDLESS, Deal, Reader
from tfbridge.order.files import Catalog, Files, RepeatedFiles
from tfbridge.order.records import Buffered, Order, Permuted, Repeated, Window, Windowed
from tfbridge.order.refs import Blocks
from tfbridge.order.steps import Batches, RepeatedSteps, Steps, WindowedSteps
from tfbridge.runtime.cuts import check_readers
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.plan import Batch, Plan, Repeat, Shuffle, Stage

# How `shuffle()` mixes data that cannot seek.
SHUFFLE_BYTES = 256 << 20
MIXED_FILES = 16


def _split(plan: Plan) -> tuple[list[Stage], list[Stage]]:
    """The ordering stages before `batch`, and those after it."""
    stages: list[Stage] = [
        s for s in plan.stages if isinstance(s, Shuffle | Repeat | Window | Batch)
    ]
    place = stages.index(plan.batch) if plan.batch else len(stages)
    return stages[:place], stages[place + 1 :]


def _in_runs(plan: Plan, reader: Reader) -> bool:
    # A lone reader's run is the whole order, and it need not count any file to know that.
    return plan.by_files and reader.count > 1 and not plan.is_alone(reader)


def build_steps(
    plan: Plan,
    order: Order,
    reader: Reader,
    monitor: Monitor,
    rehearse: Callable[[Callable[[], Blocks]], None],
) -> Steps:
    """The plan's steps. Those of an unbatched plan are `Batches` of one."""
    batch, alone = plan.batch or Batch(1, False), plan.is_alone(reader)
    deal = Deal(Reader() if alone else reader, batch.size, batch.drop_last, plan.even)
    later, in_runs = _split(plan)[1], _in_runs(plan, reader)
    loses_tail = deal.reader.world_size > 1 and plan.even and batch == Batch(1, False)
    fixed_order_steps = None
    if loses_tail and not plan.shuffled and not _records(plan).endless:
        fixed_order_steps = min(_leading_window(later)[0].stop, ENDLESS)
    steps: Steps = Batches(order, deal, in_runs, rehearse, fixed_order_steps)
    for stage in later:
        if isinstance(stage, Repeat):
            steps = RepeatedSteps(steps, stage.count, not alone)
        elif isinstance(stage, Window):
            if alone and reader.count > 1:
                check_readers(stage, counted=False)
                part = stage.part(reader.worker, reader.workers)
                steps = WindowedSteps(steps, part, monitor.takes.settler(stage))
                continue
            if in_runs:
                check_readers(stage, counted=True)
            steps = WindowedSteps(steps, stage)
    return steps


def _records(plan: Plan) -> Plan:
    return replace(plan, stages=tuple(_split(plan)[0]))


def order_over(
    plan: Plan,
    order: Order,
    reader: Reader,
    monitor: Monitor,
    stages: list[Stage] | None = None,
) -> Order:
    """Apply the plan's stages before `batch`, or what is left of them, to an order."""
    for stage in _split(plan)[0] if stages is None else stages:
        if isinstance(stage, Repeat):
            order = Repeated(order, stage.count, not plan.is_alone(reader))
        elif isinstance(stage, Window) and plan.is_alone(reader) and reader.count > 1:
            check_readers(stage, counted=False)
            # Rank by rank, so that ranks get equally many.
            part = stage.part(reader.worker * reader.world_size + reader.rank, reader.count)
            order = Windowed(order, part, monitor.takes.settler(stage))
        elif isinstance(stage, Window):
            order = Windowed(order, stage)
        elif isinstance(stage, Shuffle) and stage.buffer_size is not None:
            order = Buffered(order, stage.buffer_size, stage.seed, monitor.watch_shuffle)
        elif isinstance(stage, Shuffle) and plan.seekable:
            order = Permuted(order, stage.seed)
        elif isinstance(stage, Shuffle):
            order = Buffered(order, SHUFFLE_BYTES, stage.seed, monitor.watch_shuffle, in_bytes=True)
    return order


def order_of_files(plan: Plan, catalog: Catalog, reader: Reader, monitor: Monitor) -> Order:
    stages, in_runs = _split(plan)[0], _in_runs(plan, reader)
    window, rest = _leading_window(stages)
    unshuffled = Files(catalog, plan.cycle_length, plan.block_length)
    files = _prepared_for_shuffles(unshuffled, rest, plan.seekable, in_runs)
    if plan.is_alone(reader):
        files = replace(files, whole_files_for=reader)
    if in_runs or files is not unshuffled:
        files, stages = replace(files, window=window), rest
    order: Files | RepeatedFiles = files
    while in_runs and _cuts_before_shuffling(stages):
        repeat, (window, stages) = stages[0], _leading_window(stages[1:])
        assert isinstance(repeat, Repeat)
        order = RepeatedFiles(order, repeat.count, window)
    return order_over(plan, order, reader, monitor, stages)


def _cuts_before_shuffling(stages: list[Stage]) -> bool:
    return isinstance(next((one for one in stages if not isinstance(one, Repeat)), None), Window)


def _leading_window(stages: list[Stage]) -> tuple[Window, list[Stage]]:
    window, rest = Window(), list(stages)
    while rest and isinstance(first := rest[0], Window):
        window = window.then(first)
        del rest[0]
    return window, rest


def _prepared_for_shuffles(
    files: Files, stages: list[Stage], seekable: bool, in_runs: bool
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
            seed = stage.seed if in_runs and stage.shuffle_files else None
            return replace(files, shuffle_seed=seed, at_once=True)
        if stage.shuffle_files:
            return replace(files, shuffle_seed=stage.seed, mixing=MIXED_FILES if sizeless else 1)
    return files
