"""A few numbers that tell whether the code still computes what it did when a run was trained.

A hash of the source could not: it would miss the modules that a plugin imports, and would change
with every comment and every upgrade.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from attnlab.batch import END, UNKNOWN, Batch, fill_rows
from attnlab.config.layers import override
from attnlab.config.resolve import names_in
from attnlab.evaluation.evaluate import evaluate, examples_of
from attnlab.inference.compiled import Compiled
from attnlab.model import Model
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition
from attnlab.runs.checkpoints import load_history, load_params
from attnlab.runs.config import parts_of, program_key
from attnlab.runs.workdir import Workdir
from attnlab.runtime.compilation_cache import reused
from attnlab.runtime.devices import cpu_options
from attnlab.training.loss import summed_loss
from attnlab.training.optimizer import CHOICES, make_optimizer

_VOCAB, _LAYERS, _LENGTH = 32, 3, 72  # longer than the usual window and chunk of a mixer
_TOLERANCE = 1e-3  # rounding differs by a hundredth of that between devices


def probe(config: ConfigDict) -> list[float]:
    """The outputs and the training loss of a shallow copy of the model, and a few updates."""
    changes: dict[str, Any] = {"train.freeze": "", "model.remat": False}
    for half in ("model.encoder", "model.decoder"):
        needed = max(_LAYERS, len(names_in(config[half].mixers)))
        changes[f"{half}.layers"] = min(config[half].layers, needed)
    config = override(config, changes)
    graph = build_graph(config, None, _VOCAB)
    facts = config.data.running_text, config.train.label_smoothing
    outputs, few = reused(("outputs", str(config.model), *facts), lambda: _outputs(graph, *facts))
    key = "updates", program_key(config, CHOICES)
    return [*outputs, *reused(key, lambda: _updates(config, graph, few))]


def _outputs(
    graph: GraphDefinition, running_text: bool, smoothing: float
) -> tuple[list[float], dict[str, Any]]:
    """Also the smallest matrix and the smallest vector among the parameters."""
    random = np.random.RandomState(0)
    params = {  # with noise, since a parameter that starts at zero would hide what it multiplies
        name: x + random.normal(0, 0.3 * (x.std() or 0.5), x.shape).astype(x.dtype)
        for name, x in sorted(jax.device_get(graph.initialise(0)).items())
    }
    batch = _batch(running_text, graph, random)

    def numbers(params: Any) -> jax.Array:
        model = graph.bind(params, packed=False)
        last = jax.nn.log_softmax(model(batch)[0, -4:, UNKNOWN + 1 :])[:, :4]
        loss, _ = summed_loss(model, batch, smoothing, jax.random.key(0))
        terms = model.pop_loss_terms(jnp.ones(()), jnp.ones(())).values()
        return jnp.hstack([last.ravel(), sum(terms, loss) / batch.weights.sum()])

    with jax.default_matmul_precision("highest"):
        found = jax.jit(numbers, compiler_options=cpu_options(once=True))(params)
    by_size = sorted(params, key=lambda name: (-params[name].size, name))
    smallest = {graph.matrices[name]: name for name in by_size}
    return found.tolist(), {name: params[name] for name in smallest.values()}


def _batch(running_text: bool, graph: GraphDefinition, random: np.random.RandomState) -> Batch:
    length = min(_LENGTH, graph.max_positions or _LENGTH)
    given = 0 if running_text else min(8, length // 2)
    length = min(length - given, graph.longest_output(given) or length)
    source, target = (
        fill_rows([[[*random.randint(UNKNOWN + 1, _VOCAB, n - 1), END]]], 1, n) if n else None
        for n in (given, max(length, 1))
    )
    assert target
    return Batch.of(source, target)


def _updates(config: ConfigDict, graph: GraphDefinition, params: dict[str, Any]) -> list[float]:
    """Of these parameters, in units of the learning rate."""
    train = override(config, {"train.steps": 4, "train.warmup_steps": 1}).train
    (construct,) = parts_of(config, CHOICES).constructors("train.optimizer", config)
    optimizer = make_optimizer(train, construct, {name: graph.matrices[name] for name in params})

    def run(own: Any) -> jax.Array:
        def update(state: Any, step: jax.Array) -> Any:
            gradients = jax.tree.map(lambda x: jnp.sin(x + step), own)
            return optimizer.update(gradients, state, own, peak=1.0)[::-1]

        updates = jax.lax.scan(update, optimizer.init(own), jnp.arange(3.0))[1]
        return jnp.hstack(
            [optax.tree.norm(x) / math.sqrt(x.size) for x in jax.tree.leaves(updates)]
        )

    program = jax.jit(run, compiler_options=cpu_options(once=True))
    return program(params).tolist()


def computes_the_same(workdir: Workdir, config: ConfigDict, now: list[float]) -> bool:
    """`now` is the probe of `config`, which is the run's."""
    if then := workdir.manifest().get("probe"):
        return len(then) == len(now) and np.allclose(then, now, _TOLERANCE, _TOLERANCE, True)
    return _scores_the_same(workdir, config)


def _scores_the_same(workdir: Workdir, config: ConfigDict) -> bool:
    """Formats 1 and 2 have no probe, but each checkpoint's perplexity on dev."""
    rows = [row for row in load_history(workdir).evaluations if row["step"] in workdir.steps()]
    if not rows:
        return True
    vocabulary = workdir.read_vocabulary()
    graph = build_graph(config, *vocabulary.sizes)
    params = load_params(workdir, graph.shapes, rows[-1]["step"])[1]
    dev = examples_of(workdir.read_split("dev"), config.data, config.train.dev_items)
    now = evaluate(Model(config, vocabulary, Compiled([graph], [params])), dev, None).metrics
    return math.isclose(now["perplexity"], rows[-1]["perplexity"], rel_tol=_TOLERANCE / 10)
