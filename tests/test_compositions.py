"""Random compositions of every stage, against plain Python. A new stage joins `STAGES`, and a
new source `formats.FORMATS`. Only public names are used, so any restructuring must pass as is."""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import wraps
from itertools import islice

import numpy as np
import pytest
import torch
from formats import FORMATS, IDS
from helpers import Arrays, chained

import tfbridge as tb
from tfbridge.vision import Apply, CenterCrop, Pad, RandomApply, RandomFlip, Resize

SEEDS = range(400)


@dataclass(frozen=True)
class Model:
    """`size` of the `pool` arrive, or an unknown number if that is None."""

    pool: list
    size: int | None
    readers: int
    in_order: bool = True  # whether a take chooses the first of `pool`
    reordered: bool = False
    counted: bool = True
    plain: bool = False  # sure to seek, and to have no random stage and no record twice
    refusals: tuple = ()  # what the manual says may be refused

    @property
    def is_whole(self):
        return self.size == len(self.pool)

    def rewritten(self, pool, **changes):
        return replace(self, pool=pool, size=len(pool) if self.is_whole else None, **changes)

    def uncounted(self):
        return replace(self, counted=False, in_order=self.in_order and self.readers == 1)

    def cut(self, part, *refusals):
        size = None if self.size is None else len(range(self.size)[part])
        pool = self.pool[part] if self.in_order else self.pool
        return replace(self, pool=pool, size=size, refusals=self.refusals + refusals)


def shuffle(data, model, draw):
    data = data.shuffle(draw.choice([None, 1, 5]), seed=draw.randrange(9))
    return data, replace(model, in_order=False, reordered=True)


def repeat(data, model, draw):
    count = draw.randint(1, 3)
    size = None if model.size is None else model.size * count
    return data.repeat(count), replace(model, pool=model.pool * count, size=size, plain=False)


def take(data, model, draw):
    count = draw.randint(6, 20)
    is_divided = model.readers > 1 and not model.counted
    return data.take(count), model.cut(slice(count), *["take"] * is_divided)


def skip(data, model, draw):
    count = draw.randint(1, 3)
    leaks = model.reordered or (model.readers > 1 and not model.counted)
    return data.skip(count), model.cut(slice(count, None), *["skip"] * leaks)


def map_(data, model, draw):
    data = data.map(lambda one: {**one, "id": one["id"] * 7 + 1}, threads=draw.choice([1, 2]))
    return data, replace(model, pool=[value * 7 + 1 for value in model.pool])


def random_map(data, model, draw):
    return data.random_map(lambda one, rng: {**one, "draw": int(rng.integers(2**40))}), replace(
        model, plain=False
    )


def transform(data, model, draw):
    return data.transform({"pixels": [RandomFlip()]}), replace(model, plain=False)


def apply(data, model, draw):
    ops = [
        RandomFlip(),
        Apply(torch.clone),
        RandomApply([Pad(1), CenterCrop(1), Resize((2, 2))], 0),
    ]
    return data.transform({"pixels": ops}), replace(model, plain=False)


def filter_(data, model, draw):
    divisor = draw.choice([3, 5])
    kept = [value for value in model.pool if value % divisor]
    options = {"batched": draw.random() < 0.5, "fields": draw.choice([None, "id"])}
    data = data.filter(lambda one: one["id"] % divisor != 0, **options)
    return data, model.rewritten(kept).uncounted()


def flat_map(data, model, draw):
    pool = [value for value in model.pool for _ in range(value % 3)]
    data = data.flat_map(lambda one: [one] * int(one["id"] % 3))
    return data, model.rewritten(pool).uncounted()


def mix(data, model, draw):
    other = draw.source().map(lambda one: {**one, "id": one["id"] + 1000})
    pool = model.pool + [value + 1000 for value in IDS]
    size = None if model.size is None else model.size + len(IDS)
    mixed = tb.mix([data, other], [draw.randint(1, 3), 1], seed=draw.randrange(9))
    # Whether it is counted depends on whether both inputs can seek.
    return mixed, replace(model.uncounted(), pool=pool, size=size, in_order=False, reordered=True)


