"""HDF5 files that lean on other files, are being written, or hold what h5py stumbles over."""

import ctypes
import os
import re
import subprocess
import sys
import zlib
from contextlib import contextmanager

import h5py
import numpy as np
import PIL.Image
import pytest
from helpers import flat, plain, read_as, run_python, write_hdf5

import tfbridge as tb
from tfbridge.cli.inspecting import inspect
from tfbridge.cli.verifying import verify
from tfbridge.sources.hdf5 import handles


def values(path, *arguments, **options):
    return flat(tb.HDF5Dataset(path, *arguments, **options), "x")


def write_virtual(path, source, rows=slice(None), length=4, name="x"):
    layout = h5py.VirtualLayout((len(range(length)[rows]),), "i8")
    layout[:] = h5py.VirtualSource(source, name, shape=(length,))[rows]
    with h5py.File(path, "w") as root:
        root.create_virtual_dataset("x", layout)
    return path


def create(root, name, kind, length, plist=None):
    space = h5py.h5s.create_simple((length,))
    return h5py.h5d.create(root.id, name, kind, space, plist)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("short", [0, 3, 19])
def test_any_file_shorter_than_a_window_is_refused(tmp_path, short, on_error):
    for n in range(20):
        write_hdf5(tmp_path / f"{n:02}.h5", x=[n] * (2 if n == short else 3))
    with pytest.raises(tb.SchemaError, match=f'{short:02}.h5: it has 2 rows.*short="skip"'):
        list(tb.HDF5Dataset(tmp_path, window=3, on_error=on_error))
    data = tb.HDF5Dataset(tmp_path, window=3, short="skip")
    assert [int(one["x"][0]) for one in data] == [n for n in range(20) if n != short]
    with pytest.raises(ValueError, match="short must be one of"):
        tb.HDF5Dataset(tmp_path, window=3, short=True)


@pytest.mark.parametrize("rows", [slice(None), slice(1, 4)])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_virtual_dataset_needs_every_source_below_it(tmp_path, depth, rows):
    raw = tmp_path / "0.h5"
    write_hdf5(raw, x=[1, 2, 3, 4])
    top = write_virtual(tmp_path / "1.h5", "0.h5", rows)
    for level in range(1, depth):
        top = write_virtual(tmp_path / f"{level + 1}.h5", top.name, length=len(range(4)[rows]))
    assert values(top) == [1, 2, 3, 4][rows]
    for spoil, words in (
        (lambda: write_hdf5(raw, x=[1, 2]), r"takes more than 'x in 0\.h5' holds"),
        (lambda: write_hdf5(raw, y=[1, 2, 3, 4]), r"needs 'x in 0\.h5'"),
        (lambda: os.truncate(raw, 900), r"0\.h5', which cannot be opened"),
        (raw.unlink, r"needs 'x in 0\.h5'"),
    ):
        spoil()
        with pytest.raises(tb.CorruptDataError, match=f"{top.name}, field 'x'.*{words}"):
            values(top)


def test_sources_are_sought_where_hdf5_seeks_them(tmp_path, monkeypatch):
    (tmp_path / "far").mkdir()
    write_hdf5(tmp_path / "100%.h5", x=[1, 2, 3, 4])
    assert values(write_virtual(tmp_path / "a.h5", "/moved/100%%.h5")) == [1, 2, 3, 4]
    for source in ("far/100%%.h5", "50%%.h5"):
        with pytest.raises(tb.CorruptDataError, match="which is missing"):
            values(write_virtual(tmp_path / "a.h5", source))
    monkeypatch.setenv("HDF5_VDS_PREFIX", str(tmp_path / "far"))
    with pytest.raises(tb.CorruptDataError, match="which is missing"):
        values(tmp_path / "a.h5")
    write_hdf5(tmp_path / "far/50%.h5", x=[5, 6, 7, 8])
    assert values(tmp_path / "a.h5") == [5, 6, 7, 8]
    with pytest.raises(tb.CorruptDataError, match="among its own sources"):
        values(write_virtual(tmp_path / "a.h5", "."))


