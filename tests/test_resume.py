import copy
import io
import json
import os
import pickle
import shutil
import threading
import time
from itertools import islice

import pytest
import torch
from formats import FORMATS
from helpers import ID, Arrays, chained, flat, items, numbered, read_as, run_python, write_ids
from servers import S3, Web
from torchdata.stateful_dataloader import StatefulDataLoader

import tfbridge as tb
from tfbridge.sources.tfrecord import TFRecordSource


def stored(state):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def state_after(loader, count):
    batches = iter(loader)
    return items(islice(batches, count)), stored(loader.state_dict())


def resumed(data, state, **options):
    loader = tb.Loader(data, **options)
    loader.load_state_dict(state)
    return loader


def counting(shard):
    return ({"id": value} for value in range(shard.index, 12, shard.count))


CHAINS = {
    **FORMATS,
    "filter": lambda folder: numbered(folder, [15, 9]).filter(lambda one: one["id"] % 2),
    "generator": lambda folder: tb.from_generator(counting),
    "global mix": lambda folder: tb.mix(
        [numbered(folder, [5]), tb.Dataset(Arrays(id=torch.arange(5, 12).numpy()))]
    ),
    "own mix": lambda folder: tb.mix(
        [
            numbered(folder, [3], "gzip"),
            tb.from_generator(counting).filter(lambda one: one["id"] > 2),
        ]
    ),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(("workers", "buffer", "stops"), [(0, None, (0, 1, 4, 6)), (2, 4, (3,))])
def test_every_source_resumes_before_during_and_after_an_epoch(
    tmp_path, name, workers, buffer, stops
):
    data = CHAINS[name](tmp_path).shuffle(buffer).batch(2)
    straight, *others = (tb.Loader(data, num_workers=workers) for _ in range(len(stops) + 1))
    first = items(straight)
    between, second = stored(straight.state_dict()), items(straight)
    assert (len(chained(first)), first != second) == (12, True)
    for stop, other in zip(stops, others, strict=True):
        seen, state = state_after(other, stop)
        loader = resumed(data, state, num_workers=workers)
        assert [seen + items(loader), items(loader)] == [first, second]
    assert items(resumed(data, between, num_workers=workers)) == second


def test_state_follows_delivery_into_a_new_process(tmp_path):
    data = numbered(tmp_path, [12]).shuffle(seed=5)
    seen, state = state_after(tb.Loader(data, num_workers=2, device="cpu"), 3)
    script = """
        import json, sys, tfbridge as tb
        loader = tb.Loader(tb.TFRecordDataset(sys.argv[1]).shuffle(seed=5))
        loader.load_state_dict(json.loads(sys.argv[2]))
        print([int(item["id"]) for item in loader])
    """
    assert seen + json.loads(run_python(script, data.files[0], json.dumps(state))) == items(data)


def test_a_version_1_state_keeps_its_meaning(tmp_path):
    state = {
        "version": 1,
        "files": {"number": 2, "names": "b8dc35c999e055f0", "contents": "66e26d568c522611"},
        "chain": [
            "tfrecord",
            "interleave(1, 1)",
            "shuffle(None, seed=1, shuffle_files=True)",
            "batch(drop_last=False)",
        ],
        "sharing": {
            "by": "records",
            "world_size": 1,
            "workers": 1,
            "batch_size": 2,
            "even": True,
            "rank": None,
        },
        "epoch": 1,
        "marks": [[[4, 2, 2], []]],
        "next_worker": 2,
    }
    assert items(resumed(numbered(tmp_path, [7, 5]).shuffle(seed=1).batch(2), state)) == [
        [4, 8],
        [1, 5],
        [11, 2],
        [0, 3],
    ]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_stateful_dataloader(tmp_path, compression, workers, persistent):
    files = write_ids(tmp_path, [100, 28], compression)

    def make():
        data = tb.TFRecordDataset(files, ID).shuffle().batch(2)
        return StatefulDataLoader(data, None, num_workers=workers, persistent_workers=persistent)

    straight = make()
    epochs = [items(straight), items(straight)]
    between = stored(straight.state_dict())
    epochs += [items(straight), items(straight)]
    interrupted = make()
    items(interrupted)
    seen, state = state_after(interrupted, 61)
    later = make()
    later.load_state_dict(state)
    assert [seen + items(later), items(later), items(later)] == epochs[1:]
    later = make()
    later.load_state_dict(between)
    assert items(later) == epochs[2]


def test_a_global_order_resumes_with_other_ranks_workers_and_batches(tmp_path):
    data = numbered(tmp_path, [30, 31]).shuffle(seed=2)
    _, state = state_after(tb.Loader(data.shard(rank=1, world_size=2).batch(4), num_workers=2), 3)
    ranks = [data.shard(rank=rank, world_size=3).batch(5) for rank in range(3)]
    steps = zip(
        *(resumed(one, state, num_workers=rank + 1) for rank, one in enumerate(ranks)), strict=True
    )
    assert flat(batch for step in steps for batch in step) == flat(data)[24:]


def test_set_epoch_keeps_a_loaded_position_only_for_its_own_epoch(tmp_path):
    data = numbered(tmp_path, [10]).shuffle().batch(2)
    state = state_after(tb.Loader(data), 2)[1]
    for epoch, expected in ((0, items(read_as(data))[2:]), (1, items(read_as(data, epoch=1)))):
        loader = resumed(data, state)
        data.set_epoch(epoch)
        assert items(loader) == expected


@pytest.mark.parametrize("buffer", [None, 50])
def test_resuming_loads_no_skipped_record(tmp_path, monkeypatch, buffer):
    data = numbered(tmp_path, [400, 600]).shuffle(buffer).repeat(3).batch(10)
    state = state_after(tb.Loader(data), 290)[1]
    loaded, load = [], TFRecordSource.load
    monkeypatch.setattr(TFRecordSource, "load", lambda *a: loaded.append(len(a[1])) or load(*a))
    assert len(flat(resumed(data, state))) == sum(loaded) == 100


@pytest.mark.parametrize("world_size", [1, 2])
def test_resuming_reads_no_finished_file(tmp_path, monkeypatch, cache, world_size):
    data = numbered(tmp_path, [100] * 20, "gzip").shuffle(10).repeat(3).batch(10)
    data = data.shard(rank=0, world_size=world_size)
    stop = 600 // world_size - 15
    seen, state = state_after(tb.Loader(data), stop)
    expected, scanned, scan = items(data), [], TFRecordSource.scan
    monkeypatch.setattr(TFRecordSource, "scan", lambda *a: scanned.append(a[1]) or scan(*a))
    assert seen + items(resumed(data, state)) == expected
    assert len(scanned) <= 3
    shutil.rmtree(cache / "index")
    assert seen + items(resumed(data, state)) == expected


def test_resuming_after_a_filter_goes_back_only_as_far_as_its_buffer(tmp_path):
    tested = []
    data = numbered(tmp_path, [3000]).filter(lambda one: tested.append(1) or one["id"] % 2)
    data = data.shuffle(10).repeat(2).batch(10)
    state = state_after(tb.Loader(data), 290)[1]
    assert len(json.dumps(state)) < 700
    tested.clear()
    assert len(flat(resumed(data, state))) == 100
    assert len(tested) < 450


def test_other_files_or_another_chain_are_refused_saying_what_changed(tmp_path):
    def chain(name, sizes, seed=0, compression=None):
        (tmp_path / name).mkdir()
        return numbered(tmp_path / name, sizes, compression).shuffle(seed=seed)

    state = state_after(tb.Loader(chain("a", [4, 4]).batch(2)), 1)[1]
    assert len(items(resumed(chain("moved", [4, 4]).batch(2), state))) == 3
    swapped = tb.TFRecordDataset(sorted((tmp_path / "a").iterdir(), reverse=True)).shuffle()
    for data, words in (
        (chain("b", [4, 4, 4]), "saved with 2 files, and there are now 3"),
        (chain("c", [4, 5]), "other sizes or contents"),
        (swapped, "another order"),
        (chain("d", [4, 4], seed=1), r"had shuffle\(None, seed=0.* has shuffle\(None, seed=1"),
        (chain("e", [4, 4]).shard(by="files"), "by='records', not 'files'"),
    ):
        with pytest.raises(tb.Error, match=words):
            resumed(data.batch(2), state)
    with pytest.raises(tb.Error, match="version 99"):
        resumed(swapped, {**state, "version": 99})

    zipped = chain("f", [4, 4], compression="gzip").batch(2)
    with pytest.raises(tb.Error, match="workers=1, not 2"):
        resumed(zipped, state_after(tb.Loader(zipped), 1)[1], num_workers=2)
    own = tb.TFRecordDataset(zipped.files).filter(bool).shard(even=False)
    state = state_after(tb.Loader(own.shard(rank=0, world_size=2)), 1)[1]
    with pytest.raises(tb.Error, match="each rank must load its own"):
        resumed(own.shard(rank=1, world_size=2), state)


@pytest.mark.parametrize("changed", [1, 37, 69])
def test_a_change_in_any_files_size_is_refused(tmp_path, changed):
    data = numbered(tmp_path, [3] * 70).shuffle().batch(10)
    saver = tb.Loader(data)
    state = state_after(saver, 2)[1]
    with tb.TFRecordWriter(data.files[changed]) as writer:
        writer.write({"id": 0})
    for loader in (saver, tb.Loader(data), iter(data)):
        with pytest.raises(tb.Error, match="other sizes"):
            loader.load_state_dict(state)
    seen, state = state_after(saver, 2)  # a new pass, of the new file
    assert len(chained(seen + items(resumed(data, state)))) == 208


@pytest.mark.parametrize("server", [S3, Web])
def test_a_change_in_a_remote_files_size_is_refused(tmp_path, server):
    files = write_ids(tmp_path, [3] * 70)
    with server() as running:

        def published():
            url = running.publish(tmp_path)
            names = [url + os.path.basename(file) for file in files]
            return tb.TFRecordDataset(names, ID, storage_options=running.options).batch(10)

        state = state_after(tb.Loader(published()), 2)[1]
        tb.Loader(published()).load_state_dict(state)
        with tb.TFRecordWriter(files[37]) as writer:
            writer.write({"id": 0})
        with pytest.raises(tb.Error, match="other sizes"):
            resumed(published(), state)


PEEKS = {
    "dropped": lambda loader, kept: next(iter(loader)),
    "kept": lambda loader, kept: kept.append(batches := iter(loader)) or next(batches),
    "thrice": lambda loader, kept: [next(iter(loader)) for _ in range(3)][-1],
    "after set_epoch": lambda loader, kept: (next(iter(loader)), loader.set_epoch(0))[0],
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PEEKS)
def test_a_peek_keeps_a_loaded_position(tmp_path, name, workers):
    data, kept = numbered(tmp_path, [20]).shuffle().batch(2), []
    expected = items(read_as(data))[3:]
    loader = resumed(data, state := state_after(tb.Loader(data), 3)[1], num_workers=workers)
    assert items([PEEKS[name](loader, kept)]) == expected[:1]
    if not kept:
        assert loader.state_dict()["cursors"] == state["cursors"]
    assert [items(loader), items(loader)] == [expected, items(read_as(data, epoch=1))]


def test_taking_each_batch_from_a_new_pass_moves_on_from_a_loaded_position(tmp_path):
    data = numbered(tmp_path, [200]).shuffle().batch(4)
    loader = resumed(data, state_after(tb.Loader(data), 3)[1])
    assert len({str(next(iter(loader))) for _ in range(20)}) > 10


def test_a_peek_keeps_a_stateful_dataloaders_position(tmp_path):
    first, second = (
        StatefulDataLoader(numbered(tmp_path, [20]).shuffle().batch(2), None) for _ in range(2)
    )
    seen, state = state_after(first, 3)
    second.load_state_dict(state)
    next(iter(second))
    assert seen + items(second) == items(read_as(first.dataset))


def test_a_version_1_state_of_unknown_counts_keeps_its_meaning(tmp_path):
    state = {
        "version": 1,
        "files": {"number": 2, "names": "b8dc35c999e055f0", "contents": "99aa579e703d1963"},
        "chain": [
            "tfrecord",
            "interleave(1, 1)",
            "filter",
            "shuffle(4, seed=0, shuffle_files=True)",
            "batch(drop_last=False)",
        ],
        "sharing": {
            "by": "files",
            "world_size": 1,
            "workers": 2,
            "batch_size": 2,
            "even": True,
            "rank": 0,
        },
        "epoch": 0,
        "marks": [
            [[4, 2, 2], [[], 0, 1, [[3, 3], []], 8]],
            [[2, 1, 1], [[], 0, 1, [[4, 4], []], 8]],
        ],
        "next_worker": 1,
    }
    data = numbered(tmp_path, [9, 8]).filter(lambda one: one["id"] % 3).shuffle(4).batch(2)
    assert items(resumed(data, state, num_workers=2)) == [[5, 13], [4, 14], [7]]


INTERRUPTIONS = {
    "a peek": lambda loader: next(iter(loader)),
    "the loader's set_epoch": lambda loader: loader.set_epoch(0),
    "the dataset's set_epoch": lambda loader: loader.dataset.set_epoch(0),
}


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_state_follows_the_open_pass_after_an_interruption(tmp_path, name):
    loader = tb.Loader(numbered(tmp_path, [20]).shuffle().batch(2))
    batches = iter(loader)
    next(batches)
    INTERRUPTIONS[name](loader)
    next(batches)
    state = stored(loader.state_dict())
    rest = items(batches)
    assert len(rest) == 8
    assert items(resumed(loader.dataset, state)) == rest


@pytest.mark.parametrize("count", [2, 7, None])
def test_state_does_not_go_back_to_an_iterator_that_was_kept(tmp_path, count):
    data = numbered(tmp_path, [20]).shuffle().batch(2)
    loader, reference = tb.Loader(data), tb.Loader(data)
    kept = iter(loader)
    list(islice(kept, 5))
    reference.set_epoch(1)
    assert items(islice(loader, count)) == items(islice(reference, count))
    assert loader.state_dict() == reference.state_dict()


@pytest.mark.parametrize("epoch", [0, 1, 7])
def test_state_after_set_epoch_is_where_the_next_pass_starts(tmp_path, epoch):
    loader = tb.Loader(numbered(tmp_path, [20]).shuffle().batch(2))
    unfinished = iter(loader)
    next(unfinished)
    loader.set_epoch(epoch)
    assert items(resumed(loader.dataset, loader.state_dict())) == items(loader)


@pytest.mark.parametrize("steps", [1, 2])
def test_lightning_may_stop_each_epoch_of_unknown_length_early(tmp_path, steps):
    data = numbered(tmp_path, [20]).shuffle().filter(bool).batch(2)
    loader, reference = tb.Loader(data), tb.Loader(data)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        assert items(islice(batches, steps)) == items(reference)[:steps]


def test_an_iterator_that_was_not_read_yet_starts_from_a_loaded_state(tmp_path):
    data = numbered(tmp_path, [8]).batch(2)
    loader = tb.Loader(data)
    batches = iter(loader)
    loader.load_state_dict(state_after(tb.Loader(data), 1)[1])
    assert flat(batches) == list(range(2, 8))


@pytest.mark.parametrize("copied", [copy.copy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copied_loader_keeps_its_epoch_and_counts_alone(tmp_path, copied):
    data = numbered(tmp_path, [20]).shuffle()
    data.set_epoch(0)
    loader = tb.Loader(data)
    first = flat(loader)
    assert flat(copied(loader)) == flat(loader) != first


def test_closing_from_another_thread_ends_the_pass_and_loses_no_batch(tmp_path):
    def closing(batch):
        if batch["id"][0] == 2:
            asked.wait()
            time.sleep(0.05)  # for the consumer to be waiting, though either order must do
            loader.close()
        return batch

    data, asked = numbered(tmp_path, [8]).batch(2), threading.Event()
    loader = tb.Loader(data.map(closing))
    batches = iter(loader)
    next(batches)
    asked.set()
    assert list(batches) == []
    assert flat(resumed(data.map(dict), loader.state_dict())) == list(range(2, 8))


def test_reading_while_another_thread_closes_ends_the_pass(tmp_path):
    def slow(batch):
        if batch["id"][0] == 2:
            running.set()
            time.sleep(0.3)
        return batch

    loader, running = tb.Loader(numbered(tmp_path, [8]).batch(2).map(slow)), threading.Event()
    batches = iter(loader)
    next(batches)
    running.wait()
    closer = threading.Thread(target=loader.close)
    closer.start()
    batches._closed.wait()
    assert list(batches) == []
    closer.join()
