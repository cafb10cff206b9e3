import shutil
import traceback
from itertools import islice, pairwise
from pathlib import Path
from urllib.parse import unquote

import fsspec
import numpy as np
import pytest
from formats import FORMATS
from helpers import (
    ID,
    drain,
    encoded,
    flat,
    loader,
    plain,
    read_as,
    run_python,
    write_hdf5,
    write_ids,
    write_video,
)
from servers import SECRET

import tfbridge as tb
from tfbridge.errors import FileChangedError
from tfbridge.sources.video import source as video_source
from tfbridge.storage import record_index, remote
from tfbridge.storage.files import DataFile
from tfbridge.storage.patterns import resolve

EVERY_STORE = pytest.mark.parametrize("server", ["web", "s3", "gcs", "hub"], indirect=True)
SOURCES = ("TFRecordDataset", "FixedLengthDataset", "HDF5Dataset", "ImageDataset", "VideoDataset")
SOURCES += ("AudioDataset",)


pytestmark = pytest.mark.usefixtures("fresh")


@pytest.fixture(params=["web", "s3"])
def server(request, running):
    return running[request.param]


@pytest.fixture
def web(running):
    return running["web"]


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def values(data):
    return [{name: plain(value) for name, value in item.items()} for item in data]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def records(folder, server, compression=None, indexed=False, files=6, **options):
    for file in range(files):
        path = folder / f"{file}.tfrecord"
        with tb.TFRecordWriter(path, compression=compression) as writer:
            for number, row in enumerate(noise(40, 10_000 + file)):
                writer.write({"id": 40 * file + number, "noise": row.tobytes()})
        if indexed:
            offsets = record_index.scanned(DataFile.named(str(path)), compression).offsets
            lines = (f"{start} {stop - start}\n" for start, stop in pairwise(offsets))
            path.with_suffix(".idx").write_text("".join(lines))
    url = server.publish(folder)
    index = url + "*.idx" if indexed else None
    return tb.TFRecordDataset(url, ID, index=index, storage_options=server.options, **options)


def rows(folder, server, storage=None, **options):
    for file in range(2):
        path = folder / f"{file}.h5"
        write_hdf5(path, storage, noise=noise(600, 8192), id=np.arange(600) + 600 * file)
    return tb.HDF5Dataset(server.publish(folder), storage_options=server.options, **options)


def fixed(folder, server, **options):
    for file in range(2):
        content = noise(100, 4096)
        content[:, 0] = np.arange(100) + 100 * file
        (folder / f"{file}.bin").write_bytes(bytes(7) + content.tobytes() + bytes(3))
    fields = {"id": tb.Raw("uint8", ()), "noise": tb.Raw("uint8", (4095,))}
    options.update(header_bytes=7, footer_bytes=3, storage_options=server.options)
    return tb.FixedLengthDataset(server.publish(folder), fields, **options)


def by_index(example):
    return {"id": example["index"]}


def images(folder, server, **options):
    for file in range(12):
        (folder / f"{file:02}.png").write_bytes(encoded(noise(160, 160, 3), "PNG"))
    url = server.publish(folder)
    return tb.ImageDataset(url, storage_options=server.options, **options).map(by_index)


def videos(folder, server, **options):
    content = Path(write_video(folder / "0.mp4", noise(24, 96, 96, 3), qp=1, g=4)).read_bytes()
    for file in range(1, 4):
        (folder / f"{file}.mp4").write_bytes(content)
    url = server.publish(folder)
    return tb.VideoDataset(url, frames=2, storage_options=server.options, **options).map(by_index)


# How to make each, its number of records, and the options that set it apart.
LARGE = {
    "tfrecord": (records, 240, {}),
    "tfrecord index": (records, 240, {"indexed": True}),
    "tfrecord gzip": (records, 240, {"compression": "gzip"}),
    "tfrecord gzip index": (records, 240, {"compression": "gzip", "indexed": True}),
    "fixed": (fixed, 200, {}),
    "hdf5": (rows, 1200, {}),
    "hdf5 gzip": (rows, 1200, {"storage": {"compression": "gzip", "chunks": True}}),
    "hdf5 lzf": (rows, 1200, {"storage": {"compression": "lzf", "chunks": True}}),
    "images": (images, 12, {}),
    "video": (videos, 4, {}),
}


SHARED_BYTES = {"tfrecord gzip index": 400_000} | {n: 1 << 20 for n in LARGE if "hdf5" in n}


def large(name, folder, server, **options):
    make, count, own = LARGE[name]
    return make(folder, server, **own, **options), list(range(count))


