"""`attnlab generate`"""

import dataclasses
import sys
from collections.abc import Iterator

from absl import flags

from attnlab.commands import chosen
from attnlab.commands.streams import CHUNK, check_output, path_or_standard, write_lines
from attnlab.data.readers.inputs import input_chunks
from attnlab.errors import UserError
from attnlab.inference.next_words import NextWord
from attnlab.runs.workdir import json_line
from attnlab.search.options import SearchOptions, require_new_tokens
from attnlab.trained.model import TrainedModel


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if values.input and values.prompt:
        raise UserError("Give --prompt or --input, not both.")
    source, output = path_or_standard(values.input), path_or_standard(values.output)
    check_output(output, [source] if values.input else [])
    require_new_tokens(values.max_length)
    model = chosen.model(values, overrides)
    options, chunks = chosen.search(values, model.config), iter([[values.prompt]])
    if values.input:
        data = chosen.reading(values, model.config)
        chunks = input_chunks(source, data, CHUNK, as_table=bool(values.source_column))
    is_watched = output is None and sys.stdout.isatty() and values.format == "text"
    if is_watched and options.width == 1 and not values.next_words:
        for number, prompt in enumerate((line for chunk in chunks for line in chunk), start=1):
            _stream(model, prompt, options, number, values.truncate_prompt)
    else:
        write_lines(output, _outputs(model, chunks, options, values))


def _outputs(
    model: TrainedModel,
    chunks: Iterator[list[str]],
    options: SearchOptions,
    values: flags.FlagValues,
) -> Iterator[list[str]]:
    first_line = 1
    for prompts in chunks:
        if values.next_words:
            words = model.next_words(prompts, values.next_words, values.truncate_prompt)
            records = [[word._asdict() for word in ranking] for ranking in words]
            texts = ["\n".join(map(_word_line, ranking)) for ranking in words]
        else:
            n_bests = model.generations(prompts, options, first_line, values.truncate_prompt)
            records = [list(map(dataclasses.asdict, n_best)) for n_best in n_bests]
            texts = ["\n\n".join(output.text for output in n_best) for n_best in n_bests]
        lines = []
        for index, prompt in enumerate(prompts):
            number = first_line + index
            if values.format == "jsonl":
                place = {"line": number, "prompt": prompt} if values.input else {}
                lines += [json_line(place | record) for record in records[index]]
            else:
                lines += ["", texts[index]] if number > 1 else [texts[index]]
        yield lines
        first_line += len(prompts)


def _word_line(next_word: NextWord) -> str:
    return next_word.word.replace("\n", "\\n") + f"\t{next_word.probability:.4g}"


def _stream(
    model: TrainedModel, prompt: str, options: SearchOptions, number: int, truncate_prompt: bool
) -> None:
    """Shows each token as it comes."""
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        text = text.rstrip("\ufffd")  # the first bytes of a character
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))

    if number > 1:
        print()
    ((output,),) = model.generations([prompt], options, number, truncate_prompt, show)
    print(output.text[shown:], flush=True)
