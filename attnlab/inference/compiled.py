"""The functions that run on the devices, on batches of ids. Several models act as one ensemble."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.call import keep_where
from attnlab.batch import Batch, Rows
from attnlab.errors import UserError
from attnlab.inference import interventions
from attnlab.models.graph import GraphDefinition, Params
from attnlab.models.interfaces import DecoderState, Weights
from attnlab.models.seq2seq import Seq2Seq
from attnlab.runtime.compiling import jit, with_memory_check
from attnlab.runtime.devices import BY_ROWS, WHOLE, make_mesh, memory_errors, place
from attnlab.search import loop
from attnlab.search.loop import Requests, Searches, SearchResult
from attnlab.search.options import SearchOptions

Result = TypeVar("Result")
Models = Sequence[Seq2Seq]
ROWS_PER_DEVICE = 64
TO_SAVE_MEMORY = (
    "Lower --batch_size or --beam_size (in training, search.beam_size), or split very long lines."
)


class Compiled:
    """Holds the weights of one model or an ensemble, and runs this file's functions with them.

    `precision` is that of float32 matrix products. By default it is the highest, except in search.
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
        self.mesh, self.given_batch_size = make_mesh(), batch_size
        self.batch_size = batch_size or ROWS_PER_DEVICE * self.mesh.size
        self.params = self._on_devices(params)
        # The arrays that remove or patch heads: one set for all texts, or a set for each text.
        self.interventions = [interventions.as_arrays(self.graphs[0], (), {})]
        self._functions: dict[object, Callable] = {}

    def _on_devices(self, params: Sequence[Params]) -> list[Params]:
        if jax.default_backend() == "cpu" and self.dtype == "float32":
            params = [graph.transposed(x) for graph, x in zip(self.graphs, params, strict=False)]
        return [{name: place(array, self.mesh) for name, array in x.items()} for x in params]

    def with_params(self, params: Sequence[Params]) -> "Compiled":
        """Returns a copy with other weights, which shares the compiled functions."""
        changed = copy.copy(self)
        changed.params = self._on_devices(params)
        return changed

    def with_second(self, other: "Compiled") -> "Compiled":
        """Returns a copy whose functions get two models: this one, and then the other."""
        both = copy.copy(self)
        both.graphs, both.params = (
            (self.graphs[0], other.graphs[0]),
            [self.params[0], other.params[0]],
        )
        both._functions = {}
        return both

    def with_relative(self, graph: GraphDefinition, own_params: Params) -> "Compiled":
        """Makes a model whose weights, but for `own_params`, are the arrays of this one."""
        relative = Compiled(
            [graph], [own_params], self.given_batch_size, self.dtype, self.precision
        )
        shared_names = graph.shapes.keys() - own_params.keys()
        relative.params[0] |= {
            name: array
            for name, array in self.params[0].items()
            if name.removesuffix(".T") in shared_names
        }
        return relative

    def with_interventions(self, arrays: list[Params]) -> "Compiled":
        """Returns a copy with other interventions, which shares the weights and the functions."""
        changed = copy.copy(self)
        changed.interventions = arrays
        return changed

    def by_intervention(self, text_count: int) -> Iterator[tuple["Compiled", range]]:
        """Groups the texts of a call by their interventions, and gives a model for each group."""
        if len(self.interventions) == 1:
            yield self, range(text_count)
            return
        if len(self.interventions) != text_count:
            raise UserError(
                f"The patch has a part for each of {len(self.interventions)} texts, and this call "
                f"has {text_count}. Give as many texts, or a patch for one."
            )
        for index, arrays in enumerate(self.interventions):
            yield self.with_interventions([arrays]), range(index, index + 1)

    def __call__(
        self, function: Callable[..., Result], *inputs: PyTree, **static: object
    ) -> Result:
        """Runs `function(models, *inputs, **static)`. The result stays on the devices."""
        searches = function in (start_rows, search_rows, prefill_copies, step_from)
        precision = self.precision or ("default" if searches else "highest")
        if jax.default_backend() == "cpu":  # all precisions are equal there, so one program serves
            precision = "default"
        if (key := (function, precision, *static.items())) not in self._functions:
            self._functions[key] = compile_function(
                function, self.graphs, self.mesh, self.dtype, precision, **static
            )
        first, *others = self.params
        return self._functions[key]([first | self.interventions[0], *others], *inputs)

    def fetch(self, function: Callable[..., object], *inputs: PyTree, **static: object) -> PyTree:
        """Runs a function as a call does, and returns its result as NumPy arrays."""
        with memory_errors(TO_SAVE_MEMORY):
            return jax.device_get(self(function, *inputs, **static))


