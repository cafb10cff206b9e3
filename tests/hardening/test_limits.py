"""Each limit in docs/errors.md, under a cap on memory and processor time."""

import gzip
import os
import struct
import time
import zlib
from functools import partial
from itertools import islice

import h5py
import numpy as np
import psutil
import pytest
from hardening.confinement import confined
from helpers import (
    encoded,
    example,
    field,
    flat,
    framed,
    header,
    moving,
    strings,
    varint,
    write_hdf5,
    write_payloads,
    write_video,
)

import tfbridge as tb
from tfbridge.cli.verifying import verify

GIB = 1 << 30
ZEROS = gzip.compress(bytes(1 << 20)) * 4096  # 4 GiB


def capped(work, megabytes=250):
    confined(work, megabytes=megabytes, cpu_seconds=20)


def refused(make, words, kind=tb.CorruptDataError):
    def work():
        with pytest.raises(kind, match=words):
            list(make().options(threads=2))

    capped(work)


def sparse(path, head, size):
    with open(path, "wb") as stream:
        stream.write(head)
        stream.truncate(size)
    return path


@pytest.mark.parametrize(
    ("head", "words", "kind"),
    [
        (b"", "zero bytes where a record should start", tb.CorruptDataError),
        (header(2 * GIB), "above the limit of 2,147,483,647", tb.CorruptDataError),
        (header(2 * GIB - 1), "memory ran out", MemoryError),
    ],
    ids=["zeros", "above the limit", "within the limit"],
)
def test_a_small_gzip_file_that_inflates_enormously(tmp_path, head, words, kind):
    (path := tmp_path / "bomb").write_bytes(gzip.compress(framed([b"a"]) + head) + ZEROS)
    refused(lambda: tb.TFRecordDataset(path, parse=False), f"bomb, record 1.*{words}", kind)


def test_verify_names_a_record_that_does_not_fit(tmp_path):
    (path := tmp_path / "bomb").write_bytes(gzip.compress(header(2 * GIB - 1)) + ZEROS)

    def work():
        with pytest.raises(tb.Error, match=r"bomb, record 0.*memory ran out"):
            verify([str(path)], None)

    capped(work)


@pytest.mark.parametrize(
    ("length", "size", "words", "kind"),
    [
        (2 * GIB, 3 * GIB, "above the limit", tb.CorruptDataError),
        (2 * GIB - 1, GIB, "cut short", tb.CorruptDataError),
        (GIB, GIB + 16, "memory ran out", MemoryError),
    ],
)
def test_a_giant_plain_record(tmp_path, length, size, words, kind):
    path = sparse(tmp_path / "giant", header(length), size)
    refused(lambda: tb.TFRecordDataset(path, parse=False), f"giant, record 0.*{words}", kind)


def wait_until_idle():
    """Several quiet spells in a row, since a busy machine can starve the threads for one."""
    quiet = 0
    while quiet < 3:
        before = time.process_time()
        time.sleep(0.1)
        quiet = quiet + 1 if time.process_time() - before < 0.005 else 0


@pytest.mark.parametrize("format", ["tfrecord", "fixed"])
def test_reading_ahead_in_millions_of_tiny_records_is_bounded(tmp_path, format):
    path = tmp_path / "tiny"
    if format == "tfrecord":
        path.write_bytes(gzip.compress(framed([b"ab"]) * 50_000) * 2000)
        data = tb.TFRecordDataset(path, parse=False)
    else:
        path.write_bytes(ZEROS)
        data = tb.FixedLengthDataset(path, {"record": tb.Raw("uint8", (2,))})

    def work():
        before = psutil.Process().memory_info().rss
        batches = iter(data.batch(50_000).options(threads=2))
        assert sum(len(batch["record"]) for batch in islice(batches, 40)) == 2_000_000
        wait_until_idle()
        assert psutil.Process().memory_info().rss - before < 150e6

    capped(work, megabytes=400)


def test_millions_of_empty_records_are_counted_in_the_room_of_their_index(tmp_path):
    (path := tmp_path / "empty").write_bytes(gzip.compress(framed([b""]) * 50_000) * 100)

    def work():
        assert len(tb.TFRecordDataset(path, parse=False).options(threads=2)) == 5_000_000

    capped(work)


def test_verify_passes_over_a_file_in_which_every_record_is_bad(tmp_path):
    (path := tmp_path / "bad").write_bytes((framed([b""])[:-1] + b"?") * 20_000)

    def work():
        assert len(verify([str(path)], None)["faults"]) == 20_000

    capped(work)


