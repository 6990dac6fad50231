"""The properties that training and search rely on, checked on one small model."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from attnlab.attention.core import paths_taken
from attnlab.attention.kernels.blocked import blocks_of
from attnlab.batch import END, START, UNKNOWN, Batch, fill_rows, text_batch
from attnlab.models.graph import GraphDefinition, Params
from attnlab.models.interfaces import DecoderState
from attnlab.models.seq2seq import Seq2Seq
from attnlab.training.loss import summed_loss

VOCAB = 9
Pair = tuple[list[int], list[int]]
_SHORT_PAIRS: list[Pair] = [([8, 7, 6, 5, 4, 3, END], [5, 3, END]), ([6, END], [4, 4, 7, END])]
_TASK_ROWS, _TASK_LENGTH, _TASK_STEPS = 32, 3, 1000


class DoesNotApply(Exception):
    """A check has nothing to test in this model. The message says why."""


class Subject:
    """A model under test. Its first pair has about `length` tokens on each side."""

    def __init__(
        self, graph: GraphDefinition, length: int, with_remat: Callable[[], GraphDefinition]
    ) -> None:
        self.graph, self.width, self.with_remat = graph, length + 10, with_remat
        source, target = np.random.default_rng(0).integers(UNKNOWN + 1, VOCAB, (2, length)).tolist()
        self.pairs: list[Pair] = [([*source[3:], END], [*target[1:], END]), *_SHORT_PAIRS]

        self._logits = jax.jit(lambda params, batch: graph.bind(params)(batch))
        self.loss_and_gradients = _differentiated(graph)

    @cached_property
    def first_params(self) -> Params:
        return self.graph.initialise(seed=0)

    @cached_property
    def params(self) -> Params:
        """Returns the first parameters with noise added, since a zero could hide a fault."""
        random = np.random.default_rng(0)
        return {
            name: jax.device_put(np.asarray(x) + 0.03 * random.standard_normal(x.shape, np.float32))
            for name, x in self.first_params.items()
        }

    def batch(self, rows: Sequence[Sequence[Pair]], batch_size: int = 4, width: int = 0) -> Batch:
        sides = ([[pair[side] for pair in row] for row in rows] for side in (0, 1))
        return Batch.of(*(fill_rows(side, batch_size, width or self.width) for side in sides))

    def unpacked(self, pairs: Sequence[Pair], batch_size: int = 4, width: int = 0) -> Batch:
        return self.batch([[pair] for pair in pairs], batch_size, width)

    def logits(self, batch: Batch) -> np.ndarray:
        with jax.default_matmul_precision("highest"):  # accelerators round to fewer bits otherwise
            return np.asarray(self._logits(self.params, batch))


Check = Callable[[Subject], None]


def _differentiated(graph: GraphDefinition, dtype: str = "float32") -> Callable[..., PyTree]:
    @partial(jax.value_and_grad, has_aux=True)
    def loss(params: Params, batch: Batch, dropout_key: Array) -> tuple[Array, Array]:
        model = graph.bind(params, dtype)
        total = summed_loss(model, batch, 0.0, dropout_key)[0]
        tokens = jnp.float32(batch.weights.size)
        return sum(model.pop_loss_terms(tokens, tokens).values(), total), total

    return jax.jit(loss)


def stepwise_logits(model: Seq2Seq, batch: Batch) -> Array:
    """Computes what `model(batch)` gives, one token at a time. The rows must not be packed.

    The first row restarts after one step, so that the rows are at different steps, as in search.
    """
    rows, width = batch.target.tokens.shape
    assert batch.source
    fixed, first = model.start(batch.source, width)
    previous = jnp.roll(batch.target.tokens, 1, axis=1).at[:, 0].set(START)

    def restart_first_row(moving: PyTree) -> PyTree:
        return jax.tree.map(lambda now, new: now.at[0].set(new[0]), moving, first)

    def step(moving: PyTree, time: Array) -> PyTree:
        row_times = time - (jnp.arange(rows) == 0) * (time > 0)
        tokens = previous[jnp.arange(rows), row_times]
        logits, (_, moving) = model.step(DecoderState(fixed, moving), tokens)
        return jax.lax.cond(time == 0, restart_first_row, lambda same: same, moving), logits

    logits = jax.lax.scan(step, first, jnp.arange(width + 1))[1].swapaxes(0, 1)
    return logits[:, :-1].at[0].set(logits[0, 1:])


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _require_close(got: np.ndarray, wanted: np.ndarray, fault: str) -> None:
    _require(np.isfinite(wanted).all(), "The logits are not finite.")
    gap = f"The logits differ by up to {np.abs(got - wanted).max():.2g}."
    _require(np.allclose(got, wanted, rtol=2e-5, atol=2e-5), f"{fault} {gap}")


def _require_near(got: PyTree, wanted: PyTree, limit: float, fault: str) -> None:
    """Requires that the error's norm, over all arrays together, is small relative to theirs."""
    got, wanted = (np.hstack([np.ravel(x) for x in jax.tree.leaves(y)]) for y in (got, wanted))
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    _require(error < limit, f"{fault} The relative error is {error:.2g}.")


