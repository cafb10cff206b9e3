"""netCDF-4 against xarray, and AnnData against anndata, as their own packages write them."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
from helpers import chained, run_python, same_bits

import tfbridge as tb

# netCDF4 brings an HDF5 library of its own, so it gets a process of its own.
WRITE = """
    import sys, netCDF4, numpy as np, xarray
    kinds = {
        "short": ("i2", np.float32, {"scale_factor": 0.01, "add_offset": 273.15}),
        "double": ("i2", np.float64, {"scale_factor": 0.01, "add_offset": 273.15}),
        "wide": ("i4", np.float32, {"scale_factor": 0.5, "add_offset": 1}),
        "scaled": ("u1", np.float32, {"scale_factor": 0.5}),
        "shifted": ("i2", np.float32, {"add_offset": 0.1}),
        "filled": ("i2", np.int16, {"missing_value": 5}),
        "unsigned": ("i1", np.float32, {"scale_factor": 2}),
    }
    for number in (1, 2):
        with netCDF4.Dataset(path := f"{sys.argv[1]}/{number}.nc", "w") as root:
            for name, size in (("time", None), ("lat", 4), ("lon", 6)):
                root.createDimension(name, size)
            for name, (dtype, kind, attributes) in kinds.items():
                variable = root.createVariable(
                    name, dtype, ("time", "lat", "lon"), zlib=number == 2, fill_value=7
                )
                variable.setncatts({key: kind(one * number) for key, one in attributes.items()})
                variable.setncatts({"_Unsigned": "true"} if name == "unsigned" else {})
                variable.set_auto_maskandscale(False)
                variable[:] = (np.arange(72).reshape(3, 4, 6) * [1, 1, 1, 1, 1, -3]).astype(dtype)
        with xarray.open_dataset(path) as theirs:
            np.savez(f"{sys.argv[1]}/{number}.npz", **{name: theirs[name].values for name in kinds})
