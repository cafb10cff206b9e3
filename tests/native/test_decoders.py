"""The JPEG, PNG and inflating kernels keep to their buffers. The sanitizers run this too."""

import io
import os
import sys
import threading
import zlib

import numpy as np
import PIL.Image
import pytest

from tfbridge import native
from tfbridge.compat.deflate import LIBDEFLATE

DECODER = native.JpegDecoder(os.fsencode(PIL.Image.core.__file__))
LIBRARY_ALONE = native.JpegDecoder(os.fsencode(PIL.Image.core.__file__), own_huffman=False)
NOISE = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)


def jpeg(pixels=NOISE, **options):
    PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", **options)
    return stream.getvalue()


def region(data, shape, top=0, left=0, reduction=1):
    out = np.empty(shape, np.uint8)
    DECODER.decode(data, out, top, left, reduction, True)
    return out


def test_a_region_is_that_part_of_pillows_pixels():
    data = jpeg()
    assert DECODER.header(data)[:5] == (40, 56, 3, 8, False)
    whole = np.asarray(PIL.Image.open(io.BytesIO(data)))
    assert np.array_equal(region(data, (40, 56, 3)), whole)
    assert np.array_equal(region(data, (19, 5, 3), 21, 33), whole[21:, 33:38])


def test_a_region_must_fit_the_image_and_the_output():
    data = jpeg()
    for shape, *place in [
        ((41, 56, 3),),
        ((40, 56, 3), 0, 1),
        ((1, 1, 3), 2**32 - 1, 0),
        ((1, 1, 3), 0, 2**32 - 1),
        ((21, 28, 3), 0, 0, 2),
        ((0, 56, 3),),
        ((40, 56, 2),),
    ]:
        with pytest.raises(IndexError):
            region(data, shape, *place)
    with pytest.raises(ValueError, match="reduction"):
        region(data, (1, 1, 3), reduction=3)
    out = np.zeros((40, 56, 3), np.uint8)
    for view in (out[::-1], out[:, ::2], out[..., ::-1], out.swapaxes(0, 1)):
        with pytest.raises(ValueError, match="contiguous"):
            DECODER.decode(data, view, 0, 0, 1, True)
    DECODER.decode(data, out[9:30, 20:41], 9, 20, 1, True)
    assert np.array_equal(out[9:30, 20:41], region(data, (21, 21, 3), 9, 20))
    assert out.sum() == out[9:30, 20:41].sum()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_changed_bytes_give_pixels_or_an_error(options):
    rng, data, outcomes = np.random.default_rng(1), jpeg(**options), set()
    for _ in range(300):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        try:
            if max(DECODER.header(changed)[:2]) < 1000:
                outcomes.add(region(changed, (20, 9, 3), 20, 30).shape)
        except (ValueError, IndexError):
            outcomes.add("error")
    assert outcomes == {(20, 9, 3), "error"}


def outcome(decoder, data, shape, *place):
    """The pixels or the error, and whether our Huffman decoder did the reading."""
    out = np.zeros(shape, np.uint8)
    try:
        is_own = decoder.decode(data, out, *place, True)
    except (ValueError, IndexError) as error:
        return str(error), False
    return out.tobytes(), is_own


