import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent

WRITE_AND_READ = """
import sys
import tfbridge as tb
with tb.TFRecordWriter("data.gz") as writer:
    writer.write({"label": 7})
(batch,) = tb.Loader(tb.TFRecordDataset("data.gz").shuffle().batch(1))
assert batch["label"].tolist() == [7]
assert not {"tensorflow", "google.protobuf", "tfrecord"} & set(sys.modules)
print(tb.__file__)
"""


def run(*command, cwd, **variables):
    # A Git hook's variables would point git at the checkout, and this one turns pip's cache off.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GIT_", "PIP_NO_CACHE_DIR"))
    }
    result = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    return result.stdout.strip()


def use(package_folder, cwd):
    # -S leaves out the import hook of an editable install, which would answer first.
    search_path = os.pathsep.join([str(package_folder), *site.getsitepackages()])
    return Path(run(sys.executable, "-S", "-c", WRITE_AND_READ, cwd=cwd, PYTHONPATH=search_path))


def install(requirement, target):
    pip = [sys.executable, "-m", "pip", "install", "--cache-dir", "cache", "--target", target]
    options = ["--no-index", "--no-deps", "--no-build-isolation", requirement]
    # Optimising is most of a build's time, and every other test runs the optimised build.
    unoptimised = {"SKBUILD_CMAKE_BUILD_TYPE": "Debug", "CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_DEBUG=-O0"}
    run(*pip, *options, cwd=target.parent, **unoptimised)
    return target


@pytest.fixture
def source(tmp_path):
    """A copy of the working files, with nothing built."""
    ignored = [line.rstrip("/") for line in (CHECKOUT / ".gitignore").read_text().split()]
    ignore = shutil.ignore_patterns(".git", *ignored)
    return shutil.copytree(CHECKOUT, tmp_path / "source", symlinks=True, ignore=ignore)


@pytest.mark.timeout(900)
def test_an_sdist_and_its_wheel_install(source, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=source)
    (sdist,) = (source / "dist").iterdir()
    from_sdist = install(sdist, tmp_path / "from_sdist")
    # pip keeps the wheel that it built from the sdist, which saves compiling again.
    (wheel,) = (tmp_path / "cache").rglob("*.whl")
    from_wheel = install(wheel, tmp_path / "from_wheel")
    shutil.rmtree(source)

    assert use(from_sdist, tmp_path).is_relative_to(from_sdist)
    assert use(from_wheel, tmp_path).is_relative_to(from_wheel)
    assert (from_wheel / "tfbridge" / "py.typed").exists()
    assert {entry.name.split("-")[0] for entry in from_wheel.iterdir()} <= {"tfbridge", "bin"}


@pytest.mark.timeout(900)
def test_a_git_url_installs(source, tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in [["init"], ["add", "."], ["commit", "--message", "Snapshot"]]:
        run(*git, *arguments, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    installed = install(f"git+{source.as_uri()}", tmp_path / "installed")
    shutil.rmtree(source)

    assert use(installed, tmp_path).is_relative_to(installed)


def test_an_unbuilt_copy_says_how_to_build(source, tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)(Import|ModuleNotFound)Error: .*pip install"):
        use(source, tmp_path)
