"""Whole, odd and damaged TFRecord files."""

import gzip
import io
import os
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
from helpers import (
    drain,
    flat,
    framed,
    header,
    loader,
    numbered,
    payloads_of,
    write_ids,
    write_payloads,
)

import tfbridge as tb

PAYLOADS = [b"first", b"", b"third record", bytes(range(40))]
WHOLE = framed(PAYLOADS)
STARTS = np.cumsum([0] + [len(payload) + 16 for payload in PAYLOADS]).tolist()
PACKERS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def read(tmp_path, content, name="data", **options):
    (tmp_path / name).write_bytes(content)
    return payloads_of(tmp_path / name, **options)


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
@pytest.mark.parametrize("name", ["a.tfrecord", "a.gz", "a"])
def test_compression_is_told_from_content(tmp_path, pack, name):
    assert read(tmp_path, pack(WHOLE), name) == PAYLOADS
    assert read(tmp_path, pack(b""), name) == []


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_every_member_of_a_joined_file_is_read(tmp_path, pack):
    payloads = [b"%d" % number * 9 for number in range(20_000)]
    members = [pack(framed([payload])) for payload in payloads]
    split = [pack(b""), pack(WHOLE[:7]), pack(b""), pack(WHOLE[7:30]), pack(WHOLE[30:])]
    assert read(tmp_path, b"".join(members + split)) == payloads + PAYLOADS


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_records_may_be_larger_than_a_read(tmp_path, pack):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(size) for size in (3 << 20, 5, (1 << 20) - 49, 700_000, 0, 700_000)]
    assert read(tmp_path, pack(framed([*payloads, bytes(9 << 20)]))) == [*payloads, bytes(9 << 20)]


def test_plain_and_compressed_files_mix(tmp_path):
    for name, pack in PACKERS.items():
        (tmp_path / name).write_bytes(pack(WHOLE))
    assert payloads_of(tmp_path) == PAYLOADS * 3


