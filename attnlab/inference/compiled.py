"""The functions that run on the devices, on batches of ids. Several models act as one ensemble."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from attnlab.batch import Batch, Rows
from attnlab.errors import UserError
from attnlab.inference import interventions
from attnlab.models.graph import GraphDefinition, Params
from attnlab.models.interfaces import DecoderState, Weights
from attnlab.models.layers import keep_where
from attnlab.models.seq2seq import Seq2Seq
from attnlab.runtime.devices import (
    BY_ROWS,
    WHOLE,
    cpu_options,
    is_little,
    make_mesh,
    memory_errors,
    place,
    within_memory,
)
from attnlab.search import loop
from attnlab.search.loop import Requests, Searches, SearchResult
from attnlab.search.options import SearchOptions

Models = Sequence[Seq2Seq]
ROWS_PER_DEVICE = 64
TO_SAVE_MEMORY = (
    "Lower --batch_size or --beam_size (in training, search.beam_size), or split very long lines."
)


class Compiled:
    """Calls the functions of this file with its parameters, on all local devices.

    `precision` is that of float32 products: by default the highest, but in search JAX's own.
    """

    def __init__(
        self,
        graphs: Sequence[GraphDefinition],
        params: Sequence[Params],
        batch_size: int | None = None,
        dtype: str = "float32",
        precision: str | None = None,
    ) -> None:
        self.graphs, self.dtype, self.precision = tuple(graphs), dtype, precision
        self.once = False  # whether calls are so few that a program with little work is unoptimised
        self.mesh, self.given_batch_size = make_mesh(), batch_size
        self.batch_size = batch_size or ROWS_PER_DEVICE * self.mesh.size
        # Arrays beside the parameters: one set for all texts, or one for each.
        self.interventions = [interventions.arrays(self.graphs[0], (), {})]
        self._functions: dict[Any, Callable[..., Any]] = {}
        self.use(params)

    def use(self, params: Sequence[Params]) -> None:
        """Takes other parameters, and keeps what is compiled."""
        self.params = []
        transposes = jax.default_backend() == "cpu" and self.dtype == "float32"
        for graph, own in zip(self.graphs, params, strict=False):
            laid_out = (graph.transposed(*pair) if transposes else pair for pair in own.items())
            self.params.append({name: place(array, self.mesh) for name, array in laid_out})

    def under(self, arrays: list[Params]) -> "Compiled":
        """A copy with other interventions, which shares the weights and what is compiled."""
        changed = copy.copy(self)
        changed.interventions = arrays
        return changed

    def is_little(self, tokens: float) -> bool:
        return is_little(tokens, sum(graph.parameter_count for graph in self.graphs))

    def for_tokens(self, tokens: float) -> "Compiled":
        """A copy for a program that will read so many."""
        changed = copy.copy(self)
        changed.once = self.once and self.is_little(tokens)
        return changed

    def groups(self, count: int) -> Iterator[tuple["Compiled", range]]:
        """Those of so many texts that have the same interventions."""
        if len(self.interventions) == 1:
            yield self, range(count)
            return
        if len(self.interventions) != count:
            raise UserError(
                f"The patch has a part for each of {len(self.interventions)} texts, and this call "
                f"has {count}. Give as many texts, or a patch for one."
            )
        yield from ((self.under([x]), range(at, at + 1)) for at, x in enumerate(self.interventions))

    def __call__(self, function: Callable[..., Any], *inputs: Any, **static: Any) -> Any:
        searches = function in (start_rows, search_rows, prefill_copies, step_from)
        precision = self.precision or ("default" if searches else "highest")
        if jax.default_backend() == "cpu":  # where all are the same, one compilation serves
            precision = "default"
        static["once"] = self.once and cpu_options(once=True) != cpu_options()
        if (key := (function, precision, *static.items())) not in self._functions:
            self._functions[key] = compile_function(
                function, self.graphs, self.mesh, self.dtype, precision, **static
            )
        first, *others = self.params
        return self._functions[key]([first | self.interventions[0], *others], *inputs)

    def fetch(self, function: Callable[..., Any], *inputs: Any, **static: Any) -> Any:
        """The result as NumPy arrays."""
        with memory_errors(TO_SAVE_MEMORY):
            return jax.device_get(self(function, *inputs, **static))


class DecodeState(NamedTuple):
    """A batch of searches, whose rows are refilled as they end. It stays on the devices."""

    fixed: list[Any]  # each model's reading of each row's source
    searches: Searches


@lru_cache(32)  # for a model that is loaded again, as with other heads removed
def compile_function(
    function: Callable[..., Any],
    graphs: Sequence[GraphDefinition],
    mesh: Mesh,
    dtype: str,
    precision: str,
    packed: bool = False,
    once: bool = False,
    **static: Any,
) -> Callable[..., Any]:
    """`function(models, *inputs)` as a function of `(params, *inputs)`, with rows over devices.

    A decode state, as the first input, is consumed.
    """

    def on_device(params: Sequence[Params], inputs: tuple[Any, ...]) -> Any:
        with jax.default_matmul_precision(precision):
            models = [b.bind(p, dtype, packed=packed) for b, p in zip(graphs, params, strict=True)]
            return function(models, *inputs, **static)

    rows = WHOLE if function in (prefill_copies, step_from) else BY_ROWS  # their rows interact
    spread = jax.shard_map(
        on_device, mesh=mesh, in_specs=(WHOLE, rows), out_specs=rows, check_vma=False
    )

    def call(params: Sequence[Params], *inputs: Any) -> Any:
        return spread(params, inputs)

    call.__name__ = function.__name__  # for profiles
    donated = [1] if function in (admit_rows, search_rows) else []
    # Else XLA fuses the output layer with the softmax, which slows each step by a tenth.
    fusion = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    options = cpu_options(once, xla_cpu_experimental_ynn_fusion_type=fusion)
    return within_memory(jax.jit(call, donate_argnums=donated, compiler_options=options))


def mix(log_probs: Sequence[Array]) -> Array:
    """The log of the models' mean probability."""
    if len(log_probs) == 1:
        return log_probs[0]
    return jax.nn.logsumexp(jnp.stack(log_probs), axis=0) - math.log(len(log_probs))


