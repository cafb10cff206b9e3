"""Skipping covers images wherever they are decoded, and is advised only where it would help."""

import pytest
from helpers import drain, encoded, example, flat, ints, photo, strings, write_payloads

import tfbridge as tb

DECODE = {"image": []}
CHAINS = {
    "examples": lambda data: data.map(dict).transform(DECODE),
    "batches": lambda data: data.map(dict).transform(DECODE).batch(2),
    "between maps": lambda data: data.map(dict).transform(DECODE).map(dict).batch(4),
    "after batch": lambda data: data.map(dict).batch(2).transform(DECODE).map(dict),
    "after a map of batches": lambda data: data.batch(4).map(dict).transform(DECODE),
    "filter": lambda data: data.filter(bool).transform(DECODE).batch(4),
    "mix": lambda data: tb.mix([data]).transform(DECODE).batch(4),
}


def dataset(folder, **options):
    png = encoded(photo(4, 4), "PNG")
    payloads = [
        example(id=ints(n), image=strings(png[:40] if n in (2, 3, 6) else png)) for n in range(8)
    ]
    path = write_payloads(folder / "data", payloads)
    return tb.TFRecordDataset(path, {"id": tb.Int(), "image": tb.Bytes()}, **options)


@pytest.mark.parametrize("name", CHAINS)
def test_an_image_that_is_decoded_after_a_function_can_be_skipped(tmp_path, caplog, name):
    with pytest.raises(tb.CorruptDataError, match=r'record 2, .*pass on_error="skip"'):
        drain(CHAINS[name](dataset(tmp_path)))
    loader = tb.Loader(CHAINS[name](dataset(tmp_path, on_error="skip")))
    assert (flat(loader), loader.stats()["skipped"]) == ([0, 1, 4, 5, 7], 3)
    assert ("record 6" in caplog.text, "on_error" in caplog.text) == (True, False)


def test_skipping_is_not_advised_where_it_is_on_or_cannot_help(tmp_path):
    summed = dataset(tmp_path, on_error="skip").batch(4).map(lambda batch: {**batch, "sum": 1})
    for data in (
        dataset(tmp_path, on_error="skip", max_errors=1).transform(DECODE),
        summed.transform(DECODE),
        tb.from_generator(lambda shard: [{"image": b"junk"}]).transform(DECODE),
    ):
        with pytest.raises(tb.CorruptDataError) as caught:
            drain(data)
        assert "on_error" not in str(caught.value)


def test_broken_framing_that_is_skipped_does_not_advise_skipping(tmp_path, caplog):
    data = dataset(tmp_path, on_error="skip")
    with open(data.files[0], "ab") as file:
        file.write(b"junk")
    assert flat(data) == list(range(8))
    assert ("cut short" in caplog.text, "on_error" in caplog.text) == (True, False)
