"""What an opened node knows of the pass that it is in."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tfbridge.columns.memory import Memory
from tfbridge.order.shares import Reader
from tfbridge.runtime.monitor import Monitor
from tfbridge.runtime.placement import thread_count
from tfbridge.runtime.plan import Plan, Sharing
from tfbridge.runtime.pool import Pool

_REMOTE_THREADS = 8


class Equipment:
    """What all nodes of one reader's pass share, however many inputs it has."""

    def __init__(self, plan: Plan, reader: Reader, monitor: Monitor) -> None:
        self.monitor, self.scratch = monitor, Memory()
        self.threads, self.lanes = thread_count(plan, reader), plan.lanes
        nodes = [*plan.root.walk()]
        # A function that may run concurrently often waits, so it can use more threads than cores.
        busy = plan.threads or max(self.threads, *(node.calls_at_once for node in nodes))
        self.read_ahead, self.is_read_ahead_given = plan.read_ahead or busy + 2, plan.read_ahead
        # Threads that wait their turn at a filter's function must not hold up what follows it.
        self.pool = Pool(
            busy * (1 + any(node.traits.calls for node in nodes[:-1]) * plan.traits.held)
        )
        self.remote_pool = Pool(max(self.threads, _REMOTE_THREADS))  # its threads mostly wait

    def close(self) -> None:
        self.pool.close()
        self.remote_pool.close()


@dataclass(frozen=True)
class Context:
    equipment: Equipment
    reader: Reader
    sharing: Sharing
    resources: ExitStack
    even: bool = False
    origin: Any = ()  # from the cursor that the pass resumes at
    first_stream: int = 0  # of random draws; an input's may be moved past those of other inputs
    twin: tuple[
        int, ...
    ] = ()  # sets a random source apart from an earlier input's that draws alike
    fixed_for: str | None = None  # a later stage that needs the same order in every epoch
    is_weighed: bool = False  # whether a later buffer is bounded in bytes
    rows_at_once: int = 1  # how many rows are sure to be read together

    @property
    def monitor(self) -> Monitor:
        return self.equipment.monitor

    @property
    def lanes(self) -> int:
        return self.equipment.lanes if self.sharing is Sharing.RUNS else 0

    @property
    def is_independent(self) -> bool:
        return self.sharing is Sharing.INDEPENDENT
