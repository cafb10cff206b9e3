"""tf.train's four batch functions, as chains of Dataset methods. No queue is involved."""

from __future__ import annotations

from collections.abc import Mapping

from tfbridge.dataset import Dataset, plan_of, rewritten
from tfbridge.errors import whole_number
from tfbridge.features import Feature
from tfbridge.sources.tfrecord import TFRecordDataset
from tfbridge.storage.patterns import Files


def batch(
    files: Files | Dataset,
    batch_size: int,
    num_threads: int,
    num_epochs: int | None,
    min_after_dequeue: int | None = None,
    *,
    features: Mapping[str, Feature] | None = None,
    seed: int = 0,
    allow_smaller_final_batch: bool = True,
) -> Dataset:
    """Batches in the files' order, which span epochs, as from `tf.train.batch`.

    Args:
        files: TFRecord files, or an unbatched dataset with its own features and transforms.
        batch_size: records in each rank's batch.
        num_threads: loading threads. Unlike TensorFlow's, they never change the order.
        num_epochs: None repeats for ever.
        min_after_dequeue: unused here, as is `seed`, so that all four take the same arguments.
        features: what to read from the files; inferred by default.
        allow_smaller_final_batch: False drops the remainder, as TensorFlow does by default.
    """
    data = _examples(files, features, num_threads)
    data = _repeated(data, num_epochs)
    return data.batch(batch_size, drop_last=not allow_smaller_final_batch)


def shuffle_batch(
    files: Files | Dataset,
    batch_size: int,
    num_threads: int,
    num_epochs: int | None,
    min_after_dequeue: int | None = None,
    *,
    features: Mapping[str, Feature] | None = None,
    seed: int = 0,
    allow_smaller_final_batch: bool = True,
) -> Dataset:
    """As `batch`, with the files shuffled each epoch and the records mixed in a buffer.

    The buffer holds three batches more than `min_after_dequeue`, which defaults to ten batches.
    """
    data = _examples(files, features, num_threads)
    data = _repeated(data, num_epochs)
    data = data.shuffle(_capacity(batch_size, min_after_dequeue), seed=seed)
    return data.batch(batch_size, drop_last=not allow_smaller_final_batch)


def batch_join(
    files: Files | Dataset,
    batch_size: int,
    num_threads: int,
    num_epochs: int | None,
    min_after_dequeue: int | None = None,
    *,
    features: Mapping[str, Feature] | None = None,
    seed: int = 0,
    allow_smaller_final_batch: bool = True,
) -> Dataset:
    """As `batch`, reading `num_threads` files at a time, a record from each in turn."""
    data = _examples(files, features, num_threads)
    data = _interleaved(data, num_threads)
    data = _repeated(data, num_epochs)
    return data.batch(batch_size, drop_last=not allow_smaller_final_batch)


def shuffle_batch_join(
    files: Files | Dataset,
    batch_size: int,
    num_threads: int,
    num_epochs: int | None,
    min_after_dequeue: int | None = None,
    *,
    features: Mapping[str, Feature] | None = None,
    seed: int = 0,
    allow_smaller_final_batch: bool = True,
) -> Dataset:
    """As `shuffle_batch`, reading `num_threads` files at a time."""
    data = _examples(files, features, num_threads)
    data = _interleaved(data, num_threads)
    data = _repeated(data, num_epochs)
    data = data.shuffle(_capacity(batch_size, min_after_dequeue), seed=seed)
    return data.batch(batch_size, drop_last=not allow_smaller_final_batch)


def _examples(
    files: Files | Dataset, features: Mapping[str, Feature] | None, num_threads: int
) -> Dataset:
    threads = whole_number("num_threads", num_threads, 1)
    if not isinstance(files, Dataset):
        return TFRecordDataset(files, features).options(threads)
    if features is not None:
        raise ValueError("a dataset has its own features; features= is only for file names")
    if plan_of(files).traits.batch:
        raise ValueError("this dataset is already batched; leave out its batch()")
    return files.options(threads)


def _interleaved(data: Dataset, readers: int) -> Dataset:
    plan = plan_of(data)
    # Interleaving comes before every stage, so it would change what a take or skip chose.
    if plan.traits.sliced or plan.traits.held or [one.cycle_length for one in plan.sources] != [1]:
        return data
    interleaved = plan.sources[0].changed(cycle_length=int(readers))
    return rewritten(data, lambda root: root.with_sources(lambda _: interleaved))


def _repeated(data: Dataset, num_epochs: int | None) -> Dataset:
    return data.repeat(None if num_epochs is None else whole_number("num_epochs", num_epochs, 1))


def _capacity(batch_size: int, min_after_dequeue: int | None) -> int:
    size = whole_number("batch_size", batch_size, 1)
    floor = 10 * size if min_after_dequeue is None else min_after_dequeue
    return whole_number("min_after_dequeue", floor) + 3 * size
