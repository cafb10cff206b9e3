"""Clips equal a straight decode, whatever the codec, the container and the stream's history."""

import itertools
import re
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import moving, same_bits, straight_decode, write_video
from sources.test_video import ffmpeg, only

import tfbridge as tb
from tfbridge.sources.video import decoder, is_video_file, table
from tfbridge.storage.files import DataFile

FRAMES = moving(18)
X265 = {"codec": "libx265", "x265-params": "keyint=6:log-level=none:pools=none"}
MPEG2 = {"codec": "mpeg2video", "bf": 2}
CONTAINERS = {
    "h264.ts": {},
    "h264.m2ts": {},
    "h264.flv": {},
    "raw.h264": {},
    "hevc.ts": X265,
    "raw.hevc": X265,
    "mpeg1.mpg": {"codec": "mpeg1video", "bf": 2},
    "mpeg2.vob": MPEG2,
    "mpeg2.mxf": MPEG2,
    "mpeg2.wtv": MPEG2,
    "raw.m2v": MPEG2,
    "spark.flv": {"codec": "flv"},
    "spark.swf": {"codec": "flv"},
    "wmv2.wmv": {"codec": "wmv2"},
    "rv20.rm": {"codec": "rv20"},
    "vp8.ogv": {"codec": "libvpx"},
    "vp8.ivf": {"codec": "libvpx"},
    "ffv1.nut": {"codec": "ffv1"},
    "raw.y4m": {"codec": "rawvideo"},
    "raw.mjpeg": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    # Their key frames lean on earlier ones, or are no key frames at all.
    "svq1.avi": {"codec": "svq1", "pix_fmt": "yuv410p"},
    "h263.avi": {"codec": "h263p"},
    "screen.flv": {"codec": "flashsv", "pix_fmt": "bgr24"},
}


def written(folder, name, frames=FRAMES, **options):
    return Path(
        write_video(folder / name, frames, **{"g": 6, **CONTAINERS.get(name, {}), **options})
    )


def check_clips(path, expected=None):
    expected = straight_decode(path)[0] if expected is None else expected
    singles = tb.VideoDataset(path, frames=1, clips="all")
    assert len(singles) == len(expected), path
    for clips in (
        tb.VideoDataset(path, frames=2, frame_step=2).repeat(6),
        tb.VideoDataset(path, frames=3, clips="uniform"),
        tb.VideoDataset(path, frames=5, clips="all"),
    ):
        # Clips that are loaded together share a decoder, which would spare them their seeks.
        for clip in clips.batch(1).options(threads=1):
            indices = clip["frame_indices"].numpy()
            assert same_bits(clip["video"], expected[indices]), (path, indices)


@pytest.fixture
def routes(monkeypatch):
    taken, decode = set(), decoder.Decoder._decode

    def recording(self, key, first):
        taken.add(self._route)
        return decode(self, key, first)

    monkeypatch.setattr(decoder.Decoder, "_decode", recording)
    return taken


@pytest.mark.parametrize("name", CONTAINERS)
def test_each_container(tmp_path, name, routes):
    check_clips(path := written(tmp_path, name))
    assert tb.VideoDataset(tmp_path).files == [str(path)]
    if name not in ("svq1.avi", "h263.avi", "screen.flv"):
        assert decoder.Route.STRAIGHT not in routes


def test_a_seeded_slice_of_all_codecs_containers_and_pixel_formats(tmp_path):
    names = "asv2 cfhd cljr dpx ffv1 ffvhuff huffyuv jpegls libvpx-vp9 libx264 libx264rgb magicyuv"
    names += " mjpeg mpeg4 msmpeg4 msvideo1 png prores qtrle rpza snow speedhq utvideo v210 wmv1"
    kinds = [
        (codec, layout.name, suffix)
        for codec in names.split()
        for layout, suffix in itertools.product(
            av.Codec(codec, "w").video_formats, ("avi", "mkv", "mov", "nut", "wmv")
        )
    ]
    rng, checked = np.random.default_rng(0), 0
    for codec in names.split():
        own = [kind for kind in kinds if kind[0] == codec]
        for _, layout, suffix in rng.permutation(own).tolist():
            try:
                path = written(tmp_path, f"{codec}.{suffix}", codec=codec, pix_fmt=layout)
                expected = straight_decode(path)[0]
            except (av.FFmpegError, ValueError):
                continue  # FFmpeg cannot write this combination, or read it back
            check_clips(path, expected)
            checked += 1
            break
    assert checked == len(names.split())


