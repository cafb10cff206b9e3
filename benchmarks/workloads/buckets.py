"""The documents of `packed`, in padded batches of similar length and at most 32,768 tokens."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.contenders import tf_data
from benchmarks.spec import Batch, Columns, Contender, Job
from benchmarks.workloads import packed

MAX_TOKENS = 32_768


def _dataset(job: Job) -> Any:
    return packed.documents(job).bucket("ids", max_tokens=MAX_TOKENS, pad=0)


def _tf_data(buckets: int, job: Job) -> Iterable[Batch]:
    import tensorflow as tf

    longest = np.geomspace(32, packed.LENGTH, buckets).round().astype(int).tolist()
    # The lengths are worked out for many documents at once, which is faster than for each.
    data = packed.parsed_by_tf(job).map(lambda ids: {"ids": ids, "ids_lengths": ids.row_lengths()})
    data = data.unbatch().map(dict)  # which makes each ragged row a plain tensor
    data = data.bucket_by_sequence_length(
        lambda one: tf.cast(one["ids_lengths"], tf.int32),
        [length + 1 for length in longest[:-1]],
        [MAX_TOKENS // length for length in longest],
    )
    return data.prefetch(tf.data.AUTOTUNE)


def _tokens(batch: Batch) -> int:
    return int(batch["ids_lengths"].numpy().sum())


def _documents(batches: list[Columns], expected: Columns) -> Columns:
    for batch in batches:
        lengths = np.count_nonzero(batch["ids"], axis=1)
        if batch["ids"].size > MAX_TOKENS or (lengths != batch["ids_lengths"]).any():
            raise ValueError("a batch is too large, or its lengths are wrong")
    return packed.as_table(row for batch in batches for row in batch["ids"])


WORKLOAD = replace(
    packed.WORKLOAD,
    name="buckets",
    batch=12_000,  # for the check, which must outlast the slowest bucket to fill
    required=20,
    dataset=_dataset,
    peers=tuple(
        Contender(
            tf_data.NAME,
            partial(_tf_data, count),
            ("tensorflow",),
            tf_data.PACKAGES,
            f"{count} buckets",
        )
        for count in (8, 48)
    ),
    size=_tokens,
    as_examples=_documents,
)
