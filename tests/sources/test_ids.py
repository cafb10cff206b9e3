import pickle
import random

import numpy as np
import psutil
import pytest
import torch
from helpers import drain, example, ints, items, loader, strings, write_payloads

import tfbridge as tb

DRAW = random.Random(0)
WORDS = [b"", *(DRAW.randbytes(n) for n in [*range(1, 300), 1023, 1024, 1025, 70_000])]
WORDS += [word.hex().encode() for word in WORDS[:99]]


def read(folder, rows, feature, **options):
    payloads = [example(n=ints(1)) if row is None else example(x=strings(*row)) for row in rows]
    return tb.TFRecordDataset(write_payloads(folder / "a", payloads), {"x": feature}, **options)


def references(tf):
    for buckets in (1, 1000, 2**63 - 1):
        yield (
            lambda shape, n=buckets: tb.Hashed(n, shape, default=["?"] if shape == () else None),
            lambda words, n=buckets: tf.strings.to_hash_bucket_fast(words, n),
        )
    for oov in (1, 7):
        known = [word.hex().encode() for word in WORDS[:300:2]]  # Keras keeps only text
        layer = tf.keras.layers.StringLookup(vocabulary=known, num_oov_indices=oov)
        yield (
            lambda shape, oov=oov, known=known: tb.Lookup(
                known, oov=oov, shape=shape, default=["?"] if shape == () else None
            ),
            layer,
        )


def test_ids_are_tensorflows_and_keras(tf, tmp_path):
    for ours, theirs in references(tf):
        *expected, stand_in = theirs(tf.constant([*WORDS, b"?"])).numpy().tolist()
        singles = read(tmp_path, [*([word] for word in WORDS), None], ours(()))
        assert items(singles.batch(999), "x") == [[*expected, stand_in]]
        pairs = read(tmp_path, [WORDS[:2], WORDS[2:4]], ours((2,)))
        assert items(pairs, "x") == [expected[:2], expected[2:4]]
        lists = read(tmp_path, [WORDS[:5], [], None, WORDS[5:]], ours((None,)))
        assert items(lists.batch(4), "x") == [[expected[:5], [], [], expected[5:]]]


@pytest.mark.parametrize("oov", [0, 1, 3])
def test_a_file_and_a_saved_vocabulary_are_read_as_keras_reads_them(tf, tmp_path, oov):
    words = ["the", "naïve", "New York", " x", "12"]
    (file := tmp_path / "words.txt").write_text("\n".join(words) + "\n")
    layer = tf.keras.layers.StringLookup(vocabulary=str(file), num_oov_indices=oov)
    asked = [word.encode() for word in [*words, *["other", "x", ""] * bool(oov)]]
    for vocabulary in (file, words, np.array(words), layer.get_vocabulary()):
        feature = tb.Lookup(vocabulary, oov=oov, shape=(None,))
        assert items(read(tmp_path, [asked], feature), "x") == [layer(asked).numpy().tolist()]
        assert feature.size == layer.vocabulary_size()


