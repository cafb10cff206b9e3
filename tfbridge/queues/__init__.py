"""TF1's queues and batch functions, for porting code that uses them.

```python
batches = tb.queues.shuffle_batch("train-*.tfrecord", batch_size=8, num_threads=2, num_epochs=1)
```
"""

from tfbridge.queues.batchers import batch, batch_join, shuffle_batch, shuffle_batch_join
from tfbridge.queues.exchange import CancelledError, OutOfRangeError
from tfbridge.queues.queue import FIFOQueue, RandomShuffleQueue

__all__ = [
    "CancelledError",
    "FIFOQueue",
    "OutOfRangeError",
    "RandomShuffleQueue",
    "batch",
    "batch_join",
    "shuffle_batch",
    "shuffle_batch_join",
]
