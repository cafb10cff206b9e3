"""Each format's unusual files: decoded as TensorFlow does, or refused for the right reason."""

import io
import itertools
import re
import struct
import zlib

import numpy as np
import PIL.features
import PIL.Image
import pytest
from helpers import encoded, image_records, photo, same_bits
from PIL import BmpImagePlugin, GifImagePlugin, ImageFile

import tfbridge as tb
from tfbridge import native
from tfbridge.cli.guessing import guessed_schema
from tfbridge.errors import UnsupportedError
from tfbridge.vision import Resize, jpeg
from tfbridge.vision.decoding import open_image
from tfbridge.vision.raster import Region

RGB, RGBA = photo(37, 53), photo(37, 53, 4)
DEPTH = np.random.default_rng(0).integers(2**16, size=(9, 11, 1), dtype=np.uint16)
needs_avif = pytest.mark.skipif("avif" not in PIL.features.get_supported(), reason="needs AVIF")


def pixels(data, channels=0, dtype=np.uint8):
    image = open_image(data)
    out = np.empty((image.height, image.width, channels or image.channels), dtype)
    image.decode(out, Region.all_of(out))
    return out


def read(tmp_path, data, *arguments, **options):
    return next(iter(image_records(tmp_path, [data], tb.Image(*arguments, **options))))["image"]


# JPEG


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def replacing_segment(data, marker, body):
    at = data.index(bytes([0xFF, marker]))
    return (
        data[:at] + segment(marker, body) + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]
    )


def sampled(*factors):
    """A grey image's blocks, dealt to three components. Pillow writes only the usual factors."""
    blocks = 20 * sum(across * down for across, down in factors)
    noise = np.random.default_rng(0).integers(64, 192, (8, 8 * blocks), np.uint8)
    width, height = np.max(factors, axis=0) * (40, 32) - 3
    parts = b"".join(
        bytes([n, across << 4 | down, 0]) for n, (across, down) in enumerate(factors, 1)
    )
    frame = struct.pack(">BHHB", 8, height, width, 3) + parts
    data = replacing_segment(encoded(noise, "JPEG"), 0xC0, frame)
    return replacing_segment(data, 0xDA, b"\3\1\0\2\0\3\0\0\x3f\0")


def adobe(data, transform):
    at = data.index(b"Adobe") + 11
    return data[:at] + bytes([transform]) + data[at + 1 :]


ONE = (1, 1)
CMYK = encoded(PIL.Image.frombytes("CMYK", (53, 37), RGBA.tobytes()), "JPEG")
RESTARTS = encoded(RGB, "JPEG", restart_marker_blocks=1)
PROGRESSIVE = encoded(RGB, "JPEG", progressive=True)
PROFILED = encoded(RGB, "JPEG", icc_profile=bytes(99))


def padded_restarts(padding):
    data = encoded(photo(90, 120), "JPEG", restart_marker_blocks=1)
    return re.sub(b"\xff[\xd0-\xd7]", lambda marker: next(padding) + marker[0], data)


JPEGS = {
    **{form: encoded(RGB, "JPEG", subsampling=form) for form in ("4:4:4", "4:2:2", "4:2:0")},
    **{str(luma): sampled(luma, ONE, ONE) for luma in [(3, 1), (1, 2), (1, 3), (4, 2), (2, 4)]},
    "unequal chroma": sampled((2, 2), (2, 1), (1, 2)),
    "finer chroma": sampled(ONE, (2, 2), (2, 2)),
    "grey": encoded(RGB, "JPEG", "L"),
    "progressive": PROGRESSIVE,
    "restarts": RESTARTS,
    "cmyk": CMYK,
    "ycck": adobe(CMYK, 2),
    "unknown transform of four": adobe(CMYK, 9),
    "unknown transform of three": adobe(encoded(RGB, "JPEG", keep_rgb=True), 9),
    "zeros before a restart": RESTARTS.replace(b"\xff\xd1", bytes(99) + b"\xff\xd1"),
    "a little before restarts": padded_restarts(itertools.cycle([b"ab", b"", b"\0", b"defg"])),
    "zeros between scans": PROGRESSIVE.replace(b"\xff\xc4", bytes(40) + b"\xff\xc4"),
    "text among headers": RESTARTS.replace(b"\xff\xc0", b"any text at all\xff\xc0", 1),
    "fill bytes": RESTARTS.replace(b"\xff\xd2", b"\xff\xff\xff\xd2"),
    "misnumbered profile": PROFILED.replace(b"PROFILE\0\1\1", b"PROFILE\0\3\2"),
}


