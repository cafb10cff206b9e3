"""Which files a folder or list gives, and how their classes are numbered."""

import ast
import glob
import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import encoded, flat, photo

import tfbridge as tb
from tfbridge.cli import formats
from tfbridge.cli.converting import convert
from tfbridge.sources.labelled import labelled_files
from tfbridge.sources.media_files import VIDEO_FILES

PNG = encoded(photo(2, 2), "PNG")
ALL = ["ant", "bee", "cat"]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for name in names:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        if not name.endswith("/"):
            Path(name).write_bytes(b"notes" if name.endswith((".json", ".db", ".xml")) else PNG)


def split(folder, names):
    make(*(f"{folder}/{name}/0.png" for name in names))


def by_folder(files, **options):
    return flat(tb.ImageDataset(files, labels="folder", **options), "label")


def listed(text, name="list.txt", **options):
    Path(name).write_bytes(text.encode())
    return tb.ImageDataset.from_list(name, **options)


@pytest.mark.parametrize("bee", ["", ".gitkeep", "Thumbs.db", "more/"])
def test_an_empty_class_folder_keeps_its_number(bee):
    make("d/ant/0.png", f"d/bee/{bee}", "d/cat/0.png")
    make("d/annotations/all.json", "d/__MACOSX/ant/._0.png", "d/.cache/")
    for files in ("d", "d/", "d/*/*.png", "d/**/*.png", "d/**"):
        assert by_folder(files) == [0, 2], files


def test_a_pattern_or_list_may_choose_its_classes():
    split("train", ALL)
    split("valid", [*ALL, "aardvark"])
    for files in ("train/[bc]*/*", ["train/bee/*", "train/cat/*"]):
        assert by_folder(files) == [0, 1]


