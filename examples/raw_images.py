"""A TF1 input pipeline, ported: raw 128x128x3 images, resized to 64x64 and mapped to [-1, 1].

The original was a file-name queue, a TFRecordReader, decode_raw, resize_bilinear and one of
tf.train's batch functions. Its batches span epochs and its last may be smaller, as here.
"""

import tempfile

import numpy as np

import tfbridge as tb

FEATURES = {"image": tb.Raw("uint8", (128, 128, 3))}


def images(files: list[str]) -> tb.Dataset:
    """What the original's reader gave. Any batch function of `tb.queues` takes it from here."""
    ops = [tb.vision.Resize((64, 64), method="tf1"), tb.vision.Normalize(127.5, 127.5)]
    return tb.TFRecordDataset(files, FEATURES).transform({"image": ops})


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with tb.TFRecordWriter(f"{folder}/faces@2", features=FEATURES) as writer:
            for _ in range(50):
                writer.write({"image": rng.integers(256, size=(128, 128, 3), dtype=np.uint8)})
        data = tb.queues.shuffle_batch(images(list(writer.files)), 32, num_threads=2, num_epochs=2)
        for batch in tb.Loader(data):
            print(batch["image"].shape, batch["image"].dtype)


if __name__ == "__main__":
    main()