def zlib_zeros(megabytes):
    deflater = zlib.compressobj(wbits=-15)
    piece = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    checksum = struct.pack(">HH", (megabytes << 20) % 65521, 1)
    return b"\x78\x9c" + piece * megabytes + b"\x03\x00" + checksum


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [("i4", 999), ("i4", 2000), (h5py.string_dtype(), 999)],
    ids=["read directly", "partly written, so through h5py", "strings, so through h5py"],
)
@pytest.mark.parametrize("stored", [zlib_zeros(2048), zlib.compress(bytes(8))], ids=len)
def test_an_hdf5_chunk_that_inflates_to_another_size(tmp_path, dtype, rows, stored):
    with h5py.File(path := tmp_path / "bomb.h5", "w") as root:
        dataset = root.create_dataset("x", (rows,), dtype, chunks=(999,), compression="gzip")
        dataset.id.write_direct_chunk((0,), stored)
    refused(lambda: tb.HDF5Dataset(path), "bomb.h5, record 0, field 'x'.*does not inflate to")


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (2 * GIB,), "chunks": (GIB + 1,), "compression": "gzip"},
        {"shape": (2, GIB + 1), "chunks": (1, 4096), "compression": "gzip"},
        {"shape": (2, GIB + 1)},
    ],
)
def test_a_giant_hdf5_chunk_or_row(tmp_path, options):
    with h5py.File(path := tmp_path / "giant.h5", "w") as root:
        root.create_dataset("x", dtype="u1", **options)
    refused(
        lambda: tb.HDF5Dataset(path),
        "giant.h5.*above the limit of 1,073,741,824",
        tb.UnsupportedError,
    )


@pytest.mark.parametrize("user_block", [0, 512])
def test_sound_chunks_pass_the_check_of_their_size(tmp_path, user_block):
    numbers, words = np.arange(70).reshape(10, 7), ["a" * length for length in range(10)]
    options = {"compression": "gzip", "shuffle": True}
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=user_block) as root:
        root.create_dataset("summed", data=numbers, chunks=(4, 3), fletcher32=True, **options)
        root.create_dataset("words", data=words, chunks=(4,), **options)
        root.create_dataset("partial", (10,), "i2", chunks=(4,), **options)[5] = 1
    (batch,) = tb.HDF5Dataset(path).batch(10)
    assert batch["summed"].tolist() == numbers.tolist()
    assert [*map(len, batch["words"])] == list(range(10))
    assert batch["partial"].tolist() == [0] * 5 + [1] + [0] * 4


def test_h5py_keeps_16_files_open(tmp_path):
    for number in range(40):
        write_hdf5(tmp_path / f"{number:02}.h5", {"compression": "lzf"}, id=[number])

    def open_files():
        return h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)

    def work():
        before = open_files()
        batches = iter(tb.HDF5Dataset(tmp_path).repeat().batch(40).options(threads=1))
        assert flat([next(batches)]) == list(range(40))
        assert open_files() - before in (15, 16)  # one is closed before the next is opened

    capped(work)


def enlarged(jpegs):
    """Every 48 by 64 JPEG in these bytes claims 10,000 by 10,000."""
    small, large = (b"\x08" + struct.pack(">HH", *size) for size in ((48, 64), (10**4, 10**4)))
    assert small in jpegs
    return jpegs.replace(small, large)


def test_a_giant_image_or_image_file(tmp_path):
    jpeg = encoded(moving(1)[0], "JPEG")
    (tmp_path / "wide.jpg").write_bytes(enlarged(jpeg))
    refused(
        lambda: tb.ImageDataset(tmp_path),
        "wide.jpg.*limit is 80,000,000 pixels",
        tb.UnsupportedError,
    )
    path = sparse(tmp_path / "long.jpg", jpeg, GIB + 1)
    refused(
        lambda: tb.ImageDataset(path),
        "long.jpg.*above the limit of 1,073,741,824 bytes",
        tb.UnsupportedError,
    )


@pytest.mark.parametrize("intact", [0, 0.5])
def test_a_giant_video_frame_that_the_container_does_not_announce(tmp_path, intact):
    path = tmp_path / write_video(tmp_path / "a.mkv", moving(20), "mjpeg", pix_fmt="yuvj420p")
    content = path.read_bytes()
    at = int(intact * len(content))
    path.write_bytes(content[:at] + enlarged(content[at:]))
    refused(lambda: tb.VideoDataset(path, frames=20), "a.mkv.*cannot be read")


def test_a_tensor_that_repeats_its_last_value_too_often(tmp_path):
    shape = field(2, field(2, b"\x08" + varint(2**26 + 2)))
    floats = b"\x08\x01" + shape + field(5, struct.pack("<f", 1))
    path = write_payloads(tmp_path / "repeats", [example(x=strings(floats))])
    features = {"x": tb.SerializedTensor("float32", (None,))}
    refused(lambda: tb.TFRecordDataset(path, features), "repeats.*268,435,456 bytes", tb.Error)


def test_cached_blocks_of_a_plain_file_are_bounded(tmp_path):
    with open(path := tmp_path / "small records", "wb") as stream:
        stream.writelines([framed([bytes(984)]) * 1000] * 150)

    def work():
        data = tb.TFRecordDataset(path, parse=False).shuffle(5000).batch(256).options(threads=2)
        assert sum(len(batch["record"]) for batch in data) == 150_000

    capped(work, megabytes=90)


@pytest.mark.parametrize("dataset", [tb.TFRecordDataset, tb.ImageDataset])
def test_a_pipe_or_a_device_is_refused_unopened(tmp_path, dataset):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (pipe, "/dev/zero"):
        refused(partial(dataset, path), "is a pipe or a device", ValueError)
