"""Decoded pixels, against TensorFlow's."""

import io
import itertools
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
from helpers import encoded, image_records, photo, same_bits, transformed

import tfbridge as tb
from tfbridge.vision import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize, jpeg

RGB, RGBA = photo(37, 53), photo(37, 53, 4)


def decode(tmp_path, data, channels=None, **options):
    return next(iter(image_records(tmp_path, [data], tb.Image(channels, **options))))["image"]


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png16(channels):
    values = np.random.default_rng(0).integers(2**16, size=(9, 11, channels)).astype(">u2")
    header = struct.pack(">IIBBBBB", 11, 9, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def without_adobe_marker(data):
    at = data.index(b"\xff\xee")
    return data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]


PALETTE = PIL.Image.fromarray(RGB).quantize(40)
LATER_FRAMES = {"save_all": True, "append_images": [PIL.Image.fromarray(255 - RGB)]}
# Each with the channel counts that TensorFlow decodes it to.
IMAGES = {
    "png": (encoded(RGB, "PNG"), [0, 1, 3, 4]),
    "png alpha": (encoded(RGBA, "PNG"), [0, 1, 3, 4]),
    "png grey": (encoded(RGB, "PNG", "L"), [0, 1, 3, 4]),
    "png grey alpha": (encoded(RGBA, "PNG", "LA"), [0, 1, 3, 4]),
    "png one bit": (encoded(RGB, "PNG", "1"), [0, 1, 3]),
    "png palette": (encoded(PALETTE, "PNG"), [0, 1, 3, 4]),
    "png palette alpha": (encoded(PALETTE, "PNG", transparency=bytes(range(40))), [0, 1, 3, 4]),
    "png colour key": (encoded(RGB, "PNG", transparency=tuple(RGB[0, 0].tolist())), [0, 3, 4]),
    "png 16 grey": (png16(1), [0, 1, 3, 4]),
    "png 16 grey alpha": (png16(2), [0, 1, 3, 4]),
    "png 16": (png16(3), [0, 1, 3, 4]),
    "png 16 alpha": (png16(4), [0, 1, 3, 4]),
    "gif": (encoded(PALETTE, "GIF"), [0, 3]),
    "gif transparent": (encoded(PALETTE, "GIF", transparency=3), [0, 3]),
    "gif animated": (encoded(RGB, "GIF", **LATER_FRAMES), [0, 3]),
    "bmp": (encoded(RGB, "BMP"), [0, 3, 4]),
    "bmp grey": (encoded(RGB, "BMP", "L"), [0, 3, 4]),
    "bmp alpha": (encoded(RGBA, "BMP"), [0, 3, 4]),
    "webp": (encoded(RGB, "WEBP"), [0, 3]),
    "webp lossless": (encoded(RGB, "WEBP", lossless=True), [0, 3]),
    "webp alpha": (encoded(RGBA, "WEBP"), [0, 4]),
    "webp lossless alpha": (encoded(RGBA, "WEBP", lossless=True), [0, 4]),
    "jpeg cmyk": (encoded(PIL.Image.frombytes("CMYK", (53, 37), RGBA.tobytes()), "JPEG"), [0, 3]),
    "jpeg cmyk unmarked": (without_adobe_marker(encoded(RGB, "JPEG", "CMYK")), [0, 3]),
    "jpeg stray bytes": (encoded(RGB, "JPEG").replace(b"\xff\xc0", b"\0\0\0\xff\xc0", 1), [0, 3]),
    "jpeg later version": (encoded(RGB, "JPEG").replace(b"JFIF\0\1", b"JFIF\0\2"), [3]),
    "jpeg odd scan": (encoded(RGB, "JPEG").replace(b"\x11\x00\x3f\x00", b"\x11\0\0\0", 1), [3]),
    "jpeg bytes before end": (encoded(RGB, "JPEG")[:-2] + bytes(40) + b"\xff\xd9", [3]),
    "jpeg trailing bytes": (encoded(RGB, "JPEG") + b"more", [3]),
}


@pytest.mark.parametrize(
    ("name", "channels"),
    [(name, count) for name, (_, counts) in IMAGES.items() for count in counts],
)
def test_every_format_equals_decode_image(tf, tmp_path, name, channels):
    data = IMAGES[name][0]
    expected = tf.io.decode_image(data, channels, expand_animations=False)
    dtype = "uint8" if "16 grey" in name else None
    assert same_bits(decode(tmp_path, data, channels or None, dtype=dtype), expected)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("form", ["4:4:4", "4:2:2", "4:2:0", "L"])
