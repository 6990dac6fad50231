"""Gives the log-probability of each pair's target: in total, per token, and of each token."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.streams import CHUNK, check_output, json_line, path_or_standard, write_lines
from attnlab.data.corpora import corpus_files, open_corpus
from attnlab.data.inputs import in_chunks
from attnlab.errors import UserError
from attnlab.progress import Progress

if TYPE_CHECKING:
    from attnlab.inference.translator import Scored, Translator


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values)
    flags.DEFINE_string("corpus", None, shared_flags.CORPUS_HELP, values)
    flags.DEFINE_string("output", None, "By default standard output.", values)
    formats = "text has three columns: the total, the mean, each token's. jsonl adds the tokens."
    flags.DEFINE_enum("format", "text", ["text", "jsonl"], formats, values)


def run(values: flags.FlagValues) -> None:
    if not values.corpus:
        raise UserError("Name the pairs to score, as in --corpus=a.de,a.en or --corpus=pairs.tsv.")
    output = path_or_standard(values.output)
    check_output(output, corpus_files(values.corpus))
    write_lines(output, _score(shared_flags.load_model(values), values))


def _score(translator: "Translator", values: flags.FlagValues) -> Iterator[list[str]]:
    corpus = open_corpus(values.corpus, shared_flags.reading_settings(values, translator.config))
    total, first = corpus.check(), 1
    with contextlib.closing(Progress("pair", total)) as progress:
        for pairs in in_chunks(corpus, CHUNK):
            scores = translator.score(pairs, first)
            progress.clear()
            yield [
                _record(number, pair.source, one) if values.format == "jsonl" else _text(one)
                for number, (pair, one) in enumerate(zip(pairs, scores, strict=True), first)
            ]
            first += len(pairs)
            progress.advance(len(pairs))


def _text(scored: "Scored") -> str:
    each = " ".join(f"{value:.4f}" for value in scored.token_log_probs)
    return f"{scored.log_prob:.4f}\t{scored.log_prob / len(scored.tokens):.4f}\t{each}"


def _record(number: int, source: str, scored: "Scored") -> str:
    return json_line({"line": number, "source": source, **dataclasses.asdict(scored)})
