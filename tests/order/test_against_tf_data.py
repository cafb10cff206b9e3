"""Our order, against real tf.data on the same files."""

import pytest
from helpers import ID, flat, items, loader, numbered, read_as, write_ids
from hypothesis import given, settings
from hypothesis import strategies as st

import tfbridge as tb

COMPRESSIONS = st.sampled_from([None, "gzip"])
SIZES = st.lists(st.integers(0, 25), min_size=1, max_size=6)
SEEDS = st.one_of(st.integers(0, 9), st.integers(-(2**40), 2**40))


def reference(tf, names, compression=None, cycle=1, block=1):
    def read(name):
        return tf.data.TFRecordDataset(name, (compression or "").upper())

    if isinstance(names, list):
        names = tf.data.Dataset.from_tensor_slices(names)
    spec = {"id": tf.io.FixedLenFeature((), tf.int64)}
    records = names.interleave(read, cycle_length=cycle, block_length=block)
    return records.map(lambda record: tf.io.parse_single_example(record, spec)["id"])


def values(dataset):
    return [value.tolist() for value in dataset.as_numpy_iterator()]


@settings(max_examples=40)
@given(SIZES, COMPRESSIONS, st.integers(1, 8), st.integers(1, 5), st.integers(1, 60), SEEDS)
def test_interleave_and_shuffle_agree_epoch_after_epoch(
    tf, tmp_path, sizes, compression, cycle, block, buffer, seed
):
    ours = numbered(tmp_path, sizes, compression, cycle_length=cycle, block_length=block)
    theirs = reference(tf, ours.files, compression, cycle, block)
    assert items(ours) == values(theirs)
    ours, theirs = (
        ours.shuffle(buffer, seed=seed, shuffle_files=False),
        theirs.shuffle(buffer, seed),
    )
    assert [items(ours) for _ in range(3)] == [values(theirs) for _ in range(3)]


CHAINS = {
    "shuffle, repeat": lambda data, mix: mix(data).repeat(3).batch(7),
    "repeat, shuffle": lambda data, mix: mix(data.repeat(3)).batch(7),
    "batch, repeat": lambda data, mix: mix(data).batch(7).repeat(3),
    "windows": lambda data, mix: mix(data.skip(5).take(40)).take(37).repeat(2).take(60).batch(4),
    "steps": lambda data, mix: mix(data).repeat().batch(5).skip(3).take(30),
    "twice": lambda data, mix: mix(mix(data)).batch(9),
}


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_chains_agree(tf, tmp_path, chain, compression):
    data = numbered(tmp_path, [20, 0, 31, 9], compression, cycle_length=2, block_length=3)
    theirs = chain(reference(tf, data.files, compression, 2, 3), lambda d: d.shuffle(16, seed=7))
    ours = chain(data, lambda d: d.shuffle(16, seed=7, shuffle_files=False))
    assert items(ours) == values(theirs)


def test_long_files_and_a_large_buffer_agree(tf, tmp_path):
    data = numbered(tmp_path, [9000, 4500, 12_001], cycle_length=2, block_length=3)
    ours = data.shuffle(10_000, seed=1, shuffle_files=False).repeat(2).batch(1000)
    theirs = reference(tf, data.files, None, 2, 3).shuffle(10_000, 1).repeat(2).batch(1000)
    assert items(ours) == values(theirs)


def test_files_are_shuffled_as_by_list_files(tf, tmp_path):
    files = write_ids(tmp_path, [5] * 9)
    ours = tb.TFRecordDataset(files, ID, cycle_length=3).shuffle(8, seed=4)
    theirs = reference(tf, tf.data.Dataset.list_files(files, seed=4), cycle=3).shuffle(8, seed=4)
    assert [items(ours) for _ in range(3)] == [values(theirs) for _ in range(3)]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_workers_and_ranks_share_tf_datas_global_order(tf, tmp_path, compression):
    data = numbered(tmp_path, [50, 30, 40], compression).shard(by="records")
    data = data.shuffle(25, seed=3, shuffle_files=False)
    expected = values(reference(tf, data.files, compression).shuffle(25, seed=3))
    assert flat(loader(data.batch(8), 3)) == expected
    ranks = [read_as(data.batch(4), rank, 2, workers=2) for rank in range(2)]
    assert flat(batch for step in zip(*ranks, strict=True) for batch in step) == expected
