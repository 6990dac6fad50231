"""Prints a prompt and a language model's continuation, or the likeliest next words."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.commands.streams import CHUNK, check_output, path_or_standard, write_lines
from attnlab.data.readers.inputs import input_chunks
from attnlab.errors import UserError
from attnlab.runs.workdir import json_line
from attnlab.search.options import SearchOptions, require_new_tokens

if TYPE_CHECKING:
    from attnlab.model import Model


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values)
    shared_flags.define_reading_flags(values)
    flags.DEFINE_string("prompt", "", "The text to go on from. By default none.", values)
    prompts = (
        "In place of --prompt: a file with one on each line, a table, or - for standard input."
    )
    flags.DEFINE_string("input", None, prompts, values)
    flags.DEFINE_string("output", None, "By default standard output.", values)
    listed = "List this many likeliest next words with their probabilities, instead."
    flags.DEFINE_integer("next_words", None, listed, lower_bound=1, flag_values=values)
    formats = "text puts a blank line between outputs. jsonl adds tokens and scores."
    flags.DEFINE_enum("format", "text", ["text", "jsonl"], formats, values)
    cut = "Read only the end of a prompt that is longer than the model's context."
    flags.DEFINE_bool("truncate_prompt", False, cut, values)
    shared_flags.define_search_flags(values)
    values["max_length"].help = "The most tokens to write. By default 100."


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if values.input and values.prompt:
        raise UserError("Give --prompt or --input, not both.")
    source, output = path_or_standard(values.input), path_or_standard(values.output)
    check_output(output, [source] if values.input else [])
    require_new_tokens(values.max_length)
    shared_flags.chosen_search(values)
    model = shared_flags.load_model(values, overrides)
    options, chunks = shared_flags.chosen_search(values, model.config), iter([[values.prompt]])
    if values.input:
        data = shared_flags.reading_settings(values, model.config)
        chunks = input_chunks(source, data, CHUNK, as_table=bool(values.source_column))
    is_watched = output is None and sys.stdout.isatty() and values.format == "text"
    if is_watched and options.width == 1 and not values.next_words:
        for number, prompt in enumerate((one for chunk in chunks for one in chunk), start=1):
            _stream(model, prompt, options, number, values.truncate_prompt)
    else:
        write_lines(output, _outputs(model, chunks, options, values))


def _outputs(
    model: "Model",
    chunks: Iterator[list[str]],
    options: SearchOptions,
    values: flags.FlagValues,
) -> Iterator[list[str]]:
    first = 1
    for prompts in chunks:
        if values.next_words:
            each = model.next_words(
                prompts, values.next_words, truncate_prompt=values.truncate_prompt
            )
            records = [[one._asdict() for one in own] for own in each]
        else:
            records = [
                list(map(dataclasses.asdict, own))
                for own in model.generations(prompts, options, first, values.truncate_prompt)
            ]
        lines = []
        for number, (prompt, own) in enumerate(zip(prompts, records, strict=True), first):
            if values.format == "jsonl":
                place = {"line": number, "prompt": prompt} if values.input else {}
                lines += [json_line(place | record) for record in own]
            else:
                lines += [""] * (number > 1) + [_as_text(own)]
        yield lines
        first += len(prompts)


def _as_text(records: list[dict]) -> str:
    if records and "word" in records[0]:
        words = (
            one["word"].replace("\n", "\\n") + f"\t{one['probability']:.4g}" for one in records
        )
        return "\n".join(words)
    return "\n\n".join(one["text"] for one in records)


def _stream(
    model: "Model", prompt: str, options: SearchOptions, number: int, truncates: bool
) -> None:
    """Shows each token as it comes."""
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        text = text.rstrip("\ufffd")  # the first bytes of a character
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))

    print(end="\n" * (number > 1))
    ((found,),) = model.generations([prompt], options, number, truncates, show)
    print(found.text[shown:], flush=True)
