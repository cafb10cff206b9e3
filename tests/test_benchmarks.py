"""The benchmarks' value check and verdicts. Nothing here is timed."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

# The benchmarks are run from the checkout and never installed.
sys.path.append(str(Path(__file__).parent.parent))

from benchmarks import workloads
from benchmarks.check import find_mismatch
from benchmarks.child import Reader
from benchmarks.contenders import bridge
from benchmarks.results import OURS, Comparison, Result
from benchmarks.spec import Columns, Contender, Job

EXPECTED = {
    "id": 2**60 + np.arange(4),
    "image": np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 2, 3),
}


def delivered(rows: tuple[int, ...] = (2, 0, 3, 1, 0)) -> Columns:
    return {name: column[list(rows)] for name, column in EXPECTED.items()}


def test_order_repeats_and_scalars_in_lists_are_accepted() -> None:
    values = delivered()
    values["id"] = values["id"][:, None]
    assert find_mismatch(values, EXPECTED, 0) is None


@pytest.mark.parametrize(("change", "caught"), [(2e-7, False), (1e-5, True), (np.nan, True)])
def test_one_wrong_float_is_caught_beyond_the_tolerance(change: float, caught: bool) -> None:
    values = delivered()
    values["image"][4, 1, 2] += change
    mismatch = find_mismatch(values, EXPECTED, 1e-6)
    assert (mismatch is not None) == caught
    assert not caught or "example 4 matches no record: 'image'" in mismatch


def test_a_large_integer_that_is_off_by_one_is_caught() -> None:
    values = delivered()
    values["id"][2] += 1
    assert "'id' differs from the nearest by 1 " in find_mismatch(values, EXPECTED, 0)


def test_fields_out_of_step_are_caught() -> None:
    values = delivered()
    values["id"] = values["id"][::-1]
    assert "matches no record" in find_mismatch(values, EXPECTED, 0)


def test_a_lost_record_is_caught() -> None:
    assert "1 of 4 records" in find_mismatch(delivered((0, 1, 2, 2)), EXPECTED, 0)


def test_a_wrong_dtype_shape_or_field_is_caught() -> None:
    values = delivered()
    for image in (values["image"].astype(np.float64), values["image"].reshape(-1, 3, 2)):
        assert "expected float32[2, 3]" in find_mismatch(values | {"image": image}, EXPECTED, 0)
    assert "fields are" in find_mismatch({"id": values["id"]}, EXPECTED, 0)


@pytest.mark.parametrize("error", [0, 1])
def test_a_contender_is_checked_beyond_its_first_pass(error: int) -> None:
    late = delivered()
    late["image"][0, 0, 0] += error
    reader = Reader()
    reader.load(Contender("peer", lambda job: itertools.cycle([delivered(), late]), imports=()))
    mismatch = reader.check(Job([], batch=5, buffer=1, cores=1), EXPECTED, 0)
    assert (mismatch is not None) == bool(error)


def test_the_fastest_peer_decides_and_a_failed_one_withholds_the_verdict() -> None:
    ours = Result(OURS, OURS, rates=[900, 100, 400])
    fast = Result("peer", "peer (fast)", rates=[200])
    others = [Result("peer", "peer", rates=[50]), Result("gone", "gone", absent=True)]
    comparison = Comparison("", [ours, fast, *others], required=3)
    assert (comparison.ratio(ours), comparison.met(ours)) == (2, False)
    fast.error = "wrong values"
    assert comparison.met(ours) is None


def test_extras_name_peers_that_exist() -> None:
    for workload in workloads.discover().values():
        named = set() if workload.is_recipe else {workload.unbatched_peer, workload.cold_peer}
        assert named <= {p.name for p in workload.peers}


def test_a_tolerance_for_pixels_does_not_excuse_a_wrong_label() -> None:
    values = delivered()
    values["image"] += 0.1
    assert find_mismatch(values, EXPECTED, 1) is None
    values["id"] += 1
    assert "'id' differs from the nearest by 1 (tolerance 0)" in find_mismatch(values, EXPECTED, 1)


def test_a_peers_own_tolerance_does_not_loosen_ours() -> None:
    workload = workloads.discover()["jpeg"]
    assert all(workload.tolerance_for(peer) > 0 for peer in workload.peers)
    assert workload.tolerance_for(bridge.contender(workload)) == 0
