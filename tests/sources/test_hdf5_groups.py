"""Episodes, patches and `HDF5Field`, against h5py."""

import itertools
import random

import h5py
import numpy as np
import pytest
import torch
from episodes import aloha, episodes_of, listed, robomimic, unbatched
from helpers import encoded, flat, loader, photo, same_bits, write_hdf5
from servers import Web
from stages.test_windows import bytes_read

import tfbridge as tb
from tfbridge.sources.hdf5 import boxes, located, slabs

EPISODES = episodes_of([3, 1, 4, 2, 5, 2, 3, 1, 2, 6, 2, 3])
STORAGES = {
    "contiguous": {},
    "chunks": {"chunks": (3, 4, 5)},
    "gzip": {"chunks": (3, 4, 5), "compression": "gzip"},
    "shuffled": {"chunks": (4, 2, 3), "compression": "gzip", "shuffle": True},
    "checksums": {"chunks": (3, 4, 5), "compression": "gzip", "fletcher32": True},
    "lzf": {"chunks": (3, 4, 5), "compression": "lzf"},
}


def volume(*shape, dtype="f4"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("write", [robomimic, aloha])
def test_an_episode_is_a_whole_group_in_natural_order(tmp_path, write):
    data = write(tmp_path, EPISODES)
    assert len(data) == 12 and listed(data) == listed(EPISODES)
    batch = next(iter(loader(data.batch(3), 1)))
    assert batch["action"].tolist() == [one["action"].tolist() for one in EPISODES[:3]]
    assert batch["image"].lengths.tolist() == [3, 1, 4] and batch["task"].tolist() == [0, 1, 0]


def test_masks_and_lists_choose_episodes(tmp_path):
    data = robomimic(tmp_path, EPISODES, episodes="mask/train", with_key=True)
    assert data.column("key") == [f"{data.files[0]}:data/demo_{n}" for n in range(0, 12, 2)]
    with h5py.File(data.files[0]) as root:
        stored = root["mask/train"][()]
    for names in (stored, [f"data/{name.decode()}" for name in stored]):
        assert flat(tb.HDF5Dataset(data.files, "id", episodes=names)) == flat(data)
    assert flat(tb.HDF5Dataset(data.files, "id", episodes=["demo_3", "/data/demo_1"])) == [
        400,
        401,
        200,
    ]


def test_with_no_keys_every_dataset_below_the_group_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root["e/obs/x"], root["e/goal"], root["e/name"] = [1, 2], [7, 8, 9], "lift"
        root["e/words"], root["e/lists"] = (
            np.array([b"a", b"bc"]),
            np.array(["é", "z"], h5py.string_dtype()),
        )
        root["e"].attrs.update(text="é", pair=np.array([1, 2], ">i2"), done=True, names=["a", "b"])
    (one,) = tb.HDF5Dataset(tmp_path, episodes="e")
    assert listed([one]) == [
        {
            "goal": [7, 8, 9],
            "lists": ["é", "z"],
            "name": "lift",
            "obs/x": [1, 2],
            "words": [b"a", b"bc"],
        }
    ]
    keys = ["obs/x", "words", tb.HDF5Field("goal", shape=(3,)), "@text", "@pair", "@done", "@names"]
    (batch,) = (
        tb.HDF5Dataset(tmp_path, keys, episodes="e").windows({"obs/x": 0, "words": [0, 1]}).batch(2)
    )
    assert batch["goal"].tolist() == [[7, 8, 9]] * 2 and batch["words"] == [
        [b"a", b"bc"],
        [b"bc", b"bc"],
    ]
    assert (batch["@text"], batch["@names"]) == (["é"] * 2, [["a", "b"]] * 2)
    assert (batch["@pair"].tolist(), batch["@done"].tolist()) == ([[1, 2]] * 2, [True] * 2)


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        (
            "data/run_*",
            r"no group matches episodes='data/run_\*'; 'data' holds \['demo_0', 'demo_1'",
        ),
        ("demo_*", r"'the file' holds \['data', 'mask'\]"),
        (["demo_99"], "the episode 'demo_99' is no group here"),
        (["demo_1", "data/demo_1"], "listed twice"),
    ],
)
def test_episodes_that_are_not_there_are_named(tmp_path, episodes, message):
    with pytest.raises(tb.SchemaError, match=f"demos.hdf5.*{message}"):
        robomimic(tmp_path, EPISODES, episodes=episodes)


