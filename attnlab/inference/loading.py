"""From workdirs to a trained model."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from attnlab.config.layers import override
from attnlab.config.resolve import checked
from attnlab.config.settings import SETTINGS
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.engine import Engine
from attnlab.inference.model import LineWarnings, TrainedModel
from attnlab.models.graph import GraphDefinition, Params, name_patterns
from attnlab.models.build import build_graph
from attnlab.runs.config import require_effect, resolve, resolve_stored
from attnlab.runs.migrations import read_config, read_params
from attnlab.runs.plugins import run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import warn_of_unused_gpu

log = logging.getLogger(__name__)


class _Member(NamedTuple):
    config: ConfigDict
    vocabulary: Vocabulary
    graph: GraphDefinition
    params: Params
    steps: list[int]


def load_model(
    paths: Sequence[str | os.PathLike[str]],
    *,
    checkpoint: str | int = "best",
    average: int = 1,
    trust_code: bool = False,
    batch_size: int | None = None,
    dtype: str = "float32",
    precision: str | None = None,
    without_heads: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> TrainedModel:
    """Several workdirs make an ensemble, which takes its search settings from the first."""
    if not paths:
        raise UserError("Give at least one workdir.")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}.")
    checked("dtype", dtype, SETTINGS["train.dtype"])
    checked("precision", precision or "default", SETTINGS["train.precision"])
    warn_of_unused_gpu()
    members = [
        _load(Workdir(path), checkpoint, average, trust_code, overrides or {}) for path in paths
    ]
    config, vocabulary, *_ = members[0]
    for path, member in zip(paths[1:], members[1:], strict=True):
        if member.config.data.running_text != config.data.running_text:
            raise UserError(
                f"Only one of {paths[0]} and {path} is a language model, so they make no ensemble."
            )
        if not member.vocabulary.same_as(vocabulary):
            raise UserError(
                f"An ensemble needs one vocabulary, but those of {paths[0]} and {path} differ. "
                f"Train both on the same corpus with the same data settings."
            )
    if windows := [one.config.data.window for one in members if not one.graph.carries_state]:
        config = override(config, {"data.window": min(windows)}).lock()
    _, _, graphs, params, steps = zip(*members, strict=True)
    options = {"batch_size": batch_size, "dtype": dtype, "precision": precision}
    model = make_model(config, vocabulary, graphs, params, **options)
    model = model.intervened(without_heads, {}) if without_heads else model
    longest = config.data.window if model.running_text else config.data.max_length
    return dataclasses.replace(model, warnings=LineWarnings(longest), steps=steps)


def make_model(
    config: ConfigDict,
    vocabulary: Vocabulary,
    graphs: Sequence[GraphDefinition],
    params: Sequence[Params],
    **options: Any,
) -> TrainedModel:
    limits = {name: config.search[name] for name in ("length_ratio", "length_margin")}
    engine = Engine(graphs, params, window=config.data.window, **limits, **options)
    return TrainedModel(config, vocabulary, engine)


def _load(
    workdir: Workdir,
    checkpoint: str | int,
    average: int,
    trust_code: bool,
    overrides: Mapping[str, Any],
) -> _Member:
    run_stored_plugins(workdir, trust_code)
    config, vocabulary = resolve_stored(read_config(workdir)), workdir.read_vocabulary()
    graph = build_graph(config, *vocabulary.sizes)
    stored = graph.shapes
    if overrides:
        config, graph = _overridden(config, overrides, vocabulary, stored)
    steps, params = read_params(workdir, stored, checkpoint, average)
    return _Member(config, vocabulary, graph, {n: params[n] for n in graph.shapes}, steps)


def _overridden(
    config: ConfigDict,
    overrides: Mapping[str, Any],
    vocabulary: Vocabulary,
    stored: Mapping[str, Any],
) -> tuple[ConfigDict, GraphDefinition]:
    """The run's model under other settings, for which the `stored` parameters must suffice."""
    for key in overrides:
        if not (key.startswith(("model.", "search.")) or key == "data.window"):
            raise UserError(f"Overrides are for model.*, search.* and data.window, not for {key}.")
    config = resolve(override(config, overrides))
    require_effect(config)
    graph = build_graph(config, *vocabulary.sizes)
    if config.data.running_text and config.data.window > (graph.max_positions or math.inf):
        raise UserError(
            f"data.window={config.data.window} is more than the model's "
            f"{graph.max_positions:,} learned positions. Lower it."
        )
    if missing := [name for name, shape in graph.shapes.items() if stored.get(name) != shape]:
        raise UserError(
            f"These overrides need parameters that the run did not train, or in other shapes: "
            f"{name_patterns(missing)[:300]}. Fine-tune with train.init_from."
        )
    if unused := stored.keys() - graph.shapes.keys():
        log.warning("Under these overrides, %s are not used.", name_patterns(unused))
    return config, graph
