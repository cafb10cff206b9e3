"""A file that is replaced during a pass gives its old records or an error, even when skipping."""

import gzip
import os
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from formats import FORMATS
from helpers import (
    encoded,
    example,
    flat,
    framed,
    ints,
    moving,
    numbered,
    write_payloads,
    write_video,
)

import tfbridge as tb
from benchmarks import soak
from tfbridge.cli import converting
from tfbridge.dataset import plan_of
from tfbridge.errors import FileChangedError
from tfbridge.order.shares import Reader
from tfbridge.runtime import queries
from tfbridge.runtime.node import Policy
from tfbridge.sources.video import source as video_source
from tfbridge.storage.files import DataFile


def by_rename(path, content):
    (new := path.with_name(".new")).write_bytes(content)
    new.replace(path)


def in_place(path, content):
    path.write_bytes(content)


def aged(folder):
    """So that a change shows in a file's time however coarse the clock is."""
    for path in folder.iterdir():
        os.utime(path, (1, 1))


@pytest.fixture(params=[by_rename, in_place])
def replace(request):
    return request.param


# Images and single clips are missing because each load stands alone: the new file is simply read.
@pytest.mark.parametrize(
    "name", [name for name in soak.SOURCES if name not in ("images", "generator", "mix")]
)
@pytest.mark.parametrize("change", ["another file", "half", "noise"])
def test_a_pass_never_mixes_two_versions(tmp_path, name, replace, change):
    data = soak.SOURCES[name](tmp_path)
    for node in plan_of(data).root.walk():
        node._policy = Policy(skips=True)
    aged(tmp_path)
    loaded = threading.Semaphore(0)
    data = data.repeat().batch(soak.RECORDS).map(lambda batch: loaded.release() or batch)
    batches = iter(data.options(threads=1, read_ahead=1))
    assert soak.checked_ids(name, [next(batches)]) == list(range(soak.RECORDS))
    assert all(loaded.acquire(timeout=60) for _ in range(2))  # so the change falls between loads
    first, second = map(Path, data.files[:2])
    old = first.read_bytes()
    changes = {
        "another file": second.read_bytes(),
        "half": old[: len(old) // 2],
        "noise": old[::-1],
    }
    replace(first, changes[change])
    try:
        for batch in islice(batches, 12):
            assert soak.checked_ids(name, [batch]) == list(range(soak.RECORDS))
    except FileChangedError as error:
        assert error.path == str(first)
    else:
        assert replace is by_rename  # which leaves the old file to those who have it open


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if name not in ("images", "sounds", "video")]
)
def test_a_file_that_is_replaced_before_it_is_reached(tmp_path, name, replace):
    data = FORMATS[name](tmp_path, on_error="skip")
    aged(tmp_path)
    first, last = Path(data.files[0]), Path(data.files[-1])
    with queries.opened(plan_of(data), Reader()) as stream:
        replace(last, first.read_bytes())
        with pytest.raises(FileChangedError, match=last.name):
            stream.count(0)


def test_ranks_cannot_read_different_versions_of_a_later_file(tmp_path, replace):
    data = numbered(tmp_path, [300] * 4).batch(5).shard(rank=1, world_size=2)
    aged(tmp_path)
    next(batches := iter(data.options(1, 1)))
    replace(Path(data.files[3]), framed([example(id=ints(0))] * 70))
    with pytest.raises(FileChangedError, match="part-003"):
        list(batches)


@pytest.mark.parametrize("format", ["tfrecord", "fixed"])
@pytest.mark.parametrize("change", ["cut", "noise"])
def test_a_stream_that_changes_between_two_blocks(tmp_path, format, replace, change):
    content = framed([np.random.default_rng(0).bytes(2**16 - 16)]) * 48
    (path := tmp_path / "data").write_bytes(content)
    (tmp_path / "other.gz").write_bytes(gzip.compress(b""))  # so that both are read as streams
    aged(tmp_path)
    if format == "tfrecord":
        data = tb.TFRecordDataset(tmp_path, parse=False)
    else:
        data = tb.FixedLengthDataset(tmp_path, {"x": tb.Raw("uint8", (2**16,))})
    (source,) = plan_of(data).sources
    source.open()
    blocks = source.scan(0, 0, None)
    next(blocks)
    replace(path, content[: 1 << 20] if change == "cut" else content[::-1])
    with pytest.raises(FileChangedError, match="data"):
        next(blocks)


def test_a_video_that_changes_between_its_table_and_its_frames(tmp_path, replace, monkeypatch):
    path = Path(write_video(tmp_path / "a.mp4", moving(20)))
    other = Path(write_video(tmp_path / "b.mp4", moving(30, seed=1))).read_bytes()
    frame_table = video_source.frame_table

    def then_replaced(file):
        table = frame_table(file)
        replace(path, other)
        return table

    monkeypatch.setattr(video_source, "frame_table", then_replaced)
    with pytest.raises(FileChangedError, match=r"a\.mp4"):
        list(tb.VideoDataset(path, on_error="skip"))


def test_an_image_that_changes_while_it_is_read(tmp_path, replace, monkeypatch):
    (path := tmp_path / "a.bmp").write_bytes(encoded(moving(1)[0], "BMP"))
    open_file = DataFile.open

    def then_replaced(*arguments):
        stream = open_file(*arguments)
        replace(path, b"")
        return stream

    monkeypatch.setattr(DataFile, "open", then_replaced)
    with pytest.raises(FileChangedError, match=r"a\.bmp"):
        list(tb.ImageDataset(path, on_error="skip"))


@pytest.mark.parametrize("name", FORMATS)
def test_the_next_pass_reads_the_new_files(tmp_path, name, replace):
    data = FORMATS[name](tmp_path, with_key=True).batch(1)
    aged(tmp_path)
    before = [*iter(data)]
    first, last = Path(data.files[0]), Path(data.files[-1])
    replace(first, last.read_bytes())
    field = next(field for field in ("image", "video", "audio", "id") if field in before[0])
    old_first, old_last = (
        [one for one in before if one["key"][0].startswith(str(path))] for path in (first, last)
    )
    assert flat(data, field) == flat(old_last + before[len(old_first) :], field)


@pytest.mark.parametrize("format", ["tfrecord", "fixed"])
@pytest.mark.parametrize("packers", [(bytes, gzip.compress), (gzip.compress, bytes)])
def test_a_file_that_is_compressed_or_inflated_under_a_dataset(tmp_path, format, packers):
    (path := tmp_path / "data").write_bytes(packers[0](framed([b"abc"])))
    if format == "tfrecord":
        data = tb.TFRecordDataset(path, parse=False, on_error="skip")
    else:
        data = tb.FixedLengthDataset(path, {"x": tb.Raw("uint8", ())}, on_error="skip")
    path.write_bytes(packers[1](framed([b"abc"])))
    with pytest.raises(FileChangedError, match=r"data: .*make the dataset again"):
        next(iter(data))


@pytest.mark.parametrize("records", [3, 5])
def test_convert_refuses_a_file_that_changed_after_it_was_counted(tmp_path, monkeypatch, records):
    path = write_payloads(tmp_path / "data.tfrecord", [b"a"] * 4)
    record_count = converting.record_count

    def then_replaced(data):
        count = record_count(data)
        write_payloads(path, [b"a"] * records)
        return count

    monkeypatch.setattr(converting, "record_count", then_replaced)
    with pytest.raises(tb.Error, match=r"data\.tfrecord.*changed"):
        converting.convert([path], f"{tmp_path}/out@2", None, None, None)
    assert os.listdir(tmp_path) == ["data.tfrecord"]
