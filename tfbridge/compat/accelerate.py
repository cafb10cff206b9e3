"""Accelerate's wrappers say nothing to a dataset, except that they call its `set_epoch`."""

from __future__ import annotations

from types import CodeType

REFUSAL = (
    "this dataset already shares its records among ranks, and accelerator.prepare() would share "
    "them again and lose most. Leave the loader out of prepare(), or use "
    "tb.Loader(data, device=accelerator.device)"
)
_SHARDING_WRAPPERS = ("DataLoaderDispatcher.", "IterableDatasetShard.")


def shards_again(caller: CodeType) -> bool:
    """Whether this is a method of a wrapper that divides the items among ranks."""
    return caller.co_qualname.startswith(_SHARDING_WRAPPERS)


def skips_batches(caller: CodeType) -> bool:
    """Whether this is the function that resumes by making a DataLoader anew."""
    return caller.co_qualname.partition(".")[0] == "skip_first_batches"
