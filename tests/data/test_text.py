"""Line-aligned files, as people's tools save them."""

import bz2
import gzip
import io
import lzma
import tracemalloc
import unicodedata
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnlab.data.readers.text import read_lines, stream_blocks
from attnlab.errors import UserError
from tests.support import read

LINES = ["Grüße aus Köln", "zwei Äpfel", "½ Liter"]
TEXT = "\n".join(LINES) + "\n"


@pytest.fixture
def aligned(tmp_path):
    def read_both(source, target, **data):
        for name, content in (("a.de", source), ("a.en", target)):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(f"{tmp_path}/a.de,{tmp_path}/a.en", **data)

    return read_both


def _zipped(**files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "no final newline": TEXT.rstrip().encode(),
    "spare blank lines": (TEXT + "\n \n").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "zstd": pa.compress(TEXT.encode(), "zstd", asbytes=True),
    "zip": _zipped(de=TEXT, _about="credit"),
}


@pytest.mark.parametrize("form", SAVED)
def test_ordinary_forms_equal_the_clean_file(aligned, form):
    assert aligned(SAVED[form], "x\ny\nz\n") == list(zip(LINES, "xyz", strict=True))


def test_a_stray_carriage_return_ends_no_line(aligned):
    assert aligned("a\rb\r\nc\n", "x\ny\n") == [("a b", "x"), ("c", "y")]


@pytest.mark.parametrize("separator", "\u2028\u2029\x85\f\v")
def test_other_separators_end_no_line(aligned, separator):
    assert aligned(f"a{separator}b\n", "x\n") == [(f"a{separator}b", "x")]


def test_unequal_files_are_refused_with_names_and_counts(aligned):
    with pytest.raises(UserError, match=r"a\.de has 100 lines but .*a\.en has 99"):
        aligned("a\n" * 100, "x\n" * 99)


def test_a_blank_line_keeps_later_pairs_aligned(aligned):
    assert aligned("a\n\n\nd\n", "w\nx\n\nz\n") == [("a", "w"), ("", "x"), ("", ""), ("d", "z")]


def test_windows_1252_is_refused_with_the_line_or_read_by_its_setting(aligned, caplog):
    content = ("plain\n" * 20_000 + TEXT).encode("cp1252")
    with pytest.raises(UserError, match=r"a\.de, line 20001: .*data\.encoding"):
        aligned(content, "x\n" * 20_003)
    marked = ("plain\n" * 20_000 + TEXT).encode("utf-8-sig")
    assert aligned(content, marked, encoding="cp1252")[-3:] == list(zip(LINES, LINES, strict=True))
    assert not caplog.text
    aligned(TEXT.encode().decode("cp1252"), TEXT)
    assert "garbled letters" in caplog.text


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "mac-roman", "gb18030"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_utf_8_file_is_refused_under_another_encoding(aligned, encoding, pack):
    start = "plain\n" * 20_000  # the first letter that would be garbled comes late
    old_file = (start + "Grüße\n").encode(encoding)
    with pytest.raises(UserError, match=rf"a\.en is UTF-8 text.*{encoding}"):
        aligned(old_file, pack((start + "naïve\n").encode()), encoding=encoding)
    assert aligned(old_file, start + "naive\n", encoding=encoding)[-1] == ("Grüße", "naive")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAVED["gzip"][:-12], "cut short"),
        (SAVED["xz"][:-12], "cut short"),
        (_zipped(a="1", b="2"), "holds 2 files"),
        (TEXT.encode("utf-16-le")[:4], "NUL"),
        (SAVED["zstd"][:-5], "cut short"),
        (b"", "no text"),
    ],
)
def test_what_cannot_be_read_is_refused(aligned, content, cause):
    with pytest.raises(UserError, match=cause):
        aligned(content, "")


@pytest.mark.parametrize("start", [b"word " * 300_000, b"\x7fELF\x02\x01\xff\xfe", b""])
def test_a_gigabyte_without_lines_is_refused_unread(tmp_path, start):
    with (path := tmp_path / "huge.tsv").open("wb") as file:
        file.write(start)
        file.truncate(1 << 30)  # sparse: it takes no room
    tracemalloc.start()
    with pytest.raises(UserError, match="line 1"):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no file .*absent\.txt"):
        list(read_lines(tmp_path / "absent.txt"))


class _Trickle(io.BufferedReader):
    def read1(self, size):
        return super().read1(5)


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"), min_size=1)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]),
)
def test_lines_do_not_depend_on_where_reads_end(lines, end, encoding):
    stream = _Trickle(io.BytesIO("".join(line + end for line in lines).encode(encoding)))
    got = [line for block in stream_blocks(stream, "file") for line in block]
    assert got == [unicodedata.normalize("NFC", line) for line in lines]
