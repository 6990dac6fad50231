"""What a fine-tuned run takes from its parent: the first weights, and a score to compare with."""

import collections
import logging
from collections.abc import Mapping

import jax
import numpy as np
from ml_collections import ConfigDict

from attnlab.attention import LinearAttention, Mixer
from attnlab.config.layers import flatten, override
from attnlab.inference.compiled import Compiled
from attnlab.models.build import build_graph
from attnlab.models.graph import Params, name_patterns
from attnlab.runs.config import resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.trained.model import TrainedModel
from attnlab.training.configuring import parent_params
from attnlab.training.distillation import ONLY_FOR_TRAINING, stored_graph
from attnlab.training.quiet_start import quietened, unlike_the_parents
from attnlab.training.setup import Run

log = logging.getLogger(__name__)

Shapes = Mapping[str, jax.ShapeDtypeStruct]
_POSITION_TABLE = "positions.table.embedding"


def inherited_params(run: Run) -> Params:
    """Takes the parent's parameters where name and shape agree, and logs the origin of others.

    A parameter that the parent lacks is made from the parent's if it can be, and else is random.
    """
    parent, parents_mixers = _parent_for(run)
    params = _fitted_params(run, parent)
    return quietened(run.graph, params, unlike_the_parents(run.graph, parents_mixers, parent))


def _parent_for(run: Run) -> tuple[Params, dict[str, Mixer]]:
    """Loads the parent's weights, and its mixers by layer.

    Where the student goes back to its teacher's mixer, the teacher stands in for the parent. So a
    run can keep some of the mixers that its parent has fitted, and drop the others.
    """
    train, distillation = run.config.train, run.programs.distillation
    graph = stored_graph(Workdir(train.init_from), run.config, run.data.vocabulary.sizes)
    params, mixers = parent_params(Workdir(train.init_from)), dict(graph.mixers)
    restored = set(run.graph.layers_with_other_mixers(graph))
    if distillation and (
        restored := restored - {*run.graph.layers_with_other_mixers(distillation.teacher)}
    ):
        dropped, teacher = graph.mixer_parameters(restored), parent_params(Workdir(train.teacher))
        params = {name: array for name, array in params.items() if name not in dropped}
        params |= {name: teacher[name] for name in run.graph.mixer_parameters(restored)}
        mixers |= {layer: run.graph.mixers[layer] for layer in restored}
        log.info(
            "These layers have the teacher's mixers: %s.", name_patterns(f"{x}.*" for x in restored)
        )
    return params, mixers


def _fitted_params(run: Run, parent: Params) -> Params:
    shapes = run.graph.shapes
    params = {
        name: array
        for name, array in parent.items()
        if name in shapes and array.shape == shapes[name].shape
    }
    missing = {name: shape for name, shape in shapes.items() if name not in params}
    projections, converted_names = swapped_projections(parent, missing, run.graph.mixers)
    if projections:
        log.info("Made from the parent's projections: %s.", name_patterns(projections))
        params |= jax.tree.map(jax.numpy.asarray, projections)
    if "output_table" in missing and parent["target_table"].shape == shapes["output_table"].shape:
        log.info("output_table starts as a copy of the parent's embedding, target_table.")
        params["output_table"] = parent["target_table"].copy()
    if unused := parent.keys() - shapes.keys() - converted_names:
        log.info("The parent's parameters that are not used: %s.", name_patterns(unused))
    if params.keys() == shapes.keys():
        return params

    random_params = run.graph.initialise(run.config.seed)
    for name in shapes.keys() & parent.keys() - params.keys():
        if name.endswith(_POSITION_TABLE) and parent[name].shape[1] == shapes[name].shape[1]:
            rows = min(len(parent[name]), shapes[name].shape[0])
            log.info("%s keeps the parent's first %s positions.", name, f"{rows:,}")
            params[name] = random_params[name].at[:rows].set(parent[name][:rows])
    _log_random_params({name: shapes[name] for name in shapes if name not in params}, parent)
    return random_params | params


