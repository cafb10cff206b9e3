import hashlib
import json
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from helpers import drain, flat, loader, plain, read_as, run_python, same_bits, write_hdf5

import tfbridge as tb
from tfbridge.sources.hdf5 import handles, slabs

ROWS = np.arange(23 * 5 * 6).reshape(23, 5, 6)
GZIP = {"chunks": (4, 5, 6), "compression": "gzip"}
WITHOUT_H5PY = {
    "contiguous": {},
    "big-endian": {"dtype": ">f4"},
    "chunked": {"chunks": (4, 5, 6)},
    "gzip": GZIP,
    "shuffled tiles": {"chunks": (3, 2, 4), "compression": "gzip", "shuffle": True, "dtype": ">i2"},
}
LAYOUTS = {
    **WITHOUT_H5PY,
    "tiles": {"chunks": (3, 2, 4)},
    "lzf": {"compression": "lzf", "chunks": (4, 5, 6)},
    "checksummed": {**GZIP, "fletcher32": True},
    "scale-offset": {"scaleoffset": 0},
    "plug-in": dict(hdf5plugin.Zstd()),
}


def whole(data, name="x"):
    return next(iter(data.batch(10_000)))[name]


@pytest.mark.parametrize("user_block", [0, 512])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_h5pys_values(tmp_path, monkeypatch, layout, user_block):
    with h5py.File(tmp_path / "data.h5", "w", userblock_size=user_block) as root:
        stored = root.create_dataset("x", data=ROWS, **LAYOUTS[layout])[:]
    stored = stored.astype(stored.dtype.name)
    if layout in WITHOUT_H5PY and not user_block:
        monkeypatch.delattr(handles.Handles, "read")
    for _ in ("built", "cached"):
        assert same_bits(whole(tb.HDF5Dataset(tmp_path)), stored)
    for window, stride in ((1, 1), (6, 2), (5, None), (2, 9), (23, 1)):
        expected = [stored[at : at + window] for at in range(0, 24 - window, stride or window)]
        data = tb.HDF5Dataset([tmp_path] * 2, "x", window=window, stride=stride)
        assert same_bits(whole(data), expected * 2)
    with pytest.raises(tb.SchemaError, match="23 rows, too few"):
        tb.HDF5Dataset(tmp_path, window=24)


@pytest.mark.parametrize("step", [1, -1])
def test_files_may_differ_in_layout_and_byte_order(tmp_path, step):
    layouts = [{}, {"chunks": (4, 5, 6)}, GZIP, {"dtype": ">i8"}, LAYOUTS["lzf"]][::step]
    files = [write_hdf5(tmp_path / f"{n}.h5", one, x=ROWS + n) for n, one in enumerate(layouts)]
    assert same_bits(whole(tb.HDF5Dataset(files)), np.concatenate([ROWS + n for n in range(5)]))


@pytest.mark.parametrize("options", [{}, {"chunks": (2,)}, {"chunks": (2,), "compression": "gzip"}])
def test_unwritten_data_is_the_fill_value(tmp_path, options):
    with h5py.File(tmp_path / "data.h5", "w", userblock_size=0 if options else 512) as root:
        root.create_dataset("x", (5,), "i4", fillvalue=7, **options)
        root.create_dataset("y", (5,), "i4", fillvalue=7, **options)[2] = 1
    data = tb.HDF5Dataset(tmp_path)
    assert (flat(data, "x"), flat(data, "y")) == ([7] * 5, [7, 7, 1, 7, 7])


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "shuffle": True}])
def test_columns_strings_and_renaming(tmp_path, options):
    table = np.zeros(
        2, np.dtype([("a", "u1"), ("xy", ">f8", 2), ("in", [("s", "S3")])], align=True)
    )
    table["a"], table["xy"], table["in"]["s"] = [1, 2], [[3, 4], [5, 6]], [b"ab", b"cde"]
    lists = np.array([np.int16([1]), np.int16([2, 3])], h5py.vlen_dtype("i2"))
    text = np.array(["é", ""], h5py.string_dtype())
    arrays = {"g/t": table, "text": text, "lists": lists, "flag": [True, False]}
    write_hdf5(tmp_path / "data.h5", options, **arrays)
    (batch,) = tb.HDF5Dataset(tmp_path).batch(2)
    assert {name: plain(column) for name, column in batch.items()} == {
        "flag": [True, False],
        "g/t/a": [1, 2],
        "g/t/xy": [[3, 4], [5, 6]],
        "g/t/in/s": [b"ab", b"cde"],
        "lists": [[1], [2, 3]],
        "text": ["é", ""],
    }
    (window,) = tb.HDF5Dataset(tmp_path, {"p": "/g/t/xy", "l": "lists", "t": "text"}, window=2)
    assert list(map(plain, window.values())) == [[[3, 4], [5, 6]], [[1], [2, 3]], ["é", ""]]


