"""A dataset as plain data: its source, its stages and its settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tfbridge.order.deal import ENDLESS
from tfbridge.order.records import Window
from tfbridge.runtime.source import Source
from tfbridge.vision.program import Op


@dataclass(frozen=True)
class Shuffle:
    buffer_size: int | None
    seed: int
    shuffle_files: bool


@dataclass(frozen=True)
class Repeat:
    count: int | None


@dataclass(frozen=True)
class Batch:
    size: int
    drop_last: bool


@dataclass(frozen=True)
class Map:
    function: Callable[..., Any]
    seed: int | None = None  # with one, the function also gets a random generator


@dataclass(frozen=True)
class Transform:
    groups: tuple[tuple[tuple[str, ...], tuple[Op, ...]], ...]  # (fields, their ops)
    seed: int


Stage: TypeAlias = Shuffle | Repeat | Window | Batch | Map | Transform


@dataclass(frozen=True)
class Plan:
    source: Source
    stages: tuple[Stage, ...] = ()
    cycle_length: int = 1
    block_length: int = 1
    with_key: bool = False
    skip_errors: bool = False
    max_errors: int = 100
    by: str = "auto"
    rank: int | None = None
    world_size: int | None = None
    even: bool = True
    threads: int | None = None
    read_ahead: int | None = None

    def then(self, stage: Stage) -> Plan:
        return replace(self, stages=(*self.stages, stage))

    @property
    def batched(self) -> bool:
        return any(isinstance(stage, Batch) for stage in self.stages)

    @property
    def by_files(self) -> bool:
        return self.by == "files" or (self.by == "auto" and not self.source.seekable)

    @property
    def endless(self) -> bool:
        endless = False
        for stage in self.stages:
            if isinstance(stage, Repeat):
                endless = stage.count is None or (endless and stage.count > 0)
            elif isinstance(stage, Window):
                endless &= stage.stop >= ENDLESS
        return endless