"""


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    run_python(WRITE, folder := tmp_path_factory.mktemp("weather"))
    each = [np.load(folder / f"{number}.npz") for number in (1, 2)]
    return f"{folder}/*.nc", {name: np.concatenate([one[name] for one in each]) for name in each[0]}


def declared(*arguments):
    command = [sys.executable, "-m", "tfbridge", "inspect", *map(str, arguments)]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    exec(shown[shown.index("data = tb.") :], names := {"tb": tb})
    return names["data"]


def test_unpacked_values_equal_xarray(weather):
    files, expected = weather
    data = tb.HDF5Dataset(files, [tb.HDF5Field(name, unpack=True) for name in expected])
    (batch,) = data.batch(6)
    for name, values in expected.items():
        assert batch[name].numpy().dtype == values.dtype and np.isnan(values).any(), name
        assert np.array_equal(batch[name], values, equal_nan=True), name
    patches = tb.HDF5Dataset(files, tb.HDF5Field("short", unpack=True), patch=(3, 2, 3))
    assert same_bits(patches.indexed()[-1]["short"], expected["short"][3:, 2:, 3:])


@pytest.mark.parametrize("options", [{}, {"episodes": "/"}, {"on_error": "skip"}])
def test_packed_integers_do_not_pass_for_data(weather, options):
    with pytest.raises(tb.SchemaError, match=r"1.nc.*tb.HDF5Field\('short', unpack=True\)"):
        tb.HDF5Dataset(weather[0], "short", **options)
    stored = next(iter(tb.HDF5Dataset(weather[0], tb.HDF5Field("short", unpack=False), **options)))
    assert stored["short"].ravel()[:3].tolist() == [0, 1, 2]


def test_the_commands_unpack(weather, tmp_path):
    files, expected = weather
    assert same_bits(next(iter(declared(files)))["short"], expected["short"][0])
    for arguments in (
        ["verify", files],
        ["convert", files, "--key", "short", "--to", f"{tmp_path}/w@1"],
    ):
        subprocess.run(
            [sys.executable, "-m", "tfbridge", *arguments], check=True, capture_output=True
        )
    converted = tb.TFRecordDataset(f"{tmp_path}/w@1", {"short": tb.Raw("float32", (4, 6))})
    assert same_bits(next(iter(converted))["short"], expected["short"][0])


def cells(path, kinds, genes="abcde", form="csr", **options):
    import anndata
    import pandas
    import scipy.sparse

    matrix = scipy.sparse.random(len(kinds), len(genes), 0.4, form, np.float32, rng=len(kinds))
    columns = {"kind": pandas.Categorical([*kinds]), "depth": np.arange(len(kinds))}
    rows = pandas.DataFrame(columns, [f"cell{n}" for n in range(len(kinds))])
    made = anndata.AnnData(matrix, rows, pandas.DataFrame(index=[*genes]))
    made.write_h5ad(path, **options)
    return anndata.read_h5ad(path)


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_sparse_rows_and_categories_equal_anndata(tmp_path, compression):
    many = [f"x{n:03}" for n in range(200)]  # whose codes are wider
    kinds = [["T", "B", None, "T"], ["NK", "T", "NK"], many]
    theirs = [
        cells(tmp_path / f"{n}.h5ad", own, compression=compression) for n, own in enumerate(kinds)
    ]
    data = tb.HDF5Dataset(tmp_path, ["X", "obs/kind", "obs/depth"])
    (batch,), names = data.batch(207), data.categories["obs/kind"]
    dense = np.concatenate([one.X.toarray() for one in theirs])
    assert same_bits(batch["X"], dense) and names == ["B", "NK", "T", *many]
    assert [None if code < 0 else names[code] for code in batch["obs/kind"]] == chained(kinds)
    assert data.column("obs/kind").tolist() == batch["obs/kind"].tolist()
    assert sorted(one["X"].tolist() for one in data.shuffle()) == sorted(dense.tolist())
    assert same_bits(next(iter(tb.HDF5Dataset(tmp_path, "X", window=3)))["X"], dense[:3])


def test_matrices_that_cannot_be_read_together_are_named(tmp_path):
    cells(tmp_path / "0.h5ad", "TB")
    cells(tmp_path / "1.h5ad", "TB", "edcba")
    with pytest.raises(tb.SchemaError, match=r"1.h5ad, field 'X': its var names differ"):
        len(tb.HDF5Dataset(tmp_path, "X"))
    cells(tmp_path / "1.h5ad", "TB", form="csc")
    with pytest.raises(tb.UnsupportedError, match=r"tocsr\(\)"):
        tb.HDF5Dataset(tmp_path / "1.h5ad", "X")
    with h5py.File(tmp_path / "0.h5ad", "r+") as root:
        root["X/indices"][-1], root["obs/kind/codes"][1] = 5, 2
    for key in ("X", "obs/kind"):
        with pytest.raises(tb.CorruptDataError, match=f"record 1, field '{key}'"):
            [*tb.HDF5Dataset(tmp_path / "0.h5ad", key).batch(2)]


def test_inspect_declares_cells_demos_and_jpeg_rows(tmp_path):
    from episodes import aloha, episodes_of, robomimic

    theirs = cells(tmp_path / "a.h5ad", "TBT")
    data = declared(tmp_path / "a.h5ad")
    assert len(data) == 3 and {"X", "obs/kind", "obs/depth"} <= data.features.keys()
    assert same_bits(next(iter(data.batch(3)))["X"], theirs.X.toarray())
    data = declared(*robomimic(tmp_path, episodes_of()).files)
    assert len(data) == 6 and [*data.features] == ["action", "id", "image"]
    aloha(tmp_path, episodes_of())
    assert next(iter(declared(f"{tmp_path}/episode_*")))["top"].shape == (4, 4, 3)


def test_cells_that_mean_other_things_are_not_read_together(tmp_path):
    cells(tmp_path / "a.h5ad", "xyx", form="dense")
    cells(tmp_path / "b.h5ad", "ppr", "edcba", form="dense")
    with pytest.raises(tb.SchemaError, match=r"b.h5ad.*var names differ"):
        tb.HDF5Dataset(tmp_path / "*.h5ad", ["X"])
    each = [tb.HDF5Dataset(tmp_path / f"{name}.h5ad", ["obs/kind"]) for name in "ab"]
    with pytest.raises(ValueError, match="split one dataset of all their files"):
        tb.mix(each)


def test_windows_along_a_sparse_row(tmp_path):
    cells(tmp_path / "a.h5ad", "xyx")
    data = tb.HDF5Dataset(tmp_path / "a.h5ad", ["X"])
    assert [one["X"].item() for one in data.windows({"X": 0})] == chained(
        one["X"].tolist() for one in data
    )


def test_a_sign_that_an_attribute_gives(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as root:
        root["x"] = np.array([253, 4], np.uint8)
        root["x"].attrs["_Unsigned"] = "false"
    data = tb.HDF5Dataset(tmp_path / "a.nc", [tb.HDF5Field("x", unpack=True)])
    assert [one["x"].item() for one in data] == [-3, 4]


def test_only_a_bad_volume_is_skipped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        for number, rows in enumerate([4, 0, 4, 6, 4]):
            root[f"g{number}/image"] = np.full((4, 4), number)
            if rows:
                root[f"g{number}/mask"] = np.zeros((rows, 4))
    data = tb.HDF5Dataset(
        tmp_path / "a.h5", ["image", "mask"], episodes="g*", patch=(2, 2), on_error="skip"
    )
    assert [one["image"][0, 0].item() for one in data] == [0] * 4 + [2] * 4 + [4] * 4