class DecodeState(NamedTuple):
    """A batch of searches, whose rows are refilled as they end. It stays on the devices."""

    fixed: list[PyTree]  # for each model, what it has computed from each row's source
    searches: Searches


@lru_cache(32)  # a model that is loaded again, say with other heads removed, compiles nothing
def compile_function(
    function: Callable[..., Result],
    graphs: Sequence[GraphDefinition],
    mesh: Mesh,
    dtype: str,
    precision: str,
    packed: bool = False,
    **static: object,
) -> Callable[..., Result]:
    """Turns `function(models, *inputs)` into a compiled function of `(params, *inputs)`.

    Each device takes a share of the rows. If the first input is a decode state, its buffers are
    donated to the result.
    """

    def on_device(params: Sequence[Params], inputs: PyTree) -> Result:
        with jax.default_matmul_precision(precision):
            models = [
                graph.bind(weights, dtype, packed=packed)
                for graph, weights in zip(graphs, params, strict=True)
            ]
            return function(models, *inputs, **static)

    rows = WHOLE if function in (prefill_copies, step_from) else BY_ROWS  # their rows interact
    sharded = jax.shard_map(
        on_device, mesh=mesh, in_specs=(WHOLE, rows), out_specs=rows, check_vma=False
    )

    def call(params: Sequence[Params], *inputs: PyTree) -> Result:
        return sharded(params, inputs)

    call.__name__ = function.__name__  # profiles show this name
    donated = [1] if function in (admit_rows, search_rows) else []
    return with_memory_check(jit(call, "inference", donate_argnums=donated))


def mix(log_probs: Sequence[Array]) -> Array:
    """The log of the models' mean probability."""
    if len(log_probs) == 1:
        return log_probs[0]
    return jax.nn.logsumexp(jnp.stack(log_probs), axis=0) - math.log(len(log_probs))