@pytest.mark.parametrize(
    ("codec", "suffix"), [("rawvideo", "avi"), ("msrle", "mov"), ("png", "mov")]
)
def test_a_palette_outlives_a_seek(tmp_path, codec, suffix):
    palette = np.random.default_rng(0).integers(256, size=(256, 4), dtype=np.uint8)
    with av.open(path := tmp_path / f"a.{suffix}", "w") as out:
        stream = out.add_stream(codec, rate=25, width=64, height=48, pix_fmt="pal8")
        for pixels in FRAMES:
            out.mux(
                stream.encode(av.VideoFrame.from_ndarray((pixels[..., 0].copy(), palette), "pal8"))
            )
        out.mux(stream.encode())
    check_clips(path, palette[FRAMES[..., 0], 1:])


def joined_in_mp4(path, parts, sets_at_every_key):
    """Later parts' parameter sets are only in the stream."""
    with av.open(path, "w") as out:
        for number, part in enumerate(parts):
            with av.open(part) as source:
                video = source.streams.video[0]
                stream = out.streams[0] if number else out.add_stream_from_template(video)
                header = video.codec_context.extradata
                end = 8 + int.from_bytes(header[6:8])
                picture_set = header[end + 3 :][: int.from_bytes(header[end + 1 : end + 3])]
                sets = b"".join(len(one).to_bytes(4) + one for one in (header[8:end], picture_set))
                shift = int(number * len(FRAMES) / 25 / video.time_base)
                for at, old in enumerate(one for one in source.demux() if one.size):
                    send = number and (old.is_keyframe if sets_at_every_key else at == 0)
                    new = av.Packet(sets * bool(send) + bytes(old))
                    new.pts, new.dts, new.time_base = (
                        old.pts + shift,
                        old.dts + shift,
                        old.time_base,
                    )
                    new.duration, new.is_keyframe, new.stream = (
                        old.duration,
                        old.is_keyframe,
                        stream,
                    )
                    out.mux(new)
    return path


@pytest.mark.parametrize("sets_at_every_key", [False, True])
def test_parameter_sets_that_change(tmp_path, sets_at_every_key, routes):
    parts = [written(tmp_path, f"{crf}.mp4", crf=crf, sc_threshold=0) for crf in (15, 30)]
    path = joined_in_mp4(tmp_path / "joined.mp4", parts, sets_at_every_key)
    check_clips(path, np.concatenate([straight_decode(part)[0] for part in parts]))
    assert (routes == {decoder.Route.SEEK}) == sets_at_every_key


@pytest.mark.parametrize("name", ["h264.ts", "hevc.ts", "mpeg2.vob", "raw.h264"])
def test_files_joined_end_to_end(tmp_path, name):
    contents, times = [], []
    for frames, rate in ((FRAMES, "50k"), (FRAMES[::-1], "900k"), (moving(18, 64, 80), "200k")):
        contents.append(written(tmp_path, name, frames, b=rate).read_bytes())
        times += straight_decode(tmp_path / name)[1]
    (path := tmp_path / name).write_bytes(b"".join(contents))
    with av.open(path) as source:
        scaling = {"width": 64, "height": 48, "format": "rgb24", "interpolation": "BICUBIC"}
        expected = np.stack([frame.to_ndarray(**scaling) for frame in source.decode(video=0)])
    check_clips(path, expected)
    if path.suffix == ".ts":
        assert np.allclose(only(path, frames=54)["timestamps"], times, rtol=0, atol=1e-9)


def test_a_recording_that_starts_in_the_middle_of_a_broadcast(tmp_path):
    whole = written(tmp_path, "h264.ts", moving(30), sc_threshold=0)
    with av.open(whole) as source:
        third = [packet.pos for packet in source.demux()][2]
    (path := tmp_path / "late.ts").write_bytes(whole.read_bytes()[third - 50 :])
    check_clips(path, straight_decode(whole)[0][6:])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "h264.ts", "h264.flv", "hevc.ts"])
