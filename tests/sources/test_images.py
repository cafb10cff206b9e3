import numpy as np
import PIL.Image
import pytest
from helpers import encoded, flat, loader, photo, same_bits

import tfbridge as tb

NAMES = ["cat/a 1.JPEG", "cat/more/b.png", "dog/c.jpg"]


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(NAMES):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encoded(photo(6, 5, seed=number), "PNG"))
    (tmp_path / "dog/notes.xml").write_text("<box/>")
    return tmp_path


def test_folders_are_classes_and_the_format_is_told_from_content(root):
    data = tb.ImageDataset(root, labels="folder", with_key=True)
    (batch,) = loader(data.batch(3), 2)
    assert same_bits(batch["image"], [photo(6, 5, seed=number) for number in range(3)])
    assert (batch["index"].tolist(), batch["label"].tolist()) == ([0, 1, 2], [0, 0, 1])
    assert (data.classes, batch["key"]) == (["cat", "dog"], [str(root / name) for name in NAMES])
    assert tb.ImageDataset([root], labels="folder").classes == ["cat", "dog"]
    assert tb.ImageDataset(root / "**/*.*g", labels="folder").classes == ["dog", "more"]


def test_labels_follow_their_files_through_a_shuffle(root):
    data = (
        tb.ImageDataset(root, channels=1, labels=[[0.5, 0], [1.5, 1], [2.5, 2]]).skip(1).shuffle()
    )
    for item in data.repeat(3):
        assert item["label"].tolist() == [item["index"] + 0.5, item["index"]]
        assert item["image"].shape == (6, 5, 1)
    assert sorted(flat(data, "index")) == [1, 2]
    with pytest.raises(ValueError, match="2 labels for 3 files"):
        tb.ImageDataset(root, labels=[0, 1])


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("dog/c.jpg 7\ncat/a 1.JPEG 3", [7, 3]),
        ("\ufeffdog/c.jpg\t7\r\n\r\n# a note\r\ncat\\a 1.JPEG  3 \r\n", [7, 3]),
        ('dog/c.jpg,7\n"cat/a 1.JPEG",3\n,\n', [7, 3]),
        ("dog/c.jpg,very woof\ncat/a 1.JPEG meow", [1, 0]),
        ("dog/c.jpg 0.5\ncat/a 1.JPEG 2", [0.5, 2]),
        ("dog/c.jpg\ncat/a 1.JPEG\n", None),
    ],
)
def test_a_list_may_be_saved_by_any_editor(root, tmp_path_factory, text, labels):
    elsewhere = tmp_path_factory.mktemp("lists") / "list.txt"
    for path, options in ((root / "list.txt", {}), (elsewhere, {"root": root})):
        path.write_bytes(text.encode())
        data = tb.ImageDataset.from_list(path, **options)
        assert data.files == [str(root / NAMES[2]), str(root / NAMES[0])]
        assert flat(data, "label") == labels if labels else "label" not in data.features


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dog/c.jpg 1\ndog/d.jpg 2", "line 2: 'dog/d.jpg 2' names no file"),
        ("dog/c.jpg 1\ndog/c.jpg", "line 2 has no label, but line 1 has the label '1'"),
        ("dog/c.jpg 1\ndog/c.jpg l", "line 2 has the label 'l'"),
        ("\n", "lists no files"),
    ],
)
def test_a_wrong_list_names_its_line(root, text, message):
    (root / "list.txt").write_text(text)
    with pytest.raises((tb.Error, FileNotFoundError), match=message):
        tb.ImageDataset.from_list(root / "list.txt")


def test_a_bad_file_is_named_or_skipped(root):
    (root / NAMES[1]).write_bytes(b"")
    with pytest.raises(tb.CorruptDataError, match=r"b.png, record 0, field 'image'.*empty"):
        list(tb.ImageDataset(root))
    assert np.array_equal(flat(tb.ImageDataset(root, on_error="skip").batch(3), "index"), [0, 2])


def test_deep_grey_is_kept_or_cut_as_asked(tmp_path):
    depth = np.array([[1, 258], [40_000, 65_535]], np.uint16)
    PIL.Image.fromarray(depth).save(tmp_path / "depth.png")
    for dtype, expected in (("uint16", depth), ("uint8", depth >> 8)):
        (item,) = tb.ImageDataset(tmp_path, channels=1, dtype=dtype)
        assert item["image"][..., 0].tolist() == expected.tolist()
    with pytest.raises(tb.Error, match="uint16"):
        list(tb.ImageDataset(tmp_path, channels=1))
