"""A URL's secrets open its file, and show nowhere."""

import logging
import os
import sys
import traceback
import zipfile
from pathlib import Path

import pytest
from formats import FORMATS
from helpers import encoded, photo, write_ids
from servers import S3, SECRET, Web

import tfbridge as tb
from examples import rlds_windows
from tfbridge import cli
from tfbridge.cli import preview
from tfbridge.errors import redacted
from tfbridge.storage import remote
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import resolve

SOURCES = ("TFRecordDataset", "FixedLengthDataset", "HDF5Dataset", "ImageDataset", "VideoDataset")
SOURCES += ("AudioDataset",)


@pytest.fixture(scope="module")
def running():
    with Web() as web:
        yield web


@pytest.fixture
def signed(running, tmp_path, monkeypatch, caplog):
    """Gives a file's URL, with a secret in each place that can hold one."""
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    caplog.set_level(logging.DEBUG)
    running.reset()
    root = running.publish(tmp_path).replace("://", f"://{SECRET}-user:{SECRET}-word@")
    return lambda path: f"{root}{os.path.relpath(path, tmp_path)}?token={SECRET}&to=a/{SECRET}"


def keys_of(data):
    return [example["key"] for example in data]


def told(action):
    with pytest.raises((tb.Error, OSError, ValueError, TypeError)) as caught:
        action()
    error, said = caught.value, ""
    while error:  # also those that a traceback would leave out
        said += "".join(traceback.format_exception_only(error)) + repr((error, vars(error)))
        error = error.__cause__ or error.__context__
    return said


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("https://token@host/a", "https://host/a"),
        ("https://me@mail.org:p@ss@host:1/a@2?sig=x y'z", "https://host:1/a@2"),
        ("https://me:a/b?c@host/a", "https://host/a"),
        ("https://host?sig=a@b", "https://host"),
        ("https:/me:word@host/a?sig=x", "https:/host/a"),
        ("s3://key:/se/cr+et@bucket/a@2", "s3://bucket/a@2"),
        ("az://container/a?sv=1&sig=x", "az://container/a"),
        ("zip://a@2::simplecache::ftp://me:x@host/z", "zip://a@2::simplecache::ftp://host/z"),
        *(
            (name, name)
            for name in (
                "http://[::1]:80/a@2",
                "hdfs://host:8020/a@2",
                "s3://bucket/part-?/day=1/a@2",
                "abfs://container@account.net/a",
                "file:///a:b@c?d=e",
                "data/a:b@c?d=e",
            )
        ),
    ],
)
def test_names_lose_their_secrets_and_nothing_else(name, shown):
    assert redacted(name) == shown


@pytest.mark.parametrize("name", FORMATS)
def test_no_source_shows_them(name, signed, running, tmp_path, cache, caplog, monkeypatch):
    def over_the_web(kind):
        def build(files, *arguments, **options):
            urls = [signed(file) for file in resolve(files)]
            return kind(urls, *arguments, **options | {"with_key": True})

        return build

    for kind in SOURCES:
        monkeypatch.setattr(tb, kind, over_the_web(getattr(tb, kind)))
    data = FORMATS[name](tmp_path)
    keys = keys_of(data)
    assert all(key.startswith(running.address) for key in keys) and keys
    with tb.Loader(data) as loader:
        next(iter(loader))
        said = repr((keys, data, loader, loader.state_dict(), DataFile.named(data.files[0])))
    assert DataFile.named(data.files[0]).head(1)
    said += told(lambda: list(data.map(lambda one: int("x"))))
    for file in tmp_path.rglob("*.*"):
        file.write_bytes(file.read_bytes()[:-3][::-1])
    said += told(lambda: list(data))
    for status in (400, 403, 404, 503):
        running.refuse = lambda request, status=status: status
        said += told(lambda: list(data))
    said += repr([file.read_bytes() for file in cache.rglob("*/*")])
    assert SECRET not in said + caplog.text


