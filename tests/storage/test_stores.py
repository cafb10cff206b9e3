"""Object stores and web servers, as they really behave."""

import gzip
import json
import os
import threading
import zipfile

import numpy as np
import pytest
from helpers import ID, drain, encoded, flat, numbered, photo, read_as, write_hdf5, write_ids
from servers import SECRET
from werkzeug.test import Client
from werkzeug.wrappers import Response

import tfbridge as tb
from tfbridge.cli.indexing import index
from tfbridge.errors import FileChangedError
from tfbridge.storage import disk_cache, remote, web
from tfbridge.storage.files import DataFile

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture
def server(request, running):
    return running[request.param]


def on(*names):
    return pytest.mark.parametrize("server", names, indirect=True)


def read(url, server, **options):
    return tb.TFRecordDataset(url, ID, storage_options=server.options, **options)


def s3_error(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>no</Message></Error>", status)


@on("s3", "gcs", "hub")
@pytest.mark.parametrize("pattern", ["*/part-*", "**/part-*", ""])
def test_a_folder_whose_listing_fails_is_never_left_out(server, pattern, tmp_path):
    for name in "ab":
        write_ids(tmp_path / name, [2])
    url = server.publish(tmp_path) + pattern

    def lists_b():
        return (
            server.targets[-1].partition("?")[0].endswith("/b") or "prefix=b" in server.targets[-1]
        )

    assert len(read(url, server).files) == 2
    if any("prefix=b" in one or one.partition("?")[0].endswith("/b") for one in server.targets):
        server.refuse = lambda _: 403 if lists_b() else None
    else:  # one listing has them all
        server.refuse = lambda sent: 403 if sent.method == "GET" else None
    with pytest.raises(PermissionError):
        read(url, server)


@on("s3")
def test_a_throttled_listing_is_tried_again(server, tmp_path):
    write_ids(tmp_path / "b", [2])
    url, refusals = server.publish(tmp_path), [s3_error(503, "SlowDown")] * 3
    server.refuse = lambda _: refusals and "prefix=b" in server.targets[-1] and refusals.pop()
    assert flat(read(url + "*/part-*", server)) == [0, 1]
    assert not refusals


@on("s3")
def test_a_named_version_is_read_after_the_latest(server, tmp_path):
    bucket = server.publish(tmp_path)
    client, path = Client(server.app), bucket.removeprefix("s3:/")
    settings = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
    put = {"base_url": server.address, "headers": {"Authorization": "dummy"}}
    client.put(f"{path[:-1]}?versioning", data=settings, **put)
    with (
        open(write_ids(tmp_path, [1, 1])[0], "rb") as old,
        open(tmp_path / "part-001.tfrecord", "rb") as new,
    ):
        version = client.put(f"{path}a", data=old.read(), **put).headers["x-amz-version-id"]
        client.put(f"{path}a", data=new.read(), **put)
    assert flat(read(f"{bucket}a", server)) == [1]
    assert flat(read(f"{bucket}a?versionId={version}", server)) == [0]


def uploads(folder):
    """Two files of one size, in which the same datasets lie at other places."""
    arrays = {"id": [1, 2, 3], "other": [7, 8, 9]}
    write_hdf5(folder / "a.h5", **dict(reversed(arrays.items())))
    second = (folder / "a.h5").read_bytes()
    write_hdf5(folder / "a.h5", **arrays)
    return second


@on("hub", "gcs", "web")
def test_a_cached_layout_does_not_outlive_an_upload_of_the_same_size(server, tmp_path):
    second = uploads(tmp_path)
    url = server.publish(tmp_path) + "a.h5"
    server.hidden_header = "ETag"
    server.app, app = (lambda environ, start: app(environ, undated(start))), server.app

    def undated(start):
        return lambda status, headers: start(
            status, [h for h in headers if h[0] != "Last-Modified"]
        )

    try:
        assert flat(tb.HDF5Dataset(url, storage_options=server.options)) == [1, 2, 3]
        server.replace(url, second)
        assert flat(tb.HDF5Dataset(url, storage_options=server.options)) == [1, 2, 3]
    finally:
        server.app = app


@on("hub", "gcs")
def test_an_object_that_is_replaced_in_a_pass_is_noticed(server, tmp_path):
    (tmp_path / "a").write_bytes(bytes(200_000))
    url = server.publish(tmp_path) + "a"
    remote.forget_listings()
    with DataFile.named(url, server.options).open() as stream:
        stream.read(9)
        server.replace(url, b"\1" * 200_000)
        with pytest.raises(FileChangedError):
            stream.read()
    assert DataFile.named(url, server.options).head(2) == b"\1\1"


@on("hub")
def test_the_hub_lists_a_folder_once(server, tmp_path):
    write_ids(tmp_path / "data", [1] * 20)
    assert flat(read(server.publish(tmp_path) + "data/*.tfrecord", server)) == [*range(20)]
    assert sum("/tree/" in sent.path for sent in server.log) == 1


@on("web")
@pytest.mark.parametrize("head", [Response(b""), 403, 405])
def test_a_useless_reply_to_head_is_not_believed(server, head, tmp_path):
    write_ids(tmp_path, [3, 0])
    server.refuse = lambda sent: sent.method == "HEAD" and head
    assert flat(read(server.publish(tmp_path), server)) == [0, 1, 2]


@on("web")
def test_a_signed_url_arrives_as_it_was_given_even_after_a_redirect(server, tmp_path):
    write_ids(tmp_path / "split=é a", [2])
    folder = server.publish(tmp_path).removeprefix(server.address)
    query = f"?token={SECRET}&disposition=a%3B%20b%2A%3D%27c%27&key=k%2F1%3A2&sig=a%2Bb%3D"
    target = f"{folder}split%3D%C3%A9%20a/part-000.tfrecord{query}"
    moved = Response(status=302)
    moved.headers["Location"] = target
    server.refuse = lambda sent: sent.path == "/moved" and moved
    for given in (target, "/moved", target.replace("%C3%A9%20", "é ")):
        assert flat(tb.TFRecordDataset(server.address + given, ID)) == [0, 1]
    assert {*server.targets} == {target, "/moved"}


@on("web")
def test_content_encoding(server, tmp_path):
    write_ids(tmp_path, [3])
    write_hdf5(tmp_path / "a.h5", id=[4, 5])
    for path in tmp_path.glob("[ap]*"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    url, app, encoding = server.publish(tmp_path), server.app, ["gzip"]
    server.app = lambda environ, start: app(
        environ, lambda status, headers: start(status, [*headers, ("Content-Encoding", *encoding)])
    )
    try:
        assert flat(read(url + "part-000.tfrecord", server)) == [0, 1, 2]
        assert flat(tb.HDF5Dataset(url + "a.h5", storage_options=server.options)) == [4, 5]
        remote.whole_files.clear()
        same = (tmp_path / "a.h5").read_bytes()
        server.refuse = lambda sent: sent.method == "GET" and server.replace(url + "a.h5", same)
        with pytest.raises(tb.CorruptDataError, match="replaced while"):
            flat(tb.HDF5Dataset(url + "a.h5", storage_options=server.options))
        encoding[0] = "br"
        with pytest.raises(tb.UnsupportedError, match="Content-Encoding br; store it plain"):
            drain(read(url + "a.h5", server))
    finally:
        server.app = app


@on("web")
def test_a_proxy_is_used_and_a_stalled_reply_is_tried_again(server, tmp_path, monkeypatch):
    write_ids(tmp_path, [2])
    url, stalls = server.publish(tmp_path) + "part-000.tfrecord", [threading.Event()]
    monkeypatch.setenv("http_proxy", server.address)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setattr(web, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(remote, "_systems", {})
    stalled = stalls[0]
    server.refuse = lambda sent: sent.method == "GET" and stalls and stalls.pop().wait(200) and 500
    try:
        assert flat(read(url, server)) == [0, 1]
    finally:
        stalled.set()
    assert {*server.targets} == {url}  # a proxy is asked for the whole URL


@pytest.mark.parametrize(
    ("server", "refusal", "kind"),
    [
        ("gcs", 401, PermissionError),
        ("gcs", 403, PermissionError),
        ("hub", 403, PermissionError),
        ("s3", s3_error(400, "ExpiredToken"), PermissionError),
        ("s3", s3_error(403, "InvalidObjectState"), OSError),
        ("s3", s3_error(400, "InvalidRequest"), OSError),
    ],
    indirect=["server"],
)
def test_a_final_error_is_not_tried_again(server, refusal, kind, tmp_path, caplog):
    write_ids(tmp_path, [2])
    data = read(server.publish(tmp_path), server)
    server.refuse = lambda sent: sent.method == "GET" and refusal
    with caplog.at_level("INFO", "tfbridge"), pytest.raises(OSError) as caught:
        drain(data)
    assert type(caught.value) is kind
    assert "trying again" not in caplog.text


@on("s3")
def test_missing_credentials_are_final(server, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    with pytest.raises(PermissionError, match="check the credentials"):
        tb.TFRecordDataset("s3://bucket/a", storage_options={"endpoint_url": server.address})


def write_tfds(folder, **more):
    splits = [{"name": "train", "shardLengths": ["2"]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "d", "splits": splits, **more}))
    features = {"featuresDict": {"features": {"id": {"classLabel": {"numClasses": "3"}}}}}
    (folder / "features.json").write_text(json.dumps(features))
    os.rename(write_ids(folder, [2])[0], folder / "d-train.tfrecord-00000-of-00001")


@on("web")
def test_tfds_side_files_behind_403(server, tmp_path):
    write_tfds(tmp_path, fileFormat="array_record", alternativeFileFormats=["tfrecord"])
    url = server.publish(tmp_path)
    server.refuse = lambda sent: not (tmp_path / sent.path.rpartition("/")[2]).exists() and 403
    assert flat(tb.TFDSDataset(url, storage_options=server.options)) == [0, 1]
    shards = read(url + "d-train.tfrecord@1", server, index=url + "dataset_info.json")
    assert (len(shards), flat(shards)) == (2, [0, 1])
    server.refuse = lambda sent: sent.path.endswith(".labels.txt") and 403  # and others give 404
    with pytest.raises(PermissionError):
        tb.TFDSDataset(url, storage_options=server.options)


@on("web")
def test_chained_urls(server, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in write_ids(tmp_path, [2, 3]):
            archive.write(file, f"in/{os.path.basename(file)}")
        archive.writestr("in/README.md", "words")
    url, options = server.publish(tmp_path), {"http": server.options}
    for outer in (f"file://{tmp_path}/all.zip", f"{url}all.zip"):
        for inner, count in (("in/part-000.tfrecord", 2), ("in/part-*", 5), ("in", 5), ("**", 5)):
            data = tb.TFRecordDataset(f"zip://{inner}::{outer}", ID, storage_options=options)
            assert flat(data) == [*range(count)]
    for cache in ("simplecache", "filecache", "blockcache"):
        own = {**options, cache: {"cache_storage": str(tmp_path / cache)}}
        data = tb.TFRecordDataset(f"{cache}::{url}part-*.tfrecord", ID, storage_options=own)
        assert flat(data) == [*range(5)]
        server.reset()
        assert flat(data) == [*range(5)]
        assert not server.fetched()


@on("web")
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_stored_counts_give_a_length_and_equal_steps(server, compression, tmp_path, cache):
    write_ids(tmp_path / "a", [9, 0, 3], compression)
    write_ids(tmp_path / "b", [5], compression)
    assert index([str(tmp_path)], str(tmp_path / "counts.json"))["records"] == 17
    url = server.publish(tmp_path)
    data = read(url, server, index=url + "counts.json", with_index=True)
    server.reset()
    assert (len(data), server.log) == (17, [])
    shares = [read_as(data.shuffle().batch(2), rank, 3) for rank in range(3)]
    assert [*map(len, shares)] == [3, 3, 3]
    assert sorted(row for share in shares for row in flat(share, "index")) == [*range(17)]
    assert len(read(url + "b/", server, index=tmp_path / "counts.json")) == 5

    write_ids(tmp_path / "b", [6], compression)
    with pytest.raises(tb.CorruptDataError, match=r"counts.json: .*5 records.*tfbridge index"):
        drain(read(url, server, index=url + "counts.json", on_error="skip"))
    write_ids(tmp_path / "a", [9, 1, 3], compression)
    with pytest.raises(tb.CorruptDataError, match="0 records, but that has changed"):
        read(url, server, index=url + "counts.json")
    write_ids(tmp_path / "c", [1])
    with pytest.raises(tb.CorruptDataError, match="no count for"):
        read(url, server, index=url + "counts.json")
    index([str(tmp_path)], str(tmp_path / "counts.json"))
    assert len(flat(read(url, server, index=url + "counts.json"))) == 20
    (tmp_path / "counts.json").write_text("[]")
    with pytest.raises(tb.CorruptDataError, match="not as `tfbridge index --to` writes"):
        read(url, server, index=url + "counts.json")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(disk_cache, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(disk_cache, "_PIECE_BYTES", 1024)


def blocks_in(folder):
    return [path for path in folder.glob("*/*") if path.name not in (".lock", ".bytes")]


@on("web", "s3")
@pytest.mark.parametrize("format", ["tfrecord", "hdf5", "images"])
def test_the_second_epoch_comes_from_the_disk_cache(server, format, tmp_path, small_blocks):
    (folder := tmp_path / "data").mkdir()
    make, field = {"tfrecord": tb.TFRecordDataset, "hdf5": tb.HDF5Dataset}.get(format), "id"
    if format == "images":
        make, field = tb.ImageDataset, "index"
        for number in range(3):
            (folder / f"{number}.png").write_bytes(encoded(photo(80, 80), "PNG"))
    else:
        write_ids(folder, [900, 700]) if format == "tfrecord" else write_hdf5(
            folder / "a.h5", id=range(3000)
        )
    data = make(server.publish(folder), storage_options=server.options).shuffle().batch(50)
    expected, cached = flat(read_as(data), field), data.options(disk_cache=tmp_path / "disk")
    assert flat(read_as(cached), field) == expected
    server.reset()
    assert flat(read_as(cached), field) == expected
    assert sorted(flat(iter(tb.Loader(cached, num_workers=2)), field)) == sorted(expected)
    assert not server.fetched()


@on("web")
def test_a_troubled_disk_cache_costs_time_only(server, tmp_path, small_blocks):
    files, disk = write_ids(tmp_path / "data", [900, 700]), tmp_path / "disk"
    data = read(server.publish(tmp_path / "data"), server).batch(100)
    (tmp_path / "file").touch()
    assert flat(data.options(disk_cache=tmp_path / "file")) == [*range(1600)]
    for limit in (0, 20_000):
        small = data.options(disk_cache=disk, disk_cache_bytes=limit)
        assert sorted(flat(iter(tb.Loader(small, num_workers=2)))) == [*range(1600)]
        assert limit / 4 <= sum(path.stat().st_size for path in blocks_in(disk)) <= limit
    cached = data.options(disk_cache=disk)
    drain(cached)
    cut, flipped, *_ = sorted(blocks_in(disk))
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes()[:99] + b"?" + flipped.read_bytes()[100:])
    (cut.parent / ".bytes").write_text("half a numb")
    assert flat(cached) == [*range(1600)]
    server.replace(data.files[1], open(files[0], "rb").read())  # noqa: SIM115
    assert flat(cached) == [*range(900)] * 2


@on("web")
def test_a_url_that_is_signed_anew_finds_its_blocks(server, tmp_path):
    write_ids(tmp_path, [3])
    url = f"{server.publish(tmp_path)}part-000.tfrecord?token={SECRET}&"
    for query, is_fetched in (
        ("X-Amz-Signature=1", True),
        ("X-Amz-Signature=2", False),
        ("id=2", True),
    ):
        data = tb.TFRecordDataset(url + query, ID).options(disk_cache=tmp_path / "disk")
        server.reset()
        assert (flat(data), bool(server.fetched())) == ([0, 1, 2], is_fetched)


def test_the_least_recently_used_block_goes_first(tmp_path):
    disk = disk_cache.DiskCache(str(tmp_path), 3500)
    for age, name in enumerate("abc"):
        disk.save(name, bytes(1000))
        os.utime(disk.folder / name, (age, age))
    assert disk.load("a", 1000, 0, 1) == (0, bytes(1000))
    disk.save("d", bytes(1000))
    assert sorted(path.name for path in blocks_in(tmp_path)) == ["a", "c", "d"]


@on("web")
def test_a_long_read_has_several_requests_open_and_survives_their_failures(server, tmp_path):
    content = np.random.default_rng(0).bytes(40 << 20)
    (tmp_path / "a").write_bytes(content)
    file, second = DataFile.named(server.publish(tmp_path) + "a", server.options), threading.Event()
    late = []

    def refuse(sent):
        if sent.start > 8 << 20:
            late.append(sent)
            if len(late) == 1:  # it is answered only once another has come
                assert second.wait(60)
                return 503
            second.set()
        return None

    server.refuse = refuse
    with file.open() as stream:
        assert b"".join(iter(lambda: stream.read(1 << 20), b"")) == content
    assert server.fetched() == len(content)


@on("web", "s3")
def test_a_list_and_its_files_may_be_remote(server, tmp_path):
    for name in ("a b#1.png", "in/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encoded(photo(4, 4), "PNG"))
    (tmp_path / "list.csv").write_text("path,label\na b#1.png,cat\n./in/c.png,dog\n")
    url, options = server.publish(tmp_path), {"storage_options": server.options}
    (tmp_path / "urls.txt").write_text(f"{url}in/c.png 0\n{url}in/c.png 1\n")
    for list_, root in (
        (url + "list.csv", None),
        (tmp_path / "list.csv", url),
        (tmp_path / "urls.txt", None),
    ):
        assert flat(tb.ImageDataset.from_list(list_, root, **options), "label") == [0, 1]
    (tmp_path / "list.csv").write_text("in/c.png 0\nin/gone.png 1\n")
    with pytest.raises(FileNotFoundError, match=r"gone.png"):
        drain(tb.ImageDataset.from_list(tmp_path / "list.csv", url, **options))


@on("s3")
def test_a_set_in_a_store_is_whole_or_refused_and_has_one_writer(server, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    url, options = server.publish(tmp_path), {"storage_options": server.options}
    first, second = (tb.TFRecordWriter(url + "a@3.gz", **options) for _ in range(2))
    first.write_batch({"id": [0, 1, 2, 3]})
    second.write({"id": 9})
    first.close()
    assert not [*tmp_path.glob("*/a-*")]
    with pytest.raises(tb.Error, match="never replaced") as caught:
        second.close()
    assert flat(tb.TFRecordDataset(caught.value.__notes__[0].split("'")[1], ID)) == [9]
    with pytest.raises(tb.Error, match="never replaced"):
        tb.TFRecordWriter(url + "a@3.gz", **options)
    assert flat(read(first.files, server)) == [0, 3, 1, 2]

    server.refuse = lambda sent: sent.method == "PUT" and "00001-of" in sent.path and 403
    with pytest.raises(PermissionError), tb.TFRecordWriter(url + "b@3", **options) as writer:
        writer.write({"id": 1})
    for name in ("b@3", "b-*"):
        with pytest.raises((FileNotFoundError, tb.Error)):
            read(url + name, server)
    server.reset()
    writer.close()
    assert flat(read(url + "b@3", server)) == [1]


def test_local_data_ignores_a_disk_cache(tmp_path):
    assert flat(numbered(tmp_path, [3]).options(disk_cache=tmp_path / "disk")) == [0, 1, 2]
    assert not (tmp_path / "disk").exists()
