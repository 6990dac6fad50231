"""Turns the string that names a corpus into its pairs or its documents.

A comma joins the files of one part side by side, and a plus joins parts end to end:
`a.de,a.en+b.tsv`. A pattern such as `shard-*.tsv`, or a folder, stands for one part for each file.
In a folder, the files' names tell which of them are train, dev and test.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.config.layers import override
from attnlab.data.builtin import built_in_names, built_in_pairs, cmudict_file
from attnlab.data.folders import (
    EVERY_FILE,
    TEST_FILES,
    TRAIN_FILES,
    FolderPart,
    in_order,
    without_metadata,
)
from attnlab.data.pairs import Continued, Pair, fingerprint, joined
from attnlab.data.readers.books import book_paragraphs
from attnlab.data.readers.documents import (
    Document,
    files_hold_documents,
    read_documents,
    rows_are_documents,
)
from attnlab.data.readers.formats import DELIMITED_SUFFIXES, RECORD_SUFFIXES, Records, format_of
from attnlab.data.readers.markup import TEST_SET_SUFFIXES, read_sources, read_test_set
from attnlab.data.readers.tables import (
    NOT_LINES,
    TABLE_SUFFIXES,
    Table,
    holds_columns,
    open_table,
    require_rereadable,
)
from attnlab.data.readers.text import (
    format_suffix,
    open_binary,
    read_lines,
    require_downloaded,
    require_file_encoding,
    warn_of_lost_letters,
)
from attnlab.errors import UserError, did_you_mean
from attnlab.runtime.storage import is_remote, locate

log = logging.getLogger(__name__)

MAX_SCORED_PAIRS = 1_000_000  # dev and test sets are held in memory
SIDES = ("source", "target")
_SPLITS = ("train", "dev", "test")
_SAMPLED_FILES = 20  # how many files are looked at to tell pairs from documents
_TFDS = ("tfds", "multi30k")
_ID_AND_TEXT = re.compile(r"([^\s\d]*+\d\S*)\t[^\t]*")
_MOST_MARKS_IN_A_NAME, _MOST_IN_A_BUCKET = 40, 8  # commas and pluses; each costs a look-up


@dataclasses.dataclass
class Corpus:
    """Every pair, blank ones too, or the pieces of every document.

    Each iteration reads them anew, and holds none of them.
    """

    name: str
    read: Callable[[], Iterator[Pair]]
    labels: tuple[str, ...] = ()  # a table's, for the source and the target
    _checked: bool = False

    def __iter__(self) -> Iterator[Pair]:
        pairs = self.read()
        head = list(itertools.islice(pairs, 1 if self._checked else 1000))
        if not self._checked:
            warn_of_lost_letters(self.name, [" ".join(pair) for pair in head])
            self._checked = True
        if not head:
            raise UserError(
                f"The corpus {self.name} holds no text. Check that it is the right one."
            )
        return itertools.chain(head, pairs)

    def check(self) -> int | None:
        """Finds faults, such as unequal files, before a pair is used. Returns the number of pairs.

        Pipes can be read only once, and give None.
        """
        piped = any(path.exists() and not path.is_file() for path in corpus_files(self.name))
        return None if piped else sum(1 for _ in self)

    def load(self) -> list[Pair]:
        pairs = list(itertools.islice(joined(self), MAX_SCORED_PAIRS + 1))
        _require_scorable(self.name, len(pairs))
        return pairs


def split_corpora(data: ConfigDict, in_buckets: bool = True) -> dict[str, tuple[str, FolderPart]]:
    """Maps each split that is not held out to its corpus and the part of its folders to read.

    If `data.dev` or `data.test` is empty, files named for that split in train's folders serve.
    """
    corpora = {}
    for split in _SPLITS:
        named_files = FolderPart(split, only_named=True)
        if data[split] or split == "train":
            corpora[split] = data[split], _part_to_read(FolderPart(split), data)
        elif not data.legacy_reading and _parts(data.train, named_files, in_buckets):
            corpora[split] = data.train, named_files
    return corpora


def _part_to_read(part: FolderPart, data: ConfigDict) -> FolderPart:
    return EVERY_FILE if data.legacy_reading else part


def _parts_to_read(corpus: str, data: ConfigDict, part: FolderPart) -> list[list[Path]]:
    """Returns the files of each part of the corpus, after the checks that every format needs."""
    parts = _parts(corpus, _part_to_read(part, data))
    if not data.legacy_reading:
        for path in itertools.chain(*parts):
            require_downloaded(path, is_shard=len(parts) > 1)
            require_file_encoding(path, data.encoding)
    return parts


def _note_chosen_files(corpus: str, data: ConfigDict, part: FolderPart) -> None:
    chosen, every_file = corpus_files(corpus, _part_to_read(part, data)), corpus_files(corpus)
    if len(chosen) < len(every_file):
        names = ", ".join(path.name for path in chosen[:3])
        if len(chosen) > 3:
            names += ", ..."
        log.info(
            "%s: by their names, %s reads %d of its %d files: %s.",
            *(corpus, part.split, len(chosen), len(every_file), names),
        )


def open_corpus(
    corpus: str, data: ConfigDict, part: FolderPart = TEST_FILES, *, keep_every_row: bool = False
) -> Corpus:
    """Opens a corpus for reading. `data` is the config's section of that name.

    With `keep_every_row`, each row or document of the input gives exactly one row, even if it is
    empty. A command that writes an output for each input needs that.
    """
    _note_chosen_files(corpus, data, part)
    if data.running_text:
        rows = _whole_documents if keep_every_row else _document_rows
        sources = _document_sources(corpus, data, part)
        return Corpus(corpus, lambda: rows(read_documents(corpus, sources, data), data), (), True)
    table = _open(corpus, data, part, keep_every_row)

    def read() -> Iterator[Pair]:
        for row in table.rows():
            if len(row) > 2:
                raise UserError(
                    f"{corpus} has {len(row) - 1} references for a source, which only `attnlab "
                    f"evaluate --corpus` reads. Give one, or list each as a corpus of its own: "
                    f"s.en,r1.fr+s.en,r2.fr. In SGML or XML, data.target_column names a translator."
                )
            yield Pair(*row)

    return Corpus(corpus, read, table.labels)


def for_other_files(data: ConfigDict) -> ConfigDict:
    """Returns a run's `data` section without the settings that describe its training files."""
    return override(
        data, {"encoding": "utf-8", "sheet": "", "separator": "", "legacy_reading": False}
    )


