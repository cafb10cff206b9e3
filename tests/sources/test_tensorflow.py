import numpy as np
import pytest
import torch
from helpers import chained, drain, flat, loader, read_as, run_python

import tfbridge as tb


def test_every_kind_of_value_crosses(tf):
    element = {
        "numbers": (
            tf.constant([1.5], tf.bfloat16),
            tf.constant([True]),
            tf.constant([1j]),
            tf.zeros([0]),
        ),
        "name": tf.constant(b"a\0"),
        "names": tf.constant([[b"a", b"b\0"]]),
        "ragged": tf.ragged.constant([[[1], []], [[2, 3]]], row_splits_dtype=tf.int32),
        "words": tf.ragged.constant([[b"a"], []]),
        "sparse": tf.SparseTensor([[0, 2], [1, 0]], [5.0, 6.0], [2, 3]),
    }
    (item,) = tb.from_tensorflow(lambda shard: tf.data.Dataset.from_tensors(element))
    assert [part.tolist() for part in item["numbers"]] == [[1.5], [True], [1j], []]
    assert item["numbers"][0].dtype == torch.bfloat16
    assert (item["name"], item["names"], item["words"]) == (b"a\0", [[b"a", b"b\0"]], [[b"a"], []])
    assert item["ragged"].tolist() == [[[1], []], [[2, 3]]]
    assert item["sparse"].to_dense().tolist() == [[0, 0, 5], [6, 0, 0]]


def test_tensors_are_not_copied(tf):
    values = tf.random.normal([1000])
    (item,) = tb.from_tensorflow(lambda shard: tf.data.Dataset.from_tensors({"x": values}))
    assert item["x"].data_ptr() == np.frombuffer(memoryview(values), np.float32).ctypes.data


def test_readers_take_their_shards(tf):
    def numbers(shard):
        return tf.data.Dataset.range(20).shard(shard.count, shard.index).map(lambda n: {"id": n})

    data = tb.from_tensorflow(numbers).shuffle(4).batch(3)
    assert sorted(chained(flat(read_as(data, rank, 2, 2)) for rank in (0, 1))) == list(range(20))
    with pytest.raises(RuntimeError, match=r"before this worker was forked.*spawn"):
        drain(loader(data, 1, multiprocessing_context="fork"))


def test_workers_fork_before_tensorflow_has_run_and_it_sees_no_gpu():
    script = """
        import tensorflow as tf, tfbridge as tb
        hide = tf.config.set_visible_devices
        tf.config.set_visible_devices = lambda *given: print(given, flush=True) or hide(*given)
        data = tb.from_tensorflow(lambda s: tf.data.Dataset.range(6).shard(s.count, s.index))
        print([int(value) for value in tb.Loader(data, num_workers=2)])
    """
    lines = run_python(script).splitlines()
    assert (lines[0], lines[-1]) == ("([], 'GPU')", "[0, 1, 2, 3, 4, 5]")
