"""A running tf.data pipeline as a dataset. TensorFlow is imported only when one is made."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.utils.dlpack

from tfbridge.dataset import Dataset, dataset_of
from tfbridge.errors import extra
from tfbridge.ragged import Ragged
from tfbridge.stages.generate import Generate, Shard
from tfbridge.stages.map import checked_function

_forked_after_use = False


def _note_fork() -> None:
    global _forked_after_use
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    _forked_after_use = bool(getattr(context, "_initialized", False))


os.register_at_fork(after_in_child=_note_fork)


def cpu_tensorflow() -> Any:
    """TensorFlow, with GPUs hidden: on its first op it would take nearly all their memory."""
    if _forked_after_use:
        raise RuntimeError(
            "TensorFlow ran in the parent before this worker was forked, and its threads do not "
            "survive a fork, so it would hang. Use num_workers=0, as tf.data has threads of its "
            'own, or a DataLoader with multiprocessing_context="spawn"'
        )
    with extra("tensorflow", "reference"):
        import tensorflow as tf
    with suppress(RuntimeError):  # it has started already, as its user set it up
        tf.config.set_visible_devices([], "GPU")
    return tf


def from_tensorflow(fn: Callable[[Shard], Any]) -> Dataset:
    """The elements of the `tf.data.Dataset` that `fn(shard)` builds, as torch values.

    As with `from_generator`, `fn` must keep only part `shard.index` of `shard.count`. Tensors
    share TensorFlow's memory where they can, so do not change in place what a `cache()` holds.
    Strings become bytes, ragged tensors `tb.Ragged`, and sparse ones sparse COO tensors.

    ```python
    import tensorflow as tf

    def numbers(shard):
        return tf.data.Dataset.range(100).shard(shard.count, shard.index)

    data = tb.from_tensorflow(numbers)
    ```
    """
    cpu_tensorflow()
    return dataset_of(Generate(partial(_elements, checked_function(fn))))


def _elements(build: Callable[[Shard], Any], shard: Shard) -> Iterator[Any]:
    tf = cpu_tensorflow()
    with tf.device("CPU"):
        data = build(shard)
        if not isinstance(data, tf.data.Dataset):
            raise TypeError(f"from_tensorflow needs a tf.data.Dataset, not {type(data).__name__}")
        elements = iter(data)
    for element in elements:
        yield _converted(tf, element)


def _converted(tf: Any, value: Any) -> Any:
    convert = partial(_converted, tf)
    if isinstance(value, Mapping):
        return {key: convert(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(convert, value))
    if isinstance(value, tf.data.Dataset):
        return [*map(convert, value)]
    if value is None:
        return None
    if isinstance(value, tf.SparseTensor):
        if value.dtype == tf.string:  # torch has no such tensor
            return {
                part: convert(getattr(value, part)) for part in ("indices", "values", "dense_shape")
            }
        shape = value.dense_shape.numpy().tolist()
        return torch.sparse_coo_tensor(
            convert(value.indices).T, convert(value.values), shape, check_invariants=True
        )
    if isinstance(value, tf.RaggedTensor):
        if value.dtype == tf.string:
            return value.to_list()
        return Ragged(convert(value.values), convert(value.row_splits).long())
    if value.dtype == tf.string:
        return value.numpy().tolist() if value.shape.rank else value.numpy()
    try:
        return torch.utils.dlpack.from_dlpack(tf.experimental.dlpack.to_dlpack(value))
    except (
        RuntimeError,
        BufferError,
        tf.errors.OpError,
    ):  # misaligned, or a type that DLPack lacks
        return torch.tensor(value.numpy())