def by_position(stage):
    """For a stage that needs positions. The model says when it must not be refused."""

    @wraps(stage)
    def guarded(data, model, draw):
        if len(model.pool) < 4 or not model.is_whole or not (model.in_order or model.reordered):
            return data, model
        try:
            return stage(data, model, draw)
        except ValueError as error:
            reasons = "follow (shuffle|mix|sample|random_map|transform)"
            reasons += "|cache|clips=|more than once|overlap"
            assert re.search(reasons, str(error)), error
            assert model.reordered or not model.counted or not model.plain, error
            return data, model

    return guarded


@by_position
def select(data, model, draw):
    mask = [draw.random() < 0.7 for _ in model.pool]
    rows = draw.choice([mask, slice(1, None), [draw.randrange(len(mask)) for _ in mask]])
    pool = np.array(model.pool)[rows].tolist()
    return data.select(rows), replace(model, pool=pool, size=len(pool), plain=False)


@by_position
def split(data, model, draw):
    parts = data.split([0.75, 0.25], seed=draw.randrange(9))
    pools = [[one["id"] for one in iter(part)] for part in parts]
    assert sorted(chained(pools)) == sorted(model.pool)
    return parts[0], replace(model, pool=pools[0], size=len(pools[0]))


@by_position
def sample(data, model, draw):
    weights = [1, *(draw.choice([0, 1, 5]) for _ in model.pool[1:])]
    pool = [value for value, weight in zip(model.pool, weights, strict=True) if weight]
    model = replace(model, pool=pool, size=len(pool), in_order=False, reordered=True)
    return data.sample(weights, replacement=False), model


@by_position
def cache(data, model, draw):
    data = data.cache(draw.folder, version=draw.random().hex())
    return data, replace(model, counted=True, plain=True)


@by_position
def zip_(data, model, draw):
    numbers = tb.Dataset(Arrays(n=np.arange(len(model.pool))))
    return tb.zip({"own": data, "other": numbers}).map(lambda one: one["own"]), model


def concatenate(data, model, draw):
    other = draw.source().map(lambda one: {**one, "id": one["id"] + 2000})
    size = None if model.size is None else model.size + len(IDS)
    pool = model.pool + [value + 2000 for value in IDS]
    in_order = model.in_order and model.is_whole
    return data + other, replace(model, pool=pool, size=size, in_order=in_order, plain=False)


def as_document(one):
    return {"tokens": np.array([one["id"]])}


def pack(data, model, draw):
    """Each record is a document of one token, and comes out of its row again."""
    method, documents = draw.choice(["concat", "best_fit"]), data.map(as_document)
    if model.plain and not model.reordered and draw.random() < 0.7:
        rows = documents.cache(draw.folder, version=draw.random().hex()).pack(
            1, "tokens", method=method
        )
        return rows.map(lambda row: with_common_fields({"id": row["tokens"]})), replace(
            model, counted=True
        )
    rows = documents.pack(draw.randint(1, 3), "tokens", method=method)
    data = rows.flat_map(
        lambda row: [with_common_fields({"id": id}) for id in row["tokens"][row["segment_ids"] > 0]]
    )
    return data, model.rewritten(model.pool).uncounted()


def as_episode(one):
    return {"id": np.full(one["id"] % 3, one["id"])}


def windows(data, model, draw):
    """Each record is an episode of up to two steps."""
    pool = [value for value in model.pool for _ in range(value % 3)]
    episodes, result = data.map(as_episode), model.rewritten(pool).uncounted()
    if model.plain and not model.reordered and draw.random() < 0.7:
        episodes = episodes.cache(draw.folder, version=draw.random().hex())
        result = replace(model.rewritten(pool), counted=True, plain=False)
    steps = episodes.windows({"id": [-1, 0]})
    return steps.map(lambda one: with_common_fields({"id": one["id"][0]})), result


