"""Shows that a ported pipeline gives what TensorFlow gave. The references need TensorFlow.

```python
features = {"label": tb.Int()}
ours = tb.TFRecordDataset("train-*.tfrecord", features).batch(8)
theirs = tb.parity.tf_data_reference("train-*.tfrecord", features, batch_size=8)
assert tb.parity.compare(ours, theirs).ok
```
"""

from tfbridge.parity.comparing import compare
from tfbridge.parity.references import queue_reference, tf_data_reference
from tfbridge.parity.report import Difference, Report

__all__ = ["Difference", "Report", "compare", "queue_reference", "tf_data_reference"]
