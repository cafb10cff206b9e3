"""count, column and lengths."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from formats import FORMATS, IDS
from helpers import ID, Arrays, encoded, flat, numbered, photo, read_as, write_hdf5, write_ids

import tfbridge as tb
from tfbridge.stages.read import scanning
from tfbridge.vision import Flip


@pytest.fixture(params=[None, "gzip"])
def rich(tmp_path, request):
    features = {
        "id": tb.Int(),
        "pair": tb.Float((2,), dtype="bfloat16"),
        "name": tb.Text(),
        "tokens": tb.Int((None,)),
        "frames": tb.Image(shape=(None,)),
        "image": tb.Image(),
    }
    with tb.TFRecordWriter(tmp_path / "rich@3", compression=request.param) as writer:
        for n in range(20):
            example = {"id": n, "pair": [n, 0.5], "name": "é" * n, "tokens": [1] * (n % 4 + 1)}
            images = {
                "frames": [b"no image"] * (n % 3 + 1),
                "image": encoded(photo(n + 1, 2), "PNG"),
            }
            writer.write(example | images)
    return tb.TFRecordDataset(writer.files, features), flat(tb.TFRecordDataset(writer.files, ID))


@pytest.fixture
def scans(monkeypatch):
    files, scanned = [], scanning._scanned
    monkeypatch.setattr(scanning, "_scanned", lambda *a: files.append(a[3]) or scanned(*a))
    return files


def test_facts_are_read_once_and_decode_nothing_else(rich, scans):
    data, ids = rich
    for _ in range(2):
        assert data.column("id").tolist() == ids
        assert data.column("name") == ["é" * n for n in ids]
        assert data.column("pair").dtype == torch.bfloat16
        assert data.column("pair").tolist() == [[n, 0.5] for n in ids]
        assert data.lengths("tokens").tolist() == [n % 4 + 1 for n in ids]
        assert data.lengths("frames").tolist() == [n % 3 + 1 for n in ids]
        assert data.lengths("image").tolist() == [n + 1 for n in ids]
        assert len(scans) == 6 * 3
    data.column("id").zero_()
    assert data.column("id").tolist() == ids


@pytest.mark.parametrize("name", FORMATS)
def test_every_source_has_facts(tmp_path, name):
    data = tb.Dataset(*tb.dataset.plan_of(FORMATS[name](tmp_path)).sources)
    field = "id" if "id" in data.features else "index"
    if name == "hdf5 episodes":
        assert data.lengths(field).tolist() == [1] * len(IDS)
    else:
        assert data.column(field).flatten().tolist() == flat(data, field)
    assert data.count() == len(IDS)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(
    "chain",
    [
        lambda data: data.skip(2).take(9),
        lambda data: data.repeat(2).skip(3),
        lambda data: data.filter(lambda one: one["id"] % 3 == 0),
        lambda data: data.select(slice(1, None, 2)).select([True, False] * 3),
        lambda data: data.take(3) + data.split([0.5, 0.5])[1],
    ],
)
@pytest.mark.parametrize("cycle_length", [1, 3])
def test_a_column_is_in_the_chains_order(tmp_path, compression, chain, cycle_length):
    data = numbered(tmp_path, [5, 0, 4, 3], compression, cycle_length=cycle_length)
    if compression and cycle_length > 1 and "select" in chain.__code__.co_names:
        with pytest.raises(ValueError, match="select with a cycle_length"):
            chain(data)
        data = data.cache()
    data = chain(data)
    assert data.column("id").tolist() == flat(data)


def test_a_changed_file_or_declaration_is_read_again(tmp_path):
    files = write_ids(tmp_path, [3, 3])
    assert tb.TFRecordDataset(files, ID).column("id").dtype == torch.int64
    assert (
        tb.TFRecordDataset(files, {"id": tb.Int(dtype="uint8")}).column("id").dtype == torch.uint8
    )
    os.replace(files[1], tmp_path / "moved")
    os.link(files[0], files[1])
    assert tb.TFRecordDataset(files, ID).column("id").tolist() == [0, 1, 2] * 2
    write_hdf5(tmp_path / "a.h5", a=np.arange(3), b=np.arange(3) * 2)
    columns = [tb.HDF5Dataset(tmp_path / "a.h5", {"x": key}).column("x").tolist() for key in "ab"]
    assert columns == [[0, 1, 2], [0, 2, 4]]


def test_processes_scan_each_file_once_between_them(tmp_path, monkeypatch):
    data, fork = numbered(tmp_path, [50] * 12, "gzip"), multiprocessing.get_context("fork")
    scans, results, together, scanned = (
        fork.SimpleQueue(),
        fork.SimpleQueue(),
        fork.Barrier(3),
        scanning._scanned,
    )
    monkeypatch.setattr(scanning, "_scanned", lambda *a: scans.put(a[3]) or scanned(*a))

    def work():
        together.wait()
        results.put(data.column("id").tolist())

    for process in (processes := [fork.Process(target=work) for _ in range(3)]):
        process.start()
    assert [results.get() for _ in processes] == [[*range(600)]] * 3
    for process in processes:
        process.join()
    assert sorted(iter(lambda: None if scans.empty() else scans.get(), None)) == [*range(12)]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda data: data.map(dict).column("id"), r"changed by map. Move.*cache\(\)"),
        (lambda data: data.flat_map(list).lengths("id"), "changed by flat_map"),
        (lambda data: data.transform({"image": [Flip()]}).lengths("image"), "changed by transform"),
        (lambda data: data.shuffle().column("id"), "column cannot follow shuffle"),
        (lambda data: data.batch(2).column("id"), "cannot follow batch"),
        (lambda data: data.repeat().column("id"), "endless"),
        (lambda data: data.column("tokens"), "use lengths"),
        (lambda data: data.lengths("id"), "no length; use column"),
        (lambda data: data.column("nam"), "field 'nam', but its input is.*'name'"),
    ],
)
def test_what_is_no_fact_is_refused(rich, mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake(rich[0])


def test_a_transform_leaves_other_fields_as_facts(rich):
    assert rich[0].transform({"image": [Flip()]}).column("id").tolist() == rich[1]


def test_a_damaged_record_is_named_and_cache_leaves_it_out(tmp_path):
    (file,) = write_ids(tmp_path, [6])
    with open(file, "r+b") as stream:
        stream.seek(os.path.getsize(file) // 2 + 14)
        stream.write(b"!")
    data = tb.TFRecordDataset(file, ID, on_error="skip")
    with pytest.raises(tb.CorruptDataError, match="record 3") as caught:
        data.column("id")
    assert "cache()" in caught.value.__notes__[0]
    for sound in (data.cache(), data.select(np.arange(6) != 3), data.select([0, 1, 2, 4, 5])):
        assert sound.column("id").tolist() == [0, 1, 2, 4, 5]


@pytest.mark.parametrize(
    "chain",
    [
        lambda data: data.batch(4),
        lambda data: data.batch(4, drop_last=True),
        lambda data: data.repeat(2).batch(2).skip(3).take(4),
        lambda data: data.batch(2).skip(1).repeat(3).skip(2).take(6),
    ],
)
def test_count_is_what_all_ranks_receive(chain):
    data = chain(tb.Dataset(Arrays(id=np.arange(23))))
    received = sum(len(flat(read_as(data, rank, 3))) for rank in range(3))
    assert data.shard(rank=1, world_size=3).count() == received
    for unknown in (data.repeat(), tb.from_generator(list)):
        with pytest.raises(TypeError, match="count"):
            unknown.count()