@pytest.mark.parametrize("name", JPEGS)
def test_any_region_at_any_reduction_equals_tensorflows(tf, name):
    rng = np.random.default_rng(0)
    for reduction, dct in itertools.product([1, 2, 4, 8], ["INTEGER_FAST", "INTEGER_ACCURATE"]):
        whole = tf.io.decode_jpeg(JPEGS[name], 3, ratio=reduction, dct_method=dct).numpy()
        image = open_image(JPEGS[name], accurate_dct=dct == "INTEGER_ACCURATE")
        height, width = image.reduced_size(reduction)
        assert (height, width, 3) == whole.shape
        corners = [
            [sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (height, width)]
            for _ in range(12)
        ]
        for (top, bottom), (left, right) in [[(0, height), (0, width)], *corners]:
            out = np.empty((bottom - top, right - left, 3), np.uint8)
            image.decode_region(out, top, left, reduction)
            assert same_bits(out, whole[top:bottom, left:right])


@pytest.mark.parametrize("scans", [1, 2, 5])
def test_regions_of_a_progressive_file_that_lacks_its_last_scans(scans):
    data, rng = encoded(photo(120, 150), "JPEG", progressive=True), np.random.default_rng(0)
    start = [found.start() for found in re.finditer(b"\xff\xda", data)][scans]
    data = data[: data.rindex(b"\xff\xc4", 0, start)] + b"\xff\xd9"
    whole, image = np.asarray(PIL.Image.open(io.BytesIO(data))), open_image(data, accurate_dct=True)
    for top, left in rng.integers(90, size=(60, 2)).tolist():
        image.decode_region(out := np.empty((30, 30, 3), np.uint8), top, left)
        assert same_bits(out, whole[top : top + 30, left : left + 30])


def test_scan_data_that_is_lost_or_left_over_is_damage(tmp_path):
    second, third = RESTARTS.index(b"\xff\xd1"), RESTARTS.index(b"\xff\xd2")
    last_tables = PROGRESSIVE.rindex(b"\xff\xc4")
    for data in (
        RESTARTS[:second] + RESTARTS[third:],
        RESTARTS[: third - 20] + RESTARTS[third:],
        RESTARTS[:second] + RESTARTS[second + 2 : third] + RESTARTS[second:],
        PROGRESSIVE[:last_tables] + bytes(range(99)) + PROGRESSIVE[last_tables:],
        PROGRESSIVE[:-60] + b"\xff\xd9",
    ):
        with pytest.raises(tb.CorruptDataError, match="Corrupt JPEG data"):
            read(tmp_path, data)


def test_a_pillow_without_libjpeg_turbo_is_not_blamed_on_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(PIL.Image.core, "__file__", native._kernels.__file__)
    monkeypatch.setattr(jpeg, "_decoder", jpeg._decoder.__wrapped__)
    with pytest.raises(ImportError, match=r"links to libjpeg-turbo.*pip install"):
        list(image_records(tmp_path, [RESTARTS], on_error="skip"))


# PNG


def chunk(kind, body, flaw=0):
    return len(body).to_bytes(4) + kind + body + (zlib.crc32(kind + body) ^ flaw).to_bytes(4)


def scanlines(values, bits):
    if not values.size:
        return b""
    digits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=3)[..., -bits:]
    return b"".join(b"\0" + np.packbits(row).tobytes() for row in digits)


def png(values, bits, colour_type, before=b"", after=b"", interlaced=False, deflate=zlib.compress):
    v, (height, width, _) = values, values.shape
    passes = [
        v[::8, ::8],
        v[::8, 4::8],
        v[4::8, ::4],
        v[::4, 2::4],
        v[2::4, ::2],
        v[::2, 1::2],
        v[1::2],
    ]
    rows = b"".join(scanlines(part, bits) for part in (passes if interlaced else [values]))
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, interlaced)
    stream = deflate(rows)
    image = chunk(b"IDAT", stream[:7]) + chunk(b"IDAT", stream[7:])
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + before + image + after + chunk(b"IEND", b"")
    )