def step_all(
    models: Models, fixed: list[Any], moving: list[Any], previous: Int[Array, "batch"]
) -> tuple[Float[Array, "batch vocab"], list[Any]]:
    """The log-probabilities of the next token, and each model's moving state."""
    steps = [
        model.step(DecoderState(*own), previous)
        for model, *own in zip(models, fixed, moving, strict=True)
    ]
    log_probs = mix([jax.nn.log_softmax(logits) for logits, _ in steps])
    return log_probs, [state.moving for _, state in steps]


def start_rows(
    models: Models,
    source: Rows | None,
    requests: Requests,
    *,
    width: int,
    options: SearchOptions,
    window: int | None = None,
) -> DecodeState:
    """Searches that have taken no step: the sources are encoded, or the prompts prefilled.

    Neither is longer than `width`. With a `window`, a model never sees more tokens than that.
    """
    capacity = requests.prefixes.shape[1]
    window = min(window or capacity, capacity)
    seen = jnp.minimum(requests.prompted, window)
    if source is None:
        text = _context(requests.prefixes, requests.prompted, seen, min(width, window))
        states = [model.prefill(text, window) for model in models]
    else:
        states = [model.start(source, capacity, width) for model in models]
    searches = loop.begin([state.moving for state in states], requests, options)
    searches = searches._replace(pause_at=searches.time + window - seen + 1)
    return DecodeState([state.fixed for state in states], searches)


def search_rows(
    models: Models,
    decoding: DecodeState,
    until: Int[Array, "1 2"],
    *,
    options: SearchOptions,
    window: int | None = None,
) -> tuple[DecodeState, tuple[Bool[Array, "batch"], SearchResult]]:
    """`until` has the last two arguments of `advance`. Also returns which rows run, and results."""
    fixed, searches = decoding
    if window and window < searches.beam.tokens.shape[-1]:
        paused = searches.running() & ~searches.active()
        slide = partial(_slide_windows, models, paused, window)
        searches = jax.lax.cond(paused.any(), slide, lambda same: same, searches)
    searches = loop.advance(partial(step_all, models, fixed), searches, options, *until[0])
    return DecodeState(fixed, searches), (searches.running(), loop.results(searches, options))


