"""A run's dev and test sets, and the training rows that remain when their text is left out."""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from ml_collections import ConfigDict

from attnlab.data.builtin import is_task
from attnlab.data.corpora import Corpus, corpus_files, open_corpus, read_references, split_corpora
from attnlab.data.hold_out import HeldOutText, without_the_end
from attnlab.data.overlap import LeftOut, ScoredText, repeats_the_start
from attnlab.data.pairs import Continued, Pair, joined
from attnlab.data.readers.tables import require_rereadable
from attnlab.data.readers.text import tidy
from attnlab.errors import UserError
from attnlab.runtime.progress import Progress

Splits = dict[str, list[Pair]]


class TrainingRows:
    """Streams the training corpus without the text that is scored, as often as it is asked to.

    The tokenizer and the model both learn from `read` alone, so neither sees a dev or test set.
    Pairs that are held out are still among the rows: `survey` chooses them.
    """

    def __init__(self, data: ConfigDict) -> None:
        for name in ("train", "dev", "test"):
            for path in corpus_files(data[name]):
                require_rereadable(path)
        corpora = {
            name: open_corpus(corpus, data, part)
            for name, (corpus, part) in split_corpora(data).items()
        }
        self._data, self._corpus = data, corpora.pop("train")
        for corpus in corpora.values():
            _require_same_direction(self._corpus, corpus)
        self.named_splits = {name: corpus.load() for name, corpus in corpora.items()}
        wanted = ("dev", "test") if data.hold_out_test else ("dev",)
        self.held_out = [name for name in wanted if name not in corpora]
        self.repeating: list[str] = []  # held-out splits of a corpus that repeats one passage
        self.left_out, self.digest = LeftOut(), ""  # of the latest `read`
        self._size: int | None = None

        more_tests = (_rows(corpus, data) for corpus in data.leave_out)
        scored = [] if data.keep_overlap else [*itertools.chain(*corpora.values(), *more_tests)]
        self._row_key = _row_key(data)
        self._scored_keys = set(map(self._row_key, scored))
        self._scored_text: ScoredText | None = None
        self._named_text: ScoredText | None = None
        if data.running_text and not (data.keep_overlap or data.legacy_reading):
            self._index_scored_text([row.target for row in joined(scored)])

    def read(self, activity: str, held_out: Splits) -> Iterator[Pair]:
        """Of documents, the corpus's end goes to `held_out`. `activity` labels the progress."""
        digest, cut, is_empty = hashlib.sha256(), LeftOut(), True
        rows = self._without_scored_rows(activity, digest.update)
        if self._data.running_text:
            rows = without_the_end(rows, self._data, HeldOutText(held_out))
        if self._scored_text:
            rows = self._scored_text.removed_from(rows, cut)
        for row in rows:
            is_empty = False
            yield row
        if cut.characters:  # otherwise the hash is that of the corpus alone
            if is_empty:
                raise self._nothing_left()
            digest.update(str(dataclasses.astuple(cut)).encode())
        self.left_out.rows += cut.rows
        self.left_out.passages += cut.passages
        self.left_out.characters += cut.characters
        self.digest = digest.hexdigest()
        if self._named_text:
            self._keep_apart(held_out, self._named_text)

    def _without_scored_rows(
        self, activity: str, add_to_hash: Callable[[bytes], None]
    ) -> Iterator[Pair]:
        """The corpus without the rows that equal one of a named dev or test set."""
        is_text, size, self.left_out = self._data.running_text, 0, LeftOut()
        unit = "character" if is_text else "pair"
        with contextlib.closing(Progress(f"{unit} {activity}", self._size)) as progress:
            for row in self._corpus:
                if self._scored_keys and self._row_key(row) in self._scored_keys:
                    self.left_out.rows += not isinstance(row, Continued)
                    self.left_out.characters += len(row.target) if is_text else 0
                    continue
                add_to_hash(row.to_bytes())
                progress.advance(count := len(row.target) if is_text else 1)
                size += count
                yield row
        if self.left_out.rows and not size:
            raise self._nothing_left()
        self._size = size

    def _index_scored_text(self, named_texts: list[str]) -> None:
        """Reads the corpus once more if a split is held out, since that split is its end."""
        held, start = HeldOutText({name: [] for name in self.held_out}), ""
        if self.held_out:
            rows = self._without_scored_rows("split", lambda _: None)
            for row in without_the_end(rows, self._data, held):
                start += row.target[: 1000 - len(start)]
            if named_texts:
                self._named_text = ScoredText((), named_texts, self._data.paragraphs)
        held_texts = [row.target for split in held.splits.values() for row in split]
        held_documents = [row.target for row in held.uncut_rows]
        # Leaving the held-out text out would leave nothing of a corpus that repeats one passage.
        if repeats_the_start("".join(held_texts), start):
            self.repeating, held_texts, held_documents = self.held_out, [], []
        self._scored_text = ScoredText(
            named_texts + held_documents, named_texts + held_texts, self._data.paragraphs
        )

    def _keep_apart(self, held_out: Splits, named_text: ScoredText) -> None:
        """A held-out dev set must not choose the checkpoint by the text of a named test set."""
        for name, rows in held_out.items():
            held_out[name] = list(named_text.removed_from(rows, LeftOut()))
            if not held_out[name]:
                raise UserError(
                    f"The end of {self._data.train} would be held out for {name}, but another dev "
                    f"or test set has all of that text. Give data.{name}, or a larger "
                    f"data.hold_out_share."
                )

    def _nothing_left(self) -> UserError:
        return UserError(
            f"All of {self._data.train} is in the dev or test set too, so nothing is left to "
            f"train on. Give another corpus, or set data.keep_overlap=True."
        )


def _row_key(data: ConfigDict) -> Callable[[Pair], object]:
    """A training row is left out if a scored row has the same key."""
    if data.running_text or data.legacy_reading:
        return lambda row: row
    if data.lexicon:  # a word counts as seen under any pronunciation
        return lambda pair: tidy(pair.source)
    return lambda pair: (tidy(pair.source), tidy(pair.target))  # as a tokenizer sees the pair


def _rows(corpus: str, data: ConfigDict) -> Iterable[Pair]:
    """The rows of a test corpus, with a pair for each reference."""
    if data.running_text:
        return () if is_task(corpus) else open_corpus(corpus, data)
    return (
        Pair(source, reference)
        for source, references in read_references(corpus, data)
        for reference in references
    )


def _require_same_direction(train: Corpus, other: Corpus) -> None:
    ours, theirs = ([label.casefold() for label in corpus.labels] for corpus in (train, other))
    if ours != theirs and ours == theirs[::-1]:
        raise UserError(
            f"{train.name} has the columns {ours}, and {other.name} has them the other way round. "
            f"Set data.source_column and data.target_column to their names."
        )
