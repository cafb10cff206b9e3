"""The hdf5 workload in gzip chunks of 4 rows."""

from dataclasses import replace
from functools import partial

from benchmarks.workloads import hdf5

WORKLOAD = replace(
    hdf5.WORKLOAD, name="hdf5_gzip", required=2, write=partial(hdf5.write, gzip_rows=4)
)
