"""The options of a search. This file imports no JAX."""

import dataclasses
from typing import Literal, TypedDict

from ml_collections import ConfigDict

from attnlab.batch import END
from attnlab.config.resolve import checked
from attnlab.config.settings import MAX_BEAM, MAX_TOKENS, SETTINGS, Setting, SettingValue
from attnlab.errors import UserError, did_you_mean

# These are the flags of the commands, and the keyword arguments of the Python API.
OPTIONS: dict[str, Setting] = {
    "beam_size": Setting(
        1,
        "The beam's width. 1 is greedy search. By default it is the run's.",
        at_least=1,
        at_most=MAX_BEAM,
    ),
    "n_best": Setting(
        1, "How many hypotheses or samples each line gets.", at_least=1, at_most=MAX_BEAM
    ),
    "alpha": SETTINGS["search.alpha"],
    "length_penalty": SETTINGS["search.length_penalty"],
    "min_length": Setting(
        0, "The fewest tokens before the end token.", at_least=0, below=MAX_TOKENS
    ),
    "max_length": Setting(
        0,
        "The most tokens, with the end token. At 0, the source's length decides.",
        at_least=0,
        at_most=MAX_TOKENS,
    ),
    "no_repeat_ngram": Setting(
        0, "No n-gram of this many tokens may repeat. 0 turns it off.", at_least=0
    ),
    "sample": Setting(False, "Sample each token. temperature, top_k and top_p imply it."),
    "temperature": Setting(1.0, "Divides the logits before sampling.", at_least=1e-4),
    "top_k": Setting(0, "Sample from this many likeliest tokens. 0 means all.", at_least=0),
    "top_p": Setting(
        1.0,
        "Sample from the likeliest tokens that together have this probability.",
        at_least=0,
        at_most=1,
    ),
    "seed": Setting(0, "Seeds sampling.", at_least=0, below=2**32),
}
_SAMPLING = {"temperature", "top_k", "top_p"}


class SearchKeywords(TypedDict, total=False):
    """The search options that `Model`'s methods take. They are the flags of `attnlab translate`."""

    beam_size: int | None
    n_best: int | None
    alpha: float | None
    length_penalty: Literal["length", "gnmt"] | None
    min_length: int | None
    max_length: int | None
    no_repeat_ngram: int | None
    sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """Checked options, all filled in. `OPTIONS` explains each."""

    beam_size: int
    n_best: int
    alpha: float
    length_penalty: str
    min_length: int
    max_length: int
    no_repeat_ngram: int
    sample: bool
    temperature: float
    top_k: int
    top_p: float
    seed: int
    ends: tuple[int, ...] = (END,)  # the tokens that end an output
    writes_unknown: bool = True

    @property
    def width(self) -> int:
        """The number of hypotheses that are held for each input."""
        return self.n_best if self.sample else self.beam_size

    def describe(self) -> str:
        kind = f"beam {self.beam_size}" if self.beam_size > 1 else "greedy"
        return "sampling" if self.sample else kind


def search_options(defaults: ConfigDict | None = None, **given: object) -> SearchOptions:
    """Checks the given options. The others come from a config's `search`, or are the defaults."""
    for name in given:
        if name not in OPTIONS:
            raise UserError(f"There is no search option {name}.{did_you_mean(name, OPTIONS)}")
    chosen = {n: checked(n, value, OPTIONS[n]) for n, value in given.items() if value is not None}
    values: dict[str, SettingValue] = {
        n: (defaults or {}).get(n, setting.default) for n, setting in OPTIONS.items()
    }
    values |= {"sample": bool(_SAMPLING & set(chosen))} | chosen
    if values["sample"]:
        if chosen.get("beam_size", 1) > 1:
            raise UserError("Sampling has no beam. Drop beam_size; n_best gives several samples.")
        values["beam_size"] = 1
    elif values["n_best"] > values["beam_size"]:
        if "beam_size" in chosen:
            raise UserError(f"n_best={values['n_best']} needs a beam_size of at least that.")
        values["beam_size"] = values["n_best"]
    if 0 < values["max_length"] < values["min_length"]:
        raise UserError("min_length is more than max_length. Lower the one or raise the other.")
    return SearchOptions(**values)


def require_new_tokens(max_length: int | None) -> None:
    """Refuses a max_length of 0, which has a meaning only where there is a source."""
    if max_length == 0:
        raise UserError("max_length=0 would write nothing after the prompt. Give 1 or more.")
