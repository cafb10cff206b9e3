from collections import Counter

import numpy as np
import pytest
from helpers import Arrays, photo, same_bits, transformed
from hypothesis import given, settings
from hypothesis import strategies as st

import tfbridge as tb
from tfbridge import vision as v

SHAPES = st.tuples(
    st.integers(1, 3), st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3])
)


def noise(shape, dtype=np.float32):
    values = np.random.default_rng(shape).random(shape, np.float32)
    return values if dtype == np.float32 else (values * 256).astype(np.uint8)


@settings(max_examples=60)
@given(SHAPES, st.booleans(), st.floats(-1, 2, width=32, allow_subnormal=False), st.integers(-5, 5))
def test_float_ops_equal_tensorflows(tf, shape, clip, amount, turns):
    images = noise(shape)

    def ours(op):
        return transformed(images[None], [op])[0] if clip else transformed(images, [op])

    crop = (shape[1] + 1) // 2, (shape[2] + 2) // 3
    assert same_bits(ours(v.Brightness(amount)), tf.image.adjust_brightness(images, amount))
    assert same_bits(ours(v.Contrast(amount)), tf.image.adjust_contrast(images, amount))
    assert same_bits(ours(v.Rot90(turns)), tf.image.rot90(images, turns))
    assert same_bits(ours(v.Flip()), tf.image.flip_left_right(images))
    assert same_bits(ours(v.Flip("vertical")), tf.image.flip_up_down(images))
    assert same_bits(ours(v.CenterCrop(crop)), tf.image.resize_with_crop_or_pad(images, *crop))
    assert same_bits(ours(v.ChannelsFirst()), images.transpose(0, 3, 1, 2))
    if shape[3] == 3:
        assert same_bits(ours(v.Grayscale()), tf.image.rgb_to_grayscale(images))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("shape", [(2, 1, 1, 1), (3, 9, 7, 3), (2, 64, 64, 3), (1, 224, 224, 3)])
def test_standardize_is_within_a_millionth_of_tensorflow(tf, shape, dtype):
    for images in (noise(shape, dtype), np.full(shape, 5, dtype)):
        expected = tf.image.per_image_standardization(images)
        assert np.abs(transformed(images, [v.Standardize()]) - expected).max() <= 1e-6


def test_uint8_ops_are_within_one_level_of_tensorflow(tf):
    images = noise((2, 20, 30, 3), np.uint8)
    for op, expected in (
        (v.Brightness(-0.2), tf.image.adjust_brightness(images, -0.2)),
        (v.Contrast(1.7), tf.image.adjust_contrast(images, 1.7)),
        (v.Grayscale(), tf.image.rgb_to_grayscale(images)),
    ):
        ours = transformed(images, [op])
        assert ours.dtype == np.uint8
        assert np.abs(ours.astype(int) - expected.numpy()).max() <= 1


SIZES = st.tuples(st.integers(6, 30), st.integers(6, 30))
METHODS = st.sampled_from(["bilinear", "antialias", "nearest", "tf1", "tf1_nearest"])
OPS = st.one_of(
    st.builds(v.Resize, SIZES, METHODS),
    st.builds(v.Flip, st.sampled_from(["horizontal", "vertical"])),
    st.builds(v.Rot90, st.integers(0, 3)),
    st.sampled_from(
        [v.CenterCrop((5, 5)), v.Contrast(1.3), v.Grayscale(), v.Standardize(), v.Normalize(9, 3)]
    ),
    st.just(v.Brightness(0.25)),
)


@settings(max_examples=400)
@given(st.lists(OPS, max_size=6), st.sampled_from([np.uint8, np.float32]), st.booleans())
def test_fused_ops_equal_the_same_ops_one_by_one_in_float32(ops, dtype, channels_first):
    clips = noise((2, 2, 21, 26, 3), dtype)
    expected, levels = clips.astype(np.float32), dtype == np.uint8
    for op in ops:
        in_levels = levels and isinstance(op, v.Brightness)
        expected = transformed(expected, [v.Brightness(op.delta * 255) if in_levels else op])
        levels &= not isinstance(op, v.Normalize | v.Standardize)
    expected = expected.round().clip(0, 255).astype(np.uint8) if levels else expected
    if channels_first:
        ops, expected = [*ops, v.ChannelsFirst()], expected.transpose(0, 1, 4, 2, 3)
    assert same_bits(transformed(clips, ops), expected)


def test_a_large_batch_equals_its_images_one_at_a_time():
    images, ops = noise((60, 70, 50, 3), np.uint8), [v.Resize((64, 64)), v.Normalize([1, 2, 3], 9)]
    assert same_bits(transformed(images, ops), [transformed(one[None], ops)[0] for one in images])


def places(count, height, width):
    """Images whose pixels hold their own row and column."""
    grid = np.moveaxis(np.mgrid[:height, :width], 0, -1).astype(np.float32)
    return np.broadcast_to(grid, (count, height, width, 2))


def test_random_crops_flips_and_turns_are_uniform():
    def corners(size, op):
        return Counter(map(tuple, transformed(places(2400, *size), [op])[:, 0, 0].tolist()))

    for found, kinds in (
        (corners((4, 6), v.RandomCrop((3, 4))), 6),
        (corners((2, 2), v.RandomFlip()), 2),
        (corners((2, 2), v.RandomRot90()), 4),
    ):
        assert len(found) == kinds
        assert min(found.values()) > 0.85 * 2400 / kinds
    assert corners((2, 2), v.RandomFlip("vertical", p=1)) == {(1, 0): 2400}


