"""Gives the log-probability of each pair's target: in total, per token, and of each token."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from absl import flags

from attnlab.batch import in_chunks
from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.commands.streams import CHUNK, check_output, path_or_standard, write_lines
from attnlab.data.corpora import corpus_files, open_corpus, text_lines
from attnlab.data.pairs import Pair
from attnlab.errors import UserError
from attnlab.runs.workdir import json_line
from attnlab.runtime.progress import Progress

if TYPE_CHECKING:
    from attnlab.model import Model, Scored


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values, precision="highest")
    shared_flags.define_reading_flags(values)
    flags.DEFINE_string("corpus", None, shared_flags.CORPUS_HELP, values)
    flags.DEFINE_string("output", None, "By default standard output.", values)
    formats = "text has three columns: the total, the mean, each token's. jsonl adds the tokens."
    flags.DEFINE_enum("format", "text", ["text", "jsonl"], formats, values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if not values.corpus:
        raise UserError("Name the pairs to score, as in --corpus=a.de,a.en or --corpus=pairs.tsv.")
    output = path_or_standard(values.output)
    check_output(output, corpus_files(values.corpus))
    write_lines(output, _score(shared_flags.load_model(values, overrides), values))


def _score(model: "Model", values: flags.FlagValues) -> Iterator[list[str]]:
    """A language model scores each line of a text file on its own, or else each document."""
    data = shared_flags.reading_settings(values, model.config)
    is_text, total = model.requests.is_text, None
    pairs: Iterable[Pair]
    if is_text and (lines := text_lines(values.corpus, data)):
        pairs = (Pair("", line) for line in lines)
    else:
        pairs = corpus = open_corpus(values.corpus, data, keep_every_row=True)
        total = None if is_text else corpus.check()
    first = 1
    with contextlib.closing(Progress("line", total)) as progress:
        for chunk in in_chunks(pairs, CHUNK):
            sources, targets = map(list, zip(*chunk, strict=True))
            texts, continuations = (targets, None) if is_text else (sources, targets)
            scores = model.likelihoods(texts, continuations, first)
            progress.clear()
            yield [
                _record(number, pair.source, one) if values.format == "jsonl" else _text(one)
                for number, (pair, one) in enumerate(zip(chunk, scores, strict=True), first)
            ]
            first += len(chunk)
            progress.advance(len(chunk))


def _text(scored: "Scored") -> str:
    each = " ".join(f"{value:.4f}" for value in scored.token_log_probs)
    return f"{scored.log_prob:.4f}\t{scored.log_prob / max(len(scored.tokens), 1):.4f}\t{each}"


def _record(number: int, source: str, scored: "Scored") -> str:
    return json_line({"line": number, "source": source, **dataclasses.asdict(scored)})