def test_a_file_as_people_save_it(tmp_path):
    file = tmp_path / "words.txt"
    for content in (b"a\nb\nc", b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n", b"a\rb\rc\r"):
        file.write_bytes(content)
        assert tb.Lookup(file) == tb.Lookup(["a", "b", "c"])
    for content, problem in (
        (b"a\n\nb", "line 2 is empty"),
        (b"a\nb\na", "lines 1 and 3 are both 'a'"),
        (b"word,count\na,5\nb,3", "second column"),
        (b"a\t5\nb\t3", "second column"),
        (b"     50 a\n      3 b", "second column"),
        (b",word\n0,a\n1,b", "second column"),
        (b"a,0.5\nb,0.25", "second column"),
        (b'["a", "b"]', "JSON"),
        (b'{\n "a": 1,\n "b": 2\n}', "JSON"),
        ("a\nb".encode("utf-16"), "not UTF-8"),
    ):
        file.write_bytes(content)
        with pytest.raises(tb.Error, match=f"words.txt: .*{problem}"):
            tb.Lookup(file)
    file.write_text("[UNK]\na")
    for wrong in (
        file,
        ["", "[UNK]", "a"],
        ["[UNK]", "[UNK]", "a"],
        [],
        ["a", "a"],
        [1],
        {"a", "b"},
        {"a": 5, "b": 2},
    ):
        with pytest.raises((TypeError, ValueError)):
            tb.Lookup(wrong)


@pytest.mark.parametrize("shape", [(), (None,)])
def test_an_unknown_string_is_named(tmp_path, shape):
    rows, feature = [[b"a"], [b"b\xff"], [b"a"]], tb.Lookup(["a"], oov=0, shape=shape)
    with pytest.raises(tb.SchemaError, match=r"record 1, .*'x': 'b.+xff' is not in the vocabulary"):
        drain(read(tmp_path, rows, feature).batch(3))
    assert len(drain(read(tmp_path, rows, feature, on_error="skip"))) == 2


def test_records_that_do_not_fit_say_what_to_declare(tmp_path):
    with pytest.raises(tb.SchemaError, match=r'record 1.*give default=""'):
        drain(read(tmp_path, [[b"a"], None], tb.Hashed(9)))
    with pytest.raises(tb.SchemaError, match=r"2 strings.*shape=\(None,\)"):
        drain(read(tmp_path, [[b"a", b"b"]], tb.Hashed(9)))
    with pytest.raises(tb.SchemaError, match=r"holds int64 values.*tb.Int"):
        drain(tb.TFRecordDataset(read(tmp_path, [None], tb.Bytes()).files, {"n": tb.Hashed(9)}))


def test_feature_lists_windows_and_facts(tmp_path):
    with tb.TFRecordWriter(tmp_path / "a") as writer:
        writer.write({"flat": ["b", "a"]}, sequences={"x": [["a"], ["b", "?"]]})

    def of(words, oov=1):
        one = tb.Lookup(words, shape=(None,), oov=oov)
        return tb.TFRecordDataset(tmp_path / "a", {"flat": one}, sequence_features={"x": one})

    assert items(of(["a", "b"]), "x") == [[[1], [2, 0]]]
    assert items(of(["a", "b"]).windows({"flat": 0}), "flat") == [2, 1]
    with pytest.raises(tb.SchemaError, match=r"'\?' is not in"):
        drain(of(["a", "b"], 0))
    for words, ids in (
        (["a", "b"], [[2, 1]]),
        (["b", "a"], [[1, 2]]),
    ):  # neither is cached for both
        pairs = tb.TFRecordDataset(tmp_path / "a", {"flat": tb.Lookup(words, shape=2)})
        assert pairs.column("flat").tolist() == ids
        assert items(pickle.loads(pickle.dumps(pairs)), "flat") == ids


def test_bytes_that_are_not_text_are_words_too(tmp_path):
    data = read(tmp_path, [WORDS[:300]], tb.Lookup(WORDS[:300], oov=0, shape=(None,)))
    assert items(data, "x") == [[*range(300)]]


def test_datasets_with_other_ids_are_not_joined(tmp_path):
    one, other = (read(tmp_path, [[b"a"]], tb.Lookup(words)) for words in (["a", "b"], ["b", "a"]))
    with pytest.raises(ValueError, match="same declaration"):
        tb.mix([one, other])


def test_a_variable_field_feeds_an_embedding_bag(tmp_path):
    data = read(tmp_path, [[b"a", b"b"], [], [b"b"]], tb.Lookup(["a", "b"], shape=(None,)))
    ids, weights = next(iter(data.batch(3)))["x"], torch.tensor([[0.0], [1], [10]])
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, mode="sum", include_last_offset=True)
    assert bag(ids.values, ids.offsets).tolist() == [[11], [0], [10]]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_one_table(tmp_path, start):
    word = "a word that is long enough to make a large table, number {}!"
    (tmp_path / "words").write_text("\n".join(map(word.format, range(500_000))))
    feature = tb.Lookup(tmp_path / "words")
    data = read(tmp_path, [[word.format(n).encode()] for n in range(0, 500_000, 1000)], feature)
    batches = iter(loader(data.batch(50).repeat(), 2, multiprocessing_context=start))
    assert items([next(batches) for _ in range(10)], "x")[-1][-1] == 499_001
    size = feature.vocabulary.table.values.nbytes
    for worker in batches._workers:
        maps = psutil.Process(worker.pid).memory_maps(grouped=False)
        if start == "spawn":
            assert any("tfbridge-rows" in one.path and one.size >= size for one in maps)
        else:
            address = feature.vocabulary.table.values.ctypes.data
            bounds = [[int(end, 16) for end in one.addr.split("-")] for one in maps]
            (own,) = [m for m, (a, b) in zip(maps, bounds, strict=True) if a <= address < b]
            assert own.private_dirty < size / 2
    batches._shutdown_workers()
