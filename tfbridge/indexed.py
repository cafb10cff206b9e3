"""A dataset's rows by number, for samplers and trainers that shard by themselves."""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from tfbridge.columns.kinds import as_batch
from tfbridge.columns.memory import Memory
from tfbridge.errors import FileChangedError
from tfbridge.forks import Working
from tfbridge.ipc.segments import SharedMemory
from tfbridge.ipc.sending import for_dataloader
from tfbridge.order.refs import Integers, Refs
from tfbridge.order.shares import Reader
from tfbridge.runtime import nesting, queries
from tfbridge.runtime.placement import process_rank, this_reader, thread_count
from tfbridge.runtime.plan import Plan
from tfbridge.runtime.pool import Jobs
from tfbridge.runtime.reading import Drawn, Stream
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.positional import check_seeks, with_own_draws
from tfbridge.stages.select import positions_of

_FEWEST_CHEAP_ROWS = 256  # for each thread, where a row may take only a microsecond


class _OpenRows:
    """The files and threads of one process, kept from one fetch to the next."""

    def __init__(self, plan: Plan) -> None:
        threads = thread_count(plan, this_reader(process_rank()))
        self.process, self.is_sent = os.getpid(), nesting.own_worker() is not None
        self.memory = SharedMemory() if self.is_sent else Memory()
        with ExitStack() as stack:
            self.stream: Stream[Any] = stack.enter_context(
                queries.opened(replace(plan, threads=threads), Reader())
            )
            self.rows = self.stream.root.block(0, None)
            self.jobs = Jobs(self.stream.equipment.pool)
            weakref.finalize(self, _close, stack.pop_all(), self.process)


def _close(stack: ExitStack, process: int) -> None:
    if os.getpid() == process:  # a forked child has these objects but not their threads
        stack.close()


class IndexedDataset(Dataset[Any]):
    """What `Dataset.indexed` returns. `[i]` gives an example, and `[rows]` a batch."""

    def __init__(self, plan: Plan, *, is_random: bool) -> None:
        if plan.traits.batch or plan.traits.endless:
            stage = "batch" if plan.traits.batch else "an endless repeat"
            raise ValueError(f"indexed cannot follow {stage}; leave that to the DataLoader")
        check_seeks(plan.root, "indexed")
        self._plan, self._is_random = plan, is_random
        self._count = queries.count_of(plan.root)
        self._opened: _OpenRows | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, str):
            raise TypeError(f"rows are looked up by number; for a field, use column({rows!r})")
        if isinstance(rows, slice | Sequence) or np.ndim(rows):
            return self._fetch(positions_of(rows, self._count, "indexed"), as_one=True)
        return self.__getitems__([operator.index(rows)])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """Examples, loaded together. Any that are skipped are left out."""
        positions = positions_of(rows, self._count, "indexed")
        return self._fetch(positions, as_one=False) if len(positions) else []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def __repr__(self) -> str:
        return f"<IndexedDataset of {self._count:,} examples>"

    def _fetch(self, positions: Integers, *, as_one: bool) -> Any:
        if not len(positions):
            raise ValueError("a batch needs at least one row")
        opened = self._opened
        if opened is None or opened.process != os.getpid():
            opened = self._opened = _OpenRows(self._plan)
        if len(opened.rows) != self._count:
            raise FileChangedError(
                f"the data had {self._count:,} records when indexed was called, and now has "
                f"{len(opened.rows):,}; make the dataset again"
            )
        refs = opened.rows.gather(positions)
        if self._is_random:
            refs.epoch[:] = int(torch.randint(2**62, (), device="cpu"))
            with_own_draws(refs, np.arange(len(refs)))
        work = partial(_loaded, opened, as_one)
        try:
            drawn = Drawn(refs, lambda _: None, [0, len(refs)])
            result = opened.stream.run(work, drawn, memory=opened.memory if as_one else None)
        except FileChangedError:
            self._opened = None
            raise
        if (value := opened.stream.checked(result)) is None:
            raise result[1].skipped[-1][0]._as_last_of("every row that was asked for was skipped")
        return for_dataloader(value, is_ours=False) if opened.is_sent else value


def _loaded(opened: _OpenRows, as_one: bool, drawn: Drawn, task: Task) -> tuple[Any, bool, int]:
    root, task = opened.stream.root, task._replace(for_batch=as_one)
    fewest = _FEWEST_CHEAP_ROWS if root.traits.rowwise else 1
    threads = min(opened.stream.equipment.threads, len(drawn.refs) // fewest)
    if threads < 2 or root.traits.calls:
        loaded = task.resolved(root, root.load(drawn.refs, task))
    else:
        loaded = task.merged(root, _side_by_side(opened, drawn.refs, task, threads))
    if not len(loaded):
        return None, False, 0
    if as_one:
        return task.placed(root, loaded.refs, as_batch, loaded.columns, task.memory), True, 0
    return task.examples(root, loaded)[1], True, 0


def _side_by_side(opened: _OpenRows, refs: Refs, task: Task, threads: int) -> list[Loaded]:
    root, own = opened.stream.root, task._replace(memory=task.scratch)

    def load(rows: Integers) -> Loaded:
        with Working():
            part = own.resolved(root, root.load(refs.gather(rows), own))
        return Loaded(part.refs, part.columns, rows[part.places])

    first, *rest = np.array_split(np.arange(len(refs)), threads)
    jobs = [opened.jobs.submit(partial(load, rows)) for rows in rest]
    try:
        return [load(first), *(job.take() for job in jobs)]
    finally:
        for job in jobs:
            job.wait()