def batch(data, model, draw):
    options = draw.choice([{}, {}, {"pad": 0}, {"collate": tb.collate}])
    return data.batch(draw.randint(2, 4), **options), model


def bucket(data, model, draw):
    data = data.map(lambda one: {**one, "tokens": [1] * (one["id"] % 4)})
    data = data.bucket("tokens", max_tokens=9, pad=0, buffer_size=draw.choice([5, 99]))
    return data, replace(model.uncounted(), in_order=False)


ENDINGS = [batch, batch, batch, bucket]
STAGES = [pack, windows, select, split, sample, cache, zip_, concatenate]
STAGES += [shuffle, repeat, take, skip, map_, random_map, transform, apply, filter_, flat_map, mix]
NOT_STAGES = {"shard", "options", "set_epoch"}  # every composition ends with these
NOT_STAGES |= {"explain", "count", "column", "lengths", "indexed"}  # and these give no dataset


def with_common_fields(example):
    return {"id": int(example["id"]), "draw": 0, "pixels": torch.arange(4.0).reshape(2, 2)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    made = {name: make(tmp_path_factory.mktemp("data")) for name, make in FORMATS.items()}
    return [data.map(with_common_fields) for data in made.values()]


def composed(seed, sources, readers, folder):
    draw = random.Random(seed)
    draw.folder = folder
    draw.source = lambda: draw.choice(sources)
    data, model = draw.source(), Model(IDS, len(IDS), readers)
    if draw.random() < 0.15:
        data = tb.from_generator(lambda shard: ({"id": n} for n in IDS[shard.index :: shard.count]))
        data, model = data.map(with_common_fields), model.uncounted()
    for stage in draw.choices(STAGES, k=draw.randint(1, 4)):
        try:
            data, model = stage(data, model, draw)
        except ValueError as error:
            assert stage is skip and "skip" in str(error) and (model.reordered or not model.counted)
    data, model = draw.choice(ENDINGS)(data, model, draw)
    return data.options(threads=draw.randint(1, 3)), model


def rows(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_composition_gives_what_plain_python_gives(seed, sources, tmp_path):
    draw = random.Random(f"readers {seed}")
    ranks, workers = draw.choice([1, 1, 2, 3]), 2 * (draw.random() < 0.12)
    data, model = composed(seed, sources, ranks * max(workers, 1), tmp_path)
    even = model.counted and model.size is not None and model.size >= ranks
    epoch = draw.randrange(3)

    def loader(rank):
        shard = data.shard(rank=rank, world_size=ranks, even=even)
        loader = tb.Loader(shard, num_workers=workers)
        loader.set_epoch(epoch)
        return loader

    try:
        shares = [rows(iter(loader(rank))) for rank in range(ranks)]
    except (tb.Error, ValueError) as error:
        assert any(re.search(word, str(error)) for word in model.refusals), error
        return
    arrived = [value for batch in chained(shares) for value in batch["id"]]
    assert not Counter(arrived) - Counter(model.pool)
    assert model.size in (None, len(arrived))
    if model.in_order and model.readers == 1:
        assert arrived == model.pool
    if even:
        assert {len(share) for share in shares} == {len(loader(rank)) for rank in range(ranks)}
        assert len({len(share) for share in shares}) == 1

    rank = draw.randrange(ranks)
    stopped, resumed = loader(rank), loader(rank)
    batches = iter(stopped)
    begun = rows(islice(batches, draw.randrange(len(shares[rank]) or 1)))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    stopped.close()
    assert begun + rows(iter(resumed)) == shares[rank]


def test_every_stage_has_a_row():
    methods = {name for name, one in vars(tb.Dataset).items() if callable(one) and name[0] != "_"}
    assert methods - NOT_STAGES <= {stage.__name__.rstrip("_") for stage in STAGES + ENDINGS}
