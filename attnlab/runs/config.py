"""A run's config: the general settings, and those of the parts that it chooses."""

import os
from collections.abc import Iterable, Iterator, Mapping

from ml_collections import ConfigDict

from attnlab.config.layers import (
    Config,
    Origin,
    flatten,
    layer,
    nest,
    origins,
    override,
    preset_of,
    with_origin,
)
from attnlab.config.parts import Choices, Parts
from attnlab.config.presets import read_config_file
from attnlab.config.resolve import completed, parse_value
from attnlab.config.settings import SettingValue, corpus_kind
from attnlab.data.builtin import has_loss_weights, is_task, longest_example, task_of
from attnlab.data.corpora import holds_documents
from attnlab.errors import UserError, place_in_plugin
from attnlab.models.build import CHOICES, all_settings, build_graph

_TOKENIZERS = [f"data.{side}tokenizer" for side in ("", "source_", "target_")]
_FOR_WEIGHTED_TASKS = dict.fromkeys(_TOKENIZERS, "whitespace") | {"train.metric": "accuracy"}
_CORPUS_NEEDS = {
    "pairs": "a corpus of pairs",
    "text": "a language model: model.encoder.kind=none, and text as data.train",
}


def base_config() -> ConfigDict:
    """Returns the defaults, which a preset starts from. Keys are checked when it is used."""
    return with_defaults(Config())


def load_config(
    name: str | os.PathLike[str] = "default", overrides: Mapping[str, object] | None = None
) -> ConfigDict:
    """Loads a preset by name, or the result of `get_config()` in a Python file.

    `overrides` maps dotted keys to values, as in `{"train.steps": 500}`.
    """
    return override(with_defaults(read_config_file(name)), overrides or {})


def with_defaults(config: ConfigDict) -> Config:
    """Returns a copy in which missing keys have their defaults."""
    defaults = {key: setting.default for key, setting in all_settings().items()}
    base = nest(defaults, dict.fromkeys(defaults, Origin.DEFAULT), preset_of(config))
    merged = override(base, flatten(config))
    return nest(flatten(merged), origins(merged) | origins(config), preset_of(config))


def parse_overrides(texts: Mapping[str, str]) -> dict[str, SettingValue]:
    """Parses the values of `--config.KEY=VALUE` flags, each as its setting's type."""
    return {key: parse_value(text, all_settings().get(key)) for key, text in texts.items()}


def parts_of(config: ConfigDict, choices: Choices = CHOICES) -> Parts:
    return Parts(config, choices, all_settings())


def resolve(config: ConfigDict, choices: Choices = CHOICES) -> Config:
    """Returns a checked, locked copy with every setting filled in. Run its plugins first."""
    config = with_defaults(config)
    parts = parts_of(config, choices)
    # A plugin that replaces a part of the gallery brings its own defaults.
    plugin_defaults = {
        key: setting.default for key, setting in parts.settings.items() if key in all_settings()
    }
    return completed(
        _fitted_to_corpus(override(config, plugin_defaults, Origin.DEFAULT)), parts.known()
    )


def resolve_stored(config: ConfigDict, choices: Choices = CHOICES) -> Config:
    """Resolves a stored run's config. None of its values counts as the present user's."""
    return resolve(with_origin(config, flatten(config), Origin.STORED), choices)


def _fitted_to_corpus(config: Config) -> Config:
    """Fills in the settings that follow from the training corpus.

    This is where a config learns whether its corpus holds pairs, documents or labelled tokens.
    """
    corpus, implied = str(config.data.train), dict[str, object]()
    needs: dict[str, object] = {"model.labels": task_of(corpus).labels} if corpus else {}
    if has_loss_weights(corpus):  # its symbols are the tokens, and only some can be predicted
        needs |= _FOR_WEIGHTED_TASKS | (
            {"model.encoder.kind": "none"} if needs["model.labels"] else {}
        )
    for key, value in layer(config).items():
        if value not in (None, needed := needs.get(key, value)):
            raise UserError(f"{key}={value!r} cannot take effect: {corpus} needs {needed}.")
    if has_loss_weights(corpus):
        config = override(config, needs, Origin.PRESET)
    if config.model.labels != task_of(corpus).labels or (
        config.model.labels and config.model.encoder.kind != "none"
    ):
        raise UserError(
            f"Only a model that was trained on a task with labels goes on with one. Train a new "
            f"model on {corpus}."
        )
    if config.data.running_text is None:
        has_documents = config.model.encoder.kind == "none" and holds_documents(corpus, config.data)
        if has_documents is None:
            raise UserError(
                f"{corpus} could hold pairs or documents, and a decoder-only model reads both. Say "
                f"which: --config.data.running_text=False for pairs, or =True for documents."
            )
        implied["data.running_text"] = has_documents
    if config.data.pretrained_tokenizer and corpus_kind(override(config, implied)) == "text":
        config = override(config, {"model.hide_special_tokens": True}, Origin.DEFAULT)
    if is_task(corpus) and (
        config.data.max_length is None or origins(config)["data.max_length"] < Origin.STORED
    ):
        sides = (config[key] or config.data.tokenizer for key in _TOKENIZERS[1:])
        longest = longest_example(corpus, by_words=all(kind == "whitespace" for kind in sides))
        implied["data.max_length"] = max(longest, config.data.max_length or 256)
    return with_origin(override(config, implied), implied, Origin.DEFAULT)


