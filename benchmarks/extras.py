"""Measurements beyond the headline ratio: other settings, a cold disk and more data."""

from collections.abc import Iterator
from functools import partial

from benchmarks import runner
from benchmarks.contenders import bridge
from benchmarks.data import Data
from benchmarks.results import Comparison, Result
from benchmarks.runner import Trial
from benchmarks.spec import Contender

NAMES = ("settings", "unbatched", "cold", "scale")
SCALE = 10
BYTES_PER_RECORD = 16


def settings(data: Data, rounds: int, seconds: float) -> Comparison:
    workload = data.workload
    ours = partial(bridge.contender, workload, touched=True)
    contenders = [
        ours("2 threads", threads=2),
        ours("1 thread", threads=1),
        ours("DataLoader, 2 workers", workers=2),
        ours("tb.Loader, 2 workers", workers=2, loader=True),
        *([] if workload.is_recipe else [ours("uniform shuffle", uniform=True)]),
    ]
    results = runner.steady_state(data, contenders, rounds, seconds)
    return Comparison(f"{workload.name}: settings", results, against=contenders[0].label)


def unbatched(data: Data, peers: list[Contender], rounds: int, seconds: float) -> Comparison:
    workload = data.workload
    contenders = [bridge.unbatched_contender(workload)]
    contenders += [peer for peer in peers if peer.name == workload.unbatched_peer]
    return Comparison(
        f"{workload.name}: unbatched, DataLoader(batch_size={workload.batch}), a worker per core",
        runner.steady_state(data, contenders, rounds, seconds),
        required=1.0,
    )


def cold(data: Data, peers: list[Contender], rounds: int) -> Comparison:
    workload = data.workload
    contenders = [bridge.contender(workload)]
    contenders += [peer for peer in peers if peer.name == workload.cold_peer]
    trials = [Trial(each.label, each, data.files(), workload.records) for each in contenders]
    results = runner.from_start(data, trials, rounds, cold=True)
    # Eviction is only advice, and some file systems ignore it.
    fetched = [f"{r.label} {min(r.disk_bytes) / 1e6:,.0f} MB" for r in results if r.valid]
    return Comparison(
        f"{workload.name}: one pass from a cold page cache",
        results,
        required=1.0,
        note=f"Least read from storage in a round: {', '.join(fetched)}.",
    )


def scale(data: Data, rounds: int, *, uniform: bool) -> Comparison:
    workload = data.workload
    ours = bridge.contender(workload, uniform=uniform)
    # Both read equally many examples, so that only the size of the data differs.
    examples = SCALE * workload.records
    trials = [
        Trial(f"{ours.label}, 1x data, {SCALE} passes", ours, data.files(), examples),
        Trial(f"{ours.label}, {SCALE}x data, 1 pass", ours, data.multiplied(SCALE), examples),
    ]
    small, large = runner.from_start(data, trials, rounds, cold=False)
    shuffle = "uniform shuffle" if uniform else "shuffle buffer"
    return Comparison(
        f"{workload.name}: {SCALE} times the data, {shuffle}",
        [small, large],
        against=small.label,
        note=_growth(small, large, examples - workload.records),
    )


def _growth(small: Result, large: Result, added_records: int) -> str:
    if not (small.valid and large.valid):
        return ""
    growth, allowed = large.peak - small.peak, BYTES_PER_RECORD * added_records
    noise = max(max(result.peaks) - min(result.peaks) for result in (small, large))
    if growth <= allowed:
        verdict = "met"
    elif growth <= allowed + noise:
        verdict = "over, by less than the rounds differ"
    else:
        verdict = "NOT MET"
    return (
        f"Peak memory changed by {growth / 1e6:+.1f} MB, {growth / added_records:+.1f} bytes for "
        f"each added record; rounds differ by {noise / 1e6:.1f} MB. "
        f"At most {BYTES_PER_RECORD} bytes a record: {verdict}."
    )


def measure(
    names: list[str], data: Data, peers: list[Contender], rounds: int, seconds: float
) -> Iterator[Comparison]:
    if "settings" in names:
        yield settings(data, rounds, seconds)
    if data.workload.is_recipe:
        return
    if "unbatched" in names:
        yield unbatched(data, peers, rounds, seconds)
    if "cold" in names:
        yield cold(data, peers, rounds)
    if "scale" in names:
        yield scale(data, rounds, uniform=False)
        yield scale(data, rounds, uniform=True)
