"""Writes one output line for each input line."""

import contextlib
import dataclasses
import itertools
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.commands.streams import CHUNK, check_output, path_or_standard, write_lines
from attnlab.data.readers.inputs import input_chunks
from attnlab.data.readers.text import open_binary, read_lines, require_file_encoding
from attnlab.errors import UserError
from attnlab.runs.workdir import json_line
from attnlab.runtime.progress import Progress

if TYPE_CHECKING:
    from attnlab.model import Hypothesis, Model

log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values)
    shared_flags.define_reading_flags(values)
    flags.DEFINE_string("input", None, "Lines, or a table. By default standard input.", values)
    flags.DEFINE_string("output", None, "By default standard output.", values)
    formats = "text puts tabs between the n best. jsonl adds tokens and scores."
    flags.DEFINE_enum("format", "text", ["text", "jsonl"], formats, values)
    shared_flags.define_search_flags(values)
    flags.DEFINE_string("target_prefix", "", "Every output starts with this text.", values)
    flags.DEFINE_string("target_prefix_file", None, "A prefix for each input line.", values)
    flags.DEFINE_string("profile", None, "A folder for a jax.profiler trace.", values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    source, output = path_or_standard(values.input), path_or_standard(values.output)
    prefix_file = path_or_standard(values.target_prefix_file)
    if prefix_file and values.target_prefix:
        raise UserError("Give --target_prefix or --target_prefix_file, not both.")
    if source is not None and not source.is_fifo():
        open_binary(source).close()
    check_output(output, [source, prefix_file] if prefix_file else [source])
    shared_flags.chosen_search(values)
    model = shared_flags.load_model(values, overrides)
    model.require_pairs()

    from attnlab.runtime.profiling import traced

    with traced(values.profile):
        write_lines(output, _translate(model, values))


def _translate(model: "Model", values: flags.FlagValues) -> Iterator[list[str]]:
    options = shared_flags.chosen_search(values, model.config)
    data = shared_flags.reading_settings(values, model.config)
    path, prefix_file = path_or_standard(values.input), path_or_standard(values.target_prefix_file)
    prefixes: Iterator[str] = itertools.repeat(values.target_prefix)
    if prefix_file:
        require_file_encoding(prefix_file, data.encoding)
        prefixes = read_lines(prefix_file, data.encoding)
    if typed := path is None and sys.stdin.isatty():
        log.info("Type a line and press Enter. Ctrl-D ends.")
    size = max(CHUNK, 4 * (values.batch_size or 0))
    first = 1
    with contextlib.closing(Progress("line", hidden=typed)) as progress:
        for lines in input_chunks(path, data, size, as_table=bool(values.source_column)):
            forced = list(itertools.islice(prefixes, len(lines)))
            if len(forced) < len(lines):
                raise UserError(f"{prefix_file} has no line {first + len(forced)}. Add one.")
            n_bests = model.hypotheses(lines, options, forced, first, progress.advance)
            progress.clear()
            yield [
                _record(number, line, n_best) if values.format == "jsonl" else _text(n_best)
                for number, (line, n_best) in enumerate(zip(lines, n_bests, strict=True), first)
            ]
            first += len(lines)
    if prefix_file and any(prefixes):
        raise UserError(f"{prefix_file} has more lines than the input's {first - 1}. Align them.")


def _text(n_best: list["Hypothesis"]) -> str:
    return "\t".join(hypothesis.text for hypothesis in n_best)


def _record(number: int, source: str, n_best: list["Hypothesis"]) -> str:
    ranked = [dataclasses.asdict(hypothesis) for hypothesis in n_best]
    return json_line({"line": number, "source": source, **ranked[0], "n_best": ranked})
