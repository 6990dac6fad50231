"""What a run takes over from the model that it fine-tunes, or from its own earlier commands."""

import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from attnlab.config.layers import Config, Origin, flatten, layer, override, preset_of, with_origin
from attnlab.config.resolve import names_in
from attnlab.config.settings import Setting
from attnlab.errors import UserError

log = logging.getLogger(__name__)

# As in transformers.
_FOR_IMPORTS = {
    "train.optimizer": "adamw",
    "train.learning_rate": 5e-5,
    "train.label_smoothing": 0.0,
}
_PLAIN = Setting(None, "")  # stands for a plugin's


def is_import(config: ConfigDict) -> bool:
    """Whether a stored run's weights were trained elsewhere."""
    return not config.data.train


def _is_inherited(key: str, setting: Setting) -> bool:
    return setting.inherited or (key.startswith("model.") and not setting.resumable)


def _has_followed(key: str, setting: Setting, run: ConfigDict, given: Mapping[str, Any]) -> bool:
    return key not in given and setting.is_derived and run[key] == setting.derive(run)


def fine_tuning(config: ConfigDict, parent: ConfigDict, known: Mapping[str, Setting]) -> Config:
    """With the parent's model, tokenizer and context length and optimizer, and a lower rate."""
    flat, given = flatten(config), layer(parent)
    own = set(filter(None, names_in(config.train.overrides)))
    if wrong := {key for key in own if not (key.startswith("model.") and key in flat)}:
        raise UserError(f"train.overrides lists {min(wrong)!r}, which is no setting under model.")
    values = {}
    for key, value in flatten(parent).items():
        if _is_inherited(key, setting := known.get(key, _PLAIN)) and key not in own:
            follows_again = setting.leader and _has_followed(key, setting, parent, given)
            values[key] = None if follows_again else value
    if not parent.data.running_text:  # a tokenizer for pairs tidies its text
        values["data.paragraphs"] = not parent.data.pretrained_tokenizer
    rate = parent.train.learning_rate / (1 if parent.train.init_from else 10)
    values["train.learning_rate"] = float(f"{rate:.6g}")
    # A plugin's optimizer has settings of its own, and serves only where the user names it.
    values["train.optimizer"] = "muon" if parent.train.optimizer == "muon" else "adamw"
    return override(config, values | (_FOR_IMPORTS if is_import(parent) else {}), Origin.PARENT)


def require_same_tokenizer(
    config: ConfigDict, parent: ConfigDict, known: Mapping[str, Setting]
) -> None:
    """Both are resolved."""
    for key, value in layer(config).items():
        if known[key].tokenizer and value != parent[key]:
            raise UserError(
                f"{key}={value!r} cannot take effect: a fine-tuned model keeps the tokenizer of "
                f"{config.train.init_from}. Drop that setting, or train a new model."
            )


def resuming(
    config: ConfigDict, stored: ConfigDict, known: Mapping[str, Setting], workdir: object
) -> Config:
    """With the stored run's values wherever the user gives no others."""
    given, before, old = layer(config), layer(stored), flatten(stored)
    if not preset_of(config) or preset_of(config) != preset_of(stored):
        _require_same_preset(config, stored, known, workdir)
    values = {}
    for key, value in old.items():
        setting = known.get(key, _PLAIN)
        if not (setting.resumable and _has_followed(key, setting, stored, before)):
            values[key] = value
    del values["plugins"]  # a workdir's code runs only when the user names it
    unset = [
        key
        for key in given.keys() & known.keys()
        if given[key] is None and known[key].is_derived and not known[key].resumable
    ]
    if kept := [k for k in before if k not in given and not known.get(k, _PLAIN).resumable]:
        shown = ", ".join(f"{key}={before[key]!r}" for key in kept)
        log.warning("%s keeps the settings that it was given before: %s.", workdir, shown)
    return override(with_origin(config, unset, Origin.DEFAULT), values, Origin.STORED)


def _require_same_preset(
    config: ConfigDict, stored: ConfigDict, known: Mapping[str, Setting], workdir: object
) -> None:
    """Presets are compared by name where they can be, since a release may change one."""
    old, before, compared = flatten(stored), layer(stored), layer(config, Origin.PRESET)
    if preset_of(stored) not in (None, preset_of(config)):
        compared |= layer(config, Origin.DEFAULT)
    for key, value in compared.items():
        setting = known.get(key, _PLAIN)
        is_parents = stored.train.init_from and (_is_inherited(key, setting) or key in _FOR_IMPORTS)
        is_free = setting.resumable or not setting.changes_result
        if is_free or key in before or is_parents or value is None:
            continue
        if _plain(value) != _plain(old.get(key, value)):
            start = f"the preset {name}" if (name := preset_of(stored)) else "another config"
            raise UserError(
                f"{workdir} holds a different run, from {start}. Repeat its --config to resume "
                f"it, or choose another --workdir."
            )


def require_same_run(
    config: ConfigDict, stored: ConfigDict, known: Mapping[str, Setting], workdir: object
) -> None:
    """Refuses what the user has changed, and may not. Both are resolved."""
    old = flatten(stored)
    changes = [
        f"{key} is {old.get(key)!r} there and {value!r} here"
        for key, value in layer(config).items()
        if _plain(value) != _plain(old.get(key, known[key].default))
        if not known[key].resumable or (key == "train.init_from" and not old[key])
    ]
    if changes:
        more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
        raise UserError(
            f"{workdir} holds a different run: {'; '.join(changes[:5])}{more}. Repeat its settings "
            f"to resume it, or choose another --workdir."
        )


def _plain(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value  # as JSON stored it