def read_references(corpus: str, data: ConfigDict) -> list[tuple[str, list[str]]]:
    """Returns each source with its references, whose number may vary in SGML and XML."""
    _note_chosen_files(corpus, data, TEST_FILES)
    rows = list(itertools.islice(_open(corpus, data, TEST_FILES).rows(), MAX_SCORED_PAIRS + 1))
    _require_scorable(corpus, len(rows))
    warn_of_lost_letters(corpus, [" ".join(row) for row in rows[:1000]])
    return [(source, references) for source, *references in rows]


def _require_scorable(corpus: str, count: int) -> None:
    if not count:
        raise UserError(f"The corpus {corpus} holds no text. Check that it is the right one.")
    if count > MAX_SCORED_PAIRS:
        raise UserError(
            f"{corpus} has more than {MAX_SCORED_PAIRS:,} rows, the limit for a dev or test set. "
            f"Use a part of it."
        )


def _open(corpus: str, data: ConfigDict, part: FolderPart, keep_every_row: bool = False) -> Table:
    """Opens a corpus of pairs as a table, whose rows are a source and its references."""
    scheme, split = _scheme(corpus)
    if "+" in corpus and any(
        _is_named(name.strip()) for name in corpus.split("+")[scheme in _TFDS :]
    ):
        raise UserError(f"{corpus}: a plus joins only files. A named corpus must stand alone.")
    if scheme in _TFDS:
        from attnlab.data.readers.tfds import open_tfds  # slow to import

        return open_tfds(corpus, data, SIDES)
    if _is_named(corpus):
        pairs = built_in_pairs(scheme, split)
        return Table(lambda: map(list, pairs))
    parts = _parts_to_read(corpus, data, part)
    if not parts or (scheme and len(parts[0]) == 1 and not parts[0][0].exists()):
        known = [*built_in_names(), *_TFDS]
        raise UserError(
            f"{corpus} is neither a file nor a named corpus.{did_you_mean(scheme, known)} The "
            f"names are {', '.join(known)}."
        )
    tables = [_open_part(paths, data, keep_every_row) for paths in parts]
    orders = {tuple(map(str.casefold, table.labels)) for table in tables}
    if turned := sorted(
        order for order in orders if order != order[::-1] and order[::-1] in orders
    ):
        raise UserError(
            f"Some tables in {corpus} have the columns {list(turned[0])}, and some have them the "
            f"other way round. Set data.source_column and data.target_column to their names."
        )
    labels = next((table.labels for table in tables if table.labels), ())
    return Table(lambda: (row for table in tables for row in table.rows()), labels)


