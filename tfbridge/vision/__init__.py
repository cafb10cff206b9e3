"""Image ops for `Dataset.transform`, with TensorFlow's pixels.

They take images [H, W] or [H, W, C] and clips [T, H, W, C], of uint8 or float32, and compute in
float32. uint8 input gives uint8 again, rounded once at the end, unless the list converts,
normalises or standardises.
"""

from tfbridge.vision.colour import (
    Brightness,
    Contrast,
    Grayscale,
    Normalize,
    RandomBrightness,
    RandomContrast,
    Standardize,
    ToFloat,
)
from tfbridge.vision.geometry import (
    CenterCrop,
    ChannelsFirst,
    Flip,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomRot90,
    Resize,
    Rot90,
)

__all__ = [
    "Brightness",
    "CenterCrop",
    "ChannelsFirst",
    "Contrast",
    "Flip",
    "Grayscale",
    "Normalize",
    "RandomBrightness",
    "RandomContrast",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRot90",
    "Resize",
    "Rot90",
    "Standardize",
    "ToFloat",
]