@pytest.mark.parametrize("group", [0, 10])
@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda group: group.pop("action"), "no (such )?dataset"),
        (lambda group: group.attrs.pop("task"), "no such value"),
    ],
)
def test_a_group_that_lacks_a_key_is_named_or_skipped(tmp_path, group, harm, message):
    (path,) = robomimic(tmp_path, EPISODES).files
    with h5py.File(path, "r+") as root:
        harm(root[f"data/demo_{group}"])
    keys, options = ["id", "action", "@task"], {"episodes": "data/*"}
    with pytest.raises(tb.SchemaError, match=f"demos.hdf5.*in 'data/demo_{group}', .*{message}"):
        len(tb.HDF5Dataset(path, keys, **options))
    skipping = tb.HDF5Dataset(path, keys, on_error="skip", **options)
    kept = flat(one for number, one in enumerate(EPISODES) if number != group)
    assert flat(skipping) == flat(skipping.windows({"id": 0}).batch(5)) == kept


def test_a_cached_layout_needs_no_group_to_be_opened(tmp_path, monkeypatch):
    assert len(robomimic(tmp_path, EPISODES)) == 12
    monkeypatch.setattr(located, "_looked_up", None)
    keys = {"id": "id", "action": "action", "image": "image", "task": "@task"}
    assert listed(tb.HDF5Dataset(tmp_path, keys, episodes="data/demo_*")) == listed(EPISODES)


def test_groups_may_be_links_to_other_files_and_differ_in_storage(tmp_path):
    for number, dtype in enumerate(["<i4", ">i4"]):
        write_hdf5(
            tmp_path / f"{number}.h5",
            id=np.array([number, 7], dtype),
            name=np.array([b"a" * (number + 1)] * 2),
        )
    with h5py.File(tmp_path / "all.h5", "w") as root:
        root["e0"], root["e1"] = (h5py.ExternalLink(f"{number}.h5", "/") for number in range(2))
    for data in (
        tb.HDF5Dataset(tmp_path / "all.h5", episodes="e*"),
        tb.HDF5Dataset(f"{tmp_path}/?.h5", episodes="/"),
    ):
        assert listed(data) == [
            {"id": [0, 7], "name": [b"a"] * 2},
            {"id": [1, 7], "name": [b"aa"] * 2},
        ]
    (tmp_path / "1.h5").unlink()
    with pytest.raises(tb.CorruptDataError, match=r"in 'e1', it links to '/' in '1\.h5'"):
        len(tb.HDF5Dataset(tmp_path / "all.h5", episodes="e*"))


@pytest.mark.parametrize("storage", STORAGES)
def test_patches_equal_h5py(tmp_path, storage):
    volumes = [volume(9, 10, 11), volume(5, 4, 13, dtype=">f4")]
    for number, one in enumerate(volumes):
        write_hdf5(tmp_path / f"{number}.h5", STORAGES[storage], x=one, y=(one % 3).astype("u1"))
    for patch, stride in [((4, 4, 6), None), ((5, 3, 7), (2, 5, 3)), ((1, 1, 1), 4)]:
        data = tb.HDF5Dataset(tmp_path, patch=patch, stride=stride)
        steps, expected = np.broadcast_to(stride or patch, 3), []
        for number, one in enumerate(volumes):
            for origin in itertools.product(
                *map(range, [0] * 3, np.add(one.shape, 1) - patch, steps)
            ):
                own = one[tuple(map(slice, origin, np.add(origin, patch)))]
                expected.append({"x": own, "y": own % 3, "origin": origin, "volume_index": number})
        assert len(data) == len(expected) and unbatched(data.batch(5)) == listed(expected)
        assert listed([data.indexed()[-1]]) == listed(expected[-1:])


