"""Click-log rows of about 750 bytes: 13 floats, 26 categories and a label."""

import numpy as np

from benchmarks.records import Field, Records
from benchmarks.spec import Columns
from benchmarks.workloads._numeric import numeric_workload

FLOATS = [f"num_{number:02}" for number in range(13)]
# Vocabularies from ten to ten million, so that varints take one to four bytes.
VOCABULARIES = {
    f"cat_{number:02}": int(size) for number, size in enumerate(np.geomspace(10, 1e7, 26))
} | {"label": 2}

LAYOUT = Records(dict.fromkeys(FLOATS, Field("float")) | dict.fromkeys(VOCABULARIES, Field("int")))


def draw(rng: np.random.Generator, count: int) -> Columns:
    floats = {name: rng.standard_normal(count, np.float32) for name in FLOATS}
    return floats | {name: rng.integers(size, size=count) for name, size in VOCABULARIES.items()}


WORKLOAD = numeric_workload("tabular", LAYOUT, draw, count=400_000, batch=1024, required=5)