def samples(bits, colour_type, size=(13, 11)):
    count = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type]
    return np.random.default_rng(0).integers(1 << bits, size=(*size, count))


def palette(bits):
    return chunk(b"PLTE", np.random.default_rng(1).bytes(3 << bits))


LAYOUTS = [
    *[(bits, 0) for bits in (1, 2, 4, 8, 16)],
    *[(bits, 3) for bits in (1, 2, 4, 8)],
    *itertools.product((8, 16), (2, 4, 6)),
]


@pytest.mark.parametrize(("bits", "colour_type"), LAYOUTS)
def test_every_png_layout_equals_decode_png(tf, bits, colour_type):
    for size, interlaced, keyed in itertools.product([(13, 11), (2, 1)], (0, 1), (0, 1)):
        values = samples(bits, colour_type, size)
        values[1, 0] = values[0, 0] ^ 1  # differs from the key in its last bit alone
        key = b"\0\x80" if colour_type == 3 else values[0, 0].astype(">u2").tobytes()
        before = (palette(bits) if colour_type == 3 else b"") + chunk(b"tRNS", key) * keyed
        data = png(values, bits, colour_type, before, interlaced=interlaced)
        for channels, dtype in itertools.product([0, 1, 3, 4], [np.uint8, np.uint16]):
            expected = np.array(tf.io.decode_png(data, channels, dtype))
            if channels == 4 and bits < 8 and not keyed:  # TensorFlow's is nearly transparent
                expected[..., 3] = np.iinfo(dtype).max
            assert same_bits(pixels(data, channels, dtype), expected)


def gamma(value):
    return chunk(b"gAMA", value.to_bytes(4))


def srgb_profile():
    from sklearn.datasets import load_sample_images

    with PIL.Image.open(max(load_sample_images().filenames)) as flower:
        return chunk(b"iCCP", b"sRGB\0\0" + zlib.compress(flower.info["icc_profile"]))


@pytest.mark.parametrize(("bits", "colour_type"), [(8, 2), (16, 2), (16, 6), (8, 3)])
def test_colour_png_as_grey_follows_its_gamma(tf, bits, colour_type):
    values, srgb = samples(bits, colour_type, (40, 50)), chunk(b"sRGB", b"\0")
    values[:10] = values[:10, :, :1]  # libpng leaves grey pixels unmixed
    for described in [
        *map(gamma, [45_455, 95_100, 96_000, 105_100, 220_000, 0]),
        srgb,
        srgb + gamma(80_000),
        srgb + gamma(45_000),
        gamma(80_000) + srgb,
        srgb_profile(),
        chunk(b"sRGB", b"\7"),
        chunk(b"gAMA", (45_455).to_bytes(4), flaw=1),
        gamma(45_455) + chunk(b"sBIT", b"\5\6\5"),
    ]:
        data = png(values, bits, colour_type, described + (palette(8) if colour_type == 3 else b""))
        for dtype in (np.uint8, np.uint16):
            assert same_bits(pixels(data, 1, dtype), tf.io.decode_png(data, 1, dtype)), described


def test_flaws_beside_a_pngs_pixels_are_passed_over(tf):
    key, indexes = RGB[0, 0].astype(">u2").tobytes(), samples(8, 3)
    for data in (
        png(RGB, 8, 2, chunk(b"zTXt", b"history\0\0" + zlib.compress(bytes(3 << 20)))),
        png(RGB, 8, 2, chunk(b"tEXt", b"a\0b", flaw=1), chunk(b"tIME", b"", flaw=1)),
        png(RGB, 8, 2, chunk(b"iCCP", b"a\0\0junk") + chunk(b"pHYs", b"") + chunk(b"acTL", b"")),
        png(RGB, 8, 2, chunk(b"tRNS", key, flaw=1)),
        png(RGB, 8, 2, chunk(b"tRNS", key[:2])),
        png(RGB, 8, 2, after=chunk(b"tRNS", key)),
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(rows + bytes(999))),
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(rows) + b"more"),
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(rows, wbits=9)),
        png(RGB, 8, 2) + b"more",
        png(indexes, 8, 3, palette(4)),
        png(indexes, 8, 3, chunk(b"tRNS", b"\0") + palette(8)),
        png(indexes, 8, 3, palette(4) + chunk(b"tRNS", bytes(17))),
    ):
        for channels in (0, 1, 4):
            assert same_bits(pixels(data, channels), tf.io.decode_png(data, channels))


