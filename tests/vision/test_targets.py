"""Boxes, masks and keypoints are drawn into an image, and must stay where it shows them."""

import numpy as np
import PIL.Image
import pytest
import torch
from pictures import encoded, holding, photo

import tfbridge as tb
from tfbridge import vision as v

BOXES = np.array([[6, 10, 30, 28], [40, 30, 72, 58]], np.float32)
GEOMETRY = {
    "resize": [v.Resize(45, "pillow_bilinear")],
    "stretch": [v.Resize((90, 50))],
    "centre": [v.CenterCrop((20, 24))],
    "crop": [v.RandomCrop(36)],
    "padded crop": [v.RandomCrop(60, padding=(9, 3))],
    "resized crop": [v.RandomResizedCrop(64, (0.3, 1))],
    "pad": [v.CenterCrop(40), v.Pad((1, 2, 3, 4))],
    "flips": [v.RandomFlip(), v.RandomFlip("vertical")],
    "quarter turns": [v.RandomRot90(), v.Rot90(3)],
    "sometimes": [v.RandomApply([v.Rot90(), v.RandomCrop(50)]), v.RandomFlip()],
    "rotation": [v.RandomRotation(180, expand=True)],
    "affine": [v.Pad(50), v.RandomAffine(40, (0.1, 0.1), (0.8, 1.2), (-9, 9, -5, 5), "bilinear")],
}


def scene():
    """Channel n holds box n, and the last holds a dot."""
    image, mask = np.zeros((64, 80, 3), np.uint8), np.zeros((64, 80), np.uint16)
    for number, (left, top, right, bottom) in enumerate(BOXES.astype(int)):
        image[top:bottom, left:right, number] = 255
        mask[top:bottom, left:right] = 1000 + number
    image[29:35, 31:37, 2] = 255
    points = np.array([[34, 32, 2], [0, 0, 0]], np.float32)
    return {"image": image, "mask": mask, "boxes": BOXES, "points": points, "label": np.arange(2)}


FIELDS = "image", v.Masks("mask"), v.Boxes("boxes", labels="label"), v.Keypoints("points")


def hull(lit):
    rows, columns = np.nonzero(lit)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("name", GEOMETRY)
def test_marks_follow_the_image(name):
    for one in holding([scene()] * 30).transform({FIELDS: GEOMETRY[name]}):
        lit, mask = one["image"].numpy() > 127, one["mask"].numpy()
        assert mask.dtype == np.uint16
        assert set(np.unique(mask)) <= {0, 1000, 1001}
        assert one["label"].tolist() == [n for n in (0, 1) if lit[..., n].any()]
        for box, number in zip(one["boxes"], one["label"].tolist(), strict=True):
            is_turned = name in ("rotation", "affine")  # which blunts the corners
            assert box.tolist() == pytest.approx(
                hull(lit[..., number]), abs=1.6 if is_turned else 0.6
            )
            assert ((mask == 1000 + number) != lit[..., number]).sum() <= 12
        (x, y, visible), unmarked = one["points"].tolist()
        assert unmarked == [0, 0, 0]
        assert visible == 2 * (0 <= x <= lit.shape[1] and 0 <= y <= lit.shape[0])
        if 9 < x < lit.shape[1] - 9 and 9 < y < lit.shape[0] - 9:
            assert np.argwhere(lit[..., 2]).mean(axis=0) + 0.5 == pytest.approx([y, x], abs=0.6)


@pytest.mark.parametrize("policy", [v.RandAugment(1, 20), v.TrivialAugmentWide()])
def test_policies_move_marks_and_leave_their_values(policy):
    ops = [v.Pad(90), policy, v.ColorJitter(0.5), v.RandomErasing(1), v.ToFloat(), v.Standardize()]
    made = list(holding([scene()] * 60).transform({FIELDS: ops}))
    for one in made:
        for box, number in zip(one["boxes"], one["label"].tolist(), strict=True):
            assert box.tolist() == pytest.approx(
                hull(one["mask"].numpy() == 1000 + number), abs=1.6
            )
    assert len({one["boxes"].numpy().tobytes() for one in made}) > 5


@pytest.mark.parametrize(
    ("format", "given", "flipped"),
    [
        ("xyxy", [8, 16, 24, 48], [56, 16, 72, 48]),
        ("yxyx", [16, 8, 48, 24], [16, 56, 48, 72]),
        ("xywh", [8, 16, 16, 32], [56, 16, 16, 32]),
        ("cxcywh", [16, 32, 16, 32], [64, 32, 16, 32]),
    ],
)
@pytest.mark.parametrize("normalized", [False, True])
def test_formats(format, given, flipped, normalized):
    scale = np.array([64, 80] * 2 if format == "yxyx" else [80, 64] * 2) ** normalized
    data = holding([scene() | {"boxes": given / scale}])
    (one,) = data.transform({("image", v.Boxes("boxes", format, normalized)): [v.Flip()]})
    assert one["boxes"].numpy() * scale == pytest.approx(np.array([flipped]))


