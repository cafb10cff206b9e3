"""Runs the manual: every Python block, and every `tfbridge` command."""

import inspect
import re
import shlex
import sys
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest
import torch
from helpers import encoded, moving, photo, sound_file, tone, write_hdf5, write_video
from servers import S3

import tfbridge as tb
from examples import rlds_windows
from tfbridge import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    image = encoded(photo(40, 50), "JPEG")
    with tb.TFRecordWriter("train@2.tfrecord") as writer:
        for number in range(40):
            writer.write({"image": image, "label": number, "tokens": [1] * (number % 3 + 1)})
    for name in ("photos/cat/1.jpg", "photos/dog/2.jpg", "videos/run/1.mp4"):
        Path(name).parent.mkdir(parents=True)
        write_video(name, moving(20)) if "mp4" in name else Path(name).write_bytes(image)
    Path("train.txt").write_text("cat/1.jpg 0\ndog/2.jpg 1\n")
    Path("data_batch_1.bin").write_bytes(bytes(2 * 3073))
    write_hdf5("episodes-1.h5", **{"camera/front": moving(6), "action": np.ones((6, 2))})
    Path("robot/1.0.0").mkdir(parents=True)
    rlds_windows.write_folder("robot/1.0.0", size=16)
    steps = {"obs/state": np.ones((3, 4)), "actions": np.ones((3, 2))}
    write_hdf5("lift.hdf5", **{f"data/demo_{n}/{k}": steps[k] for n in range(2) for k in steps})
    write_hdf5("scan.h5", image=np.ones((8, 9, 12)), mask=np.ones((8, 9, 12)))
    with h5py.File(write_hdf5("cells.h5ad", X=np.ones((2, 3))), "r+") as root:
        root["obs/cell_type/codes"], root["obs/cell_type/categories"] = [1, 0], ["B", "T"]
        root["obs/cell_type"].attrs["encoding-type"] = "categorical"
    for name in ("sounds/no/1.flac", "sounds/yes/2.flac"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_bytes(sound_file(tone(900), "FLAC"))
    with tb.TFRecordWriter("clicks.tfrecord") as writer:
        writer.write({"site": "a", "device": "phone", "words": ["b"], "price": 0.5, "clicked": 1})
    np.save("points.npy", np.ones((5, 3), np.float32))
    return tmp_path


@pytest.fixture
def s3(folder, monkeypatch):
    with S3() as server:
        monkeypatch.setitem(fsspec.config.conf, "s3", server.options)  # for the command
        yield server, server.publish(folder)


def on_loopback(code, folder, server, bucket):
    """Point the page's bucket at a server of our own."""
    code = code.replace("s3://bucket/", bucket)
    code = code.replace("/scratch/", f"{folder}/")
    return code.replace('{"profile": "training"}', repr(server.options))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, folder, monkeypatch, request):
    text = page.read_text()
    names = {"tb": tb, "np": np, "torch": torch, "DataLoader": torch.utils.data.DataLoader}
    # What pages take for granted that the reader has.
    names["data"] = tb.ImageDataset("photos").batch(2)
    names["dataset"] = torch.utils.data.TensorDataset(torch.ones(4, 2), torch.ones(4))
    names["model"] = lambda images: images.float().mean()
    for language, code in BLOCK.findall(text):
        if "s3://" in code:
            code = on_loopback(code, folder, *request.getfixturevalue("s3"))
        if language == "python":
            if not torch.cuda.is_available():
                code = code.replace('"cuda"', '"cpu"')
            before = dict(names)
            exec(compile(code, page.name, "exec"), names)
            for name, value in names.items():
                if isinstance(value, tb.Dataset) and value is not before.get(name):
                    assert next(iter(value), None) is not None, name
            continue
        for words in (shlex.split(line, comments=True) for line in code.splitlines()):
            if words[:1] == ["tfbridge"]:
                monkeypatch.setattr(sys, "argv", words)
                with pytest.raises(SystemExit, match=r"^0$"):
                    cli.main()
            elif words[:1] == ["make"]:
                assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()

    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
            ]


def test_every_public_name_is_listed_and_has_a_docstring():
    listed = (ROOT / "docs/api.md").read_text()
    for module in (tb, tb.vision, tb.queues, tb.parity):
        for name in module.__all__:
            value = getattr(module, name)
            assert re.search(f"`{name}[`(]", listed), name
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
            for method, function in vars(value).items() if inspect.isclass(value) else ():
                if module is not tb.vision and inspect.isfunction(function) and method[0] != "_":
                    assert inspect.getdoc(getattr(value, method)), f"{name}.{method}"
