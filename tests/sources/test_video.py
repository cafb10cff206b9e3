import json
import shutil
import socket
import subprocess

import av
import numpy as np
import psutil
import pytest
from helpers import flat, moving, same_bits, straight_decode, write_video

import tfbridge as tb
from tfbridge.sources.video import container, decoder

FRAMES = moving(60)
OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}
KINDS = {
    "b-frames.mp4": {"g": 12, "bf": 3},
    "b-frames.mkv": {"g": 12, "bf": 3},
    "b-frames.avi": {"g": 12, "bf": 3},
    "open-gop.mov": OPEN_GOP,
    "intra-refresh.mp4": {"x264-params": "intra-refresh=1:keyint=12:bframes=0"},
    "variable.mkv": {"g": 12, "times": np.cumsum(np.arange(60) % 7 + 1)},
    "late.mp4": {"g": 12, "times": np.arange(60) * 4 + 300},
    "discarded.mp4": {"g": 12, "times": np.arange(60) * 4 - 20},
    "hevc.mp4": {"codec": "libx265", "x265-params": "keyint=12:min-keyint=12:log-level=none"},
    "vp8.webm": {"codec": "libvpx", "g": 12},
    "vp9.webm": {"codec": "libvpx-vp9", "g": 12},
    "mpeg4.avi": {"codec": "mpeg4", "g": 12, "bf": 2},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
}


def ffmpeg(*arguments):
    if not shutil.which("ffmpeg"):
        pytest.skip("the ffmpeg command is not installed")
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout


def only(path, **options):
    (item,) = tb.VideoDataset(path, **options)
    return item


def check_any_order(path, every_frame=True):
    pixels, times = straight_decode(path)
    chains = [
        tb.VideoDataset(path, frames=3, frame_step=2, clips="all").batch(2),
        tb.VideoDataset(path, frames=3, frame_step=3).repeat(8).batch(2),
        tb.VideoDataset(path, frames=3, clips="uniform").batch(1),
    ]
    if every_frame:
        singles = tb.VideoDataset(path, frames=1, clips="all")
        assert len(singles) == len(pixels)
        chains.append(singles.shuffle().batch(1))
    for chain in chains:
        for batch in chain:
            indices = batch["frame_indices"].numpy()
            assert same_bits(batch["video"], pixels[indices])
            if None not in times:
                assert np.allclose(batch["timestamps"], np.sort(times)[indices], rtol=0, atol=1e-9)
    return pixels


@pytest.mark.parametrize("name", KINDS)
def test_frame_i_is_frame_i_of_a_straight_decode(tmp_path, name):
    pixels = check_any_order(write_video(tmp_path / name, FRAMES, **KINDS[name]))
    assert len(pixels) == (55 if name == "discarded.mp4" else 60)


def test_hidden_vp8_frames_and_a_live_recording(tmp_path):
    source = write_video(tmp_path / "source.mp4", moving(120))
    vp8 = ["-i", source, "-c:v", "libvpx", "-auto-alt-ref", 1, "-lag-in-frames", 16, "-g", 30]
    for turn in (1, 2):
        ffmpeg(*vp8, "-pass", turn, "-passlogfile", tmp_path / "log", tmp_path / "hidden.webm")
    (tmp_path / "live.mkv").write_bytes(ffmpeg("-i", source, "-g", 20, "-f", "matroska", "-"))
    for name in ("hidden.webm", "live.mkv"):
        assert len(check_any_order(tmp_path / name)) == 120


@pytest.fixture
def decoded(monkeypatch):
    """The number of every frame that a decoder gave."""
    seen, decode = [], decoder.Decoder._decode

    def recording(self, key, first):
        for index, frame in decode(self, key, first):
            seen.append(index)
            yield index, frame

    monkeypatch.setattr(decoder.Decoder, "_decode", recording)
    return seen


def test_decoding_starts_at_the_key_frame_and_skips_what_nothing_needs(tmp_path, decoded):
    options = {"x264-params": "keyint=20:bframes=3:b-adapt=0:scenecut=0"}
    path = write_video(tmp_path / "a.mp4", FRAMES, **options)
    assert only(path, frames=2, frame_step=9, clips="center")["frame_indices"].tolist() == [25, 34]
    assert (decoded[0], decoded[-1]) == (20, 34)
    assert len(decoded) < 12


