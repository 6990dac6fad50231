"""From workdirs to what a model is made of."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from attnlab.config.layers import override
from attnlab.config.resolve import checked
from attnlab.config.settings import SETTINGS
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition, Params, name_patterns
from attnlab.runs.checkpoints import require_consecutive
from attnlab.runs.config import require_effect, resolve, resolve_stored
from attnlab.runs.migrations import read_config, read_params
from attnlab.runs.plugins import run_plugin, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate

log = logging.getLogger(__name__)

_OVERRIDABLE = "model.", "search.", "data.window", "data.paragraphs", "train.test_items", "plugins"


class Member(NamedTuple):
    """One model of an ensemble."""

    config: ConfigDict
    vocabulary: Vocabulary
    graph: GraphDefinition
    params: Params
    steps: list[int]  # of the checkpoints that it was loaded from
    plugins: list[Path]


def read_members(
    workdirs: Sequence[Workdir],
    checkpoint: str | int,
    average: int,
    trust_code: bool,
    overrides: Mapping[str, Any],
) -> list[Member]:
    """The first one's config is the ensemble's, with the shortest context length of all."""
    if not workdirs:
        raise UserError("Give at least one workdir.")
    first, *others = members = [
        _load(workdir, checkpoint, average, trust_code, overrides) for workdir in workdirs
    ]
    for workdir, member in zip(workdirs[1:], others, strict=True):
        both = f"{workdirs[0]} and {workdir}"
        if member.config.data.running_text != first.config.data.running_text:
            raise UserError(f"Only one of {both} is a language model, so they make no ensemble.")
        if not member.vocabulary.same_as(first.vocabulary):
            raise UserError(
                f"An ensemble needs one vocabulary, but those of {both} differ. Train both on the "
                f"same corpus with the same data settings."
            )
    if windows := [one.config.data.window for one in members if not one.graph.carries_state]:
        first = first._replace(config=override(first.config, {"data.window": min(windows)}).lock())
    return [first, *others]


def _load(
    workdir: Workdir,
    checkpoint: str | int,
    average: int,
    trust_code: bool,
    overrides: Mapping[str, Any],
) -> Member:
    run_stored_plugins(workdir, trust_code)
    config, vocabulary = resolve_stored(read_config(workdir)), workdir.read_vocabulary()
    graph = build_graph(config, *vocabulary.sizes)
    stored, named = graph.shapes, overrides.get("plugins", ())
    named = checked(
        "plugins", [named] if isinstance(named, str | Path) else named, SETTINGS["plugins"]
    )
    for path in (plugins := list(map(locate, named))):
        run_plugin(path)
    overrides = {key: value for key, value in overrides.items() if key != "plugins"}
    if overrides or plugins:
        config, graph = overridden(config, overrides, vocabulary.sizes, stored)
    if config.data.running_text and vocabulary.target.tidies and not config.data.paragraphs:
        raise UserError(
            "This model's tokenizer tidies its text, so data.paragraphs must stay True."
        )
    steps, params = read_params(workdir, stored, checkpoint, average)
    if checkpoint != "best":
        require_consecutive(workdir, steps, config.train)
    own = {name: params[name] for name in graph.shapes}
    return Member(config, vocabulary, graph, own, steps, workdir.plugin_copies() + plugins)


def overridden(
    config: ConfigDict,
    overrides: Mapping[str, Any],
    sizes: tuple[int | None, int],
    stored: Mapping[str, Any],
) -> tuple[ConfigDict, GraphDefinition]:
    """The run's model under other settings, for which the `stored` parameters must suffice."""
    for key in overrides:
        if not key.startswith(_OVERRIDABLE):
            raise UserError(
                f"{key} cannot change for a trained model. Overrides are for model.*, search.*, "
                f"data.window, data.paragraphs and plugins."
            )
    config = resolve(override(config, overrides))
    require_effect(config)
    graph = build_graph(config, *sizes)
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
