"""Clips by time: frame rates, several clips, segments and sound."""

import gc

import av
import av.filter
import numpy as np
import pytest
from helpers import moving, straight_decode, write_video

import tfbridge as tb
from tfbridge.sources.video.sound import _mono

RATE, FLASH = 25, 57  # frames a second, and the frame that is white


def film(path, seconds=4, *, codec="aac", rate=44_100, delay=0, late=0):
    """Dark and silent, but for a flash and a click at the same time."""
    with av.open(path, "w") as container:
        name = {".webm": "libvpx-vp9", ".mpg": "mpeg2video"}.get(path.suffix, "libx264")
        video = container.add_stream(name, RATE, {"g": "20", "bf": "2"}, width=48, height=32)
        audio = container.add_stream(codec, rate, layout="stereo")
        for number in range(seconds * RATE):
            pixels = np.full((32, 48, 3), 255 if number == FLASH else 20, np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number + delay
            container.mux(video.encode(frame))
            if number >= late:
                samples = np.zeros((2, rate // RATE), np.float32)
                samples[:, :200] = np.sin(np.arange(200) / 4) * 0.9 * (number == FLASH)
                sound = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
                sound.rate, sound.pts = rate, (number + delay) * rate // RATE
                container.mux(audio.encode(sound))
        container.mux([*video.encode(), *audio.encode()])
    return path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return film(tmp_path_factory.mktemp("videos") / "plain.mp4")


def indices(path, **options):
    return [clip["frame_indices"].tolist() for clip in tb.VideoDataset(path, **options)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fps": 10, "clips": "center"}, [[46, 48, 51, 53]]),
        ({"fps": 50, "clips": 1}, [[49, 49, 50, 50]]),
        ({"fps": 5, "clips": 3}, [[0, 5, 10, 15], [42, 47, 52, 57], [84, 89, 94, 99]]),
        ({"frame_step": 2, "clips": 2}, [[0, 2, 4, 6], [93, 95, 97, 99]]),
        ({"fps": 2, "clips": "all"}, [[0, 12, 25, 37], [50, 62, 75, 87]]),
        ({"fps": 0.5}, [[0, 50, 0, 50]]),
        ({"fps": 0.5, "short": "repeat_last"}, [[0, 50, 99, 99]]),
    ],
)
def test_which_frames_are_taken(plain, options, expected):
    assert indices(plain, frames=4, **options) == expected


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_fps_gives_the_frame_that_is_showing(tmp_path, name):
    path = write_video(tmp_path / name, moving(60), times=np.cumsum(np.arange(60) % 7 + 1) + 90)
    pixels, times = straight_decode(path)
    starts = set()
    for clip in tb.VideoDataset(path, frames=5, fps=7).repeat(20):
        due = clip["timestamps"][0].item() + np.arange(5) / 7
        assert clip["frame_indices"].tolist() == [
            *np.searchsorted(times, due + 0.0015, "right") - 1
        ]
        assert np.array_equal(clip["video"], pixels[clip["frame_indices"]])
        starts.add(due[0])
    assert len(starts) > 10


def test_several_clips_are_counted_and_numbered(plain):
    data = tb.VideoDataset([plain, plain], frames=2, fps=5, clips=5, size=16)
    assert len(data) == 10
    assert data.column("clip_index").tolist() == [*range(5)] * 2
    (batch,) = data.shuffle().batch(10)
    assert batch["video"].shape == (10, 2, 16, 24, 3)
    assert sorted((5 * batch["index"] + batch["clip_index"]).tolist()) == [*range(10)]


def test_segments_take_the_place_of_videos(plain):
    segments = [("plain", 1, 1.2), ("plain.mp4", "2.0", "3"), (plain, 3.9, 60)]
    data = tb.VideoDataset(
        plain.parent, frames=3, clips="uniform", segments=segments, labels=list("aba")
    )
    assert [clip["frame_indices"].tolist() for clip in data] == [
        [25, 27, 29],
        [50, 62, 74],
        [97, 98, 99],
    ]
    assert (data.column("label").tolist(), len(data.files)) == ([0, 1, 0], 3)
    assert sorted(len(part) for part in data.split([2, 1])) == [1, 2]
    drawn = tb.VideoDataset(plain, frames=2, fps=5, segments=segments[1:2]).repeat(150)
    assert {n for clip in drawn for n in clip["frame_indices"].tolist()} == {*range(50, 75)}


def test_a_segment_past_the_end_is_an_error_that_can_be_skipped(plain):
    options = {"frames": 2, "segments": [("plain", 4, 5), ("plain", 0, 1)]}
    with pytest.raises(
        tb.SchemaError, match=r"plain.mp4.*segment 0 starts at 4 s, and the video ends at 4"
    ):
        indices(plain, **options)
    assert len(indices(plain, on_error="skip", **options)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segments": [("other", 0, 1)]}, "segment 0 names 'other', which is not among"),
        ({"segments": [("plain", 2, 1)]}, "start < end"),
        ({"segments": [("file", "start", "end")]}, "in seconds"),
        ({"fps": 5, "frame_step": 2}, "give one"),
        ({"fps": 0}, "fps must be"),
        ({"audio": 16}, "a rate in Hz"),
    ],
)
def test_arguments_are_checked(plain, options, message):
    with pytest.raises(ValueError, match=message):
        tb.VideoDataset(plain, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"delay": 30, "late": 50}),
        ("a.mkv", {"codec": "flac", "rate": 16_000}),
        ("a.webm", {"codec": "libopus", "rate": 48_000}),
        ("a.ts", {"codec": "mp2", "delay": 9}),
        ("a.mpg", {"codec": "mp2"}),
        ("a.mov", {"codec": "pcm_s16le", "rate": 8000}),
    ],
)
def test_the_click_comes_with_the_flash(tmp_path, name, options):
    data = tb.VideoDataset(
        film(tmp_path / name, **options), frames=25, fps=RATE, clips=9, audio=16_000
    )
    (batch,) = data.batch(9)
    assert batch["audio"].shape == (9, 16_000, 1)
    flashes = 0
    for video, sound in zip(batch["video"], batch["audio"], strict=True):
        white, loud = np.flatnonzero(video[:, 0, 0, 0] > 200), np.flatnonzero(sound.abs() > 0.4)
        assert bool(len(white)) == bool(len(loud))
        if len(white):
            flashes += 1
            assert abs(loud[0] / 16_000 - white[0] / RATE) < 0.25 / RATE
    assert flashes >= 2