@pytest.mark.parametrize("batched", [False, True])
def test_consecutive_clips_decode_once(tmp_path, decoded, batched):
    data = tb.VideoDataset(write_video(tmp_path / "a.mp4", FRAMES, g=999), frames=4, clips="all")
    data = (data.batch(2) if batched else data).options(threads=1)
    assert flat(data, "frame_indices") == decoded == list(range(60))


def test_no_frame_table_is_built_before_it_is_needed(tmp_path, cache):
    for number in range(3):
        write_video(tmp_path / f"{number}.mp4", FRAMES[:16])
    data = tb.VideoDataset(tmp_path).shuffle()
    assert (len(data), list(cache.iterdir())) == (3, [])
    list(data.take(1))
    assert len(list(cache.glob("index/*"))) == 1


def test_clip_modes_and_short_videos(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES[:10])

    def indices(**options):
        return [item["frame_indices"].tolist() for item in tb.VideoDataset(path, **options)]

    assert indices(frames=3, frame_step=2, clips="center") == [[2, 4, 6]]
    assert indices(frames=4, clips="uniform") == [[0, 3, 6, 9]]
    assert indices(frames=2, frame_step=2, clips="all") == [[0, 2], [4, 6]]
    assert indices(frames=5, frame_step=3, clips="all") == [[0, 3, 6, 9, 2]]
    assert indices(frames=5, frame_step=3, short="repeat_last") == [[0, 3, 6, 9, 9]]
    assert set(flat(tb.VideoDataset(path, frames=7).repeat(40), "frame_indices")[::7]) == {
        0,
        1,
        2,
        3,
    }
    assert same_bits(only(path, frames=13)["video"], straight_decode(path)[0][np.arange(13) % 10])
    with pytest.raises(tb.SchemaError, match=r"a.mp4.*10 frames, and a clip spans 16"):
        indices(short="raise")


def test_labels_sizes_and_transforms(tmp_path):
    for name, width in (("run/a.mp4", 64), ("walk/b.MKV", 32)):
        (tmp_path / name).parent.mkdir()
        write_video(tmp_path / name, FRAMES[:4, :, :width])
    (tmp_path / "list.txt").write_text("walk/b.MKV 5\r\nrun/a.mp4 3\r\n")
    (batch,) = tb.VideoDataset(tmp_path, frames=4, size=(20, 30), labels="folder").batch(2)
    assert (batch["video"].shape, batch["label"].tolist()) == ((2, 4, 20, 30, 3), [0, 1])
    listed = tb.VideoDataset.from_list(tmp_path / "list.txt", frames=4)
    with pytest.raises(tb.SchemaError, match="Resize"):
        list(listed.batch(2))
    (batch,) = listed.transform({"video": [tb.vision.CenterCrop((8, 8))]}).batch(2)
    assert batch["label"].tolist() == [5, 3]
    assert same_bits(batch["video"][1], straight_decode(listed.files[1])[0][:, 20:28, 28:36])