# GIF and WebP


def gif(screen=(53, 37), corner=(0, 0), **options):
    data = encoded(PIL.Image.fromarray(RGB).quantize(30), "GIF", **options)
    at = data.index(b",\0\0\0\0\x35\0") + 1
    moved = data[10:at] + struct.pack("<HH", *corner) + data[at + 4 :]
    return data[:6] + struct.pack("<HH", *screen) + moved


def test_unusual_gif_and_webp_equal_tensorflows(tf):
    frames = {"save_all": True, "append_images": [PIL.Image.fromarray(255 - RGB)]}
    for data in (
        gif() + b"<!-- trailing -->",
        gif()[:-1],
        gif(interlace=False, transparency=2, comment=b"!,;" * 200),
        gif(screen=(60, 60)),
        gif(screen=(0, 0)),
        encoded(RGB, "WEBP", **frames),
        encoded(RGB, "WEBP") + b"trailing",
    ):
        assert same_bits(pixels(data), tf.io.decode_image(data, expand_animations=False))


def test_an_offset_gif_frame_is_kept_whole(tf):
    data = gif(screen=(60, 50), corner=(4, 2))
    assert same_bits(pixels(data), np.pad(pixels(gif()), ((2, 11), (4, 3), (0, 0))))
    assert same_bits(pixels(data)[:37, :53], tf.io.decode_image(data, expand_animations=False))


# Missing pixels


def tiff_with(tags, image=RGB):
    """Changes the directory's entries of one value each."""
    data = bytearray(encoded(image, "TIFF", tiffinfo={278: 8}))
    for at in range(10, 10 + 12 * data[8], 12):
        if (tag := int.from_bytes(data[at : at + 2], "little")) in tags:
            struct.pack_into("<H", data, at + 8, tags[tag])
    return bytes(data)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")  # Pillow's words for a cut TIFF
