"""Reads what earlier formats stored in today's terms. docs/internals.md lists the steps."""

import contextlib
import functools
import re
import shlex
from collections.abc import Iterable, Mapping

import jax
import numpy as np
from ml_collections import ConfigDict

from attnlab.config.inherit import is_import
from attnlab.config.layers import Config, Origin, flatten, nest, override, preset_of
from attnlab.config.presets import preset_names
from attnlab.config.resolve import names_in
from attnlab.errors import UserError
from attnlab.models.build import all_settings, build_graph
from attnlab.models.positions import training_length
from attnlab.runs.checkpoints import load_params
from attnlab.runs.config import parts_of, resolve_stored, with_defaults
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import Json

_ADDED = "output_bias,decoder.bridge.*"  # what formats 1 and 2 added to an imported model
# These presets have changed since format 2. They had these values then.
_TRANSFORMER = {
    "train.optimizer": "adamw",
    "train.steps": 3300,
    "train.learning_rate": 3e-3,
    "train.weight_decay": 0.05,
}
_PRESETS: dict[str, Json] = {
    "default": {"train.optimizer": "adamw", "train.learning_rate": 4e-3},
    "transformer": _TRANSFORMER,
    "multi30k": _TRANSFORMER,
}
# These parts are now their papers' methods. Each setting gives what its part was up to format 3.
EARLIER_METHODS: Json = {
    "model.gated_delta.block": "gated_linear",
    "model.differential.all_heads": True,
    "model.stick_breaking.own_key": True,
}
_KEYS_THAT_NAME_PARTS = (
    "model.encoder.mixers",
    "model.decoder.mixers",
    "model.attention.normaliser",
    "model.attention.self_normaliser",
)


def read_config(workdir: Workdir) -> Config:
    """Reads a run's config, with the origins of its values. Its plugins should have been run."""
    stored, manifest = flatten(workdir.stored_config()), workdir.manifest()
    version = manifest["format_version"]
    if version < 2 and "data.running_text" not in stored:
        stored |= _from_format_1(with_defaults(nest(stored)), stored)
    if version < 3:
        config = with_defaults(nest(stored))
        stored |= _from_format_2(config)
        stored |= _of_old_import(config, workdir) if is_import(config) else {}
        manifest |= _origins_in(workdir.commands())
    stored = earlier_methods(stored) | stored
    stored.setdefault("data.legacy_reading", bool(stored.get("data.train")))
    config = with_defaults(nest(stored, dict.fromkeys(stored, Origin.STORED)))
    values, given = flatten(config), manifest.get("given", ())
    known = all_settings()
    with contextlib.suppress(UserError):  # its parts are unknown to a caller that builds no model
        known = parts_of(config).known()
    sources = {
        key: Origin.USER if key in given and key in known else Origin.STORED for key in values
    }
    return nest(values, sources, manifest.get("preset"))


def _named_parts(settings: Json) -> set[str]:
    return {name for key in _KEYS_THAT_NAME_PARTS for name in names_in(settings.get(key, ""))}


def earlier_methods(settings: Json) -> Json:
    """Picks those of `EARLIER_METHODS` whose parts these settings choose."""
    names = _named_parts(settings)
    return {key: value for key, value in EARLIER_METHODS.items() if key.split(".")[1] in names}


def _earlier_methods_kept_by(workdir: Workdir) -> Json:
    """Finds the earlier methods that a run has for its age, and not by its user's choice."""
    stored, given = flatten(workdir.stored_config()), workdir.manifest().get("given", ())
    is_old = stored.get("data.legacy_reading", True)
    return {
        key: value
        for key, value in earlier_methods(stored).items()
        if key not in stored or (is_old and stored[key] == value and key not in given)
    }


def read_code_sample(workdir: Workdir) -> Json | list[float]:
    """Reads the numbers that a run's code computed. The result is empty if they tell nothing.

    They start from a model's first values, which a linear mixer of format 3 drew in another order.
    """
    sample = workdir.manifest().get("probe") or []
    if isinstance(sample, list):  # the form of format 3
        parts = _named_parts(flatten(workdir.stored_config()))
        return [] if parts & {"gated_linear", "gated_delta"} else sample
    return sample


def with_presets_of(config: ConfigDict, workdirs: Iterable[Workdir]) -> ConfigDict:
    """Resets a config's preset to what it was when these runs began, so that they compare."""
    workdirs = [workdir for workdir in workdirs if workdir.steps()]
    if any(flatten(run.stored_config()).get("data.legacy_reading", True) for run in workdirs):
        config = override(config, {"data.legacy_reading": True}, Origin.PRESET)
    for workdir in workdirs:
        config = override(config, _earlier_methods_kept_by(workdir), Origin.PRESET)
    old_preset = _PRESETS.get(preset_of(config) or "")
    if old_preset and any(workdir.manifest()["format_version"] < 3 for workdir in workdirs):
        return override(config, old_preset, Origin.PRESET)
    return config