# Settings that nothing reads


def unread_settings(config: ConfigDict, choices: Choices = CHOICES) -> list[str]:
    """Lists the settings of a resolved config that have no effect, by building its model."""
    parts = parts_of(config, choices)
    graph = build_graph(config, None, config.data.vocab_size, parts)
    try:
        for choice in choices.keys() - CHOICES.keys():
            parts.constructors(choice, config)[0]()
    except ValueError as error:
        raise UserError(f"{place_in_plugin(error)}{error}") from error
    known, corpus = parts.known(), corpus_kind(config)

    def is_read(key: str) -> bool:
        setting, followers = known[key], [k for k in known if known[k].leader == key]
        if setting.corpus not in (None, corpus) or (setting.needs and not setting.needs[0](config)):
            return False
        if key == "train.buckets":
            return not graph.takes_packed_rows
        if followers and key != "train.eval_every" and key not in parts.read:
            return any(config[other] == config[key] and is_read(other) for other in followers)
        return key in parts.read or not parts.is_for_parts(key)

    return [key for key in known if not is_read(key)]


def given_among(config: ConfigDict, keys: Iterable[str]) -> list[str]:
    """Picks the keys that the user has set.

    A config that spells out most settings is a copy of a stored one, so none of its keys counts.
    """
    given = layer(config)
    is_copy = len(given) > len(all_settings()) / 2
    return [key for key in keys if given.get(key) is not None and not is_copy]


def no_effect(config: ConfigDict, key: str, choices: Choices = CHOICES) -> UserError:
    """Makes the error for a key without effect, which says what would make the key count."""
    parts = parts_of(config, choices)
    known, last = parts.known(), key.rpartition(".")[2]
    followers = [other for other, setting in known.items() if setting.leader == key]
    plugin_keys = [
        other for other, (_, keyword) in parts.owners.items() if keyword == last and other != key
    ]
    if (corpus := known[key].corpus) and corpus != corpus_kind(config):
        remedy = f"It needs {_CORPUS_NEEDS[corpus]}."
    elif (needs := known[key].needs) and not needs[0](config):
        remedy = f"It needs {needs[1]}."
    elif others := followers or plugin_keys * (key in all_settings()):
        remedy = f"Set {' or '.join(others)} instead."
    elif change := next((c for c in _changes(key, choices) if _reads(config, c, key, choices)), {}):
        needed = (f"{k}={value}" for k, value in change.items() if config[k] != value)
        remedy = f"It needs {' and '.join(needed)}. Add that, or drop it."
    else:
        remedy = "Drop it."
    return UserError(f"{key}={config[key]!r} has no effect: nothing here reads it. {remedy}")


def require_effect(config: ConfigDict, choices: Choices = CHOICES) -> None:
    for key in given_among(config, unread_settings(config, choices)):
        raise no_effect(config, key, choices)


def _changes(key: str, choices: Choices) -> Iterator[dict[str, str]]:
    """Yields other choices of parts under which a key might be read, the likeliest first."""
    offered = {choice: registry.names() for choice, registry in choices.items()}
    offered["model.transformer.positions"] = all_settings()["model.transformer.positions"].choices
    half = "encoder" if ".encoder." in key else "decoder"
    kind = f"model.{half}.kind"
    named = [
        {choice: name}
        for choice in sorted(offered, key=lambda choice: half not in choice)
        for name in offered[choice]
        if name in key.replace("_", ".").split(".") or f".{name}." in key
    ]
    usual = [{kind: "lstm"}, {kind: "bytenet"}, {"model.transformer.positions": "learned"}]
    usual += [{"model.encoder.kind": "transformer"}, {"train.optimizer": "adamw"}]
    for change in [{}, *named, *usual]:
        yield from filter(None, (change, {kind: "transformer"} | change))


def _reads(config: ConfigDict, change: dict[str, str], key: str, choices: Choices) -> bool:
    if key in change or all(config[k] == value for k, value in change.items()):
        return False
    needs_pairs = {"data.running_text": False} if "model.encoder.kind" in change else {}
    try:
        changed = resolve(override(config, {**change, **needs_pairs}), choices)
        return key not in unread_settings(changed, choices)
    except UserError:
        return False