def _open_part(paths: list[Path], data: ConfigDict, keep_every_row: bool) -> Table:
    plain = [path for path in paths if format_suffix(path) not in TEST_SET_SUFFIXES]
    if not plain:
        return Table(read_test_set(paths, data, keep_every_row).__iter__)
    if len(paths) == 1:
        return open_table(paths[0], data, SIDES, keep_every_row)
    if plain == paths and _start_with_ids(paths, data):
        return Table(lambda: _without_ids(paths, _read_aligned(paths, data)))
    # One side alone may hold tabs, such as a source with its features.
    tables = [path for path in plain if holds_columns(path, data.encoding)]
    if len(tables) == len(paths) or any(format_suffix(path) in TABLE_SUFFIXES for path in tables):
        raise UserError(
            f"{tables[0]} is a table, but a comma joins the line-aligned files SOURCE,TARGET. To "
            f"read several corpora as one, join them with a plus: {'+'.join(map(str, paths))}. If "
            f"each line is one sentence, name the files .txt and remove their tabs."
        )
    if paths[0].resolve() == paths[1].resolve():
        log.warning("%s is both the source and the target.", paths[0])
    return Table(partial(_read_aligned, paths, data))


def _start_with_ids(paths: list[Path], data: ConfigDict) -> bool:
    """Whether lines are an id, a tab and a sentence, and all files start with the same id."""
    if not all(path.is_file() and format_suffix(path) not in NOT_LINES for path in paths):
        return False
    firsts = [next(filter(str.strip, read_lines(path, data.encoding)), "") for path in paths]
    ids = {match and match[1] for match in map(_ID_AND_TEXT.fullmatch, firsts)}
    return len(ids) == 1 and None not in ids


def _without_ids(paths: list[Path], rows: Iterator[list[str]]) -> Iterator[list[str]]:
    for number, row in enumerate(rows, start=1):
        ids, _, texts = zip(*(line.partition("\t") for line in row), strict=True)
        if len(set(ids)) > 1:
            shown = ", ".join(
                f"{line_id[:40]!r} in {path}" for line_id, path in zip(ids, paths, strict=True)
            )
            raise UserError(f"Line {number} starts with {shown}. Give a pair's lines the same id.")
        yield [text.strip() for text in texts]


