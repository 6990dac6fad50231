"""Corpora of several files: lists, patterns and several references."""

from pathlib import Path

import pytest

from attnlab.data.corpora import (
    corpus_files,
    corpus_stamp,
    map_corpus_files,
    read_references,
)
from attnlab.errors import UserError
from attnlab.runtime.storage import locate, write_atomically
from tests.support import config_of, read

FILES = {
    "a.tsv": "a\tx\n",
    "b.tsv": "source\ttarget\nb\ty\n",
    "a.txt": "a ||| x\n",
    "b.txt": "b\ty\n",
    "a.csv": "de,en\na,x\n",
    "turned.csv": "en,de\ny,b\n",
    "a.jsonl": '{"de": "a", "en": "x"}\n',
    "b.jsonl": '{"de": "b", "en": "y"}\n',
    "part-2.de": "a\n",
    "part-2.en": "x\n",
    "part-10.de": "b\n",
    "part-10.en": "y\n",
    "other-2.en": "x\n",
    "other-3.en": "y\n",
    "sort/1.tsv": "a\tx\n",
    "sort/2.tsv": "b\ty\n",
    "sort/._1.tsv": "\0",
    "c++, v[2].de": "a\nb\n",
    "c++, v[2].en": "x\ny\n",
    "one column.tsv": "a\nb\n",
    "one column.csv": "x\ny\n",
    "second.en": "X\nY\n",
}
BOTH = [("a", "x"), ("b", "y")]
DATA = config_of().data


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        write_atomically(Path(name), content)


@pytest.mark.parametrize(
    "corpus",
    [
        "a.tsv+b.tsv",
        "a.txt + b.jsonl",
        "[ab].tsv",
        "sort/*.tsv",
        "s*/?.tsv",
        "part-2.de,part-2.en+part-10.de, part-10.en",
        "part-*.de,part-*.en",
        "part-2.de,part-2.en+b.tsv",
        "c++, v[2].de,c++, v[2].en",
        "one column.tsv,one column.csv",
    ],
)
def test_several_files_are_one_corpus(corpus):
    assert read(corpus) == BOTH
    assert read_references(corpus, DATA) == [("a", ["x"]), ("b", ["y"])]


@pytest.mark.parametrize("name", ["a.tsv+b.tsv", "a.tsv,b.tsv", "*.tsv"])
def test_a_file_of_that_very_name_wins(name):
    Path(name).write_text("c\tz\n")
    assert read(name) == [("c", "z")]


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("a.tsv,b.tsv", r"with a plus: a\.tsv\+b\.tsv"),
        ("a.tsv,b.tsv,a.csv", r"a\.tsv\+b\.tsv\+a\.csv"),
        ("a.jsonl,b.jsonl", r"a\.jsonl\+b\.jsonl"),
        ("a.txt,b.txt", r"a\.txt\+b\.txt"),
        ("a.csv,part-2.en", "a.csv is a table"),
        ("a.csv+turned.csv", "other way round"),
        ("a.tsv+absent.tsv", "no file absent.tsv"),
        ("c++/absent.tsv", r"no file c\+\+/absent.tsv"),
        ("absent-*.tsv", r"no file absent-\*"),
        ("part-*.de,absent-*.en", r"no file absent-\*"),
        ("part-*.de,other-*.en", "do not pair up"),
        ("part-*.de,second.en", "do not pair up"),
        ("a.tsv+copy:train", "only files"),
        ("copy:train+a.tsv", "only files"),
        ("copi:train", "Did you mean copy"),
        ("part-2.de,part-2.en,other-3.en", "2 references.*evaluate"),
    ],
)
def test_mistakes(corpus, message):
    with pytest.raises(UserError, match=message):
        read(corpus)


def test_several_references():
    corpus = "one column.tsv,one column.csv,second.en"
    assert read_references(corpus, DATA) == [("a", ["x", "X"]), ("b", ["y", "Y"])]
    with pytest.raises(UserError, match=r"part-2\.de has 1 lines but second\.en has 2"):
        read_references("part-2.de,part-2.en,second.en", DATA)


def test_books_from_several_files():
    rows = read("part-*.de+second.en", running_text=True, paragraphs=True)
    assert [text for _, text in rows] == ["a", "b", "X", "Y"]


def test_a_pattern_in_a_bucket(bucket):
    for name in ("a.tsv", "b.tsv"):
        write_atomically(locate(f"{bucket}/data/{name}"), FILES[name])
    assert read(f"{bucket}/data/*.tsv+{bucket}/data/a.tsv+b.tsv") == 2 * BOTH


def test_stamps_follow_the_bytes_and_how_the_files_are_joined():
    stamp = corpus_stamp("sort/*.tsv", DATA)
    assert stamp == corpus_stamp("sort/1.tsv+sort/2.tsv", DATA)
    assert stamp != corpus_stamp("sort/1.tsv,sort/2.tsv", DATA)
    Path("sort/3.tsv").write_text("c\tz\n")
    assert stamp != corpus_stamp("sort/*.tsv", DATA)
    assert corpus_stamp("a.tsv+absent.tsv", DATA) is None
    assert corpus_stamp("part-2.de,part-2.en", DATA).startswith(
        "cb128f66ebe23422"
    )  # workdirs store it


def test_a_generated_task_with_a_size_names_no_file():
    assert corpus_files("reverse/1-40:train") == []
    assert corpus_stamp("reverse/1-40:train", DATA) != corpus_stamp("reverse/1-9:train", DATA)


def test_mapping_keeps_the_structure_and_leaves_buckets_alone():
    moved = map_corpus_files("part-*.de,part-*.en+gs://forbidden/c++/*.tsv+a.tsv", "vm/{}".format)
    assert moved == (
        "vm/part-2.de,vm/part-2.en+vm/part-10.de,vm/part-10.en+gs://forbidden/c++/*.tsv+vm/a.tsv"
    )
    assert map_corpus_files("copy:train", str.upper) == "copy:train"