@pytest.mark.parametrize(
    ("train", "valid"),
    [
        ("train", "valid"),
        ("Training", "Test"),
        ("train2017", "val2017"),
        ("train", "val_blurred"),
        ("train", "test1"),
        ("train_images", "test"),
        ("TrainSet", "TestSet"),
        ("train/images", "dev/images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_that_would_disagree_need_classes(train, valid):
    split(train, ALL)
    split(valid, ALL[1:])
    for files in (valid, f"{valid}/*/*.png", sorted(glob.glob(f"{valid}/*/*"))):
        with pytest.raises(tb.Error, match=rf"lacks the class 'ant'.*{train}.*classes=\['ant', "):
            by_folder(files)
    assert by_folder(valid, classes=tb.ImageDataset(train, labels="folder").classes) == [1, 2]
    assert by_folder([train, valid]) == [0, 1, 2, 1, 2]


@pytest.mark.parametrize(
    ("own", "other", "classes"),
    [
        ("train", "test", ["aardvark"]),
        ("train", "test", ["bee", "cat", "dog"]),
        ("train", "valid", ["cat"]),
        ("pets", "zoo", ALL),
        ("train", "latest", ALL),
        ("pets_train", "zoo_test", ALL),
        ("train_pets", "test_zoo", ALL),
        ("train", "train_full", ALL),
        ("train", "test_zoo", ["ant", "bee"]),
    ],
)
def test_other_neighbours_are_no_obstacle(own, other, classes):
    split(own, ALL[1:])
    split(other, classes)
    assert by_folder(own) == [0, 1]


def test_classes_fix_the_numbering():
    split("d", ["ant", "cat"])
    assert by_folder("d", classes=np.array(["cat", "dog", "ant"])) == [2, 0]
    data = tb.ImageDataset("d", labels=["b", "a"], classes=("b", "a"))
    assert (flat(data, "label"), data.classes) == ([0, 1], ["b", "a"])
    assert tb.ImageDataset("d", labels=[2, 0], classes=ALL).classes == ALL


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ("folder", ["ant"], "'d/cat/0.png' has the label 'cat', which is not in classes="),
        ([0, 3], ALL, "'d/cat/0.png' has the label 3"),
        ("folder", ["ant", "cat", "ant"], "'ant' 2 times"),
        ("folder", {"ant", "cat"}, "a list of names, not set"),
        ("folder", [0, 1], "each a str"),
        (None, ALL, "there are none"),
    ],
)
def test_wrong_classes_are_refused(labels, classes, message):
    split("d", ["ant", "cat"])
    with pytest.raises((TypeError, ValueError), match=message):
        tb.ImageDataset("d", labels=labels, classes=classes)


def test_convert_numbers_splits_alike_and_takes_any_name():
    split("train", ALL)
    make("valid/bee/0.png", os.fsdecode(b"valid/cat/caf\xe9.png"))
    assert convert(["valid"], "out", None, None, None)["classes"] == ALL
    data = tb.TFRecordDataset("out", {"label": tb.Int(), "name": tb.Text()})
    assert [(int(row["label"]), row["name"]) for row in data] == [(1, "0.png"), (2, r"caf\xe9.png")]


@pytest.mark.parametrize("pattern", ["d", "d/*"])
@pytest.mark.parametrize("name", ["b.HEIC", "a.exr", "b.cr2", "b", "b.png_large"])
def test_no_picture_vanishes(pattern, name):
    make("d/a.png", f"d/{name}")
    with pytest.raises(tb.UnsupportedError, match=rf"d/{name}: .*globs instead: \['d/.*\*\.png'\]"):
        tb.ImageDataset(pattern)
    assert tb.ImageDataset("d/*.png").files == ["d/a.png"]
    assert len(list(tb.ImageDataset(["d/a.png", f"d/{name}"]))) == 2


def test_companions_are_left_out():
    make("d/a.png", "d/a.CR2", "d/a.mov", "d/a.xml", "d/a.png.bak", "d/b.tif", "d/b.wav")
    assert tb.ImageDataset("d").files == ["d/a.png", "d/b.tif"]
    make("v/a.mp4", "v/a.gif", "v/a.lrv", "v/poster.jpg", "v/a.json", "v/a.m4a")
    options = {"wanted": VIDEO_FILES, "labels": None}
    assert labelled_files("v", None, classes=None, **options)[0] == ("v/a.mp4",)
    make("v/b.braw")
    with pytest.raises(tb.UnsupportedError, match=r"\.braw is not among the video formats"):
        labelled_files("v", None, classes=None, **options)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,7\nd/b  c.png,3",
        'Pets of 2024;;\n;\nsep=;\n"File name";"Class"\n"a.png";"7";\n"";""\n"d/b  c.png"; "3"',
        "image/path,label\na.png,7\nd/b  c.png,3",
        "file.name,label\na.png,7\nd/b  c.png,3",
        "file,,label,note\na.png,,7,\nd/b  c.png,,3,",
        "a.png\t\t\t7\nd/b  c.png\t3",
        "0,1\na.png|7\nd/b  c.png | 3\n\x1a",
        "file\tlabel\nA.PNG\t7\n\ufefffile\tlabel\nD\\B  C.png\t3",
        "2\n'a.png' '7'\n  d/b  c.png   3",
        '"a.png,7"\n"""d/b  c.png"",3"',
    ],
)
def test_a_list_may_have_a_header_and_any_dialect(text):
    make("a.png", "d/b  c.png")
    data = listed(text)
    assert (data.files, flat(data, "label")) == (["a.png", "d/b  c.png"], [7, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,0,train", "line 1 has 2 columns after its path"),
        ("file,cat,dog\na.png,1,\nb.png,,1", "line 3 has its label in column 3, but line 2 in c"),
        ("file,label,note\na.png,cat,\nb.png,,blurry", "line 3 has its label in column 3"),
        ("a.png;;80\nb.png;31", "line 2 has its label in column 2"),
        ("a.png\t1\t\nb.png\t\t1", "line 2 has its label in column 3"),
        ("file\tcat\tdog\na.png\t1\nb.png\t\t1", "line 3 has its label in column 3"),
        ("image,tags\na.png,haze primary\nb.png,clear primary water", "several labels"),
        ("image/path 1\na.png 2", "line 1: 'image/path 1' names no file"),
        ("images/b.pgn cat\na.png dog", "line 1: 'images/b.pgn cat' names no file"),
        ("a.png 0 1 0", "line 1 has 3 columns"),
        ("a.png cat dog", "line 1 has 2 columns"),
        ("a.png;2\nb.png;1,5", "line 2: the label '1,5' has a decimal comma"),
        ("a.png 3\nb.png 1.200", "line 2: .*write 1200 or 1.2000"),
        ("a.png,cat\nb.png,cat.", "'cat.' is spelled 'cat' on line 1"),
        ("a.png,0 1", "'0 1' is not one plain number"),
        ("a.png,12%", "'12%' is not one plain number"),
        ("a.png,cat|dog", "several labels"),
        ("a.png,cat dog\nb.png,cat\nb.png,dog", "line 1: .*several labels"),
        ("a.png,cat\nb.png,Cat", "'Cat' is spelled 'cat' on line 1"),
        ('a.png,"cat\nb.png,dog"', "line 1 has a quote that is not closed"),
        ("label,path\n1,a.png", "line 2, '1,a.png', has something before its path"),
        ("gone.png 1\na.png 2", "line 1: 'gone.png 1' names no file"),
        ("b.pgn 1\na.png 2", "line 1: 'b.pgn 1' names no file"),
        ("b 1\na.png 1", "line 1: 'b 1' names no file"),
        ("gone 1\nplain 2", "line 1: 'gone 1' names no file"),
        ("a.png 1\ntotal 1", "line 2: 'total 1' names no file"),
    ],
)
def test_an_ambiguous_list_names_the_cause(text, message):
    make("a.png", "b.png", "plain")
    with pytest.raises((tb.Error, FileNotFoundError), match=message):
        listed(text)