def test_numbered_sources_may_have_no_gap(tmp_path):
    for n in range(3):
        write_hdf5(tmp_path / f"part{n}.h5", x=[n, n])
    space = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (2,), (2,))
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((2,)))
    with h5py.File(tmp_path / "all.h5", "w") as root:
        h5py.h5d.create(root.id, b"x", h5py.h5t.NATIVE_INT64, space, plist)
    assert values(tmp_path / "all.h5") == [0, 0, 1, 1, 2, 2]
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(tb.CorruptDataError, match=r"needs 'x in part1\.h5'"):
        values(tmp_path / "all.h5")


@pytest.mark.parametrize("top", ["raw.h5", "virtual.h5", "link.h5"])
def test_a_cut_or_missing_raw_file_is_named(tmp_path, top):
    parts = [(str(tmp_path / "a.bin"), 8, 16), (str(tmp_path / "b.bin"), 0, h5py.h5f.UNLIMITED)]
    write_hdf5(tmp_path / "raw.h5", {"external": parts}, x=[1, 2, 3, 4])
    write_virtual(tmp_path / "virtual.h5", "raw.h5")
    with h5py.File(tmp_path / "link.h5", "w") as root:
        root["x"] = h5py.ExternalLink("raw.h5", "x")
    assert values(tmp_path / top) == [1, 2, 3, 4]
    os.truncate(tmp_path / "b.bin", 15)
    with pytest.raises(tb.CorruptDataError, match=r"b\.bin', which has 15 of the 16 bytes"):
        values(tmp_path / top)
    (tmp_path / "a.bin").unlink()
    with pytest.raises(tb.CorruptDataError, match=r"a\.bin', which is missing"):
        values(tmp_path / top)


def test_a_raw_file_is_found_by_hdf5s_prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_hdf5(tmp_path / "a.h5", {"external": "a.bin"}, x=[1, 2])
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setenv("HDF5_EXTFILE_PREFIX", "${ORIGIN}")  # read as the library starts
    script = (
        "import sys, tfbridge as tb; print(*(int(e['x']) for e in tb.HDF5Dataset(sys.argv[1])))"
    )
    assert run_python(script, path).split() == ["1", "2"]


@pytest.mark.parametrize("top", ["raw.h5", "virtual.h5"])
def test_another_file_that_is_cut_during_a_pass_is_named(tmp_path, top):
    write_hdf5(tmp_path / "raw.h5", {"external": str(tmp_path / "a.bin")}, x=np.arange(5000))
    write_virtual(tmp_path / "virtual.h5", "raw.h5", length=5000)
    batches = iter(tb.HDF5Dataset(tmp_path / top).batch(2).options(threads=1, read_ahead=1))
    next(batches)
    os.truncate(tmp_path / "a.bin", 16)
    with pytest.raises(tb.CorruptDataError, match=r"a\.bin.*cut short or replaced"):
        list(batches)


@pytest.mark.parametrize(
    ("link", "key", "words"),
    [
        (h5py.ExternalLink("gone.h5", "/x"), "x", r"links to '/x' in 'gone\.h5'"),
        (h5py.ExternalLink("gone.h5", "/"), "x/inner", r"links to '/' in 'gone\.h5'"),
        (h5py.ExternalLink("other.h5", "/x"), "x", r"links to '/x' in 'other\.h5'"),
        (h5py.SoftLink("/raw/x"), "x", "links to '/raw/x'"),
    ],
)
def test_a_broken_link_is_named_in_any_file(tmp_path, link, key, words):
    write_hdf5(tmp_path / "other.h5", y=[1])
    good = write_hdf5(tmp_path / "good.h5", **{key: [1]})
    with h5py.File(path := tmp_path / "a.h5", "w") as root:
        root["x"], root["label"] = link, [5]
    for files, keys in ((path, None), (path, key), ([good, path], None)):
        with pytest.raises(tb.CorruptDataError, match=f"a.h5, field 'x.*{words}"):
            list(tb.HDF5Dataset(files, keys))
    assert flat(tb.HDF5Dataset(path, "label"), "label") == [5]


