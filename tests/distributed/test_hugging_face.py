import pytest
from documents import drawn
from helpers import chained

TOKENS = chained(drawn(60, 12))


@pytest.fixture(scope="module")
def results(ranks):
    return ranks("hugging_face.py")


@pytest.mark.parametrize("run", ["indexed", "rows", "buckets", "uncounted"])
def test_each_epoch_trains_on_every_token_once(results, run):
    first, second = results(run)
    tokens = TOKENS[: 44 * 8] if run == "indexed" else TOKENS
    seen = chained(chained(zip(first["seen"], second["seen"], strict=True)))
    epochs = [seen[at : at + len(tokens)] for at in range(0, len(seen), len(tokens))]
    assert [*map(sorted, epochs)] == [tokens] * 3
    assert epochs[0] != epochs[1] and first["steps"] == first["planned"]


@pytest.mark.parametrize("run", ["indexed 8", "rows 6", "rows 8", "buckets 7", "uncounted 8"])
def test_a_killed_run_ends_with_the_weights_of_a_whole_one(results, run):
    for whole, resumed in zip(results(run.split()[0]), results(run), strict=True):
        assert 0 < len(resumed["seen"]) < len(whole["seen"])
        assert resumed["seen"] == whole["seen"][-len(resumed["seen"]) :]
        assert resumed["weights"] == whole["weights"]
        if run.startswith(("rows", "buckets")):
            assert resumed["loaded"] == len(resumed["seen"])


@pytest.mark.parametrize("check", ["evaluated", "evaluated by the mixin"])
def test_evaluation_scores_each_row_once(results, check):
    assert -(-len(TOKENS) // 8) % 8, "the ranks' last batches must differ"
    assert results(check) == [TOKENS] * 2


@pytest.mark.parametrize(
    ("check", "advice"),
    [
        ("shared twice", "data.indexed(), or stream with `class Trainer(tb.TrainerMixin"),
        ("one length", "would cut the longer ones short"),
        ("skipping", "give the dataset to `class Trainer(tb.TrainerMixin"),
        ("other batch size", "the same ranks and batches"),
        ("no place", "set ignore_data_skip=True"),
    ],
)
def test_what_would_lose_data_is_refused_with_advice_for_a_trainer(results, check, advice):
    assert [advice in error for error in results(check)] == [True, True], results(check)


def test_ignoring_the_place_at_an_epochs_end_starts_the_next(results):
    assert [one["seen"] for one in results("afresh 6")] == [
        one["seen"] for one in results("rows 6")
    ]