def test_jpeg_equals_decode_jpeg(tf, tmp_path, form, progressive):
    options = {"mode": "L"} if form == "L" else {"subsampling": form}
    for size, channels in itertools.product([(1, 1), (17, 33), (64, 48)], [0, 1, 3]):
        data = encoded(photo(*size), "JPEG", progressive=progressive, **options)
        for dct, method in (("fast", ""), ("accurate", "INTEGER_ACCURATE")):
            expected = tf.io.decode_jpeg(data, channels, dct_method=method)
            assert same_bits(decode(tmp_path, data, channels or None, dct=dct), expected)
    pillow = PIL.Image.open(io.BytesIO(data)).convert("RGB")
    assert same_bits(decode(tmp_path, data, 3, dct="accurate"), pillow)


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": "4:2:0"},
        {"subsampling": "4:2:2", "optimize": True},
        {"subsampling": "4:4:4", "quality": 100},
        {"mode": "L", "quality": 5},
        {"progressive": True},
        {"restart_marker_rows": 1},
    ],
    ids=str,
)
def test_decoding_only_the_crop_gives_the_same_pixels(tf, tmp_path, options):
    images = [encoded(photo(75, 61, seed=seed % 5), "JPEG", **options) for seed in range(150)]
    whole = np.stack([tf.io.decode_jpeg(image, 3) for image in images])
    data = image_records(tmp_path, images, tb.Image(3))
    for ops in ([RandomFlip(), RandomCrop((3, 40))], [RandomResizedCrop((20, 20)), RandomFlip()]):
        fused = next(iter(data.transform({"image": ops}).batch(150)))["image"]
        assert same_bits(fused, transformed(whole, ops))


def test_jpegs_that_share_all_headers_but_their_size_keep_their_own(tf, tmp_path):
    images = [encoded(photo(height, 90 - height), "JPEG") for height in (20, 20, 41, 33, 70)]
    images.insert(3, encoded(photo(41, 49), "JPEG", quality=30))
    for ours, image in zip(image_records(tmp_path, images), images, strict=True):
        assert same_bits(ours["image"], tf.io.decode_jpeg(image))


@pytest.mark.parametrize(
    ("ops", "needed"),
    [
        ([CenterCrop((20, 31)), Resize((5, 5))], (90, 16, 110, 47)),
        ([RandomFlip(p=1), CenterCrop((20, 31))], (90, 17, 110, 48)),
        ([Resize((50, 50)), CenterCrop((20, 31))], (0, 0, 200, 64)),
    ],
)
def test_only_the_crop_is_decoded(tmp_path, monkeypatch, ops, needed):
    data = image_records(tmp_path, [encoded(photo(200, 64), "JPEG")])
    (whole,), regions, decode = [one["image"] for one in data], [], jpeg.Jpeg.decode_region

    def noting(self, out, top, left):
        regions.append((top, left, top + out.shape[0], left + out.shape[1]))
        decode(self, out, top, left)

    monkeypatch.setattr(jpeg.Jpeg, "decode_region", noting)
    (fused,) = data.transform({"image": ops})
    assert regions == [needed]
    assert same_bits(fused["image"][None], transformed(whole[None].numpy(), ops))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "WEBP"])
@pytest.mark.parametrize("ops", [[], [CenterCrop((2, 2))]], ids=["whole", "cropped"])
def test_an_image_cut_anywhere_names_file_record_and_field(tmp_path, format, ops):
    data = encoded(photo(40, 24), format)
    data = data[:-1] if format == "GIF" else data  # whole without its last byte, as in TensorFlow
    for length in [*range(0, len(data), 23), len(data) - 2, len(data) - 1]:
        images = image_records(tmp_path, [data, data[:length]]).transform({"image": ops})
        with pytest.raises(tb.CorruptDataError, match=r"images.tfrecord, record 1, .*'image'"):
            list(images.batch(2))