def test_indexes_archives_and_bad_arguments_do_not_show_them(signed, tmp_path, caplog):
    (file,) = write_ids(tmp_path, [3])
    (index := tmp_path / "a.idx").write_text("0 17\n")
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as zipped:
        zipped.write(file, "a")
    said = repr(keys_of(tb.TFRecordDataset(f"zip://a::{signed(archive)}", with_key=True)))
    said += repr(keys_of(tb.TFRecordDataset(f"simplecache::{signed(file)}", with_key=True)))
    for action in (
        lambda: len(tb.TFRecordDataset(signed(file), index=signed(index))),
        lambda: tb.TFRecordDataset(f"zip://a::{signed(index)}"),
        lambda: tb.TFRecordDataset(f"zip://a::{signed(tmp_path / 'none')}"),
        lambda: tb.TFRecordDataset(f"zip://none::{signed(archive)}"),
        lambda: tb.TFRecordDataset(signed(tmp_path / "a@0")),
        lambda: tb.TFRecordDataset(signed(tmp_path / "a@2")),
        lambda: tb.TFRecordDataset(signed(tmp_path / "none*")),
        lambda: tb.TFRecordDataset(signed(file).replace("http", "unknown")),
        lambda: tb.TFRecordDataset(Path(signed(file))),
        lambda: tb.ImageDataset.from_list(signed(index)),
        lambda: tb.TFDSDataset(signed(tmp_path / "none")),
        lambda: tb.TFRecordWriter(signed(file)),
        lambda: tb.TFRecordWriter(Path(signed(file))),
    ):
        said += told(action)
    assert SECRET not in said + caplog.text


def test_each_chained_url_opens_its_own_archive(signed, tmp_path):
    urls = []
    for file in write_ids(tmp_path, [1, 2]):
        with zipfile.ZipFile(f"{file}.zip", "w") as zipped:
            zipped.write(file, "a")
        urls.append(f"zip://a::{signed(f'{file}.zip')}")
    assert [int(example["id"]) for example in tb.TFRecordDataset(urls)] == [0, 1, 2]


def test_keys_in_a_buckets_name_do_not_show(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    with S3() as s3:
        for secret in (SECRET, f"{SECRET}/{SECRET}"):
            url = f"s3://{SECRET}:{secret}@bucket/a"
            said = told(lambda: tb.TFRecordDataset(url, storage_options=s3.options))  # noqa: B023
            assert "s3://bucket/a" in said and SECRET not in said


def test_a_signed_tfds_folder_is_read(signed, tmp_path):
    (folder := tmp_path / "robot").mkdir()
    rlds_windows.write_folder(str(folder), episodes=3, size=8)
    keys = keys_of(tb.TFDSDataset(signed(folder), with_key=True))
    assert len(set(keys)) == 3 and SECRET not in repr(keys)


def test_urls_that_differ_only_in_their_query_have_different_keys(signed, tmp_path):
    (file,) = write_ids(tmp_path, [2])
    data = tb.TFRecordDataset([f"{signed(file)}&id={n}" for n in range(2)], with_key=True)
    assert len(set(keys_of(data))) == 4


def test_no_command_shows_or_stores_them(signed, tmp_path, tmp_path_factory, monkeypatch, capsys):
    (records,) = map(Path, write_ids(tmp_path, [3]))
    (damaged := tmp_path / "cut.tfrecord").write_bytes(records.read_bytes()[:-1])
    (text := tmp_path / "text").write_text("words")
    (image := tmp_path / "a.png").write_bytes(encoded(photo(8, 8), "PNG"))
    assert [tile[1] for tile in preview._tiles(tb.ImageDataset(signed(image)))] == ["a.png\n"]
    assert tb.ImageDataset(signed(image), labels="folder").classes[0].startswith("set")
    for form in ([], ["--json"]):
        monkeypatch.chdir(out := tmp_path_factory.mktemp("out"))
        for status, *arguments in (
            (0, "inspect", signed(records), signed(records)),
            (0, "inspect", signed(image), "--preview", "sheet.png"),
            (0, "index", signed(records)),
            (0, "convert", signed(image), "--to", "images"),
            (1, "verify", signed(damaged), "--salvage", "rescued"),
            (1, "inspect", signed(text)),
            (1, "parity", signed(records)),
            (1, "convert", signed(records), "--to", signed(text)),
            (1, "verify", signed(records), "--salvage", signed(text)),
        ):
            monkeypatch.setattr(sys, "argv", ["tfbridge", *arguments, *form])
            with pytest.raises(SystemExit) as ended:
                cli.main()
            said = "".join(capsys.readouterr())
            assert (ended.value.code, SECRET in said) == (status, False), said
        assert os.listdir(out / "rescued") == ["cut.tfrecord"]
        assert next(iter(tb.TFRecordDataset(out / "images")))["name"] == b"a.png"
