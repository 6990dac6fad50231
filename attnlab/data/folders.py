"""Which files of a folder belong to train, dev and test, going by their names.

The names are those that Hugging Face's `datasets` library knows. These are all test files:
`data/test-00000-of-00001.parquet`, `test/a.txt` and `wiki.test.tokens`.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from attnlab.data.readers.text import is_source_code
from attnlab.errors import UserError
from attnlab.runtime.storage import visible_files

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9]")
_HUB_SHARD = re.compile(r".+-\d{5}-of-\d{5}.*")
# Files that describe a data set, or that the tool which packed it left behind.
_METADATA = re.compile(
    r"(readme|licen[cs]e|copying|citation)(\.(md|txt|rst|cff|bib))?|_success|metadata\.csv"
    r"|(config|state|dataset_infos?|dataset_dict)\.json|(md5|sha256)sums(\.txt)?",
    re.IGNORECASE,
)


class FolderPart(NamedTuple):
    """Which files to read, where a corpus names a folder."""

    split: str | None  # "train", "dev" or "test"; None stands for every file
    only_named: bool = False  # whether to read nothing but the files that are named for the split

    def files(self, path: Path) -> list[Path]:
        """Returns the chosen files of a folder. A file stands for itself."""
        if not path.is_dir():
            return [] if self.only_named else [path]
        if not (files := in_order(visible_files(path))):
            raise UserError(f"The folder {path} holds no files. Check the path.")
        if self.split is None:
            return files
        if 2 * sum(map(is_source_code, files)) > len(files):  # train.py and tests/ are no splits
            return [] if self.only_named else files
        split_of = {
            file: _split_in_name(file.parts[len(path.parts) :]) for file in without_metadata(files)
        }
        if self.only_named:
            return _files_named(self.split, split_of)
        is_train = self.split == "train"
        chosen = _training_files(split_of) if is_train else _scored_files(self.split, split_of)
        if not chosen:
            raise UserError(
                f"Going by their names, none of the files in {path} is for {self.split}. To read "
                f"all of them, give the pattern '{path}/**/*'."
            )
        return chosen


EVERY_FILE, TRAIN_FILES, TEST_FILES = FolderPart(None), FolderPart("train"), FolderPart("test")


def without_metadata(files: Iterable[Path]) -> list[Path]:
    return [
        path
        for path in files
        if not _METADATA.fullmatch(path.name) and "__MACOSX" not in path.parts
    ]


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts paths by name, with 2 before 10."""
    return sorted(paths, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)), str(p)))


def _training_files(split_of: dict[Path, str]) -> list[Path]:
    """Picks the training files. Beside train.txt and test.txt, a vocab.txt is not one of them."""
    if _is_split_by_name(split_of):
        return _files_named("train", split_of)
    return [path for path, split in split_of.items() if split in ("train", "")]


def _scored_files(split: str, split_of: dict[Path, str]) -> list[Path]:
    """Picks a data set's dev or test files, or all the files of a folder that is no data set."""
    if not _is_split_by_name(split_of) or set(split_of.values()) <= {"train", ""}:
        return list(split_of)
    dev_files = _files_named("dev", split_of)  # many data sets publish no test set
    return dev_files if split == "dev" else _files_named("test", split_of) or dev_files


def _is_split_by_name(split_of: dict[Path, str]) -> bool:
    """Whether the folder is a data set. One book named the-train-robbery.txt does not make one."""
    training_files = _files_named("train", split_of)
    most_are_named = 2 * len(_files_named("", split_of)) < len(split_of)
    return any(most_are_named or _HUB_SHARD.fullmatch(path.name) for path in training_files)


def _files_named(split: str, split_of: dict[Path, str]) -> list[Path]:
    return [path for path in split_of if split_of[path] == split]


def _split_in_name(path_parts: Sequence[str]) -> str:
    """Returns the split that a file's subfolders name, else the one in its own name, else ""."""
    for part in path_parts:
        named = {_SPLIT_OF_WORD.get(word) for word in _BETWEEN_WORDS.split(part.lower())}
        # A name such as train_and_dev.txt counts as dev, so that no dev text is trained on.
        for split in ("test", "dev", "train"):
            if split in named:
                return split
    return ""
