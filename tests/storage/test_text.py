import gzip

import pytest

from tfbridge.errors import CorruptDataError
from tfbridge.storage.text import read_lines


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), *(("\ufeff", name) for name in ["utf-8", "utf-16le", "utf-16be", "utf-32le"])],
)
def test_every_way_of_saving_gives_the_same_lines(tmp_path, newline, mark, encoding):
    path = tmp_path / "list"
    path.write_bytes((mark + newline.join(["0 19", "", " \t", " café\t1 ", ""])).encode(encoding))
    assert read_lines(path) == [(1, "0 19"), (4, "café\t1")]


@pytest.mark.parametrize(("content", "lines"), [(b"", []), (b"0 19", [(1, "0 19")])])
def test_no_final_newline_is_needed(tmp_path, content, lines):
    (tmp_path / "list").write_bytes(content)
    assert read_lines(tmp_path / "list") == lines


@pytest.mark.parametrize("content", [bytes(8), gzip.compress(b"0 19", mtime=0), b"caf\xe9\n"])
def test_what_is_not_text_is_refused(tmp_path, content):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(CorruptDataError, match=r"list: expected lines of text.*binary"):
        read_lines(tmp_path / "list")