def step_equals_full_pass(subject: Subject) -> None:
    """Decoding step by step must give the logits of one full pass.

    In a model without an encoder, the steps follow a prefill of prompts of unequal lengths.
    """
    batch, bind = subject.unpacked(subject.pairs), subject.graph.bind
    with jax.default_matmul_precision("highest"):
        stepped = jax.jit(lambda p, batch: stepwise_logits(bind(p), batch))(subject.params, batch)
    real, full = batch.target.segments != 0, subject.logits(batch)
    _require_close(np.asarray(stepped)[real], full[real], "Steps differ from the full pass.")


def packed_equals_unpacked(subject: Subject) -> None:
    if not subject.graph.takes_packed_rows:
        raise DoesNotApply("this model takes one sequence a row")
    pairs = [subject.pairs[1], subject.pairs[0], subject.pairs[2]]
    batches = subject.batch([pairs]), subject.unpacked(pairs)
    got, wanted = (subject.logits(batch)[batch.target.segments != 0] for batch in batches)
    _require_close(got, wanted, "Sentences in one row affect each other.")


def is_causal(subject: Subject) -> None:
    source, target = subject.pairs[0]
    usual = subject.logits(subject.unpacked([(source, target)]))[0]
    for at in sorted({*range(5), *range(5, len(target) - 1, max(len(target) // 8, 1))}):
        changed = [*target[:at], UNKNOWN, *target[at + 1 :]]
        logits = subject.logits(subject.unpacked([(source, changed)]))[0]
        fault = "A position sees its token or a later one."
        _require_close(logits[: at + 1], usual[: at + 1], fault)
        _require(not np.allclose(logits[at + 1], usual[at + 1]), "The last token read is ignored.")


def ignores_padding_and_neighbours(subject: Subject) -> None:
    crowded = subject.logits(subject.unpacked(subject.pairs))
    for row, pair in enumerate(_SHORT_PAIRS, start=1):
        alone, length = (
            subject.logits(subject.unpacked([pair], batch_size=1, width=7)),
            len(pair[1]),
        )
        fault = "Padding or the other rows change the result."
        _require_close(crowded[row, :length], alone[0, :length], fault)


def has_finite_gradients(subject: Subject) -> None:
    """Gradients must be finite, even with an empty row, whose keys are all hidden."""
    batch = subject.unpacked([*subject.pairs[:2], ([END], [END])])
    (loss, _), gradients = subject.loss_and_gradients(subject.params, batch, jax.random.key(0))
    faulty = [name for name, gradient in gradients.items() if not np.isfinite(gradient).all()]
    _require(
        np.isfinite(loss) and not faulty, f"The loss, or the gradient of {faulty}, is not finite."
    )


def blocks_equal_the_plain_path(subject: Subject) -> None:
    """Blockwise attention, here with blocks of 8, must give the plain path's logits."""
    batch, bind = subject.unpacked(subject.pairs), subject.graph.bind
    with jax.default_matmul_precision("highest"), blocks_of(8), paths_taken() as paths:
        traced = jax.jit(lambda params: bind(params)(batch)).trace(subject.params)
    if not any(path.startswith("in blocks") for path in paths):
        reasons = sorted(path.removeprefix("plain, because ") for path in paths)
        raise DoesNotApply(f"no block ran: {(reasons or ['no layer uses the kernels'])[0]}")
    got, real = traced.lower().compile()(subject.params), batch.target.segments != 0
    fault = "A score depends on more than its own query and key, or than its own row."
    _require_close(np.asarray(got)[real], subject.logits(batch)[real], fault)


def remat_keeps_the_gradients(subject: Subject) -> None:
    inputs = subject.params, subject.unpacked(subject.pairs), jax.random.key(0)
    wanted = subject.loss_and_gradients(*inputs)[1]
    got = _differentiated(subject.with_remat())(*inputs)[1]
    _require_near(got, wanted, 1e-2, "With model.remat, the gradients change.")


def works_in_bfloat16(subject: Subject) -> None:
    """Training and decoding must run in bfloat16, and stay near float32."""
    batch, bind = subject.unpacked(subject.pairs), subject.graph.bind
    train = _differentiated(subject.graph, "bfloat16")
    gradients = jax.tree.leaves(train(subject.params, batch, jax.random.key(0)))
    _require(all(np.isfinite(x).all() for x in gradients), "A bfloat16 gradient is not finite.")
    stepped = jax.jit(lambda params: stepwise_logits(bind(params, "bfloat16"), batch))
    got, real = np.asarray(stepped(subject.params)), batch.target.segments != 0
    _require_near(got[real], subject.logits(batch)[real], 0.1, "bfloat16 is far from float32.")


def learns_to_reverse(subject: Subject) -> None:
    """The model must learn to reverse its source. Ignoring the order costs 1.45 a sentence."""

    def batch(rows: list[list[int]]) -> Batch:
        pairs = [([*row, END], [*row[::-1], END]) for row in rows]
        return subject.unpacked(pairs, _TASK_ROWS, _TASK_LENGTH + 1)

    _learns(subject, batch)


def learns_to_look_back(subject: Subject) -> None:
    """The model must learn to repeat the token two back. Seeing only the last one costs 1.79."""

    def batch(rows: list[list[int]]) -> Batch:
        text = text_batch([[*row, row[-2]] for row in rows], _TASK_ROWS, _TASK_LENGTH)
        text.weights[:, :-1] = 0
        return text

    _learns(subject, batch)


def _learns(subject: Subject, make_batch: Callable[[list[list[int]]], Batch]) -> None:
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))

    @jax.jit
    def update(params: PyTree, state: PyTree, gradients: PyTree) -> PyTree:
        # As one vector, which compiles far sooner than many small arrays do.
        (flat, unravel), (gradient, _) = ravel_pytree(params), ravel_pytree(gradients)
        updates, state = optimizer.update(gradient, state)
        return unravel(flat + updates), state

    random, params = np.random.default_rng(0), subject.first_params
    state, losses = optimizer.init(np.zeros(subject.graph.parameter_count, np.float32)), []
    for step in range(_TASK_STEPS):
        batch = make_batch(random.integers(UNKNOWN + 1, VOCAB, (_TASK_ROWS, _TASK_LENGTH)).tolist())
        (_, loss), gradients = subject.loss_and_gradients(params, batch, jax.random.key(step))
        params, state = update(params, state, gradients)
        losses.append(float(loss) / _TASK_ROWS)
        if np.mean(losses[-5:]) < 1:
            return
    raise AssertionError(f"After {_TASK_STEPS} steps a sentence's loss is {losses[-1]:.2f}, not 1.")


def learning_check(graph: GraphDefinition) -> Check:
    return learns_to_reverse if graph.has_encoder else learns_to_look_back


EVERY_CHECK = (
    step_equals_full_pass,
    packed_equals_unpacked,
    is_causal,
    ignores_padding_and_neighbours,
    has_finite_gradients,
    blocks_equal_the_plain_path,
    remat_keeps_the_gradients,
    works_in_bfloat16,
)