def test_a_dataset_with_a_damaged_header_does_not_vanish(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=[1], y=[2])
    with h5py.File(path) as root:
        place = h5py.h5o.get_info(root["y"].id).addr
    with open(path, "r+b") as stream:
        stream.seek(place)
        stream.write(b"junk")
    with pytest.raises(tb.CorruptDataError, match="field 'y': its header is damaged"):
        tb.HDF5Dataset(path)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("kind", ["i2", "u8", "f2", "f8"])
def test_lists_of_either_byte_order(tmp_path, kind, options):
    for name, order in (("a", ">"), ("b", "<")):
        item = np.dtype(order + kind)
        table = np.zeros(3, [("n", ">i4"), ("list", h5py.vlen_dtype(item))])
        for row, numbers in enumerate(([1, 2], [300], [4, 5, 6])):
            table[row] = row, np.array(numbers, item)
        path = tmp_path / f"{name}.h5"
        write_hdf5(path, options, t=table)
        with h5py.File(path, "r+") as root:
            lists = root.create_dataset("x", (3,), h5py.vlen_dtype(item), **options)
            lists[0], lists[2] = table["list"][0], table["list"][2]
        assert np.array([4, 5, 6], item).tobytes() in path.read_bytes()
    (batch,) = tb.HDF5Dataset(tmp_path).batch(6)
    assert plain(batch["t/list"]) == [[1, 2], [300], [4, 5, 6]] * 2
    assert plain(batch["x"]) == [[1, 2], [], [4, 5, 6]] * 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_edge_chunks_that_are_stored_unfiltered(tmp_path, shuffle):
    rows = np.arange(35).reshape(7, 5)
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk((4, 3))
    if shuffle:
        plist.set_shuffle()
    plist.set_deflate(4)
    # h5py does not wrap this option, but its modules link to the library that has it.
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(plist.id), 2) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as root:
        space = h5py.h5s.create_simple(rows.shape)
        made = h5py.h5d.create(root.id, b"x", h5py.h5t.NATIVE_INT64, space, plist)
        h5py.Dataset(made)[:] = rows
    assert [one["x"].tolist() for one in tb.HDF5Dataset(tmp_path)] == rows.tolist()


def test_an_edge_chunk_that_deflates_to_its_own_size_is_still_inflated(tmp_path, monkeypatch):
    chunks = (bytes(range(n)).ljust(32, b"\0") for n in range(32))
    chunk = next(one for one in chunks if len(zlib.compress(one)) == 32)
    with h5py.File(tmp_path / "a.h5", "w") as root:
        made = root.create_dataset("x", (31,), "u1", chunks=(32,), maxshape=(None,), compression=4)
        made.id.write_direct_chunk((0,), zlib.compress(chunk))
    monkeypatch.delattr(handles.Handles, "read")
    assert values(tmp_path) == list(chunk[:31])


WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as root:
    rows = root.create_dataset(
        "x", data=[2, 3, 4], chunks=(2,), maxshape=(None,), compression=sys.argv[2] or None
    )
    late = root.create_dataset("y", data=[2, 3, 4], maxshape=(None,))
    root["fixed"] = [0, 1]
    for command in sys.stdin:
        if command == "follow\\n":
            late.resize((len(rows),))
            late[:] = rows[:]
        if command == "share\\n":
            root.swmr_mode = True
        if command == "append\\n":
            rows.resize((len(rows) + 1,))
            rows[-1] = len(rows) + 1
        root.flush()
        print(flush=True)
