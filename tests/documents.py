"""Token documents, and ways to read them back out of rows and batches."""

import json
from itertools import groupby, islice, pairwise
from pathlib import Path

import numpy as np

import tfbridge as tb

TOKENS = {"ids": tb.Int((None,))}


def documents_of(lengths, first=1):
    """Every token differs, and none is 0."""
    ends = np.cumsum([first, *lengths]).tolist()
    return [list(range(start, stop)) for start, stop in pairwise(ends)]


def drawn(count, longest, seed=0, first=1):
    return documents_of(np.random.default_rng(seed).integers(longest + 1, size=count), first)


def stored(folder, documents, compression=None, files=2, name="part", **options):
    paths = [str(Path(folder, f"{name}-{compression}-{n}.tfrecord")) for n in range(files)]
    for path, own in zip(paths, np.array_split(np.arange(len(documents)), files), strict=True):
        with tb.TFRecordWriter(path, compression=compression) as writer:
            for number in own:
                ids = np.array(documents[number], np.int64)
                writer.write({"ids": ids, "labels": -ids, "number": number})
    features = TOKENS | {"labels": tb.Int((None,)), "number": tb.Int()}
    return tb.TFRecordDataset(paths, features, **options)


def generated(documents):
    return tb.from_generator(
        lambda shard: (
            {"ids": ids, "labels": [-id for id in ids], "number": number}
            for number, ids in islice(enumerate(documents), shard.index, None, shard.count)
        )
    )


def as_lists(one):
    return {name: value.tolist() for name, value in one.items()}


ROUTES = {
    "planned": stored,
    "cached": lambda folder, documents: stored(folder, documents, "gzip").cache(folder),
    "gzip": lambda folder, documents: stored(folder, documents, "gzip"),
    "mapped": lambda folder, documents: stored(folder, documents).map(as_lists),
    "generated": lambda folder, documents: generated(documents),
}


def rows_of(items, field="ids"):
    """Of single rows or of batches."""
    return [
        row for item in items for row in item[field].reshape(-1, item[field].shape[-1]).tolist()
    ]


def segments_of(items):
    """Each row's segments, once its ids and positions are seen to be right."""
    items, rows = [*iter(items)], []
    columns = (rows_of(items, field) for field in ("segment_ids", "positions", "ids"))
    for row in zip(*columns, strict=True):
        runs = [(id, [*run]) for id, run in groupby(zip(*row, strict=True), lambda token: token[0])]
        own = [run for id, run in runs if id]
        assert [run[0][0] for run in own] == list(range(1, len(own) + 1))
        assert all([token[1] for token in run] == list(range(len(run))) for run in own)
        assert all(token == (0, 0, 0) for id, run in runs if not id for token in run)
        rows.append([[token[2] for token in run] for run in own])
    return rows


def tokens_of(items):
    return [token for row in rows_of(iter(items)) for token in row if token]


def loader_of(data, rank=0, ranks=1, workers=0, state=None, even=True):
    loader = tb.Loader(data.shard(rank=rank, world_size=ranks, even=even), num_workers=workers)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def stopped(loader, steps):
    """The first batches, and the state after them."""
    batches = iter(loader)
    begun, state = [*islice(batches, steps)], loader.state_dict()
    loader.close()
    return begun, state
