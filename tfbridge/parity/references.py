"""Real TensorFlow pipelines over TFRecord files. Only declarations and file names come from us."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from tfbridge.errors import whole_number
from tfbridge.features import (
    BYTES_LIST,
    FLOAT_LIST,
    INT_LIST,
    Audio,
    Feature,
    Float,
    Image,
    Int,
    ListFeature,
    Raw,
    SerializedTensor,
    dtype_name,
    split_schema,
)
from tfbridge.sources.example.ids import Hashed, Lookup
from tfbridge.sources.tensorflow import cpu_tensorflow
from tfbridge.sources.tfrecord import TFRecordDataset
from tfbridge.storage.files import DataFile
from tfbridge.storage.framing import HEADER_BYTES, detect_compression
from tfbridge.storage.patterns import Files

Batches = Iterator[dict[str, list[Any]]]
Example = dict[str, Any]


def queue_reference(
    files: Files,
    features: Mapping[str, Feature] | None = None,
    *,
    batch_size: int,
    num_threads: int = 1,
    num_epochs: int = 1,
    min_after_dequeue: int | None = None,
    join: bool = False,
    seed: int = 0,
    map: Callable[[Example], Example] | None = None,
) -> Batches:
    """Batches from TF1 queue runners: a file-name queue, `TFRecordReader` and `tf.train.batch`.

    With `min_after_dequeue` the files are shuffled and it is `shuffle_batch`; with `join`, each
    thread has a reader of its own. `map` takes and returns one example's TensorFlow tensors.
    """
    tf = cpu_tensorflow()
    v1, shuffled = tf.compat.v1, min_after_dequeue is not None
    paths, compression, parse = _prepared(tf, files, features, map)
    with tf.Graph().as_default() as graph:
        names = v1.train.string_input_producer(paths, num_epochs, shuffled, seed)
        options = tf.io.TFRecordOptions(compression)
        reads = [
            [v1.TFRecordReader(options=options).read(names)[1]]
            for _ in range(num_threads if join else 1)
        ]
        arguments: dict[str, Any] = {
            "batch_size": whole_number("batch_size", batch_size, 1),
            "capacity": (min_after_dequeue or 0) + 3 * batch_size,
            "allow_smaller_final_batch": True,
        }
        arguments |= {"min_after_dequeue": min_after_dequeue, "seed": seed} if shuffled else {}
        arguments |= {} if join else {"num_threads": num_threads}
        batcher = getattr(v1.train, f"{'shuffle_' * shuffled}batch{'_join' * join}")
        payloads = batcher(reads if join else reads[0], **arguments)
        payload = v1.placeholder(tf.string, ())
        example, ready = parse(payload), v1.local_variables_initializer()

    def batches() -> Batches:
        session, coordinator = v1.Session(graph=graph), v1.train.Coordinator()
        session.run(ready)
        with graph.as_default():
            runners = v1.train.start_queue_runners(session, coordinator)
        try:
            with suppress(tf.errors.OutOfRangeError):
                while True:
                    yield _columns(
                        session.run(example, {payload: one}) for one in session.run(payloads)
                    )
        finally:
            coordinator.request_stop()
            try:
                coordinator.join(runners)  # which raises what a reader met
            finally:
                session.close()

    return batches()


def tf_data_reference(
    files: Files,
    features: Mapping[str, Feature] | None = None,
    *,
    batch_size: int,
    num_epochs: int = 1,
    buffer_size: int | None = None,
    shuffle_files: bool = True,
    seed: int = 0,
    cycle_length: int = 1,
    block_length: int = 1,
    map: Callable[[Example], Example] | None = None,
) -> Batches:
    """Batches from tf.data: interleave, shuffle if there is a `buffer_size`, repeat and map.

    It matches `TFRecordDataset(...).shuffle(buffer_size, seed=seed).repeat(n).batch(batch_size)`.
    """
    tf = cpu_tensorflow()
    whole_number("batch_size", batch_size, 1)
    paths, compression, parse = _prepared(tf, files, features, map)
    data = tf.data.Dataset.from_tensor_slices(paths)
    if buffer_size and shuffle_files:
        data = data.shuffle(len(paths), seed)
    data = data.interleave(
        lambda path: tf.data.TFRecordDataset(path, compression), cycle_length, block_length
    )
    data = data.shuffle(buffer_size, seed) if buffer_size else data
    examples = iter(data.repeat(num_epochs).map(tf.autograph.experimental.do_not_convert(parse)))
    # Grouped here, because tf.data cannot batch examples whose shapes differ.
    return iter(lambda: _columns(islice(examples, batch_size)), {})


def _columns(examples: Iterable[Example]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for example in examples:
        for name, value in example.items():
            columns.setdefault(name, []).append(value)
    return columns


def _prepared(
    tf: Any, files: Files, features: Mapping[str, Feature] | None, change: Any
) -> tuple[list[str], str, Callable[[Any], Example]]:
    declared = TFRecordDataset(files, features, absent=features or ())  # as TensorFlow allows
    kinds = {detect_compression(DataFile.named(path).head(HEADER_BYTES)) for path in declared.files}
    if len(kinds) > 1:
        raise ValueError("TensorFlow cannot read files of different compression together")

    def parse(payload: Any) -> Example:
        example = _parsed(tf, declared.features, payload)
        return change(example) if change else example

    return declared.files, (kinds.pop() or "").upper(), parse


def _parsed(tf: Any, features: Mapping[str, Feature], payload: Any) -> Example:
    plain, lists = split_schema(features)
    context = {name: _spec(tf, one, step=False) for name, one in plain.items()}
    if lists:
        steps = {name: _spec(tf, one, step=True) for name, one in lists.items()}
        first, second = tf.io.parse_single_sequence_example(payload, context, steps)
    else:
        first, second = tf.io.parse_single_example(payload, context), {}
    example = {name: _finished(tf, one, first[name], 0) for name, one in plain.items()}
    return example | {name: _finished(tf, one, second[name], 1) for name, one in lists.items()}


def _spec(tf: Any, feature: Feature, *, step: bool) -> Any:
    dtype = {BYTES_LIST: tf.string, FLOAT_LIST: tf.float32, INT_LIST: tf.int64}[feature.kind]
    shape = () if isinstance(feature, Raw | SerializedTensor) else feature.shape
    default = feature.default if isinstance(feature, ListFeature) else None
    if None in shape:
        if default:
            raise ValueError(f"TensorFlow cannot parse {feature!r}: its lists take no default")
        return tf.io.RaggedFeature(dtype)
    if step:
        return tf.io.FixedLenSequenceFeature(shape, dtype, allow_missing=default is not None)
    return tf.io.FixedLenFeature(shape, dtype, default and list(default))


def _finished(tf: Any, feature: Any, value: Any, axes: int) -> Any:
    """Decode what the parser gave, which has `axes` more axes than the declaration."""
    shape = [-1 if size is None else size for size in feature.shape]
    if isinstance(feature, Lookup):
        raise ValueError("declare a Lookup as tb.Bytes here, and apply your own table in map=")
    if isinstance(feature, Hashed):
        value = tf.strings.to_hash_bucket_fast(value, feature.buckets)
    if isinstance(feature, ListFeature):
        if feature.variable and feature.fixed_shape and axes:
            splits = value.row_splits // math.prod(feature.fixed_shape)
            value = tf.RaggedTensor.from_row_splits(tf.reshape(value.values, shape), splits)
        elif feature.variable and feature.fixed_shape:
            value = tf.reshape(value, shape)
        return (
            tf.cast(value, dtype_name(feature.dtype)) if isinstance(feature, Int | Float) else value
        )
    if isinstance(feature, Image):
        dtype, axes = tf.as_dtype(feature.dtype or "uint8"), axes + len(feature.shape)
        decode = partial(
            tf.io.decode_image, channels=feature.channels, dtype=dtype, expand_animations=False
        )
        if feature.dct == "accurate":
            decode = partial(
                tf.io.decode_jpeg, channels=feature.channels or 0, dct_method="INTEGER_ACCURATE"
            )
    elif isinstance(feature, Audio):
        dtype, axes = tf.float32, axes + len(feature.shape)
        decode = partial(_wav, tf, feature)
    else:
        dtype = tf.string if feature.dtype is bytes else tf.as_dtype(dtype_name(feature.dtype))
        read = tf.io.decode_raw if isinstance(feature, Raw) else tf.io.parse_tensor
        decode = partial(_array, tf, read, dtype, shape)
    for _ in range(axes):
        decode = partial(tf.map_fn, decode, fn_output_signature=dtype)
    return decode(value)


def _array(tf: Any, read: Any, dtype: Any, shape: list[int], stored: Any) -> Any:
    values = read(stored, dtype)
    return values if shape.count(-1) > 1 else tf.reshape(values, shape)


def _wav(tf: Any, feature: Audio, stored: Any) -> Any:
    channels = feature.channels
    samples, rate = tf.audio.decode_wav(
        stored, -1 if channels == 1 else channels, feature.length or -1
    )
    same = tf.debugging.assert_equal(rate, feature.rate or rate, "TensorFlow cannot resample")
    with tf.control_dependencies([same]):
        return tf.reduce_mean(samples, 1, keepdims=True) if channels == 1 else tf.identity(samples)
