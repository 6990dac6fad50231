"""What a run takes over from the model that it fine-tunes, or from its own earlier commands."""

import logging
from collections.abc import Mapping

from ml_collections import ConfigDict

from attnlab.config.layers import Config, Origin, flatten, layer, override, with_origin
from attnlab.config.settings import Setting, corpus_kind
from attnlab.errors import UserError

log = logging.getLogger(__name__)

# An imported model is fine-tuned with the defaults of transformers.
_FOR_IMPORTS = {
    "train.optimizer": "adamw",
    "train.learning_rate": 5e-5,
    "train.label_smoothing": 0.0,
}
UNKNOWN_SETTING = Setting(None, "")  # stands for a setting of a plugin that has not run


def is_import(config: ConfigDict) -> bool:
    """Whether a stored run's weights were trained elsewhere."""
    return not config.data.train


def _is_inherited(key: str, setting: Setting) -> bool:
    return setting.inherited or (key.startswith("model.") and not setting.resumable)


def is_set_by_fine_tuning(key: str, setting: Setting) -> bool:
    """Whether a fine-tuned run takes this value from its parent, and not from its preset."""
    return _is_inherited(key, setting) or key in _FOR_IMPORTS


def _was_derived(key: str, setting: Setting, run: ConfigDict, given: Mapping[str, object]) -> bool:
    """Whether a stored value only followed other settings, and was not chosen."""
    return key not in given and setting.is_derived and run[key] == setting.derive(run)


def fine_tuning(config: ConfigDict, parent: ConfigDict, known: Mapping[str, Setting]) -> Config:
    """Gives a config its parent's model, tokenizer, context and optimizer, and a lower rate."""
    given, values = layer(parent), {}
    for key, value in flatten(parent).items():
        if _is_inherited(key, setting := known.get(key, UNKNOWN_SETTING)):
            follows_again = setting.leader and _was_derived(key, setting, parent, given)
            values[key] = None if follows_again else value
    if corpus_kind(parent) == "pairs":  # its tokenizer normalises spaces, as paragraphs need
        values["data.paragraphs"] = not parent.data.pretrained_tokenizer
    rate = parent.train.learning_rate / (1 if parent.train.init_from else 10)
    values["train.learning_rate"] = float(f"{rate:.6g}")
    # A plugin's optimizer has settings of its own, and serves only where the user names it.
    values["train.optimizer"] = "muon" if parent.train.optimizer == "muon" else "adamw"
    return override(config, values | (_FOR_IMPORTS if is_import(parent) else {}), Origin.PARENT)


def require_same_tokenizer(
    config: ConfigDict, parent: ConfigDict, known: Mapping[str, Setting]
) -> None:
    """Refuses a change to the tokenizer in fine-tuning. Both configs must be resolved."""
    for key, value in layer(config).items():
        if known[key].tokenizer and value != parent[key]:
            raise UserError(
                f"{key}={value!r} cannot take effect: a fine-tuned model keeps the tokenizer of "
                f"{config.train.init_from}. Drop that setting, or train a new model."
            )


def resuming(
    config: ConfigDict, stored: ConfigDict, known: Mapping[str, Setting], workdir: object
) -> Config:
    """Gives a config the stored run's values, wherever the user has given no others."""
    given, given_before, values = layer(config), layer(stored), {}
    for key, value in flatten(stored).items():
        setting = known.get(key, UNKNOWN_SETTING)
        if not (setting.resumable and _was_derived(key, setting, stored, given_before)):
            values[key] = value
    del values["plugins"]  # a workdir's code runs only when the user names it
    left_open = [
        key
        for key in given.keys() & known.keys()
        if given[key] is None and known[key].is_derived and not known[key].resumable
    ]
    kept = [
        f"{key}={value!r}"
        for key, value in given_before.items()
        if key not in given and not known.get(key, UNKNOWN_SETTING).resumable
    ]
    if kept:
        log.warning("%s keeps the settings that it was given before: %s.", workdir, ", ".join(kept))
    return override(with_origin(config, left_open, Origin.DEFAULT), values, Origin.STORED)
