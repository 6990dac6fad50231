"""Turns a harness task's `generation_kwargs` into search options, or refuses a key."""

import dataclasses
from collections.abc import Mapping

from lm_eval.models.utils import normalize_gen_kwargs

from attnlab.errors import UserError
from attnlab.search.options import SearchOptions, search_options

# The task's name for a search option, and attnlab's.
_OPTIONS = {
    "max_gen_toks": "max_length",
    "min_new_tokens": "min_length",
    "num_beams": "beam_size",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "seed": "seed",
}
# Keys that attnlab lacks, each with the values at which it changes no output.
_HARMLESS = {
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "min_p": (0,),
    "typical_p": (1,),
    "num_return_sequences": (1,),
    "use_cache": (True, False),
}


@dataclasses.dataclass(frozen=True)
class GenerationSettings:
    options: SearchOptions
    stops: list[str]  # an answer ends before the first of these texts


def generation_settings(task: str, generation_kwargs: Mapping[str, object]) -> GenerationSettings:
    given = {key: value for key, value in generation_kwargs.items() if value is not None}
    settings = dict(normalize_gen_kwargs(given))
    stops = [stop for stop in settings.pop("until") if stop]
    options = {name: settings.pop(key) for key, name in _OPTIONS.items() if key in settings}
    temperature, top_k = settings.pop("temperature", 1.0), settings.pop("top_k", 0)
    top_p = settings.pop("top_p", 1.0)
    if settings.pop("do_sample") and temperature != 0:  # sampling at temperature 0 is greedy
        options |= {"temperature": temperature, "top_k": max(top_k, 0), "top_p": top_p}
    else:
        options.setdefault("beam_size", 1)
    for key, value in settings.items():
        if value not in _HARMLESS.get(key, ()):
            raise UserError(
                f"The task {task} has {key}: {value} in its generation_kwargs, which attnlab "
                f"cannot honour. Copy the task into a folder for --include_path, and drop that key."
            )
    if options["max_length"] < 1:
        raise UserError(f"The task {task} allows its answers no tokens. Raise its max_gen_toks.")
    try:
        return GenerationSettings(search_options(**options), stops)
    except UserError as error:
        raise UserError(f"The generation_kwargs of the task {task} cannot work. {error}") from error