@pytest.mark.parametrize("name", FORMATS)
@EVERY_STORE
def test_every_format_equals_its_local_read(name, server, tmp_path, monkeypatch):
    expected = values(FORMATS[name](tmp_path))
    url = server.publish(tmp_path)
    for source in SOURCES:

        def at_url(files, *arguments, real=getattr(tb, source), **options):  # noqa: B008
            return real(url, *arguments, storage_options=server.options, **options)

        monkeypatch.setattr(tb, source, at_url)
    data = FORMATS[name](tmp_path)
    assert data.files[0].startswith(url)
    assert values(data) == expected
    assert sorted(flat(data.shuffle().batch(5))) == [item["id"] for item in expected]


@EVERY_STORE
def test_patterns_match_what_they_match_locally(server, tmp_path):
    names = ["a.rec", "a.rec.idx", "README", ".x.rec", "d/b.rec", "d/e/c.rec", "d/_temporary/f.rec"]
    for name in [*names, ".h/g.rec", "icon@2.png", "s-00000-of-00002.gz", "s-00001-of-00002.gz"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    url = server.publish(tmp_path)
    globs = ["*", "*.idx", "*/*.rec", "**/*.rec", "d/**"]
    for pattern in ["", "d/", ".h/", "README", "s@2.gz", "icon@2.png", *globs]:
        local = resolve(f"{tmp_path}/{pattern}")
        expected = tuple(path.replace(f"{tmp_path}/", url) for path in local)
        assert tuple(map(unquote, resolve(url + pattern, server.options))) == expected, pattern
    mixed = (url + "d/b.rec", str(tmp_path / "a.rec"), url + "a.rec", url + "d/b.rec")
    assert resolve(mixed, server.options) == mixed


@pytest.mark.parametrize("pattern", ["gone", "gone/", "*.gone", "gone@2"])
def test_a_missing_file_is_named_and_not_retried(pattern, server, tmp_path):
    url = server.publish(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"{url}.*gone"):
        resolve(url + pattern, server.options)
    assert len(server.log) < remote.RETRIES


def test_a_folder_that_cannot_be_listed_is_not_left_out(web, tmp_path):
    (tmp_path / "d").mkdir()
    write_ids(tmp_path, [1])
    web.refuse = lambda request: request.path.endswith("/d/") and 503
    with pytest.raises(ConnectionError, match="503"):
        resolve(web.publish(tmp_path), web.options)


def test_only_an_index_makes_records_countable(web, tmp_path):
    with pytest.raises(TypeError, match="not known"):
        len(records(tmp_path, web, files=2))
    data = records(tmp_path, web, files=2, indexed=True)
    web.reset()
    assert len(data) == 80
    assert web.fetched(".tfrecord") <= 2 * 4096


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_after_the_parent_has(start, running, tmp_path, monkeypatch):
    write_ids(tmp_path, [3, 4])
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # for a spawned worker
    parts = [
        tb.TFRecordDataset(server.publish(tmp_path), ID, storage_options=server.options)
        for server in running.values()
    ]
    data, expected = tb.mix(parts), sorted([*range(7)] * len(parts))
    assert sorted(flat(data)) == expected
    workers = loader(data, 2 if start == "fork" else 1, multiprocessing_context=start, timeout=100)
    assert sorted(flat(drain(workers))) == expected
    assert sorted(flat(data)) == expected


def test_dropped_connections_continue_from_where_they_were(server, tmp_path):
    content = noise(300_000).tobytes()
    (tmp_path / "a").write_bytes(content)
    file = DataFile.named(server.publish(tmp_path) + "a", server.options)
    server.drop_after = 30_000
    with file.open() as stream:
        assert stream.read() == content
    gets = [sent for sent in server.log if sent.method == "GET"]
    assert sum(sent.size == 30_000 and sent.start > 0 for sent in gets) >= 2
    assert [sent.start for sent in gets] == sorted(sent.start for sent in gets)
    assert server.fetched() < 1.5 * len(content)


@pytest.mark.parametrize("name", ["tfrecord gzip", "tfrecord index", "fixed", "images", "video"])
def test_formats_survive_dropped_connections(name, web, tmp_path):
    web.drop_after = 50_000
    data, ids = large(name, tmp_path, web)
    assert flat(data.batch(8)) == ids
    assert any(sent.size == web.drop_after for sent in web.log)


def test_retries_are_bounded(server, tmp_path):
    data = records(tmp_path, server, files=1)
    server.reset()
    server.drop_after = 1
    with pytest.raises(ConnectionError, match=r"0\.tfrecord.*gave up"):
        flat(data)
    assert sum(sent.method == "GET" for sent in server.log) == remote.RETRIES + 1


@pytest.mark.parametrize("name", LARGE)
def test_an_io_error_is_never_skipped(name, web, tmp_path):
    data, _ = large(name, tmp_path, web, on_error="skip")
    for status, kind in [(503, ConnectionError), (400, OSError), (404, FileNotFoundError)]:
        web.refuse = lambda request, status=status: request.method == "GET" and status
        with pytest.raises(kind, match=web.address):
            flat(data.batch(8))


def test_a_process_exits_cleanly_after_failing_to_open_hdf5(web, tmp_path):
    write_hdf5(tmp_path / "a.h5", id=np.arange(3))
    web.refuse = lambda request: request.method == "GET" and 403
    code = """
        import sys, tfbridge as tb
        try:
            tb.HDF5Dataset(sys.argv[1])
        except PermissionError as error:
            kept = error
            print("refused")
    """
    assert run_python(code, f"{web.publish(tmp_path)}a.h5?token={SECRET}") == "refused\n"


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_large_video_is_read_in_ranges(suffix, web, tmp_path, monkeypatch):
    monkeypatch.setattr(video_source, "_FETCHED_WHOLE_BYTES", 0)
    path = write_video(
        tmp_path / f"a.{suffix}", noise(200, 64, 64, 3), qp=1, g=10, preset="ultrafast"
    )
    options = {"frames": 2, "clips": "center", "on_error": "skip"}
    data = tb.VideoDataset(web.publish(tmp_path), storage_options=web.options, **options)
    expected, size = values(tb.VideoDataset(path, **options)), size_of(tmp_path)
    # FFmpeg may take a failed read for the end of the file.
    for _ in ("while listing frames", "while decoding"):
        web.refuse = lambda request: 0 < request.start < 0.8 * size and 503
        with pytest.raises(ConnectionError):
            values(data)
        web.reset()
        assert values(data) == expected
    assert web.fetched() < size / 2


def test_a_slow_server_gets_few_large_requests(server, tmp_path):
    with tb.TFRecordWriter(tmp_path / "a") as writer:
        for number in range(1200):
            writer.write({"id": number, "noise": bytes(10_000)})
    data = tb.TFRecordDataset(server.publish(tmp_path), ID, storage_options=server.options)
    server.reset()
    server.latency = 0.02
    assert flat(data.batch(100)) == list(range(1200))
    assert len(server.log) <= 7
    assert 4 << 20 <= max(sent.size for sent in server.log) <= 8 << 20


@pytest.mark.parametrize("name", ["tfrecord index", "tfrecord gzip", "fixed", "hdf5", "video"])
def test_a_server_that_ignores_ranges_sends_each_file_once(name, web, tmp_path, caplog):
    web.ranges = False
    data, ids = large(name, tmp_path, web)
    assert flat(data.batch(8).options(threads=1)) == ids
    assert web.fetched() < 1.1 * size_of(tmp_path)
    assert name == "video" or "ignores ranges" in caplog.text


@pytest.mark.parametrize("name", LARGE)
def test_each_byte_is_fetched_about_once_over_all_readers(name, web, tmp_path):
    data, ids = large(name, tmp_path, web)
    data = data.shuffle().batch(len(ids) // 12 or 1).shard(even=False)
    web.reset()
    shares = [flat(read_as(data, rank, 2, workers=2)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == ids
    assert all(shares)
    # Where one reader's run ends and the next begins, both fetch a slab or the start of a stream.
    shared = 3 * SHARED_BYTES.get(name, 0)
    assert 0.95 * size_of(tmp_path) < web.fetched() < 1.15 * size_of(tmp_path) + shared


def test_consecutive_clips_are_fetched_once_when_shared_by_files(web, tmp_path):
    data = videos(tmp_path, web, clips="all").batch(4).shard(by="files")
    assert len(data) == 12  # which also lists the frames
    web.reset()
    shares = [flat(read_as(data, rank, 2, workers=2)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == sorted([*range(4)] * 12)
    assert web.fetched() < 1.5 * size_of(tmp_path)


@pytest.mark.parametrize("name", ["tfrecord", "tfrecord index", "tfrecord gzip", "fixed", "hdf5"])
def test_resuming_fetches_no_finished_file(name, web, tmp_path, cache):
    data, ids = large(name, tmp_path, web)
    with tb.Loader(data.batch(10)) as first:
        seen = flat(islice(first, len(ids) * 3 // 40))
        state = first.state_dict()
    assert SECRET not in repr(state)
    web.reset()
    if name != "hdf5":  # whose counts are in each file's own header
        shutil.rmtree(cache)  # as on another machine
    second = tb.Loader(data.batch(10))
    second.load_state_dict(state)
    assert seen + flat(second) == ids
    for finished in data.files[: len(data.files) // 2]:
        assert web.fetched(finished.removeprefix(web.address)) <= 2 * 4096  # its fingerprint


@pytest.mark.parametrize("status", [400, 403, 404, 503])
def test_errors_show_no_credentials(status, server, tmp_path, caplog):
    caplog.set_level("INFO", "tfbridge")
    write_ids(tmp_path, [1])
    url = server.publish(tmp_path) + "part-000.tfrecord"
    url += f"?token={SECRET}" if remote.is_web(url) else ""
    data = tb.TFRecordDataset(url, ID, storage_options=server.options)
    assert SECRET not in repr(tb.Loader(data).state_dict())
    server.refuse = lambda request: status
    with pytest.raises(OSError, match="part-000") as caught:
        flat(data)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_signed_url_is_enough(web, tmp_path):
    write_ids(tmp_path, [3])
    url = web.publish(tmp_path) + "part-000.tfrecord"
    assert flat(tb.TFRecordDataset(f"{url}?token={SECRET}")) == [0, 1, 2]
    with pytest.raises(PermissionError, match="storage_options"):
        tb.TFRecordDataset(url)


def test_passwords_and_signatures_are_left_out_of_names():
    assert DataFile.named("https://me:p@ss@host:1/a@2?sig=x").name == "https://host:1/a@2"


def read_across_a_replacement(file, replace):
    with file.open() as stream:
        assert stream.read(10) == bytes(10)
        replace()
        for _ in ("at first", "and again"):
            with pytest.raises(FileChangedError, match=r"/a: .*replaced"):
                stream.read()


@pytest.mark.parametrize("size", [100, 200_000, 300_000])
@pytest.mark.parametrize("conditions", [True, False])
def test_a_replaced_file_is_noticed_with_no_extra_request(server, tmp_path, size, conditions):
    (tmp_path / "a").write_bytes(bytes(200_000))
    url = server.publish(tmp_path) + "a"
    file, server.conditions = DataFile.named(url, server.options), conditions
    read_across_a_replacement(file, lambda: server.replace(url, b"\1" * size))
    assert [sent.method for sent in server.log] == ["HEAD", "GET", "GET"]
    assert file.head(3) == b"\1\1\1"


def test_a_date_serves_where_there_is_no_etag(web, tmp_path):
    (tmp_path / "a").write_bytes(bytes(200_000))
    url, web.hidden_header = web.publish(tmp_path) + "a", "ETag"
    file = DataFile.named(url, web.options)
    read_across_a_replacement(file, lambda: web.replace(url, b"\1" * 200_000))


def test_other_stores_are_asked_for_the_version(tmp_path):
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a"
    store.pipe(url, bytes(200_000))
    read_across_a_replacement(DataFile.named(url), lambda: store.pipe(url, b"\1" * 200_000))
    store.rm(url)


@pytest.mark.parametrize("name", [*(n for n in LARGE if n != "video"), "clips"])
def test_a_file_replaced_in_a_pass_is_never_skipped(name, web, tmp_path):
    if name == "clips":
        data = videos(tmp_path, web, clips="all", on_error="skip")
    else:
        data, _ = large(name, tmp_path, web, on_error="skip")
    first, gets = data.files[0], []
    content = (tmp_path / first.rpartition("/")[2]).read_bytes()

    def replace_before_a_read(request):
        if request.method == "GET" and first.endswith(request.path):
            gets.append(request)
            if len(gets) == (1 if name in ("images", "fixed") else 2):
                web.replace(first, content)

    web.refuse = replace_before_a_read
    with pytest.raises(FileChangedError, match=first):
        flat(data.batch(8).options(threads=1))


def test_remote_class_folders_are_numbered_as_local_ones(server, tmp_path):
    for name in ("train/ant", "train/bee", "train/cat", "valid/bee", "valid/cat"):
        (tmp_path / name).mkdir(parents=True)
        if name != "train/bee":
            (tmp_path / name / "0.png").write_bytes(b"x")
    url, options = server.publish(tmp_path), {"labels": "folder", "storage_options": server.options}
    for pattern in ("train/", "train/*/*.png"):
        assert tb.ImageDataset(url + pattern, **options).classes == ["ant", "bee", "cat"]
    with pytest.raises(tb.Error, match="lacks the class 'ant'"):
        tb.ImageDataset(url + "valid/", **options)


def test_a_remote_set_that_lacks_a_shard_is_refused(server, tmp_path):
    (tmp_path / "t-00000-of-00002").write_bytes(b"x")
    url = server.publish(tmp_path)
    for pattern in ("", "t-*", "**"):
        with pytest.raises(FileNotFoundError, match="t-00001-of-00002"):
            resolve(url + pattern, server.options)
