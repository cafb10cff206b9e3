"""The same patches, from gzip chunks of 32³. The volumes are twice the size of our chunk cache."""

from dataclasses import replace
from functools import partial

from benchmarks.workloads import patches

WORKLOAD = replace(
    patches.WORKLOAD,
    name="patches_gzip",
    write=partial(patches.write, chunks=(32, 32, 32), compression="gzip"),
    # Each of its workers has a cache for each file, which makes as much room as ours.
    peers=(patches.peer(), patches.peer("larger cache", rdcc_nbytes=16 << 20, rdcc_nslots=10_007)),
)
