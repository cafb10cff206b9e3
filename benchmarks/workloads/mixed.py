"""The ctr recipe's mix with no filter. Its rate belongs beside tabular's."""

from dataclasses import replace

from benchmarks.workloads import ctr, tabular

WORKLOAD = replace(
    ctr.WORKLOAD,
    name="mixed",
    expected=tabular.WORKLOAD.expected,
    dataset=ctr.mixed,
    peers=ctr.peers(filtered=False),
)
