"""The image examples, against the TensorFlow pipelines that they replace."""

import numpy as np
import pytest
from helpers import encoded, photo, run_queues, same_bits

import tfbridge as tb
from examples import cifar_binary, detection, image_files, paired_images


def test_cifar_binary(tf, tmp_path):
    v1, files = tf.compat.v1, [str(tmp_path / f"data_batch_{number}.bin") for number in (1, 2)]
    for seed, file in enumerate(files):
        with open(file, "wb") as stream:
            stream.write(np.random.default_rng(seed).bytes(7 * 3073))
    with tf.Graph().as_default():
        names = v1.train.string_input_producer(files, num_epochs=1, shuffle=False)
        key, record = v1.FixedLengthRecordReader(3073).read(names)
        values = v1.decode_raw(record, tf.uint8)
        image = tf.transpose(tf.reshape(values[1:], (3, 32, 32)), (1, 2, 0))
        parts = {"key": key, "label": values[0], "image": image}
        theirs = run_queues(tf, v1.train.batch(parts, 4, allow_smaller_final_batch=True))
    assert len(theirs) == 4
    for ours, expected in zip(cifar_binary.cifar(files, 4), theirs, strict=True):
        assert ours["key"] == [key.decode() for key in expected["key"]]
        assert same_bits(ours["label"], expected["label"])
        assert same_bits(ours["image"], expected["image"])


def test_image_files(tf, tmp_path):
    v1, files = tf.compat.v1, [str(tmp_path / f"{number:02}.JPEG") for number in range(11)]
    for number, file in enumerate(files):
        with open(file, "wb") as stream:
            stream.write(encoded(photo(30 + number, 70 - number), "JPEG" if number % 4 else "PNG"))
    with tf.Graph().as_default():
        index, path = v1.train.slice_input_producer([tf.range(11), files], 1, shuffle=False)
        image = v1.image.resize_images(tf.io.decode_jpeg(tf.io.read_file(path), 3), (24, 32))
        batch = v1.train.batch([index, image], 4, num_threads=3, allow_smaller_final_batch=True)
        indexes, images = map(np.concatenate, zip(*run_queues(tf, batch), strict=True))
    ours = list(image_files.resized(files, (24, 32), 4, threads=3))
    assert np.concatenate([batch["index"] for batch in ours]).tolist() == sorted(indexes)
    assert same_bits(np.concatenate([batch["image"] for batch in ours]), images[indexes.argsort()])


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_paired_images(tf, tmp_path, turns, flip):
    rng, features = np.random.default_rng(0), paired_images.FEATURES
    with tb.TFRecordWriter(tmp_path / "pairs@11", features=features) as writer:
        for _ in range(60):
            writer.write({name: rng.random(paired_images.SHAPE, np.float32) for name in features})

    def parse(record, turns=turns, flip=flip):
        raw = tf.io.parse_single_example(
            record, dict.fromkeys(features, tf.io.FixedLenFeature((), tf.string))
        )
        pair = {}
        for name, value in raw.items():
            image = tf.reshape(tf.io.decode_raw(value, tf.float32), paired_images.SHAPE)
            image = tf.image.rot90(image, turns)
            pair[name] = tf.image.flip_left_right(image) if flip else image
        return pair

    pattern = f"{tmp_path}/pairs-*"
    theirs = (
        tf.data.Dataset.list_files(pattern, seed=3)
        .interleave(tf.data.TFRecordDataset, cycle_length=8)
        .apply(tf.data.experimental.shuffle_and_repeat(10_000, seed=3))
        .map(parse, num_parallel_calls=2)
        .batch(16)
        .prefetch(50)
    )
    ours = paired_images.training(pattern, 16, turns, flip, seed=3)
    for batch, expected in zip(ours.take(12), theirs.take(12), strict=True):
        assert all(same_bits(batch[name], expected[name]) for name in features)
    fixed = tf.data.TFRecordDataset(writer.files[:3]).map(lambda record: parse(record, 0, False))
    validation = paired_images.validation_batch(writer.files[:3], 15)
    assert same_bits(validation["target"], next(iter(fixed.batch(15)))["target"])


def test_detection_boxes_stay_on_their_objects(tmp_path):
    data = detection.detections(detection.write_squares(str(tmp_path / "squares"), 24), 8)
    boxes_seen = 0
    for batch in data:
        for image, boxes in zip(batch["image"], batch["boxes"], strict=True):
            drawn = np.zeros((64, 64), bool)
            for left, top, right, bottom in (boxes * 64).round().int():
                drawn[top:bottom, left:right] = True
            assert np.mean(drawn != (image[0] > 127).numpy()) < 0.02
            boxes_seen += len(boxes)
    assert 18 < boxes_seen <= 24  # a few are cropped away


def test_detection_reads_real_records_with_and_without_boxes(corpus):
    (batch,) = detection.detections([corpus / "tfrecord/detection"], 2)
    assert sorted(batch["boxes"].lengths.tolist()) == [0, 3]
