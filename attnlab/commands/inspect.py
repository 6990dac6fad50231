"""`attnlab inspect`"""

import logging
from collections.abc import Iterator

from absl import flags

from attnlab.analysis.maps import (
    EntropyTable,
    SentenceAttention,
    attention_maps,
    require_attention,
)
from attnlab.batch import in_chunks
from attnlab.commands import chosen
from attnlab.commands.streams import check_output, path_or_standard
from attnlab.data.corpora import corpus_files, open_corpus
from attnlab.data.readers.inputs import input_chunks
from attnlab.errors import UserError
from attnlab.reports.export import Export
from attnlab.runtime.progress import Progress
from attnlab.trained.model import TrainedModel

log = logging.getLogger(__name__)

_CHUNK = 64  # the weights of so many sentences are held at once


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
    model = chosen.model(values, overrides)
    require_attention(model)
    if values.corpus and not model.kind.writes_outputs:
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


def _sentences(model: TrainedModel, values: flags.FlagValues) -> Iterator[SentenceAttention]:
    options = chosen.search(values, model.config)
    data = chosen.reading(values, model.config)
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
    first_line = 1
    with Progress("line") as progress:
        for sources, targets in chunks:
            if values.line in (None, first_line):
                sentences = attention_maps(model, sources, targets, options, first_line)
                progress.make_way()
                yield from sentences
            if values.line == first_line:
                return
            first_line += len(sources)
            progress.update(len(sources))
