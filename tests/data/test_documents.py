"""A language model's corpus is read as it is, in bounded memory."""

import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnlab.config.layers import override
from attnlab.data.corpora import corpus_files, corpus_stamp, holds_documents
from attnlab.data.readers import documents, formats
from attnlab.errors import UserError
from attnlab.runtime.storage import locate, write_atomically
from tests.support import config_of, open_documents, read

DATA = config_of().data
CODE = "def f(x):\n    if x:\n\t\treturn 'e\u0301\u2028\r\f\ufeff'  \n\n\n" * 3
TEXTS = [CODE, "", " Mill 0 turns.\r\nIt is wet.\0"]


def _jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def _parquet(*rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), content := io.BytesIO(), row_group_size=2)
    return content.getvalue()


def _zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def _save(files):
    for name, content in files.items():
        write_atomically(locate(name), content)


def texts(corpus, **data):
    return ["".join(document) for document in open_documents(corpus, override(DATA, data))]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
FILES = {
    "a.txt": CODE.encode(),
    "marked.md": CODE.encode("utf-8-sig"),
    "windows.txt": CODE.replace("\n", "\r\n").encode("utf-16"),
    "a.txt.zst": _zstd(CODE.encode()),
    "a.jsonl": _jsonl(*ROWS),
    "windows.jsonl": b"\xef\xbb\xbf" + _jsonl(*ROWS).replace(b"\n", b"\r\n\r\n").rstrip(),
    "frames.jsonl.zst": _zstd(_jsonl(*ROWS[:1])) + _zstd(_jsonl(*ROWS[1:])),
    "a.json.gz": gzip.compress(_jsonl(*ROWS)),
    "array.json": json.dumps(ROWS, indent=1),
    "a.parquet": _parquet(*ROWS),
    "bytes.parquet": _parquet(*({"Text": text.encode()} for text in TEXTS)),
    "a.parquet.gz": gzip.compress(_parquet(*ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_text_exactly(name):
    _save({name: FILES[name]})
    assert texts(name) == (TEXTS if re.search("json|parquet", name) else [CODE])
    assert holds_documents(name, DATA) is True


@pytest.mark.parametrize(
    "table",
    [
        'id,text\n1,"a, b"\n2," c\n\nd"\n',
        'id, text\n1, "a, b"\n2, " c\n\nd"\n',
        'sep=;\r\nMy texts;\r\n;\r\nID;Text\r\n1;a, b\r\n2;" c\r\n\r\nd"\r\n;\r\n',
    ],
    ids=["plain", "spaces", "Excel"],
)
def test_a_csv_file_gives_its_cells_exactly(table):
    _save({"a.csv": table})
    assert texts("a.csv") == ["a, b", " c\n\nd"]


def test_folders_patterns_and_parts():
    _save({"d/10.txt": "c", "d/2.txt": "b", "d/1/pom.xml": "a", "d/z.jsonl": _jsonl({"text": "e"})})
    _save({"d/.DS_Store": "\0", "d/.git/x.txt": "hidden", "other/f.txt": "d"})
    Path("d/linked").symlink_to("../other")
    Path("d/loop").symlink_to(".")
    assert texts("d") == texts("d/") == list("abcde")
    assert holds_documents("d", DATA) is True
    assert texts("d/**/[0-9x]*.txt+other+d/.git/*.txt") == ["b", "c", "d", "hidden"]
    stamp = corpus_stamp("d", DATA)
    assert stamp == corpus_stamp("+".join(map(str, corpus_files("d"))), DATA)
    _save({"d/1/pom.xml": "A"})
    assert stamp != corpus_stamp("d", DATA)


def test_a_folder_in_a_bucket(bucket):
    _save({f"{bucket}/d/{name}": FILES[name] for name in ("a.parquet", "a.txt.zst")})
    _save({f"{bucket}/d/.hidden/b.txt": "b"})
    assert texts(f"{bucket}/d") == [*TEXTS, CODE]


def test_pairs_from_a_folder_and_from_parquet():
    _save({"d/1.tsv": "a\tx\n", "d/2.parquet": _parquet({"translation": {"de": "b", "en": "y"}})})
    assert read("d") == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", _jsonl(ROWS[0], {"body": "b"}), r"line 2: has no column 'text', only \['body"),
        ("a.jsonl", _jsonl({"text": 7}), "line 1: 'text' is 7, which is not text"),
        ("a.jsonl", _jsonl({"text": ["a"]}), "line 1: .* not text"),
        ("a.jsonl", '\n{"text": "\\ud800"}', "line 2: .* not valid Unicode"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: not a JSON object"),
        ("a.jsonl", _jsonl({"text": "a" * 200_000}), "line 1: more than 100,000 characters"),
        ("a.jsonl", _jsonl({"text": ""}), "holds no text"),
        ("a.jsonl.zst", FILES["frames.jsonl.zst"][:-5], "cut short"),
        ("a.parquet", _parquet(*ROWS, {"text": None}), "row 4: 'text' is null"),
        ("a.parquet", _parquet({"body": "b"}), r"row 1: has no column 'text', only \['body"),
        ("a.parquet", FILES["a.parquet"][:-9], "cut short"),
        ("a.parquet", "version https://git-lfs", "no Parquet file"),
        ("a.txt", b"a\nb\0", "line 2: holds a NUL"),
        ("a.txt", "a\nb\né".encode("cp1252"), "line 3: not utf-8 text"),
        ("a.tsv", "a\tb\n", "line 1: has no column 'text'"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: has 3 columns"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: .* quotes do not match"),
        ("a.tmx", "<tmx/>", "none of these"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_fault_is_named_with_its_place(monkeypatch, name, content, message):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 100_000)
    _save({name: content})
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        texts(name)


def test_an_empty_folder_is_refused():
    _save({"d/.keep": ""})
    with pytest.raises(UserError, match="folder d holds no files"):
        texts("d")


def test_another_column_and_a_row_longer_than_a_line_may_be():
    _save({"a.jsonl": _jsonl({"text": "no", "Body": (long := "word " * 220_000)})})
    assert texts("a.jsonl", target_column="body") == [long]


def test_a_long_line_streams():
    _save({"a.txt": "word " * 4_000_000})
    tracemalloc.start()
    sizes = [len(piece) for document in open_documents("a.txt", DATA) for piece in document]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sum(sizes), max(sizes) <= 2**18, peak < 5e6) == (20_000_000, True, True)


@given(st.lists(st.text("ab \r\n", min_size=1, max_size=12)))
def test_pieces_do_not_depend_on_where_reads_end(chunks):
    text = "".join(chunks).replace("\r\n", "\n")
    with mock.patch.object(documents, "PIECE_CHARACTERS", 5):
        pieces = list(documents._pieces(documents._without_crlf(chunks)))
        assert pieces == list(documents._pieces([text]))
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= 5 for piece in pieces)


@pytest.mark.parametrize(
    "text", [CODE * 5, "東京は雨。\n\n大阪は晴れ。\n" * 20], ids=["code", "no spaces"]
)
def test_the_pieces_split_into_the_words_of_the_whole(monkeypatch, text):
    """By the rule of byte-level BPE: a word takes the one space before it."""
    words = re.compile(r" ?\w+| ?[^\s\w]+|\s+(?!\S)|\s+").findall
    _save({"a.txt": text})
    for size in range(30, 60):
        monkeypatch.setattr(documents, "PIECE_CHARACTERS", size)
        (document,) = open_documents("a.txt", DATA)
        assert [word for piece in document for word in words(piece)] == words(text)


@pytest.mark.parametrize(
    ("corpus", "data", "verdict"),
    [
        *((name, {}, True) for name in ("", "absent.txt", "indented.c", "web.jsonl")),
        *((name, {}, False) for name in ("copy:train", "multi30k:val", "absent.tsv", "a.de,a.en")),
        *((name, {}, False) for name in ("tables", "pairs.jsonl", "tabs.txt+absent.csv")),
        *((name, {}, None) for name in ("tabs.txt", "bars.txt", "absent.jsonl")),
        ("indented.c+tabs.txt", {}, None),
        *((f"{header}.csv", {}, True) for header in ("text", "id text note", "title content")),
        ("text summary.csv", {}, None),
        ("source text.csv", {"target_column": "text"}, False),
        ("tabs.txt", {"source_column": "1"}, False),
        ("web.jsonl", {"source_column": "source"}, False),
        ("web.jsonl", {"target_column": "title"}, True),
        ("pairs.jsonl", {"target_column": "en"}, None),
    ],
)
def test_documents_or_pairs(corpus, data, verdict):
    _save({"indented.c": "\tint a;\n\tint b;\n", "tables/a.csv": "a,x\n"})
    _save({"tabs.txt": "Title\n" + "a\tx\n" * 9, "bars.txt": "a ||| x\n"})
    _save({"web.jsonl": _jsonl({"source": "wiki", "title": "A", "text": "a"})})
    for header in ("text", "id text note", "title content", "text summary", "source text"):
        _save({f"{header}.csv": f"{header}\n{re.sub('[a-z]+', '7', header)}\n".replace(" ", ",")})
    _save({"pairs.jsonl": _jsonl({"de": "a", "en": "x"})})
    assert holds_documents(corpus, override(DATA, data)) is verdict
