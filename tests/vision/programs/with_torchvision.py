"""Runs in torchvision's own environment: applies the transforms that a folder describes."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

folder = Path(sys.argv[1])
torch.manual_seed(0)
for number, (name, arguments, count) in enumerate(json.loads((folder / "cases.json").read_text())):
    if "interpolation" in arguments:
        arguments["interpolation"] = transforms.InterpolationMode(arguments["interpolation"])
    arguments = {
        key: tuple(one) if isinstance(one, list) else one for key, one in arguments.items()
    }
    op, pixels = getattr(transforms, name)(**arguments), np.load(folder / f"{number}.npy")
    if pixels.dtype == np.uint8:
        made = [np.asarray(op(Image.fromarray(pixels))) for _ in range(count)]
    else:
        tensor = torch.from_numpy(pixels).permute(2, 0, 1)
        made = [op(tensor).permute(1, 2, 0).numpy() for _ in range(count)]
    np.save(folder / f"{number} made.npy", np.stack(made))