def test_ordinary_h264_and_hevc_are_listed_without_decoding(tmp_path, name, routes):
    check_clips(path := written(tmp_path, name))
    assert table.frame_table(DataFile.named(str(path))).seen is None
    assert routes == {decoder.Route.SEEK}


def test_444_from_an_old_x264_is_decoded_as_its_first_frame_asks(tmp_path):
    path = written(tmp_path, "a.mp4", pix_fmt="yuv444p")
    assert table.frame_table(DataFile.named(str(path))).seen is None
    path = written(tmp_path, "b.mp4", pix_fmt="yuv444p", **{"8x8dct": 0})
    path.write_bytes(re.sub(rb"core \d\d\d", b"core 148", path.read_bytes()))
    assert table.frame_table(DataFile.named(str(path))).seen is not None
    check_clips(path)


def with_orientation(source, path, degrees):
    insert = f"h264_metadata=display_orientation=insert:rotate={degrees}"
    ffmpeg("-i", source, "-c", "copy", "-bsf:v", insert, path)
    return path


@pytest.mark.parametrize("degrees", [90, 180])
def test_an_orientation_in_the_stream_lasts(tmp_path, degrees):
    source = written(tmp_path, "a.mp4")
    path = with_orientation(source, tmp_path / "turned.mp4", degrees)
    check_clips(path, np.rot90(straight_decode(source)[0], degrees // 90, (1, 2)))


def test_parts_with_differing_orientations_are_each_upright(tmp_path):
    plain = written(tmp_path, "raw.h264")
    parts = [with_orientation(plain, tmp_path / f"{n}.h264", n).read_bytes() for n in (180, 90)]
    other = written(tmp_path, "other.h264", crf=10)
    (path := tmp_path / "joined.h264").write_bytes(b"".join([*parts, other.read_bytes()]))
    clip, stored = only(path, frames=54)["video"].numpy(), straight_decode(plain)[0]
    assert same_bits(clip[:18], stored[:, ::-1, ::-1])
    assert same_bits(clip[36:], straight_decode(other)[0])
    with av.open(plain) as source:
        scaling = {"width": 48, "height": 64, "format": "rgb24", "interpolation": "BICUBIC"}
        squeezed = [np.rot90(frame.to_ndarray(**scaling)) for frame in source.decode()]
    assert same_bits(clip[18:36], np.stack(squeezed))


COLOURS = np.random.default_rng(0).integers(40, 216, size=(6, 1, 1, 3), dtype=np.uint8)


def in_matrix(tmp_path, matrix, *, layout="yuv444p", levels="limited"):
    flat = np.broadcast_to(COLOURS, (6, 32, 48, 3))
    source = write_video(tmp_path / "rgb.mkv", flat, "ffv1", pix_fmt="bgr0")
    tags = "tin=2020_10:pin=2020:t=2020_10:p=2020"
    convert = f"format=gbrp,zscale={tags}:m={matrix}:r={levels},format={layout}"
    ffmpeg("-i", source, "-vf", convert, "-qp", 0, path := tmp_path / "a.mp4")
    return path


@pytest.mark.parametrize(
    ("layout", "levels"), [("yuv444p", "full"), ("yuv420p", "limited"), ("yuv420p10le", "limited")]
)
def test_ycgco_gives_the_colours_that_were_stored(tmp_path, layout, levels):
    path = in_matrix(tmp_path, "ycgco", layout=layout, levels=levels)
    for size in (None, (10, 20)):
        assert (
            np.abs(only(path, frames=6, size=size)["video"].numpy() - COLOURS.astype(int)).max()
            <= 2
        )


def follow_advice(error, path, out):
    command = re.search("`ffmpeg (.*)`", str(error.value))[1].split()
    ffmpeg(*(path if word == "IN" else word.replace("OUT", str(out)) for word in command))


def test_a_matrix_that_is_not_read_is_named(tmp_path):
    path = in_matrix(tmp_path, "2020_cl")
    with pytest.raises(tb.UnsupportedError, match=r"a\.mp4.*constant luminance") as error:
        only(path)
    assert not list(tb.VideoDataset(path, on_error="skip"))
    follow_advice(error, path, tmp_path / "new")
    assert only(tmp_path / "new.mp4", frames=6)["frame_indices"].tolist() == list(range(6))


@pytest.mark.parametrize(
    "tags",
    [
        "ictcp",
        "ictcp -color_trc arib-std-b67",
        "bt2020c",
        "bt2020c -color_trc smpte2084 -color_primaries bt2020",
        "chroma-derived-nc",
        "chroma-derived-c",
    ],
)
def test_the_advice_on_a_matrix_works_whatever_other_tags_there_are(tmp_path, tags):
    source = ["-f", "lavfi", "-i", "testsrc2=s=32x32:d=0.08"]
    ffmpeg(*source, "-colorspace", *tags.split(), path := tmp_path / "a.mp4")
    with pytest.raises(tb.UnsupportedError, match="colour matrix") as error:
        only(path, frames=2)
    follow_advice(error, path, tmp_path / "new")
    assert only(tmp_path / "new.mp4", frames=2)["frame_indices"].tolist() == [0, 1]


def test_no_command_is_advised_for_a_matrix_that_ffmpeg_cannot_convert(tmp_path):
    source = ["-f", "lavfi", "-i", "testsrc2=s=32x32:d=0.08"]
    ffmpeg(*source, "-colorspace", "smpte2085", path := tmp_path / "a.mp4")
    with pytest.raises(tb.UnsupportedError, match="SMPTE 2085; export it again"):
        only(path, frames=2)


@pytest.mark.parametrize(("suffix", "tag"), [("mov", "abcd"), ("avi", "abcd"), ("mkv", "V_ABCD")])
def test_a_codec_that_is_not_read_is_named(tmp_path, suffix, tag):
    path = written(tmp_path, f"a.{suffix}", codec="libx264" if suffix == "mov" else "ffv1")
    path.write_bytes(re.sub(b"FFV1|avc1", tag[-4:].encode(), path.read_bytes()))
    with pytest.raises(tb.UnsupportedError, match=f"a.{suffix}.*no decoder.*'{tag}'"):
        only(path)


def test_sound_alone_and_encryption_are_not_called_damage(tmp_path):
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", tmp_path / "sound.mp4")
    with pytest.raises(tb.UnsupportedError, match="none of its streams is video"):
        only(tmp_path / "sound.mp4")
    keys = ["-encryption_key", "1" * 32, "-encryption_kid", "2" * 32]
    scheme = ["-c", "copy", "-encryption_scheme", "cenc-aes-ctr", *keys]
    ffmpeg("-i", written(tmp_path, "a.mp4"), *scheme, tmp_path / "locked.mp4")
    with pytest.raises(tb.UnsupportedError, match="encrypted"):
        only(tmp_path / "locked.mp4")


@pytest.mark.parametrize(
    "name", ["h264.ts", "h264.m2ts", "wmv2.wmv", "vp8.ogv", "vp8.ivf", "mpeg2.mxf", "raw.y4m"]
)
def test_a_cut_is_found(tmp_path, name):
    content = (path := written(tmp_path, name)).read_bytes()
    for length in (len(content) // 2 + 1, len(content) * 4 // 5 + 1):
        path.write_bytes(content[:length])
        with pytest.raises(tb.CorruptDataError, match=name):
            only(path, frames=18)


def test_a_transport_stream_that_lost_a_packet(tmp_path):
    content = (path := written(tmp_path, "h264.ts", g=99, qp=5)).read_bytes()
    with av.open(path) as source:
        lost = [packet.pos for packet in source.demux()][5]
    path.write_bytes(content[:lost] + content[lost + 188 :])
    with pytest.raises(tb.CorruptDataError, match="damaged"):
        only(path)


@pytest.mark.parametrize("name", ["a.ts", "a.mpg", "a.h264", "a.mjpeg", "a.flv"])
def test_no_suffix_lets_a_playlist_in(tmp_path, name):
    written(tmp_path, "h264.ts")
    assert is_video_file(name)
    for text in (
        "ffconcat version 1.0\nfile h264.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nh264.ts\n#EXT-X-ENDLIST\n",
    ):
        (tmp_path / name).write_text(text)
        with pytest.raises(tb.CorruptDataError, match="seems to be text"):
            only(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 10**9}, "frames must be at most 1,000,000"),
        ({"frame_step": 10**18}, "frame_step must be at most 1,000,000"),
        ({"size": (10**6, 1)}, "size must be at most 16,384"),
        ({"frames": 1000, "size": (8000, 8000)}, "178 GiB, and the limit is 32"),
    ],
)
def test_absurd_arguments_are_refused_before_any_file_is_read(options, message):
    with pytest.raises(ValueError, match=message):
        tb.VideoDataset("absent.mp4", **options)


