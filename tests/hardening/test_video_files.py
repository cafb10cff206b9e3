"""Videos that are cut where no length says so, mirrored, or opened without probing."""

import ctypes
import dataclasses
import errno
import gc
import struct
from contextlib import closing
from itertools import product

import av
import numpy as np
import pytest
from hardening.confinement import confined
from helpers import moving, same_bits, straight_decode, write_video

import tfbridge as tb
from tfbridge.sources.video.decoder import Decoder, Route
from tfbridge.sources.video.faults import BadVideoError
from tfbridge.sources.video.table import frame_table
from tfbridge.storage.files import DataFile

FRAMES = moving(24)
MALLINFO = [
    ("before", ctypes.c_size_t * 7),
    ("in_use", ctypes.c_size_t),
    ("after", ctypes.c_size_t * 2),
]


def remuxed(source, path, *, prepare=None, audio=False, **options):
    with av.open(source) as old, av.open(str(path), "w", options=options) as new:
        sound = audio and new.add_stream("aac", rate=8000, layout="mono")
        stream = new.add_stream_from_template(old.streams.video[0])
        if prepare:
            prepare(stream)
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            new.mux(sound.encode(silence) + sound.encode())
        for packet in old.demux():
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    return path


def pixels(path, frames=24, **options):
    (item,) = tb.VideoDataset(path, frames=frames, clips="center", **options).options(threads=1)
    return item["video"].numpy()


@pytest.mark.parametrize(
    ("name", "options", "part"),
    [
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}, b"moof"),
        ("a.mp4", {"movflags": "frag_keyframe"}, b"moof"),
        ("a.mov", {"movflags": "frag_keyframe+empty_moov+skip_trailer"}, b"moof"),
        ("a.mkv", {"live": "1", "cluster_time_limit": "200"}, b"\x1f\x43\xb6\x75"),
    ],
)
def test_a_streamed_video_cut_anywhere_in_its_last_part(tmp_path, name, options, part):
    source = write_video(tmp_path / "source.mp4", FRAMES[:, :16, :16], g=6, crf=40)
    path = remuxed(source, tmp_path / name, **options)
    assert same_bits(pixels(path), pixels(source))
    content = path.read_bytes()
    start = content.rindex(part) - 4 * (part == b"moof")
    end = content.rindex(b"mfra") - 4 if b"mfra" in content else len(content)
    for length in range(start + 1, end):
        (cut := tmp_path / f"{length}{name}").write_bytes(content[:length])
        with pytest.raises((BadVideoError, av.FFmpegError)):
            frame_table(DataFile.named(str(cut)))
    with pytest.raises(tb.CorruptDataError, match=f"{cut.name}.*cut short"):
        pixels(cut)


def test_a_streamed_avi_cut_anywhere_in_its_last_frame(tmp_path):
    path = tmp_path / write_video(tmp_path / "a.avi", FRAMES[:, :16, :16], "mpeg4")
    whole, content = pixels(path), bytearray(path.read_bytes().partition(b"idx1")[0])
    for at in (4, content.index(b"movi") - 4):  # the lengths that a pipe leaves unknown
        content[at : at + 4] = b"\xff" * 4
    path.write_bytes(content)
    assert same_bits(pixels(path), whole)
    for length in range(content.rindex(b"00dc") + 1, len(content) - 1):
        (cut := tmp_path / f"{length}.avi").write_bytes(content[:length])
        with pytest.raises(tb.CorruptDataError, match=f"{cut.name}.*cut short"):
            pixels(cut)


@pytest.mark.parametrize("flags", ["faststart", "frag_keyframe+empty_moov"])
def test_a_cameras_own_data_may_follow_a_video(tmp_path, flags):
    source = write_video(tmp_path / "source.mp4", FRAMES, g=6)
    path = remuxed(source, tmp_path / "a.mp4", movflags=flags)
    path.write_bytes(path.read_bytes() + b"made by some camera")
    assert same_bits(pixels(path), pixels(source))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_a_mirrored_video_is_shown_as_its_matrix_says(tmp_path, degrees, flip):
    source = write_video(tmp_path / "source.mp4", FRAMES[:2])
    path = remuxed(
        source,
        tmp_path / "a.mp4",
        prepare=lambda s: s.set_display_rotation(degrees, **{flip: True}),
    )
    # The track header maps the stored pixel (x, y) to (ax + cy, bx + dy).
    content = path.read_bytes()
    a, b, _, c, d = np.array(struct.unpack_from(">5i", content, content.index(b"tkhd") + 44)) >> 16
    assert a * d - b * c == -1
    stored, (y, x) = pixels(source, 2), np.mgrid[:48, :64]
    across, down = a * x + c * y, b * x + d * y
    shown = pixels(path, 2)
    assert same_bits(shown[:, down - down.min(), across - across.min()], stored)
    assert pixels(path, 2, size=(10, 20)).shape == (2, 10, 20, 3)