def test_sound_is_as_long_as_the_clip_and_loops_with_it(plain):
    (batch,) = tb.VideoDataset(plain, frames=5, frame_step=2, clips=2, audio=8000).batch(2)
    assert batch["audio"].lengths.tolist() == [3200, 3200]
    for short, clicks in ("loop", [2, 6]), ("repeat_last", [2]):
        (clip,) = tb.VideoDataset(plain, frames=8, fps=1, audio=8000, short=short)
        assert sorted({*np.flatnonzero(clip["audio"].abs() > 0.4) // 8000}) == clicks


def test_a_video_with_no_sound_is_an_error_that_can_be_skipped(tmp_path, plain):
    files = [write_video(tmp_path / "mute.mp4", moving(20)), plain]
    with pytest.raises(tb.SchemaError, match=r"mute.mp4.*'audio': the video has no sound"):
        indices(files, audio=8000)
    assert len(indices(files, audio=8000, on_error="skip")) == 1


def test_a_split_can_keep_each_video_whole(tmp_path, plain):
    files = [plain, write_video(tmp_path / "other.mp4", moving(20))]
    segments = [(name, start, 9) for start in (0, 0.1) for name in ("plain", "other")]
    data = tb.VideoDataset(files, frames=1, clips=3, segments=segments)
    with pytest.raises(ValueError, match="give group="):
        data.split([0.5, 0.5])
    parts = data.split([0.5, 0.5], group="video_index")
    assert sorted(part.column("video_index").tolist() for part in parts) == [[0] * 6, [1] * 6]


@pytest.mark.parametrize("format", ["u8", "s16", "s16p", "s32", "s32p", "flt", "fltp", "dbl"])
@pytest.mark.parametrize("layout", ["mono", "stereo", "7.1"])
def test_samples_are_converted_as_ffmpeg_converts_them(format, layout):
    values = np.random.default_rng(0).uniform(-1, 1, (av.AudioLayout(layout).nb_channels, 50))
    given = av.AudioFrame.from_ndarray(values, "dblp", layout)
    given.sample_rate = 8000
    (frame,) = av.AudioResampler(format).resample(given)
    (floats,) = av.AudioResampler("flt").resample(frame)
    gc.collect()  # the resamplers
    assert np.array_equal(_mono(frame), floats.to_ndarray().reshape(50, -1).mean(axis=1))


def test_sound_leaves_no_threads_for_a_forked_child_to_wait_for(plain):
    gc.collect()
    gc.disable()
    try:
        assert list(tb.VideoDataset(plain, frames=5, audio=8000))
        assert not [one for one in gc.get_objects() if type(one) is av.filter.Graph]
    finally:
        gc.enable()
