import os
import random
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch
from documents import loader_of, stopped
from episodes import (
    HELD,
    LENGTHS,
    PLANNED,
    ROUTES,
    aloha,
    episodes_of,
    flat_examples,
    listed,
    robomimic,
    sequence_examples,
    unbatched,
    windows_of,
    write_rlds,
)
from helpers import (
    Arrays,
    chained,
    encoded,
    entry,
    field,
    photo,
    varint,
    write_hdf5,
    write_payloads,
)
from servers import Web

import tfbridge as tb
from tfbridge.vision import RandomCrop, RandomFlip, png

EPISODES = episodes_of()
OFFSETS = {"id": 0, "action": range(4), "image": [-2, 0]}
ALL_IDS = chained(one["id"].tolist() for one in EPISODES)


def ids(items):
    return [value for item in iter(items) for value in item["id"].reshape(-1).tolist()]


@pytest.fixture
def decodes(monkeypatch):
    made, decode = [], png.Png.decode
    monkeypatch.setattr(png.Png, "decode", lambda *given: made.append(1) or decode(*given))
    return made


@pytest.mark.parametrize(("pad", "stride"), [("edge", 1), ("zero", 2), (None, 1), (None, 3)])
@pytest.mark.parametrize("route", ROUTES)
def test_windows_equal_plain_python(tmp_path, route, pad, stride):
    data = ROUTES[route](tmp_path, EPISODES).windows(OFFSETS, pad=pad, stride=stride)
    expected = [*windows_of(EPISODES, OFFSETS, pad, stride)]
    assert listed(data) == unbatched(data.batch(7)) == expected
    batch = next(iter(data.batch(3)))
    assert [batch[name].dtype for name in ("action", "image", "image_is_pad")] == [
        torch.float32,
        torch.uint8,
        torch.bool,
    ]
    if route in PLANNED:
        assert len(data) == len(expected) and listed([data.indexed()[-1]]) == expected[-1:]
    else:
        assert "len(): no" in data.explain()


@pytest.mark.parametrize("route", ROUTES)
def test_step_fields_that_are_not_named_are_left_out(tmp_path, route, decodes):
    data = ROUTES[route](tmp_path, EPISODES)
    [*iter(data.take(1))]  # which builds a cache
    decodes.clear()
    assert unbatched(data.windows({"id": -1}).batch(9)) == [*windows_of(EPISODES, {"id": -1})]
    assert not decodes


@pytest.mark.parametrize("remote", [False, True])
def test_rlds_steps_are_named_by_path(tmp_path, remote):
    with Web() as web:
        folder = write_rlds(tmp_path, EPISODES)
        data = (
            tb.TFDSDataset(web.publish(folder), storage_options=web.options)
            if remote
            else tb.TFDSDataset(folder)
        )
        windows = data.windows({"steps": [0, 1], "steps/id": 0})
        flat = [{**one.pop("steps"), **one} for one in iter(windows.batch(5))]
    assert unbatched(flat) == [*windows_of(EPISODES, {"id": 0, "action": [0, 1], "image": [0, 1]})]


