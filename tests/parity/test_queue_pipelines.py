"""examples/parallel_readers.py and examples/queue_metrics.py, against their TF1 originals."""

import pytest
from helpers import run_queues, write_ids

from examples.parallel_readers import parallel_read
from examples.queue_metrics import errors, filled, running_means


def slim_read(tf, pattern, readers, epochs):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        names = v1.train.string_input_producer(tf.io.gfile.glob(pattern), epochs)
        common = v1.RandomShuffleQueue(256, 128, [tf.string, tf.string])
        puts = [common.enqueue(v1.TFRecordReader().read(names)) for _ in range(readers)]
        v1.train.add_queue_runner(v1.train.QueueRunner(common, puts))
        return [(key.decode(), record) for key, record in run_queues(tf, common.dequeue())]


def paths(keys):
    return {key.rpartition(":")[0] for key in keys}


@pytest.mark.parametrize(("readers", "epochs"), [(1, 1), (3, 1), (3, 2), (5, 3)])
def test_parallel_readers_give_the_same_keys_and_records(tf, tmp_path, readers, epochs):
    files, pattern = write_ids(tmp_path, [20, 21, 19]), f"{tmp_path}/part-*"
    data = parallel_read(pattern, readers, epochs)
    ours = [(example["key"], example["record"]) for example in data]
    theirs = slim_read(tf, pattern, readers, epochs)
    assert data.files == sorted(tf.io.gfile.glob(pattern))
    assert sorted(ours) == sorted(theirs)
    assert paths(key for key, _ in ours[:50]) == paths(key for key, _ in theirs[:50]) == set(files)


@pytest.mark.parametrize("readers", [1, 3])
def test_fifty_reads_touch_one_long_file_for_each_reader(tmp_path, readers):
    data = parallel_read(write_ids(tmp_path, [400] * 3), readers)
    assert len(paths(example["key"] for example in data.take(50))) == readers


def test_a_pattern_without_matches_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent-"):
        parallel_read([f"{tmp_path}/absent-*"], 3)


def streamed(tf, metric, *inputs):
    """A TF1 metric after each update, with each input in a queue of its own."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        queues = [v1.FIFOQueue(len(rows), tf.float32, [(len(rows[0]),)]) for rows in inputs]
        for queue, rows in zip(queues, inputs, strict=True):
            session.run(queue.enqueue_many(tf.constant(rows, tf.float32)))
        update = getattr(v1.metrics, metric)(*(queue.dequeue() for queue in queues))[1]
        session.run(v1.local_variables_initializer())
        return [float(session.run(update)) for _ in inputs[0]]


def test_running_means(tf):
    rows = [[0, 1], [-4.2, 9.1], [6.5, 0], [-3.2, 4.0]]
    ours = list(running_means(filled(rows)))
    assert ours == pytest.approx(streamed(tf, "mean", rows))
    assert ours == pytest.approx([0.5, 1.475, 12.4 / 6, 1.65])


def test_errors_of_two_queues_read_in_step(tf):
    predictions, labels = [[10, 8, 6], [-4, 3, -1]], [[1, 3, 2], [2, 4, 6]]
    ours = errors(filled(predictions), filled(labels))
    metrics = ("mean_squared_error", "mean_absolute_error")
    assert ours == pytest.approx([streamed(tf, name, labels, predictions)[-1] for name in metrics])
    assert ours == pytest.approx([208 / 6, 32 / 6])