def test_virtual_linked_and_external_datasets(tmp_path):
    part = write_hdf5(tmp_path / "part.h5", pad=np.ones(99), x=ROWS)
    with h5py.File(tmp_path / "main.h5", "w") as root:
        layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
        layout[:] = h5py.VirtualSource("part.h5", "x", ROWS.shape)
        root.create_virtual_dataset("virtual", layout)
        root["far"] = h5py.ExternalLink("part.h5", "/x")
        root["soft"] = h5py.SoftLink("/far")
        (tmp_path / "raw").touch()
        root.create_dataset("outside", data=ROWS, external=str(tmp_path / "raw"))
    for key in ("virtual", "far", "soft", "outside"):
        assert same_bits(whole(tb.HDF5Dataset(tmp_path / "main.h5", key), key), ROWS)
    (tmp_path / part).unlink()
    with pytest.raises(tb.CorruptDataError, match=r"needs 'x in part\.h5'"):
        tb.HDF5Dataset(tmp_path / "main.h5", "virtual")


def test_cycles_of_links_end(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as root:
        root["g/x"], root["scalar"] = [1, 2], 25
        root["g/up"], root["alias"] = root, h5py.SoftLink("/g/x")
        root["a"], root["b"] = h5py.SoftLink("/b"), h5py.SoftLink("/a")
        root["self"] = h5py.ExternalLink("data.h5", "/")
    assert list(tb.HDF5Dataset(tmp_path).features) == ["g/x"]


@pytest.mark.parametrize(("keys", "message"), [(None, "differ in length"), ("imgs", "no dataset")])
def test_a_wrong_choice_lists_what_is_there(tmp_path, keys, message):
    write_hdf5(tmp_path / "data.h5", images=ROWS, labels=np.zeros(9, "u1"))
    with pytest.raises(tb.SchemaError, match=f"data.h5.*{message}") as caught:
        tb.HDF5Dataset(tmp_path, keys)
    assert "'images': [23, 5, 6] int64\n  'labels': [9] uint8" in str(caught.value)


def test_a_later_file_of_another_shape_is_named(tmp_path):
    files = [write_hdf5(tmp_path / f"{n}.h5", x=ROWS[:, n:]) for n in (0, 1)]
    with pytest.raises(tb.SchemaError, match=r"1.h5, field 'x': rows are int64 \[4, 6\]"):
        list(tb.HDF5Dataset(files))


@pytest.mark.parametrize(("window", "buffer"), [(None, None), (None, 300), (3, None)])
def test_shuffling_inflates_each_chunk_about_once(tmp_path, monkeypatch, window, buffer):
    rows = np.arange(1600).repeat(2048).reshape(1600, -1)
    files = [write_hdf5(tmp_path / "data.h5", {**GZIP, "chunks": (8, 2048)}, x=rows)]
    files.insert(0, write_hdf5(tmp_path / "empty.h5", x=rows[:0]))
    sizes, inflate = [], slabs.inflated_each
    monkeypatch.setattr(slabs, "inflated_each", lambda *a: sizes.extend(a[1]) or inflate(*a))
    data = tb.HDF5Dataset(files, window=window, stride=window and 1).shuffle(buffer).batch(16)
    shares = [read_as(data, rank, 2) for rank in (0, 1)]
    ids = [[int(row.flatten()[0]) for batch in share for row in batch["x"]] for share in shares]
    assert sorted(ids[0] + ids[1]) == list(range(1601 - (window or 1)))
    assert 200 <= len(sizes) <= 200 * 1.15
    assert buffer or np.ptp(ids[0]) > 1200  # a reader's chunks come from all over the file


@pytest.mark.parametrize("layout", ["contiguous", "lzf"])
def test_5000_files_need_few_descriptors(tmp_path, layout):
    write_hdf5(tmp_path / "0.h5", LAYOUTS[layout], x=ROWS[:4])
    count = 5000 if layout == "contiguous" else 300
    for number in range(1, count):
        (tmp_path / f"{number}.h5").write_bytes((tmp_path / "0.h5").read_bytes())
    script = """
        import resource, sys, tfbridge as tb
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(len(batch["x"]) for batch in tb.HDF5Dataset(sys.argv[1]).shuffle().batch(500)))
    """
    assert int(run_python(script, tmp_path)) == 4 * count


@pytest.mark.parametrize("layout", ["gzip", "checksummed"])
def test_a_damaged_chunk_is_named_or_skipped(tmp_path, layout):
    path = write_hdf5(tmp_path / "data.h5", LAYOUTS[layout], x=ROWS)
    with h5py.File(path) as root:
        place = root["x"].id.get_chunk_info(2).byte_offset + 20
    with open(path, "r+b") as stream:
        stream.seek(place)
        stream.write(b"junk")
    with pytest.raises(tb.CorruptDataError, match=r"data.h5, record 8, field 'x'.*damaged"):
        drain(loader(tb.HDF5Dataset(path).batch(5), 1))
    assert same_bits(
        whole(tb.HDF5Dataset(path, on_error="skip", max_errors=1)), np.delete(ROWS, range(8, 12), 0)
    )


def test_unreadable_files_are_named(tmp_path):
    good = (tmp_path / write_hdf5(tmp_path / "good.h5", x=ROWS)).read_bytes()
    for content, words in ((good[:-100], "truncated"), (b"<html>no</html>", "HTML"), (b"", "HDF5")):
        (tmp_path / "bad.h5").write_bytes(content)
        with pytest.raises(tb.CorruptDataError, match=f"bad.h5: .*{words}"):
            tb.HDF5Dataset(tmp_path)
        assert len(tb.HDF5Dataset(tmp_path, on_error="skip")) == 23


def test_huge_chunks_are_refused_unread(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as root:
        root.create_dataset("huge", (2**31,), "u1", chunks=(2**31,), compression="gzip")
        bomb = root.create_dataset("bomb", (9,), "u1", chunks=(9,), compression="gzip")
        bomb.id.write_direct_chunk((0,), zlib.compress(bytes(10**7)))
    with pytest.raises(tb.UnsupportedError, match="above the limit"):
        tb.HDF5Dataset(tmp_path, "huge")
    with pytest.raises(tb.CorruptDataError, match="does not inflate to 9 bytes"):
        list(tb.HDF5Dataset(tmp_path, "bomb"))


def test_a_missing_extra_gives_the_install_command():
    script = """
        import sys, tfbridge as tb
        assert not {"h5py", "av"} & sys.modules.keys()
        sys.modules.update(h5py=None, av=None)
        for dataset in (tb.HDF5Dataset, tb.VideoDataset):
            try:
                dataset(".")
            except ImportError as error:
                print(error)
    """
    first, second = run_python(script).splitlines()
    assert "pip install h5py" in first
    assert "pip install av" in second


def columns_of(array, name):
    if not array.dtype.names:
        return {name: array}
    return {
        k: v
        for part in array.dtype.names
        for k, v in columns_of(array[part], f"{name}/{part}").items()
    }


def as_bytes(value):
    if isinstance(value, list):
        return list(map(as_bytes, value))
    return value.encode() if isinstance(value, str) else value


def test_every_real_dataset_equals_h5pys(corpus):
    compared = hashed = 0
    for name, answers in json.loads((corpus / "expected.json").read_text())["hdf5"].items():
        links = [key for key, link in answers["links"].items() if link["resolves"]]
        with h5py.File(corpus / name) as root:
            keys = [
                key for key in [*answers["datasets"], *links] if isinstance(root[key], h5py.Dataset)
            ]
            stored = {key: root[key][()] for key in keys}
        for key, array in stored.items():
            if not np.ndim(array):
                with pytest.raises(tb.SchemaError, match="The file holds"):
                    tb.HDF5Dataset(corpus / name, key)
                continue
            batches = list(tb.HDF5Dataset(corpus / name, key).batch(10**6))
            assert len(batches) == min(len(array), 1)
            for batch in batches:
                for label, column in columns_of(array, key).items():
                    np.testing.assert_equal(as_bytes(plain(batch[label])), column.tolist())
                    compared += 1
                if digest := answers["datasets"].get(key, {}).get("values_sha256_little_endian"):
                    assert hashlib.sha256(batch[key].numpy()).hexdigest() == digest
                    hashed += 1
    assert compared > hashed > 20
