"""The search loop, which greedy search, sampling and beam search share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.data.tokenizers import END, PAD
from attnlab.search.choices import extend_beam, sample
from attnlab.search.constraints import constrain
from attnlab.search.options import SearchOptions

# (state, previous token) -> (log-probabilities of the next, state), for one hypothesis of each
# row. It is mapped over the beam, so whatever it closes over is shared by the beams, not copied.
Step = Callable[[Any, Int[Array, "batch"]], tuple[Float[Array, "batch vocab"], Any]]


class Requests(NamedTuple):
    """What differs from row to row."""

    limits: Int[Array, "batch"]  # the most tokens, END included; 0 for an empty row
    prefixes: Int[Array, "batch capacity"]  # forced tokens, then PAD
    numbers: Int[Array, "batch"]  # folded into the seed


class Beam(NamedTuple):
    tokens: Int[Array, "batch beam capacity"]
    token_log_probs: Float[Array, "batch beam capacity"]
    lengths: Int[Array, "batch beam"]
    log_probs: Float[Array, "batch beam"]  # -inf in an unused slot
    finished: Bool[Array, "batch beam"]  # by END, not by the limit
    growing: Bool[Array, "batch beam"]


class SearchResult(NamedTuple):
    best: Beam  # the n best: finished ones first, then by score
    scores: Float[Array, "batch n_best"]  # normalised by length
    complete: Bool[Array, "batch"]  # False if the capacity ran out before the row's limit


def length_penalty(lengths: Array, options: SearchOptions) -> Array:
    """n^alpha, or ((5 + n) / 6)^alpha"""
    lengths = jnp.maximum(lengths, 1)
    return ((5 + lengths) / 6 if options.length_penalty == "gnmt" else lengths) ** options.alpha


def search(step: Step, state: Any, requests: Requests, options: SearchOptions) -> SearchResult:
    """Searches each row. The arrays of `state` lead with the batch axis."""
    (batch, capacity), width = requests.prefixes.shape, options.width
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(options.seed), requests.numbers)

    def advance(carry: tuple[Array, Beam, Any]) -> tuple[Array, Beam, Any]:
        time, beam, state = carry
        previous = jnp.where(time > 0, beam.tokens[..., time - 1], PAD)
        log_probs, state = jax.vmap(step, in_axes=1, out_axes=1)(state, previous)
        allowed = constrain(log_probs, beam.tokens, time, requests.prefixes[:, time], options)
        parents = jnp.broadcast_to(jnp.arange(width), (batch, width))
        rows = jnp.arange(batch)[:, None]
        if options.sample:
            tokens = sample(allowed, jax.vmap(jax.random.fold_in, (0, None))(keys, time), options)
        elif width == 1:
            tokens = allowed.argmax(axis=-1)
        else:
            parents, tokens, used = extend_beam(allowed, beam.log_probs, beam.growing)
            beam, state = jax.tree.map(lambda x: x[rows, parents], (beam, state))
            beam = _drop(beam, ~used)
        beam = _append(beam, time, tokens, log_probs[rows, parents, tokens], requests.limits)
        return time + 1, _drop(beam, _hopeless(beam, requests.limits, options)), state

    def goes_on(carry: tuple[Array, Beam, Any]) -> Array:
        time, beam, _ = carry
        return (time < capacity) & beam.growing.any()

    # Samples all start at once. A beam starts from one hypothesis, or its slots would be alike.
    started = (requests.limits[:, None] > 0) & ((jnp.arange(width) == 0) | options.sample)
    beam = Beam(
        tokens=jnp.full((batch, width, capacity), PAD, jnp.int32),
        token_log_probs=jnp.zeros((batch, width, capacity), jnp.float32),
        lengths=jnp.zeros((batch, width), jnp.int32),
        log_probs=jnp.where(started, jnp.float32(0), -jnp.inf),
        finished=jnp.zeros((batch, width), bool),
        growing=started,
    )
    state = jax.tree.map(lambda x: jnp.repeat(x[:, None], width, axis=1), state)
    _, beam, _ = jax.lax.while_loop(goes_on, advance, (jnp.int32(0), beam, state))

    scores = beam.log_probs / length_penalty(beam.lengths, options)
    order = jnp.lexsort((-scores, ~beam.finished))[:, : options.n_best]
    best, scores = jax.tree.map(lambda x: x[jnp.arange(batch)[:, None], order], (beam, scores))
    return SearchResult(best, scores, ~beam.growing.any(axis=1))


def _append(beam: Beam, time: Array, tokens: Array, log_probs: Array, limits: Array) -> Beam:
    tokens = jnp.where(beam.growing, tokens, PAD)
    log_probs = jnp.where(beam.growing, log_probs, 0)
    return Beam(
        tokens=beam.tokens.at[..., time].set(tokens),
        token_log_probs=beam.token_log_probs.at[..., time].set(log_probs),
        lengths=beam.lengths + beam.growing,
        log_probs=beam.log_probs + log_probs,
        finished=beam.finished | (tokens == END),
        growing=beam.growing & (tokens != END) & (time + 1 < limits[:, None]),
    )


def _drop(beam: Beam, slots: Bool[Array, "batch beam"]) -> Beam:
    return beam._replace(
        log_probs=jnp.where(slots, -jnp.inf, beam.log_probs),
        finished=beam.finished & ~slots,
        growing=beam.growing & ~slots,
    )


def _hopeless(beam: Beam, limits: Array, options: SearchOptions) -> Bool[Array, "batch beam"]:
    """The growing hypotheses of each row in which none of them can reach the n best.

    A log-probability only falls, so a score can at best rise to log p / penalty(limit).
    """
    scores = beam.log_probs / length_penalty(beam.lengths, options)
    to_beat = jnp.sort(jnp.where(beam.finished, scores, -jnp.inf))[:, -options.n_best]
    hope = jnp.where(beam.growing, beam.log_probs, -jnp.inf).max(axis=1)
    return beam.growing & (hope / length_penalty(limits, options) < to_beat)[:, None]
