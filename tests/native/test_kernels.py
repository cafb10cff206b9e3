import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import varint
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tfbridge import native


def test_crc_matches_the_definition_at_every_length_and_alignment():
    data = np.random.default_rng(0).bytes(7000)
    assert native.crc32c(b"123456789") == 0xE3069283
    for start in (0, 1, 5):
        crc = 0xFFFFFFFF
        for stop in range(start, len(data)):
            assert native.crc32c(memoryview(data)[start:stop]) == crc ^ 0xFFFFFFFF
            crc ^= data[stop]
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)


def test_a_frame_has_tensorflows_bytes():
    assert native.frame_record(b"abc").hex() == "0300000000000000b099490e6162636e57f121"


def test_philox_gives_tensorflows_words_from_any_position():
    words = [1992159687, 3200305987, 237021325, 2601514894, 1165454560]
    for start in range(5):
        assert native.philox_words(87654321, 7, start, 5 - start).tolist() == words[start:]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([1, 7, 8, 14, 21, 28, 29, 64]), min_size=1), st.integers(0, 200))
def test_varints_of_mixed_widths_survive(widths, count):
    rng = np.random.default_rng(count)
    values = rng.integers(2**64, size=count, dtype=np.uint64)
    values = (values >> (64 - rng.choice(widths, count)).astype(np.uint64)).view(np.int64)
    run = b"".join(map(varint, values.tolist()))
    assert native.encode_varints(values) == run
    assert native.decode_varints(run).tolist() == values.tolist()


@pytest.mark.parametrize("bad", [b"\xff" * 10 + b"\x01", b"\xff" * 40 + b"\x01"])
@pytest.mark.parametrize("before", range(0, 40, 3))
def test_an_overlong_varint_is_refused_anywhere(bad, before):
    with pytest.raises(ValueError, match="malformed"):
        native.decode_varints(b"\x01" * before + bad + b"\x01" * 30)


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 70_001])
def test_the_permutation_is_a_bijection(size):
    assert np.array_equal(np.sort(native.permute(np.arange(size), size, 1, 2)), np.arange(size))


def test_all_orders_of_a_small_set_are_equally_likely():
    orders = Counter(native.permute(np.arange(5), 5, key, 0).tobytes() for key in range(24_000))
    assert len(orders) == 120
    assert stats.chisquare(list(orders.values())).pvalue > 0.001


def test_neighbours_in_a_large_permutation_are_independent():
    size = 1 << 18
    bins = native.permute(np.arange(size), size, 3, 4) * 32 // size
    for lag in (1, 2, 512):
        assert stats.chisquare(np.bincount(bins[lag:] * 32 + bins[:-lag])).pvalue > 0.001


def test_a_buffer_bounded_by_weight_holds_no_more_than_one_item_over():
    weights = np.random.default_rng(0).integers(1, 50, 1000)
    buffer, held, drawn = native.ShuffleBuffer(200, 1, 2), {}, 0
    for weight in weights:
        held[buffer.push(np.array([weight]))[0]] = weight
        for slot in buffer.draw(1000, False):
            del held[slot]
            drawn += 1
        assert sum(held.values()) < 200
    assert drawn + len(buffer.draw(1000, True)) == 1000


def test_the_plainer_kernels_give_tensorflows_pixels_too():
    """The C++ checks beside this file run everything else on each set of kernels."""
    if os.environ.get("TFBRIDGE_PORTABLE") == "1":
        assert not (native.has_avx512() or native.has_avx2() or native.has_hardware_crc())
        return
    here = f"{__file__}::test_the_plainer_kernels_give_tensorflows_pixels_too"
    tests = [here, *map(str, Path(__file__).parents[1].glob("vision/test_[or]*.py"))]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        env={**os.environ, "TFBRIDGE_PORTABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
