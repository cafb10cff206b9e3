"""examples/raw_images.py, against running TF1 queue runners."""

import numpy as np
import pytest
from helpers import loader, run_queues, same_bits

import tfbridge as tb
from examples.raw_images import images

BATCH, EPOCHS = 8, 2


@pytest.fixture(scope="module")
def files(tf, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("raw"), np.random.default_rng(0)
    for shard, size in enumerate([11, 7, 9]):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for _ in range(size):
                record = tf.train.Example()
                record.features.feature["image"].bytes_list.value.append(rng.bytes(128 * 128 * 3))
                writer.write(record.SerializeToString())
    return sorted(map(str, folder.iterdir()))


def from_queues(tf, files, batcher, threads):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        names = v1.train.string_input_producer(files, EPOCHS, shuffle="shuffle" in batcher)

        def read():
            record = v1.TFRecordReader().read(names)[1]
            raw = v1.parse_single_example(record, {"image": v1.FixedLenFeature((), tf.string)})
            image = tf.reshape(v1.decode_raw(raw["image"], tf.uint8), (128, 128, 3))
            return [v1.image.resize_images(image, (64, 64)) / 127.5 - 1]

        options = {"capacity": 13 * BATCH, "allow_smaller_final_batch": True}
        if "shuffle" in batcher:
            options["min_after_dequeue"] = 10 * BATCH
        if "join" in batcher:
            batch = getattr(v1.train, batcher)([read() for _ in range(threads)], BATCH, **options)
        else:
            batch = getattr(v1.train, batcher)(read(), BATCH, num_threads=threads, **options)
        return run_queues(tf, batch)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_thread_gives_the_same_batches_bit_for_bit(tf, files, workers):
    data = tb.queues.batch(images(files), BATCH, 1, EPOCHS)
    ours = [batch["image"] for batch in loader(data, workers)]
    theirs = from_queues(tf, files, "batch", threads=1)
    assert len(ours) == len(theirs) == 7
    assert all(map(same_bits, ours, theirs))


@pytest.mark.parametrize("batcher", ["batch", "shuffle_batch", "batch_join", "shuffle_batch_join"])
def test_several_threads_give_the_same_images_and_batch_sizes(tf, files, batcher):
    data = getattr(tb.queues, batcher)(images(files), BATCH, 3, EPOCHS)
    ours, theirs = [batch["image"].numpy() for batch in data], from_queues(tf, files, batcher, 3)
    assert list(map(len, ours)) == list(map(len, theirs))
    ours, theirs = ([image.tobytes() for image in np.concatenate(side)] for side in (ours, theirs))
    assert sorted(ours) == sorted(theirs)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_keys_are_spelled_as_by_tfrecordreader(tf, tmp_path, compression):
    v1, path = tf.compat.v1, str(tmp_path / "data")
    with tf.io.TFRecordWriter(path, compression) as writer:
        for size in (3, 0, 200):
            writer.write(b"x" * size)
    with tf.Graph().as_default(), v1.Session() as session:
        names = v1.FIFOQueue(1, tf.string, ())
        session.run(names.enqueue(path))
        read = v1.TFRecordReader(options=tf.io.TFRecordOptions(compression)).read(names)
        expected = [session.run(read) for _ in range(3)]
    data = tb.TFRecordDataset(path, parse=False, with_key=True)
    assert [(item["key"].encode(), item["record"]) for item in data] == list(map(tuple, expected))
