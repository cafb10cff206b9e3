"""The index cache, and other tools' index files."""

import gzip
import os
from pathlib import Path

import pytest
from helpers import (
    ID,
    flat,
    framed,
    loader,
    numbered,
    payloads_of,
    run_python,
    write_ids,
    write_payloads,
)

import tfbridge as tb
from tfbridge.storage import framing


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_index_is_built_once_and_never_beside_the_data(
    tmp_path, cache, monkeypatch, compression
):
    data = numbered(tmp_path, [40_000, 7], compression)
    assert len(data) == 40_007
    assert (len(entries(cache)), len(os.listdir(tmp_path))) == (2, 2)
    monkeypatch.delattr(framing, "hop")
    monkeypatch.delattr(framing, "walk")
    assert len(data) == 40_007


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-8], lambda old: old[:-9] + b"\x01" + old[-8:]]
)
@pytest.mark.parametrize("size", [30, 40_000])
def test_a_damaged_cache_is_rebuilt(tmp_path, cache, damage, size):
    data = numbered(tmp_path, [size]).batch(1000)
    len(data)
    (path,) = entries(cache)
    good = path.read_bytes()
    path.write_bytes(damage(good))
    assert flat(data) == list(range(size))
    assert path.read_bytes() == good


def test_a_rewritten_file_is_indexed_again_even_with_its_old_size_and_time(tmp_path, cache):
    path = write_payloads(tmp_path / "data", [bytes(20), bytes(20)])
    before = os.stat(path)
    assert len(payloads_of(path)) == 2
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:
        write_payloads(path, [bytes(56)])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert payloads_of(path) == [bytes(56)]
    assert len(entries(cache)) == 1


def test_an_unwritable_cache_costs_nothing_but_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / "file" / "cache"))
    assert sorted(flat(loader(numbered(tmp_path, [9, 9]).shuffle(), 2))) == list(range(18))


def test_more_files_than_descriptors(tmp_path):
    write_ids(tmp_path, [2] * 300)
    script = """
        import resource, sys, tfbridge as tb
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        data = tb.TFRecordDataset(sys.argv[1]).shuffle().batch(100)
        print(len({value for batch in data for value in batch["id"].tolist()}))
    """
    assert run_python(script, tmp_path) == "600\n"


def test_the_tfrecord_packages_files_and_index_are_read(tmp_path):
    script = """
        import sys, tfrecord
        from tfrecord.tools.tfrecord2idx import create_index
        writer = tfrecord.TFRecordWriter(sys.argv[1] + "/data.tfrecord")
        for number in range(300):
            context = {"id": (number, "int"), "xy": ([0.5, number], "float")}
            context["name"] = (b"n", "byte")
            writer.write(context, {"steps": ([[1, 2], [3, number]], "int")})
        writer.close()
        create_index(sys.argv[1] + "/data.tfrecord", sys.argv[1] + "/data.tfindex")
    """
    run_python(script, tmp_path)
    (batch,) = tb.TFRecordDataset(tmp_path, index=tmp_path).batch(300)
    assert batch["id"].tolist() == list(range(300))
    assert batch["xy"].tolist() == [[0.5, number] for number in range(300)]
    assert batch["name"] == [b"n"] * 300
    assert batch["steps"].tolist() == [[[1, 2], [3, number]] for number in range(300)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("payloads", "text"),
    [
        ([b"abc"], "0 19"),
        ([], ""),
        ([b"abc", b"d"], "0 19\r\n19 17\r\n"),
        ([b"abc", b"d"], "\ufeff0 19\n\n 19\t17 \n\n"),
    ],
)
def test_an_index_may_be_saved_by_any_editor(tmp_path, pack, payloads, text):
    (tmp_path / "data").write_bytes(pack(framed(payloads)))
    (tmp_path / "index").write_bytes(text.encode())
    assert payloads_of(tmp_path / "data", index=tmp_path / "index") == payloads


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    "text", ["0 19", "0 17\n17 19", "0 36", "0 19\n19 17\n36 17", "19 17", "", "offset size", "\0"]
)
def test_a_wrong_index_is_an_error(tmp_path, pack, on_error, text):
    (tmp_path / "data").write_bytes(pack(framed([b"abc", b"d"])))
    (tmp_path / "other.idx").write_text(text)
    with pytest.raises(tb.CorruptDataError, match=r"other\.idx"):
        payloads_of(tmp_path / "data", index=tmp_path / "other.idx", on_error=on_error)


def test_each_file_needs_its_index(tmp_path):
    files = write_ids(tmp_path, [1, 1])
    Path(tmp_path, "a.idx").touch()
    with pytest.raises(ValueError, match="1 files for 2 data files"):
        tb.TFRecordDataset(files, ID, index=tmp_path)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("content", "message"),
    [("0 19".encode("utf-16"), "UTF-8"), (b"0" * 70_000, "line 1 is above")],
    ids=["utf-16", "long"],
)
def test_an_index_that_cannot_be_read_is_never_skipped(tmp_path, on_error, content, message):
    (tmp_path / "data").write_bytes(framed([b"abc"]))
    (tmp_path / "index").write_bytes(content)
    with pytest.raises(tb.UnsupportedError, match=message):
        payloads_of(tmp_path / "data", index=tmp_path / "index", on_error=on_error)


def test_a_pipe_is_no_index(tmp_path):
    os.mkfifo(tmp_path / "index")
    with pytest.raises(ValueError, match="is a pipe"):
        tb.TFRecordDataset(write_ids(tmp_path, [1]), ID, index=tmp_path / "index")