@pytest.mark.parametrize("length", [35_615, 559_903, 40_056, 376])
def test_a_plain_file_that_starts_like_a_compressed_one_is_plain(tmp_path, length):
    assert framed([bytes(length)])[:2] in (b"\x1f\x8b", b"\x78\x9c", b"\x78\x01")
    assert read(tmp_path, framed([bytes(length), b"x"])) == [bytes(length), b"x"]


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("data.tfrecord", WHOLE)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "HDF5"),
        (zipped(), "ZIP"),
        (gzip.compress(b"a,b,c\n1,2,3\n" * 9), "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(tmp_path, content, kind):
    with pytest.raises(tb.CorruptDataError, match=f"data.*not a TFRecord file.*{kind}"):
        read(tmp_path, content)


def test_any_flipped_bit_names_its_record(tmp_path):
    for bit in range(8 * len(WHOLE)):
        damaged = bytearray(WHOLE)
        damaged[bit // 8] ^= 1 << bit % 8
        record = np.searchsorted(STARTS, bit // 8, side="right") - 1
        with pytest.raises(tb.CorruptDataError) as caught:
            read(tmp_path, damaged, f"bit{bit}")
        error = caught.value
        assert (error.record, error.offset) == (record, STARTS[record])
        assert f"bit{bit}, record {record}, offset {STARTS[record]}: " in str(error)


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_a_flipped_bit_in_compressed_data_never_gives_wrong_records(tmp_path, pack):
    packed, refused = pack(WHOLE), 0
    for bit in range(8 * len(packed)):
        damaged = bytearray(packed)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            assert read(tmp_path, damaged, f"bit{bit}") == PAYLOADS
        except tb.CorruptDataError:
            refused += 1
    assert refused > 8 * (len(packed) - 10)  # all but gzip's time and system fields


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_a_file_cut_anywhere_is_an_error(tmp_path, pack):
    content = pack(WHOLE)
    for length in range(1, len(content)):
        if pack is bytes and length in STARTS:
            assert read(tmp_path, content[:length]) == PAYLOADS[: STARTS.index(length)]
            continue
        with pytest.raises(tb.CorruptDataError, match=r"data, record \d, offset \d+"):
            read(tmp_path, content[:length])


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("padding", [3, 512])
def test_zero_padding_is_an_error_of_the_same_class_from_a_worker(tmp_path, pack, workers, padding):
    (tmp_path / "data").write_bytes(pack(WHOLE + bytes(padding)))
    with pytest.raises(tb.CorruptDataError, match=f"data, record 4, offset {len(WHOLE)}"):
        drain(loader(tb.TFRecordDataset(tmp_path / "data", parse=False), workers))


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
@pytest.mark.parametrize(("length", "words"), [(2**62, "above the limit"), (2**30, "cut short")])
def test_an_impossible_length_is_refused_before_allocating(tmp_path, pack, length, words):
    tracemalloc.start()
    try:
        with pytest.raises(tb.CorruptDataError, match=f"record 4, .*{words}"):
            read(tmp_path, pack(WHOLE + header(length) + bytes(1000)))
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_file_cut_short_while_being_read_is_an_error(tmp_path, compression):
    rng = np.random.default_rng(0)
    with tb.TFRecordWriter(tmp_path / "data", compression=compression) as writer:
        for _ in range(600):
            writer.write(rng.bytes(100_000))
    batches = iter(tb.TFRecordDataset(writer.files, parse=False).batch(2))
    next(batches)
    os.truncate(tmp_path / "data", 1000)
    with pytest.raises(tb.CorruptDataError, match=r"data.*cut short"):
        list(batches)


def test_the_first_batch_does_not_wait_for_the_last_file(tmp_path):
    files = write_ids(tmp_path, [100, 100, 100])
    data = tb.TFRecordDataset(files).shuffle(10, shuffle_files=False).batch(5)
    os.remove(files[-1])
    batches = iter(data)
    assert len(flat([next(batches)])) == 5
    with pytest.raises(FileNotFoundError, match="part-002"):
        list(batches)


def test_examples_before_a_bad_one_are_delivered(tmp_path):
    content = bytearray(framed([b"abcd"] * 500))
    content[20 * 321 + 13] ^= 1
    (tmp_path / "data").write_bytes(content)
    seen = []
    with pytest.raises(tb.CorruptDataError, match="record 321"):
        seen.extend(iter(tb.TFRecordDataset(tmp_path / "data", parse=False)))
    assert len(seen) == 321


def test_a_folder_with_clutter_and_odd_names_gives_only_the_data(tmp_path, monkeypatch):
    folder = tmp_path / "données [v1] ~x"
    folder.mkdir()
    write_payloads(folder / "a b.TFRECORD", [b"1"])
    write_payloads(folder / "é[0].tfrecord", [b"2"])
    for name in (".DS_Store", "._a b.TFRECORD", "_SUCCESS", "a.crc", "a.idx", "info.JSON"):
        (folder / name).write_text("not data")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert payloads_of(folder) == payloads_of(f"~/{folder.name}/*") == [b"1", b"2"]


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = numbered(".", [3])
    monkeypatch.chdir("/")
    assert flat(data) == [0, 1, 2]


@pytest.mark.parametrize("buffer", [None, 3000])
def test_scattered_small_records_come_back_whole(tmp_path, buffer):
    rng = np.random.default_rng(0)
    sizes = rng.choice(
        [0, 30, 700, 8176, 8177, 20_000], 30_000, p=[0.1, 0.4, 0.46, 0.02, 0.01, 0.01]
    )
    payloads = [rng.bytes(size) for size in sizes]
    files = [write_payloads(tmp_path / str(part), payloads[part::3]) for part in range(3)]
    data = tb.TFRecordDataset(files, parse=False, cycle_length=2).shuffle(buffer).batch(256)
    assert sorted(record for batch in data for record in batch["record"]) == sorted(payloads)


def test_a_file_overwritten_in_place_is_an_error(tmp_path):
    path = write_payloads(tmp_path / "data", [b"old"] * 5000)
    os.utime(path, (1, 1))
    batches = iter(tb.TFRecordDataset(path, parse=False).batch(50))
    next(batches)
    write_payloads(path, [b"new"] * 5000)
    with pytest.raises(tb.CorruptDataError, match="replaced"):
        for batch in batches:
            assert set(batch["record"]) == {b"old"}
