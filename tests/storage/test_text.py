import gzip
import os

import pytest

from tfbridge.errors import UnsupportedError
from tfbridge.storage.files import DataFile
from tfbridge.storage.text import MAX_LINE_CHARACTERS, MAX_TEXT_BYTES, read_lines, read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_every_way_of_saving_gives_the_same_lines(tmp_path, newline, encoding):
    path = tmp_path / "list"
    path.write_bytes(newline.join(["0 19", "", " \t", " café\t1 ", ""]).encode(encoding))
    assert read_lines(path) == [(1, "0 19"), (4, "café\t1")]
    assert read_text(DataFile.named(str(path))) == "0 19\n\n \t\n café\t1 \n"


@pytest.mark.parametrize(("content", "lines"), [(b"", []), (b"0 19", [(1, "0 19")])])
def test_no_final_newline_is_needed(tmp_path, content, lines):
    (tmp_path / "list").write_bytes(content)
    assert read_lines(tmp_path / "list") == lines


@pytest.mark.parametrize("read", [read_lines, read_text])
@pytest.mark.parametrize(
    "content", ["0".encode("utf-16"), gzip.compress(b"0", mtime=0), b"caf\xe9\n"]
)
def test_another_encoding_is_named(tmp_path, read, content):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(UnsupportedError, match=r"list: this is not UTF-8.*save it as UTF-8"):
        read(DataFile.named(str(tmp_path / "list")))


def test_a_line_and_a_file_have_limits(tmp_path):
    path = tmp_path / "list"
    path.write_text("a" * MAX_LINE_CHARACTERS + "\n")
    assert len(read_lines(path)) == 1
    for size, message in ((MAX_TEXT_BYTES, "line 2 is above"), (MAX_TEXT_BYTES + 1, "for text")):
        os.truncate(path, size)
        with pytest.raises(UnsupportedError, match=message):
            read_lines(path)


def test_a_pipe_is_refused_unopened(tmp_path):
    os.mkfifo(tmp_path / "list")
    ends = os.pipe()
    for path in (tmp_path / "list", f"/dev/fd/{ends[0]}"):
        with pytest.raises(ValueError, match="is a pipe"):
            read_lines(path)
    for end in ends:
        os.close(end)
