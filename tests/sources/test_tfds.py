import io
import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import fsspec
import numpy as np
import PIL.Image
import pytest
import torch
from helpers import encoded, flat, loader, photo, read_as

import tfbridge as tb
from tfbridge.cli.inspecting import inspect
from tfbridge.sources.tfds.folder import Folder
from tfbridge.sources.tfds.schema import described_fields
from tfbridge.vision import RandomCrop, Resize

LENGTHS = {"train": [7, 11, 0, 7], "test": [5]}


@pytest.fixture(scope="module")
def tfds(tf):
    import tensorflow_datasets

    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


def prepare(tfds, folder, features, examples):
    """Have the real package write a folder."""

    class Made(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        # Left to itself, it looks for the package that this class came from.
        pkg_dir_path, code_path, url_infos = tfds.core.Path(folder), None, None

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate(examples)

    builder = Made(data_dir=folder)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return Path(builder.data_dir)


def wide_png(values):
    PIL.Image.fromarray(values).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def reference(tfds, folder, split="train"):
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return tfds.builder_from_directory(folder).as_dataset(split=split, read_config=config)


def comparable(value):
    """Either library's values as nested lists, with each number's type."""
    if isinstance(value, dict):
        return {key: comparable(inner) for key, inner in value.items()}
    if hasattr(value, "element_spec"):
        return transposed([comparable(step) for step in value])
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if isinstance(value, list | tb.Ragged) or hasattr(value, "row_splits"):
        return [comparable(row) for row in value]
    array = np.asarray(value)
    if array.dtype.kind in "OS":
        return array.tolist()
    return [comparable(row) for row in array] if array.ndim > 1 else row_of(array)


def row_of(array):
    typed = np.ravel(array).tolist()
    typed = [(array.dtype.name, number) for number in typed]
    return typed if array.ndim else typed[0]


def transposed(rows):
    if not isinstance(rows[0], dict):
        return rows
    return {key: transposed([row[key] for row in rows]) for key in rows[0]}


@pytest.fixture(scope="module")
def kinds(tfds, tmp_path_factory):
    f, rng = tfds.features, np.random.default_rng(0)

    def tensor(shape, dtype, encoding="none", **options):
        return f.Tensor(shape=shape, dtype=dtype, encoding=encoding, **options)

    def numbers(dtype, *shape):
        return (rng.random(shape) * 100).astype(dtype)

    table = {
        "id": (np.int64, lambda n: n),
        "flag": (f.Scalar(np.bool_), lambda n: n % 2 == 0),
        "huge": (tensor((2,), np.uint64), lambda n: np.array([2**64 - 1, n], np.uint64)),
        "double": (tensor((2, 3), np.float64), lambda n: numbers(np.float64, 2, 3)),
        "half": (tensor((None, 2), np.float16), lambda n: numbers(np.float16, n, 2)),
        "wide": (tensor((2, None), np.int32), lambda n: numbers(np.int32, 2, n)),
        "raw": (tensor((2, 3), np.int16, "bytes"), lambda n: numbers(np.int16, 2, 3)),
        "zlib": (tensor((None, 3), np.float64, "zlib"), lambda n: numbers(np.float64, n, 3)),
        "free": (tensor((None, None), np.uint8, "zlib"), lambda n: numbers(np.uint8, n, n + 1)),
        "maybe": (tensor((), np.int32, optional=True), lambda n: n if n % 2 else None),
        "rate": (f.Scalar(np.float64, optional=True), lambda n: n / 2 if n % 2 else None),
        "rates": (tensor((2,), np.float64, optional=True), lambda n: [n, 0.5] if n % 2 else None),
        "strings": (tensor((2,), np.str_), lambda n: ["a", "b" * n]),
        "file/name": (f.Text(), lambda n: f"café {n}"),
        "label": (f.ClassLabel(names=["cat", "dog"]), lambda n: n % 2),
        "jpeg": (f.Image(encoding_format="jpeg"), lambda n: photo(16, 24, seed=n)),
        "grey": (f.Image(shape=(8, 8, 3)), lambda n: encoded(photo(8, 8, 1, n), "PNG")),
        "mask": (f.LabeledImage(labels=["sky", "sea"]), lambda n: numbers(np.uint8, 4, 4, 1) % 2),
        "depth": (
            f.Image(shape=(4, 5, 1), dtype=np.uint16),
            lambda n: numbers(np.uint16, 4, 5, 1) * 600,
        ),
        "widened": (
            f.Image(shape=(8, 8, 1), dtype=np.uint16),
            lambda n: encoded(photo(8, 8, 1 + n // 3 * 2, n), "PNG" if n % 2 else "JPEG"),
        ),
        "deep colour": (
            f.Image(shape=(4, 5, 3), dtype=np.uint16),
            lambda n: numbers(np.uint16, 4, 5, 3) * 601,
        ),
        "cut": (f.Image(shape=(4, 5, 1)), lambda n: wide_png(numbers(np.uint16, 4, 5) * 601)),
        "metres": (
            f.Image(shape=(4, 5, 1), dtype=np.float32),
            lambda n: numbers(np.float32, 4, 5, 1),
        ),
        "video": (f.Video((None, 6, 6, 3)), lambda n: [photo(6, 6, seed=s) for s in range(n)]),
        "audio": (f.Audio(sample_rate=8000), lambda n: numbers(np.int64, 5 * n)),
        "pair": (f.Translation(["de", "en"]), lambda n: {"de": "ja", "en": "yes" * n}),
        "many": (f.TranslationVariableLanguages(), lambda n: {"de": ["a"] * n, "en": "b"}),
        "three": (f.Sequence(np.int32, length=3), lambda n: [n, 2, 3]),
        "objects": (
            f.Sequence({"box": f.BBoxFeature(), "kind": f.ClassLabel(names=["x", "y"])}),
            lambda n: [{"box": f.BBox(0.0, 0.1, 0.5, 1.0), "kind": "y"}] * (n - 1),
        ),
        "words": (f.Sequence(f.Sequence(f.Text())), lambda n: [["w"] * k for k in range(n + 1)]),
        "deep": (
            f.Sequence(f.Sequence(f.Sequence(np.int64))),
            lambda n: [[[n] * j for j in range(k + 1)] for k in range(n)],
        ),
        "steps": (
            f.Dataset(
                {
                    "seen": {"image": f.Image(shape=(8, 8, 3), encoding_format="jpeg")},
                    "packed": tensor((2,), np.float32, "zlib"),
                    "points": tensor((None,), np.int32, "bytes"),
                    "tags": f.Sequence(np.int64),
                }
            ),
            lambda n: [
                {
                    "seen": {"image": photo(8, 8, seed=n + k)},
                    "packed": numbers(np.float32, 2),
                    "points": numbers(np.int32, k + 1),
                    "tags": [k] * k,
                }
                for k in range(n + 1)
            ],
        ),
    }
    features = {name: feature for name, (feature, _) in table.items()}
    examples = [{name: make(n) for name, (_, make) in table.items()} for n in range(1, 5)]
    return prepare(tfds, tmp_path_factory.mktemp("kinds"), features, examples)


def write_ids(folder, lengths=LENGTHS, claimed=None):
    first = 0
    for split, sizes in lengths.items():
        for shard, size in enumerate(sizes):
            with tb.TFRecordWriter(
                folder / f"ids-{split}.tfrecord-{shard:05}-of-{len(sizes):05}"
            ) as out:
                for value in range(first, first + size):
                    out.write({"id": value})
            first += size
    splits = [{"name": name, "shardLengths": sizes} for name, sizes in (claimed or lengths).items()]
    info = {"name": "ids", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    describe(folder)
    return folder


def describe(folder, **more):
    """In the layout that older versions wrote."""
    content = {"id": old("tensor_feature.Tensor", shape=[], dtype="int64"), **more}
    (folder / "features.json").write_text(json.dumps(old("features_dict.FeaturesDict", **content)))


def old(name, **content):
    return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}


@pytest.fixture(params=["local", "remote"])
def published(request, tmp_path):
    """Gives a folder as it is, or as a URL."""
    files = fsspec.filesystem("memory")

    def publish(folder):
        if request.param == "local":
            return folder
        files.pipe({f"/{tmp_path.name}/{one.name}": one.read_bytes() for one in folder.iterdir()})
        return f"memory://{tmp_path.name}"

    yield publish
    if files.exists(f"/{tmp_path.name}"):
        files.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # TFDS's least float64
def test_every_kind_equals_tfds_alone_and_in_batches(tfds, kinds):
    theirs = [comparable(example) for example in reference(tfds, kinds)]
    data = pickle.loads(pickle.dumps(tb.TFDSDataset(kinds)))
    assert [comparable(example) for example in data] == theirs
    for batches in (data.batch(4), loader(data.batch(4), 1)):
        assert [comparable(batch) for batch in batches] == [transposed(theirs)]
    for example in theirs:  # after a map, only a first size may differ within a batch
        del example["free"], example["wide"]
    mapped = tb.TFDSDataset(kinds, fields=list(theirs[0])).map(dict).batch(4)
    assert [comparable(batch) for batch in mapped] == [transposed(theirs)]
    assert data.class_names == {
        "label": ["cat", "dog"],
        "mask": ["sky", "sea"],
        "objects/kind": ["x", "y"],
    }


def test_the_real_rlds_folder_equals_tfds(tfds, corpus):
    folder, split = corpus / "tfds/bridge_dataset/1.0.0", "train[:20%]+val[-3:]"
    data = tb.TFDSDataset(folder, split)
    assert len(data) == 8
    for ours, theirs in zip(data, reference(tfds, folder, split), strict=True):
        theirs["steps"] = next(iter(theirs["steps"].batch(100)))
        for camera in [name for name in ours["steps"]["observation"] if "image" in name]:
            pixels = [one["steps"]["observation"].pop(camera) for one in (ours, theirs)]
            np.testing.assert_array_equal(*pixels, strict=True)
        assert comparable(ours) == comparable(theirs)


def test_slices_equal_tfds(tfds, tmp_path):
    folder = write_ids(tmp_path, {"train": [7, 11, 7], "test": [5]})
    slices = [
        ":10%",
        "10%:30%",
        "-10%:",
        "2.5%:50%",
        "5:20",
        "-9:-1",
        "1shard",
        "1shard:",
        ":2shard",
    ]
    for split in ["all", "test + train[:3]+test", *(f"train[{one}]" for one in slices)]:
        theirs = [int(example["id"]) for example in reference(tfds, folder, split)]
        data = tb.TFDSDataset(folder, split)
        assert (flat(data), len(data)) == (theirs, len(theirs)), split


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ("val", r"no split 'val'; there are \['train', 'test'\]"),
        ("train[3]", "write it like"),
        ("train[1%:2shard]", "write it like"),
        ("train[:26]", "25 records"),
        ("train[:101%]", "between"),
        ("train[9shard]", "4 shards"),
        ("train[4:4]", "no records"),
        ("all[:1]", "cannot be sliced"),
    ],
)
def test_a_bad_split_is_explained(tmp_path, split, words):
    with pytest.raises(ValueError, match=words):
        tb.TFDSDataset(write_ids(tmp_path), split)


def test_readers_share_a_slice_and_resume_it(tmp_path, published):
    data = tb.TFDSDataset(published(write_ids(tmp_path)), "train[3:21]+test[1:]")
    data, wanted = data.shuffle(seed=1).batch(2), [*range(3, 21), *range(26, 30)]
    ranks = [read_as(data, rank, 2, workers=2) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(flat(ranks[0] + ranks[1])) == wanted
    first, second = tb.Loader(data), tb.Loader(data)
    batches = iter(first)
    begun = [next(batches) for _ in range(4)]
    second.load_state_dict(first.state_dict())
    first.close()
    assert sorted(flat(begun) + flat(second)) == wanted


def test_len_reads_no_shard(tmp_path, published):
    for shard in write_ids(tmp_path).glob("*.tfrecord-*"):
        shard.write_bytes(b"not records")
    assert len(tb.TFDSDataset(published(tmp_path), "train[2:]").batch(4)) == 6


@pytest.mark.parametrize("claimed", [4, 6])
def test_a_wrong_count_cannot_be_skipped(tmp_path, published, claimed):
    folder = published(write_ids(tmp_path, {"train": [5]}, {"train": [claimed]}))
    with pytest.raises(tb.CorruptDataError, match=f"gives this shard {claimed} records"):
        flat(tb.TFDSDataset(folder, on_error="skip"))


def test_damage_is_placed_in_its_shard_and_can_be_skipped(tmp_path):
    shard = next(write_ids(tmp_path, {"train": [6]}).glob("*.tfrecord-*"))
    content = bytearray(shard.read_bytes())
    size = len(content) // 6
    content[4 * size - 1] ^= 1
    shard.write_bytes(content[:-3])
    with pytest.raises(tb.CorruptDataError, match=f"record 3, offset {3 * size}"):
        flat(tb.TFDSDataset(tmp_path, "train[2:]"))
    data = tb.TFDSDataset(tmp_path, "train[2:]", on_error="skip", with_key=True)
    assert flat(data.batch(4)) == [2, 4]
    assert next(iter(data))["key"] == f"{shard}:{2 * size}"


def test_what_is_missing_or_unsupported_is_named(tmp_path):
    folder = tmp_path / "1.0.0"
    folder.mkdir()
    (write_ids(folder) / "ids-train.tfrecord-00003-of-00004").unlink()
    with pytest.raises(FileNotFoundError, match=r"ids-train\.tfrecord-00003-of-00004"):
        tb.TFDSDataset(folder)
    with pytest.raises(FileNotFoundError, match=r"such as .*1\.0\.0"):
        tb.TFDSDataset(tmp_path)
    describe(folder, mesh=old("custom.Mesh"))
    with pytest.raises(tb.UnsupportedError, match=r"field 'mesh'.*custom\.Mesh'"):
        tb.TFDSDataset(folder, "test")
    with pytest.raises(ValueError, match="did you mean 'id'"):
        tb.TFDSDataset(folder, "test", fields=["ids"])
    assert flat(tb.TFDSDataset(folder, "train[:2]", fields="id")) == [0, 1]
    (folder / "features.json").write_text("[1]")
    with pytest.raises(tb.CorruptDataError, match=r"features\.json"):
        tb.TFDSDataset(folder, "test")
    (folder / "dataset_info.json").write_text('{"name": "ids", "fileFormat": "array_record"}')
    with pytest.raises(tb.UnsupportedError, match="array_record"):
        tb.TFDSDataset(folder)


def test_fields_picks_paths_and_subtrees(kinds):
    example = next(iter(tb.TFDSDataset(kinds, fields=["steps/seen", "file/name", "pair/de"])))
    assert set(example) == {"steps", "file/name", "pair"}
    assert (list(example["steps"]), list(example["pair"])) == (["seen"], ["de"])


@pytest.mark.parametrize("decode", [True, False])
def test_transform_reaches_nested_and_encoded_images_wherever_it_stands(kinds, decode):
    ops = {("steps/seen/image", "video"): [Resize((7, 7))], "jpeg": [RandomCrop((5, 5))]}
    fields = ["steps/seen", "video", "jpeg"]
    wanted = [comparable(one) for one in tb.TFDSDataset(kinds, fields=fields).transform(ops)]
    data = tb.TFDSDataset(kinds, fields=fields, decode_images=decode)
    assert isinstance(next(iter(data))["video"][0], torch.Tensor if decode else bytes)
    assert [comparable(one) for one in data.map(dict).transform(ops)] == wanted
    for batches in (
        data.transform(ops).batch(4),
        data.map(dict).transform(ops).batch(4),
        data.batch(4).map(dict).transform(ops),
    ):
        assert [comparable(batch) for batch in batches] == [transposed(wanted)]
    with pytest.raises(ValueError, match="steps/seen/image"):
        list(data.map(dict).transform({"steps/seen": []}))


def test_a_folder_with_no_features_file_is_read_from_its_side_files(kinds, tmp_path):
    folder = shutil.copytree(kinds, tmp_path / "old")
    (folder / "features.json").unlink()
    (folder / "jpeg.image.json").write_text('{"shape": [-1, -1, 3]}')
    info = json.loads((folder / "dataset_info.json").read_text())
    shape = {"dim": [{"size": "-1"}, {"size": "-1"}, {"size": "3"}]}
    listed = [{"name": "jpeg", "type": "INT", "shape": shape}, {"name": "label", "type": "INT"}]
    info["schema"] = {"feature": [*listed, {"name": "objects"}, {"name": "words"}]}
    info["splits"] = [{"name": "train", "numShards": "1"}]
    (folder / "dataset_info.json").write_text(json.dumps(info))
    fields = ["jpeg", "label", "objects/kind", "words"]
    ours, new = (tb.TFDSDataset(one, "train[1:]", fields=fields) for one in (folder, kinds))
    assert list(map(comparable, ours)) == list(map(comparable, new))
    assert ours.class_names == new.class_names


def test_the_real_old_folders_open_or_name_a_shard(corpus):
    squad = tb.TFDSDataset(corpus / "tfds/squad/v1.1/3.0.0", "all")
    examples = list(squad)
    assert len(squad) == len(examples) == 20
    for example in examples:
        assert example["answers"]["text"][0] in example["context"]
        assert len(example["answers"]["text"]) == len(example["answers"]["answer_start"])
    bare = [info.parent for info in (corpus / "tfds/metadata_only").rglob("dataset_info.json")]
    assert len(bare) == 7
    for folder in bare:
        with pytest.raises(FileNotFoundError, match=r"missing: .*-train\.tfrecord-00000-of-"):
            tb.TFDSDataset(folder)
    fields = described_fields(Folder(corpus / "tfds/metadata_only/para_crawl/ende/1.2.0", None))
    assert [(field.path, field.kind) for field in fields] == [("de", "text"), ("en", "text")]


def test_a_task_may_reach_into_shards_that_are_not_indexed_yet(tmp_path):
    with tb.TFRecordWriter(first := tmp_path / "first") as out:
        for _ in range(10):
            out.write({"text": "word"})
    for shard in range(40):
        (tmp_path / f"ids-train.tfrecord-{shard:05}-of-00040").write_bytes(first.read_bytes())
    info = {"name": "ids", "splits": [{"name": "train", "shardLengths": [10] * 40}]}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    features = {"featuresDict": {"features": {"text": {"text": {}}}}}
    (tmp_path / "features.json").write_text(json.dumps(features))
    assert [one["text"] for one in tb.TFDSDataset(tmp_path)] == ["word"] * 400


def write_records(folder, features, *records):
    with tb.TFRecordWriter(folder / "ids-train.tfrecord-00000-of-00001") as out:
        for record in records:
            out.write(record)
    info = {"name": "ids", "splits": [{"name": "train", "shardLengths": [len(records)]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    return folder


NUMBER = {"tensor": {"dtype": "int64", "shape": {}}}


def test_an_absent_text_is_what_the_builder_gives(tfds, tmp_path):
    text = tfds.features.Text(optional=True)
    rows = [{"id": 0, "note": "a"}, {"id": 1, "note": None}]
    folder = prepare(tfds, tmp_path, {"id": np.int64, "note": text}, rows)
    # Only the builder knows that it is optional, so TFDS cannot read this from the folder alone.
    filled = text.get_tensor_info().default_value.decode()
    assert {int(one["id"]): one["note"] for one in tb.TFDSDataset(folder)} == {0: "a", 1: filled}


@pytest.mark.parametrize("record", [{"other": 1}, {"id": 1.5}, {"id": [1, 2]}, {"id": 300}])
def test_a_mismatch_suggests_no_argument_that_is_lacking(tmp_path, record):
    write_records(tmp_path, {"id": {"tensor": {"dtype": "uint8"}}}, record)
    with pytest.raises(tb.SchemaError, match=r"record 0.*field 'id'") as caught:
        list(tb.TFDSDataset(tmp_path))
    assert not [word for word in ("features=", "default=", "declare") if word in str(caught.value)]


@pytest.mark.parametrize(
    "feature",
    [
        {"pythonClassName": "mine.Scaled", **NUMBER},
        {"pythonClassName": "mine.Tensor", **NUMBER},
        {"pythonClassName": "mine.Pair", "featuresDict": {"features": {"a": NUMBER}}},
        {"sequence": {"feature": {"pythonClassName": "mine.Scaled", **NUMBER}, "length": -1}},
        {"type": "mine.Tensor", "content": {"shape": [], "dtype": "int64"}},
    ],
)
def test_a_subclass_is_refused_and_the_rest_is_listed(tmp_path, feature):
    write_records(tmp_path, {"id": NUMBER, "x": feature}, {"id": 7, "x": 200})
    with pytest.raises(tb.UnsupportedError, match=r"field 'x'.*'mine\.\w+'.*fields=.*TFRecordD"):
        tb.TFDSDataset(tmp_path)
    assert flat(tb.TFDSDataset(tmp_path, fields="id")) == [7]
    assert flat(tb.TFRecordDataset(tmp_path / "*.tfrecord-*"), "x") == [200]
    found = inspect([str(tmp_path)], 10)
    assert found.options["fields"] == ["id"]
    assert [row["values"][:14] for row in found.fields] == ["7", "cannot be read"]


def test_wide_images_are_never_cut_on_a_guess(kinds, tmp_path):
    for name in ("depth", "metres"):
        data = tb.TFDSDataset(kinds, fields=name, decode_images=False)
        with pytest.raises(tb.SchemaError, match="decode_images=True"):
            list(data.transform({name: []}))
        data = tb.TFDSDataset(kinds, fields=name).map(
            lambda one, name=name: {"x": one[name].float()}
        )
        assert next(iter(data.transform({"x": [Resize((2, 2))]})))["x"].shape == (2, 2, 1)
    png = wide_png(np.full((2, 2), 1000, np.uint16))
    (write_records(tmp_path, {}, {"depth": png}) / "features.json").unlink()
    (tmp_path / "depth.image.json").write_text('{"shape": [-1, -1, 1]}')
    with pytest.raises(tb.UnsupportedError, match=r"field 'depth'.*16-bit.*decode_images=False"):
        list(tb.TFDSDataset(tmp_path))
    assert [*tb.TFDSDataset(tmp_path, decode_images=False)] == [{"depth": png}]


def test_declared_sizes_cost_nothing_or_are_refused(tmp_path):
    def declared(side, **more):
        tensor = {"dtype": "uint8", "shape": {"dimensions": [side, side]}, **more}
        (folder := tmp_path / f"{side}{more}").mkdir()
        return write_records(folder, {"id": {"tensor": tensor}}, {"id": 1})

    folder = declared(9000)
    tracemalloc.start()
    try:
        tb.TFDSDataset(folder)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    for huge in (declared(10**6), declared(9000, optional=True), declared(10**6, encoding="zlib")):
        with pytest.raises(tb.UnsupportedError, match=r"field 'id'.*above the limit"):
            tb.TFDSDataset(huge)
    write_ids(tmp_path, {"train": [1]}, {"train": [10**13]})
    with pytest.raises(tb.UnsupportedError, match="split 'train' is above the limit"):
        tb.TFDSDataset(tmp_path)
    write_ids(tmp_path, {"train": [1]}, {"train": [10**10]})
    with pytest.raises(tb.CorruptDataError, match="gives this shard 10,000,000,000 records"):
        next(iter(tb.TFDSDataset(tmp_path).shuffle().batch(2)))


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json", "id.labels.txt"])
def test_metadata_is_utf8_with_or_without_a_mark(tmp_path, name):
    write_records(tmp_path, {"id": {"classLabel": {}}}, {"id": 1})
    (tmp_path / "id.labels.txt").write_text("café\r\nthé\r\n", "utf-8")
    text = (tmp_path / name).read_text("utf-8")
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    data = tb.TFDSDataset(tmp_path)
    assert (flat(data), data.class_names) == ([1], {"id": ["café", "thé"]})
    (tmp_path / name).write_text(text, "utf-16")
    with pytest.raises(tb.UnsupportedError, match=f"{name}: this is not UTF-8"):
        tb.TFDSDataset(tmp_path)


@pytest.mark.parametrize("text", ["", "dog\n", "name\ncat\ndog\n"])
def test_class_names_must_number_the_classes(tmp_path, text):
    write_records(tmp_path, {"id": {"classLabel": {"numClasses": "2"}}}, {"id": 1})
    (tmp_path / "id.labels.txt").write_text(text)
    with pytest.raises(tb.CorruptDataError, match=r"id\.labels\.txt.*names for 2 classes.*delete"):
        tb.TFDSDataset(tmp_path)
    (tmp_path / "id.labels.txt").unlink()
    assert flat(tb.TFDSDataset(tmp_path)) == [1]


def test_a_blank_class_name_that_tfds_wrote_keeps_its_place(tfds, tmp_path):
    names = ["", "a", "b"]
    folder = prepare(tfds, tmp_path, {"id": tfds.features.ClassLabel(names=names)}, [{"id": 1}])
    assert tb.TFDSDataset(folder).class_names == {"id": names}
    (folder / "id.labels.txt").write_text("a\n\nb\nc\n\n")
    assert tb.TFDSDataset(folder).class_names == {"id": ["a", "b", "c"]}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_text_that_is_stored_under_a_near_key_is_refused(tmp_path, on_error):
    text, record = {"text": {}}, {"id": 7, "captions": "hi"}
    write_records(tmp_path, {"id": NUMBER, "caption": text}, record)
    with pytest.raises(tb.SchemaError, match=r"field 'caption'.*Did you mean 'captions'\?"):
        list(tb.TFDSDataset(tmp_path, on_error=on_error))
    assert flat(tb.TFDSDataset(tmp_path, fields="id")) == [7]
    both = {"featuresDict": {"features": {"caption": text, "captions": text}}}
    (tmp_path / "features.json").write_text(json.dumps(both))
    assert list(tb.TFDSDataset(tmp_path)) == [{"caption": "", "captions": "hi"}]
    assert list(tb.TFDSDataset(tmp_path, fields="caption")) == [{"caption": ""}]


def test_a_subclass_at_the_top_is_refused_whatever_is_chosen(tmp_path):
    write_records(tmp_path, {}, {"id": 7})
    top = {"pythonClassName": "mine.Pair", "featuresDict": {"features": {"id": NUMBER}}}
    (tmp_path / "features.json").write_text(json.dumps(top))
    for fields in (None, ["id"]):
        with pytest.raises(tb.UnsupportedError, match=r"'mine\.Pair'.*Read the shards with"):
            tb.TFDSDataset(tmp_path, fields=fields)