def _log_random_params(shapes: Shapes, parent: Params) -> None:
    if added := shapes.keys() - parent.keys():
        log.info("New parameters: %s.", name_patterns(added))
    reshaped = collections.defaultdict(list)
    for name in sorted(shapes.keys() & parent.keys()):
        reshaped[parent[name].shape, shapes[name].shape].append(name)
    for (parent_shape, shape), names in reshaped.items():
        log.info(
            "New, since the shape is %s in the parent and %s here: %s.",
            *(parent_shape, shape, name_patterns(names)),
        )


def swapped_projections(
    parent: Params, missing: Shapes, mixers: Mapping[str, Mixer]
) -> tuple[dict[str, np.ndarray], set[str]]:
    """Converts query, key and value projections between attention and a linear mixer.

    Attention has three kernels. A linear mixer holds the three side by side in `inputs.kernel`.
    Returns those `missing` parameters that can be made so, and the names of the parent's
    parameters that they are made from.
    """
    converted: dict[str, np.ndarray] = {}
    sources: set[str] = set()
    for layer, module in mixers.items():
        mixer = f"{layer}.self_attention"
        separate = [f"{mixer}.{part}.kernel" for part in ("query", "key", "value")]
        joined, taps = f"{mixer}.inputs.kernel", f"{mixer}.taps"
        if f"{mixer}.output.kernel" in missing:  # the two mixers' values differ in size
            continue
        if (
            isinstance(module, LinearAttention)
            and joined in missing
            and parent.keys() >= {*separate}
        ):
            query, key, value = (np.asarray(parent[name]) for name in separate)
            kernel = _side_by_side(query, key, value, head_size=module.value_size)
            if kernel is not None and kernel.shape == missing[joined].shape:
                converted[joined] = kernel
                sources.update(separate)
                if taps in missing:  # the convolution starts as the identity
                    converted[taps] = np.zeros(missing[taps].shape, np.float32)
                    converted[taps][-1] = 1
                if (taps_bias := f"{taps}_bias") in missing:
                    converted[taps_bias] = np.zeros(missing[taps_bias].shape, np.float32)
        elif joined in parent:
            kernels = np.array_split(np.asarray(parent[joined]), 3, axis=1)
            for name, kernel in zip(separate, kernels, strict=True):
                if name in missing and kernel.shape == missing[name].shape:
                    converted[name] = kernel
                    sources.add(joined)
    return converted, sources


def _side_by_side(
    query: np.ndarray, key: np.ndarray, value: np.ndarray, head_size: int
) -> np.ndarray | None:
    """Joins three kernels. Each query head gets a copy of the key and the value that it shares."""
    if key.shape != value.shape or key.shape[1] % head_size or query.shape[1] % key.shape[1]:
        return None
    group_size = query.shape[1] // key.shape[1]
    copies = (
        kernel.reshape(len(kernel), -1, head_size).repeat(group_size, axis=1).reshape(query.shape)
        for kernel in (key, value)
    )
    return np.hstack([query, *copies])


def parent_if_changed(run: Run) -> TrainedModel | None:
    """Loads the parent as it was trained, but set to read this run's data in this run's windows.

    It returns None if the run has the parent's model settings, so that its step 0 is the parent.
    """
    workdir = Workdir(run.config.train.init_from)
    parent_config = resolve_stored(read_config(workdir))
    if _model_settings(parent_config) == _model_settings(run.config):
        return None
    graph = build_graph(parent_config, *run.data.vocabulary.sizes)
    # The graph gives the parent's structure, and the run's config says how to read the data.
    config = override(run.config, {"data.window": run.kind.fitted_window(run.config, graph)})
    return TrainedModel.of(config, run.data.vocabulary, Compiled([graph], [parent_params(workdir)]))


def _model_settings(config: ConfigDict) -> dict[str, object]:
    return {
        key: value
        for key, value in flatten(config).items()
        if key.startswith("model.") and not key.endswith(ONLY_FOR_TRAINING)
    }
