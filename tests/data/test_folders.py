"""In a folder, the files' names give the splits."""

from pathlib import Path

import pytest

from attnlab.config.layers import override
from attnlab.data.corpora import corpus_files, corpus_stamp, split_corpora
from attnlab.data.folders import TEST_FILES
from attnlab.errors import UserError
from attnlab.runtime.storage import locate, write_atomically
from tests.support import config_of

DATA = config_of().data
SHARD = "-00000-of-00001.parquet"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _make(names, folder="d"):
    for name in names.split():
        write_atomically(locate(f"{folder}/{name}"), name)


def _names(paths):
    return " ".join(path.read_text() for path in paths)


def _splits(**data):
    corpora = split_corpora(override(DATA, {"train": "d"} | data))
    return {split: _names(corpus_files(*corpus)) for split, corpus in corpora.items()}


@pytest.mark.parametrize(
    ("train", "dev", "test", "unread"),
    [
        (f"data/train{SHARD}", f"data/validation{SHARD}", f"data/test{SHARD}", "README.md"),
        (f"data/train{SHARD}", "", "", f"README.md a.txt b.txt data/unsupervised{SHARD}"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens", "LICENSE vocab.txt"),
        ("train/a.txt train/test.txt", "dev2/a.txt", "test_set/a.txt", "dataset_info.json"),
        ("Train.csv", "", "my-EVAL.csv", "readme.txt _SUCCESS __MACOSX/a.csv"),
        ("0.jsonl 1.jsonl 2.jsonl", "", "test.jsonl", "README.md"),
        ("contest.txt devil.txt latest.txt the-train-robbery.txt", "", "", ""),
        ("README.md model.py tests/test_model.py train.py", "", "", ""),
    ],
    ids=["hub", "other split", "wikitext", "subfolders", "case", "shards", "books", "code"],
)
def test_the_names_give_the_splits(train, dev, test, unread):
    _make(f"{train} {dev} {test} {unread}")
    wanted = {"train": train, "dev": dev, "test": test}
    assert _splits() == {split: names for split, names in wanted.items() if names}


def test_a_folder_in_a_bucket_is_split_alike(bucket):
    _make("README.md test.txt train.txt", f"{bucket}/test_runs/d")
    assert _splits(train=f"{bucket}/test_runs/d") == {"train": "train.txt", "test": "test.txt"}


def test_a_named_set_takes_precedence_and_a_pattern_reads_every_file():
    _make("dev.txt test.txt train.txt")
    _make("a.txt", "e")
    assert _splits(test="e") == {"train": "train.txt", "dev": "dev.txt", "test": "a.txt"}
    assert _splits(train="d+e/a.txt")["test"] == "test.txt"
    assert _splits(dev="d", test="d") == _splits()
    assert _splits(train="d/**/*") == {"train": "dev.txt test.txt train.txt"}


@pytest.mark.parametrize(
    ("names", "scored"),
    [
        ("README.md dev.txt test.txt train.txt", "test.txt"),
        ("dev.txt train.txt", "dev.txt"),
        ("README.md flores.txt test2016.txt", "flores.txt test2016.txt"),
    ],
)
def test_a_data_set_is_scored_on_its_test_files_and_another_folder_on_all(names, scored):
    _make(names)
    assert _names(corpus_files("d", TEST_FILES)) == scored


def test_a_folder_without_training_files_is_refused():
    _make("README.md test.txt")
    with pytest.raises(UserError, match=r"none of the files in d is for train.*'d/\*\*/\*'"):
        _splits()


def test_renaming_a_file_into_another_split_changes_the_stamp():
    _make("a.txt b.txt")
    stamp = corpus_stamp("d", DATA)
    Path("d/b.txt").rename("d/test.txt")
    assert corpus_stamp("d", DATA) != stamp