@pytest.mark.parametrize("seed", range(30))
def test_a_shuffle_of_steps_keeps_every_promise(tmp_path, seed):
    draw = random.Random(seed)
    data = PLANNED[draw.choice([*PLANNED])](tmp_path, EPISODES)
    data = draw.choice(
        [data, data.shuffle(), tb.mix(data.split([3, 3])), tb.concatenate(data.split([2, 4]))]
    )
    data = data.windows(OFFSETS).shuffle(draw.choice([None, None, 5]), seed=seed)
    ranks, later = draw.sample([1, 2, 3], 2)

    def loaders(ranks, **options):
        (batches := data.batch(6 // ranks)).set_epoch(1)
        return [loader_of(batches, rank, ranks, **options) for rank in range(ranks)]

    shares = [[*iter(one)] for one in loaders(ranks, workers=2 * (seed % 10 == 0))]
    assert [*map(len, shares)] == [*map(len, loaders(ranks))] == [6] * ranks
    rows = sorted(unbatched(chained(shares)), key=lambda one: one["id"])
    for row in rows:  # a record that is in two inputs' files has a number in each
        row["episode_index"] %= len(EPISODES)
    assert rows == [*windows_of(EPISODES, OFFSETS)]
    _, state = stopped(loaders(ranks)[-1], 2)
    assert (
        ids(chained(zip(*loaders(later, state=state), strict=True)))[:12]
        == ids(chained(zip(*shares, strict=True)))[12:24]
    )


def test_shuffle_is_uniform_over_all_steps(tmp_path):
    data = robomimic(tmp_path, EPISODES).windows({"id": 0}).shuffle().take(1).repeat(960)
    counts = np.unique(ids(data.batch(960)), return_counts=True)[1]
    assert len(counts) == len(ALL_IDS) and ((counts - 30) ** 2 / 30).sum() < 60


@pytest.mark.parametrize("route", HELD)
def test_readers_that_cut_their_own_episodes_resume_anywhere(tmp_path, route, monkeypatch):
    monkeypatch.setattr("tfbridge.stages.windows.held._MOST_IN_A_LOT", 4)
    data = HELD[route](tmp_path, EPISODES).windows(OFFSETS).shuffle(6).repeat(2).batch(3)

    def own(rank, **options):
        data.set_epoch(0)
        return loader_of(data, rank, 2, even=False, **options)

    shares = [listed(own(rank)) for rank in range(2)]
    rows = sorted(unbatched(chained(shares)), key=lambda one: one["id"])
    assert rows[::2] == rows[1::2] == [*windows_of(EPISODES, OFFSETS)]
    for steps in range(1, len(shares[1]) + 1):
        begun, state = stopped(own(1), steps)
        assert listed(begun) + listed(own(1, state=state)) == shares[1]


def test_a_shuffle_after_held_windows_also_reorders_the_files(tmp_path):
    data = HELD["gzip"](tmp_path, EPISODES).windows({"id": 0}).shuffle(1)
    assert {ids(data)[0] for _ in range(8)} == {100, 400}


@pytest.mark.parametrize("route", ["robomimic", "feature lists", "gzip"])
def test_episodes_are_chosen_before_windows_and_keep_their_numbers(tmp_path, route):
    data, expected = ROUTES[route](tmp_path, EPISODES), [*windows_of(EPISODES, OFFSETS)]
    odd = [one for one in expected if one["task"]]
    assert listed(data.select(data.column("task") == 1).windows(OFFSETS)) == odd
    assert listed(data.filter(lambda one: one["task"] == 1, fields="task").windows(OFFSETS)) == odd
    parts = [listed(part.windows(OFFSETS)) for part in data.split([0.5, 0.5], stratify="task")]
    assert sorted(chained(parts), key=lambda one: one["id"]) == expected
    assert data.lengths("action").tolist() == LENGTHS


def test_windows_that_overlap_are_split_only_by_episode(tmp_path):
    data = robomimic(tmp_path, EPISODES).windows(OFFSETS)
    with pytest.raises(ValueError, match="Split the episodes"):
        data.split([0.5, 0.5])
    one, other = (
        {*part.column("episode_index").tolist()}
        for part in data.split([0.5, 0.5], group="episode_index")
    )
    assert not one & other and len(one | other) == 6
    assert data.column("task").sum() == sum(LENGTHS[1::2])


def test_robots_are_mixed_once_their_maps_agree(tmp_path):
    first = aloha(tmp_path, EPISODES).windows(OFFSETS).map(lambda one: {n: one[n] for n in OFFSETS})
    second = tb.TFDSDataset(write_rlds(tmp_path, EPISODES)).windows(
        {f"steps/{n}": own for n, own in OFFSETS.items()}
    )
    second = second.map(lambda one: {n: one["steps"][n] for n in OFFSETS})
    mixed = tb.mix([first.shuffle(), second.shuffle()]).batch(8)
    rows = sorted(unbatched(mixed), key=lambda one: one["id"])
    assert len(mixed) == 8
    assert (
        rows[::2]
        == rows[1::2]
        == [{n: one[n] for n in OFFSETS} for one in windows_of(EPISODES, OFFSETS)]
    )


@pytest.mark.parametrize("route", ["aloha", "feature lists", "gzip", "filtered"])
def test_an_image_is_decoded_once_in_a_batch_and_only_if_delivered(tmp_path, route, decodes):
    data = ROUTES[route](tmp_path, episodes_of([9] * 4)).windows({"image": [-2, -1, 0]})
    for one in (data, data.transform({"image": [RandomCrop((2, 2))]})):
        decodes.clear()
        assert len([*iter(one.take(9).batch(9))]) == 1 and len(decodes) == 9
    decodes.clear()
    assert len([*iter(data.shuffle().take(1))]) == 1 and len(decodes) <= 4


@pytest.mark.parametrize("route", ["robomimic", "aloha", "feature lists", "gzip"])
def test_a_history_shares_one_draw_and_each_step_has_its_own(tmp_path, route):
    episodes = episodes_of([12] * 4)
    data = ROUTES[route](tmp_path, episodes).windows({"image": [-1, 0]})
    pairs = zip(iter(data), iter(data.transform({"image": [RandomFlip()]})), strict=True)
    flips = []
    for plain, drawn in pairs:
        flips.append(torch.equal(drawn["image"], plain["image"].flip(2)))
        assert flips[-1] or torch.equal(drawn["image"], plain["image"])
    assert 0 < sum(flips[:12]) < 12


def bytes_read(action):
    before = psutil.Process().io_counters().read_chars
    action()
    return psutil.Process().io_counters().read_chars - before


def large_episodes():
    frames = np.random.default_rng(0).integers(256, size=(40, 64, 64, 3), dtype=np.uint8)
    return [{**one, "image": frames} for one in episodes_of([40] * 4)]


@pytest.mark.parametrize("route", ["robomimic", "feature lists", "rlds", "rows"])
def test_a_window_reads_only_its_own_bytes(tmp_path, route):
    episodes, name = large_episodes(), "steps/image" if route == "rlds" else "image"
    if route == "rlds":
        data = tb.TFDSDataset(write_rlds(tmp_path, episodes))
    elif route == "rows":
        data = tb.HDF5Dataset(
            write_hdf5(tmp_path / "a.h5", image=np.stack([one["image"] for one in episodes]))
        )
    else:
        data = ROUTES[route](tmp_path, episodes)
    rows = data.windows({name: [-1, 0]}).indexed()
    rows[[0, 45, 159]]
    assert 2 * 12_288 <= bytes_read(lambda: rows[57]) < 2 * 13_000


@pytest.mark.parametrize(
    "storage", [None, {"compression": "gzip", "chunks": (2, 3, 2)}, {"compression": "lzf"}]
)
def test_windows_along_a_stored_rows_own_axis(tmp_path, storage):
    episodes = episodes_of([7] * 5)
    with h5py.File(tmp_path / "runs.h5", "w") as root:
        root.create_dataset("action", data=[one["action"] for one in episodes], **storage or {})
        root["id"], root["image"], root["task"] = (
            [one[n] for one in episodes] for n in ("id", "image", "task")
        )
    data = tb.HDF5Dataset(tmp_path).windows({"action": [-1, 2]})
    expected = [*windows_of(episodes, {"action": [-1, 2]})]
    assert len(data) == 35 and unbatched(data.batch(8)) == expected


def test_any_source_and_a_zip_give_windows(tmp_path):
    episodes = episodes_of([4] * 3)
    arrays = tb.Dataset(
        Arrays(id=np.stack([one["id"] for one in episodes]), task=np.array([0, 1, 0]))
    )
    assert listed(arrays.windows({"id": [0, 1]})) == [*windows_of(episodes, {"id": [0, 1]})]
    actions = tb.HDF5Dataset(robomimic(tmp_path, episodes).files, "action", episodes="data/*")
    data = tb.zip([arrays, actions]).windows({"action": [0, 1]})
    assert len(data) == 12 and unbatched(data.batch(5)) == [
        *windows_of(episodes, {"action": [0, 1]})
    ]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_text_and_steps_of_different_sizes(tmp_path, compression):
    with tb.TFRecordWriter(path := tmp_path / "a.tfrecord", compression=compression) as writer:
        writer.write({"goal": [1, 2]}, sequences={"say": ["a", "b"], "seen": [[1], [2, 3]]})
    steps = {"say": tb.Text(), "seen": tb.Int((None,))}
    data = tb.TFRecordDataset(path, {"goal": tb.Int((None,))}, sequence_features=steps)
    (batch,) = iter(data.windows({"say": [-1, 0], "seen": [0, 1]}, pad="zero").batch(2))
    assert batch["say"] == [["", "a"], ["a", "b"]] and batch["goal"].tolist() == [[1, 2]] * 2
    assert batch["seen"].tolist() == [[[1], [2, 3]], [[2, 3], []]]


def test_numbers_that_are_not_packed_are_read_from_their_whole_record(tmp_path):
    unpacked = field(3, b"".join(b"\x08" + varint(n) for n in (7, 8, 9)))
    path = write_payloads(tmp_path / "a.tfrecord", [field(1, entry("id", unpacked)), b""])
    data = tb.TFRecordDataset(path, {"id": tb.Int((None,))}).windows({"id": [0, 1]})
    assert len(data) == 3 and ids(data.batch(2)) == [7, 8, 8, 9, 9, 9]


@pytest.mark.parametrize("route", ["robomimic", "flat", "gzip", "mapped"])
def test_an_episode_whose_fields_differ_in_length_is_named_or_skipped(tmp_path, route, caplog):
    episodes = episodes_of()
    episodes[2]["action"] = episodes[2]["action"][:-1]
    where = "in 'data/demo_2', " * (route in ("robomimic", "mapped"))
    message = f"record 2.*field 'action': {where}this has 8 steps and 'id' has 9"
    with pytest.raises(tb.SchemaError, match=message):
        ids(ROUTES[route](tmp_path, episodes).windows(OFFSETS).batch(4))
    (other := tmp_path / "other").mkdir()
    data = ROUTES[route](other, episodes, on_error="skip").windows(OFFSETS)
    assert ids(data) == ids(data.batch(4)) == [id for id in ALL_IDS if id // 100 != 3]
    assert "has 8 steps" in caplog.text


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_flipped_bit_is_found_before_or_after_indexing(tmp_path, monkeypatch, is_indexed):
    monkeypatch.setattr(
        "tfbridge.storage.files.Stamp.of",
        lambda s: tb.storage.files.Stamp(s.st_size, s.st_mtime_ns, 0),
    )
    data = flat_examples(tmp_path, EPISODES)
    if is_indexed:
        len(data.windows(OFFSETS))
    path, status = Path(data.files[0]), os.stat(data.files[0])
    content = bytearray(path.read_bytes())
    content[content.index(np.float32(-303).tobytes())] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(tb.CorruptDataError, match=r"record 2.*checksum"):
        ids(data.windows(OFFSETS).batch(4))
    features = data.features
    skipping = ids(tb.TFRecordDataset(path, features, on_error="skip").windows(OFFSETS).batch(4))
    assert {*ALL_IDS} - {*range(300, 309)} <= {*skipping} and 303 not in skipping


def test_a_held_buffer_is_bounded_in_bytes_of_encoded_frames(tmp_path, monkeypatch):
    monkeypatch.setattr("tfbridge.stages.shuffle.SHUFFLE_BYTES", 100_000)
    frames = [encoded(photo(64, 64, seed=n), "JPEG") for n in range(8)]
    with tb.TFRecordWriter(path := tmp_path / "a.gz", compression="gzip") as writer:
        writer.write({}, sequences={"id": range(400), "image": frames * 50})
    data = tb.TFRecordDataset(path, sequence_features={"id": tb.Int(), "image": tb.Image()})
    order = ids(data.windows({"id": 0, "image": [-1, 0]}).shuffle())
    ahead, fitting = max(id - at for at, id in enumerate(order)), 100_000 / (2 * len(frames[0]))
    assert sorted(order) == list(range(400)) and fitting / 2 < ahead < fitting


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        (["id"], {}, "offsets of each field"),
        ({"ids": 0}, {}, "windows names the field 'ids'"),
        ({"id": []}, {}, "between 1 and"),
        ({"id": range(10**12)}, {}, "between 1 and"),
        ({"id": [0.5]}, {}, "must be an integer"),
        ({"id": 0}, {"pad": "wrap"}, "pad must be one of"),
        ({"id": 0}, {"stride": 0}, "stride must be at least 1"),
        ({"task": 0}, {}, "no length|no time axis"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, offsets, options, message):
    with pytest.raises((TypeError, ValueError, tb.SchemaError), match=message):
        next(iter(sequence_examples(tmp_path, EPISODES).windows(offsets, **options)))


def test_encoded_frames_cannot_be_zeros_and_names_must_be_free(tmp_path):
    data = tb.TFDSDataset(write_rlds(tmp_path, EPISODES), decode_images=False)
    with pytest.raises(ValueError, match='pad="edge"'):
        next(iter(data.windows({"steps/image": [-1, 0]}, pad="zero")))
    assert len(next(iter(data.windows({"steps/image": [-1, 0]})))["steps"]["image"]) == 2
    clashing = tb.from_generator(lambda _: [{"id": [1, 2], "step_index": 7}])
    with pytest.raises(ValueError, match="adds 'step_index'"):
        next(iter(clashing.windows({"id": 0})))


def test_the_corpus_rlds_equals_tensorflow_datasets(corpus, tf):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    folder = corpus / "tfds/bridge_dataset/1.0.0"
    config = tfds.ReadConfig(interleave_cycle_length=1)
    theirs = tfds.builder_from_directory(folder).as_dataset(split="train", read_config=config)
    theirs = [[*episode["steps"].as_numpy_iterator()] for episode in theirs]
    data = tb.TFDSDataset(folder).windows({"steps": [-1, 0, 2]})
    assert len(data) == sum(map(len, theirs))
    for window in data.shuffle().take(12):
        steps, step = theirs[window["episode_index"]], int(window["step_index"])
        assert "file_path" in window["episode_metadata"]
        for place, offset in enumerate([-1, 0, 2]):
            one = steps[min(max(step + offset, 0), len(steps) - 1)]
            for ours, expected in (
                (window["steps"], one),
                (window["steps"]["observation"], one["observation"]),
            ):
                for name, value in expected.items():
                    if not isinstance(value, dict):
                        own = ours[name][place]
                        assert np.array_equal(
                            own.encode() if isinstance(own, str) else own, value
                        ), name


def with_goals(folder, lengths):
    with h5py.File(folder / "goals.h5", "w") as root:
        for number, length in enumerate(lengths):
            root[f"{number}/action"], root[f"{number}/state"] = np.zeros((2, length))
            root[f"{number}/goal"] = np.arange(3)
            vlen = root.create_dataset(f"{number}/words", (length,), h5py.vlen_dtype(np.int32))
            for step in range(length):
                vlen[step] = [7] * (step + 1)
    keys = ["action", "state", "words", tb.HDF5Field("goal", shape=(3,))]
    return tb.HDF5Dataset(folder / "goals.h5", keys, episodes="*")


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_field_keeps_its_kind_through_a_map(tmp_path, is_cached):
    def add(one):
        return {"action": one["action"][1:], "state": one["state"], "goal": one["goal"]} | added

    added = {"tokens": torch.arange(4)}
    data = with_goals(tmp_path, [4, 5, 6]).map(add)
    windows = (data.cache(version="1") if is_cached else data).windows({"action": 0})
    assert [one.keys() & {"goal", "state", "tokens"} for one in windows] == [
        {"goal", "tokens"}
    ] * 12


def test_a_field_that_may_have_steps_is_refused_until_it_is_named(tmp_path):
    data = with_goals(tmp_path, [4, 5]).map(lambda one: one | {"tokens": torch.arange(4)})
    with pytest.raises(ValueError, match="add 'tokens': None"):
        list(data.windows({"action": 0}))
    assert [len(one["tokens"]) for one in data.windows({"action": 0, "tokens": None})] == [4] * 9
    with pytest.raises(tb.SchemaError, match=r"each field of this dict named: \['obs/action'"):
        list(data.map(lambda one: {"obs": one}).windows({"obs": 0}))


def test_a_field_as_long_as_a_trajectory_can_be_repeated(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root["u"], root["params"] = np.zeros((4, 3, 5)), np.arange(12).reshape(4, 3)
    windows = tb.HDF5Dataset(tmp_path / "a.h5").windows({"u": [0, 1], "params": None})
    assert [one["params"].tolist() for one in windows][3:6] == [[3, 4, 5]] * 3


@pytest.mark.parametrize("route", [lambda data: data, lambda data: data.map(dict)])
def test_a_padded_step_of_varying_length_is_empty(tmp_path, route):
    windows = route(with_goals(tmp_path, [2])).windows({"words": [-1, 0]}, pad="zero")
    assert [[step.tolist() for step in one["words"]] for one in windows] == [
        [[], [7]],
        [[7], [7, 7]],
    ]
