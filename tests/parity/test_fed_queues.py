"""The HDF5 and video examples, against TF1 queues that threads feed from the same files."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from helpers import same_bits, straight_decode

import tfbridge as tb
from examples import hdf5_sequences, video_saliency


def through_queue(tf, queue, placeholders, tensors, read, files, batch_size):
    """Threads feed what `read(file)` yields. Gives the batches that come out."""
    put, close = queue.enqueue(tensors), queue.close()
    take, batches = queue.dequeue_up_to(batch_size), []
    with tf.compat.v1.Session() as session, ThreadPoolExecutor(4) as pool:

        def feed(file):
            for values in read(file):
                session.run(put, dict(zip(placeholders, values, strict=True)))

        def feed_all():
            try:
                list(pool.map(feed, files))
            finally:
                session.run(close)

        feeding = pool.submit(feed_all)
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                batches.append(session.run(take))
        feeding.result()
    return batches


def by_id(batches, key):
    joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return {name: column[np.argsort(joined[key])] for name, column in joined.items()}


@pytest.mark.parametrize(
    ("shape", "grey", "whiten"),
    [((8, 6, 3), False, False), ((8, 6, 3), True, True), ((8, 6), False, True)],
)
def test_hdf5_sequences(tf, tmp_path, shape, grey, whiten):
    v1, files = tf.compat.v1, hdf5_sequences.write_files(tmp_path, shape)

    def read(file):
        with h5py.File(file) as root:
            columns = [root[name][:] for name in ("frames", "targets", "cycle_length", "id")]
        return zip(*columns, strict=True)

    with tf.Graph().as_default():
        kinds = [(tf.float32, (6, *shape)), (tf.uint8, (6,)), (tf.int32, ()), (tf.int64, ())]
        frames, targets, cycle, number = fed = [v1.placeholder(*kind) for kind in kinds]
        frames = tf.reshape(frames, (6, 8, 6, -1))
        frames, targets = (tf.gather(value, tf.range(6) % cycle) for value in (frames, targets))
        frames = tf.image.rgb_to_grayscale(frames) if grey else frames
        frames = tf.image.per_image_standardization(frames) if whiten else frames
        parts = {"frames": frames, "targets": targets, "id": number}
        dtypes, shapes = zip(*((part.dtype, part.shape) for part in parts.values()), strict=True)
        queue = v1.RandomShuffleQueue(90, 10, dtypes, list(shapes), list(parts))
        theirs = through_queue(tf, queue, fed, parts, read, files, 8)

    options = {"grey": grey, "whiten": whiten}
    ours = list(hdf5_sequences.sequences(files, 8, training=False, **options))
    assert [len(batch["id"]) for batch in ours] == [len(batch["id"]) for batch in theirs]
    ours, theirs = by_id(ours, "id"), by_id(theirs, "id")
    assert same_bits(ours["targets"], theirs["targets"])
    np.testing.assert_allclose(ours["frames"], theirs["frames"], rtol=0, atol=1e-6 * whiten)
    if not whiten:
        augmented = by_id(list(hdf5_sequences.sequences(files, 8, training=True)), "id")
        for result, stored in zip(augmented["frames"], theirs["frames"], strict=True):
            # Recover the draws from the first frame; TensorFlow must then give every frame.
            delta, factor = (
                result[0].mean() - stored[0].mean(),
                np.ptp(result[0, ..., 0]) / np.ptp(stored[0, ..., 0]),
            )
            expected = tf.image.adjust_contrast(
                tf.image.adjust_brightness(stored, delta), factor
            ).numpy()
            assert min(np.abs(result - expected[:, :, ::step]).max() for step in (1, -1)) < 1e-5


@pytest.mark.parametrize("channels", [1, 2])
def test_video_saliency(tf, tmp_path, channels):
    v1 = tf.compat.v1
    video_saliency.write_videos(tmp_path, 7)
    videos = tb.VideoDataset(f"{tmp_path}/**/*.avi", frames=3, clips="center")

    def read(file):
        yield straight_decode(file)[0][3:6], videos.files.index(file)

    with tf.Graph().as_default():
        clip, index = fed = [
            v1.placeholder(tf.uint8, (3, 240, 320, 3)),
            v1.placeholder(tf.int64, ()),
        ]
        clip = tf.cast(tf.image.resize_with_crop_or_pad(clip, 227, 227), tf.float32)
        change = tf.transpose(tf.reduce_sum(tf.abs(clip[1:] - clip[:-1]), -1), (1, 2, 0))
        change = change if channels == 2 else tf.reduce_sum(change, -1, keepdims=True)
        parts = {
            "image": clip[1] / 255,
            "label": v1.image.resize_images(change, (57, 57)),
            "index": index,
        }
        shapes = [(227, 227, 3), (57, 57, channels), ()]
        queue = v1.FIFOQueue(400, [tf.float32, tf.float32, tf.int64], shapes, list(parts))
        theirs = by_id(through_queue(tf, queue, fed, parts, read, videos.files, 4), "index")

    data = video_saliency.saliency(videos, 4, scale_factor=0.25, channels=channels, training=False)
    ours = by_id(list(data), "index")
    assert theirs["label"].any()
    assert all(same_bits(ours[name], theirs[name]) for name in parts)