def stored(path, rows, **features):
    with tb.TFRecordWriter(path, features=features) as writer:
        for row in rows:
            writer.write({name: row[name] for name in features})
    return tb.TFRecordDataset(writer.files, features)


@pytest.mark.parametrize("route", ["stored", "mapped", "batch mapped"])
def test_a_box_that_leaves_takes_its_labels(tmp_path, route):
    instances = [encoded(np.full((64, 80), n, np.uint8)) for n in range(3)]
    three = [[0, 0, 9, 9], [-5, 20, 50, 99], [90, 70, 99, 99]]
    rows = [
        scene()
        | {
            "boxes": np.array(three, np.float32)[:n],
            "label": [5, 6, 7][:n],
            "name": ["a", "b", "c"][:n],
            "masks": instances[:n],
        }
        for n in (3, 0, 1, 2)
    ]
    features = {"boxes": tb.Float((None, 4)), "label": tb.Int((None,)), "name": tb.Text((None,))}
    data = stored(
        tmp_path / "a", rows, image=tb.Image(), masks=tb.Image(1, shape=(None,)), **features
    )
    fields = "image", v.Masks("masks"), v.Boxes("boxes", labels=["label", "name", "masks"])
    ops = {fields: [v.CenterCrop(40)]}
    if route == "batch mapped":
        (batch,) = data.batch(4).map(dict).transform(ops)
    else:
        (batch,) = (data.map(dict) if route == "mapped" else data).transform(ops).batch(4)
    assert batch["boxes"].tolist() == [[[0, 8, 30, 40]], [], [], [[0, 8, 30, 40]]]
    assert batch["label"].tolist() == [[6], [], [], [6]]
    assert batch["name"] == [["b"], [], [], ["b"]]
    assert torch.equal(batch["masks"].values, torch.ones(2, 40, 40, 1, dtype=torch.uint8))


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_palette_masks_keep_their_ids(tmp_path, format, dtype):
    ids = np.random.default_rng(0).integers(0, 4, (12, 10), np.uint8)
    indexed = PIL.Image.frombytes("P", (10, 12), ids.tobytes())
    indexed.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 9, 9, 200])
    (tmp_path / f"mask.{format.lower()}").write_bytes(encoded(indexed, format))
    (alone,) = tb.ImageDataset(tmp_path, palette=False, dtype=dtype)
    assert np.array_equal(alone["image"], ids[..., None])
    row = {"image": photo(24, 20), "mask": encoded(indexed, format)}
    data = stored(tmp_path / "a", [row], image=tb.Image(3), mask=tb.Image(3, dtype=dtype))
    ops = [v.Pad(2), v.Flip(), v.ToFloat(), v.ChannelsFirst()]
    (batch,) = data.transform({("image", v.Masks("mask", fill=255)): ops}).batch(1)
    assert np.array_equal(batch["mask"], [[np.pad(ids[:, ::-1], 1, constant_values=255)]])


