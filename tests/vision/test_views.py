"""Views, a user's function among the ops, and the options of decoding."""

import numpy as np
import PIL.Image
import pytest
import torch
from pictures import applied, encoded, holding, outcomes, photo
from PIL import ImageOps

import tfbridge as tb
from tfbridge import vision as v
from tfbridge.vision.jpeg import Jpeg


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(6):
        (folder / f"{number}.jpg").write_bytes(encoded(photo(170 + number, 220, number), "JPEG"))
    return folder


@pytest.fixture
def decoded(monkeypatch):
    """The size at which each JPEG is decoded."""
    sizes, decode = [], Jpeg.decode
    monkeypatch.setattr(
        Jpeg,
        "decode",
        lambda self, out, rows: sizes.append(out.shape[:2]) or decode(self, out, rows),
    )
    return sizes


def test_views_decode_once_and_draw_apart(photos, decoded):
    crop = [v.RandomResizedCrop(32)]
    views = {"a": crop, "b": crop, "fixed": [v.CenterCrop(9)]}
    (batch,) = tb.ImageDataset(photos).transform({"image": views}).batch(6)
    assert len(decoded) == 6
    assert sorted(batch) == ["image/a", "image/b", "image/fixed", "index"]
    assert not any(map(torch.equal, batch["image/a"], batch["image/b"]))
    for name in ("a", "fixed"):
        (alone,) = tb.ImageDataset(photos).transform({"image": views[name]}).batch(6)
        assert torch.equal(batch[f"image/{name}"], alone["image"])


@pytest.mark.parametrize("batches_first", [False, True])
def test_views_of_a_nested_field_take_its_boxes_along(batches_first):
    image = photo(20, 30)
    data = holding([{"obs": {"image": image, "boxes": np.array([[0, 0, 9, 9]]), "n": 1}}] * 2)
    ops = {
        ("obs/image", v.Boxes("obs/boxes")): {"same": [], "other": [v.Apply(torch.neg), v.Flip()]}
    }
    (batch,) = (
        data.batch(2).map(dict).transform(ops) if batches_first else data.transform(ops).batch(2)
    )
    assert sorted(batch["obs"]) == ["boxes/other", "boxes/same", "image/other", "image/same", "n"]
    assert np.array_equal(batch["obs"]["image/other"][1], -image[:, ::-1])
    assert batch["obs"]["boxes/other"].tolist() == [[[21, 0, 30, 9]]] * 2


def test_apply_is_called_in_order_between_the_ops(photos):
    seen = []

    def invert(image):
        seen.append(image.clone())
        return 255 - image

    source = tb.ImageDataset(photos)
    ops = [v.ChannelsFirst(), v.Resize((8, 9)), v.Apply(invert), v.Flip()]
    made = torch.cat(
        [one["image"] for one in source.transform({"image": ops}).batch(1).options(threads=3)]
    )
    (resized,) = source.transform({"image": ops[1:2]}).batch(6)
    assert torch.equal(torch.stack(seen), resized["image"])
    assert torch.equal(made, (255 - resized["image"]).flip(2).permute(0, 3, 1, 2))
    with pytest.raises(ValueError, match="version"):
        source.transform({"image": ops}).cache()
    assert source.transform({"image": ops}).column("index").tolist() == [*range(6)]


def test_ops_on_both_sides_of_apply_draw_apart():
    ops = [v.RandomFlip(), v.Apply(lambda image: image), v.RandomFlip()]
    assert len({one.tobytes() for one in outcomes(photo(8, 8), ops, 20)}) == 2


def test_apply_cannot_resize_what_others_follow():
    data = holding([{"image": photo(8, 8), "mask": np.zeros((8, 8), int)}])
    with pytest.raises(ValueError, match="cannot follow"):
        list(data.transform({("image", v.Masks("mask")): [v.Apply(lambda image: image[1:])]}))


def test_ops_that_draw_nothing_can_be_cached(photos):
    views = {"a": [v.Resize(20, "pillow_bicubic"), v.Pad(1), v.CenterCrop(9), v.GaussianBlur(3, 1)]}
    data = tb.ImageDataset(photos).transform({"image": views})
    assert torch.equal(*(next(iter(one.batch(6)))["image/a"] for one in (data, data.cache())))
    with pytest.raises(ValueError, match="transform"):
        tb.ImageDataset(photos).transform({"image": [v.GaussianBlur(3)]}).cache()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_orient_applies_exif(tmp_path, format):
    for orientation in range(10):
        exif = PIL.Image.Exif()
        exif[274] = orientation
        (tmp_path / f"{orientation}.{format.lower()}").write_bytes(
            encoded(photo(16, 24), format, exif=exif)
        )
    data = tb.ImageDataset(tmp_path, orient=True, dct="accurate")
    for one, path in zip(data.transform({"image": [v.CenterCrop(12)]}), data.files, strict=True):
        upright = np.asarray(ImageOps.exif_transpose(PIL.Image.open(path)))
        assert np.array_equal(one["image"], applied(upright, v.CenterCrop(12)))


@pytest.mark.parametrize("exif", [b"", b"Exif\0\0", b"Exif\0\0II*\0\xff", b"Exif\0\0nonsense"])
def test_flawed_exif_is_passed_over(tmp_path, exif):
    (tmp_path / "a.jpg").write_bytes(encoded(photo(16, 24), "JPEG", exif=exif))
    assert next(iter(tb.ImageDataset(tmp_path, orient=True)))["image"].shape == (16, 24, 3)


@pytest.mark.parametrize(
    ("ops", "width"),
    [
        ([v.Resize(20, "antialias")], 28),
        ([v.Resize(43, "antialias")], None),
        ([v.CenterCrop(90), v.Flip(), v.Resize(40, "antialias"), v.RandomCrop(30)], 110),
        ({"a": [v.Resize(20, "antialias")], "b": [v.Resize(100, "antialias")]}, 220),
        ([v.Pad(1), v.Resize(20, "antialias")], 220),
    ],
)
def test_reduce_decodes_as_small_as_the_ops_allow(photos, decoded, ops, width):
    reduced = list(tb.ImageDataset(photos, reduce=True).transform({"image": ops}))
    expected = [width] * 6 if width else [110] * 2 + [55] * 4
    assert [size[1] for size in sorted(decoded, reverse=True)] == expected
    for one, whole in zip(reduced, tb.ImageDataset(photos).transform({"image": ops}), strict=True):
        # A reduced image's last pixels are whole, which shifts the others by a part of one.
        assert all((one[name].float() - whole[name]).abs().mean() < 6 for name in whole)
