"""Image ops for `Dataset.transform`: TensorFlow's, and torchvision's.

They take images [H, W] or [H, W, C] and clips [T, H, W, C], of uint8 or float32, and compute in
float32. uint8 input gives uint8 again, rounded once at the end, unless the list converts,
normalises or standardises.

```python
ops = [tb.vision.RandomResizedCrop(224), tb.vision.RandomFlip(), tb.vision.ToFloat()]
crops = tb.ImageDataset("photos").transform({"image": ops})
```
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
    Pad,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomRot90,
    Resize,
    Rot90,
)
from tfbridge.vision.jitter import (
    ColorJitter,
    GaussianBlur,
    RandomErasing,
    RandomGrayscale,
    RandomSolarize,
)
from tfbridge.vision.policies import Apply, RandAugment, RandomApply, TrivialAugmentWide
from tfbridge.vision.sheet import contact_sheet
from tfbridge.vision.targets import Boxes, Keypoints, Masks
from tfbridge.vision.warping import RandomAffine, RandomRotation

__all__ = [
    "Apply",
    "Boxes",
    "Brightness",
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "Contrast",
    "Flip",
    "GaussianBlur",
    "Grayscale",
    "Keypoints",
    "Masks",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomBrightness",
    "RandomContrast",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomRot90",
    "RandomRotation",
    "RandomSolarize",
    "Resize",
    "Rot90",
    "Standardize",
    "ToFloat",
    "TrivialAugmentWide",
    "contact_sheet",
]