@pytest.mark.parametrize("seed", range(25))
def test_any_box_of_any_array_equals_numpy(tmp_path, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 3, 8, 40]) for _ in range(draw.randint(1, 4))]
    shape[-1] *= draw.choice([1, 1, 60]) if np.prod(shape) < 20_000 else 1
    array = volume(*shape, dtype=draw.choice(["u1", "i2", "f8", "c16"]))
    chunks = {"chunks": tuple(draw.randint(-(-n // 4), n) for n in shape)}
    path = write_hdf5(
        tmp_path / "a.h5", draw.choice([None, chunks, chunks | {"compression": 1}]), x=array
    )
    patch = [draw.randint(1, n) for n in shape[: draw.randint(1, len(shape))]]
    batch = next(iter(tb.HDF5Dataset(path, patch=patch, stride=1).shuffle().batch(6)))
    for ours, origin in zip(batch["x"], batch["origin"].numpy(), strict=True):
        assert same_bits(ours, array[tuple(map(slice, origin, origin + patch))])


def test_patches_of_groups_with_channels_and_attributes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        for number in (1, 2):
            root[f"scan{number}/x"] = volume(2 * number, 4, 3)
            root[f"scan{number}"].attrs["n"] = number
    keys = {"x": tb.HDF5Field("x", index=(slice(2, None), 1)), "n": "@n"}
    data = tb.HDF5Dataset(tmp_path, keys, episodes="scan*", patch=(2, 2))
    assert [(one["n"], one["origin"], one["x"]) for one in listed(data)] == [
        (n, [top, 0], volume(4, 4, 3)[top : top + 2, 2:, 1].tolist())
        for n, top in [(1, 0), (2, 0), (2, 2)]
    ]


def test_a_volume_that_is_too_small_or_unlike_its_mask_is_named(tmp_path):
    files = [write_hdf5(tmp_path / f"{n}.h5", x=volume(4, n), y=volume(4, 6)) for n in (6, 3)]
    with pytest.raises(
        tb.SchemaError, match=r'3.h5, field .x.: it is \[4, 3\], too small.*short="skip"'
    ):
        len(tb.HDF5Dataset(files, "x", patch=(4, 4), on_error="skip"))
    assert len(tb.HDF5Dataset(files, "x", patch=(4, 4), short="skip")) == 1
    with pytest.raises(tb.SchemaError, match=r"3.h5, field 'y': the datasets differ"):
        len(tb.HDF5Dataset(files, patch=(2, 2)))
    with pytest.raises(
        ValueError, match="split cannot place clips, patches or windows that overlap"
    ):
        tb.HDF5Dataset(files[0], patch=(2, 2), stride=1).split([0.5, 0.5])


def test_a_patch_or_slice_reads_little_more_than_it_gives(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", x=volume(8, 64, 2048))
    patches = tb.HDF5Dataset(path, patch=(4, 8, 16)).indexed()
    slices = tb.HDF5Dataset(path, tb.HDF5Field("x", index=slice(5, 7))).indexed()
    for rows, size in ((patches, 4 * 8 * 16 * 4), (slices, 2 * 2048 * 4)):
        rows[0]
        assert size <= bytes_read(lambda rows=rows: rows[3]) < size + 1000


def test_chunks_are_inflated_once_while_they_fit_a_bounded_cache(tmp_path, monkeypatch):
    inflated, inflate = [], slabs.inflated_to
    monkeypatch.setattr(slabs, "inflated_to", lambda *given: inflated.append(1) or inflate(*given))
    path = write_hdf5(tmp_path / "a.h5", {"chunks": (8, 8), "compression": 1}, x=volume(64, 64))
    data = tb.HDF5Dataset(path, patch=(16, 16), stride=4).shuffle().batch(8)
    assert len([*data.take(1).options(read_ahead=1)]) == 1 and len(inflated) < 64
    for room, is_enough in ((2**20, True), (2**13, False)):
        monkeypatch.setattr(boxes, "CACHED_BYTES", room)
        inflated.clear()
        assert len([*data]) == 22 and (len(inflated) == 64) == is_enough


@pytest.mark.parametrize("storage", ["gzip", "checksums"])
def test_a_damaged_chunk_is_named_or_skipped(tmp_path, storage):
    path = write_hdf5(tmp_path / "a.h5", STORAGES[storage], x=volume(6, 8, 10))
    with h5py.File(path) as root:
        chunk = root["x"].id.get_chunk_info_by_coord((3, 0, 5))
    with open(path, "r+b") as file:
        file.seek(chunk.byte_offset + 9)
        file.write(b"\xff\x00\xff")
    with pytest.raises(tb.CorruptDataError, match=r"record 5, field 'x': a chunk is damaged"):
        [*tb.HDF5Dataset(path, patch=(3, 4, 5)).batch(4)]
    assert len([*iter(tb.HDF5Dataset(path, patch=(3, 4, 5), on_error="skip"))]) == 7


@pytest.mark.parametrize("storage", ["contiguous", "chunks", "shuffled", "lzf"])
def test_an_index_equals_numpy(tmp_path, storage):
    array = volume(5, 7, 9)
    path = write_hdf5(tmp_path / "a.h5", STORAGES[storage], x=array)
    s = np.s_
    for index in (
        2,
        s[1:4],
        s[-1, 2:],
        s[..., 3],
        s[::3, ::-2],
        s[[5, 0, 5]],
        s[1:, [8, 2]],
        s[0, 0],
        ...,
    ):
        expected = array[:, *index] if isinstance(index, tuple) else array[:, index]
        data = tb.HDF5Dataset(path, tb.HDF5Field("x", index=index))
        assert same_bits(next(iter(data.batch(5)))["x"], expected), index
        windows = tb.HDF5Dataset(path, tb.HDF5Field("x", index=index), window=2, stride=3)
        assert same_bits(next(iter(windows.batch(2)))["x"], [expected[:2], expected[3:]]), index
        (whole,) = tb.HDF5Dataset(path, tb.HDF5Field("x", index=index), episodes="/")
        assert same_bits(whole["x"], expected), index


@pytest.mark.parametrize("storage", ["contiguous", "chunks", "gzip", "lzf"])
def test_remote_files_give_the_same(tmp_path, storage):
    write_hdf5(tmp_path / "a.h5", STORAGES[storage], x=volume(9, 10, 11))
    with Web() as web:
        for options in ({"patch": (4, 5)}, {"episodes": "/"}):
            remote = tb.HDF5Dataset(
                web.publish(tmp_path) + "a.h5", storage_options=web.options, **options
            )
            local = listed(tb.HDF5Dataset(tmp_path, **options))
            assert listed(remote) == local and sorted(map(str, listed(remote.shuffle()))) == sorted(
                map(str, local)
            )


def test_slices_that_differ_between_files(tmp_path):
    volumes = [volume(*shape, dtype="c8") for shape in [(3, 4, 5, 6), (2, 4, 5, 8), (3, 6, 5, 6)]]
    files = [write_hdf5(tmp_path / f"{n}.h5", kspace=one) for n, one in enumerate(volumes)]
    slices = [row for one in volumes for row in one]
    with pytest.raises(
        tb.SchemaError, match=r"1.h5.*tb.HDF5Field\('kspace', shape=\(4, 5, None\)\)"
    ):
        [*iter(tb.HDF5Dataset(files))]
    with pytest.raises(tb.SchemaError, match=r"2.h5.*does not allow that"):
        [*tb.HDF5Dataset(files, tb.HDF5Field("kspace", shape=(4, 5, None)))]
    data = tb.HDF5Dataset(files, tb.HDF5Field("kspace", shape=(None, 5, None)))
    assert all(map(same_bits, (one["kspace"] for one in data), slices)) and len(data) == 8
    with pytest.raises(tb.SchemaError, match="cannot batch shapes"):
        [*data.batch(4)]
    for cropped in (
        tb.HDF5Dataset(files).map(lambda one: {"kspace": one["kspace"][:4, :, -6:]}),
        tb.HDF5Dataset(
            files, tb.HDF5Field("kspace", index=np.s_[:4, :, -6:], shape=(None, 5, None))
        ),
        tb.HDF5Dataset(files, tb.HDF5Field("kspace", index=np.s_[:4, :, -6:])),
    ):
        assert same_bits(
            next(iter(cropped.batch(8)))["kspace"], [one[:4, :, -6:] for one in slices]
        )
    coils = tb.HDF5Dataset(files[::2], tb.HDF5Field("kspace", shape=(None, 5, 6)))
    assert [one["kspace"].lengths.tolist() for one in coils.batch(2)] == [[4, 4], [4, 6], [6, 6]]


def test_rows_of_jpeg_in_any_container(tmp_path):
    images = [encoded(photo(16, 24, seed=n), "JPEG") for n in range(3)]
    with h5py.File(path := tmp_path / "a.h5", "w") as root:
        root["padded"] = [[*one.ljust(2000, b"\0")] for one in images]
        root["padded"] = root.pop("padded")[()].astype("u1")
        root["strings"] = np.array(images)
        lists = root.create_dataset("lists", (3,), h5py.vlen_dtype("u1"))
        for row, one in enumerate(images):
            lists[row] = np.frombuffer(one, "u1")
    expected = tb.from_generator(lambda _: ({"x": one} for one in images)).transform({"x": []})
    for name in ("padded", "strings", "lists"):
        data = tb.HDF5Dataset(path, {"x": tb.HDF5Field(name, feature=tb.Image())})
        assert torch.equal(next(iter(data.batch(3)))["x"], next(iter(expected.batch(3)))["x"])
    for raw in (
        tb.HDF5Dataset(path, "padded", window=2),
        tb.HDF5Dataset(path, "padded"),
        tb.HDF5Dataset(path, "padded", episodes="/"),
    ):
        with pytest.raises(tb.SchemaError, match=r"feature=tb.Image\(\)"):
            next(iter(raw.transform({"padded": [tb.vision.Resize((4, 4))]})))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"keys": tb.HDF5Field("x", index=(0, 0, 0))}, "too few for the index"),
        (lambda: {"keys": tb.HDF5Field("x", index=9)}, "out of range"),
        (lambda: {"keys": tb.HDF5Field("x", index=slice(9, None))}, "leaves nothing"),
        (lambda: {"keys": tb.HDF5Field("x", index="a")}, "index has slices"),
        (lambda: {"keys": tb.HDF5Field("x", shape=(None,))}, r"is \[3, 4\]"),
        (lambda: {"keys": tb.HDF5Field("x", feature=tb.Image())}, "decodes bytes"),
        (lambda: {"keys": tb.HDF5Field("x", feature=tb.Int())}, "decodes one row's bytes"),
        (lambda: {"keys": ["x", tb.HDF5Field("x", index=0)]}, "given twice"),
        (lambda: {"patch": (1, 1, 1, 1)}, "too few"),
        (lambda: {"patch": 2}, "a size for each leading axis"),
        (lambda: {"patch": (2, 2), "stride": (1,)}, "one for each"),
        (lambda: {"episodes": "/", "window": 2}, r"use \.windows"),
        (lambda: {"episodes": []}, "episodes is a pattern"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, make, message):
    write_hdf5(tmp_path / "a.h5", x=volume(2, 3, 4))
    with pytest.raises((TypeError, ValueError), match=message):
        tb.HDF5Dataset(tmp_path, **make())


def test_the_corpus_episode_equals_h5py(corpus):
    path = corpus / "hdf5/robonet/stanford_fetch_traj464.hdf5"
    data = tb.HDF5Dataset(path, ["env/state"], episodes="/").windows(
        {"env/state": [0, 1]}, pad=None
    )
    with h5py.File(path) as root:
        state = root["env/state"][()]
    assert same_bits(next(iter(data.batch(999)))["env/state"], np.stack([state[:-1], state[1:]], 1))