"""


@contextmanager
def writer(path, compression):
    command = [sys.executable, "-c", WRITER, path, compression]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def tell(command):
            process.stdin.write(f"{command}\n".encode())
            process.stdin.flush()
            assert process.stdout.readline()

        yield tell


@pytest.mark.parametrize("compression", ["", "gzip"])
def test_a_live_file_gives_every_reader_the_rows_that_it_had(tmp_path, compression):
    files = [write_hdf5(tmp_path / "a.h5", x=[0, 1]), tmp_path / "live.h5"]
    with writer(files[1], compression) as tell:
        tell("wait")
        with pytest.raises(BlockingIOError, match=r"SWMR mode.*live\.h5"):
            values(files, on_error="skip")
        tell("share")
        data, seen = tb.HDF5Dataset(files, "x").options(threads=1, read_ahead=1), []
        for example in data:
            seen.append(int(example["x"]))
            tell("append")
        assert seen == [0, 1, 2, 3, 4]
        assert sorted(flat(read_as(data.batch(3), 0, 1, workers=2), "x")) == seen
        assert values(files, "x") == list(range(10))
        (tmp_path / "cut.h5").write_bytes(files[1].read_bytes()[:-4])
    assert flat(data, "x") == seen
    with pytest.raises(tb.CorruptDataError, match=r"cut\.h5"):
        values(tmp_path / "cut.h5", "x")


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_live_file_has_the_rows_of_its_shortest_dataset(tmp_path, on_error):
    with writer(path := tmp_path / "live.h5", "") as tell:
        tell("share")
        early = tb.HDF5Dataset(path, ["x", "y"], on_error=on_error)
        tell("append")
        assert flat(early, "x") == values(path, ["x", "y"], on_error=on_error) == [2, 3, 4]
        tell("follow")
        assert flat(early, "y") == [2, 3, 4]
        assert values(path, ["x", "y"]) == [2, 3, 4, 5]
        with pytest.raises(tb.SchemaError, match="differ in length"):
            values(path, ["x", "fixed"])
        tell("append")
    with pytest.raises(tb.SchemaError, match="differ in length"):
        values(path, ["x", "y"])


def test_a_live_file_behind_another_is_not_called_damaged(tmp_path):
    layout = h5py.VirtualLayout((3,), "i8")
    layout[:] = h5py.VirtualSource("live.h5", "x", (3,))
    with h5py.File(path := tmp_path / "a.h5", "w") as root:
        root.create_virtual_dataset("virtual", layout)
        root["linked"] = h5py.ExternalLink("live.h5", "x")
        root["soft"] = h5py.SoftLink("/linked")
    with writer(tmp_path / "live.h5", "") as tell:
        tell("share")
        for keys in ("virtual", "linked", "soft", None):
            with pytest.raises(tb.UnsupportedError, match=r"a\.h5, field.*live\.h5.*SWMR.*itself"):
                tb.HDF5Dataset(path, keys)
        assert ["SWMR" in fault["message"] for fault in verify([str(path)], None)["faults"]] == [
            True
        ] * 3
        assert values(tmp_path / "live.h5", "x") == [2, 3, 4]
    for key in ("virtual", "linked"):
        assert values(path, {"x": key}) == [2, 3, 4]


def test_names_that_are_not_utf8_keep_their_bytes(tmp_path):
    columns = h5py.h5t.create(h5py.h5t.COMPOUND, 6)
    columns.insert(b"\xb0C", 0, h5py.h5t.STD_I16BE)
    columns.insert(b"n", 2, h5py.h5t.STD_I32LE)
    with h5py.File(path := tmp_path / "a.h5", "w") as root:
        root[b"caf\xe9/\xb5m"] = [1, 2]
        rows = np.array([(3, 5), (4, 6)], [("a", ">i2"), ("b", "<i4")])
        create(root, b"t", columns, 2).write(h5py.h5s.ALL, h5py.h5s.ALL, rows, columns)
    wanted = {"caf\udce9/\udcb5m": [1, 2], "t/\udcb0C": [3, 4], "t/n": [5, 6]}
    for keys in (None, list(wanted)):
        (batch,) = tb.HDF5Dataset(path, keys).batch(2)
        assert {name: column.tolist() for name, column in batch.items()} == wanted
    with pytest.raises(tb.SchemaError, match="no dataset with rows"):
        tb.HDF5Dataset(path, "caf\udce8")
    assert inspect([str(path)], 1).summary()["declaration"].isascii()


def test_columns_with_slashes_are_chosen_by_their_delivered_names(tmp_path):
    kind = [("m/s", "i4"), ("m", [("kg/", "i4"), ("/h", "i4")])]
    path = write_hdf5(tmp_path / "a.h5", t=np.array([(1, (2, 3))], kind))
    (whole,) = tb.HDF5Dataset(path)
    assert [flat(tb.HDF5Dataset(path, name), name) for name in whole] == [[1], [2], [3]]
    write_hdf5(path, t=np.array([(1, (2,))], [("m/s", "i4"), ("m", [("s", "i4")])]))
    with pytest.raises(tb.SchemaError, match=r"field 't/m/s': two columns.*keys="):
        tb.HDF5Dataset(path)
    (both,) = tb.HDF5Dataset(path, {"a": "t/m/s", "b": "t/m"})
    assert {name: int(value) for name, value in both.items()} == {"a": 1, "b/s": 2}


def test_what_cannot_be_read_is_named_and_hides_nothing_else(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as root:
        root["x"], root["link"] = [1, 2], h5py.ExternalLink("gone.h5", "/")
        create(root, b"time", h5py.h5t.UNIX_D32LE, 2)
        for name, skipped in (("snappy", 0), ("plain", 1)):
            made = root.create_dataset(
                name, (2,), "u1", chunks=(2,), compression=32003, allow_unknown_filter=True
            )
            made.id.write_direct_chunk((0,), b"\x07\x08", skipped)
    for key, words in (("snappy", "filter 32003 ('Snappy')"), ("time", "32-bit times")):
        with pytest.raises(tb.UnsupportedError, match=f"field '{key}'.*{re.escape(words)}"):
            tb.HDF5Dataset(path, key)
    found = inspect([str(path)], 1)
    shown = {row["name"]: row["values"][:14] for row in found.fields}
    unreadable = dict.fromkeys(["link", "snappy"], "cannot be read")
    assert shown == {"x": "1, 2", "plain": "7, 8", "time": "", **unreadable}
    assert found.options == {"keys": ["plain", "x"]}
    checked = verify([str(path)], None)
    assert checked["intact_records"] == 4
    assert [fault["field"] for fault in checked["faults"]] == ["snappy", "link"]


def test_inspect_keeps_16_bit_grey(tmp_path):
    PIL.Image.fromarray(np.full((2, 2), 1000, np.uint16)).save(tmp_path / "depth.png")
    (example,) = inspect([str(tmp_path)], 1).dataset
    assert example["image"].tolist() == [[[1000]] * 2] * 2
    assert verify([str(tmp_path)], None)["faults"] == []


@pytest.mark.parametrize(
    ("shape", "chunks", "words"),
    [
        ((10**13, 4), (1, 4), "10,000,000,000,000 rows"),
        ((10**13,), None, "10,000,000,000,000 rows"),
        ((10**10, 10**6), (1, 10**6), "bytes that were never written"),
        ((2, 10**8), (1, 1), "chunks that were never written"),
    ],
)
def test_absurd_sizes_are_refused_at_once(tmp_path, shape, chunks, words):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root.create_dataset("x", shape, "u1", chunks=chunks, compression=chunks and "gzip")
    with pytest.raises(tb.UnsupportedError, match=f"field 'x'.*{words}, above the limit"):
        tb.HDF5Dataset(tmp_path)