@pytest.mark.parametrize("lenient", [False, True])
def test_missing_pixels_are_damage_whatever_pillows_settings(tmp_path, monkeypatch, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    taller_gif = gif().replace(b"\x35\0\x25\0", b"\x35\0\x30\0")
    whole = [
        *(encoded(RGB, format) for format in ("BMP", "WEBP", "GIF", "PPM", "TIFF")),
        encoded(RGBA, "BMP"),
        encoded(RGB, "TIFF", compression="tiff_lzw"),
        b"P5 11 9 4095\n" + (DEPTH >> 4).astype(">u2").tobytes(),
        b"P2 3 2 255 10 20 30 40 50 60",
    ]
    for data in (
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(rows[:-160])),
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(rows[:-1]), interlaced=True),
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(rows)[:999]),
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(rows)[:-4] + bytes(4)),
        png(RGB, 8, 2, deflate=lambda rows: zlib.compress(b"\5" + rows[1:])),
        png(samples(8, 3), 8, 3),
        taller_gif,
        tiff_with({257: 60}),
        *(data[: len(data) * 3 // 4] for data in whole),
    ):
        with pytest.raises(tb.CorruptDataError, match="cannot be decoded"):
            read(tmp_path, data, dtype="uint8")


def test_pillows_settings_change_no_pixels(monkeypatch):
    images = [gif(transparency=1), encoded(RGBA, "BMP"), encoded(RGB, "BMP"), png(RGB, 8, 2)]
    expected = [*map(pixels, images)]
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(BmpImagePlugin, "USE_RAW_ALPHA", True, raising=False)
    always = GifImagePlugin.LoadingStrategy.RGB_ALWAYS
    monkeypatch.setattr(GifImagePlugin, "LOADING_STRATEGY", always)
    assert all(map(same_bits, map(pixels, images), expected))


# Formats that TensorFlow lacks


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
def test_tiff_gives_what_was_stored(tmp_path, compression):
    for stored in (RGB, RGBA, RGB[..., :1], RGBA[..., :2], DEPTH):
        data = encoded(stored, "TIFF", compression=compression)
        assert same_bits(read(tmp_path, data, dtype=stored.dtype), stored)
    indexed = PIL.Image.fromarray(RGB).quantize(9)
    data = encoded(indexed, "TIFF", compression=compression)
    assert same_bits(read(tmp_path, data), indexed.convert("RGB"))


def test_ppm_gives_what_was_stored(tmp_path):
    for data, stored in [
        (encoded(RGB, "PPM"), RGB),
        (encoded(RGB[..., :1], "PPM"), RGB[..., :1]),
        (b"P5 11 9 65535\n" + DEPTH.astype(">u2").tobytes(), DEPTH),
        (b"P5\n# twelve bits\n11 9 4095\n" + (DEPTH >> 4).astype(">u2").tobytes(), DEPTH >> 4),
        (b"P2 2 1 1023 7 1000", np.uint16([[[7], [1000]]])),
        (b"P1 2 1 0 1", np.uint8([[[255], [0]]])),
    ]:
        assert same_bits(read(tmp_path, data, dtype=stored.dtype), stored)


@needs_avif
def test_avif_of_eight_bits_equals_pillows(tmp_path):
    for stored in (RGB, RGBA):
        data = encoded(stored, "AVIF", speed=10)
        assert same_bits(read(tmp_path, data), PIL.Image.open(io.BytesIO(data)))
    with pytest.raises(tb.CorruptDataError):
        read(tmp_path, data[:-50])
    deeper = bytearray(encoded(RGB, "AVIF", speed=10))
    deeper[deeper.index(b"av1C") + 6] |= 0x40
    at = deeper.index(b"pixi") + 9
    deeper[at : at + 3] = 10, 10, 10
    with pytest.raises(UnsupportedError, match="AVIF of over 8 bits"):
        read(tmp_path, bytes(deeper))


UNSUPPORTED = {
    "JPEG 2000": lambda: encoded(RGB, "JPEG2000"),
    "an icon": lambda: encoded(RGB, "ICO"),
    "TGA": lambda: encoded(RGB, "TGA"),
    "PCX": lambda: encoded(RGB, "PCX"),
    "SGI": lambda: encoded(RGB, "SGI"),
    "PFM": lambda: encoded(RGB, "PPM", "F"),
    "several pages": lambda: encoded(
        RGB, "TIFF", save_all=True, append_images=[PIL.Image.fromarray(RGB)]
    ),
    "32-bit floating-point": lambda: encoded(RGB, "TIFF", "F"),
    "32-bit signed": lambda: encoded(RGB, "TIFF", "I"),
    "compression 34887": lambda: tiff_with({259: 34887}),
    "not grey or colour": lambda: encoded(RGB, "TIFF", "RGBX"),
    r"3 band\(s\) of 16-bit": lambda: tiff_with({256: 26}, RGB[:, :52]).replace(
        b"\x08\0" * 3, b"\x10\0" * 3, 1
    ),
    "colour PPM of over 8 bits": lambda: b"P6 1 1 65535\n" + bytes(6),
    "CgBI": lambda: png(RGB, 8, 2, chunk(b"CgBI", bytes(4))),
    "12": lambda: RESTARTS.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
    "SOF type": lambda: RESTARTS.replace(b"\xff\xc0", b"\xff\xc5"),
    "Fractional sampling": lambda: sampled((3, 1), (2, 1), ONE),
}


@pytest.mark.parametrize("named", UNSUPPORTED)
def test_an_intact_image_that_we_cannot_read_is_not_called_damaged(tmp_path, named):
    images = [UNSUPPORTED[named](), RESTARTS]
    with pytest.raises(UnsupportedError, match=f"record 0, .*'image'.*not supported: .*{named}"):
        list(image_records(tmp_path, images))
    assert len(list(image_records(tmp_path, images, on_error="skip"))) == 1


# Over 8 bits


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_wide_grey_is_refused_until_it_is_kept_or_cut(tmp_path, format):
    data = encoded(DEPTH, format)
    for channels in (None, 1, 3):
        with pytest.raises(tb.SchemaError, match=r'record 0, .*dtype="uint16".*dtype="uint8"'):
            read(tmp_path, data, channels)
        expected = DEPTH.repeat(channels or 1, axis=2)
        assert same_bits(read(tmp_path, data, channels, dtype="uint16"), expected)
        assert same_bits(read(tmp_path, data, channels, dtype="uint8"), np.uint8(expected >> 8))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "BMP"])
