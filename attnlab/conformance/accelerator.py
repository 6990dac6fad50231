"""What to run first on a new accelerator: its results against the CPU's, and its speed."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from attnlab.attention import ScaledDotScore, Softmax
from attnlab.attention.core import AttentionCore, paths_taken
from attnlab.attention.kernels import blocked, fused
from attnlab.attention.masks import Visibility
from attnlab.batch import Batch, fill_rows, round_up
from attnlab.config.layers import override
from attnlab.conformance.checks import stepwise_logits
from attnlab.data.batching import Cursor
from attnlab.errors import UserError, first_line
from attnlab.kinds import kind_of
from attnlab.models.build import build_graph
from attnlab.models.graph import GraphDefinition
from attnlab.models.seq2seq import Seq2Seq
from attnlab.runs.config import base_config, resolve
from attnlab.runtime.devices import fetch, make_mesh, place
from attnlab.training.loop import batch_layout
from attnlab.training.programs import Programs
from attnlab.training.state import new_state
from attnlab.training.step import TrainState, make_train_step, state_mesh

_VOCAB, _WIDTH = 64, 31  # an odd width, which the fused kernel has to pad
_LIMITS = {"float32": 1e-3, "bfloat16": 0.1}  # the largest relative error that passes


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    detail: str


def findings(kind: str, precision: str = "default") -> Iterator[Finding]:
    """Compares a small model of this kind on the accelerator and on the CPU.

    `precision` is the `train.precision` of the run that is planned.
    """
    try:
        cpu = jax.local_devices(backend="cpu")[:1]
    except RuntimeError as error:
        raise UserError("The check needs the CPU too. Add cpu to $JAX_PLATFORMS.") from error
    plain, usual, devices = _graph(kind, False), _graph(kind, True), jax.local_devices()
    params = jax.device_get(plain.initialise(0))
    single, training = _batch(1), _batch(3 if usual.takes_packed_rows else 1)

    def logits(device: jax.Device, program: Callable[[Seq2Seq, Batch], jax.Array]) -> np.ndarray:
        run = jax.jit(lambda params, batch: program(plain.bind(params), batch))
        with jax.default_matmul_precision("highest"):
            return np.asarray(run(*jax.device_put((params, single), device)))[single.target[1] != 0]

    def gradients(
        graph: GraphDefinition, line: list[jax.Device], dtype: str, precision: str
    ) -> np.ndarray:
        """Plain descent at rate 1 turns the real training step's update into its gradient."""
        mesh, descent = make_mesh(line), optax.sgd(1.0)
        state = place(TrainState(np.int32(0), params, descent.init(params)), mesh)  # type: ignore[arg-type]
        step = make_train_step(graph, descent, mesh, dtype=dtype, precision=precision)
        after, _ = step(state, training)
        return np.concatenate([(params[n] - x).ravel() for n, x in fetch(after.params).items()])

    def whole(model: Seq2Seq, batch: Batch) -> jax.Array:
        return model(batch)

    wanted = logits(cpu[0], whole)
    yield _compare(f"{kind}: forward pass", lambda: logits(devices[0], whole), wanted)
    yield _compare(f"{kind}: cached decoding", lambda: logits(devices[0], stepwise_logits), wanted)
    wanted = gradients(plain, cpu, "float32", "highest")
    yield _compare(
        f"{kind}: gradients", lambda: gradients(plain, devices, "float32", "highest"), wanted
    )
    if precision != "highest" and jax.default_backend() != "cpu":
        name = f"{kind}: gradients at precision {precision}"
        yield _compare(
            name, lambda: gradients(plain, devices, "float32", precision), wanted, "bfloat16"
        )
    rough = functools.partial(gradients, usual, devices, "bfloat16", precision)
    yield _compare(f"{kind}: gradients in bfloat16", rough, wanted, "bfloat16", True)


