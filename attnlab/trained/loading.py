"""Loads a trained model, or an ensemble, from workdirs."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from attnlab.config.layers import override
from attnlab.config.resolve import checked
from attnlab.config.settings import SETTINGS, corpus_kind
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.inference.compiled import Compiled
from attnlab.kinds import kind_of
from attnlab.kinds.line_warnings import LineWarnings
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition, Params, name_patterns
from attnlab.runs.checkpoints import require_consecutive
from attnlab.runs.config import require_effect, resolve, resolve_stored
from attnlab.runs.migrations import read_config, read_params
from attnlab.runs.plugins import run_plugin, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import warn_of_unused_gpu
from attnlab.runtime.storage import locate
from attnlab.trained.model import TrainedModel

log = logging.getLogger(__name__)

_OVERRIDABLE = "model.", "search.", "data.window", "data.paragraphs", "train.test_items", "plugins"


class _Member(NamedTuple):
    """One model of an ensemble."""

    config: ConfigDict
    vocabulary: Vocabulary
    graph: GraphDefinition
    params: Params
    steps: list[int]  # the training steps of the checkpoints that were averaged
    plugins: list[Path]


def load_trained(
    workdirs: Sequence[Workdir],
    *,
    checkpoint: str | int = "best",
    average: int = 1,
    trust_code: bool = False,
    batch_size: int | None = None,
    dtype: str = "float32",
    precision: str | None = None,
    without_heads: Sequence[str] = (),
    overrides: Mapping[str, object] | None = None,
    graph: GraphDefinition | None = None,
) -> TrainedModel:
    """Loads a model. `attnlab.load` explains the arguments.

    Pass `graph` if you have built the stored model already: its compiled functions are then reused.
    """
    if not workdirs:
        raise UserError("Give at least one workdir.")
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}.")
    checked("dtype", dtype, SETTINGS["train.dtype"])
    checked("precision", precision or "default", SETTINGS["train.precision"])
    warn_of_unused_gpu()
    members = [
        _read_member(workdir, checkpoint, average, trust_code, dict(overrides or {}), graph)
        for workdir in workdirs
    ]
    config, graphs = _shared_config(workdirs, members), [member.graph for member in members]
    model = TrainedModel(
        kind=kind_of(config)(config, members[0].vocabulary, graphs, LineWarnings()),
        compiled=Compiled(graphs, [x.params for x in members], batch_size, dtype, precision),
        workdir=workdirs[0],
        steps=[member.steps for member in members],
        plugins=members[0].plugins,
    )
    return model.intervene(without_heads) if without_heads else model


def _shared_config(workdirs: Sequence[Workdir], members: Sequence[_Member]) -> ConfigDict:
    """An ensemble has its first member's config, with the shortest window of all members."""
    first = members[0]
    for workdir, member in zip(workdirs[1:], members[1:], strict=True):
        both = f"{workdirs[0]} and {workdir}"
        if corpus_kind(member.config) != corpus_kind(first.config):
            raise UserError(f"Only one of {both} is a language model. They cannot be ensembled.")
        if not member.vocabulary.same_as(first.vocabulary):
            raise UserError(
                f"An ensemble needs one vocabulary, but those of {both} differ. Train both on the "
                f"same corpus with the same data settings."
            )
    windows = [x.config.data.window for x in members if not x.graph.carries_state]
    return override(first.config, {"data.window": min(windows)}).lock() if windows else first.config


def _read_member(
    workdir: Workdir,
    checkpoint: str | int,
    average: int,
    trust_code: bool,
    overrides: dict[str, object],
    graph: GraphDefinition | None,
) -> _Member:
    """Runs a workdir's plugins, builds its model under the overrides, and reads its weights."""
    run_stored_plugins(workdir, trust_code)
    config, vocabulary = resolve_stored(read_config(workdir)), workdir.read_vocabulary()
    graph = graph or build_graph(config, *vocabulary.sizes)
    stored_shapes, named = graph.shapes, overrides.pop("plugins", ())
    named = [named] if isinstance(named, str | Path) else named
    plugins = list(map(locate, checked("plugins", named, SETTINGS["plugins"])))
    for path in plugins:
        run_plugin(path)
    if overrides or plugins:
        config, changed = with_overrides(config, overrides, vocabulary.sizes, stored_shapes)
        if plugins or any(key.startswith("model.") for key in overrides):
            graph = changed
    kind_of(config).require_tokenizer(vocabulary, config.data)
    steps, params = read_params(workdir, stored_shapes, checkpoint, average)
    if checkpoint != "best":
        require_consecutive(workdir, steps, config.train)
    used_params = {name: params[name] for name in graph.shapes}
    return _Member(config, vocabulary, graph, used_params, steps, workdir.plugin_copies() + plugins)


def with_overrides(
    config: ConfigDict,
    overrides: Mapping[str, object],
    vocabulary_sizes: tuple[int | None, int],
    stored_shapes: Mapping[str, jax.ShapeDtypeStruct],
) -> tuple[ConfigDict, GraphDefinition]:
    """Builds a trained model under other settings, for which its stored weights must suffice."""
    for key in overrides:
        if not key.startswith(_OVERRIDABLE):
            raise UserError(
                f"{key} cannot change for a trained model. Overrides are for model.*, search.*, "
                f"data.window, data.paragraphs and plugins."
            )
    config = resolve(override(config, overrides))
    require_effect(config)
    graph = build_graph(config, *vocabulary_sizes)
    if kind_of(config).fitted_window(config, graph) < config.data.window:
        raise UserError(
            f"data.window={config.data.window} is more than the model's "
            f"{graph.max_positions:,} learned positions. Lower it."
        )
    if missing := [name for name, x in graph.shapes.items() if stored_shapes.get(name) != x]:
        raise UserError(
            f"These overrides need parameters that the run did not train, or in other shapes: "
            f"{name_patterns(missing)[:300]}. Fine-tune with train.init_from."
        )
    if unused := stored_shapes.keys() - graph.shapes.keys():
        log.warning("Under these overrides, %s are not used.", name_patterns(unused))
    return config, graph