def test_the_advice_for_an_ambiguous_list_works():
    make("a.png", "b.png")
    assert listed('a.png "hot dog"\nb.png dog').classes == ["dog", "hot dog"]
    assert flat(listed("a.png 0 1\nb.png 1 0", labels=[4, 5]), "label") == [4, 5]
    for names in (["hot dog", "dog"], ["a|b", "1,5"], ["Cat", "cat"], ["10", "2"]):
        data = listed("a.png {}\nb.png {}".format(*names), classes=names)
        assert flat(data, "label") == [0, 1]
    assert flat(listed("a.png 3\nb.png 1.1250"), "label") == [3, 1.125]
    assert flat(listed("a.png 2\nb.png 0", classes=ALL), "label") == [2, 0]


def test_an_accent_may_be_coded_either_way():
    make("a.png")
    assert flat(listed("a.png caf\xe9\na.png cafe\u0301"), "label") == [0, 0]


def test_the_command_takes_thumbnails_for_what_they_are():
    make("v/a.jpg")
    Path("v/a.mp4").write_bytes(b"\0\0\0\x18ftypisom")
    assert formats.find(["v"])[:2] == (formats.VIDEO, ("v/a.mp4",))


def test_lists_of_splits_that_would_disagree_need_classes():
    make("t/a.png", "v/b.png")
    train = listed("path,label\na.png,ant\na.png,bee", "train.csv", root="t")
    with pytest.raises(tb.Error, match=r"val\.csv: this lacks the class 'ant'.*train\.csv"):
        listed("b.png,bee", "val.csv", root="v")
    assert flat(listed("b.png,bee", "val.csv", root="v", classes=train.classes), "label") == [1]


def named(names, **options):
    make("a.png")
    return listed("".join(f'a.png,"{name}"\n' for name in names), **options)


TAGS = ["agriculture", "clear", "primary", "road", "water"]


@pytest.mark.parametrize(
    "names",
    [
        ["haze primary", "clear primary water", "clear primary"],
        [" ".join(tags) for count in (2, 3, 4) for tags in itertools.combinations(TAGS, count)],
        ["cat, dog", "cat"],
        ["cat, dog", "dog, bird"],
        ["['cat', 'dog']", "['cat']"],
        ["('cat', 'dog')", "bird"],
        ["cat", "#N/A"],
        ["cat", "NA"],
    ],
)
def test_what_is_not_one_name_needs_classes(names):
    with pytest.raises(tb.Error, match=r"line \d+: .*(several labels|missing value).*classes="):
        named(names)
    assert flat(named(names, classes=names), "label") == list(range(len(names)))


