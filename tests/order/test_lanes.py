import json
import random
from itertools import islice

import pytest
from formats import FORMATS, IDS
from helpers import ID, chained, drain, flat, items, numbered, read_as, write_ids
from servers import Web

import tfbridge as tb
from tfbridge.cli.indexing import index
from tfbridge.stages import shuffle

CHAINS = [
    lambda data: data,
    lambda data: data.shuffle(),
    lambda data: data.shuffle(5, seed=3).repeat(2),
    lambda data: data.skip(3).repeat(3).shuffle(),
    lambda data: (data + data.take(7)).shuffle().map(dict),
    lambda data: data.split([0.8, 0.2])[0].shuffle(),
]


def steps_of(shares):
    return [sorted(chained(step)) for step in zip(*shares, strict=True)]


@pytest.mark.parametrize("seed", range(60))
def test_steps_are_the_same_at_every_size_and_resume_at_any(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(shuffle, "LANE_BYTES", 600)
    draw = random.Random(seed)
    sizes = [draw.choice([0, 3, 11, 30]) for _ in range(draw.randint(0, 8))] + [
        draw.randint(60, 70)
    ]
    chain = draw.choice(CHAINS)(numbered(tmp_path, sizes, "gzip"))
    lanes = draw.choice([2, 4, 6])
    step, worlds = 2 * lanes, [size for size in (1, 2, 3, 4, 6) if not lanes % size]
    repeats = draw.choice([1, 1, 2])

    def loaders(world):
        batches = chain.shard(lanes=lanes).batch(step // world).repeat(repeats)
        made = [tb.Loader(batches.shard(rank=rank, world_size=world)) for rank in range(world)]
        for loader in made:
            loader.set_epoch(1)
        return made

    whole = steps_of([items(iter(loader)) for loader in loaders(1)])
    assert sorted(chained(whole)) == sorted(flat(iter(chain)) * repeats)
    before, after = draw.choice(worlds), draw.choice(worlds)
    stopped = loaders(before)
    done = draw.randint(2, len(stopped[0]))
    begun = steps_of([items(islice(loader, done)) for loader in stopped])
    state, resumed = json.loads(json.dumps(draw.choice(stopped).state_dict())), loaders(after)
    for loader in resumed:
        loader.load_state_dict(state)
    try:
        steps = begun + steps_of([items(iter(loader)) for loader in resumed])
    except tb.Error as error:
        assert "too few for" in str(error) and done > len(whole) // repeats - 2
        return
    finally:
        for loader in stopped:
            loader.close()
    full = len(whole) // repeats - 2
    assert steps[:full] == whole[:full]
    lost = len(chained(whole)) - len(chained(steps))
    assert sorted(chained(steps)) == sorted(chained(whole)) or (0 < lost < after and done > full)


@pytest.mark.parametrize("format", FORMATS)
def test_every_source_has_lanes(tmp_path, format):
    data = FORMATS[format](tmp_path).shuffle().shard(by="files", lanes=4)
    steps = [
        steps_of([items(read_as(data.batch(4 // world), rank, world)) for rank in range(world)])
        for world in (1, 2, 4)
    ]
    assert steps[0] == steps[1] == steps[2]
    assert sorted(chained(steps[0])) == IDS


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_unshuffled_tail_is_not_lost_by_resuming_on_more_ranks(tmp_path, compression):
    data = numbered(tmp_path, [50], compression).shard(lanes=4)
    with tb.Loader(data.batch(8)) as loader:
        assert len(flat(islice(loader, 6))) == 48
        state = loader.state_dict()

    def rest(rank, even):
        loader = tb.Loader(data.batch(2).shard(rank=rank, world_size=4, even=even))
        loader.load_state_dict(state)
        return flat(iter(loader))

    with pytest.raises(tb.Error, match="leaves 2 records"):
        rest(0, True)
    assert len(chained(rest(rank, False) for rank in range(4))) == 2


def test_single_examples_have_lanes_too(tmp_path):
    data = numbered(tmp_path, [8, 4], "gzip").shard(lanes=4)
    assert flat(data) == [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]
    assert flat(read_as(data, 1, 2)) == flat(data)[1::2]
    assert "yes, if it divides 4" in data.explain()


def test_resuming_on_a_new_machine_fetches_no_finished_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "LANE_BYTES", 600)
    write_ids(tmp_path, [20] * 24, "gzip")
    index([str(tmp_path)], str(tmp_path / "counts.json"))
    with Web() as web:
        url, options = web.publish(tmp_path), {"storage_options": web.options}
        data = tb.TFRecordDataset(url, ID, index=url + "counts.json", **options)
        first, second = (tb.Loader(data.shuffle().shard(lanes=2).batch(10)) for _ in range(2))
        seen = flat(islice(first, 44))
        second.load_state_dict(first.state_dict())
        first.close()
        monkeypatch.setenv("TFBRIDGE_CACHE", str(tmp_path / ".empty"))
        web.reset()
        assert sorted(seen + flat(iter(second))) == [*range(480)]
        assert len({sent.path for sent in web.log}) <= 8


def test_what_lanes_cannot_do_is_refused(tmp_path):
    data = numbered(tmp_path, [24], "gzip").shard(lanes=4)
    for build in (
        lambda: data.filter(bool),
        lambda: tb.mix([numbered(tmp_path, [24], "gzip"), data]),
    ):
        with pytest.raises(ValueError, match="needs known counts"):
            build()
    with pytest.raises(tb.Error, match="3 ranks cannot share 4 lanes"):
        read_as(data.batch(4), 0, 3)
    with pytest.raises(tb.Error, match="multiple of 2"):
        read_as(data.batch(3), 0, 2)
    with pytest.raises(tb.Error, match="num_workers=0"):
        drain(tb.Loader(data.batch(4), num_workers=2))
    with tb.Loader(data.batch(4)) as loader:
        assert len(items(islice(loader, 2))) == 2
        with pytest.raises(tb.Error, match="lanes=4, not 2"):
            tb.Loader(data.shard(lanes=2).batch(4)).load_state_dict(loader.state_dict())
