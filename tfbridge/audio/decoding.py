"""One sound file, as a `tb.Audio` declares it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge import native
from tfbridge.audio.containers import CONVERT, BadSound, checked, cut_short
from tfbridge.audio.resampling import resampled, resampled_length
from tfbridge.compat.soundfile import sound_library
from tfbridge.errors import ArgumentError, UnsupportedError
from tfbridge.features import MAX_SOUND_VALUES, SOUND_RATES, Audio

UNKNOWN_FRAMES = 2**63 - 1
_COUNTED_VALUES = 1 << 18


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int

    def length(self, declared: Audio) -> int:
        rate = declared.rate or self.rate
        return declared.length or resampled_length(self.frames, self.rate, rate)


def opened(file: bytes) -> tuple[bytes, Header]:
    """The bytes to decode, and what they hold."""
    data, counted = checked(file)
    sound = native.Sound(sound_library(), data)
    if (found := sound.header()) is None:
        problem = f"its header is damaged, or names a codec that libsndfile lacks; {CONVERT}"
        raise BadSound(UnsupportedError, problem)
    header = Header(*found)
    if not 1 <= header.rate <= SOUND_RATES[1]:
        raise BadSound(UnsupportedError, f"its rate is above the limit of {SOUND_RATES[1]:,} Hz")
    if header.frames == UNKNOWN_FRAMES and counted is None:
        counted = _counted(sound, header.channels)
    return data, header if counted is None else header._replace(frames=counted)


def header_of(file: bytes) -> Header | None:
    """None unless these bytes are a sound. It needs soundfile only if they start as one."""
    try:
        return opened(file)[1]
    except BadSound:
        return None


def _counted(sound: native.Sound, channels: int) -> int:
    """For a file that was written to a pipe."""
    block, frames = np.empty((_COUNTED_VALUES // channels, channels), np.float32), 0
    while frames <= MAX_SOUND_VALUES and (read := sound.read(block)):
        if read < 0:
            raise cut_short()
        frames += read
    return frames


def check(header: Header, declared: Audio, usual_rate: int | None) -> None:
    if declared.rate is None and usual_rate not in (None, header.rate):
        problem = (
            f"this sound is at {header.rate:,} Hz, and the first is at {usual_rate:,}; give "
            f"rate={usual_rate} to resample"
        )
        raise BadSound(ArgumentError, problem)
    if 1 != header.channels != declared.channels != 1:
        problem = (
            f"this sound has {header.channels} channels, not {declared.channels}; give "
            "channels=1 to have their mean"
        )
        raise BadSound(ArgumentError, problem)
    frames = max(_needed(header, declared), header.length(declared))
    if frames * max(header.channels, declared.channels) > MAX_SOUND_VALUES:
        problem = (
            f"this sound is above the limit of {MAX_SOUND_VALUES:,} samples; cut it into several, "
            "or give length="
        )
        raise BadSound(UnsupportedError, problem)


def _needed(header: Header, declared: Audio) -> int:
    """How many stored frames give the result. The resampler looks a little ahead."""
    if declared.length is None:
        return header.frames
    if declared.rate in (None, header.rate):
        return min(header.frames, declared.length)
    assert declared.rate
    return min(header.frames, declared.length * header.rate // declared.rate + header.rate)


def decode(data: bytes, header: Header, declared: Audio, out: NDArray[np.float32]) -> None:
    """`out` is [its length, the declared channels]."""
    frames, rate = _needed(header, declared), declared.rate or header.rate
    is_direct = (header.rate, header.channels) == (rate, declared.channels)
    samples = out[:frames] if is_direct else np.empty((frames, header.channels), np.float32)
    if frames and native.Sound(sound_library(), data).read(samples) != frames:
        raise cut_short()
    if not is_direct:
        if header.channels > declared.channels:
            samples = np.einsum("ij->i", samples)[:, None] / np.float32(header.channels)
        samples = resampled(samples, header.rate, rate)[: len(out)]
        out[: len(samples)] = samples
    out[len(samples) :] = 0
