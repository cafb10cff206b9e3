import io
import json
import struct

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import drain, flat, read_as, same_bits, sound_file, tone, write_hdf5

import tfbridge as tb
from tfbridge.audio import decoding
from tfbridge.cli.inspecting import inspect
from tfbridge.cli.verifying import verify

KINDS = [("WAV", one) for one in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW", "IMA_ADPCM")]
KINDS += [("FLAC", "PCM_16"), ("FLAC", "PCM_24"), ("OGG", "VORBIS"), ("OGG", "OPUS")]
KINDS += [("MP3", None), ("NIST", "PCM_16"), ("RF64", "PCM_16"), ("WAVEX", "PCM_16")]


def records(folder, files, feature=None, name="sounds.tfrecord", **options):
    with tb.TFRecordWriter(folder / name) as writer:
        for number, file in enumerate(files):
            writer.write({"audio": file, "id": number})
    features = {"audio": feature or tb.Audio(), "id": tb.Int()}
    return tb.TFRecordDataset(folder / name, features, **options)


def in_folder(folder, files, **options):
    for number, file in enumerate(files):
        (folder / f"{number:02}.wav").write_bytes(file)
    return tb.AudioDataset(folder, **options)


def by_soundfile(file):
    return soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0]


def first(data):
    return next(iter(data))["audio"].numpy()


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("format", "subtype"), KINDS)
def test_samples_and_lengths_are_soundfiles(tmp_path, format, subtype, channels):
    files = [sound_file(tone(n, channels), format, subtype) for n in (3000, 20_001)]
    expected = [*map(by_soundfile, files)]
    rows = np.zeros((2, len(files[1]) + 999), np.uint8)
    for row, file in zip(rows, files, strict=True):
        row[: len(file)] = [*file]
    feature = tb.Audio(channels=channels)
    padded = write_hdf5(tmp_path / "rows.h5", audio=rows)
    for data in (
        records(tmp_path, files, feature),
        in_folder(tmp_path, files, channels=channels),
        tb.HDF5Dataset(padded, tb.HDF5Field("audio", feature=feature)),
    ):
        assert data.lengths("audio").tolist() == [*map(len, expected)]
        assert all(map(same_bits, next(iter(data.batch(2)))["audio"], expected))
        assert data.features["audio"].rate == 16000


@pytest.mark.parametrize(("stored", "wanted"), [(1, 1), (2, 2), (1, 2)])
@pytest.mark.parametrize("length", [None, 100, 900])
def test_wav_is_tensorflows(tf, tmp_path, stored, wanted, length):
    file = tf.audio.encode_wav(tone(500, stored) * 3, 8000).numpy()
    data = records(tmp_path, [file], tb.Audio(channels=wanted, length=length))
    assert same_bits(first(data), tf.audio.decode_wav(file, wanted, length or -1).audio)
    assert isinstance(next(iter(data.batch(1)))["audio"], torch.Tensor if length else tb.Ragged)


def test_parity_decodes_sound(tf, tmp_path):
    data = records(tmp_path, [sound_file(tone(50 + n)) for n in range(3)])
    features = {"audio": tb.Audio(), "id": tb.Int()}
    reference = tb.parity.tf_data_reference(data.files, features, batch_size=2)
    assert tb.parity.compare(data.batch(2), reference)


def test_channels_are_averaged_or_refused(tmp_path):
    file = sound_file(tone(100, 3))
    np.testing.assert_allclose(
        first(records(tmp_path, [file]))[:, 0], by_soundfile(file).mean(axis=1), atol=1e-7
    )
    with pytest.raises(tb.SchemaError, match=r"record 0.*3 channels, not 2; give channels=1"):
        first(records(tmp_path, [file], tb.Audio(channels=2), on_error="skip"))


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_resampling_is_soxrs_and_lengths_foresee_it(tmp_path, rate):
    files = [sound_file(tone(n), rate=rate) for n in (0, 1, 2, 441, 4097, 100_000)]
    data = in_folder(tmp_path, files, rate=16000)
    sounds = [one["audio"].numpy() for one in data]
    assert data.lengths("audio").tolist() == [*map(len, sounds)]
    assert same_bits(sounds[-1], soxr.resample(by_soundfile(files[-1]), rate, 16000))
    cut = first(records(tmp_path, files[-1:], tb.Audio(rate=16000, length=500)))
    np.testing.assert_allclose(cut, sounds[-1][:500], atol=1e-6)


@pytest.mark.parametrize("make", [records, in_folder])
def test_another_rate_is_refused_by_every_reader_until_one_is_given(tmp_path, make):
    files = [sound_file(tone(80), rate=rate) for rate in (16000, 8000)]
    data = make(tmp_path, files, on_error="skip")
    advice = "at 8,000 Hz, and the first is at 16,000; give rate=16000"
    for chain in (data.skip(1), data.select([1]), data.filter(lambda _: True), data.cache()):
        with pytest.raises(tb.SchemaError, match=advice):
            drain(chain)
    with pytest.raises(tb.SchemaError, match=advice):
        read_as(data, rank=1, world_size=2)
    assert records(tmp_path, files, tb.Audio(rate=16000)).lengths("audio").tolist() == [80, 160]


