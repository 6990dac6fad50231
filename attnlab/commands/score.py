"""`attnlab score`"""

import dataclasses
from collections.abc import Iterator

from absl import flags

from attnlab.batch import in_chunks
from attnlab.commands import chosen
from attnlab.commands.streams import CHUNK, check_output, path_or_standard, write_lines
from attnlab.data.corpora import corpus_files
from attnlab.runs.workdir import json_line
from attnlab.runtime.progress import Progress
from attnlab.trained.model import TrainedModel
from attnlab.trained.results import Scored


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    output = path_or_standard(values.output)
    check_output(output, corpus_files(values.corpus))
    write_lines(output, _score(chosen.model(values, overrides), values))


def _score(model: TrainedModel, values: flags.FlagValues) -> Iterator[list[str]]:
    rows, row_count = model.kind.rows_to_score(values.corpus, chosen.reading(values, model.config))
    first_line = 1
    with Progress("line", row_count) as progress:
        for chunk in in_chunks(rows, CHUNK):
            scores = model.likelihoods(*model.kind.texts_and_targets(chunk), first_line)
            progress.make_way()
            yield [
                _record(number, row.source, scored) if values.format == "jsonl" else _text(scored)
                for number, (row, scored) in enumerate(zip(chunk, scores, strict=True), first_line)
            ]
            first_line += len(chunk)
            progress.update(len(chunk))


def _text(scored: Scored) -> str:
    mean = scored.log_prob / max(len(scored.tokens), 1)
    by_token = " ".join(f"{value:.4f}" for value in scored.token_log_probs)
    return f"{scored.log_prob:.4f}\t{mean:.4f}\t{by_token}"


def _record(number: int, source: str, scored: Scored) -> str:
    return json_line({"line": number, "source": source, **dataclasses.asdict(scored)})
