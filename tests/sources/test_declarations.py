"""A declaration or an argument that cannot be what was meant is refused."""

import re
from itertools import islice

import pytest
from helpers import drain, entry, example, field, flat, floats, ints, strings, write_payloads

import tfbridge as tb
from tfbridge.sources.example import sampling

USUAL = example(label=ints(1), input_ids=ints(1, 2), sensor_1=floats(1))
OPTIONAL = {
    "default": (tb.Int(default=0), ints(7)),
    "the default itself": (tb.Int(default=0), ints(0)),
    "variable": (tb.Int((None,)), ints(7)),
    "empty": (tb.Int((None,)), ints()),
    "text": (tb.Text(default=""), strings(b"x")),
    "texts": (tb.Text((None,)), strings(b"x")),
}


def advised(caught):
    return eval(f"dict({re.search('absent=.*', str(caught.value))[0]})")


@pytest.fixture
def large(monkeypatch):
    """Only the first and the last file are sampled."""
    monkeypatch.setattr(sampling, "_MOST_FILES", 2)


@pytest.mark.parametrize("name", ["lable", "Label", "labels", "input_id"])
def test_a_misspelt_optional_feature_is_refused_at_once(tmp_path, name):
    path, features = write_payloads(tmp_path / "data", [USUAL] * 50), {name: tb.Int(default=3)}
    with pytest.raises(tb.SchemaError, match=f"data, field '{name}': .*did you mean") as caught:
        tb.TFRecordDataset(path, features)
    assert flat(tb.TFRecordDataset(path, features, **advised(caught)), name) == [3] * 50


@pytest.mark.parametrize("name", ["tokens", "sensor_2"])
@pytest.mark.parametrize("kind", OPTIONAL)
def test_a_feature_that_no_record_has_is_refused_when_read(tmp_path, name, kind):
    path, features = write_payloads(tmp_path / "data", [USUAL] * 50), {name: OPTIONAL[kind][0]}
    data = tb.TFRecordDataset(path, features, on_error="skip")
    with pytest.raises(tb.SchemaError, match=r"no record has this feature.*'input_ids'") as caught:
        next(iter(data))
    assert len(drain(tb.TFRecordDataset(path, features, **advised(caught)))) == 50


def test_a_feature_list_that_no_record_has_is_refused(tmp_path):
    path = write_payloads(tmp_path / "data", [USUAL + field(2, entry("steps", field(1, ints(1))))])
    with pytest.raises(tb.SchemaError, match="did you mean 'steps'"):
        tb.TFRecordDataset(path, sequence_features={"step": tb.Int(default=[])})


@pytest.mark.parametrize("workers", [0, 2])
def test_in_large_data_it_is_refused_before_a_pass_ends(tmp_path, large, workers):
    files = [write_payloads(tmp_path / name, [USUAL] * 200) for name in "abcd"]
    data = tb.TFRecordDataset(files, {"tokens": tb.Int((None,))})
    assert next(iter(data))["tokens"].tolist() == []
    for make in (
        lambda data: data,
        lambda data: data.repeat(),
        lambda data: data.take(20),
        lambda data: data.skip(780),
        lambda data: data.filter(bool).take(20),
    ):
        chain = make(tb.TFRecordDataset(files, data.features)).batch(10)
        with pytest.raises(tb.SchemaError, match="no record has this feature"):
            drain(islice(tb.Loader(chain, num_workers=workers), 80))


@pytest.mark.parametrize("kind", OPTIONAL)
@pytest.mark.parametrize("place", [1, 2, 3])
def test_a_feature_that_one_record_has_is_read(tmp_path, large, kind, place):
    feature, value = OPTIONAL[kind]
    files = [
        write_payloads(
            tmp_path / str(n), [USUAL] * 199 + [example(rare=value) if n == place else USUAL]
        )
        for n in range(4)
    ]
    data = tb.TFRecordDataset(files, {"rare": feature}).batch(10)
    assert len(drain(data)) == 2 * len(drain(data.shard(rank=0, world_size=2))) == 80


def test_every_rank_refuses_what_is_surely_absent(tmp_path):
    data = tb.TFRecordDataset(write_payloads(tmp_path / "a", [USUAL] * 4), {"x": tb.Int(default=0)})
    with pytest.raises(tb.SchemaError, match="no record has this feature"):
        next(iter(data.shard(rank=1, world_size=2)))


def test_the_search_for_a_rare_feature_is_made_once(tmp_path, large, caplog):
    rows = [[USUAL] * 40, [USUAL], [example(rare=ints(7))], [USUAL]]
    files = [write_payloads(tmp_path / str(n), payloads) for n, payloads in enumerate(rows)]
    for _ in range(2):
        data = tb.TFRecordDataset(files, {"rare": tb.Int(default=0)})
        assert flat(data.take(2), "rare") == [0, 0]
    assert caplog.text.count("being searched; absent=['rare']") == 1


def test_absent_names_only_declared_features(tmp_path):
    with pytest.raises(ValueError, match="'other', which is not a declared"):
        tb.TFRecordDataset(
            write_payloads(tmp_path / "a", [USUAL]), {"label": tb.Int()}, absent="other"
        )


def test_a_function_or_a_word_does_not_pass_for_true(tmp_path):
    path = write_payloads(tmp_path / "data", [USUAL])
    with pytest.raises(TypeError, match=r"parse=False and add \.map"):
        tb.TFRecordDataset(path, parse=len)
    data = tb.TFRecordDataset(path, parse=False)
    assert list(data.map(lambda example: len(example["record"]))) == [len(USUAL)]
    for call in (
        lambda: tb.TFRecordDataset(path, parse="False"),
        lambda: tb.TFRecordDataset(path, with_key=len),
        lambda: data.batch(2, drop_last="no"),
        lambda: data.shard(even="false"),
        lambda: data.shuffle(shuffle_files=sorted),
    ):
        with pytest.raises(TypeError, match="must be True or False"):
            call()


@pytest.mark.parametrize(
    "absurd",
    [
        lambda data: data.batch(10**12),
        lambda data: data.repeat().shuffle(10**12),
        lambda data: data.options(read_ahead=10**9),
        lambda data: data.options(threads=10**9),
        lambda data: data.map(dict, threads=10**9),
        lambda data: tb.Loader(data, num_workers=10**9),
        lambda data: tb.Loader(data, prefetch=10**9),
        lambda data: tb.prefetch_to_device([], "cpu", 10**9),
        lambda data: tb.vision.Resize((10**6, 10**6)),
        lambda data: tb.TFRecordDataset(data.files, {"label": tb.Int((10**10,))}),
    ],
)
def test_an_absurd_size_is_refused_at_once(tmp_path, absurd):
    data = tb.TFRecordDataset(write_payloads(tmp_path / "data", [USUAL] * 3))
    with pytest.raises(ValueError, match=r"at most|no record can hold"):
        absurd(data)
    assert len(drain(data.shuffle(10**12).batch(10**8))) == 1