@pytest.mark.parametrize(
    "names",
    [
        ["hot dog", "dog", "corn dog"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["maillot", "maillot, tank suit", "tench, Tinca tinca", "ostrich, Struthio camelus"],
        ["Lyon, France", "Paris, France", "Paris, Texas"],
        ["playing guitar", "playing bass guitar", "playing piano"],
        ["red shirt", "red dress", "blue shirt", "blue dress"],
        ["EU", "NA"],
    ],
)
def test_real_names_need_no_classes(names):
    assert named(names).classes == sorted(names)


def test_a_leading_slash_may_mean_the_root():
    make("t/a/0.png", "b.png")
    data = listed(f"/a/0.png 4\n/A/0.PNG 5\n{os.path.abspath('b.png')} 6", root="t")
    assert data.files == ["t/a/0.png", "t/a/0.png", os.path.abspath("b.png")]
    assert flat(data, "label") == [4, 5, 6]
    with pytest.raises(FileNotFoundError, match="correct the line or root="):
        listed("/a/1.png 4", root="t")


@pytest.mark.parametrize(
    ("train", "test"), [("trainlist01.txt", "testlist01.txt"), ("train.txt", "test1.txt")]
)
def test_lists_labelled_by_folder_agree_too(train, test):
    split("d", ALL)
    options = {"root": "d", "labels": "folder"}
    classes = listed("ant/0.png 1\nbee/0.png 2\ncat/0.png 3", train, **options).classes
    with pytest.raises(tb.Error, match=f"{test}: this lacks the class 'bee'.*{train}"):
        listed("ant/0.png\ncat/0.png", test, **options)
    assert flat(listed("ant/0.png\ncat/0.png", test, classes=classes, **options), "label") == [0, 2]


def test_a_list_of_files_has_only_the_classes_that_it_names():
    make("train/cat/0.png", "train/dog/0.png", "train/checkpoints/")
    make("val/cat/0.png", "val/dog/0.png", "val/checkpoints/")
    assert by_folder(["val/cat/0.png", "val/dog/0.png"]) == [0, 1]
    make("train/cow/0.png", "val/cow/")
    with pytest.raises(tb.Error, match=r"classes=\['cat', 'cow', 'dog'\]"):
        by_folder(["val/cat/0.png", "val/dog/0.png"])


def test_what_the_system_keeps_is_no_data():
    make("d/ant/0.png", "d/cat/0.png", "d/folder.ico", "d/bee/Folder.ico", "d/notes/a.json")
    make("d/@eaDir/x.png/THUMB.png", "d/ant/@eaDir/0.png/THUMB.png", "d/notes/@eaDir/a.heic")
    for files in ("d", "d/**/*.png", "d/**"):
        assert by_folder(files) == [0, 2], files
    assert tb.ImageDataset("d/@eaDir").files == ["d/@eaDir/x.png/THUMB.png"]
    with pytest.raises(FileNotFoundError, match="folders that the system keeps"):
        tb.ImageDataset("d/*/x.png/*")


@pytest.mark.parametrize("pattern", ["d", "d/", "d/**", "d/*/*", "d/*/*.*", "d/*/"])
def test_the_advice_to_leave_pictures_out_keeps_the_rest(pattern):
    make("d/ant/0.jpg", "d/bee/", "d/cat/1.png", "d/cat/2.JPG", "d/dog/3.jpeg", "d/cat/3.heic")
    with pytest.raises(tb.UnsupportedError) as caught:
        tb.ImageDataset(pattern)
    globs = ast.literal_eval(re.search(r"\[.*\]", str(caught.value))[0])
    advised = tb.ImageDataset(globs, labels="folder")
    labels = flat(advised, "label")
    os.remove("d/cat/3.heic")
    whole = tb.ImageDataset(pattern, labels="folder")
    assert len(advised.files) == 4
    assert dict(zip(advised.files, labels, strict=True)) == dict(
        zip(whole.files, flat(whole, "label"), strict=True)
    )


@pytest.mark.parametrize("suffix", [".gif", ".apng"])
def test_an_animation_among_videos_is_read_when_named(suffix):
    make("v/a.mp4", f"v/a{suffix}")
    options = {"wanted": VIDEO_FILES, "labels": None, "classes": None}
    assert labelled_files("v", None, **options)[0] == ("v/a.mp4",)
    make(f"v/b{suffix}")
    with pytest.raises(tb.UnsupportedError, match=f"b{suffix}: .* only when it is named"):
        labelled_files("v", None, **options)
    assert labelled_files(f"v/b*{suffix}", None, **options)[0] == (f"v/b{suffix}",)