def test_damage_inside_an_image_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole, png = encoded(photo(80, 64), "JPEG"), bytearray(encoded(RGB, "PNG"))
    png[-30] ^= 1
    odd_scan = whole.replace(b"\x11\x00\x3f\x00", b"\x11\0\0\0", 1)
    for data in (
        whole[:900] + b"\xff\xd9",
        odd_scan[:900] + b"\xff\xd9",
        bytes(png),
        bytes(png[:-40]),
        b"<html>",
    ):
        for ops in ([], [CenterCrop((40, 4))]):
            with pytest.raises(tb.CorruptDataError, match="cannot be decoded"):
                list(image_records(tmp_path, [data]).transform({"image": ops}))


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    small, png = encoded(RGB, "JPEG"), encoded(RGB, "PNG")
    at = small.index(b"\xff\xc0") + 5
    huge = [
        small[:at] + struct.pack(">HH", 60_000, 60_000) + small[at + 4 :],
        png[:8] + chunk(b"IHDR", struct.pack(">II", 10**6, 10**6) + png[24:29]) + png[33:],
        (bmp := encoded(RGB, "BMP"))[:18] + struct.pack("<ii", 10**5, 10**5) + bmp[26:],
        (gif := encoded(RGB, "GIF"))[:6] + struct.pack("<HH", 60_000, 60_000) + gif[10:],
        (webp := encoded(RGB, "WEBP"))[:26] + struct.pack("<HH", 16_000, 16_000) + webp[30:],
    ]
    for data in huge:
        with pytest.raises(tb.UnsupportedError, match="limit is 80,000,000 pixels"):
            decode(tmp_path, data)


def test_images_of_two_sizes_are_examples_but_not_a_batch(tmp_path):
    data = image_records(tmp_path, [encoded(photo(height, 5), "PNG") for height in (4, 6)])
    assert [tuple(item["image"].shape) for item in data] == [(4, 5, 3), (6, 5, 3)]
    for batches in (data.batch(2), data.map(dict).batch(2)):
        with pytest.raises(tb.SchemaError, match="Resize"):
            list(batches)
    assert next(iter(data.batch(2).transform({"image": Resize((3, 3))})))["image"].shape[1] == 3


@pytest.mark.parametrize("stored", ["list", "feature list"])
def test_lists_of_images(tmp_path, stored):
    clips = [[photo(8, 6, seed=1), photo(8, 6, seed=2)], [], [photo(4, 5)], [RGB, photo(8, 6)]]
    in_list = stored == "list"
    features = {"x": tb.Image(3, shape=(None,) if in_list else ())}
    with tb.TFRecordWriter(tmp_path / "data", features=features) as writer:
        for clip in clips:
            writer.write({"x": clip}) if in_list else writer.write({}, sequences={"x": clip})
    data = tb.TFRecordDataset(
        writer.files, **{"features" if in_list else "sequence_features": features}
    )
    expected = [[frame.tolist() for frame in clip] for clip in clips]
    assert [item["x"].tolist() for item in data.take(3)] == expected[:3]
    assert next(iter(data.batch(2)))["x"].tolist() == expected[:2]
    with pytest.raises(tb.SchemaError, match=r"record 3, .*'x'.*Resize"):
        list(data)
    (batch,) = data.transform({"x": [Resize((3, 4))]}).batch(4)
    assert batch["x"].lengths.tolist() == [2, 0, 1, 2]
    assert same_bits(batch["x"][3][0], transformed(RGB[None], [Resize((3, 4))])[0])


def test_a_fixed_list_of_images_is_a_clip(tmp_path):
    frames, features = np.stack([RGB, RGB]), {"x": tb.Image(shape=(2,))}
    with tb.TFRecordWriter(tmp_path / "data", features=features) as writer:
        for _ in range(9):
            writer.write({"x": frames})
    data = tb.TFRecordDataset(writer.files, features)
    assert same_bits(next(iter(data.batch(9)))["x"], [frames] * 9)
    ops = [RandomResizedCrop((5, 5))]
    assert same_bits(
        next(iter(data.transform({"x": ops}).batch(9)))["x"],
        transformed(np.stack([frames] * 9), ops),
    )


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("detection/train.tfrecord", "image/encoded"),
        ("detection/test.tfrecord", "image/encoded"),
        ("tfx_cifar10/cifar10_test.tfrecord", "image"),
        ("starcraft/test.tfrecords", "rgb_screen"),
    ],
)
def test_real_images_equal_tensorflows(tf, corpus, name, key):
    path, argument = (
        corpus / "tfrecord" / name,
        "sequence_features" if "star" in name else "features",
    )
    ours, stored = (
        tb.TFRecordDataset(path, **{argument: {key: kind()}}) for kind in (tb.Image, tb.Bytes)
    )
    for item, source in zip(ours, stored, strict=True):
        expected = tf.nest.map_structure(tf.io.decode_image, source[key])
        assert same_bits(item[key], expected)


def test_a_real_record_with_no_image_bytes_is_named(corpus):
    data = tb.TFRecordDataset(corpus / "tfrecord/roboflow", {"image/encoded": tb.Image()})
    with pytest.raises(tb.CorruptDataError, match=r"record 0, .*'image/encoded'.*it is empty"):
        list(data)
