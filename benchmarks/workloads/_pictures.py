"""Generated pictures that cost a codec about as much as photographs do."""

import numpy as np


def texture(rng: np.random.Generator, height: int, width: int, finest: int = 2) -> np.ndarray:
    """uint8 [height, width, 3] with detail at every scale down to `finest` pixels."""
    from PIL import Image

    total = np.full((height, width, 3), 128, np.float32)
    for cell in (64, 32, 16, 8, 4, 2, 1):
        if cell < finest:
            break
        # As in photographs, fine detail is in brightness and not in colour.
        grid = (height // cell + 2, width // cell + 2, *((3,) if cell >= 16 else ()))
        noise = Image.fromarray(rng.integers(256, size=grid, dtype=np.uint8))
        layer = np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC), np.float32)
        total += (np.atleast_3d(layer) - 128) * 0.17 * cell**0.15
    return total.clip(0, 255).astype(np.uint8)


def pan(
    rng: np.random.Generator, scene: np.ndarray, frames: int, height: int, width: int
) -> np.ndarray:
    """uint8 [frames, height, width, 3]: a window that circles over `scene`."""
    spare = np.subtract(scene.shape[:2], (height, width))
    # About two pixels a frame, so that a neighbouring frame is never mistaken for the right one.
    angles = rng.uniform(0, 2 * np.pi) + np.arange(frames) * rng.choice([-4, 4]) / spare.min()
    corners = (np.stack([np.sin(angles), np.cos(angles)], axis=1) + 1) / 2 * spare
    return np.stack([scene[y : y + height, x : x + width] for y, x in corners.astype(int)])
