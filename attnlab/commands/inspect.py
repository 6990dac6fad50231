"""Exports attention: a viewer, figures, arrays, word alignments and each head's entropy."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from absl import flags

from attnlab.analysis.maps import (
    KINDS,
    EntropyTable,
    SentenceAttention,
    attention_maps,
    require_attention,
)
from attnlab.batch import in_chunks
from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.commands.streams import check_output, path_or_standard
from attnlab.data.corpora import corpus_files, open_corpus
from attnlab.data.readers.inputs import input_chunks
from attnlab.errors import UserError
from attnlab.reports.export import Export
from attnlab.runtime.progress import Progress

log = logging.getLogger(__name__)

_CHUNK = 64  # sentences whose weights are held at once


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values)
    shared_flags.define_reading_flags(values)
    sources = "Lines or a table, to translate or for a language model to read. Else standard input."
    flags.DEFINE_string("input", None, sources, values)
    given = f"In place of --input, with given targets. {shared_flags.CORPUS_HELP}"
    flags.DEFINE_string("corpus", None, given, values)
    files = "A .html, .png, .svg, .pdf or .npz file. Repeat it for several."
    flags.DEFINE_multi_string("output", None, files, values)
    flags.DEFINE_bool("alignments", False, "Print each line's word alignment: 0-0 1-2.", values)
    flags.DEFINE_bool("entropy", False, "Print each head's mean entropy, in bits.", values)
    one_line = "Take only this line, from 1. A figure shows one line: by default the first."
    flags.DEFINE_integer("line", None, one_line, lower_bound=1, flag_values=values)
    kind = "The attention that a figure shows. By default the first of these that the model has."
    flags.DEFINE_enum("kind", None, KINDS, kind, values)
    layer = "For figures and alignments, from 0. By default the last; of 3 or more, the one before."
    flags.DEFINE_integer("layer", None, layer, lower_bound=0, flag_values=values)
    head = "Likewise. By default the mean of the layer's heads."
    flags.DEFINE_integer("head", None, head, lower_bound=0, flag_values=values)
    flags.DEFINE_bool("all_heads", False, "Draw every layer and head in one figure.", values)
    shared_flags.define_search_flags(values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if not (values.output or values.alignments or values.entropy):
        raise UserError("Say what to give: --output=attention.html, --alignments or --entropy.")
    if values.input and values.corpus:
        raise UserError(
            "Give --input for the model's own outputs, or --corpus for yours: not both."
        )
    view = values.kind, values.layer, values.head, values.all_heads
    exports = [Export(name, *view) for name in values.output or ()]
    inputs = corpus_files(values.corpus) if values.corpus else [path_or_standard(values.input)]
    for export in exports:
        check_output(export.path, inputs)
    shared_flags.chosen_search(values)
    model = shared_flags.load_model(values, overrides)
    require_attention(model)
    if values.corpus and model.requests.is_text:
        raise UserError("A language model reads no pairs. Give its lines as --input.")

    entropy, count = EntropyTable(), 0
    for sentence in _sentences(model, values):
        count += 1
        entropy.add(sentence)
        for export in exports:
            export.add(sentence)
        if values.alignments:
            print(sentence.pharaoh(values.layer, values.head), flush=True)
        elif not values.entropy and all(export.full for export in exports):
            break
    if not count:
        raise UserError(f"The input has no line {values.line or 1}. Check the file.")
    for export in exports:
        export.write()
        log.info("Wrote %s%s", export.path, ": one line; --line picks it." if export.full else ".")
    if values.entropy:
        print("\n".join(entropy.lines()))


def _sentences(model: Any, values: flags.FlagValues) -> Iterator[SentenceAttention]:
    options = shared_flags.chosen_search(values, model.config)
    data = shared_flags.reading_settings(values, model.config)
    size = 1 if values.line else _CHUNK
    chunks: Iterator[tuple[list[str], list[str] | None]]
    if values.corpus:
        corpus = open_corpus(values.corpus, data, keep_every_row=True)
        corpus.check()
        parts = in_chunks(corpus, size)
        chunks = (([p.source for p in part], [p.target for p in part]) for part in parts)
    else:
        path, as_table = path_or_standard(values.input), bool(values.source_column)
        chunks = ((lines, None) for lines in input_chunks(path, data, size, as_table=as_table))
    first = 1
    with contextlib.closing(Progress("line")) as progress:
        for sources, targets in chunks:
            if values.line in (None, first):
                found = attention_maps(model, sources, targets, options, first)
                progress.clear()
                yield from found
            if values.line == first:
                return
            first += len(sources)
            progress.advance(len(sources))