def test_random_brightness_and_contrast_cover_their_ranges():
    images = np.broadcast_to(np.float32([[[-1], [1]]]), (500, 1, 2, 1))
    for op, low, high in ((v.RandomBrightness(0.5), 0.5, 1.5), (v.RandomContrast(2, 3), 2, 3)):
        values = transformed(images, [op])[:, 0, 1, 0]
        assert np.histogram(values, 4, (low, high))[0].min() > 95
        assert low <= values.min() <= values.max() <= high


def test_random_resized_crop_keeps_to_its_scale_and_ratio():
    op = v.RandomResizedCrop((100, 100), scale=(0.2, 0.5), ratio=(0.5, 1), method="nearest")
    crops = transformed(places(300, 100, 100), [op])
    height, width = (crops[:, -1, -1] - crops[:, 0, 0] + 1).T
    for values, low, high in ((height * width / 10_000, 0.2, 0.5), (width / height, 0.5, 1)):
        assert (values.min(), values.max()) == pytest.approx((low, high), abs=0.02)
    too_wide = transformed(places(1, 10, 400), [v.RandomResizedCrop((10, 10), (1, 1), (1, 1))])
    assert too_wide[0, 0, 0].tolist() == [0, 195]


def test_a_clips_frames_share_their_draws_and_records_do_not():
    clips = np.broadcast_to(photo(20, 20), (8, 3, 20, 20, 3))
    ops = [v.RandomResizedCrop((8, 8)), v.RandomFlip(), v.RandomBrightness(0.2), v.RandomRot90()]
    result = transformed(clips, ops)
    assert (result == result[:, :1]).all()
    assert len({clip.tobytes() for clip in result}) == 8
    assert not same_bits(result, transformed(clips, ops, seed=1))


@pytest.mark.parametrize("scale", [1, 2, 4])
@pytest.mark.parametrize(
    "crop",
    [
        v.RandomCrop((16, 24)),
        v.CenterCrop((20, 20)),
        v.RandomResizedCrop((192, 192), method="nearest"),
    ],
)
def test_a_mask_at_another_scale_stays_aligned(scale, crop):
    masks = noise((40, 32 // scale, 48 // scale), np.uint8)
    images = masks.repeat(scale, 1).repeat(scale, 2)[..., None]
    data = tb.Dataset(Arrays(image=images, mask=masks, alone=images))
    ops = [v.RandomFlip(), crop, v.RandomFlip("vertical")]
    (batch,) = data.transform({("image", "mask"): ops, "alone": ops}).batch(40)
    grown = batch["image"].shape[1] // batch["mask"].shape[1]
    assert grown == (1 if isinstance(crop, v.RandomResizedCrop) else scale)
    assert same_bits(
        batch["image"][..., 0], batch["mask"].numpy().repeat(grown, 1).repeat(grown, 2)
    )
    assert not same_bits(batch["image"], batch["alone"])


@pytest.mark.parametrize(
    ("images", "op", "message"),
    [
        (noise((1, 4, 4, 3)), v.RandomCrop((5, 4)), r"smaller than the crop \[5, 4\]"),
        (noise((1, 4, 4, 4)), v.Grayscale(), "needs an RGB image"),
        (noise((1, 4, 4, 1)), v.Normalize([1, 2, 3], 1), "values for 3 channels"),
        (noise((1, 3, 32, 32)), v.Flip(), "channels first"),
        (np.zeros((1, 4, 4, 3), np.int64), v.Flip(), "uint8 or float32"),
    ],
)
def test_an_op_that_does_not_fit_names_the_record(images, op, message):
    with pytest.raises(tb.SchemaError, match=f"record 0, field 'image': .*{message}"):
        transformed(images, [op])


def test_brightness_in_levels_is_refused_on_uint8():
    with pytest.raises(ValueError, match="32 / 255"):
        transformed(noise((1, 4, 4, 3), np.uint8), [v.RandomBrightness(32)])


def test_each_field_may_have_its_own_method():
    masks = noise((4, 30, 30), np.uint8) // 128 * 10
    ops = {("image", "mask"): [v.RandomResizedCrop((17, 17), method=("bilinear", "nearest"))]}
    (batch,) = tb.Dataset(Arrays(image=masks, mask=masks)).transform(ops).batch(4)
    assert (len(batch["image"].unique()), batch["mask"].unique().tolist()) == (11, [0, 10])


@pytest.mark.parametrize("ops", [[v.Resize((5, 7)), v.Normalize(9, 3)], [v.RandomCrop((5, 7))]])
def test_stored_pixels_are_transformed_alike_in_every_batch(tmp_path, ops):
    (tmp_path / "data").write_bytes(noise((11, 2, 10, 12, 3), np.uint8).tobytes())
    pixels = tb.Raw("uint8", (10, 12, 3))
    data = tb.FixedLengthDataset(tmp_path / "data", {"a": pixels, "b": pixels})
    data = data.transform({"a": ops, "b": [v.Flip(), v.ChannelsFirst()]}).options(threads=1)
    (whole,), parts = map(list, [data.batch(11), data.batch(3)])
    assert [len(part["a"]) for part in parts] == [3, 3, 3, 2]
    for name in "ab":
        assert same_bits(np.concatenate([part[name] for part in parts]), whole[name])
