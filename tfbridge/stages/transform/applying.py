"""`tb.vision.Apply`: a user's function among the ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from tfbridge.columns.kinds import Objects, each_row, resolved
from tfbridge.order.refs import Refs
from tfbridge.ragged import Ragged, mark_variable
from tfbridge.runtime.node import Node, Traits
from tfbridge.runtime.task import Loaded, Task
from tfbridge.stages.map import Calling
from tfbridge.stages.transform.groups import Group
from tfbridge.stages.transform.values import with_own_columns


class Applying(Calling):
    name = "transform"

    def __init__(self, input: Node, group: Group, function: Callable[[Any], Any]) -> None:
        self._images, self._is_followed = group.images, group.reads != group.images
        super().__init__(input, function)

    def own_traits(self) -> Traits:
        return replace(self.input.traits, calls=True, rowwise=False)

    def describe(self) -> list[str]:
        return ["apply"]

    def title(self) -> str:
        return f"Apply({', '.join(self._images)})"

    def changer(self, field: str) -> str | None:
        return self.name if field in self._images else self.input.changer(field)

    def load(self, refs: Refs, task: Task) -> Loaded:
        given = self.input.load(refs, task._replace(fields=None, keeps_turn=False))
        if not len(given):
            return given
        columns, listed = with_own_columns(given.columns, self._images, len(given))
        with task.turn.running(self._guard, 1):
            for name in self._images:
                images = each_row(resolved(columns[name], task.memory), task.memory)
                made = [self._changed(one, given.refs, row) for row, one in enumerate(images)]
                varies = listed.get(name) or isinstance(columns[name], Ragged)
                columns[name] = Objects(map(mark_variable, made) if varies else made)
        self._end_turn(task)
        return given.holding(columns)

    def _changed(self, image: torch.Tensor, refs: Refs, row: int) -> torch.Tensor:
        result = torch.as_tensor(self._call(image, refs, row, None))
        axes = slice(-3, -1) if image.ndim > 2 else slice(2)
        if self._is_followed and result.shape[axes] != image.shape[axes]:
            raise ValueError(
                f"Apply made {list(result.shape)} of {list(image.shape)}, which boxes, masks and "
                "keypoints cannot follow; change sizes with tb.vision's ops"
            )
        return result
