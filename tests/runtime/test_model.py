"""Random chains, readers and stopping points, against a plain-Python model of the rules."""

import json
from collections import Counter

import pytest
from helpers import chained, numbered
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tfbridge as tb
from tfbridge.dataset import plan_of
from tfbridge.order.shares import Reader
from tfbridge.runtime.cursor import Cursor, stored
from tfbridge.runtime.passes import ReaderPass

WINDOWS = st.tuples(st.sampled_from(["take", "skip"]), st.integers(0, 25))
REPEATS = st.tuples(st.just("repeat"), st.integers(1, 3))
SHUFFLES = st.tuples(st.just("shuffle"), st.sampled_from([None, 3, 100]))
SIZES = st.lists(st.integers(0, 15), min_size=1, max_size=4)


def applied(stages, items):
    """Stages on a list; a shuffle changes nothing here."""
    for name, n in stages:
        items = {"take": items[:n], "skip": items[n:], "repeat": items * (n or 0)}.get(name, items)
    return items


def dealt(records, ranks, size, drop_last):
    """Each step as one batch for each rank."""
    steps, full = [], ranks * size
    while len(records) >= (full if drop_last else ranks):
        count = min(len(records), full)
        if 0 < len(records) - full < ranks and size > 1 and not drop_last:
            count = (len(records) + 1) // 2
        step, records = records[:count], records[count:]
        edges = [rank * (count // ranks) + min(rank, count % ranks) for rank in range(ranks + 1)]
        steps.append([step[edges[rank] : edges[rank + 1]] for rank in range(ranks)])
    return steps


def built(data, stages):
    """Leaves out each skip that would follow a shuffle of records, once it has been refused."""
    is_shuffled = False
    for name, n in stages:
        is_shuffled |= name == "shuffle"
        if name == "skip" and n and is_shuffled:
            with pytest.raises(ValueError, match="skip cannot follow shuffle"):
                data.skip(n)
        else:
            data = getattr(data, name)(n)
    return data


def allowed(stages):
    first = next((at for at, (name, _) in enumerate(stages) if name == "shuffle"), len(stages))
    return [one for at, one in enumerate(stages) if at < first or one[0] != "skip"]


def run(data, rank, ranks, workers, cursors=None, first=0):
    """(ids, cursor, worker) of each of a rank's items, as its Loader would interleave them."""
    passes = []
    for turn in range(workers):
        worker = (first + turn) % workers
        cursor = Cursor.of(json.loads(json.dumps(stored(cursors[worker])))) if cursors else None
        items = ReaderPass(plan_of(data), Reader(rank, ranks, worker, workers), 1, cursor)
        passes.append(
            [(item.value["id"].reshape(-1).tolist(), item.cursor, worker) for item in items]
        )
    return [own[turn] for turn in range(max(map(len, passes))) for own in passes if turn < len(own)]


def ids(items):
    return [item[0] for item in items]


@settings(max_examples=300)
@given(
    sizes=SIZES,
    compression=st.sampled_from([None, "gzip"]),
    before=st.lists(st.one_of(WINDOWS, REPEATS, SHUFFLES), max_size=3),
    batch=st.sampled_from([None, 1, 2, 4]),
    drop_last=st.booleans(),
    after=st.lists(st.one_of(WINDOWS.map(lambda one: (one[0], one[1] // 4)), REPEATS), max_size=2),
    ranks=st.integers(1, 3),
    workers=st.integers(1, 3),
    stop=st.integers(0, 99),
    other=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(2, 4)),
)
def test_counted_chains(
    tmp_path, sizes, compression, before, batch, drop_last, after, ranks, workers, stop, other
):
    records = applied(allowed(before), list(range(sum(sizes))))
    assume(len(records) >= ranks)
    after, drop_last = (after, drop_last) if batch else ([], False)
    steps = applied(after, dealt(records, ranks, batch or 1, drop_last))
    unbatched = built(numbered(tmp_path, sizes, compression), before).options(threads=1)
    data = built(unbatched.batch(batch, drop_last=drop_last), after) if batch else unbatched
    names = [name for name, _ in allowed(before)]
    if (batch or 1) == 1 and not drop_last and "shuffle" not in names and len(records) % ranks:
        assume(not after)
        with pytest.raises(tb.Error, match="cannot share the last"):
            run(data, 0, ranks, workers)
        return
    shares = [run(data, rank, ranks, workers) for rank in range(ranks)]
    for rank, share in enumerate(shares):
        assert len(data.shard(rank=rank, world_size=ranks)) == len(steps)
        assert list(map(len, ids(share))) == [len(step[rank]) for step in steps]
        if "shuffle" not in names and (not compression or ranks * workers == 1):
            assert ids(share) == [step[rank] for step in steps]
    shuffled_part = names[names.index("shuffle") :] if "shuffle" in names else []
    if not after and not {"take", "skip"} & set(shuffled_part):
        assert not Counter(chained(chained(map(ids, shares)))) - Counter(records)

    if not steps:
        return
    stop %= len(steps)
    cursor = shares[0][stop][1]  # one rank's state serves them all
    for rank, share in enumerate(shares):
        assert ids(run(data, rank, ranks, workers, [cursor] * workers, stop + 1)) == ids(
            share[stop + 1 :]
        )
    if batch and not compression and not after:
        order = chained(ids(run(unbatched, 0, 1, 1)))
        left = order[sum(len(chained(step)) for step in steps[: stop + 1]) :]
        ranks, workers, batch = other
        expected = dealt(left, ranks, batch, drop_last)
        data = unbatched.batch(batch, drop_last=drop_last)
        for rank in range(ranks):
            resumed = run(data, rank, ranks, workers, [cursor] * workers, stop + 1)
            assert ids(resumed) == [step[rank] for step in expected]


def odd(example):
    return example["id"] % 2


def copies(example):
    return [example] * int(example["id"] % 3)


@settings(max_examples=120)
@given(
    sizes=SIZES,
    compression=st.sampled_from([None, "gzip"]),
    before=st.lists(st.one_of(REPEATS, SHUFFLES), max_size=1),
    stages=st.lists(
        st.one_of(
            REPEATS, SHUFFLES, st.sampled_from([("filter", odd), ("flat_map", copies)]), WINDOWS
        ),
        max_size=3,
    ),
    batch=st.sampled_from([None, 3]),
    repeats=st.integers(1, 2),
    ranks=st.integers(1, 2),
    workers=st.integers(1, 2),
    stop=st.integers(0, 99),
)
def test_chains_whose_counts_are_unknown(
    tmp_path, sizes, compression, before, stages, batch, repeats, ranks, workers, stop
):
    stages = [*before, ("flat_map", copies), *stages]
    data = built(numbered(tmp_path, sizes, compression), stages).options(threads=1)
    data = (data.batch(batch) if batch else data).repeat(repeats)
    stages = allowed(stages)
    if ranks * workers > 1 and any(name == "skip" and n for name, n in stages):
        # A later take(0) keeps the skip from ever being read.
        assume(("take", 0) not in stages)
        with pytest.raises(tb.Error, match="skip cannot split"):
            run(data, 0, ranks, workers)
        return
    shares = [run(data, rank, ranks, workers) for rank in range(ranks)]
    if not any(name in ("take", "skip") for name, _ in stages):
        expected = list(range(sum(sizes)))
        for name, argument in stages:
            if name == "filter":
                expected = [value for value in expected if value % 2]
            elif name == "flat_map":
                expected = [value for value in expected for _ in range(value % 3)]
            elif name == "repeat":
                expected *= argument
        assert Counter(chained(chained(map(ids, shares)))) == Counter(expected * repeats)
    for rank, share in enumerate(shares):
        if share:
            done = share[: stop % len(share) + 1]
            cursors = dict.fromkeys(range(workers), ()) | {
                worker: cursor for _, cursor, worker in done
            }
            assert ids(run(data, rank, ranks, workers, cursors, done[-1][2] + 1)) == ids(
                share[len(done) :]
            )