def _read_aligned(paths: list[Path], data: ConfigDict) -> Iterator[list[str]]:
    """Yields the lines of line-aligned files side by side. Blank lines at the end are dropped."""
    files = [
        read_sources(path, data)
        if format_suffix(path) in TEST_SET_SUFFIXES
        else read_lines(path, data.encoding)
        for path in paths
    ]
    absent, total, blanks, unequal = [0] * len(paths), 0, 0, False
    for lines in itertools.zip_longest(*files):
        row, total = [(line or "").strip() for line in lines], total + 1
        if None in lines:
            absent = [count + (line is None) for count, line in zip(absent, lines, strict=True)]
            unequal |= any(row)
        elif any(row):
            yield from itertools.repeat([""] * len(paths), blanks)
            yield row
            blanks = 0
        else:
            blanks += 1
    if unequal:
        other = max(range(len(paths)), key=lambda at: abs(absent[at] - absent[0]))
        raise UserError(
            f"{paths[0]} has {total - absent[0]} lines but {paths[other]} has "
            f"{total - absent[other]}. Line-aligned files need one line for each pair in each."
        )


def _whole_documents(documents: Iterable[Document], data: ConfigDict) -> Iterator[Pair]:
    for pieces in documents:
        text = "".join(pieces)
        yield Pair("", "\n".join(book_paragraphs(text)) if data.paragraphs else text)


def _document_rows(documents: Iterable[Document], data: ConfigDict) -> Iterator[Pair]:
    """Yields the documents in pieces, or under `data.paragraphs` as paragraphs."""
    for pieces in documents:
        if data.paragraphs:
            yield from (Pair("", text) for text in book_paragraphs("".join(pieces)))
        else:
            yield from ((Continued if at else Pair)("", text) for at, text in enumerate(pieces))


def _document_sources(corpus: str, data: ConfigDict, part: FolderPart) -> Sequence[Path | Records]:
    if _scheme(corpus)[0] in _TFDS:
        from attnlab.data.readers.tfds import tfds_records  # slow to import

        return [tfds_records(corpus, data)[0]]
    if _names_pairs(corpus, data):
        raise UserError(
            f"A language model reads text files, folders of them, or rows of JSONL, CSV, Parquet "
            f"or TFDS, and {corpus} is none of these. Save the text in one of those forms, and "
            f"join several with a plus: a.txt+b.txt."
        )
    return [path for (path,) in _parts_to_read(corpus, data, part)]


def holds_documents(corpus: str, data: ConfigDict) -> bool | None:
    """Returns True for a corpus of documents, False for pairs, and None if it is unclear.

    It looks at the start of the corpus, in a bucket too. A missing file is judged by its name.
    """
    if _scheme(corpus)[0] == "tfds":
        from attnlab.data.readers.tfds import prepared_files, tfds_records  # slow to import

        prepared = prepared_files(corpus, data)
        is_there = prepared and all(path.exists() for path in prepared)
        return rows_are_documents(tfds_records(corpus, data)[0] if is_there else None, data)
    if _names_pairs(corpus, data):
        return False
    files = corpus_files(corpus, _part_to_read(TRAIN_FILES, data))[:_SAMPLED_FILES]
    for path in () if data.legacy_reading else files:
        require_downloaded(path, is_shard=len(files) > 1)
    return files_hold_documents(files, data)


def _names_pairs(corpus: str, data: ConfigDict) -> bool:
    """Whether the names alone show pairs. Among a folder's other files, a pom.xml is text."""
    may_hold_documents = {*RECORD_SUFFIXES, *(() if data.legacy_reading else DELIMITED_SUFFIXES)}
    tables = set(TABLE_SUFFIXES) - may_hold_documents

    def holds_only_tables(path: Path) -> bool:
        files = EVERY_FILE.files(path)
        files = files if data.legacy_reading else without_metadata(files) or files
        return all(format_suffix(file) in tables for file in files)

    return _is_named(corpus) or any(
        len(paths) > 1 or holds_only_tables(paths[0]) for paths in _parts(corpus, None)
    )


