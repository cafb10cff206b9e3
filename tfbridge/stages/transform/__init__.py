"""`transform`: `tb.vision` ops, which read images where they lie and write them in their place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from tfbridge.errors import one_of, whole_number
from tfbridge.runtime.node import Node
from tfbridge.stages.transform.applying import Applying
from tfbridge.stages.transform.groups import Group, View
from tfbridge.stages.transform.node import Transform
from tfbridge.vision.geometry import ChannelsFirst
from tfbridge.vision.policies import Apply
from tfbridge.vision.program import Op


def transformed(input: Node, ops: Mapping[Any, Any], seed: int, layout: str | None) -> Node:
    """One stage, unless a user's function comes between ops: that must wait for its turn."""
    one_of("layout", layout, (None, "channels_first", "channels_last"))
    if not isinstance(ops, Mapping):
        raise TypeError(f"transform takes {{field: [ops]}}, not {ops!r}")
    seed, numbers, waiting = whole_number("seed", seed, None), count(), list[Group]()
    for fields, given in ops.items():
        views = {name: _parted(listed) for name, listed in _views(given).items()}
        group = Group.of(
            fields, [View(name, next(numbers), own[0]) for name, (own, _) in views.items()]
        )
        waiting.append(group)
        for name, (runs, functions) in views.items():
            for function, run in zip(functions, runs[1:], strict=True):
                if layout == "channels_first":
                    raise ValueError('Apply does not take layout="channels_first"; use map()')
                later = group.going_on(name, View("", next(numbers), run))
                input = Transform(input, waiting, seed, layout) if waiting else input
                input, waiting = Applying(input, later, function.fn), [later] if run else []
    return Transform(input, waiting, seed, layout) if waiting or not ops else input


def _views(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        return {"": given}
    if not given or not all(isinstance(name, str) and name for name in given):
        raise TypeError(f"views must be {{name: [ops]}}, not {given!r}")
    return given


def _parted(listed: Any) -> tuple[list[tuple[Op, ...]], list[Apply]]:
    """The runs of ops, and the functions between them."""
    runs, functions, layouts = [list[Op]()], [], []
    for op in listed if isinstance(listed, Sequence) else (listed,):
        if isinstance(op, Apply):
            layouts += [one for one in runs[-1] if isinstance(one, ChannelsFirst)]
            runs[-1:] = [one for one in runs[-1] if not isinstance(one, ChannelsFirst)], []
            functions.append(op)
        elif isinstance(op, Op):
            runs[-1].append(op)
        else:
            raise TypeError(f"{op!r} is not a tb.vision op; give functions to Apply() or map()")
    runs[-1] += layouts
    return [*map(tuple, runs)], functions
