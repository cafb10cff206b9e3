"""select, split, sample, concatenate and zip."""

import pickle
from collections import Counter
from itertools import islice
from multiprocessing import reduction

import numpy as np
import pytest
import torch
from formats import FORMATS, IDS
from helpers import (
    ID,
    Arrays,
    chained,
    encoded,
    flat,
    loader,
    moving,
    numbered,
    photo,
    read_as,
    write_hdf5,
    write_ids,
    write_video,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import tfbridge as tb
from tfbridge.ipc import shared
from tfbridge.order import partition
from tfbridge.vision import Resize


def span(start, stop, name="id"):
    return tb.Dataset(Arrays(**{name: np.arange(start, stop)}))


@pytest.mark.parametrize("name", FORMATS)
def test_every_source_splits_for_any_readers_and_epochs(tmp_path, name):
    parts = FORMATS[name](tmp_path).split([8, 4], seed=3)
    chosen = [flat(part) for part in parts]
    assert sorted(chained(chosen)) == IDS
    for part, ids in zip(parts, chosen, strict=True):
        data = part.shuffle(3).batch(2)
        assert ids == sorted(ids)
        assert len(data.shard(rank=0, world_size=2)) == len(ids) // 4
        shares = [flat(read_as(data, rank, 2, 2, epoch=5)) for rank in (0, 1)]
        assert sorted(chained(shares)) == ids


def test_a_seeds_parts_never_change():
    data = tb.Dataset(Arrays(id=np.arange(20), label=np.arange(20) % 2, group=np.arange(20) // 2))
    options = [{}, {"seed": 1}, {"stratify": "label"}, {"group": "group"}]
    assert [flat(data.split([0.8, 0.2], **one)[1]) for one in options] == [
        [6, 10, 12, 14],
        [7, 9, 12, 14],
        [5, 6, 12, 19],
        [4, 5, 14, 15],
    ]


@settings(max_examples=60)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=9), st.integers(0, 9))
def test_a_stratified_split_has_exact_sizes_and_near_proportions(counts, seed):
    classes, shares = np.arange(len(counts)).repeat(counts), np.array([0.7, 0.2, 0.1])
    sizes = partition.apportioned(shares, len(classes))
    owners = partition.by_rows(sizes.tolist(), classes, seed)
    assert np.bincount(owners, minlength=3).tolist() == sizes.tolist()
    for part, size in enumerate(sizes):
        own = np.bincount(classes[owners == part], minlength=len(counts))
        assert np.abs(own - np.array(counts) * size / len(classes)).max() < 2


@pytest.mark.parametrize("stratify", [None, "label"])
def test_groups_stay_together_and_rare_classes_reach_each_part(tmp_path, stratify):
    rng = np.random.default_rng(0)
    patients = np.arange(300).repeat(rng.integers(1, 9, 300))
    labels = (patients % 15 == 0) * rng.integers(0, 2, len(patients))
    with tb.TFRecordWriter(tmp_path / "a@3", compression="gzip") as writer:
        for patient, label in zip(patients, labels, strict=True):
            writer.write({"patient": f"p{patient}", "label": label})
    data = tb.TFRecordDataset(writer.files)
    parts = data.split([0.6, 0.2, 0.2], group="patient", stratify=stratify)
    names = [set(part.column("patient")) for part in parts]
    assert sum(map(len, names)) == 300
    for part, share in zip(parts, [0.6, 0.2, 0.2], strict=True):
        assert abs(part.count() - share * len(labels)) <= 8
        assert not stratify or abs(part.column("label").sum() - share * labels.sum()) <= 4


@pytest.mark.parametrize("seed", range(10))
def test_groups_that_all_have_the_rare_class_still_give_the_right_sizes(seed):
    rng, groups = np.random.default_rng(seed), np.arange(100).repeat(50)
    labels = (rng.random(5000) < rng.random(100)[groups] / 2).astype(np.int64)
    owners = partition.by_groups([0.8, 0.1, 0.1], labels, groups, seed)
    assert np.bincount(owners).tolist() == [4000, 500, 500]
    assert np.ptp(np.bincount(owners, labels) / np.bincount(owners)) < 0.07  # one group's worth


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_record_that_comes_twice_is_never_split(tmp_path, compression):
    data = numbered(tmp_path, [8, 12], compression)
    listed_twice = tb.TFRecordDataset(data.files * 2, ID)
    for doubled in (data + data.select(slice(3)), data.map(dict) + data.skip(19), listed_twice):
        with pytest.raises(ValueError, match="a record more than once"):
            doubled.split([0.5, 0.5])
    first, second = data.split([0.5, 0.5])
    assert sorted(chained(map(flat, (second + first).split([0.5, 0.5])))) == [*range(20)]


def test_windows_that_overlap_are_split_only_in_groups(tmp_path):
    for n in range(4):
        write_hdf5(tmp_path / f"{n}.h5", id=np.arange(8) + 8 * n, episode=np.full(8, n))
    windows = tb.HDF5Dataset(tmp_path, window=4, stride=1)
    with pytest.raises(ValueError, match=r"windows that overlap.*group="):
        windows.split([0.5, 0.5])
    apart = tb.HDF5Dataset(tmp_path, window=4, stride=4)
    for first, second in (windows.split([0.5, 0.5], group="episode"), apart.split([0.5, 0.5])):
        assert sorted([*set(flat(first)), *set(flat(second))]) == [*range(32)]


def test_labels_and_types_must_mean_the_same_in_a_concatenation(tmp_path):
    (file := tmp_path / "a.png").write_bytes(encoded(photo(2, 2), "PNG"))

    def both(**options):
        pets, wild = (["cat", "dog"], ["dog", "fox"])
        return tb.concatenate(
            [tb.ImageDataset([file] * 2, labels=own, **options) for own in (pets, wild)]
        )

    with pytest.raises(ValueError, match=r"classes of 'label' differently.*classes="):
        both()
    assert both(classes=["cat", "dog", "fox"]).column("label").tolist() == [0, 1, 1, 2]
    files = write_ids(tmp_path, [2])
    with pytest.raises(ValueError, match="int64 and uint8 values of 'id'"):
        tb.TFRecordDataset(files, ID) + tb.TFRecordDataset(files, {"id": tb.Int(dtype="uint8")})
    unsigned = tb.from_generator(lambda shard: [{"id": np.uint64(1)}]).cache(version="unsigned")
    with pytest.raises(ValueError, match=r"int64\[\] and uint64"):
        (span(0, 2) + unsigned).column("id")


@pytest.mark.parametrize("join", [tb.concatenate, lambda both: tb.mix(both, stop="all")])
def test_inputs_that_are_alike_draw_differently(tmp_path, join):
    write_video(tmp_path / "a.mp4", moving(60, 16, 16))
    clips = tb.VideoDataset([tmp_path / "a.mp4"] * 6, frames=1)
    for data, field in ((clips, "frame_indices"), (span(0, 99).sample(np.ones(99), 6), "id")):
        alone = flat(read_as(data), field)
        assert sorted(flat(read_as(join([data, data])), field)) != sorted(alone * 2)
    pairs = tb.zip({"a": clips, "b": clips})
    assert any(one["a"]["frame_indices"] != one["b"]["frame_indices"] for one in pairs)


def test_select_gives_those_rows(tmp_path):
    data, ids = numbered(tmp_path, [5, 0, 7]), np.arange(12)
    for rows in ([7, -1, 7, 0], slice(None, None, -3), slice(2, 9), ids % 3 == 0, [], range(3)):
        assert flat(data.select(rows)) == ids[rows].tolist()
    assert flat(data.select(torch.tensor([4, 2])).select([1])) == [2]
    drawn = data.select([3] * 9).random_map(lambda _, rng: {"id": rng.integers(2**60)})
    assert len(set(flat(drawn.repeat(2)))) == 18


def test_sample_follows_its_weights_and_draws_anew():
    data = span(0, 4).sample([1, 0, 3, 4], 8000).batch(500)
    first, second = flat(data), flat(data)
    assert first != second
    np.testing.assert_allclose(np.bincount(first) / 1000, [1, 0, 3, 4], rtol=0.1)
    one = span(0, 4).sample(torch.tensor([1.0, 0, 3, 4]), 1, replacement=False).repeat(1600)
    np.testing.assert_allclose(np.bincount(flat(one.batch(800))) / 200, [1, 0, 3, 4], rtol=0.2)
    assert sorted(flat(span(0, 4).sample([1, 0, 3, 4], replacement=False))) == [0, 2, 3]
    drawn = span(0, 1).sample([1], 9).random_map(lambda _, rng: {"id": rng.integers(2**60)})
    assert len(set(flat(drawn))) == 9


CHAINS = {
    "select": lambda data, seed=0: data.select([*range(39, seed, -1), 5]).shuffle(),
    "split": lambda data, seed=0: data.split([36, 4], seed=seed)[0].shuffle(),
    "sample": lambda data, seed=0: data.sample(np.arange(40) + seed),
    "concatenate": lambda data, seed=0: (data + data.take(9 + seed)).shuffle(6),
    "zip": lambda data, seed=0: tb.zip([data, span(0, 40, "n")]).shuffle(seed=seed),
    "cache": lambda data, seed=0: data.filter(bool).cache(version=seed).shuffle(),
}


@pytest.mark.parametrize("name", CHAINS)
def test_it_resumes_at_another_world_size_and_only_with_the_same_rows(tmp_path, name):
    data = numbered(tmp_path, [15, 25])
    whole = flat(CHAINS[name](data).batch(6))
    first = tb.Loader(CHAINS[name](data).shard(rank=1, world_size=2).batch(3))
    flat(islice(first, 2))
    state, shares = first.state_dict(), []
    for rank in range(3):
        resumed = tb.Loader(CHAINS[name](data).shard(rank=rank, world_size=3).batch(2))
        resumed.load_state_dict(state)
        shares.append([batch["id"].tolist() for batch in resumed])
    assert chained(chained(zip(*shares, strict=True))) == whole[12:]
    with pytest.raises(tb.Error, match="cannot resume"):
        tb.Loader(CHAINS[name](data, 1).batch(3)).load_state_dict(state)


@pytest.mark.parametrize("name", ["select", "split", "zip"])
def test_a_file_that_changes_after_the_choice_is_an_error(tmp_path, name):
    data = CHAINS[name](numbered(tmp_path, [15, 25]))
    write_ids(tmp_path, [15, 26])
    with pytest.raises(tb.CorruptDataError, match="make the dataset again"):
        flat(data)


def test_a_spawned_worker_maps_a_selection(monkeypatch):
    data = span(0, 50_000).select(np.arange(50_000)[::-1]).take(6).batch(3)
    assert flat(loader(data, 1, multiprocessing_context="spawn")) == [*range(49_999, 49_993, -1)]
    rows = shared.SharedArray(np.arange(50_000))
    assert len(pickle.dumps(rows)) > 400_000
    monkeypatch.setattr(shared, "is_spawning", lambda: True)
    assert len(sent := reduction.ForkingPickler.dumps(rows)) < 1000
    assert pickle.loads(sent).values.tolist() == rows.values.tolist() == [*range(50_000)]


def test_adding_concatenates_unless_one_is_batched_or_foreign():
    total = sum((span(n, n + 2) for n in range(2, 400, 2)), span(0, 2))
    assert (type(total), len(total), flat(total.batch(64))) == (tb.Dataset, 400, [*range(400)])
    assert isinstance(span(0, 2).batch(1) + span(0, 2).batch(1), torch.utils.data.ChainDataset)


@pytest.mark.parametrize("buffer", [None, 10])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_shuffle_mixes_concatenated_streams(tmp_path, monkeypatch, buffer, ranks):
    monkeypatch.setattr(tb.stages.shuffle, "SHUFFLE_BYTES", 2000)
    data = (numbered(tmp_path, [200, 200], "gzip") + span(400, 800)).shuffle(buffer).batch(10)
    shares = [flat(read_as(data, rank, ranks)) for rank in range(ranks)]
    assert sorted(chained(shares)) == [*range(800)]
    assert all(25 < sum(n < 400 for n in share[:100]) < 75 for share in shares)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_take_of_concatenated_streams_is_the_same_for_any_ranks(tmp_path, ranks):
    data = (numbered(tmp_path, [10, 10], "gzip") + span(20, 40)).skip(14).take(12).shuffle()
    assert sorted(chained(flat(read_as(data, rank, ranks)) for rank in range(ranks))) == [
        *range(14, 26)
    ]


@pytest.mark.parametrize(
    "other",
    [
        lambda data: data,
        lambda data: tb.mix([data, span(50, 60)], stop="first"),
        lambda data: data.repeat(2).skip(3).take(9).select([8, 0, 4, 4, 1, 2]),
        lambda data: tb.zip([data.repeat(2).take(13)]),
    ],
)
@pytest.mark.parametrize("cut", [lambda data: data, lambda data: data.skip(3).take(9)])
def test_what_can_seek_joins_a_stream_for_any_readers(tmp_path, other, cut):
    (tmp_path / "packed").mkdir()
    data = cut(other(numbered(tmp_path, [4, 6])) + numbered(tmp_path / "packed", [5, 4], "gzip"))
    ids = flat(read_as(data))
    assert data.column("id").tolist() == ids
    for ranks, workers in ((1, 1), (2, 2)):
        shares = [flat(read_as(data.shuffle(3).batch(2), n, ranks, workers)) for n in range(ranks)]
        assert sorted(chained(shares)) == sorted(ids)


@pytest.fixture
def pictures(tmp_path):
    with tb.TFRecordWriter(tmp_path / "pictures") as writer:
        for n in range(8):
            writer.write({"image": b"cut" if n == 5 else encoded(photo(3 + n, 4), "PNG")})
    return lambda **options: tb.TFRecordDataset(writer.files, {"image": tb.Image()}, **options)


@pytest.mark.parametrize("change", [lambda data: data, lambda data: data.map(dict)])
def test_zip_joins_rows_and_blames_the_right_file(pictures, change):
    def chain(**options):
        joined = tb.zip([change(span(0, 8)), pictures(**options)])
        return joined.transform({"image": [Resize((2, 2))]}).batch(8)

    (batch,) = chain(on_error="skip")
    assert (batch["id"].tolist(), batch["image"].shape) == ([0, 1, 2, 3, 4, 6, 7], (7, 2, 2, 3))
    with pytest.raises(tb.CorruptDataError, match="pictures, record 5"):
        list(chain())


def test_zip_nests_a_dict_and_reads_only_the_input_that_is_needed(pictures):
    data = tb.zip({"a": span(0, 8), "b": span(8, 16), "c": pictures()})
    assert [*data.features] == ["a/id", "b/id", "c/image"]
    assert data.column("b/id").tolist() == [*range(8, 16)]
    kept = data.filter(lambda one: one["a"]["id"] > 5, fields=["a/id"])
    assert [(int(one["b"]["id"]), len(one["c"]["image"])) for one in kept] == [(14, 9), (15, 10)]
    assert Counter(part.count() for part in data.split([4, 4], stratify="a/id")) == {4: 2}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda data: data.split([0.5, 0.4]), "add up to 0.9"),
        (lambda data: data.split([5, 4]), "counts to the 10 examples"),
        (lambda data: data.split([1.2, -0.2]), "none negative"),
        (lambda data: data.split(0.2), r"such as \[0.9, 0.1\]"),
        (lambda data: data.split([0.99, 0.01]), "part 1 of the split would be empty"),
        (lambda data: data.shuffle().split([0.5, 0.5]), "split cannot follow shuffle"),
        (lambda data: data.repeat(2).split([0.5, 0.5]), "parts would share it"),
        (lambda data: data.select([1, 1]).split([1, 1]), "parts would share it"),
        (lambda data: data.filter(bool).split([0.5, 0.5]), r"after filter.*cache\(\).split"),
        (lambda data: data.map(dict).split([5, 5], group="id"), "changed by map"),
        (lambda data: data.random_map(max).select([0]), "cannot follow random_map"),
        (lambda data: data.select([10]), "row 10 is out of range for 10"),
        (lambda data: data.select([True]), "1 values for 10"),
        (lambda data: data.select(np.ones(10, np.uint8)), "mask or positions"),
        (lambda data: data.select([0.5]), "integer positions"),
        (lambda data: data.sample([1] * 9), "one weight for each of its 10"),
        (lambda data: data.sample([1] * 9 + [-1]), "row 9 has -1"),
        (lambda data: data.sample([np.nan] * 10), "finite"),
        (lambda data: data.sample([0] * 10), "above 0"),
        (lambda data: data.sample([1] * 10, 11, replacement=False), "from the 10"),
        (lambda data: data.sample([1] * 10).skip(1), "skip cannot follow sample.*split"),
        (lambda data: tb.zip([data, span(0, 9, "n")]), r"not \[10, 9\]"),
        (lambda data: tb.zip([data, data]), "has the field 'id'. Give a dict"),
        (lambda data: list(tb.zip([data, data.map(dict)])), "has the field 'id'"),
        (lambda data: data + span(0, 9, "n"), "same fields"),
        (lambda data: data.repeat() + data, "never be read"),
        (lambda data: tb.concatenate([]), "at least one"),
        (lambda data: tb.concatenate(data), "takes a list"),
        (lambda data: data[0], r"indexed\(\)\[row\]"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_chain_is_built(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake(span(0, 10))


@pytest.mark.parametrize(
    "use",
    [
        lambda data: data.select([2, 1]),
        lambda data: data.sample([0, 1, 1], replacement=False),
        lambda data: tb.zip([data]).skip(1),
        lambda data: [data.indexed()[n] for n in (1, 2)],
    ],
)
def test_what_needs_to_seek_names_cache_and_works_after_it(tmp_path, use):
    data = tb.TFRecordDataset(write_ids(tmp_path, [3], "gzip"), ID)
    with pytest.raises(ValueError, match=r"compressed or remote.*data.cache\(\)\."):
        use(data)
    assert sorted(flat(use(data.cache()))) == [1, 2]


@pytest.mark.parametrize("group", ["origin", "key", "index"])
def test_a_group_may_not_part_patches_that_overlap(tmp_path, group):
    files = [write_hdf5(tmp_path / f"{n}.h5", x=np.full((6, 6), n)) for n in range(4)]
    for listed in (files, files[::-1]):
        data = tb.HDF5Dataset(listed, patch=(4, 4), stride=2, with_key=True, with_index=True)
        with pytest.raises(ValueError, match=f"overlap by '{group}'.*group=\"volume_index\""):
            data.split([0.5, 0.5], group=group)
        assert data.column("volume_index").tolist() == np.arange(4).repeat(4).tolist()
        parts = data.split([0.5, 0.5], group="volume_index")
        first, second = ({int(one["x"][0, 0]) for one in part} for part in parts)
        assert len(first) == len(second) == 2 and not first & second


def test_a_group_may_not_part_an_episodes_windows(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", **{f"demo_{n}/x": np.arange(4) for n in range(4)})
    data = tb.HDF5Dataset(path, episodes="demo_*").windows({"x": [0, 1]})
    with pytest.raises(ValueError, match='group="episode_index"'):
        data.split([0.5, 0.5], group="step_index")


def test_segments_that_overlap_stay_in_one_part(tmp_path):
    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", moving(50))
    apart = [(name, start, start + 1) for name in "ab" for start in (0, 1)]
    assert len(tb.VideoDataset(tmp_path, segments=apart).split([0.5, 0.5])[0]) == 2
    data = tb.VideoDataset(tmp_path, segments=[*apart, ("a", 0.5, 0.9)])
    for group in (None, "index"):
        with pytest.raises(ValueError, match='group="video_index"'):
            data.split([0.5, 0.5], group=group)
    assert sorted(map(len, data.split([0.5, 0.5], group="video_index"))) == [2, 3]
