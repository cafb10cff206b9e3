"""Image files, decoded and resized on several threads, with an index to match results to files.

This replaces a FIFOQueue of (index, path) that fed decoding threads.
"""

import tempfile

import PIL.Image

import tfbridge as tb


def resized(
    files: list[str] | str, size: tuple[int, int], batch_size: int, threads: int
) -> tb.Dataset:
    # Normalize(0, 1) keeps TensorFlow's unrounded float32 values.
    ops = [tb.vision.Resize(size, method="tf1"), tb.vision.Normalize(0, 1)]
    return tb.ImageDataset(files).transform({"image": ops}).batch(batch_size).options(threads)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(5):
            image = PIL.Image.new("RGB", (40 + number, 30), (50 * number, 0, 0))
            image.save(f"{folder}/{number}.jpg")
        data = resized(folder, (16, 16), batch_size=2, threads=2)
        for batch in tb.Loader(data):
            for index, image in zip(batch["index"], batch["image"], strict=True):
                print(data.files[index], f"mean red {image[..., 0].mean():.0f}")


if __name__ == "__main__":
    main()
