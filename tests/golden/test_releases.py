"""What a release delivered and saved, this code delivers and resumes."""

import json

import pytest
from golden import recipes

CASES = {recipes.name_of(case): case for case in recipes.CASES}
RECORDS = [
    pytest.param(CASES[name], ranks, id=f"{path.stem}: {name}")
    for path in sorted(recipes.HERE.glob("*.jsonl"))
    for name, ranks in map(json.loads, path.read_text().splitlines())
]


def test_every_case_has_been_recorded():
    assert {record.values[0] for record in RECORDS} == set(recipes.CASES)


@pytest.mark.parametrize(("case", "ranks"), RECORDS)
def test_the_order_is_kept_and_the_state_resumes(case, ranks):
    for loader, rank in zip(recipes.loaders(case), ranks, strict=True):
        assert [recipes.described(loader) for _ in range(2)] == rank["epochs"]
    for loader, rank in zip(recipes.loaders(case), ranks, strict=True):
        loader.load_state_dict(rank["state"])
        assert recipes.described(loader) == rank["epochs"][1][recipes.STEPS_BEFORE_SAVING :]