def test_eight_bits_as_uint16_equal_tensorflows(tf, tmp_path, format):
    data = encoded(RGB, format)
    expected = tf.io.decode_image(data, 3, tf.uint16, expand_animations=False)
    assert same_bits(read(tmp_path, data, 3, dtype="uint16"), expected)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_uint16_pixels_are_written_and_read_back(tf, tmp_path, channels):
    clips = np.random.default_rng(0).integers(2**16, size=(3, 2, 5, 7, channels), dtype=np.uint16)
    features = {"one": tb.Image(dtype="uint16"), "two": tb.Image(shape=2, dtype="uint16")}
    with tb.TFRecordWriter(tmp_path / "data", features=features) as writer:
        for clip in clips:
            writer.write({"one": clip[0].astype(np.int32), "two": clip})
    (batch,) = tb.TFRecordDataset(writer.files, features).batch(3)
    assert same_bits(batch["one"], clips[:, 0])
    assert same_bits(batch["two"], clips)
    stored = next(iter(tb.TFRecordDataset(writer.files, {"one": tb.Bytes()})))["one"]
    assert same_bits(tf.io.decode_png(stored, dtype=tf.uint16), clips[0, 0])


def test_the_writer_changes_no_pixel(tmp_path):
    features = {"narrow": tb.Image(), "wide": tb.Image(dtype="uint16")}
    with tb.TFRecordWriter(tmp_path / "data", features=features) as writer:
        with pytest.raises(tb.SchemaError, match=r"'narrow'.*dtype=\"uint16\""):
            writer.write({"narrow": DEPTH, "wide": DEPTH})
        with pytest.raises(OverflowError, match=r"'wide'.*65536"):
            writer.write({"narrow": RGB, "wide": [[65_536]]})
        writer.write({"narrow": RGB, "wide": RGB})
    assert same_bits(next(iter(tb.TFRecordDataset(writer.files, features)))["wide"], np.uint16(RGB))


def test_transform_refuses_uint16_and_its_advice_works(tmp_path):
    images, ops = [encoded(DEPTH, "PNG"), encoded(DEPTH[:5], "PNG")], {"image": [Resize((4, 4))]}
    wide = image_records(tmp_path, images, tb.Image(dtype="uint16"))
    assert [len(item["image"]) for item in wide] == [9, 5]
    with pytest.raises(tb.SchemaError, match=r'only as Masks.*use dtype="uint8".*float32 in a map'):
        list(wide.transform(ops))
    floats = wide.map(lambda item: {"image": item["image"].float()})
    for data in (floats, tb.TFRecordDataset(wide.files, {"image": tb.Image(dtype="uint8")})):
        assert next(iter(data.transform(ops).batch(2)))["image"].shape == (2, 4, 4, 1)


def test_skipping_does_not_hide_a_missing_or_unfit_dtype(tmp_path):
    images = [encoded(DEPTH, "PNG")]
    wide = image_records(tmp_path, images, tb.Image(dtype="uint16"), on_error="skip")
    plain = tb.TFRecordDataset(wide.files, {"image": tb.Image()}, on_error="skip")
    for data in (plain, wide.transform({"image": [Resize((4, 4))]})):
        with pytest.raises(tb.SchemaError, match='dtype="uint8"'):
            list(data)


def test_the_guessed_declaration_keeps_wide_grey(tmp_path):
    files = image_records(tmp_path, [encoded(DEPTH, "PNG")]).files
    assert guessed_schema(files, {"image": tb.Bytes()}, 9) == {"image": tb.Image(1, dtype="uint16")}