def _slide_windows(
    models: Models, full: Bool[Array, "batch"], window: int, searches: Searches
) -> Searches:
    """In the rows whose window is full, each hypothesis reads its later half again."""
    seen = window // 2 + 1

    def prefill(hypothesis: tuple[Int[Array, "batch capacity"], list[Any]]) -> list[Any]:
        tokens, old = hypothesis
        text = _context(tokens, searches.time, jnp.full_like(searches.time, seen), seen)
        return keep_where(full, [model.prefill(text, window).moving for model in models], old)

    # One after another, since cuDNN's attention with a mask cannot stand under vmap.
    state = jax.lax.map(prefill, (searches.beam.tokens.swapaxes(0, 1), searches.state))
    pause_at = jnp.where(full, searches.time + window - seen + 1, searches.pause_at)
    return searches._replace(state=state, pause_at=pause_at)


def _context(tokens: Int[Array, "batch capacity"], end: Array, count: Array, width: int) -> Rows:
    """The `count` tokens before `end`, less the last, which the next step reads."""
    slots = jnp.arange(width)
    real = (slots < count[:, None] - 1).astype(jnp.int32)
    own = jnp.take_along_axis(tokens, (end - count)[:, None] + slots, axis=1, mode="clip")
    return Rows(own * real, real, slots * real)


def empty_state(models: Models, new: DecodeState, *, batch_size: int) -> DecodeState:
    """`batch_size` rows on each device, shaped as those of `new`. None of them is running."""

    def rows(x: Array, axis: int = 0) -> Array:
        return jnp.zeros((*x.shape[:axis], batch_size, *x.shape[axis + 1 :]), x.dtype)

    fixed, own = jax.tree.map(rows, (new.fixed, new.searches[:-1]))
    state = jax.tree.map(partial(rows, axis=1), new.searches.state)
    return DecodeState(fixed, Searches._make([*own, state]))


def admit_rows(
    models: Models, decoding: DecodeState, new: DecodeState, rows: Int[Array, "new"]
) -> DecodeState:
    fixed = jax.tree.map(lambda a, b: a.at[rows].set(b, mode="drop"), decoding.fixed, new.fixed)
    return DecodeState(fixed, decoding.searches.put(rows, new.searches))


def prefill_copies(models: Models, text: Rows, *, capacity: int, copies: int) -> Any:
    """The fixed and the moving states after one text, in so many rows."""
    states = [model.prefill(text, capacity) for model in models]
    both = [state.fixed for state in states], [state.moving for state in states]
    return jax.tree.map(partial(jnp.repeat, repeats=copies, axis=0), both)


def step_from(
    models: Models, states: Any, parents: Int[Array, "batch"], tokens: Int[Array, "batch"]
) -> tuple[Float[Array, "batch vocab"], Any]:
    """Each row takes its parent's state, and reads its token."""
    fixed, moving = states
    log_probs, moving = step_all(models, fixed, jax.tree.map(lambda x: x[parents], moving), tokens)
    return log_probs, (fixed, moving)


def state_rows(models: Models, batch: Batch) -> list[Float[Array, "batch target features"]]:
    """Under teacher forcing, what each model's output layer reads."""
    return [model.states(batch)[0] for model in models]


def score_states(
    models: Models, states: list[Float[Array, "count features"]], tokens: Int[Array, "count"]
) -> tuple[Float[Array, "count"], Bool[Array, "count"]]:
    """Each token's log-probability, and whether it is the likeliest."""
    log_probs = mix([jax.nn.log_softmax(m.project(s)) for m, s in zip(models, states, strict=True)])
    own = jnp.take_along_axis(log_probs, tokens[:, None], axis=1)[:, 0]
    return own, log_probs.argmax(axis=1) == tokens


def project_states(
    models: Models, states: list[Float[Array, "count features"]], *, from_stream: bool
) -> Float[Array, "count vocab"]:
    """The logits, or an ensemble's log-probabilities. The residual stream gets the last norm."""
    if from_stream:
        (model,), (x,) = models, states
        norm = model.decoder.stack.final_norm or (lambda same: same)  # type: ignore[attr-defined]
        states = [model.output_states(norm(x.astype(model.dtype)))]
    logits = [model.project(own) for model, own in zip(models, states, strict=True)]
    return logits[0] if len(models) == 1 else mix(list(map(jax.nn.log_softmax, logits)))


def attend_rows(models: Models, batch: Batch) -> dict[str, Weights]:
    (model,) = models
    memory, decoded = model.run(batch)
    return {
        "cross": decoded.cross_weights,
        "encoder": memory.weights,
        "decoder": decoded.self_weights,
    }


def embed_rows(models: Models, batch: Batch) -> Float[Array, "batch features"]:
    (model,) = models
    return model.encode(batch.source).summary.astype(jnp.float32)