def is_plain_text(corpus: str) -> bool:
    """Whether the corpus is text files, judging by their names. No bucket is contacted."""
    parts = _parts(corpus, in_buckets=False)
    return bool(parts) and all(
        len(paths) == 1 and format_suffix(paths[0]) not in TABLE_SUFFIXES for paths in parts
    )


def text_lines(corpus: str, data: ConfigDict) -> Iterator[str] | None:
    """Yields each line of a corpus of text files unchanged. Returns None if a file is a table."""
    parts = _parts(corpus, TEST_FILES)
    if not parts or any(
        len(paths) > 1 or format_of(paths[0], data, trust_name=True) in TABLE_SUFFIXES
        for paths in parts
    ):
        return None
    _note_chosen_files(corpus, data, TEST_FILES)
    for (path,) in parts:
        require_downloaded(path, is_shard=len(parts) > 1)
        require_file_encoding(path, data.encoding)
    return (line for (path,) in parts for line in read_lines(path, data.encoding, verbatim=True))


def prepare_data_sets(data: ConfigDict) -> None:
    """Prepares the `tfds:` corpora. It may import TensorFlow, so training must not call it."""
    for corpus in (data.train, data.dev, data.test):
        if _scheme(corpus or "")[0] == "tfds":
            from attnlab.data.readers.tfds import prepare_tfds

            prepare_tfds(corpus, data)


# The corpus string


def corpus_files(corpus: str, part: FolderPart = EVERY_FILE) -> list[Path]:
    """Lists a corpus's files, with patterns and folders expanded. A named corpus has none."""
    return [path for paths in _parts(corpus, part) for path in paths]


def map_corpus_files(
    corpus: str, rename: Callable[[str], str], part: FolderPart = EVERY_FILE
) -> str:
    """Returns the corpus string with each local file renamed, in the order of `corpus_files`.

    Local patterns and folders are expanded. Names in a bucket stay, and no bucket is contacted.
    """
    parts = _parts(corpus, part, in_buckets=False)
    names = [[str(p) if is_remote(p) else rename(str(p)) for p in paths] for paths in parts]
    return "+".join(map(",".join, names)) or corpus


