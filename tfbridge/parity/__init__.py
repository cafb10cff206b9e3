"""Shows that a ported pipeline gives what TensorFlow gave. The references need TensorFlow."""

from tfbridge.parity.comparing import compare
from tfbridge.parity.references import queue_reference, tf_data_reference
from tfbridge.parity.report import Difference, Report

__all__ = ["Difference", "Report", "compare", "queue_reference", "tf_data_reference"]
