"""Language-model sequences: 512 token ids, a mask and a label."""

import numpy as np

from benchmarks.records import Field, Records
from benchmarks.spec import Columns
from benchmarks.workloads._numeric import numeric_workload

LENGTH = 512
VOCABULARY = 32_000

LAYOUT = Records(
    {"ids": Field("int", (LENGTH,)), "mask": Field("int", (LENGTH,)), "label": Field("int")}
)


def draw(rng: np.random.Generator, count: int) -> Columns:
    lengths = rng.integers(LENGTH // 4, LENGTH, size=(count, 1), endpoint=True)
    return {
        # Log-uniform ids follow Zipf's law, so varint lengths are as hard to predict as in text.
        "ids": (VOCABULARY ** rng.random((count, LENGTH))).astype(np.int64),
        "mask": (np.arange(LENGTH) < lengths).astype(np.int64),
        "label": rng.integers(2, size=count),
    }


WORKLOAD = numeric_workload("tokens", LAYOUT, draw, count=200_000, batch=256, required=3)
