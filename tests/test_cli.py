import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from formats import FORMATS
from helpers import (
    encoded,
    flat,
    framed,
    header,
    moving,
    payloads_of,
    photo,
    run_python,
    write_hdf5,
    write_ids,
    write_video,
)

import tfbridge as tb
from examples import rlds_windows
from tfbridge import cli

PAYLOADS = [bytes([number]) * (20 + number) for number in range(8)]
WHOLE = framed(PAYLOADS)
STARTS = np.cumsum([0] + [len(payload) + 16 for payload in PAYLOADS]).tolist()


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command, and gives its status, stdout and stderr."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["tfbridge", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def report(run):
    def command(*arguments, status=0):
        code, out, err = run(*arguments, "--json")
        assert code == status, err
        return json.loads(out)

    return command


def pasted(code):
    exec(code, names := {"tb": tb})
    return names["data"]


@pytest.fixture
def photos(tmp_path):
    for number in range(7):
        (folder := tmp_path / "photos" / ("cat", "dog")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        (folder / f"{number}.jpg").write_bytes(encoded(photo(20 + number, 30, seed=number), "JPEG"))
    return tmp_path / "photos"


def test_help_does_not_import_torch():
    script = """
        import atexit, sys
        from tfbridge.cli import main
        atexit.register(lambda: print("torch" in sys.modules))
        main()
    """
    shown = run_python(script, "--help")
    assert "verify" in shown
    assert shown.endswith("False\n")


def test_the_package_runs_as_the_command(tmp_path):
    (tmp_path / "data.tfrecord").write_bytes(WHOLE)
    command = [sys.executable, "-m", "tfbridge", "index", tmp_path, "--json"]
    assert json.loads(subprocess.run(command, capture_output=True).stdout)["records"] == 8


def test_inspect_declares_what_changes_after_the_records_that_it_shows(tmp_path, report):
    with tb.TFRecordWriter(tmp_path / "data.tfrecord") as writer:
        for number in range(30):
            writer.write({"tip": [1.5] * (number != 20)} | ({"late": 7} if number == 25 else {}))
    found = report("inspect", tmp_path, "--records", 10)
    assert [(row["length"], row["absent"]) for row in found["fields"]] == [("1", 10), ("0 to 1", 0)]
    assert [len(item["tip"]) for item in pasted(found["declaration"])] == [1] * 20 + [0] + [1] * 9


def test_commands_keep_all_of_a_depth_map(tmp_path, report, tf):
    depth = np.arange(300, 312, dtype=np.uint16).reshape(3, 4)
    (tmp_path / "maps").mkdir()
    PIL.Image.fromarray(depth).save(tmp_path / "maps" / "a.png")
    converted = report("convert", tmp_path / "maps", "--to", stored := tmp_path / "maps.tfrecord")
    (item,) = pasted(converted["declaration"])
    assert item["image"][..., 0].tolist() == depth.tolist()
    assert report("parity", stored)["agree"]
    assert report("bench", stored, "--seconds", 0.01)


def test_inspect_tells_images_tensors_and_text_apart(tmp_path, report):
    features = {"photo": tb.Image(3), "tensor": tb.SerializedTensor("int16", (None, 2))}
    with tb.TFRecordWriter(tmp_path / "data.gz", features=features) as writer:
        for n in range(1, 5):
            example = {
                "photo": photo(n, 5),
                "tensor": np.ones((n, 2), np.int16),
                "name": "é",
                "raw": b"\xff",
            }
            writer.write(example | ({"ids": [7] * n} if n > 1 else {}), sequences={"t": [0.5] * n})
    found = report("inspect", tmp_path)
    assert (found["records"], found["files"], found["compression"]) == (4, 1, "gzip")
    assert found["fields"][0] == {
        "name": "ids",
        "type": "Int",
        "length": "2 to 4",
        "absent": 1,
        "values": "[], [7, 7], [7, 7, 7]",
    }
    data = pasted(found["declaration"])
    assert data.features.items() > {**features, "name": tb.Text(), "raw": tb.Bytes()}.items()
    assert [len(item["t"]) for item in data] == [1, 2, 3, 4]


def test_odd_keys_stay_text_and_the_printed_declaration_stays_valid(tmp_path, run):
    keys = ['it\'s "x"', "[red]a[/blue]", "\x1b[2Jb\n", "\\", "{}); import os #", ":smile:"]
    with tb.TFRecordWriter(tmp_path / "[b]\x1b'.tfrecord") as writer:
        writer.write(dict.fromkeys(keys, "[/bold]\x07"))
    status, out, _ = run("inspect", *writer.files)
    assert (status, "[red]a[/blue]" in out, ":smile:" in out) == (0, True, True)
    assert not {"\x1b", "\x07"} & set(out)
    assert set(next(iter(pasted(out[out.index("data = ") :])))) == set(keys)


@pytest.mark.parametrize("name", [name for name in FORMATS if "fixed" not in name])
def test_every_format_is_inspected_indexed_verified_and_timed(tmp_path, report, run, name):
    files = FORMATS[name](tmp_path).files
    found = report("inspect", tmp_path)
    assert sum(1 for _ in pasted(found["declaration"])) == found["records"] > 0
    assert (
        report("index", tmp_path)["records"] == report("verify", tmp_path)["intact_records"] >= 12
    )
    if name in ("tfrecord", "images"):
        timed = report("bench", tmp_path, "--seconds", 0.01, "--batch-size", 2)
        assert all(row["examples_per_second"] > 0 for row in timed["settings"])
        assert not any(f"threads={row['threads']})" in timed["advice"] for row in timed["settings"])
        assert "num_workers=" not in timed["advice"]
        assert isinstance(
            eval(timed["use"], {"tb": tb, "data": pasted(found["declaration"])}), tb.Loader
        )
    os.truncate(files[-1], os.path.getsize(files[-1]) // 2 + 1)
    assert [fault["file"] for fault in report("verify", tmp_path, status=1)["faults"]] == [
        files[-1]
    ]
    assert run("verify", tmp_path)[2] == "tfbridge: found 1 fault\n"


def test_every_real_file_gets_a_declaration_that_reads_it_or_a_reason(corpus, run):
    folders = [path.parent for path in corpus.rglob("dataset_info.json")]
    for path in [*folders, *(path for path in corpus.rglob("*") if path.is_file())]:
        status, out, err = run("inspect", path, "--json")
        if status:
            assert (err.count("\n"), len(err) > 40) == (1, True)
            assert not {"tfrecord", "hdf5", "video"} & set(path.relative_to(corpus).parts)
        else:
            found = json.loads(out)
            data = pasted(found["declaration"]).take(2000)
            assert sum(1 for _ in data) == min(found["records"], 2000), path


def test_a_preview_shows_images_or_rows_of_frames(tmp_path, photos, run):
    sheet = tmp_path / "sheet.png"
    assert run("inspect", photos, "--preview", sheet)[0] == 0
    grid = PIL.Image.open(sheet).size
    assert run("inspect", write_video(tmp_path / "a.mp4", moving(20)), "--preview", sheet)[0] == 0
    strip = PIL.Image.open(sheet)
    assert (grid[0] == strip.width, grid[1] > 1.5 * strip.height) == (True, True)
    assert np.asarray(strip)[10:100, 10:160].std() > 30
    assert "nothing to preview" in run("inspect", *write_ids(tmp_path, [1]), "--preview", sheet)[2]


def flipped(*places):
    return bytes(byte ^ (at in places) for at, byte in enumerate(WHOLE))


DAMAGE = {
    "data and length": (flipped(STARTS[1] + 15, STARTS[4]), [1, 4], [1, 4]),
    "first header": (flipped(2), [0], [0]),
    "bytes lost": (WHOLE[: STARTS[2] + 14] + WHOLE[STARTS[2] + 20 :], [2], [2]),
    "zeros put in": (WHOLE[: STARTS[3]] + bytes(3 << 20) + WHOLE[STARTS[3] :], [3], []),
    "false length": (WHOLE[: STARTS[3]] + header(10**9) + WHOLE[STARTS[3] :], [3], []),
    "tail": (WHOLE[:-3], [7], [7]),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("content", "faults", "lost"), DAMAGE.values(), ids=DAMAGE)
def test_salvage_keeps_every_intact_record(tmp_path, report, run, pack, content, faults, lost):
    (path := tmp_path / "a.tfrecord").write_bytes(stored := pack(content))
    found = report("verify", path, "--salvage", tmp_path / "out", status=1)
    assert [(f["record"], f["offset"]) for f in found["faults"]] == [(n, STARTS[n]) for n in faults]
    assert payloads_of(tmp_path / "out") == [one for n, one in enumerate(PAYLOADS) if n not in lost]
    assert "overwrites nothing" in run("verify", path, "--salvage", tmp_path)[2]
    assert path.read_bytes() == stored


def test_the_cache_is_shown_and_cleared_of_indexes_only(tmp_path, cache, report):
    report("index", *write_ids(tmp_path, [3, 4]))
    (cache / "index" / "notes").touch()
    assert report("cache")["indexes"] == 2
    nothing = {"directory": str(cache), "indexes": 0, "datasets": 0, "bytes": 0}
    assert report("cache", "--clear") == nothing
    assert os.listdir(cache / "index") == ["notes"]


def test_convert_evens_out_and_shuffles_tfrecords(tmp_path, report, run):
    files = write_ids(tmp_path, [20, 0, 3], "gzip")
    data = pasted(report("convert", *files, "--to", tmp_path / "a@4")["declaration"])
    assert (flat(data), [len(payloads_of(name)) for name in data.files]) == (
        [*range(23)],
        [6, 6, 6, 5],
    )
    mixed = flat(
        pasted(report("convert", *files, "--to", tmp_path / "b@2", "--shuffle")["declaration"])
    )
    assert sorted(mixed) == list(range(23)) != mixed
    assert "overwrites nothing" in run("convert", *files, "--to", files[0])[2]


def test_convert_keeps_hdf5_values_and_image_bytes(tmp_path, photos, report, run):
    arrays = {
        "x": np.random.default_rng(0).random((5, 2)),
        "s": np.array([b"a"] * 5),
        "n": np.arange(5),
    }
    found = report("convert", write_hdf5(tmp_path / "a.h5", **arrays), "--to", tmp_path / "h@2")
    (batch,) = pasted(found["declaration"]).batch(5)
    assert all(np.array_equal(batch[name], array) for name, array in arrays.items())
    found = report("convert", photos, "--to", tmp_path / "p@2")
    assert found["classes"] == ["cat", "dog"]
    for item in tb.TFRecordDataset(tmp_path / "p@2"):
        original = photos / found["classes"][item["label"]] / item["name"].decode()
        assert item["image"] == original.read_bytes()
    (photos / "dog" / "9.jpg").write_bytes(b"\xff\xd8\xff")
    assert "9.jpg" in run("convert", photos, "--to", tmp_path / "new" / "p@3")[2]
    assert not list(Path(tmp_path, "new").glob("*"))


def test_parity_agrees_with_tensorflow_and_can_disagree(tf, tmp_path, photos, report, monkeypatch):
    report("convert", photos, "--to", shards := tmp_path / "p@2")
    assert report("parity", shards).items() >= {"agree": True, "reference_records": 7}.items()
    monkeypatch.setattr(tb.vision.jpeg.Jpeg, "decode", lambda self, out, rows: out.fill(0))
    assert "'image'" in report("parity", shards, status=1)["problems"][0]


def test_a_failure_is_one_line(tmp_path, run):
    (tmp_path / "data").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path, words in ((tmp_path / "data", "Git LFS"), (tmp_path / "none-*", "no files match")):
        status, out, err = run("inspect", path)
        assert (status, out, err.count("\n"), words in err) == (1, "", 1, True)


def test_a_tfds_folder_is_held_to_its_metadata(tmp_path, report, run):
    (folder := tmp_path / "robot" / "1.0.0").mkdir(parents=True)
    rlds_windows.write_folder(str(folder), episodes=3, size=8)
    assert len(pasted(report("inspect", folder.parent)["declaration"]).features) == 4
    assert "merge its splits" in run("convert", folder, "--to", tmp_path / "out")[2]
    assert report("verify", folder)["faults"] == []
    (shard,) = folder.glob("*.tfrecord-*")
    shard.write_bytes(framed(payloads_of(shard)[:2]))
    assert "2 records, and its metadata lists 3" in run("verify", folder)[1]
    shard.rename(folder / "other.tfrecord")
    assert shard.name in report("verify", folder, status=1)["faults"][0]["message"]


def test_a_command_inside_a_torchrun_job_reads_everything(report, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert report("inspect", *write_ids(tmp_path, [10]))["records"] == 10


@pytest.mark.parametrize("text", ["{", "[]", '{"name": "x", "splits": [1]}'])
def test_broken_tfds_metadata_is_named(run, tmp_path, text):
    (tmp_path / "dataset_info.json").write_text(text)
    status, _, err = run("inspect", tmp_path)
    assert status == 1 and "dataset_info.json" in err
