import pickle

import numpy as np
import pytest
import torch
from helpers import Arrays, flat, items, loader, numbered, read_as, run_python

import tfbridge as tb
from tfbridge.dataset import plan_of
from tfbridge.order.shares import Reader
from tfbridge.runtime import placement
from tfbridge.vision import Normalize, Resize


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, [6, 4])


def test_map_sees_examples_before_batch_and_batches_after(data):
    mapped = data.map(lambda one: {"id": one["id"] * 2, "rank": one["id"].ndim, "name": "x"})
    batches = list(mapped.batch(4).map(lambda batch: {**batch, "size": len(batch["id"])}))
    assert items(batches) == [[0, 2, 4, 6], [8, 10, 12, 14], [16, 18]]
    assert (flat(batches, "rank"), batches[2]["size"], batches[2]["name"]) == (
        [0] * 10,
        2,
        ["x"] * 2,
    )


def test_map_may_return_tuples(data):
    inputs, targets = next(iter(data.map(lambda one: (one["id"], 0.5)).batch(2)))
    assert (inputs.tolist(), targets.dtype) == ([0, 1], torch.float32)


def test_map_runs_only_on_the_records_that_are_delivered(data):
    calls = []
    assert flat(data.map(lambda one: calls.append(1) or one).skip(7)) == [7, 8, 9]
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("function", "error"), [(lambda one: next(iter(())), RuntimeError), (print, TypeError)]
)
def test_a_map_cannot_lose_data_by_stopping_or_returning_nothing(data, function, error):
    with pytest.raises(error):
        list(data.map(function))


def draw(name):
    return lambda one, rng: {**one, name: rng.integers(2**60)}


def test_random_draws_follow_seed_stage_epoch_and_record_but_not_the_reader(data):
    def draws(chain, name="a", ranks=1, **reader):
        batches = [
            batch for rank in range(ranks) for batch in read_as(chain, rank, ranks, **reader)
        ]
        return dict(zip(flat(batches), flat(batches, name), strict=True))

    drawn = data.random_map(draw("a")).random_map(draw("b"))
    first = draws(drawn.batch(3))
    assert draws(drawn.shuffle().batch(2), ranks=2, workers=2) == first
    others = [
        draws(drawn.batch(3), "b"),
        draws(drawn.batch(3), epoch=1),
        draws(data.random_map(draw("a"), seed=1).batch(3)),
    ]
    assert len({value for found in (first, *others) for value in found.values()}) == 40
    assert len(set(flat(drawn.repeat(2).batch(20), "a"))) == 20


def test_transform_gives_the_same_wherever_it_is_written():
    images = np.random.default_rng(0).integers(256, size=(6, 9, 7, 3), dtype=np.uint8)
    data, ops = tb.Dataset(Arrays(x=images)), {"x": [Resize((4, 5)), Normalize((1, 2, 3), 4)]}
    expected = items(data.transform(ops).batch(4), "x")
    assert np.shape(expected[0]) == (4, 4, 5, 3)
    for chain in (
        data.batch(4).transform(ops),
        data.map(dict).transform(ops).batch(4),
        data.batch(4).map(dict).transform(ops),
    ):
        assert items(chain, "x") == expected
    assert items(data.transform(ops), "x") == expected[0] + expected[1]


def test_length_is_known_or_a_type_error(data):
    assert [len(chain) for chain in (data, data.batch(4), data.repeat().take(25))] == [10, 3, 25]
    assert len(tb.Loader(data.batch(4).repeat(2).skip(1))) == 5
    with pytest.raises(TypeError, match="for ever"):
        len(data.repeat().batch(2).skip(5))
    assert data.repeat()
    assert data.take(0)


def test_a_dataset_pickles_while_it_is_being_read(data):
    batches = iter(data)
    next(batches)
    assert flat(pickle.loads(pickle.dumps(data))) == list(range(10))


@pytest.mark.parametrize("workers", [0, 2])
def test_loader_and_dataloader_give_the_same_batches(data, workers):
    chain = data.shuffle().batch(3)
    assert items(tb.Loader(chain, device="cpu", num_workers=workers)) == items(loader(chain))


def test_ranks_come_from_torchrun_unless_given(data, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(data) == flat(loader(data, 2)) == flat(tb.Loader(data)) == [1, 3, 5, 7, 9]
    assert flat(data.shard(world_size=1)) == list(range(10))


def test_default_threads_divide_the_cores_among_this_machines_readers(data, monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 48)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert placement.thread_count(plan_of(data), Reader(0, 64, 0, 2)) == 6


def test_a_training_run_loads_no_tensorflow(data):
    script = """
        import sys, tfbridge as tb
        list(tb.Loader(tb.TFRecordDataset(sys.argv[1]).batch(2)))
        print([*{"tensorflow", "tfrecord", "google.protobuf"} & sys.modules.keys()])
    """
    assert run_python(script, data.files[0]) == "[]\n"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda data: data.batch(0), "batch_size must be at least 1, not 0"),
        (lambda data: data.batch(2.0), "batch_size must be an integer"),
        (lambda data: data.batch(2).shuffle(), "shuffle cannot follow batch"),
        (lambda data: data.batch(2).batch(2), "batch cannot follow batch"),
        (lambda data: data.repeat().shuffle(), "needs a buffer_size"),
        (lambda data: data.shard(rank=2, world_size=2), "below world_size=2"),
        (lambda data: data.shard(rank=1), "together"),
        (lambda data: data.shard(by="rows"), "'auto', 'records', 'files', not 'rows'"),
        (lambda data: data.transform({"id": [abs]}), "not a tb.vision op"),
        (lambda data: list(data.transform({"x": [Resize((2, 2))]})), r"'x', but .*\['id'\]"),
        (lambda data: tb.TFRecordDataset(data.files, {"id": "int"}), r"such as tb\.Int"),
        (lambda data: tb.TFRecordDataset(data.files, {"id": tb.Int()}, parse=False), "no features"),
        (lambda data: tb.Bytes((2, None)), "only the first size"),
        (lambda data: tb.Int((2,), default=1), "never broadcast"),
        (lambda data: tb.Raw("utf8", ()), "must be one of"),
        (lambda data: Resize((1, 2, 3)), r"\(height, width\)"),
        (lambda data: Normalize(0, 0), "std not 0"),
    ],
)
def test_a_wrong_argument_says_what_is_allowed(data, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(data)