@pytest.mark.parametrize("join", [tb.mix, tb.concatenate])
def test_datasets_of_two_rates_are_not_joined(tmp_path, join):
    def pair(feature):
        return [
            records(tmp_path, [sound_file(tone(80), rate=rate)], feature, f"{rate}.tfrecord")
            for rate in (16000, 8000)
        ]

    with pytest.raises(ValueError, match=r"16000.*8000.*same declaration"):
        join(pair(tb.Audio()))
    assert sorted(len(one["audio"]) for one in join(pair(tb.Audio(rate=16000)))) == [80, 160]


@pytest.mark.parametrize(("format", "subtype"), KINDS)
def test_a_cut_file_is_never_given_in_part(tmp_path, format, subtype):
    whole = sound_file(tone(20_000), format, subtype)
    cuts = [0, 3, 11, 30, 42, len(whole) // 3, len(whole) // 2, len(whole) - 9]
    for cut in cuts:
        with pytest.raises(tb.Error, match=r"sounds.tfrecord, record 1, .*field 'audio'"):
            drain(records(tmp_path, [whole, whole[:cut]]))
    files = [*(whole[:cut] for cut in cuts), whole]
    assert flat(records(tmp_path, files, on_error="skip").batch(4)) == [len(cuts)]
    skipping = in_folder(tmp_path, files, on_error="skip")
    assert flat(skipping.bucket("audio", batch_size=2, pad=0), "index") == [len(cuts)]


class Pipe:
    content = b""

    def write(self, data):
        self.content += bytes(data)
        return len(data)


def piped(format, codec, samples, **options):
    with av.open(pipe := Pipe(), "w", format) as container:
        stream = container.add_stream(codec, 16000, layout="mono", options=options)
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "flt", "mono")
        frame.rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    return pipe.content


