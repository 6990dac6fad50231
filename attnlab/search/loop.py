"""The search loop, which greedy search, sampling and beam search share.

Each row counts its own steps, so that a row that has ended can make way for another sentence.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.batch import PAD, START, UNKNOWN
from attnlab.search.choices import extend_beam, reorder_state, sample
from attnlab.search.constraints import candidates
from attnlab.search.options import SearchOptions

# (state, previous token) -> (log-probabilities of the next, state), for one hypothesis of each
# row. It is mapped over the beam, so whatever it closes over is shared by the beams, not copied.
Step = Callable[[PyTree, Int[Array, "batch"]], tuple[Float[Array, "batch vocab"], PyTree]]


class Requests(NamedTuple):
    """The inputs of the search in each row."""

    limits: Int[Array, "batch"]  # the most tokens, END included; 0 for an empty row
    prefixes: Int[Array, "batch capacity"]  # forced tokens, then PAD
    numbers: Int[Array, "batch"]  # these are folded into the seed of sampling
    prompted: Int[Array, "batch"]  # how many of the forced tokens are a prompt, and get no steps


class Beam(NamedTuple):
    tokens: Int[Array, "batch beam capacity"]
    token_log_probs: Float[Array, "batch beam capacity"]
    lengths: Int[Array, "batch beam"]
    log_probs: Float[Array, "batch beam"]  # -inf in an unused slot
    finished: Bool[Array, "batch beam"]  # ended by END, and not by the length limit
    growing: Bool[Array, "batch beam"]


class Searches(NamedTuple):
    """A search under way in each row."""

    requests: Requests
    time: Int[Array, "batch"]  # the number of tokens so far
    pause_at: Int[Array, "batch"]  # the time at which the row waits for a new state
    beam: Beam
    state: PyTree  # the model's decode state, whose first axes are (beam, batch)

    def running(self) -> Bool[Array, "batch"]:
        return (self.time < self.beam.tokens.shape[-1]) & self.beam.growing.any(axis=1)

    def active(self) -> Bool[Array, "batch"]:
        return self.running() & (self.time < self.pause_at)

    def put(self, rows: Int[Array, "new"], new: "Searches") -> "Searches":
        """Replaces these rows with the `new` searches. An index past the last row is ignored."""
        fields = jax.tree.map(lambda a, b: a.at[rows].set(b, mode="drop"), self[:-1], new[:-1])
        state = jax.tree.map(lambda a, b: a.at[:, rows].set(b, mode="drop"), self.state, new.state)
        return Searches._make([*fields, state])


class SearchResult(NamedTuple):
    best: Beam  # the n best: finished ones first, then by score
    scores: Float[Array, "batch n_best"]  # normalised by length
    complete: Bool[Array, "batch"]  # False if the capacity ran out before the row's limit


def length_penalty(lengths: Array, options: SearchOptions) -> Array:
    """n^alpha, or ((5 + n) / 6)^alpha"""
    lengths = jnp.maximum(lengths, 1)
    return ((5 + lengths) / 6 if options.length_penalty == "gnmt" else lengths) ** options.alpha


def begin(state: PyTree, requests: Requests, options: SearchOptions) -> Searches:
    """Starts the searches from a `state` that has read each prompt except its last token."""
    (batch, capacity), width = requests.prefixes.shape, options.width
    # Samples all start at once. A beam starts from one hypothesis, or its slots would be alike.
    started = (requests.limits[:, None] > 0) & ((jnp.arange(width) == 0) | options.sample)
    prompts = jnp.where(jnp.arange(capacity) < requests.prompted[:, None], requests.prefixes, PAD)
    beam = Beam(
        tokens=jnp.broadcast_to(prompts[:, None], (batch, width, capacity)),
        token_log_probs=jnp.zeros((batch, width, capacity), jnp.float32),
        lengths=jnp.zeros((batch, width), jnp.int32),
        log_probs=jnp.where(started, jnp.float32(0), -jnp.inf),
        finished=jnp.zeros((batch, width), bool),
        growing=started,
    )
    state = jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape)), state)
    return Searches(requests, requests.prompted, jnp.full(batch, capacity, jnp.int32), beam, state)


def advance(
    step: Step,
    searches: Searches,
    options: SearchOptions,
    max_active: Array | int = 0,
    one_step: Array | int = 0,
) -> Searches:
    """Takes steps until at most `max_active` rows are active, or with `one_step` only one step."""
    requests, (batch, width, _) = searches.requests, searches.beam.tokens.shape
    rows = jnp.arange(batch)[:, None]

    def take_step(searches: Searches) -> Searches:
        _, time, pause_at, beam, state = searches
        running = searches.active()
        previous = jnp.where(time[:, None] > 0, beam.tokens[rows[:, 0], :, time - 1], START)
        log_probs, state = jax.vmap(step, out_axes=(1, 0))(state, previous.T)
        forced = requests.prefixes[rows[:, 0], time]
        if not options.writes_unknown:
            log_probs = log_probs.at[..., UNKNOWN].set(-jnp.inf)
        allowed, ids = candidates(log_probs, beam.tokens, time, forced, requests.prompted, options)
        parents = jnp.broadcast_to(jnp.arange(width), (batch, width))
        if options.sample:
            picks = sample(allowed, _sampling_keys(options.seed, requests.numbers, time), options)
        elif width == 1:
            picks = allowed.argmax(axis=-1)
        else:
            parents, picks, used = extend_beam(allowed, beam.log_probs, beam.growing)
            beam = _drop(jax.tree.map(lambda x: x[rows, parents], beam), ~used)
            state = reorder_state(state, parents, beam.growing & running[:, None])
        tokens = ids[rows, parents, picks]
        chosen = log_probs[rows, parents, tokens]
        beam = _append(beam, time, tokens, chosen, requests.limits, options)
        beam = _drop(beam, _prunable(beam, requests.limits, options))
        beam = jax.tree.map(
            lambda new, old: jnp.where(running, new.T, old.T).T, beam, searches.beam
        )
        return Searches(requests, time + running, pause_at, beam, state)

    def goes_on(now: Searches) -> Array:
        has_stepped = (now.time != searches.time).any()
        return (now.active().sum() > max_active) & ~(has_stepped & (one_step != 0))

    return jax.lax.while_loop(goes_on, take_step, searches)


def results(searches: Searches, options: SearchOptions) -> SearchResult:
    """Ranks each row's hypotheses. The ranking is final for rows that are no longer running."""
    beam = searches.beam
    scores = beam.log_probs / length_penalty(beam.lengths, options)
    order = jnp.lexsort((-scores, ~beam.finished))[:, : options.n_best]
    best, scores = jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], order], (beam, scores))
    return SearchResult(best, scores, ~beam.growing.any(axis=1))


