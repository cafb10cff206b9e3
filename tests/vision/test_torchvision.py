"""Against torchvision itself, which `make test-vision` installs apart from the rest."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pictures import outcomes, photo
from scipy.stats import ks_2samp

from tfbridge import vision

PYTHON = os.environ.get("TFBRIDGE_TORCHVISION")
pytestmark = pytest.mark.skipif(not PYTHON, reason="run `make test-vision`")

# torchvision is given uint8 as a Pillow image, and float32 as a tensor.
BYTES = photo(40, 54)
FLOATS = BYTES.astype(np.float32) / 255
DRAWS = 3000

# The op, its arguments, the image, the tolerance, and the share of values that may exceed it.
FIXED = [
    *(
        (name, arguments, image, tolerance, 0)
        for name, arguments, in_levels in [
            ("ColorJitter", {"brightness": (1.4, 1.4)}, 1),
            ("ColorJitter", {"contrast": (1.6, 1.6)}, 1),
            ("ColorJitter", {"saturation": (0.3, 0.3)}, 1),
            ("ColorJitter", {"hue": (-0.2, -0.2)}, 6),
            ("RandomGrayscale", {"p": 1}, 1),
            ("GaussianBlur", {"kernel_size": (5, 23), "sigma": 1.7}, 1),
            ("Pad", {"padding": (1, 2, 3, 4), "padding_mode": "reflect"}, 0),
            ("Pad", {"padding": (3, 5), "fill": 1}, 0),
        ]
        for image, tolerance in [(BYTES, in_levels), (FLOATS, 1e-5)]
    ),
    ("RandomSolarize", {"threshold": 128, "p": 1}, BYTES, 0, 0),
    ("RandomSolarize", {"threshold": 0.5, "p": 1}, FLOATS, 0, 0),
    ("RandomRotation", {"degrees": (33, 33), "expand": True}, BYTES, 0, 0.01),
    *(
        (
            "RandomAffine",
            {"degrees": (21, 21), "scale": (1.3, 1.3), "fill": 7, **more},
            BYTES,
            1,
            0.01,
        )
        for more in [
            {"shear": (11, 11, -8, -8)},
            {"shear": (-20, -20), "interpolation": "bilinear", "center": (3, 9)},
        ]
    ),
]
RANDOM = [
    ("ColorJitter", {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}, FLOATS),
    ("RandomGrayscale", {"p": 0.2}, FLOATS),
    ("GaussianBlur", {"kernel_size": 9}, FLOATS),
    ("RandomSolarize", {"threshold": 128, "p": 0.2}, BYTES),
    ("RandomCrop", {"size": (30, 60), "padding": 2, "pad_if_needed": True}, BYTES),
    ("RandomErasing", {}, FLOATS),
    ("RandomRotation", {"degrees": (-10, 50)}, BYTES),
    (
        "RandomAffine",
        {"degrees": 9, "translate": (0.1, 0.4), "scale": (0.6, 1.2), "shear": 20},
        BYTES,
    ),
    ("RandAugment", {}, BYTES),
    ("TrivialAugmentWide", {}, BYTES),
]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchvision")
    cases = [(*case[:3], 1) for case in FIXED] + [(*case, DRAWS) for case in RANDOM]
    (folder / "cases.json").write_text(json.dumps([(a, b, count) for a, b, _, count in cases]))
    for number, case in enumerate(cases):
        np.save(folder / f"{number}.npy", case[2])
    program = Path(__file__).parent / "programs" / "with_torchvision.py"
    subprocess.run([PYTHON, program, folder], check=True)
    return lambda number: np.load(folder / f"{number} made.npy")


@pytest.mark.parametrize("number", range(len(FIXED)))
def test_pixels(theirs, number):
    name, arguments, image, tolerance, share = FIXED[number]
    ours = np.array(outcomes(image, [getattr(vision, name)(**arguments)]), float)
    assert (abs(ours - theirs(number)) > tolerance).mean() <= share


@pytest.mark.parametrize("number", range(len(RANDOM)))
def test_distributions(theirs, number):
    name, arguments, image = RANDOM[number]
    ours = np.stack(outcomes(image, [getattr(vision, name)(**arguments)], DRAWS))
    # Pillow truncates where we round, so one sample may lie a little beside the other.
    slack = 1 if image.dtype == np.uint8 else 1e-4
    for a, b in zip(summaries(ours), summaries(theirs(len(FIXED) + number)), strict=True):
        assert ks_2samp(a + slack, b, "greater").pvalue > 1e-4
        assert ks_2samp(a - slack, b, "less").pvalue > 1e-4


def summaries(images):
    images = images.astype(float)
    halves = *np.split(images, 2, axis=1), *np.split(images, 2, axis=2)
    parts = *halves, abs(np.diff(images, axis=2)) * 3, abs(np.diff(images, axis=3))
    return [images.std(axis=(1, 2, 3)), *(part.mean(axis=(1, 2, 3)) for part in parts)]
