"""Shared by the tests of ops."""

import io

import numpy as np
import PIL.Image

import tfbridge as tb


def photo(height, width, seed=0):
    """Smooth colours with some grain, that reach neither black nor white."""
    rng = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(rng.integers(30, 220, (5, 6, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), PIL.Image.Resampling.BILINEAR))
    return (smooth + rng.integers(-12, 13, smooth.shape)).astype(np.uint8)


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    image = PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream, format, **options)
    return stream.getvalue()


def holding(examples):
    return tb.from_generator(lambda shard: iter(examples))


def outcomes(image, ops, count=1, **options):
    """What the ops make of an image under so many draws."""
    data = holding([{"image": image}] * count).transform({"image": ops}, **options)
    return [example["image"].numpy() for example in data]


def applied(image, *ops, **options):
    return outcomes(image, ops, **options)[0]