def step_all(
    models: Models, fixed: list[PyTree], moving: list[PyTree], previous: Int[Array, "batch"]
) -> tuple[Float[Array, "batch vocab"], list[PyTree]]:
    """Steps every model. Returns the next token's log-probabilities and the new moving states."""
    steps = [
        model.step(DecoderState(*state_parts), previous)
        for model, *state_parts in zip(models, fixed, moving, strict=True)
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
    """Begins a search in each row, by encoding its source or prefilling its prompt.

    No source or prompt is longer than `width`. With a `window`, the model never sees more tokens
    than that.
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
    """Advances the searches. Also returns which rows are still running, and the results so far.

    `until` holds the last two arguments of `loop.advance`, which say when to pause.
    """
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
    """Where a row's window is full, drops the earlier half and prefills the later half again."""
    seen = window // 2 + 1

    def prefill(hypothesis: tuple[Int[Array, "batch capacity"], list[PyTree]]) -> list[PyTree]:
        tokens, old = hypothesis
        text = _context(tokens, searches.time, jnp.full_like(searches.time, seen), seen)
        return keep_where(full, [model.prefill(text, window).moving for model in models], old)

    # The hypotheses take turns, since cuDNN's attention with a mask does not work under vmap.
    state = jax.lax.map(prefill, (searches.beam.tokens.swapaxes(0, 1), searches.state))
    pause_at = jnp.where(full, searches.time + window - seen + 1, searches.pause_at)
    return searches._replace(state=state, pause_at=pause_at)


def _context(tokens: Int[Array, "batch capacity"], end: Array, count: Array, width: int) -> Rows:
    """Takes the `count` tokens before `end`, except the last one, which the next step reads."""
    slots = jnp.arange(width)
    real = (slots < count[:, None] - 1).astype(jnp.int32)
    context = jnp.take_along_axis(tokens, (end - count)[:, None] + slots, axis=1, mode="clip")
    return Rows(context * real, real, slots * real)


def empty_state(models: Models, new: DecodeState, *, batch_size: int) -> DecodeState:
    """Makes `batch_size` idle rows on each device, in the shapes of the rows of `new`."""

    def rows(x: Array, axis: int = 0) -> Array:
        return jnp.zeros((*x.shape[:axis], batch_size, *x.shape[axis + 1 :]), x.dtype)

    fixed, search_fields = jax.tree.map(rows, (new.fixed, new.searches[:-1]))
    state = jax.tree.map(partial(rows, axis=1), new.searches.state)
    return DecodeState(fixed, Searches._make([*search_fields, state]))


def admit_rows(
    models: Models, decoding: DecodeState, new: DecodeState, rows: Int[Array, "new"]
) -> DecodeState:
    """Puts the `new` searches into these rows of the decode state."""
    fixed = jax.tree.map(lambda a, b: a.at[rows].set(b, mode="drop"), decoding.fixed, new.fixed)
    return DecodeState(fixed, decoding.searches.put(rows, new.searches))


def prefill_copies(models: Models, text: Rows, *, capacity: int, copies: int) -> PyTree:
    """Prefills one text, and returns its fixed and moving states repeated in `copies` rows."""
    states = [model.prefill(text, capacity) for model in models]
    both = [state.fixed for state in states], [state.moving for state in states]
    return jax.tree.map(partial(jnp.repeat, repeats=copies, axis=0), both)


def step_from(
    models: Models, states: PyTree, parents: Int[Array, "batch"], tokens: Int[Array, "batch"]
) -> tuple[Float[Array, "batch vocab"], PyTree]:
    """Gives each row its parent's state, and lets it read its token."""
    fixed, moving = states
    log_probs, moving = step_all(models, fixed, jax.tree.map(lambda x: x[parents], moving), tokens)
    return log_probs, (fixed, moving)


def state_rows(models: Models, batch: Batch) -> list[Float[Array, "batch target features"]]:
    """Runs teacher forcing, and returns the vectors that each model's output layer reads."""
    return [model.states(batch)[0] for model in models]


def score_states(
    models: Models, states: list[Float[Array, "count features"]], tokens: Int[Array, "count"]
) -> tuple[Float[Array, "count"], Bool[Array, "count"]]:
    """Returns each token's log-probability, and whether that token is the likeliest."""
    log_probs = mix([jax.nn.log_softmax(m.project(s)) for m, s in zip(models, states, strict=True)])
    token_log_probs = jnp.take_along_axis(log_probs, tokens[:, None], axis=1)[:, 0]
    return token_log_probs, log_probs.argmax(axis=1) == tokens


def project_states(
    models: Models, states: list[Float[Array, "count features"]], *, from_stream: bool
) -> Float[Array, "count vocab"]:
    """Applies the output layer. An ensemble gives log-probabilities instead of logits.

    With `from_stream`, the states come from the residual stream and get the final norm first.
    """
    if from_stream:
        (model,), (x,) = models, states
        norm = model.decoder.stack.final_norm or (lambda same: same)  # type: ignore[attr-defined]
        states = [model.output_states(norm(x.astype(model.dtype)))]
    logits = [
        model.project(model_states) for model, model_states in zip(models, states, strict=True)
    ]
    return logits[0] if len(models) == 1 else mix(list(map(jax.nn.log_softmax, logits)))


def attend_rows(models: Models, batch: Batch) -> dict[str, Weights]:
    """Runs teacher forcing, and returns each layer's attention weights by kind."""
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
