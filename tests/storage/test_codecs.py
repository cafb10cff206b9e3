"""Compressions that are not read, and records that are large."""

import bz2
import gzip
import lzma
import struct
import tracemalloc

import numpy as np
import pytest
from helpers import framed, payloads_of, varint

import tfbridge as tb
from tfbridge.runtime import reading, scans
from tfbridge.storage import framing

PLAIN = framed([b"one", b"two"])
SNAPPY = varint(len(PLAIN)) + bytes([len(PLAIN) - 1 << 2]) + PLAIN  # a single literal


@pytest.mark.parametrize(
    ("codec", "content"),
    [
        ("Snappy", struct.pack(">I", len(SNAPPY)) + SNAPPY),
        ("Snappy", struct.pack(">II", len(PLAIN), len(SNAPPY)) + SNAPPY),
        ("Snappy", b"\xff\x06\0\0sNaPpY" + SNAPPY),
        ("bzip2", bz2.compress(PLAIN)),
        ("xz", lzma.compress(PLAIN)),
    ],
)
def test_another_codec_is_named_and_not_called_damage(tmp_path, codec, content):
    (tmp_path / "a").write_bytes(content)
    (tmp_path / "b").write_bytes(PLAIN)
    with pytest.raises(tb.UnsupportedError, match=f"a, .*compressed with {codec}.*decompress it"):
        payloads_of(tmp_path)
    assert payloads_of(tmp_path, on_error="skip") == [b"one", b"two"]


def test_damage_at_a_files_start_is_not_taken_for_a_codec(tmp_path):
    for size in (0, 3, 200, 70_000):
        for bit in range(96):
            content = bytearray(framed([bytes(size)]))
            content[bit // 8] ^= 1 << bit % 8
            assert not isinstance(framing.foreign_file("a", content), tb.UnsupportedError)


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(reading, "_HUGE_RECORD_BYTES", 1 << 20)


def test_large_records_are_read_whole_among_small_ones(tmp_path, all_large):
    sizes = [5, 2**20 - 16 - 21, 2**21 - 16, 2**21, 0, 7, 2**20, 3 * 2**20 + 1, 9]
    payloads = [
        np.random.default_rng(size).bytes(64) * (size // 64) + bytes(size % 64) for size in sizes
    ]
    (path := tmp_path / "data").write_bytes(gzip.compress(framed(payloads), 1))
    assert payloads_of(path) == payloads
    assert len(tb.TFRecordDataset(path, parse=False)) == len(sizes)
    path.write_bytes(gzip.compress(framed(payloads[:-1])[:-5], 1))
    with pytest.raises(tb.CorruptDataError, match=r"record 7, .*cut short"):
        payloads_of(path)


def test_few_huge_records_are_in_memory_at_once(tmp_path, all_large, monkeypatch):

    monkeypatch.setattr(scans, "READ_AHEAD_BYTES", 1 << 20)
    size = 16 << 20
    (path := tmp_path / "data").write_bytes(gzip.compress(framed([bytes(size)] * 8), 1))
    data = tb.TFRecordDataset([path] * 2, parse=False).options(threads=2)
    tracemalloc.start()
    try:
        assert sum(1 for _ in data) == 16
        assert tracemalloc.get_traced_memory()[1] < 7 * size
    finally:
        tracemalloc.stop()
