"""Turns layers of settings into one checked config, and fills in the values that follow others."""

import ast
import codecs
import math
import numbers
import os
from collections.abc import Mapping

from ml_collections import ConfigDict

from attnlab.config.layers import (
    Config,
    Origin,
    flatten,
    layer,
    nest,
    origins,
    preset_of,
    unknown_key,
)
from attnlab.config.settings import Setting, SettingValue, corpus_kind
from attnlab.errors import UserError

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list",
}


def parse_value(text: str, setting: Setting | None) -> SettingValue:
    """Converts a flag's text to its setting's type. `checked` refuses what does not fit."""
    kind = setting.kind if setting else None
    if kind is str:
        return text
    if kind is tuple and not text.startswith(("(", "[")):
        return tuple(part for part in text.split(",") if part)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def completed(config: ConfigDict, known: Mapping[str, Setting]) -> Config:
    """Returns a checked, locked config with every known setting, each with its origin.

    An unknown key of the user's is refused. Any other unknown key is dropped, since a part that is
    no longer chosen may have left it.
    """
    for key in layer(config):
        if key not in known:
            raise unknown_key(key, known)
    given = flatten(config)
    values = {key: checked(key, given.get(key, s.default), s) for key, s in known.items()}
    sources = dict.fromkeys(known, Origin.DEFAULT) | origins(config)
    so_far = nest(values)
    for key, setting in known.items():
        if setting.is_derived and values[key] is None:
            values[key], sources[key] = setting.derive(so_far), Origin.DEFAULT
            so_far.update_from_flattened_dict({key: values[key]})
    _check_together(so_far)
    return nest(values, sources, preset_of(config)).lock()


def checked(name: str, value: SettingValue, setting: Setting) -> SettingValue:
    """Converts a value to the setting's type, and refuses one that the setting does not allow."""
    kind = setting.kind
    if (value is None and setting.default is None) or kind not in _NOUNS:
        return value
    value = ",".join(names_in(value)) if setting.listed else _converted(value, kind)
    is_of_kind = type(value) is kind
    if not is_of_kind or (kind is float and not math.isfinite(value)):
        raise UserError(f"{name} must be {_NOUNS[kind]}, not {value!r}.")
    if setting.choices and value not in setting.choices:
        raise UserError(f"{name} must be one of {', '.join(setting.choices)}, not {value!r}.")
    if setting.at_least is not None and value < setting.at_least:
        raise UserError(f"{name} must be at least {setting.at_least}, not {value}.")
    if setting.at_most is not None and value > setting.at_most:
        raise UserError(f"{name} must be at most {setting.at_most}, not {value}.")
    if setting.below is not None and value >= setting.below:
        raise UserError(f"{name} must be below {setting.below}, not {value}.")
    return value


def names_in(value: object) -> list[str]:
    """Splits a setting that lists names with commas. Python may give a list instead."""
    names = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(name).strip() for name in names]


def _converted(value: SettingValue, kind: type) -> SettingValue:
    """Makes the conversions that lose nothing, such as 1e4 to 10000 and a Path to text."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and (kind is float or (kind is int and value % 1 == 0)):
        return kind(value)
    if kind is str and (isinstance(value, os.PathLike) or type(value) is int):
        return str(value)
    if kind is tuple and isinstance(value, list | tuple):
        return tuple(str(item) if isinstance(item, os.PathLike) else item for item in value)
    return value


def _check_together(config: ConfigDict) -> None:
    data, train = config.data, config.train
    kinds = [data.source_tokenizer, data.target_tokenizer]
    models = [data.source_sentencepiece_model, data.target_sentencepiece_model]
    for source, target in (kinds, models):
        if data.shared_vocab and source != target:
            raise UserError(
                f"data.shared_vocab needs one tokenizer for both sides, but they are {source!r} "
                f"and {target!r}."
            )
    for kind, model in zip(kinds, models, strict=True):
        if model and kind != "sentencepiece":
            raise UserError(
                f"{model} is given for a side whose tokenizer is {kind}. Set data.source_tokenizer "
                f"or data.target_tokenizer to sentencepiece."
            )
    is_language_model = corpus_kind(config) == "text"
    if is_language_model and config.model.encoder.kind != "none":
        raise UserError("Documents have no source to encode. Set model.encoder.kind=none.")
    if is_language_model and not data.shared_vocab:
        raise UserError(
            "A language model has one vocabulary. Choose it with data.tokenizer, and leave "
            "data.shared_vocab and the settings of each side at None."
        )
    if data.pretrained_tokenizer and not data.shared_vocab:
        raise UserError("data.pretrained_tokenizer serves both sides. Drop the settings of each.")
    if train.shard_state and train.parallelism != "shard_map":
        raise UserError("train.shard_state needs train.parallelism=shard_map.")
    if train.warmup_steps > train.steps:
        raise UserError(
            f"train.warmup_steps ({train.warmup_steps}) is more than train.steps ({train.steps}). "
            f"Lower it, or set it to None so that it follows."
        )
    try:
        "".encode(codecs.lookup(data.encoding).name)
    except LookupError:
        raise UserError(
            f"data.encoding: {data.encoding!r} is no known encoding. Try utf-8 or cp1252."
        ) from None
