"""A run's dev and test sets, and the training rows that remain when their text is left out."""

import abc
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

from ml_collections import ConfigDict

from attnlab.data.builtin import is_task
from attnlab.data.corpora import Corpus, corpus_files, open_corpus, read_references, split_corpora
from attnlab.data.hold_out import HeldOutText, without_the_end
from attnlab.data.overlap import LeftOut, ScoredText, repeats_the_start
from attnlab.data.pairs import Continued, Pair, joined
from attnlab.data.readers.tables import require_rereadable
from attnlab.data.readers.text import normalise_spaces
from attnlab.errors import UserError
from attnlab.runtime.progress import Progress

Splits = dict[str, list[Pair]]


class TrainingRows(abc.ABC):
    """Streams the training corpus without the text that is scored, as often as it is asked to.

    The tokenizer and the model both learn from `read` alone, so neither sees a dev or test set.
    """

    unit: ClassVar[str]  # the unit in which progress is counted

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
        self.repeating: list[str] = []  # the held-out splits, if the corpus repeats one passage
        self.left_out, self.digest = LeftOut(), ""  # both describe the latest `read`
        self._total_size: int | None = None

        more_tests = map(self._test_rows, data.leave_out)
        scored = [] if data.keep_overlap else [*itertools.chain(*corpora.values(), *more_tests)]
        self._scored_keys = set(map(self._key, scored))
        self._index(scored)

    @abc.abstractmethod
    def read(self, activity: str, held_out: Splits) -> Iterator[Pair]:
        """Yields the training rows. `activity` labels the progress."""

    @abc.abstractmethod
    def _test_rows(self, corpus: str) -> Iterable[Pair]: ...

    @abc.abstractmethod
    def _key(self, row: Pair) -> object:
        """A training row is left out if a scored row has the same key."""

    @abc.abstractmethod
    def _characters(self, row: Pair) -> int | None:
        """The row's size, if this kind of corpus is measured in characters."""

    def _index(self, scored: list[Pair]) -> None:  # noqa: B027
        """Prepares to find parts of the scored rows inside training rows."""

    def _without_scored_rows(
        self, activity: str, add_to_hash: Callable[[bytes], None]
    ) -> Iterator[Pair]:
        """Yields the corpus without the rows that equal one of a named dev or test set."""
        total_size, self.left_out = 0, LeftOut()
        with Progress(f"{self.unit} {activity}", self._total_size) as progress:
            for row in self._corpus:
                characters = self._characters(row)
                if self._scored_keys and self._key(row) in self._scored_keys:
                    self.left_out.rows += not isinstance(row, Continued)
                    self.left_out.characters += characters or 0
                    continue
                add_to_hash(row.to_bytes())
                progress.update(size := 1 if characters is None else characters)
                total_size += size
                yield row
        if self.left_out.rows and not total_size:
            raise self._nothing_left()
        self._total_size = total_size

    def _nothing_left(self) -> UserError:
        return UserError(
            f"All of {self._data.train} is in the dev or test set too, so nothing is left to "
            f"train on. Give another corpus, or set data.keep_overlap=True."
        )


class PairRows(TrainingRows):
    """The pairs that will be held out are still among the rows. The preparation chooses them."""

    unit = "pair"

    def read(self, activity: str, held_out: Splits) -> Iterator[Pair]:
        digest = hashlib.sha256()
        yield from self._without_scored_rows(activity, digest.update)
        self.digest = digest.hexdigest()

    def _test_rows(self, corpus: str) -> Iterable[Pair]:
        rows = read_references(corpus, self._data)
        return (Pair(source, text) for source, references in rows for text in references)

    def _key(self, row: Pair) -> object:
        if self._data.legacy_reading:
            return row
        if self._data.lexicon:  # a word counts as seen under any pronunciation
            return normalise_spaces(row.source)
        return normalise_spaces(row.source), normalise_spaces(
            row.target
        )  # as a tokenizer sees the pair

    def _characters(self, row: Pair) -> None:
        return None


class DocumentRows(TrainingRows):
    """The end of the corpus is held out, and passages that are scored are cut from the rest."""

    unit = "character"
    _scored_text: ScoredText | None = None
    _named_text: ScoredText | None = None  # only that of the dev and test sets that the user named

    def read(self, activity: str, held_out: Splits) -> Iterator[Pair]:
        digest, cut, is_empty = hashlib.sha256(), LeftOut(), True
        rows = self._without_scored_rows(activity, digest.update)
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

    def _test_rows(self, corpus: str) -> Iterable[Pair]:
        return () if is_task(corpus) else open_corpus(corpus, self._data)

    def _key(self, row: Pair) -> object:
        return row

    def _characters(self, row: Pair) -> int:
        return len(row.target)

    def _index(self, scored: list[Pair]) -> None:
        """Reads the corpus once more if a split is held out, since that split is its end."""
        if self._data.keep_overlap or self._data.legacy_reading:
            return
        named_texts = [row.target for row in joined(scored)]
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


def _require_same_direction(train: Corpus, other: Corpus) -> None:
    ours, theirs = ([label.casefold() for label in corpus.labels] for corpus in (train, other))
    if ours != theirs and ours == theirs[::-1]:
        raise UserError(
            f"{train.name} has the columns {ours}, and {other.name} has them the other way round. "
            f"Set data.source_column and data.target_column to their names."
        )