def corpus_stamp(corpus: str, data: ConfigDict) -> str | None:
    """Returns a hash of the corpus's bytes, without parsing them, or None if a file is missing."""
    scheme, parts = _scheme(corpus)[0], _parts(corpus)
    paths = (
        [cmudict_file()]
        if scheme == "cmudict"
        else [path for part_files in parts for path in part_files]
    )
    if scheme in _TFDS:
        from attnlab.data.readers.tfds import prepared_files

        paths = prepared_files(corpus, data)
    built_in = _is_named(corpus) and scheme not in _TFDS
    if not built_in and not (paths and all(path.exists() for path in paths)):
        return None
    digest = hashlib.sha256(corpus.encode() if scheme else b"")
    if built_in and not paths:  # a plugin's task may have been edited
        digest.update(fingerprint(open_corpus(corpus, data)).encode())
    if len(parts) > 1:  # a+b is not a,b
        digest.update(str(list(map(len, parts))).encode())
    if not data.legacy_reading:  # a folder's file that is renamed may change its split
        digest.update(_folder_layout(corpus).encode())
    for path in paths:
        require_rereadable(path)
        with open_binary(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _folder_layout(corpus: str) -> str:
    """Says which files of the corpus's folders are in which split. Blank if no name gives one."""
    named = [set(corpus_files(corpus, FolderPart(split, only_named=True))) for split in _SPLITS]
    if not any(named):
        return ""
    return str([[path in files for files in named] for path in corpus_files(corpus)])


def _scheme(corpus: str) -> tuple[str, str]:
    """Splits a name such as cmudict:dev at its colon. For files, both parts are blank."""
    name, colon, rest = corpus.partition(":")
    sized = name.partition("/")[0] in built_in_names() and "," not in name
    named = name in (*built_in_names(), *_TFDS) or (
        colon and (sized or name.isidentifier()) and rest[:2] != "//"
    )
    return (name, rest) if named and not Path(corpus).is_file() else ("", "")


def _is_named(corpus: str) -> bool:
    return _scheme(corpus)[0].partition("/")[0] in (*built_in_names(), *_TFDS)


def _parts(
    corpus: str,
    part: FolderPart | None = EVERY_FILE,
    in_buckets: bool = True,
) -> list[list[Path]]:
    """Lists the files of each part. If a name holds a comma or a plus, the longest name wins.

    A folder stands for its files of `part`, or for itself if that is None.
    """
    if _is_named(corpus):
        return []
    pieces = re.split("([,+])", corpus)  # names at even places, and marks between them
    parts: list[list[list[Path]]] = []  # for each part, for each side, the files that match
    start, absent = 0, ""
    while start < len(pieces):
        mark, matches = pieces[start - 1] if start else "+", []
        most = _MOST_IN_A_BUCKET if is_remote(pieces[start].strip()) else _MOST_MARKS_IN_A_NAME
        for end in range(min(len(pieces), start + 1 + 2 * most), start, -2):
            name = "".join(pieces[start:end]).strip()
            if name and (in_buckets or not is_remote(name)) and (matches := _matches(name)):
                break
        if absent and mark == "+" and not matches and not is_remote(name):
            absent = f"{absent}+{name}"  # an absent c++.tsv is reported by its whole name
            parts[-1][-1] = [locate(absent)]
        elif name:
            absent = "" if matches else name
            if mark == "+" or not parts:
                parts.append([])
            parts[-1].append(matches or [locate(name)])
        start = end + 1

    def side_files(paths: list[Path]) -> list[Path]:
        if part is None:
            return paths
        if not in_buckets and is_remote(paths[0]):
            return [] if part.only_named else paths
        return [file for path in paths for file in part.files(path)]

    files = [list(map(side_files, sides)) for sides in parts]
    return [paths for sides in files if all(sides) for paths in _side_by_side(sides)]


def _matches(name: str) -> list[Path]:
    """Returns the file or folder of that name, or else the files that match it as a pattern."""
    matches = []
    with contextlib.suppress(OSError, ValueError):  # too long for a name, or no valid pattern
        if locate(name).exists():
            return [locate(name)]
        # A folder that exists is no pattern, even if it is named lr[3e-4].
        starts = [wildcard.start() for wildcard in re.finditer(r"[^/]*[*?[][^/]*", name)]
        if inside := [at for at in starts if locate(name[:at] or ".").is_dir()]:
            folder, pattern = name[: inside[-1]] or ".", name[inside[-1] :]
            for path in locate(folder).glob(pattern):
                hidden = {part for part in path.parts if part[0] == "."} - {*locate(name).parts}
                matches += [path] if not hidden and path.is_file() else []
    return in_order(matches)


def _side_by_side(sides: list[list[Path]]) -> list[list[Path]]:
    """Pairs the matches of `*.de,*.en`, whose names must vary in the same way on each side."""
    if absent := [
        paths[0] for paths in sides if max(map(len, sides)) > 1 and not paths[0].exists()
    ]:
        raise UserError(f"There is no file {absent[0]}. Check the path.")
    if len({_variations(paths) for paths in sides}) > 1:
        shown = " against ".join(str([path.name for path in paths[:10]]) for paths in sides)
        raise UserError(
            f"The patterns match files that do not pair up: {shown}. Add what is missing, or list "
            f"the files as a.de,a.en+b.de,b.en."
        )
    return [list(paths) for paths in zip(*sides, strict=True)]


def _variations(paths: list[Path]) -> tuple[str, ...]:
    """Returns the files' names without the prefix and the suffix that all of them share."""
    names = list(map(str, paths))
    for _ in range(2):
        shared = len(os.path.commonprefix(names))  # noqa: RUF071 (by character, on purpose)
        names = [name[shared:][::-1] for name in names]
    return tuple(names)