def _from_format_1(config: ConfigDict, stored: Json) -> Json:
    changes = {"data.running_text": config.model.encoder.kind == "none"}
    if config.model.transformer.positions == "rotary":
        changes["model.attention.rotate_first"] = True
    # A plugin's keyword took the value of any setting of its name, whatever its own default.
    with contextlib.suppress(UserError):
        for key, (part, keyword) in parts_of(config).owners.items():
            namesakes = [n for n in (part.beside(keyword), part.below_root(keyword)) if n in stored]
            changes |= {key: stored[namesakes[0]]} if namesakes else {}
    return changes


def _from_format_2(config: ConfigDict) -> Json:
    model, halves = config.model, (config.model.encoder.kind, config.model.decoder.kind)
    tables = [model.convs2s.max_positions or 256] if "convs2s" in halves else []
    if "transformer" in halves and model.transformer.positions == "learned":
        tables.append(model.transformer.max_positions)
    outgrown = any(rows < training_length(config) for rows in tables)
    changes: Json = {"data.keep_overlap": True, "model.share_last_position": outgrown}
    if is_import(config):
        return changes | {"data.hold_out_share": None}
    return changes | {"data.paragraphs": config.data.running_text}


def read_stamp(workdir: Workdir) -> Json:
    """Reads the stamp of the prepared data. Formats 1 and 2 summed up a text in other fields."""
    stamp = workdir.read_stamp()
    if "sequences" in (old := stamp.get("summary", {})):
        stamp["summary"] = {
            **{key: old[key] for key in ("held_out", "characters", "edges")},
            "max_length": 0,
            "pairs": dict.fromkeys(old["characters"], old["sequences"]),
            "lengths": [{"total": 0}, {"total": old["tokens"]}],
            "unknown": [0, old["unknown"]],
            "vocabulary": [old["vocabulary"]],
        }
    return stamp


def _origins_in(commands: list[Json]) -> Json:
    """Recovers the preset and the user's keys, as far as the recorded command lines tell."""
    lines = [shlex.split(entry["command"]) for entry in commands]
    flags = [word for line in lines if line[:2] == ["attnlab", "train"] for word in line]
    given = [match[1] for word in flags if (match := re.match(r"--config\.([^=]+)", word))]
    names = [word.removeprefix("--config=") for word in flags if word.startswith("--config=")]
    name = ["default", *names][-1] if flags else None
    return {"given": given, "preset": name if name in preset_names() else None}


# Imports of formats 1 and 2 have their tables divided by the root of the width, and parameters that
# the original lacks. That gives the same probabilities, but does not train as the original does.


def _of_old_import(config: ConfigDict, workdir: Workdir) -> Json:
    changes = {"model.scale_embeddings": False, "model.without_parameters": _ADDED}
    if not config.data.running_text:
        return changes | {"model.scale_output": config.model.tie_output}
    if config.model.transformer.bias and config.model.transformer.gated:
        changes["model.without_parameters"] = ",".join([_ADDED, *_zero_biases(str(workdir.path))])
    return changes | {"model.transformer.scale_positions": False, "model.hide_special_tokens": True}


@functools.cache
def _zero_biases(path: str) -> list[str]:
    """Finds the biases that the original lacks. A Llama with some biases was given all of them."""
    sums: dict[str, float] = {}
    for name, array in _old_params(Workdir(path), "best", 1)[1].items():
        if name.startswith("decoder.stack.") and name.endswith(".bias"):
            pattern = f"*.{'.'.join(name.split('.')[-3:])}"
            sums[pattern] = sums.get(pattern, 0) + np.abs(array).sum()
    return [pattern for pattern, total in sums.items() if not total]


def _old_params(workdir: Workdir, checkpoint: str | int, count: int) -> tuple[list[int], Json]:
    config = resolve_stored(nest(flatten(workdir.stored_config())))
    shapes = build_graph(config, *workdir.read_vocabulary().sizes).shapes
    return load_params(workdir, shapes, checkpoint, count)


def read_params(
    workdir: Workdir,
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    checkpoint: str | int = "best",
    count: int = 1,
) -> tuple[list[int], Json]:
    """Loads parameters as `load_params` does, converted for the model of `read_config`."""
    stored = override(with_defaults(ConfigDict()), flatten(workdir.stored_config()))
    if workdir.manifest()["format_version"] >= 3 or not is_import(stored):
        return load_params(workdir, shapes, checkpoint, count)
    steps, params = _old_params(workdir, checkpoint, count)
    root, is_t5 = np.float32(stored.model.features**0.5), not stored.data.running_text
    for name in params:
        if name == "target_table" or name.endswith("positions.table.embedding"):
            params[name] = params[name] * root
        elif not is_t5 and (name == "output_table" or ".final_norm." in name):
            params[name] = params[name] * (root if name == "output_table" else 1 / root)
    return steps, {name: params[name] for name in shapes}