def test_sixteen_bit_masks_keep_their_values(tmp_path):
    data = stored(tmp_path / "a", [scene()], image=tb.Image(), mask=tb.Image(dtype="uint16"))
    (one,) = data.transform({("image", v.Masks("mask")): [v.Resize(128, "bicubic")]})
    assert np.array_equal(one["mask"][..., 0], scene()["mask"].repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("shape", [(3, 2), (2, 3, 2)])
def test_mirroring_swaps_left_and_right(shape):
    points = np.broadcast_to([[40.0, 9], [30, 20], [55, 21]], shape).copy()
    fields = "image", v.Keypoints("points", pairs=[(1, 2)])
    data = holding([scene() | {"points": points}] * 2)
    (once,) = data.transform({fields: [v.Flip()]}).batch(2)
    assert np.array_equal(once["points"][1], np.broadcast_to([[40, 9], [25, 21], [50, 20]], shape))
    (twice,) = data.transform({fields: [v.Flip(), v.Flip()]}).batch(2)
    assert np.array_equal(twice["points"][1], points)


@pytest.mark.parametrize(
    ("changes", "target", "message"),
    [
        ({"boxes": BOXES / 100}, v.Boxes("boxes"), "give normalized=True"),
        ({}, v.Boxes("boxes", normalized=True), "leave out normalized=True"),
        ({"boxes": BOXES[:, ::-1].copy()}, v.Boxes("boxes"), "ends before it starts"),
        ({"boxes": BOXES * np.nan}, v.Boxes("boxes"), "is not a place"),
        ({"boxes": BOXES[:, :3]}, v.Boxes("boxes"), "four numbers"),
        ({"label": np.arange(3)}, v.Boxes("boxes", labels="label"), "3 row.*2 box"),
        ({"points": np.zeros(6)}, v.Keypoints("points"), "last axis"),
        ({}, v.Keypoints("points", pairs=[(1, 2)]), "only 2"),
        ({"mask": np.zeros((40, 32))}, v.Masks("mask"), "one is turned"),
        ({}, v.Masks("mask", fill=-1), "cannot hold fill=-1"),
    ],
)
def test_marks_that_do_not_fit_are_refused(changes, target, message):
    with pytest.raises(tb.Error, match=f"record 0, field '.*{message}"):
        list(holding([scene() | changes]).transform({("image", target): [v.Flip()]}))


def test_a_contact_sheet_draws_marks_where_they_are(tmp_path):
    black = scene() | {"image": np.zeros((64, 80, 3), np.uint8)}
    ops = [v.ToFloat(), v.ChannelsFirst()]
    (batch,) = holding([black] * 5).transform({FIELDS: ops}).batch(5)
    for target, expected in zip(
        FIELDS[1:], [[6, 10, 72, 58]] * 2 + [[32, 30, 37, 35]], strict=True
    ):
        v.contact_sheet(batch, tmp_path / "a.png", ("image", target), columns=3, side=80)
        sheet = np.asarray(PIL.Image.open(tmp_path / "a.png"))
        assert sheet.shape == (2 * 72 + 8, 3 * 88 + 8, 3)
        assert hull(sheet[8:72, 8:88].any(axis=2)) == pytest.approx(expected, abs=1)
    v.contact_sheet(torch.rand(2, 4, 3, 20, 20), tmp_path / "a.png", captions="ab", side=20)
    assert PIL.Image.open(tmp_path / "a.png").size == (4 * 28 + 8, 2 * 58 + 8)
    with pytest.raises(ValueError, match="needs a batch of images"):
        v.contact_sheet({"label": torch.arange(3)}, tmp_path / "a.png")


@pytest.mark.parametrize("channels", [None, 1])
@pytest.mark.parametrize("stage", [lambda data: data.filter(bool), lambda data: data.cache()])
def test_a_mask_that_was_decoded_earlier_must_keep_its_ids(tmp_path, stage, channels):
    indexed = PIL.Image.frombytes("P", (2, 1), bytes([1, 2]))
    indexed.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    rows, ops = (
        [{"image": photo(1, 2), "mask": encoded(indexed)}],
        {("image", v.Masks("mask")): [v.Flip()]},
    )
    with pytest.raises(tb.Error, match="declare it with palette=False"):
        list(
            stage(
                stored(tmp_path / "a", rows, image=tb.Image(), mask=tb.Image(channels))
            ).transform(ops)
        )
    data = stored(tmp_path / "b", rows, image=tb.Image(), mask=tb.Image(channels, palette=False))
    assert [one["mask"].tolist() for one in stage(data).transform(ops).transform(ops)] == [
        [[[1], [2]]]
    ]


def test_a_mask_of_one_bit_has_ids_0_and_1(tmp_path):
    PIL.Image.fromarray(np.eye(2, dtype=bool)).save(tmp_path / "a.png")
    assert next(iter(tb.ImageDataset(tmp_path, palette=False)))["image"].sum() == 2


@pytest.mark.parametrize("layout", [None, "channels_last"])
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ((4, 32, 32, 3), (4, 32, 32)),
        ((48, 32, 40, 3), (48, 32, 40)),
        ((8, 8, 8, 1), (8, 8, 8)),
        ((60, 80, 3), (3, 30, 40)),
        ((60, 80, 3), (0, 60, 80)),
    ],
)
def test_masks_of_frames_or_instances(image, mask, layout):
    ids = np.arange(np.prod(mask)).reshape(mask)
    data = holding([{"image": np.zeros(image, np.uint8), "mask": ids}])
    (one,) = data.transform({("image", v.Masks("mask")): [v.Flip()]}, layout=layout)
    assert np.array_equal(one["mask"], ids[..., ::-1])


def test_lists_of_masks_may_be_empty():
    rows = [scene() | {"mask": [scene()["mask"]] * count} for count in (0, 2)]
    made = holding(rows).transform({("image", v.Masks("mask")): [v.CenterCrop(9)]})
    assert [len(one["mask"]) for one in made] == [0, 2]


def test_scales_are_checked_only_as_stored():
    row = scene() | {"points": np.array([[0.99, 0.99]]), "boxes": np.array([[0, 0, 30.5, 22.5]])}
    fields = "image", v.Boxes("boxes"), v.Keypoints("points", normalized=True)
    (one,) = holding([row]).transform({fields: [v.CenterCrop(20), v.Apply(torch.clone), v.Flip()]})
    assert one["boxes"].tolist() == [[19.5, 0, 20, 0.5]]
