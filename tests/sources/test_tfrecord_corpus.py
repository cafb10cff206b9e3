"""Real files from public projects, against their recorded answers and TensorFlow."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from helpers import payloads_of, plain

import tfbridge as tb
from tfbridge.features import KIND_NAMES, FeatureList

ANSWERS = Path(os.environ.get("TFBRIDGE_CORPUS", ""), "expected.json")
EXPECTED = json.loads(ANSWERS.read_text())["tfrecord"] if ANSWERS.exists() else {"none": None}
DTYPES = {"int64": "int64", "float": "float32", "bytes": "string"}


def flattened(value):
    value = plain(value)
    return (
        [leaf for item in value for leaf in flattened(item)] if isinstance(value, list) else [value]
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_payloads(corpus, name):
    payloads = payloads_of(corpus / name)
    assert len(payloads) == EXPECTED[name]["records"]
    assert hashlib.sha256(b"".join(payloads)).hexdigest() == EXPECTED[name]["payloads_sha256"]


@pytest.mark.parametrize("name", EXPECTED)
def test_inferred_values_equal_tensorflows(corpus, tf, name):
    expected = EXPECTED[name]
    if expected["payload_kind"] not in ("Example", "SequenceExample", "none"):
        with pytest.raises(tb.SchemaError, match="parse=False"):
            tb.TFRecordDataset(corpus / name)
        return
    data = tb.TFRecordDataset(corpus / name)
    lists = {key for key, feature in data.features.items() if isinstance(feature, FeatureList)}
    assert lists == set(expected.get("feature_lists", ()))
    assert data.features.keys() - lists == set(expected["features"])
    compression = expected["compression"].replace("none", "")
    records = tf.data.TFRecordDataset(str(corpus / name), compression).batch(500)
    for batch, serialized in zip(data.batch(500), records, strict=True):
        specs = {}, {}
        for key, feature in data.features.items():
            kind = KIND_NAMES[feature.step.kind if key in lists else feature.kind]
            specs[key in lists][key] = tf.io.RaggedFeature(tf.as_dtype(DTYPES[kind]))
        context, steps, _ = tf.io.parse_sequence_example(serialized, *specs)
        for key, values in {**context, **steps}.items():
            assert list(map(flattened, batch[key])) == list(map(flattened, values.numpy()))


def test_shards_complete_each_others_schema(corpus):
    data = tb.TFRecordDataset(corpus / "tfrecord/ydf/toy.tfe-tfrecord@2")
    assert data.features["Bool_2"] == tb.Int((None,))
    assert len(list(data)) == 4
