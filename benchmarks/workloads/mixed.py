"""The ctr recipe's mix with no filter. Its rate belongs beside tabular's."""

from dataclasses import replace
from typing import Any

from benchmarks.spec import Job
from benchmarks.workloads import ctr, tabular


def _dataset(job: Job) -> Any:
    return ctr.mixed(job).batch(job.batch)


WORKLOAD = replace(
    ctr.WORKLOAD,
    name="mixed",
    expected=tabular.WORKLOAD.expected,
    dataset=_dataset,
    peers=ctr.peers(filtered=False),
)
