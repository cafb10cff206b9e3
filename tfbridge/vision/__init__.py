"""Image ops for `Dataset.transform`, with TensorFlow's pixels.

Ops compute in float32. uint8 input gives uint8 again, rounded once at the end, unless the list
normalises.
"""

from tfbridge.vision.colour import Normalize
from tfbridge.vision.geometry import Resize

__all__ = ["Normalize", "Resize"]
