"""A few numbers that a run's code computes, which show later whether it still computes the same.

A hash of the source could not show that. It would miss the modules that a plugin imports, and it
would change with every comment and every upgrade.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from attnlab.batch import END, UNKNOWN, Batch, fill_rows
from attnlab.config.layers import override
from attnlab.config.resolve import names_in
from attnlab.config.settings import corpus_kind
from attnlab.evaluation.evaluate import evaluate
from attnlab.inference.compiled import Compiled
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runs.checkpoints import load_history, load_params
from attnlab.runs.config import parts_of, resolve_stored
from attnlab.runs.migrations import read_code_sample, read_config
from attnlab.runs.workdir import Workdir
from attnlab.runtime.compiling import jit
from attnlab.trained.model import TrainedModel
from attnlab.training.loss import summed_loss
from attnlab.training.optimizer import CHOICES, make_optimizer

_VOCAB, _LAYERS, _LENGTH = 32, 3, 72  # longer than the usual window and chunk of a mixer
_SOURCE_LENGTHS = {"pairs": 8, "text": 0}
_TOLERANCE = 1e-3  # the rounding of different devices differs by a hundredth of this
_UPDATES, _DIRECTIONS = 3, 4  # optimizer steps, and the random directions that measure them
# Format 3 took its two numbers for the optimizer at the device's own precision.
_FORMAT_3_TOLERANCE = 0.05


Arrays = dict[str, np.ndarray]  # by the name of a parameter


class CodeSample(TypedDict):
    """What a run's code computes on fixed inputs. A workdir's manifest holds it as "probe"."""

    outputs: list[float]  # log-probabilities and the training loss
    updates: list[float]  # a summary of the optimizer's updates in a few steps


def sample_code(config: ConfigDict) -> CodeSample:
    """Runs a shallow copy of the model on one batch, and the optimizer on random gradients.

    All products have the highest precision, so every device gives the same numbers.
    """
    config, graph = _shallow_copy(config)
    with jax.default_matmul_precision("highest"):
        return CodeSample(outputs=_outputs(config, graph), updates=_updates(config, graph))


def _shallow_copy(config: ConfigDict) -> tuple[ConfigDict, GraphDefinition]:
    changes: dict[str, object] = {"model.remat": False}
    for half in ("model.encoder", "model.decoder"):
        needed = max(_LAYERS, len(names_in(config[half].mixers)))
        changes[f"{half}.layers"] = min(config[half].layers, needed)
    config = override(config, changes)
    return config, build_graph(config, None, _VOCAB)


def _noisy_params(graph: GraphDefinition, random: np.random.RandomState) -> Arrays:
    """Adds noise to the first weights, since a parameter at zero hides what it multiplies."""
    return {
        name: x + random.normal(0, 0.3 * (x.std() or 0.5), x.shape).astype(x.dtype)
        for name, x in sorted(jax.device_get(graph.initialise(0)).items())
    }


def _outputs(config: ConfigDict, graph: GraphDefinition) -> list[float]:
    random = np.random.RandomState(0)
    params = _noisy_params(graph, random)
    batch = _batch(_SOURCE_LENGTHS[corpus_kind(config)], graph, random)

    def numbers(params: Params) -> jax.Array:
        model = graph.bind(params, packed=False)
        last = jax.nn.log_softmax(model(batch)[0, -4:, UNKNOWN + 1 :])[:, :4]
        loss, _ = summed_loss(model, batch, config.train.label_smoothing, jax.random.key(0))
        terms = model.pop_loss_terms(jnp.ones(()), jnp.ones(())).values()
        return jnp.hstack([last.ravel(), sum(terms, loss) / batch.weights.sum()])

    return jit(numbers, "single_call")(params).tolist()


def _batch(source_length: int, graph: GraphDefinition, random: np.random.RandomState) -> Batch:
    length = min(_LENGTH, graph.max_positions or _LENGTH)
    given = min(source_length, length // 2)
    length = min(length - given, graph.longest_output(given) or length)
    source, target = (
        fill_rows([[[*random.randint(UNKNOWN + 1, _VOCAB, n - 1), END]]], 1, n) if n else None
        for n in (given, max(length, 1))
    )
    assert target
    return Batch.of(source, target)


def _run_optimizer(
    config: ConfigDict, graph: GraphDefinition, params: Arrays, gradients: Arrays
) -> Arrays:
    """Returns the updates in units of the learning rate, with a row for each step."""
    train = override(config, {"train.steps": _UPDATES + 1, "train.warmup_steps": 1}).train
    (construct,) = parts_of(config, CHOICES).constructors("train.optimizer", config)
    optimizer = make_optimizer(train, construct, {name: graph.matrices[name] for name in params})

    def run(params: Params, gradients: Params) -> Params:
        def update(state: optax.OptState, gradient: Params) -> tuple[optax.OptState, Params]:
            updates, state = optimizer.update(gradient, state, params, peak=1.0)
            return state, updates

        return jax.lax.scan(update, optimizer.init(params), gradients)[1]

    return jax.device_get(jit(run, "single_call")(params, gradients))


def _updates(config: ConfigDict, graph: GraphDefinition) -> list[float]:
    """Measures the size of each kind of parameter's updates, and projects them at random.

    The size alone would miss most changes: Muon's and Adam's updates have about the same size
    whatever their direction.
    """
    random = np.random.RandomState(0)
    shapes = {name: graph.shapes[name].shape for name in _one_of_each_kind(graph)}
    params = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    gradients = {
        name: random.normal(size=(_UPDATES, *shape)).astype(np.float32)
        for name, shape in shapes.items()
    }
    numbers = []
    for _, updates in sorted(_run_optimizer(config, graph, params, gradients).items()):
        scaled = np.ravel(updates).astype(float) / math.sqrt(updates.size)
        numbers.append(float(np.linalg.norm(scaled)))
        numbers += [float(scaled @ random.normal(size=scaled.size)) for _ in range(_DIRECTIONS)]
    return numbers


def _one_of_each_kind(graph: GraphDefinition) -> list[str]:
    """Picks the smallest parameter of each kind that an optimizer may treat differently.

    A kind is a role (kernel, bias, table and so on), and for a matrix whether it is wide or tall.
    """
    smallest = {}
    for name in _largest_first(graph):
        shape = graph.shapes[name].shape
        is_tall = math.prod(shape[:-1]) > math.prod(shape[-1:])
        smallest[name.rpartition(".")[2], graph.matrices[name], is_tall] = name
    return sorted(smallest.values())


def _largest_first(graph: GraphDefinition) -> list[str]:
    return sorted(graph.shapes, key=lambda name: (-graph.shapes[name].size, name))


def computes_the_same(workdir: Workdir, now: CodeSample) -> bool:
    """Whether today's code, whose sample is `now`, computes what a stored run's code did."""
    then = read_code_sample(workdir)
    if isinstance(then, Mapping):
        return _are_close(then["outputs"] + then["updates"], now["outputs"] + now["updates"])
    config = resolve_stored(read_config(workdir), CHOICES)
    if not then:
        return _scores_the_same(workdir, config)
    # Format 3 has one list: the outputs, and then the sizes of two parameters' updates.
    outputs, sizes = then[: len(now["outputs"])], then[len(now["outputs"]) :]
    return _are_close(outputs, now["outputs"]) and _are_close(
        sizes, _format_3_update_sizes(config), _FORMAT_3_TOLERANCE
    )


def trained_by_the_same_code(first: Workdir, second: Workdir) -> bool:
    """Compares the stored samples of two runs of one config, as far as their formats allow."""
    samples = [read_code_sample(workdir) for workdir in (first, second)]
    if not all(samples):
        return True
    sample, other = samples
    if isinstance(sample, Mapping) and isinstance(other, Mapping):
        return all(_are_close(sample[part], other[part]) for part in sample)
    first_outputs, second_outputs = (
        x["outputs"] if isinstance(x, Mapping) else x[:-2] for x in samples
    )
    return _are_close(first_outputs, second_outputs)


def _are_close(then: Sequence[float], now: Sequence[float], tolerance: float = _TOLERANCE) -> bool:
    return len(then) == len(now) and np.allclose(then, now, tolerance, _TOLERANCE, equal_nan=True)


def _format_3_update_sizes(config: ConfigDict) -> list[float]:
    """Measures the updates of the smallest matrix and the smallest vector, as format 3 did."""
    config, graph = _shallow_copy(config)
    names = {graph.matrices[name]: name for name in _largest_first(graph)}.values()
    with jax.default_matmul_precision("highest"):
        all_params = _noisy_params(graph, np.random.RandomState(0))
        params = {name: all_params[name] for name in names}
        gradients = {
            name: np.stack([np.sin(x + step) for step in range(_UPDATES)])
            for name, x in params.items()
        }
        updates = _run_optimizer(config, graph, params, gradients)
    return [float(np.sqrt(np.mean(np.square(x)))) for _, x in sorted(updates.items())]


def _scores_the_same(workdir: Workdir, config: ConfigDict) -> bool:
    """Compares a checkpoint's perplexity on dev, for a run without a sample."""
    rows = [row for row in load_history(workdir).evaluations if row["step"] in workdir.steps()]
    if not rows:
        return True
    vocabulary = workdir.read_vocabulary()
    graph = build_graph(config, *vocabulary.sizes)
    params = load_params(workdir, graph.shapes, rows[-1]["step"])[1]
    model = TrainedModel.of(config, vocabulary, Compiled([graph], [params]))
    dev = model.kind.examples(workdir.read_split("dev"), config.data, config.train.dev_items)
    now = evaluate(model, dev, None).metrics
    return math.isclose(now["perplexity"], rows[-1]["perplexity"], rel_tol=_TOLERANCE / 10)
