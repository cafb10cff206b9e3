from functools import partial

import numpy as np
import pytest
from helpers import same_bits, transformed
from hypothesis import given, settings
from hypothesis import strategies as st

from tfbridge.vision import Normalize, Resize

SIDES = st.one_of(st.integers(1, 12), st.integers(1, 150), st.sampled_from([16, 32, 64, 128]))


def reference(tf, method):
    return {
        "bilinear": tf.image.resize,
        "antialias": lambda image, size: tf.image.resize(image, size, antialias=True),
        "nearest": lambda image, size: tf.image.resize(image, size, "nearest"),
        "tf1": tf.compat.v1.image.resize_bilinear,
        "tf1_nearest": tf.compat.v1.image.resize_nearest_neighbor,
    }[method]


@pytest.mark.parametrize("method", ["bilinear", "antialias", "nearest", "tf1", "tf1_nearest"])
@settings(max_examples=120)
@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from([1, 2, 3, 3, 4, 6]))
def test_every_method_equals_tensorflow(tf, method, before, after, channels):
    rng = np.random.default_rng(before)
    pixels = rng.integers(256, size=(2, *before, channels), dtype=np.uint8)
    values = rng.normal(size=pixels.shape).astype(np.float32)
    resize, theirs = Resize(after, method), reference(tf, method)
    ours = partial(transformed, layout="channels_last")
    assert same_bits(ours(values, [resize]), theirs(values, after))
    exact = np.asarray(theirs(pixels, after), np.float32)
    assert same_bits(ours(pixels, [resize, Normalize(0, 1)]), exact)
    assert same_bits(ours(pixels, [resize]), exact.round().clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("factor", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("channels", [1, 3])
def test_whole_factors_equal_tensorflow(tf, factor, channels):
    pixels = np.random.default_rng(0).integers(256, size=(2, 96, 120, channels), dtype=np.uint8)
    size = (96 // factor, 120 // factor)
    for method in ("tf1", "bilinear"):
        exact = reference(tf, method)(pixels, size).numpy()
        ours = transformed(pixels, [Resize(size, method), Normalize(127.5, 127.5)])
        assert same_bits(ours, exact * (np.float32(1) / np.float32(127.5)) - np.float32(1))