SEQUENTIAL = {
    "plain": jpeg(),
    "large values": jpeg(NOISE // 128 * 255, quality=100, subsampling="4:4:4"),
    "long runs": jpeg(NOISE // 8 + np.indices(NOISE.shape, np.uint8)[:2].sum(0, np.uint8) % 2 * 99),
    "own tables": jpeg(optimize=True, subsampling="4:2:2"),
    "restarts": jpeg(restart_marker_blocks=1),
    "grey": jpeg(NOISE[..., 0], restart_marker_rows=2),
    "flat": jpeg(NOISE * 0),
}


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_our_huffman_decoder_gives_libjpegs_pixels_and_errors(name):
    rng, data, routes = np.random.default_rng(2), SEQUENTIAL[name], set()
    areas = ((40, 56, 3), 0, 0, 1), ((9, 9, 1), 20, 30, 1), ((5, 7, 3), 0, 0, 8)
    for area in areas:
        assert outcome(DECODER, data, *area) == (outcome(LIBRARY_ALONE, data, *area)[0], True)
    for trial in range(600):
        # Any byte past the frame's size is changed, dropped, or has others put before it.
        at = rng.integers(data.index(b"\xff\xc0") + 9, len(data) + 1)
        at = max(at, len(data) - rng.integers(12)) if trial % 8 == 0 else at
        put = [rng.bytes(1), b"\xff", b"\0", b"", rng.bytes(rng.integers(20))][rng.integers(5)]
        changed, area = data[:at] + put + data[at + rng.integers(2) :], areas[trial % 3]
        found, is_own = outcome(DECODER, changed, *area)
        assert (found, False) == outcome(LIBRARY_ALONE, changed, *area)
        routes.add(is_own)
    assert routes == {True, False}


def test_what_is_not_plain_is_left_to_libjpeg():
    for data in (jpeg(progressive=True), jpeg()[:-2] + bytes(30) + b"\xff\xd9"):
        pixels = np.asarray(PIL.Image.open(io.BytesIO(data))).tobytes()
        assert outcome(DECODER, data, (40, 56, 3), 0, 0, 1) == (pixels, False)


def test_other_threads_run_during_decoding():
    data, begun, ran = jpeg(np.tile(NOISE, (8, 8, 1))), threading.Event(), []
    out, interval = np.empty((320, 448, 3), np.uint8), sys.getswitchinterval()
    other = threading.Thread(target=lambda: (begun.wait(), ran.append(True)))
    sys.setswitchinterval(1000)  # so only a release lets it run
    try:
        other.start()
        begun.set()
        for _ in range(5000):
            if not ran:
                DECODER.decode(data, out, 0, 0, 1, False)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_library_without_libjpeg_is_refused():
    with pytest.raises(RuntimeError, match="no function jpeg_std_error"):
        native.JpegDecoder(os.fsencode(sys.modules["tfbridge.native._kernels"].__file__))
    with pytest.raises(RuntimeError, match="absent"):
        native.JpegDecoder(b"/absent.so")


def prediction(kind, left, above, corner):
    nearest = min((left, above, corner), key=lambda one: abs(left + above - corner - one))
    return (0, left, above, (left + above) // 2, nearest)[kind]


@pytest.mark.parametrize("pixel", [1, 2, 3, 4, 6, 8])
def test_every_png_filter_is_undone(pixel):
    rng = np.random.default_rng(pixel)
    for first in range(5):
        rows = rng.choice([0, 1, 2, 3, 128, 255], (10, 7 * pixel))  # so that neighbours tie
        padded, filtered = np.pad(rows, ((1, 0), (pixel, 0))).tolist(), bytearray()
        for y, kind in enumerate((first + np.arange(10)) % 5):
            above, row = padded[y : y + 2]
            filtered.append(kind)
            for x in range(7 * pixel):
                guess = prediction(kind, row[x], above[x + pixel], above[x])
                filtered.append((row[x + pixel] - guess) % 256)
        out = np.empty(rows.shape, np.uint8)
        assert native.unfilter_png(filtered, out, 7 * pixel, pixel)
        assert np.array_equal(out, rows)


def test_png_rows_must_fit_their_buffers():
    assert not native.unfilter_png(b"\5ab", bytearray(2), 2, 1)
    for arguments in [(bytes(4), 2, 1), (bytes(3), 2, 3), (bytes(3), 0, 1), (bytes(3), 2, 0)]:
        with pytest.raises(ValueError, match=r"another size|whole pixels"):
            native.unfilter_png(arguments[0], bytearray(2), *arguments[1:])


def test_each_stream_inflates_to_exactly_its_size_or_is_none():
    contents = [NOISE.tobytes(), b"", bytes(5 << 20), b"abc", b"abc", b"abc"]
    streams = [*map(zlib.compress, contents)]
    streams[5] = streams[5][:-1] + b"?"
    sizes = np.array([*map(len, contents[:3]), 2, 4, 3])
    found = native.Inflater(LIBDEFLATE).inflate(native.Spans.of(streams), sizes)
    assert [one.tobytes() for one in found[:3]] == contents[:3]
    assert found[3:] == [None] * 3
    with pytest.raises(RuntimeError, match="no function libdeflate"):
        native.Inflater(os.fsencode(sys.modules["tfbridge.native._kernels"].__file__))