def test_a_clip_too_large_for_its_files_frames(tmp_path):
    path = written(tmp_path, "a.mp4", np.zeros((1, 720, 1280, 3), np.uint8))
    with pytest.raises(tb.SchemaError, match=r"a\.mp4.*limit is 32.*smaller size="):
        only(path, frames=20_000)
    assert only(path, frames=20_000, size=(2, 2))["video"].shape == (20_000, 2, 2, 3)


def test_a_file_that_declares_absurdly_many_frames_is_never_opened(tmp_path, monkeypatch):
    content = bytearray((path := written(tmp_path, "a.mp4")).read_bytes())
    struct.pack_into(">II", content, content.index(b"stsz") + 8, 1, 80_000_000)
    path.write_bytes(content)
    monkeypatch.delattr(av, "open")
    with pytest.raises(tb.CorruptDataError, match="80,000,000 frames"):
        only(path)


@pytest.mark.parametrize("name", ["a.mp4", "h264.ts"])
def test_a_video_above_the_limit_can_be_split(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table, "MAX_FRAMES", 17)
    path = written(tmp_path, name, times=np.arange(18) * 40_000, sc_threshold=0)
    with pytest.raises(tb.UnsupportedError, match="over 17 frames") as error:
        only(path)
    if name == "a.mp4":  # FFmpeg takes a transport stream's long pauses for joins
        follow_advice(error, path, tmp_path / "part")
        assert len(tb.VideoDataset(tmp_path / "part*", frames=1, clips="all")) == 18