def long_sequence_findings() -> Iterator[Finding]:
    """Compares the fast paths that short rows do not reach with the plain path, on one device."""
    length = 4 * blocked.block_size() + 1
    real = (np.arange(length) < np.array([[length], [length // 2]])).astype(np.int32)
    random, rngs = np.random.default_rng(0), nnx.Rngs(0)
    arrays = [random.standard_normal((2, heads, length, 16), np.float32) for heads in (2, 1, 1)]
    parts = ScaledDotScore(16, 16, rngs=rngs), Softmax(rngs=rngs)

    def gradients(visibility: Visibility, dtype: str, is_fused: bool) -> np.ndarray:
        def run(*arrays: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            core = AttentionCore(*parts, fused=is_fused)
            heads, back = jax.vjp(lambda q, k, v: core.attend(q, k, v, visibility)[0], *arrays)
            return heads, back(heads)

        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            results = jax.jit(run)(*(jax.numpy.asarray(x, dtype) for x in arrays))
        return np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(results)])

    kinds: dict[str, dict] = {
        "padded": {},
        "causal": {"causal": True},
        "window": {"causal": True, "window": 100},
    }
    for kind, rules in kinds.items():
        visibility = Visibility.within(jax.numpy.asarray(real), packed=False, **rules)
        wanted = gradients(visibility, "float32", False)
        dtypes = ["float32"] if kind == "window" else []
        if fused.kernel():
            dtypes.append("bfloat16")
        for dtype in dtypes:
            compute = functools.partial(gradients, visibility, dtype, True)
            yield _compare(f"long sequences: {kind}, in {dtype}", compute, wanted, dtype, True)


def _compare(
    name: str,
    compute: Callable[[], np.ndarray],
    wanted: np.ndarray,
    dtype: str = "float32",
    names_path: bool = False,
) -> Finding:
    try:
        with paths_taken() as paths:
            error = np.linalg.norm(compute() - wanted) / np.linalg.norm(wanted)
    except Exception as failure:  # a driver or a compiler may raise anything
        return Finding(name, False, first_line(failure))
    details = [f"relative error {error:.1e}", *sorted(paths if names_path else ())]
    return Finding(name, bool(error < _LIMITS[dtype]), "; attention path: ".join(details))


def _graph(kind: str, is_fused: bool) -> GraphDefinition:
    settings = {"model.features": 64, "model.dropout": 0.0, "model.attention.fused": is_fused}
    for side in ("encoder", "decoder"):
        settings |= {f"model.{side}.kind": kind, f"model.{side}.layers": 1}  # type: ignore[dict-item]
    return build_graph(resolve(override(base_config(), settings)), None, _VOCAB)


def _batch(pairs_in_a_row: int) -> Batch:
    """Makes pairs of random lengths. The last row is empty."""
    random, batch_size = np.random.default_rng(0), round_up(8, jax.local_device_count())

    def row() -> list[np.ndarray]:
        lengths = random.integers(2, _WIDTH // pairs_in_a_row, pairs_in_a_row)
        return [random.integers(1, _VOCAB, length) for length in lengths]

    return Batch.of(
        *(fill_rows([row() for _ in range(batch_size - 1)], batch_size, _WIDTH) for _ in "st")
    )


_STEPS = 20


def tokens_per_second(config: ConfigDict) -> float:
    """Times training in real target tokens a second, over all devices, without compilation."""
    train, programs = config.train, Programs(config, (None, config.data.vocab_size))
    graph, optimizer, mesh = programs.graph, programs.optimizer, programs.mesh
    batcher = kind_of(config).random_batcher(config, graph, batch_layout(config, mesh.size))
    batches = [batch for batch, _ in itertools.islice(batcher.batches(Cursor()), _STEPS)]
    step, params = programs.train_step(config), graph.initialise(0)
    state = new_state(params, optimizer, state_mesh(mesh, train.parallelism), train.shard_state)
    state, _ = jax.block_until_ready(step(state, batches[0]))

    started, counts = time.perf_counter(), []
    for batch in batches:
        state, metrics = step(state, batch)
        counts.append(metrics.tokens)
    jax.block_until_ready(state)
    return float(sum(jax.device_get(counts)) / (time.perf_counter() - started))
