"""TF1 queue runners: `shuffle_batch_join`, with a reader per core."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders.tf_data import PACKAGES
from benchmarks.records import Finish, Records, parse
from benchmarks.spec import Batch, Contender, Job


def contender(
    records: Records, finish: Finish | None = None, *, per_example: bool = False
) -> Contender:
    batches = partial(_batches, records, finish, per_example)
    return Contender("TF queues", batches, ("tensorflow",), PACKAGES)


def _batches(
    records: Records, finish: Finish | None, per_example: bool, job: Job
) -> Iterator[Batch]:
    import tensorflow as tf

    tf1 = tf.compat.v1
    with tf.Graph().as_default():
        names = tf1.train.string_input_producer(job.files, seed=job.seed)
        options = tf.io.TFRecordOptions(records.compression)
        # Many records a call: one `Session.run` for each would cost more than reading it.
        reads = [
            [tf1.TFRecordReader(options=options).read_up_to(names, job.batch)[1]]
            for _ in range(job.cores)
        ]
        serialized = tf1.train.shuffle_batch_join(
            reads,
            job.batch,
            capacity=job.buffer + (job.cores + 1) * job.batch,
            min_after_dequeue=job.buffer,
            seed=job.seed,
            enqueue_many=True,
        )
        # A second queue lets every core parse, ahead of the consumer.
        parsed = parse(records, None, serialized)
        if finish and per_example:
            # A loop inside the graph saves a `Session.run` for each record.
            one = finish({name: column[0] for name, column in parsed.items()})
            signature = {name: tf.TensorSpec.from_tensor(value) for name, value in one.items()}
            parsed = tf.map_fn(finish, parsed, fn_output_signature=signature)
        elif finish:
            parsed = finish(parsed)
        dtypes = [value.dtype for value in parsed.values()]
        ready = tf.queue.FIFOQueue(job.cores, dtypes, names=list(parsed))
        runner = tf1.train.QueueRunner(ready, [ready.enqueue(parsed)] * job.cores)
        tf1.train.add_queue_runner(runner)
        batch = ready.dequeue()
        session = tf1.Session()
        coordinator = tf.train.Coordinator()
        tf1.train.start_queue_runners(session, coordinator)
    step = session.make_callable(batch)
    try:
        while True:
            yield step()
    finally:
        coordinator.request_stop()
        # A runner's own error explains more than the closed queue that the consumer sees.
        coordinator.raise_requested_exception()
