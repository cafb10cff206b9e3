"""A TF1 input pipeline, ported: raw 128x128x3 images, resized to 64x64 and mapped to [-1, 1].

The original was a file-name queue, a TFRecordReader, decode_raw, resize_bilinear and one of
tf.train's batch functions. Its batches span epochs and its last may be smaller, as here.
"""

import tempfile

import numpy as np

import tfbridge as tb

FEATURES = {"image": tb.Raw("uint8", (128, 128, 3))}


def images(
    files: list[str],
    batch_size: int,
    num_epochs: int | None = None,
    min_after_dequeue: int | None = None,
    shuffle: bool = False,
) -> tb.Dataset:
    ops = [tb.vision.Resize((64, 64), method="tf1"), tb.vision.Normalize(127.5, 127.5)]
    data = tb.TFRecordDataset(files, FEATURES).transform({"image": ops}).repeat(num_epochs)
    if shuffle:
        data = data.shuffle((min_after_dequeue or 10 * batch_size) + 3 * batch_size)
    return data.batch(batch_size)


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with tb.TFRecordWriter(f"{folder}/faces@2", features=FEATURES) as writer:
            for _ in range(50):
                writer.write({"image": rng.integers(256, size=(128, 128, 3), dtype=np.uint8)})
        for batch in tb.Loader(images(list(writer.files), 32, num_epochs=2, shuffle=True)):
            print(batch["image"].shape, batch["image"].dtype)


if __name__ == "__main__":
    main()
