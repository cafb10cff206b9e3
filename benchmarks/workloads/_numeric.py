"""What the workloads that only parse numbers have in common."""

from functools import partial

from benchmarks import records
from benchmarks.contenders import bridge, dali, tf_data, tf_queues, tfrecord_package
from benchmarks.spec import Workload


def numeric_workload(
    name: str,
    layout: records.Records,
    draw: records.Draw,
    *,
    count: int,
    batch: int,
    required: float,
) -> Workload:
    return Workload(
        name=name,
        records=count,
        batch=batch,
        buffer=10_000,
        required=required,
        write=partial(records.write, layout, draw),
        pattern=records.PATTERN,
        expected=partial(records.read_all, layout, None),
        dataset=partial(bridge.numeric_dataset, layout),
        peers=(
            *tf_data.contenders(layout),
            tf_queues.contender(layout),
            tfrecord_package.contender(layout),
            *([] if layout.gzip else [dali.contender(layout)]),
        ),
        unbatched_peer=tfrecord_package.NAME,
        cold_peer=tf_data.NAME,
    )
