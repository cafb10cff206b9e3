"""The checker passes a right port, and catches each kind of wrong one."""

import numpy as np
import pytest
from helpers import ID, photo, write_ids

import tfbridge as tb
from tfbridge.parity import compare, queue_reference, tf_data_reference
from tfbridge.vision import Normalize, Resize

FEATURES = {"image": tb.Image(3), "label": tb.Int()}
ORDERS = pytest.mark.parametrize("ordered", [True, False])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tb.TFRecordWriter(tmp_path_factory.mktemp("data") / "a@3", features=FEATURES) as writer:
        for number in range(30):
            writer.write({"image": photo(20, 24, seed=number), "label": number % 7})
    return writer.files


@pytest.fixture(scope="module")
def reference(tf, files):
    def resize(example):
        return {**example, "image": tf.compat.v1.image.resize_images(example["image"], (8, 9))}

    return list(queue_reference(files, FEATURES, batch_size=4, map=resize))


def port(files, ordered, method="tf1", scale=1):
    ops = [Resize((8, 9), method), Normalize(0, scale)]
    data = tb.TFRecordDataset(files, FEATURES).transform({"image": ops})
    return data if ordered else data.shuffle()


@ORDERS
def test_a_right_port_passes(files, reference, ordered):
    report = compare(port(files, ordered).batch(4), reference, ordered=ordered)
    assert report.ok, report
    assert report.batch_sizes == ([4] * 7 + [2],) * 2
    assert "agree" in str(report)


@ORDERS
@pytest.mark.parametrize("scale", [1, 1.00001])
def test_a_dropped_record_and_a_duplicate_are_caught(files, reference, ordered, scale):
    examples = list(port(files, ordered, scale=scale))
    dropped = compare(examples[:5] + examples[6:], reference, ordered=ordered, atol=0.01)
    assert (len(dropped.missing), len(dropped.problems)) == (1, 1)
    assert not ordered or dropped.missing == [5]
    doubled = compare([*examples, examples[3]], reference, ordered=ordered, atol=0.01)
    assert (doubled.repeated, len(doubled.problems), bool(doubled)) == ([30], 1, False)


@ORDERS
def test_a_swapped_label_is_caught(files, reference, ordered):
    examples = list(port(files, ordered))
    other = next(one for one in examples[9:] if one["label"] != examples[8]["label"])
    gap = abs(int(examples[8]["label"] - other["label"]))
    examples[8]["label"], other["label"] = other["label"], examples[8]["label"]
    report = compare(examples, reference, ordered=ordered)
    assert (report.differing, report.first_difference[:3]) == (2, ("label", 8, gap))
    assert "'label'" in str(report)


@ORDERS
def test_a_wrong_resize_is_caught(files, reference, ordered):
    report = compare(
        port(files, ordered, "bilinear").batch(4), reference, ordered=ordered, atol=1e-3
    )
    assert (report.differing, report.first_difference.field) == (30, "image")
    assert report.first_difference.largest_error > 20


def test_another_order_or_batch_size_is_caught(files, reference):
    assert compare(port(files, False).batch(4), reference).problems[0].startswith("the order")
    assert compare(port(files, True).batch(5), reference).problems == ["the batch sizes differ"]


@pytest.mark.parametrize("kind", ["tf.data", "queue", "joined queues"])
def test_a_buffer_a_tenth_of_the_size_is_caught(tf, tmp_path, kind):
    files = write_ids(tmp_path, [700, 700, 600])
    if kind == "tf.data":
        theirs = list(tf_data_reference(files, batch_size=20, buffer_size=300, seed=5))
    else:
        options = {"min_after_dequeue": 260, "num_threads": 2, "join": "join" in kind}
        theirs = list(queue_reference(files, batch_size=20, **options))
    data = tb.TFRecordDataset(files, ID)
    assert compare(data.shuffle(300).batch(20), theirs, ordered=False)
    small, keyed = data.shuffle(30).batch(20), []
    for ours in (small, list(small)):
        keyed += compare(ours, theirs, ordered=False).problems
    assert keyed == ["ours is mixed much less than the reference"] * 2


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_every_kind_of_feature_equals_both_references(tf, tmp_path, compression):
    features = {
        "raw": tb.Raw("int16", (None, 2)),
        "tensor": tb.SerializedTensor("float64", (3,)),
        "text": tb.Text((None,)),
        "pairs": tb.Int((None, 2), dtype="int32"),
        "absent": tb.Float((2,), default=[0.5, np.nan]),
    }
    steps = {"frames": tb.Image(), "words": tb.Int((None,))}
    with tb.TFRecordWriter(
        tmp_path / "a@3", compression=compression, features=features | steps
    ) as writer:
        for n in range(14):
            pairs = np.full((n % 3, 2), n)
            context = {"raw": pairs, "tensor": [n, 1, 2], "text": ["é"] * (n % 3), "pairs": pairs}
            lists = {"frames": [photo(4, 5, seed=n)] * (1 + n % 2), "words": [[n] * (n % 3), [1]]}
            writer.write(context, sequences=lists)
    data = tb.TFRecordDataset(
        writer.files, features, sequence_features=steps, absent=["absent"], cycle_length=2
    )
    shuffled = {"buffer_size": 5, "seed": 3, "num_epochs": 2, "cycle_length": 2}
    theirs = tf_data_reference(writer.files, data.features, batch_size=4, **shuffled)
    assert (report := compare(data.shuffle(5, seed=3).repeat(2).batch(4), theirs)), report
    theirs = queue_reference(writer.files, data.features, batch_size=4)
    assert (report := compare(data.batch(4), theirs, ordered=False)), report


def test_a_users_own_tf_data_pipeline_is_a_reference(tf, tmp_path):
    data = tb.TFRecordDataset(write_ids(tmp_path, [9])).batch(4)
    numbers = tf.data.Dataset.range(9).batch(4)
    assert compare(tb.Loader(data), numbers.map(lambda n: {"id": n}))
    assert "only ours has it" in str(compare(data, numbers.map(lambda n: {"other": n})))


def test_single_vectors_are_not_taken_for_batches(files):
    data = tb.TFRecordDataset(files, FEATURES).map(lambda one: {"x": one["image"][0, 0]})
    assert compare(data, list(data))


def test_lists_of_rows_are_parsed_alike_and_a_lists_default_is_refused(tf, tmp_path):
    features, steps = {"column": tb.Int((None, 1))}, {"pairs": tb.Int((None, 2))}
    with tb.TFRecordWriter(tmp_path / "a") as writer:
        for n in range(1, 5):
            writer.write({"column": [n] * n}, sequences={"pairs": [[n, 1] * n, [2, 3]]})
    data = tb.TFRecordDataset(writer.files, features, sequence_features=steps)
    theirs = tf_data_reference(writer.files, data.features, batch_size=2)
    assert (report := compare(data.batch(2), theirs)), report
    with pytest.raises(ValueError, match="take no default"):
        list(tf_data_reference(writer.files, {"x": tb.Int((None,), default=[7])}, batch_size=2))


def test_values_are_compared_and_not_their_types():
    def single(*values):
        return [{"x": value} for value in values]

    assert not compare(single(np.array(2**64 - 1, np.uint64)), single(np.array(-1)))
    assert not compare(single(2**60), single(2**60 + 1), ordered=False)
    assert "order" in str(compare(single(1, 2, 3), single(3.0, 2.0, 1.0)))
    assert compare(single("\udcff"), single(b"\xff"))
