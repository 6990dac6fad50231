"""From the string that names a corpus to its pairs."""

from pathlib import Path

from ml_collections import ConfigDict

from attnlab.data.builtin import BUILT_IN, SPLITS
from attnlab.data.pairs import Pair
from attnlab.data.tables import read_tsv
from attnlab.data.text import read_lines
from attnlab.errors import UserError, did_you_mean

_UNREAD_TABLES = {".csv", ".xlsx", ".xls", ".json", ".jsonl", ".parquet"}


def read_corpus(corpus: str, data: ConfigDict) -> list[Pair]:
    """Every pair, blank ones too. `data` is the config's section of that name."""
    pairs = _read(corpus, data)
    if not any(pair.source or pair.target for pair in pairs):
        raise UserError(f"The corpus {corpus} holds no text.")
    return pairs


def corpus_files(corpus: str) -> list[Path]:
    """The one or two paths in a corpus string. A file's own name may hold a comma."""
    whole = Path(corpus).expanduser()
    if whole.exists() or "," not in corpus:
        return [whole]
    cuts = [
        [Path(corpus[:at].strip()).expanduser(), Path(corpus[at + 1 :].strip()).expanduser()]
        for at, character in enumerate(corpus)
        if character == ","
    ]
    found = [cut for cut in cuts if all(path.exists() for path in cut)]
    if not found and len(cuts) > 1:
        raise UserError(f"{corpus} is neither one file nor two files as SOURCE,TARGET.")
    return (found or cuts)[0]


def _read(corpus: str, data: ConfigDict) -> list[Pair]:
    name, colon, split = corpus.partition(":")
    if name in BUILT_IN and not Path(corpus).is_file():
        if split not in SPLITS:
            raise UserError(f"{corpus} is no corpus. Use {name}:train, {name}:dev or {name}:test.")
        return BUILT_IN[name](split)
    paths = corpus_files(corpus)
    if len(paths) == 2:
        return _read_aligned(paths[0], paths[1], data.encoding)
    if colon and name.isidentifier() and not paths[0].exists():
        raise UserError(
            f"{corpus} is neither a file nor a built-in corpus.{did_you_mean(name, BUILT_IN)} "
            f"Built in are {', '.join(BUILT_IN)}."
        )
    if _UNREAD_TABLES & {suffix.lower() for suffix in paths[0].suffixes[-2:]}:
        raise UserError(f"Cannot read {corpus} in that format. Save it as tab-separated text.")
    return read_tsv(paths[0], data)


def _read_aligned(source: Path, target: Path, encoding: str) -> list[Pair]:
    sides = [[line.strip() for line in read_lines(path, encoding)] for path in (source, target)]
    shared = min(map(len, sides))
    if any(line for lines in sides for line in lines[shared:]):  # spare blank lines do no harm
        raise UserError(
            f"{source} has {len(sides[0])} lines but {target} has {len(sides[1])}. Line-aligned "
            f"files need one line for each pair in both."
        )
    pairs = list(map(Pair, *sides))
    while pairs and pairs[-1] == ("", ""):
        pairs.pop()
    return pairs
