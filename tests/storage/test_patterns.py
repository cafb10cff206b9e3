import io
import os
import re
from pathlib import Path

import fsspec
import pytest

from tfbridge.errors import Error
from tfbridge.storage.patterns import is_index_file, local_path, resolve, shard_names

CLUTTER = [
    ".DS_Store",
    "._a.tfrecord",
    ".git/objects/ab",
    "_SUCCESS",
    "_temporary/0/part-0.tfrecord",
    "a.tfrecord.crc",
    "a.tfrecord.idx",
    "a.INDEX",
    "a.tfindex",
    "a.tfrecord.tmp",
    "a.tfrecord~",
    "dataset_info.JSON",
    "labels.txt",
    "label_map.pbtxt",
    "README",
    "ReadMe.md",
    "LICENSE",
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    return names


def test_matches_are_sorted_bytewise():
    names = create("d/B", "d/a-1", "d/a/1", "d/b10", "d/b9", "d/é")
    assert resolve("d") == resolve("d/") == resolve("d/**") == names


def test_lists_keep_their_order_and_their_repeats():
    create("a1", "a2", "b")
    assert resolve([Path("b"), ("a*", ["b"])]) == ("b", "a1", "a2", "b")
    assert resolve(name for name in ["b", "a1"]) == ("b", "a1")


def test_a_set_has_one_order_in_every_process():
    names = create(*"abcdefgh")
    assert resolve(set(names)) == names


def test_paths_keep_their_spelling(tmp_path):
    create("d/a")
    assert resolve("./d/../d/*") == ("./d/../d/a",)
    assert resolve(".") == ("./d/a",)
    assert resolve(tmp_path / "*" / "?") == (f"{tmp_path}/d/a",)


def test_two_stars_match_any_depth():
    names = create("a.rec", "x/b.rec", "x/y/c.rec")
    create("x/other", ".cache/d.rec")
    assert resolve("**/*.rec") == resolve("**/**/*.rec") == names
    assert resolve("*/*.rec") == ("x/b.rec",)


@pytest.mark.parametrize("pattern", ["d", "d/*", "d/**", "d/**/*", "*/"])
def test_only_data_files_are_listed(pattern):
    names = create("d/B.TFRECORD", "d/_c", "d/a.tfrecord", "d/café 1.gz", "d/license_plates")
    create(*(f"d/{name}" for name in CLUTTER))
    os.mkfifo("d/pipe")
    assert resolve(pattern) == names


@pytest.mark.parametrize("name", CLUTTER)
def test_a_file_named_outright_is_kept(name):
    assert create(name) == resolve(name) == resolve(name, wanted=lambda name: False)


def test_a_glob_may_ask_for_a_suffix():
    create("a.tfrecord", *CLUTTER)
    assert resolve("*.idx") == ("a.tfrecord.idx",)
    assert resolve("*.tfrecord") == resolve("*.tfrecord*") == ("a.tfrecord",)
    assert resolve("*.tfrecord", wanted=is_index_file) == ("a.tfrecord",)


def test_wanted_replaces_the_filter_but_hidden_files_stay_out():
    create("a.tfrecord", "._a.idx", *CLUTTER)
    assert resolve("*", wanted=is_index_file) == ("a.INDEX", "a.tfindex", "a.tfrecord.idx")


def test_real_names_with_brackets_win():
    create("run[1]/a[0].rec", "run[1]/a0.rec", "run1/b.rec")
    assert resolve("run[1]/a[0].rec") == resolve("*/a[0].rec") == ("run[1]/a[0].rec",)
    assert resolve("run[1]/*.rec") == resolve("run[1]") == ("run[1]/a0.rec", "run[1]/a[0].rec")
    assert resolve("run[0-9]/*") == ("run1/b.rec",)


def test_home_is_expanded(tmp_path, monkeypatch):
    create("home[1]/a")
    monkeypatch.setenv("HOME", f"{tmp_path}/home[1]")
    assert resolve("~/*") == resolve(Path("~/a")) == (f"{tmp_path}/home[1]/a",)


def test_links_are_followed_once():
    create("d/a", "elsewhere/b")
    os.symlink("../elsewhere", "d/link")
    os.symlink(".", "d/loop")
    os.symlink("gone", "d/missing")
    assert resolve("d") == resolve("d/**") == ("d/a", "d/link/b", "d/missing")


def test_file_urls(tmp_path):
    create("a b", "c%20d")
    assert resolve((tmp_path / "a b").as_uri()) == (f"{tmp_path}/a b",)
    assert resolve(f"file://localhost{tmp_path}/a*") == (f"{tmp_path}/a b",)
    assert resolve(f"file://{tmp_path}/c%20d") == (f"{tmp_path}/c%20d",)


def test_other_urls_go_through_fsspec(tmp_path):
    folder = f"memory://{tmp_path.name}"
    for name in ["train-1", "train-0", "train-0.idx", "test-0"]:
        fsspec.filesystem("memory").pipe(f"{folder}/{name}", b"")
    assert resolve(f"{folder}/train-*") == (f"{folder}/train-0", f"{folder}/train-1")
    assert resolve(folder) == resolve([f"{folder}/test-0", f"{folder}/train-?"])


def test_a_url_is_refused_where_only_a_local_file_will_do():
    with pytest.raises(ValueError, match=r"must be a local file.*memory://"):
        local_path("memory://folder/list.txt")


def test_shard_names():
    assert shard_names("d/a@2") == ("d/a-00000-of-00002", "d/a-00001-of-00002")
    assert shard_names("a@1.tfrecord.gz") == ("a-00000-of-00001.tfrecord.gz",)
    for plain in ["a", "a@2/b", "a@2.d/b", "a@2x.png", "backup@20240101.tfrecord"]:
        assert shard_names(plain) == (plain,)
    with pytest.raises(ValueError, match="at least 1"):
        shard_names("a@0")


def test_a_missing_shard_is_named():
    names = create(*shard_names("d[1]/a@3.gz"))
    assert resolve("d[1]/a@3.gz") == names
    os.remove(names[1])
    with pytest.raises(FileNotFoundError, match=r"1 of its 3 shards: d\[1\]/a-00001-of-00003.gz"):
        resolve("d[1]/a@3.gz")


def test_a_real_name_with_an_at_sign_wins():
    assert create("a@2.gz") == resolve("a@2.gz") == resolve("a@2.*")


@pytest.mark.parametrize("pattern", ["gone", "gone/*", "*.gone", "a/*", "a/**", "empty", ""])
def test_no_match_shows_the_pattern(pattern):
    create("a")
    os.mkdir("empty")
    with pytest.raises(FileNotFoundError, match=re.escape(repr(pattern))):
        resolve(["a", pattern])


def test_no_match_says_what_was_passed_over():
    create("d/info.json")
    with pytest.raises(FileNotFoundError, match=r"another kind: d/info\.json"):
        resolve("d")
    with pytest.raises(FileNotFoundError, match=re.escape("'d*/**'")):
        resolve("d*")


def test_an_empty_list_is_refused():
    with pytest.raises(FileNotFoundError, match="empty"):
        resolve([])


@pytest.mark.parametrize("files", [None, 3, [None], io.StringIO("a")])
def test_other_types_are_refused(files):
    with pytest.raises(TypeError, match="files must be a path"):
        resolve(files)


def shards_in(folder, numbers, count=12, spelling="t-{:05}-of-{:05}.rec"):
    folder.mkdir(exist_ok=True)
    paths = [folder / spelling.format(number, count) for number in numbers]
    for path in paths:
        path.touch()
    return tuple(map(str, paths))


@pytest.mark.parametrize("pattern", ["", "*", "**", "t-*.rec", "t-0000*", "t-0000[0-3]-of-*"])
def test_a_pattern_that_would_match_a_missing_shard_is_refused(tmp_path, pattern):
    present = shards_in(tmp_path, [n for n in range(12) if n != 3])
    with pytest.raises(FileNotFoundError, match=r"lacks 1 of a set of 12 .*t-00003-of-00012\.rec"):
        resolve(f"{tmp_path}/{pattern}")
    assert resolve(present) == present
    assert resolve(f"{tmp_path}/t-0000[0-2]-of-*") == present[:3]
    assert resolve(f"{tmp_path}/t-0001*") == present[-2:]


@pytest.mark.parametrize(
    "spelling",
    [
        "{:05}-of-{:05}",
        "t_{:04}-of-{:04}.h5",
        "t.{:03}-of-{:03}",
        "t-{:02}-of-{:02}.rec",
        "t-{}-of-{}.rec",
        "t_{:05}_of_{:05}.rec",
        "t-{:05}-of-{:05}-train.rec",
    ],
)
@pytest.mark.parametrize("first", [0, 1])
def test_shards_may_be_spelled_and_counted_otherwise(tmp_path, spelling, first):
    paths = shards_in(tmp_path, range(first, first + 3), 3, spelling)
    assert resolve(tmp_path) == paths
    os.remove(paths[1])
    with pytest.raises(FileNotFoundError, match=os.path.basename(paths[1])):
        resolve(tmp_path)


def test_a_set_may_be_spread_over_folders_but_two_sets_do_not_complete_each_other(tmp_path):
    paths = shards_in(tmp_path / "a", [0, 2], 3) + shards_in(tmp_path / "b", [1], 3)
    assert resolve(tmp_path) == resolve([tmp_path / "a", tmp_path / "b"]) == paths
    shards_in(tmp_path / "b", [0, 2], 3)
    with pytest.raises(FileNotFoundError, match="a/t-00001-of-00003"):
        resolve(tmp_path)


@pytest.mark.parametrize(
    "suffixes",
    [(".rec", ".rec.gz", ".rec"), (".512.rec", ".512.rec", ".300.rec"), ("-a1", "-f", "")],
)
def test_the_shards_of_a_set_may_differ_in_suffix(tmp_path, suffixes):
    create(*(names := [f"t-0000{n}-of-00003{suffix}" for n, suffix in enumerate(suffixes)]))
    assert resolve("*") == tuple(names)
    os.remove(names[1])
    with pytest.raises(FileNotFoundError, match=r"lacks 1 of .*t-00001-of-00003"):
        resolve("*")


@pytest.mark.parametrize("lost", ["train", "test"])
def test_sets_that_differ_after_the_number_are_each_whole_or_not(tmp_path, lost):
    create(*(names := [f"t-{n}-of-3-{split}" for n in range(3) for split in ("test", "train")]))
    assert resolve("*") == tuple(names)
    os.remove(f"t-1-of-3-{lost}")
    with pytest.raises(FileNotFoundError, match=f"lacks 1 of .*t-1-of-3-{lost}"):
        resolve("*")


def test_numbers_without_padding_may_start_at_either_end(tmp_path):
    paths = shards_in(tmp_path, range(1, 13), 12, "t-{}-of-{}")
    assert sorted(resolve(tmp_path)) == sorted(paths)
    assert resolve(f"{tmp_path}/t-?-of-12") == paths[:9]
    os.remove(paths[-1])
    with pytest.raises(FileNotFoundError, match=r"lacks 1 .*t-0-of-12 \(or number 12,"):
        resolve(tmp_path)


@pytest.mark.parametrize("spelling", ["t-{:05}-of-{:05}.rec", "t_{}_of_{}"])
def test_a_set_beside_its_compressed_copy_is_refused(tmp_path, spelling):
    sets = [shards_in(tmp_path, range(2), 2, spelling + end) for end in ("", ".gz")]
    with pytest.raises(Error, match="two sets of shards") as caught:
        resolve(tmp_path)
    advised = re.findall("'(.*?)'", str(caught.value))[1:]
    assert list(map(resolve, advised)) == sets
    assert resolve(advised) == sets[0] + sets[1]


def test_numbered_pictures_are_no_shards(tmp_path):
    paths = shards_in(tmp_path, [4], 120, "page-{:03}-of-{:03}.png")
    assert resolve(tmp_path) == paths
