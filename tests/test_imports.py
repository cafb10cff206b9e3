"""Imports point one way, as docs/architecture.md lays out."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tfbridge"

# A part may import those on later lines, and none on its own.
LAYERS = [
    ["cli"],
    ["parity"],
    ["queues"],
    ["sources", "loader", "writer", "combine"],
    ["dataset"],
    ["indexed"],
    ["stages"],
    ["runtime"],
    ["source", "device", "ipc"],
    ["columns"],
    ["audio"],
    ["vision", "storage", "order", "encoding"],
    ["native", "features", "ragged", "forks", "compat"],
    ["errors"],
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
ALSO_BARRED = {
    "order": {"torch", "fsspec", "os", "io", "pathlib", "tfbridge.features", "tfbridge.ragged"},
    "storage": {"torch", "tfbridge.features", "tfbridge.ragged"},
}


def imported(source):
    """What a module imports anywhere, as other packages and as parts of this one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide its direction"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for path in (name.split(".") for name in names):
            yield ".".join(path[: 2 if path[0] == "tfbridge" else 1])


def wrong_imports(part, source):
    allowed = {part, *(other for other, depth in DEPTHS.items() if depth > DEPTHS[part])}
    if part == "cli":
        allowed.add("")  # the package itself: the command is written as a user would write it
    return [
        name
        for name in imported(source)
        if name in ALSO_BARRED.get(part, ())
        or (name.startswith("tfbridge") and name.partition(".")[2] not in allowed)
    ]


def test_imports_point_one_way():
    modules = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    parts = {path: Path(path.parts[0]).stem for path in modules}
    parts = {path: part for path, part in parts.items() if not part.startswith("__")}
    assert set(parts.values()) == set(DEPTHS)
    wrong = {
        path: wrong_imports(part, (PACKAGE / path).read_text()) for path, part in parts.items()
    }
    assert {path: names for path, names in wrong.items() if names} == {}


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("runtime", "def late():\n    from tfbridge.dataset import Dataset"),
        ("order", "from tfbridge import storage"),
        ("order", "import torch.distributed"),
        ("storage", "from tfbridge.features import Int"),
        ("sources", "import tfbridge as tb"),
    ],
)
def test_a_wrong_import_is_seen(part, source):
    assert wrong_imports(part, source)


def test_only_the_dataset_reaches_its_plan_and_only_compat_torchs_private_names():
    texts = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    reaching = [path.name for path, text in texts.items() if re.search(r"(?<!self)\._plan\b", text)]
    assert reaching == ["dataset.py"]
    private = re.compile(r"torch[\w.]*\._(?!_)")
    assert {path.parts[0] for path, text in texts.items() if private.search(text)} == {"compat"}
