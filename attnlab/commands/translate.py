"""`attnlab translate`"""

import dataclasses
import itertools
import logging
import sys
from collections.abc import Iterator

from absl import flags

from attnlab.commands import chosen
from attnlab.commands.streams import CHUNK, check_output, path_or_standard, write_lines
from attnlab.data.readers.inputs import input_chunks
from attnlab.data.readers.text import open_binary, read_lines, require_file_encoding
from attnlab.errors import UserError
from attnlab.runs.workdir import json_line
from attnlab.runtime.profiling import traced
from attnlab.runtime.progress import Progress
from attnlab.trained.model import TrainedModel
from attnlab.trained.results import Hypothesis

log = logging.getLogger(__name__)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    source, output = path_or_standard(values.input), path_or_standard(values.output)
    prefix_file = path_or_standard(values.target_prefix_file)
    if prefix_file and values.target_prefix:
        raise UserError("Give --target_prefix or --target_prefix_file, not both.")
    if source is not None and not source.is_fifo():
        open_binary(source).close()
    check_output(output, [source, prefix_file] if prefix_file else [source])
    model = chosen.model(values, overrides)
    model.kind.require_pairs()
    with traced(values.profile):
        write_lines(output, _translate(model, values))


def _translate(model: TrainedModel, values: flags.FlagValues) -> Iterator[list[str]]:
    options = chosen.search(values, model.config)
    data = chosen.reading(values, model.config)
    path, prefix_file = path_or_standard(values.input), path_or_standard(values.target_prefix_file)
    prefixes: Iterator[str] = itertools.repeat(values.target_prefix)
    if prefix_file:
        require_file_encoding(prefix_file, data.encoding)
        prefixes = read_lines(prefix_file, data.encoding)
    if typed := path is None and sys.stdin.isatty():
        log.info("Type a line and press Enter. Ctrl-D ends.")
    size = max(CHUNK, 4 * (values.batch_size or 0))
    first_line = 1
    with Progress("line", hidden=typed) as progress:
        for lines in input_chunks(path, data, size, as_table=bool(values.source_column)):
            forced = list(itertools.islice(prefixes, len(lines)))
            if len(forced) < len(lines):
                raise UserError(f"{prefix_file} has no line {first_line + len(forced)}. Add one.")
            n_bests = model.hypotheses(lines, options, forced, first_line, progress.update)
            progress.make_way()
            yield [
                _record(number, line, n_best) if values.format == "jsonl" else _text(n_best)
                for number, (line, n_best) in enumerate(
                    zip(lines, n_bests, strict=True), first_line
                )
            ]
            first_line += len(lines)
    if prefix_file and any(prefixes):
        raise UserError(
            f"{prefix_file} has more lines than the input's {first_line - 1}. Align them."
        )


def _text(n_best: list[Hypothesis]) -> str:
    return "\t".join(hypothesis.text for hypothesis in n_best)


def _record(number: int, source: str, n_best: list[Hypothesis]) -> str:
    ranked = [dataclasses.asdict(hypothesis) for hypothesis in n_best]
    return json_line({"line": number, "source": source, **ranked[0], "n_best": ranked})
