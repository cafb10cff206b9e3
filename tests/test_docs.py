"""Runs the manual: every Python block and docstring example, and the commands."""

import contextlib
import inspect
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from servers import S3

import tfbridge as tb
from tfbridge import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
# The site's first two sections, whose code must be complete.
GUIDES = (ROOT / "mkdocs.yml").read_text().partition("- Reference:")[0] + " README.md"
NEED_NO_EXAMPLE = {tb.Source, tb.TrainerMixin}  # a page of the manual has theirs


def run_script(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    run_script(ROOT / "examples/sample_data.py", folder := tmp_path_factory.mktemp("samples"))
    return folder


@pytest.fixture
def folder(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "samples"))
    return Path.cwd()


@pytest.fixture
def s3(folder, monkeypatch):
    (bucket := folder / "bucket").mkdir()
    for path in folder.glob("train-*"):
        shutil.copy(path, bucket)
    with S3() as server:
        monkeypatch.setitem(fsspec.config.conf, "s3", server.options)  # for the command
        yield server, server.publish(bucket)


def on_loopback(code, folder, server, bucket):
    """Point the page's bucket at a server of our own."""
    code = code.replace("s3://bucket/", bucket)
    code = code.replace("/scratch/", f"{folder}/")
    return code.replace('{"profile": "training"}', repr(server.options))


def run_python(code, names):
    before = dict(names)
    exec(code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"'), names)
    for name, value in names.items():
        if isinstance(value, tb.Dataset) and value is not before.get(name):
            assert next(iter(value), None) is not None, name


def run_command(program, *arguments):
    if program == "tfbridge":
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=r"^0$"):
            patch.setattr(sys, "argv", [program, *arguments])
            cli.main()
    elif program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    elif program == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = f"--master-port={probe.getsockname()[1]}"
        print(
            run_script("-m", "torch.distributed.run", "--master-addr=127.0.0.1", port, *arguments)
        )
    elif program == "python" and Path(arguments[0]).exists():
        print(run_script(*arguments))


@pytest.fixture
def run_page(folder, request):
    def run(page):
        names = {}
        if f" {page.name}" not in GUIDES:  # what the others take for granted that the reader has
            names = {"tb": tb, "np": np, "torch": torch, "DataLoader": torch.utils.data.DataLoader}
            names["data"] = tb.ImageDataset("photos").batch(2)
            names["dataset"] = torch.utils.data.TensorDataset(torch.ones(4, 2), torch.ones(4))
            names["model"] = lambda images: images.float().mean()
        for language, file, code in BLOCK.findall(page.read_text()):
            if "s3://" in code:
                code = on_loopback(code, folder, *request.getfixturevalue("s3"))
            if file:
                Path(file).write_text(code)
            elif language == "python":
                run_python(code, names)
            else:
                for line in code.splitlines():
                    run_command(*shlex.split(line, comments=True))
        return names

    return run


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem not in ("tutorial", "promises", "slow")],
    ids=lambda page: page.name,
)
def test_a_page_runs(page, run_page):
    run_page(page)
    for example in re.findall(r"examples/\w+\.py", page.read_text()):
        assert (ROOT / example).exists()


def test_the_tutorial_learns_the_same_on_two_ranks_as_on_one(run_page, capsys):
    run_page(ROOT / "docs/tutorial.md")
    (early, _), (right, total) = re.findall(r"(\d+) of (\d+) right", capsys.readouterr().out)
    assert int(early) < int(right) > 0.8 * int(total)
    resumed = torch.load("checkpoint.pt")
    Path("checkpoint.pt").unlink()
    run_script("train.py", str(resumed["step"]))
    alone = torch.load("checkpoint.pt")
    assert resumed["loader"]["cursors"] == alone["loader"]["cursors"]
    torch.testing.assert_close(resumed["model"], alone["model"], atol=1e-3, rtol=0)


def test_the_slow_example_has_the_bottleneck_that_its_page_says(run_page):
    assert run_page(ROOT / "docs/slow.md")["stats"]["bottleneck"] == "function"


def test_the_table_of_promises_is_what_explain_says(run_page):
    names = run_page(page := ROOT / "docs/promises.md")
    rows = re.findall(r"^\| `(.*)` \| (.*) \| (.*) \| (.*) \|$", page.read_text(), re.MULTILINE)
    openings = {
        "Yes": "yes(?!, if)",
        "By vote": "under tb.Loader",
        "If it divides 4": "yes, if.* 4",
    }
    assert len(rows) > 10
    for chain, *cells in rows:
        data, length = eval(chain, names), None
        verdicts = data.explain().partition("Promises\n")[2].splitlines()
        for cell, verdict in zip(cells, verdicts, strict=True):
            opening = openings.get(cell, f"{cell.lower()}, ")
            assert re.match(opening, verdict.partition(": ")[2]), (chain, verdict)
        with contextlib.suppress(TypeError):
            length = len(data)
        assert length == (sum(1 for _ in data) if cells[0] == "Yes" else None), chain


def test_every_public_name_has_a_docstring():
    for module in (tb, tb.vision, tb.queues, tb.parity):
        for name in module.__all__:
            value = getattr(module, name)
            assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
            for method, function in vars(value).items() if inspect.isclass(value) else ():
                if module is not tb.vision and inspect.isfunction(function) and method[0] != "_":
                    assert inspect.getdoc(getattr(value, method)), f"{name}.{method}"


def test_every_main_name_has_an_example_that_runs(folder):
    def examples(value):
        return [code for *_, code in BLOCK.findall(inspect.cleandoc(value.__doc__))]

    for value in (getattr(tb, name) for name in tb.__all__):
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        assert examples(value) or is_error or value in NEED_NO_EXAMPLE, value
        for code in examples(value):
            run_python(code, {"tb": tb})
    run_python(*examples(tb.Dataset), names := {"tb": tb})
    for name, method in vars(tb.Dataset).items():
        for code in examples(method) if name[0] != "_" else ():
            run_python(code, dict(names))