def test_jpeg_frames_from_a_network_camera_and_in_a_container_that_is_not_read(tmp_path):
    source = written(tmp_path, "raw.mjpeg")
    camera, game = tmp_path / "camera.mjpg", tmp_path / "game.mjpg"
    ffmpeg("-i", source, "-c", "copy", "-f", "mpjpeg", camera, "-c", "copy", "-f", "smjpeg", game)
    check_clips(camera, straight_decode(source)[0])
    with pytest.raises(tb.UnsupportedError, match=r"game\.mjpg.*SMJPEG") as error:
        only(game)
    follow_advice(error, game, tmp_path / "new")
    assert len(tb.VideoDataset(tmp_path / "new.mp4", frames=1, clips="all")) == len(FRAMES)


def test_frames_dropped_in_silence_do_not_renumber_the_rest(tmp_path):
    """The middle part needs parameter sets that the joined file does not hold."""
    other = {**X265, "x265-params": X265["x265-params"] + ":ctu=16:sao=0:signhide=0"}
    parts = [written(tmp_path, f"{n}.mp4", **one) for n, one in enumerate((X265, other))]
    (tmp_path / "list").write_text("".join(f"file {parts[n].name}\n" for n in (0, 1, 0)))
    ffmpeg("-f", "concat", "-i", tmp_path / "list", "-c", "copy", path := tmp_path / "joined.mp4")
    with pytest.raises(tb.CorruptDataError, match="do not decode"):
        only(path, frames=2, clips="center")


def test_a_title_that_is_not_utf8_is_no_obstacle(tmp_path):
    path = Path(write_video(tmp_path / "a.mp4", moving(4)))
    content = path.read_bytes()
    assert b"VideoHandler" in content
    path.write_bytes(
        content.replace(b"VideoHandler", b"Vid\xe9oHandler").replace(b"Lavf", b"L\xe0vf")
    )
    assert len(next(iter(tb.VideoDataset(path, frames=4)))["video"]) == 4
