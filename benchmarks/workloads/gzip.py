"""The tokens workload in GZIP files."""

from dataclasses import replace

from benchmarks.workloads import tokens
from benchmarks.workloads._numeric import numeric_workload

LAYOUT = replace(tokens.LAYOUT, gzip=True)

WORKLOAD = numeric_workload(
    "gzip", LAYOUT, tokens.draw, count=tokens.WORKLOAD.records, batch=256, required=2
)
