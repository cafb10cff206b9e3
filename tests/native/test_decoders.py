"""The JPEG and PNG kernels keep to their buffers. The sanitizers run this too."""

import io
import os
import sys
import threading

import numpy as np
import PIL.Image
import pytest

from tfbridge import native

DECODER = native.JpegDecoder(os.fsencode(PIL.Image.core.__file__))
NOISE = np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)


def jpeg(pixels=NOISE, **options):
    PIL.Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", **options)
    return stream.getvalue()


def region(data, shape, top=0, left=0, reduction=1):
    out = np.empty(shape, np.uint8)
    DECODER.decode(data, out, shape, top, left, reduction, True)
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
    with pytest.raises(ValueError, match="another size"):
        DECODER.decode(data, bytearray(5), (40, 56, 3), 0, 0, 1, False)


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
                DECODER.decode(data, out, out.shape, 0, 0, 1, False)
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
