"""What torch's tensors and data loading do not say in public."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any


def known_lengths(jagged: Any) -> dict[str, Any]:
    """The least and greatest row length that a jagged tensor remembers, if it does."""
    found = {name: getattr(jagged, f"_maybe_{name}", None) for name in ("min_seqlen", "max_seqlen")}
    return {name: bound for name, bound in found.items() if bound is not None}


def collate_with(kind: type, function: Callable[..., Any]) -> None:
    """Have `default_collate` batch one class with `function`. Failing that, it uses its own."""
    with suppress(ImportError):
        from torch.utils.data._utils.collate import default_collate_fn_map

        default_collate_fn_map[kind] = function


def announce_worker(number: int, count: int, seed: int) -> None:
    """Have `get_worker_info` answer in a process that no DataLoader started.

    Failing that it gives None, and the worker still knows its own share.
    """
    with suppress(ImportError, AttributeError, TypeError):
        from torch.utils.data._utils import worker

        known: Any = {"id": number, "num_workers": count, "seed": seed, "dataset": None}
        worker._worker_info = worker.WorkerInfo(**known)
