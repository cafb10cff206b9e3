"""Seeds and random draws, as pure functions of what they belong to."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.order.refs import Refs

SCATTER = np.uint64(0x9E3779B97F4A7C15)  # its multiples lie far apart

EPOCHS_IN_ENDLESS_PASS = 2**32
EPOCH_LIMIT = 2**62

_MODULUS = 2**31 - 1
_NO_GLOBAL_SEED = 87654321  # what TensorFlow pairs with an op's seed when no global seed is set


def seed_pair(seed: int) -> tuple[int, int]:
    """The Philox key that TensorFlow derives from an op's `seed`."""
    return _NO_GLOBAL_SEED, seed % _MODULUS


def epoch_pair(seed: int, epoch: int) -> tuple[int, int]:
    """The Philox key with which tf.data shuffles one epoch."""
    first, second = native.philox_words(*seed_pair(seed), 2 * epoch, 2).tolist()
    return first, second


def record_words(seed: int, stream: int, refs: Refs, each: int) -> NDArray[np.uint32]:
    """`each` random words for every record, which no other stream, epoch or record shares."""
    words = native.record_words(seed % 2**64, stream, refs.epoch, refs.file, refs.record, each)
    return words.reshape(len(refs), each)
