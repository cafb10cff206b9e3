"""The sound that goes with a clip."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from tfbridge.audio.resampling import resampled
from tfbridge.columns.memory import Array
from tfbridge.sources.video.container import open_video, packets_of
from tfbridge.sources.video.faults import CONVERT, BadVideoError, UnsupportedVideoError
from tfbridge.storage.files import DataFile

# In seconds.
_LEAD = 0.5  # decoders need some packets to settle
_MARGIN = 0.05  # and the resampler needs samples on both sides
_JITTER = 0.005  # packets that are this near to following on do follow on

_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


def sound_between(file: DataFile, start: float, samples: int, rate: int) -> Array | None:
    """Mono, from a time on the file's clock. It is silent where the track has nothing."""
    for seeks in (True, False):
        container, _ = open_video(file)
        with container:
            if (stream := container.streams.best("audio")) is None:
                return None
            if stream.codec_context is None:
                raise UnsupportedVideoError(f"PyAV has no decoder for its sound; {CONVERT}")
            assert stream.time_base
            target = int((start - _LEAD) / stream.time_base)
            seeks = seeks and target > (stream.start_time or 0)
            try:
                if seeks:
                    container.seek(target, stream=stream)
                pieces = [
                    *_pieces(container, stream, start - _MARGIN, start + samples / rate + _MARGIN)
                ]
            except (av.FFmpegError, BadVideoError):
                if not seeks:
                    raise
                continue
        # Some containers' seeks land late.
        if not seeks or (pieces and pieces[0][0] < start - 2 * _MARGIN):
            break
    return _placed(pieces, start, samples, rate)


def _pieces(
    container: Any, stream: Any, start: float, end: float
) -> Iterator[tuple[float, int, Array]]:
    """The time, rate and samples of each packet. Those well before `start` have no samples."""
    time = 0.0
    for number, frames in enumerate(_decoded(container, stream)):
        for frame in frames:
            stamped = time if frame.pts is None else float(frame.pts * stream.time_base)
            time = time if abs(stamped - time) < _JITTER and number else stamped
            if time > end:
                return
            after = time + frame.samples / frame.rate
            if after > start:
                yield time, frame.rate, _mono(frame)
            elif number < 4:
                yield time, frame.rate, np.empty(0, np.float32)
            time = after


def _mono(frame: Any) -> Array:
    """Not by PyAV's resampler: its threads wait for the collector, and hang a forked child's."""
    dtype = np.dtype(_SAMPLE_TYPES[frame.format.packed.name])
    each = frame.layout.nb_channels // len(frame.planes)
    planes = [np.frombuffer(plane, dtype, frame.samples * each) for plane in frame.planes]
    values = np.stack(planes, axis=1).reshape(frame.samples, -1).astype(np.float32)
    if dtype.kind != "f":
        values = values / np.float32(2 ** (8 * dtype.itemsize - 1)) - (dtype.kind == "u")
    mean: Array = values.mean(axis=1)
    return mean


def _decoded(container: Any, stream: Any) -> Iterator[list[Any]]:
    """A broadcast, or a seek in one, may start in the middle of a frame."""
    started = is_spoilt = False
    for packet in packets_of(container, stream):
        try:
            frames = stream.codec_context.decode(packet)
        except av.InvalidDataError:
            if started:
                raise
            is_spoilt = True
            continue
        if frames:
            started = True
            yield frames
    if not started and is_spoilt:
        raise BadVideoError("its sound does not decode")


def _placed(pieces: list[tuple[float, int, Array]], start: float, samples: int, rate: int) -> Array:
    sound = np.zeros(samples, np.float32)
    for stored in {own for _, own, _ in pieces}:
        margin = round(_MARGIN * stored)
        track = np.zeros(samples * stored // rate + 2 * margin + 2, np.float32)
        for time, _, values in (piece for piece in pieces if piece[1] == stored):
            at = round((time - start) * stored + 0.01) + margin
            values = values[max(-at, 0) : max(len(track) - at, 0)]
            track[max(at, 0) :][: len(values)] = values
        track = resampled(track, stored, rate)
        kept = track[round(margin * rate / stored) :][:samples]
        sound[: len(kept)] += kept
    return sound