def by_the_command(path, shape, *arguments):
    raw = ffmpeg("-i", path, *arguments, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    return np.frombuffer(raw, np.uint8).reshape(-1, *shape, 3).astype(int)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_video_is_upright(tmp_path, degrees):
    path = tmp_path / "turned.mp4"
    with (
        av.open(write_video(tmp_path / "a.mp4", FRAMES[:4])) as source,
        av.open(str(path), "w") as out,
    ):
        stream = out.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(degrees)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                out.mux(packet)
    shape = (48, 64) if degrees == 180 else (64, 48)
    assert np.abs(only(path, frames=4)["video"].numpy() - by_the_command(path, shape)).max() <= 2
    assert only(path, frames=4, size=(10, 20))["video"].shape == (4, 10, 20, 3)


def test_of_two_streams_ffmpegs_is_read(tmp_path):
    small, large = (write_video(tmp_path / f"{n}.mp4", FRAMES[:4, :n]) for n in (16, 48))
    both = ["-i", small, "-i", large, "-map", 0, "-map", 1, "-c", "copy"]
    ffmpeg(*both, "-disposition:0", 0, "-disposition:1", "default", path := tmp_path / "two.mkv")
    assert np.abs(only(path, frames=4)["video"].numpy() - by_the_command(path, (48, 64))).max() <= 2


@pytest.mark.parametrize(
    ("arguments", "levels"),
    [
        ("-pix_fmt yuvj420p", 2),
        ("-pix_fmt yuv420p -colorspace bt709 -color_primaries bt709 -color_trc bt709", 2),
        ("-pix_fmt yuv420p -c:v libvpx-vp9 -color_range pc -colorspace bt709", 2),
        ("-pix_fmt yuv444p", 2),
        ("-pix_fmt yuv420p10le -colorspace bt709", 4),
    ],
)
def test_colours_are_those_of_the_ffmpeg_command(tmp_path, arguments, levels):
    # Flat colours, since FFmpeg versions place subsampled chroma differently at edges.
    colours = np.random.default_rng(0).integers(256, size=(30, 1, 1, 3), dtype=np.uint8)
    source = write_video(tmp_path / "a.mp4", np.broadcast_to(colours, (30, 48, 64, 3)), qp=0)
    ffmpeg("-i", source, *arguments.split(), path := tmp_path / "coloured.mkv")
    for size, scaling in ((None, []), ((24, 32), ["-s", "32x24"])):
        ours = only(path, frames=30, size=size)["video"].numpy()
        assert np.abs(ours - by_the_command(path, size or (48, 64), *scaling)).max() <= levels


def test_a_playlist_is_never_followed(tmp_path):
    write_video(tmp_path / "real.mp4", FRAMES[:16])
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for text in (
            "ffconcat version 1.0\nfile real.mp4\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n",
        ):
            (tmp_path / "list.mp4").write_text(text)
            with pytest.raises(tb.CorruptDataError, match=r"list.mp4.*seems to be text"):
                only(tmp_path / "list.mp4")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    shutil.copy(tmp_path / "real.mp4", odd := tmp_path / "concat:a%d|b.mp4")
    assert only(odd)["video"].shape[0] == 16


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "faststart.mp4"])
@pytest.mark.parametrize("clips", ["random", "all"])
def test_a_video_cut_short_is_named(tmp_path, suffix, clips):
    path = tmp_path / f"cut.{suffix}"
    write_video(path, FRAMES)
    if "faststart" in suffix:
        ffmpeg(
            "-i",
            shutil.move(path, tmp_path / "a.mp4"),
            "-c",
            "copy",
            "-movflags",
            "faststart",
            path,
        )
    content = path.read_bytes()
    for length in (0, 20, len(content) // 2, len(content) * 4 // 5):
        path.write_bytes(content[:length])
        with pytest.raises(tb.CorruptDataError, match=f"cut.{suffix}.*cannot be read"):
            list(tb.VideoDataset(path, clips=clips))


def test_damage_inside_a_frame_is_named(tmp_path):
    path = tmp_path / write_video(tmp_path / "a.mp4", FRAMES)
    content = bytearray(path.read_bytes())
    content[1500:1800] = bytes(300)
    path.write_bytes(content)
    with pytest.raises(tb.CorruptDataError, match=r"a.mp4.*cannot be read"):
        only(path, frames=60)


def test_a_frame_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "MAX_PIXELS", 1000)
    with pytest.raises(tb.CorruptDataError, match="limit of 1,000 pixels"):
        only(write_video(tmp_path / "a.mp4", FRAMES[:2]))


def test_memory_is_flat_over_5000_clips(tmp_path):
    data = tb.VideoDataset(write_video(tmp_path / "a.mp4", FRAMES[:6], g=2), frames=2)
    process = psutil.Process()
    samples = [(process.memory_info().rss, process.num_fds()) for _ in data.repeat(5000).batch(50)]
    assert samples[-1][0] - samples[10][0] < 10e6
    assert samples[-1][1] - samples[10][1] <= 4


def test_real_videos(corpus):
    answers = json.loads((corpus / "expected.json").read_text())["video"]
    assert answers
    for name, first in answers.items():
        expected = max([first, *first.get("other_video_streams", ())], key=lambda one: one["width"])
        size = (expected["height"], expected["width"])[:: -1 if expected["rotation"] % 180 else 1]
        pixels = check_any_order(corpus / name, every_frame=expected["frames_decoded"] <= 10)
        assert pixels.shape == (expected["frames_decoded"], *size, 3)
        assert len(tb.VideoDataset(corpus / name, frames=1, clips="all")) == len(pixels)