@partial(jax.vmap, in_axes=(None, 0, 0))
def _sampling_keys(seed: int, number: Array, time: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number), time)


def _append(
    beam: Beam, time: Array, tokens: Array, log_probs: Array, limits: Array, options: SearchOptions
) -> Beam:
    tokens = jnp.where(beam.growing, tokens, PAD)
    log_probs = jnp.where(beam.growing, log_probs, 0)
    ends = jnp.isin(tokens, jnp.array(options.ends, jnp.int32))
    now = jnp.arange(beam.tokens.shape[-1]) == time[:, None, None]
    return Beam(
        tokens=jnp.where(now, tokens[..., None], beam.tokens),
        token_log_probs=jnp.where(now, log_probs[..., None], beam.token_log_probs),
        lengths=beam.lengths + beam.growing,
        log_probs=beam.log_probs + log_probs,
        finished=beam.finished | ends,
        growing=beam.growing & ~ends & (time + 1 < limits)[:, None],
    )


def _drop(beam: Beam, slots: Bool[Array, "batch beam"]) -> Beam:
    return beam._replace(
        log_probs=jnp.where(slots, -jnp.inf, beam.log_probs),
        finished=beam.finished & ~slots,
        growing=beam.growing & ~slots,
    )


def _prunable(beam: Beam, limits: Array, options: SearchOptions) -> Bool[Array, "batch beam"]:
    """Marks the growing hypotheses of each row in which none of them can reach the n best.

    A log-probability only falls, so a score can at best rise to log p / penalty(limit).
    """
    scores = beam.log_probs / length_penalty(beam.lengths, options)
    to_beat = jnp.sort(jnp.where(beam.finished, scores, -jnp.inf))[:, -options.n_best]
    best_growing = jnp.where(beam.growing, beam.log_probs, -jnp.inf).max(axis=1)
    return beam.growing & (best_growing / length_penalty(limits, options) < to_beat)[:, None]