def test_a_crop_from_the_left_is_cut_off_and_not_squeezed_in(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", FRAMES[:4], qp=0)
    cropped = write_video(
        tmp_path / "a.mp4", FRAMES[:4], qp=0, **{"x264-params": "crop-rect=2,4,6,8"}
    )
    assert same_bits(pixels(cropped, 4), pixels(whole, 4)[:, 4:-8, 2:-6])


def tag_colours(stream):
    codec = stream.codec_context
    codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range = 1, 1, 1, 2


H264 = {"g": 8, "bf": 3}
HEVC = {"codec": "libx265", "x265-params": "keyint=8:min-keyint=8:log-level=none:pools=none"}
TAGS = "colormatrix=bt709:colorprim=bt709:transfer=bt709"


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((48, 64), H264),
        ((42, 54), {**H264, "x264-params": f"{TAGS}:fullrange=on:b-pyramid=normal:open-gop=1"}),
        ((48, 64), {**H264, "pix_fmt": "yuv444p"}),
        ((48, 64), {**H264, "pix_fmt": "yuv420p10le", "x264-params": "crop-rect=0,4,6,8"}),
        ((42, 54), HEVC),
        ((48, 64), {**HEVC, "x265-params": f"{HEVC['x265-params']}:{TAGS}:range=full"}),
    ],
    ids=["h264", "h264 cropped tagged", "h264 444", "h264 10 bits", "hevc cropped", "hevc tagged"],
)
def test_pixels_do_not_depend_on_probing(tmp_path, size, options):
    source = write_video(tmp_path / "source.mp4", FRAMES[:, : size[0], : size[1]], **options)
    extras = [
        {},
        {"audio": True, "prepare": lambda stream: stream.set_display_rotation(90)},
        {"prepare": tag_colours},
    ]
    for number, (suffix, extra) in enumerate(product(("mp4", "mov", "mkv"), extras)):
        file = DataFile.named(str(remuxed(source, tmp_path / f"{number}.{suffix}", **extra)))
        table, expected = frame_table(file), straight_decode(file.location)[0]
        assert not table.needs_probe
        for probe, wanted in product((False, True), ([0, 1, 2, 23], [13, 14])):
            chosen = dataclasses.replace(table, needs_probe=probe)
            with closing(Decoder(file, chosen, frozenset(wanted), None)) as decoder:
                assert same_bits([*map(decoder.read, wanted)], expected[wanted]), (file.name, probe)
                assert decoder._route is Route.SEEK  # or it would have opened the file again


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc's figures")
def test_clips_that_end_before_their_file_leak_nothing(tmp_path):
    write_video(tmp_path / "a.mp4", FRAMES)
    file = DataFile.named(str(tmp_path / "a.mp4"))
    table, mallinfo = frame_table(file), ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type("Figures", (ctypes.Structure,), {"_fields_": MALLINFO})

    def in_use_after(clips):
        for _ in range(clips):
            with closing(Decoder(file, table, frozenset([0]), None)) as decoder:
                decoder.read(0)
        gc.collect()
        return mallinfo().in_use

    def work():
        # The least of several, since a table that doubles is no leak. A leak is 144 bytes a clip.
        assert np.diff([in_use_after(200) for _ in range(5)]).min() < 200 * 32

    confined(work)


def test_damage_that_ffmpeg_calls_an_io_error_can_be_skipped(tmp_path):
    source = write_video(tmp_path / "good.mkv", FRAMES[:2])
    content = remuxed(source, tmp_path / "live.mkv", live="1").read_bytes()
    header = content[: content.index(b"\x1f\x43\xb6\x75")]
    damaged = [header[:length].ljust(len(content), b"\0") for length in range(10, len(header), 20)]
    damaged += [header[:length] for length in range(10, len(header), 20)]
    for number, one in enumerate(damaged):
        (tmp_path / f"bad{number}.mkv").write_bytes(one)
    data = tb.VideoDataset([*tmp_path.glob("bad*"), source], frames=2, on_error="skip")
    assert [int(item["index"]) for item in data] == [len(damaged)]


def test_a_real_io_error_is_not_taken_for_damage(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mkv", FRAMES[:2])

    def failing_disk(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    def failing_open(*_, **__):
        monkeypatch.setattr(DataFile, "open", failing_disk)
        av.error.err_check(-errno.EIO)

    monkeypatch.setattr(av, "open", failing_open)
    with pytest.raises(OSError, match="Input/output"):
        list(tb.VideoDataset(path, on_error="skip"))
