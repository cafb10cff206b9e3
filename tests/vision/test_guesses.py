"""What a shape or a constant cannot tell is asked for, and advice fits the data."""

import numpy as np
import pytest
import torch
from helpers import Arrays, drain, encoded, example, photo, strings, transformed, write_payloads

import tfbridge as tb
from tfbridge import vision as v

RNG = np.random.default_rng(0)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def first(data):
    return next(iter(data))["image"].numpy()


@pytest.mark.parametrize("shape", [(13, 20, 24), (3, 8, 8), (40, 12, 12), (2, 3, 9, 10)])
@pytest.mark.parametrize("route", ["fused", "after a map", "batched", "raw"])
def test_data_that_looks_channels_first_needs_its_layout(tmp_path, shape, route):
    arrays = RNG.random((2, *shape), np.float32)
    data = tb.Dataset(Arrays(image=arrays), on_error="skip")
    if route == "raw":
        path = write_payloads(tmp_path / "a", [example(image=strings(a.tobytes())) for a in arrays])
        data = tb.TFRecordDataset(path, {"image": tb.Raw("float32", shape)})
    data = data if route in ("fused", "raw") else data.map(dict)

    def result(layout):
        ops = {"image": [v.Resize((5, 6)), v.Flip()]}
        if route == "batched":
            return first(data.batch(2).transform(ops, layout=layout))
        return first(data.transform(ops, layout=layout).batch(2))

    with pytest.raises(tb.SchemaError, match=r"record 0.*'image'.*layout=\"channels_first\""):
        result(None)
    planes = arrays.reshape(-1, *shape[-2:])
    expected = transformed(planes, [v.Resize((5, 6)), v.Flip()]).reshape(2, *shape[:-2], 5, 6)
    np.testing.assert_array_equal(result("channels_first"), expected)
    assert result("channels_last").shape == (2, *shape[:-3], 5, 6, shape[-1])


@pytest.mark.parametrize("shape", [(20, 20, 13), (30, 20, 13), (16, 16, 200), (1, 30, 3), (3, 30)])
def test_ordinary_channels_last_data_needs_no_word(shape):
    assert transformed(np.zeros((1, *shape), np.uint8), [v.Flip()]).shape == (1, *shape)


def test_clips_of_any_length_may_be_channels_first():
    clips = [{"image": np.zeros((length, 3, 8, 9), np.uint8)} for length in (2, 4)]
    data = tb.from_generator(lambda shard: clips).batch(2)
    (batch,) = data.transform({"image": [v.Resize((5, 6))]}, layout="channels_first")
    assert (batch["image"].lengths.tolist(), batch["image"].values.shape) == ([2, 4], (6, 3, 5, 6))


def test_constants_for_fractions_are_refused_on_uint8(tf):
    pixels = photo(8, 8)[None]
    for constants in (IMAGENET, (0.5, 0.5)):
        with pytest.raises(ValueError, match=r"tb\.vision\.ToFloat\(\) before"):
            transformed(pixels, [v.Flip(), v.Normalize(*constants)])
    fractions = tf.image.convert_image_dtype(pixels, tf.float32).numpy()
    np.testing.assert_array_equal(transformed(pixels, [v.ToFloat(), v.ToFloat()]), fractions)
    np.testing.assert_array_equal(
        transformed(pixels, [v.ToFloat(), v.Normalize(*IMAGENET)]),
        transformed(fractions, [v.Normalize(*IMAGENET)]),
    )
    np.testing.assert_array_equal(transformed(pixels, [v.Normalize(0, 1)]), pixels)


@pytest.mark.parametrize("counts", [(1, 1), (3, 3), (0, 2), (0, 0)])
def test_instance_masks_have_their_own_method_and_the_images_crop(tmp_path, counts):
    ids = RNG.integers(9, size=(8, 10, 1), dtype=np.uint8)
    image = encoded(ids.repeat(2, 0).repeat(2, 1), "PNG")
    payloads = [
        example(image=strings(image), masks=strings(*[encoded(ids, "PNG")] * n)) for n in counts
    ]
    features = {"image": tb.Image(1), "masks": tb.Image(1, shape=(None,))}
    data = tb.TFRecordDataset(write_payloads(tmp_path / "data", payloads), features)
    ops = [v.RandomCrop((8, 8)), v.Resize((8, 8), method=("bilinear", "nearest"))]
    for count, row in zip(counts, data.transform({("image", "masks"): ops}), strict=True):
        assert len(row["masks"]) == count
        assert all(torch.equal(mask, row["image"]) for mask in row["masks"])


def batch_of(shapes, dtype=torch.float32):
    return tb.collate([{"x": torch.zeros(shape, dtype=dtype)} for shape in shapes])["x"]


def test_keypoints_of_any_length_are_no_images():
    assert batch_of([(5, 17, 3), (7, 17, 3)]).lengths.tolist() == [5, 7]


@pytest.mark.parametrize(
    ("shapes", "advice"),
    [
        ([(80, 100), (80, 120)], "Pad them"),
        ([(2, 80, 100), (2, 80, 120)], "Pad them"),
        ([(8, 8, 1), (8, 8, 3)], "channels=3"),
        ([(8, 8), (8, 8, 3)], "same number of axes"),
        ([(8, 9, 3), (8, 8, 3)], r"transform\({'x': \[tb.vision.Resize"),
    ],
)
def test_advice_on_unequal_shapes_fits_them(shapes, advice):
    with pytest.raises(tb.SchemaError, match=advice) as caught:
        batch_of(shapes)
    assert ("Resize" in str(caught.value)) == ("Resize" in advice)
    assert batch_of([shape[::-1] for shape in [(80, 100), (80, 120)]]).lengths.tolist() == [
        100,
        120,
    ]


def test_a_list_of_unequal_images_names_its_own_field(tmp_path):
    images = strings(encoded(photo(4, 5), "PNG"), encoded(photo(5, 4), "PNG"))
    path = write_payloads(tmp_path / "data", [example(frames=images)])
    with pytest.raises(tb.SchemaError, match=r"field 'frames'.*Resize") as caught:
        drain(tb.TFRecordDataset(path, {"frames": tb.Image(shape=(None,))}))
    assert "'field'" not in str(caught.value)