@pytest.mark.parametrize(
    ("format", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame")]
)
def test_a_file_whose_header_has_no_length_is_read_whole(tmp_path, format, codec):
    samples = np.concatenate([tone(5000) * 2, np.zeros((30_000, 1), np.float32), tone(2000)])
    file = piped(format, codec, samples, **({"abr": "1", "b": "32000"} if format == "mp3" else {}))
    with av.open(io.BytesIO(file)) as container:
        length = sum(frame.samples for frame in container.decode(audio=0))
    data = in_folder(tmp_path, [file])
    assert data.lengths("audio").tolist() == [length] == [len(first(data))]
    assert np.abs(first(data)[-2000:]).max() > 0.3


def test_a_wav_that_was_never_finished_is_read(tmp_path):
    whole = sound_file(tone(99))
    unfinished = whole[:4] + struct.pack("<I", 36) + whole[8:40] + bytes(4) + whole[44:]
    data = in_folder(tmp_path, [unfinished])
    assert same_bits(first(data), by_soundfile(whole))
    assert data.lengths("audio").tolist() == [99]


@pytest.mark.parametrize("format", ["OGG", "MP3", "FLAC"])
def test_joined_files_are_refused_and_not_called_damaged(tmp_path, format):
    file = sound_file(tone(9000), format) * 2
    with pytest.raises(tb.UnsupportedError, match=r"several.*ffmpeg"):
        first(records(tmp_path, [file]))


def test_intact_files_that_cannot_be_read_say_how_to_convert_them(tmp_path):
    samples = tone(9000)
    for file in (
        sound_file(samples)[:20] + b"\x55" + sound_file(samples)[21:],  # the mark of MP3
        piped("matroska", "pcm_s16le", samples),
        b"RIFX" + sound_file(samples)[4:],
        sound_file(samples, "AIFF"),
    ):
        with pytest.raises(tb.UnsupportedError, match="ffmpeg -i"):
            first(records(tmp_path, [file]))
    tagged = piped("flac", "flac", samples) + b"TAG" + bytes(125)
    assert len(first(records(tmp_path, [tagged]))) == 9000


def test_a_header_cannot_ask_for_unbounded_memory(tmp_path):
    file = bytearray(sound_file(tone(99), "FLAC"))
    file[21] |= 15
    with pytest.raises(tb.UnsupportedError, match="above the limit"):
        first(records(tmp_path, [bytes(file)]))


@pytest.mark.parametrize("make", [records, in_folder])
def test_buckets_are_planned_from_headers_and_resume_at_another_size(tmp_path, make, monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 400, 40).tolist()
    data = make(tmp_path, [sound_file(tone(n), "FLAC") for n in lengths])
    buckets = data.shuffle().bucket("audio", max_tokens=1000, pad=0)
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode", None)
        assert data.lengths("audio").tolist() == lengths
        steps = len(buckets.shard(rank=0, world_size=2))
    shares = [read_as(buckets, rank, 2) for rank in (0, 1)]
    assert [*map(len, shares)] == [steps, steps]
    assert all(batch["audio"].numel() <= 1000 for share in shares for batch in share)
    assert sorted(flat(shares[0] + shares[1], "audio_lengths")) == sorted(lengths)
    loader, resumed = tb.Loader(buckets.shard(rank=0, world_size=2)), tb.Loader(buckets)
    assert len([*zip(range(2), loader, strict=False)]) == 2
    resumed.load_state_dict(loader.state_dict())
    loader.close()
    seen = flat([*shares[0][:2], *shares[1][:2], *iter(resumed)], "audio_lengths")
    assert sorted(seen) == sorted(lengths)


def test_dropped_rows_are_not_decoded(tmp_path):
    files = [sound_file(tone(9)), b"fLaC, and then nonsense", sound_file(tone(5))]
    kept = records(tmp_path, files).filter(lambda one: one["id"] != 1, fields="id").shuffle(4)
    assert sorted(flat(kept.bucket("audio", batch_size=2, pad=0), "audio_lengths")) == [5, 9]


def test_folders_lists_and_the_command_line(tmp_path):
    for name, rate in (("no/a.FLAC", 8000), ("yes/b.wav", 16000), ("yes/c.mp3", 16000)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(
            sound_file(tone(4000), name[-4:].strip(".").upper(), None, rate)
        )
    (tmp_path / "list.txt").write_text("yes/b.wav cat\nyes/c.mp3 dog\n")
    listed = tb.AudioDataset.from_list(tmp_path / "list.txt")
    assert (listed.classes, flat(listed, "label")) == (["cat", "dog"], [0, 1])
    found = inspect([str(tmp_path)], 10)
    assert (found.kind, found.options) == ("AudioDataset", {"labels": "folder", "rate": 16000})
    assert found.dataset.lengths("audio").tolist() == [8000, 4000, 4000]
    assert json.dumps(found.summary()["rate"]) == '"16000 Hz (audio)"'
    (tmp_path / "yes/b.wav").write_bytes(sound_file(tone(4000))[:999])
    assert [fault["file"][-5:] for fault in verify([str(tmp_path)], None)["faults"]] == ["b.wav"]
    (tmp_path / "no/d.m4a").write_bytes(b"?")
    with pytest.raises(tb.UnsupportedError, match="convert them to FLAC"):
        tb.AudioDataset(tmp_path)


def test_inspect_recognises_sound_in_records(tmp_path):
    data = records(tmp_path, [sound_file(tone(n, 2), "FLAC") for n in (5, 9)])
    assert inspect(data.files, 10).options["features"]["audio"] == tb.Audio(channels=2)
    row = np.frombuffer(sound_file(tone(9)), np.uint8)[None]
    keys = inspect([write_hdf5(tmp_path / "a.h5", a=row)], 10).options["keys"]
    assert keys == [tb.HDF5Field("a", feature=tb.Audio())]


def test_lists_of_sounds_are_cut_into_windows(tmp_path):
    with tb.TFRecordWriter(tmp_path / "a") as writer:
        writer.write({}, sequences={"turns": [sound_file(tone(n)) for n in (3, 4, 5)]})
    data = tb.TFRecordDataset(tmp_path / "a", sequence_features={"turns": tb.Audio()})
    assert next(iter(data))["turns"].lengths.tolist() == [3, 4, 5]
    assert [len(one["turns"]) for one in data.windows({"turns": 0})] == [3, 4, 5]


def test_tfds_sound_files_are_decoded_when_asked(tf, tmp_path):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    files = [sound_file(tone(n), "FLAC") for n in (30, 50)]
    speech = tfds.features.Audio(file_format="flac", lazy_decode=True, dtype=np.int16)
    features = tfds.features.FeaturesDict({"speech": speech, "id": np.int64})
    with tf.io.TFRecordWriter(str(tmp_path / "talk-train.tfrecord-00000-of-00001")) as writer:
        for number, file in enumerate(files):
            writer.write(features.serialize_example({"speech": io.BytesIO(file), "id": number}))
    splits = [tfds.core.SplitInfo("train", [2], 0)]
    tfds.folder_dataset.write_metadata(
        data_dir=tmp_path, features=features, split_infos=splits, version="1.0.0", check_data=False
    )
    assert [one["speech"] for one in tb.TFDSDataset(tmp_path)] == files
    data = inspect([str(tmp_path)], 10).dataset
    assert data.lengths("speech").tolist() == [30, 50]
    assert all(map(same_bits, (one["speech"] for one in data), map(by_soundfile, files)))
    assert next(iter(data.batch(2, pad=0)))["speech"].shape == (2, 50, 1)
    with pytest.raises(ValueError, match="none of these fields"):
        tb.TFDSDataset(tmp_path, fields="id", audio=tb.Audio())
