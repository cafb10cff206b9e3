"""Ops against the Pillow operations that torchvision calls, and others that are always at hand."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from pictures import applied, outcomes, photo
from PIL import Image, ImageEnhance, ImageOps

import tfbridge as tb
from tfbridge import vision as v

PHOTO = photo(45, 62)
FILTERS = {"pillow_bilinear": Image.Resampling.BILINEAR, "pillow_bicubic": Image.Resampling.BICUBIC}


def shapes(count):
    rng = np.random.default_rng(0)
    for number in range(count):
        height, width, *size = rng.integers(1, 90, 4).tolist()
        yield rng, (height * (1 + 20 * (number % 9 == 0)), width), size


def gap(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float))


@pytest.mark.parametrize("method", FILTERS)
@pytest.mark.parametrize(("channels", "dtype"), [((3,), "uint8"), ((), "uint8"), ((), "float32")])
def test_resizing_equals_pillow(method, channels, dtype):
    for rng, shape, size in shapes(40):
        pixels = (rng.random((*shape, *channels)) * 256).astype(dtype)
        expected = np.asarray(Image.fromarray(pixels).resize(size[::-1], FILTERS[method]))
        assert np.array_equal(applied(pixels, v.Resize(size, method)), expected)
        kept = (size[0] + 1) // 2, (size[1] + 2) // 3
        ops = v.Flip(), v.Flip(), v.Resize(size, method), v.CenterCrop(kept), v.Flip()
        assert np.array_equal(applied(pixels, *ops), applied(expected, *ops[-2:]))


def test_pillow_methods_round_at_once():
    resize = v.Resize((20, 31), "pillow_bicubic")
    assert np.array_equal(applied(PHOTO, resize, v.Normalize(0, 1)), applied(PHOTO, resize))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_bicubic_equals_tensorflow(channels):
    for rng, shape, size in shapes(30):
        pixels = rng.random((*shape, channels), np.float32) * 255
        expected = tf.image.resize(pixels, size, "bicubic")
        assert np.array_equal(applied(pixels, v.Resize(size, "bicubic")), expected)


@pytest.mark.parametrize(
    ("shape", "op", "expected"),
    [
        ((375, 500), v.Resize(256), (256, 341)),
        ((500, 333), v.Resize(256), (384, 256)),
        ((100, 400), v.Resize(80, max_size=133), (33, 133)),
        ((40, 50), v.CenterCrop(7), (7, 7)),
        ((40, 50), v.RandomResizedCrop(9), (9, 9)),
        ((4, 50), v.RandomCrop(9, pad_if_needed=True), (9, 9)),
    ],
)
def test_one_number_as_a_size(shape, op, expected):
    assert applied(np.zeros(shape, np.uint8), op).shape == expected


def test_centre_crops_round_either_way():
    rows = np.arange(9, dtype=np.uint8)[:, None].repeat(9, 1)
    assert [applied(rows, v.CenterCrop(n))[0, 0] for n in (8, 6, 4)] == [0, 1, 2]
    assert [applied(rows, v.CenterCrop(n, "torchvision"))[0, 0] for n in (8, 6, 4)] == [0, 2, 2]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_equals_numpy(mode):
    for padding, sides in (
        (2, [[2, 2]] * 2),
        ((1, 70), [[70, 70], [1, 1]]),
        ((1, 2, 3, 0), [[2, 0], [1, 3]]),
    ):
        expected = np.pad(PHOTO, [*sides, [0, 0]], mode)
        assert np.array_equal(applied(PHOTO, v.Pad(padding, padding_mode=mode)), expected)
    assert applied(PHOTO, v.Pad(1, fill=(1, 2, 3)))[0, 0].tolist() == [1, 2, 3]


def test_a_padded_crop_reaches_every_place():
    padded = np.pad(PHOTO[:8, :8], [[2, 2], [2, 2], [0, 0]])
    places = {padded[y : y + 8, x : x + 8].tobytes() for y in range(5) for x in range(5)}
    made = outcomes(PHOTO[:8, :8], [v.RandomCrop(8, padding=2)], 400)
    assert {one.tobytes() for one in made} == places


def changes(image, slope, shifts, degrees, factor, bits, threshold, resample):
    """Each outcome of one round of a policy, and its chance out of 28."""
    made = [(image, 2), (ImageOps.autocontrast(image), 2), (ImageOps.equalize(image), 2)]
    made += [(ImageOps.posterize(image, bits), 2), (ImageOps.solarize(image, threshold), 2)]
    for sign in (-1, 1):
        for matrix in (
            (1, sign * slope, 0, 0, 1, 0),
            (1, 0, 0, sign * slope, 1, 0),
            (1, 0, sign * shifts[0], 0, 1, 0),
            (1, 0, 0, 0, 1, sign * shifts[1]),
        ):
            made.append((image.transform(image.size, Image.Transform.AFFINE, matrix, resample), 1))
        made.append((image.rotate(sign * degrees, resample), 1))
        for kind in ("Brightness", "Color", "Contrast", "Sharpness"):
            made.append((getattr(ImageEnhance, kind)(image).enhance(1 + sign * factor), 1))
    return made


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("is_float", [False, True])
def test_rand_augment_makes_pillows_changes_equally_often(interpolation, is_float):
    resample = Image.Resampling[interpolation.upper()]
    expected = changes(Image.fromarray(PHOTO), 0.23, (21, 15), 23, 0.69, 5, 59.5, resample)
    ops = [v.ToFloat()] * is_float + [v.RandAugment(1, 23, interpolation=interpolation)]
    candidates, counts = np.stack([one for one, _ in expected]), np.zeros(len(expected))
    made, times = np.unique(outcomes(PHOTO, ops, 1400), axis=0, return_counts=True)
    for result, seen in zip(made, times, strict=True):
        gaps = gap(result * (255 if is_float else 1), candidates)
        nearest = gaps.mean(axis=(1, 2, 3)).argmin()
        # Pillow truncates, and finds the nearest pixel in fixed point.
        assert (gaps[nearest] > 2).mean() < 0.01
        counts[nearest] += seen
    due = np.array([chance for _, chance in expected]) * 50
    assert ((counts - due) ** 2 / due).sum() < 48  # chi-squared of 22 degrees, at 0.001


@pytest.mark.parametrize("degrees", [-100, 17, 90])
@pytest.mark.parametrize("options", [{}, {"expand": True}, {"center": (5, 30)}])
def test_rotation_equals_pillow(degrees, options):
    image = photo(44, 62)
    expected = Image.fromarray(image).rotate(
        degrees, Image.Resampling.BILINEAR, fillcolor=(9, 8, 7), **options
    )
    op = v.RandomRotation((degrees, degrees), "bilinear", fill=(9, 8, 7), **options)
    assert (gap(applied(image, op), expected) > 1).mean() < 0.002


@pytest.mark.parametrize("turn", [-0.5, -0.13, 0.02, 0.4])
def test_hue_equals_tensorflow(turn):
    pixels = np.random.default_rng(0).integers(0, 6, (30, 30, 3)).astype(np.float32) / 5
    made = applied(pixels, v.ColorJitter(hue=(turn, turn)))
    assert gap(made, tf.image.adjust_hue(pixels, turn)).max() < 1e-5


@pytest.mark.parametrize(("size", "sigma"), [((23, 23), 0.3), ((23, 23), 2), ((3, 9), 5)])
def test_blur_is_a_gaussian_over_reflected_edges(size, sigma):
    across, down = (np.exp(-0.5 * ((np.arange(n) - n // 2) / sigma) ** 2) for n in size)
    kernel = np.outer(down, across) / down.sum() / across.sum()
    padded = np.pad(PHOTO, [[size[1] // 2] * 2, [size[0] // 2] * 2, [0, 0]], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape, axis=(0, 1))
    made = applied(PHOTO, v.GaussianBlur(size, sigma), v.Normalize(0, 1))
    assert gap(made, (windows * kernel).sum(axis=(3, 4))).max() < 1e-3


def test_erasing_sets_one_box():
    ones = np.ones((40, 50, 3), np.float32)
    for made in outcomes(ones, [v.RandomErasing(1, value=(2, 3, 4))], 20):
        rows, columns = np.nonzero(made[..., 0] != 1)
        box = made[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        assert (box == (2, 3, 4)).all()
        assert 0.015 < len(rows) / 2000 < 0.35
    noise = np.stack(outcomes(ones, [v.RandomErasing(1, value="random")], 30))
    assert (noise[noise != 1].mean(), noise[noise != 1].std()) == pytest.approx((0, 1), abs=0.03)


def test_random_apply_is_all_or_nothing():
    inner = [v.CenterCrop(20), v.RandomApply([v.Flip()], 1), v.RandomSolarize(100, 1)]
    made = outcomes(PHOTO, [v.RandomApply(inner, 0.3)], 300)
    changed = [one for one in made if not np.array_equal(one, PHOTO)]
    crop = PHOTO[12:32, 21:41][:, ::-1]
    assert 60 < len(changed) < 120
    assert all(np.array_equal(one, np.where(crop >= 100, 255 - crop, crop)) for one in changed)
    assert np.array_equal(applied(PHOTO, v.RandomApply([v.CenterCrop(99)], 0)), PHOTO)


def test_a_clips_frames_share_their_draws():
    ops = v.ColorJitter(0.5, 0.5, 0.5, 0.2), v.RandAugment(), v.RandomErasing(1), v.ChannelsFirst()
    clip = applied(np.stack([PHOTO] * 3), *ops)
    assert np.array_equal(clip, np.stack([applied(PHOTO, *ops[:-1]).transpose(2, 0, 1)] * 3))


@pytest.mark.parametrize(
    ("image", "ops", "message"),
    [
        (PHOTO, [v.Normalize(127, 127), v.ColorJitter(0.4)], "put it before Normalize"),
        (PHOTO.astype(np.float32), [v.RandAugment()], "record 0.*from 0 to 1, and these go"),
        (PHOTO, [v.RandomSolarize(0.5)], "pixels' scale: uint8"),
        (PHOTO, [v.ToFloat(), v.RandomSolarize(128)], "pixels' scale: floats"),
        (PHOTO[..., :2], [v.RandomGrayscale()], "needs a grey or RGB image"),
        (PHOTO, [v.GaussianBlur(91)], "over half of GaussianBlur's"),
        (PHOTO, [v.RandomErasing(value="random")], "after Normalize"),
        (PHOTO, [v.Pad(1, (1, 2))], "2 channels to fill"),
        (PHOTO, [v.ToFloat(), v.RandAugment(fill=128)], "pixels' scale: floats"),
        (PHOTO, [v.Pad(1, 0.5)], "pixels' scale: uint8"),
        (PHOTO, [v.Pad(9000)], "above the limit"),
        (PHOTO, [v.RandomCrop(50, padding=2)], "smaller than the crop"),
    ],
)
def test_ops_that_do_not_fit_are_refused(image, ops, message):
    with pytest.raises((ValueError, tb.Error), match=message):
        applied(image, *ops)


def test_resnet_gives_the_logits_of_its_own_processor(tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    for number, shape in enumerate([(375, 500), (333, 280), (901, 257)]):
        Image.fromarray(photo(*shape, number)).save(tmp_path / f"{number}.jpg")
    try:
        processor = AutoImageProcessor.from_pretrained("microsoft/resnet-50")
        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError:
        pytest.skip("run `make test-vision`, which downloads the model")
    ops = [v.Resize(256, "pillow_bicubic"), v.CenterCrop(224), v.ToFloat()]
    ops += [v.Normalize(processor.image_mean, processor.image_std), v.ChannelsFirst()]
    data = tb.ImageDataset(tmp_path, dct="accurate")
    (batch,) = data.transform({"image": ops}).batch(3)
    theirs = processor([*map(Image.open, data.files)], return_tensors="pt")["pixel_values"]
    assert gap(batch["image"], theirs).max() < 1e-6
    with torch.no_grad():
        assert gap(model(batch["image"]).logits, model(theirs).logits).max() < 1e-4
