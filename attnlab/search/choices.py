"""How the next token is chosen: by sampling, or by keeping the best of a beam."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from attnlab.search.options import SearchOptions


def sample(
    log_probs: Float[Array, "batch samples vocab"], keys: PRNGKeyArray, options: SearchOptions
) -> Int[Array, "batch samples"]:
    """Applies the temperature, then top-k, then top-p, and draws a token for each sample.

    Each row has its own random key, so the result does not depend on the batching.
    """
    logits = log_probs / options.temperature
    if options.top_k or options.top_p < 1:
        vocab = logits.shape[-1]
        logits, tokens = jax.lax.top_k(logits, min(options.top_k or vocab, vocab))
        probabilities = jax.nn.softmax(logits)
        mass_before = jnp.cumsum(probabilities, axis=-1) - probabilities
        kept = (mass_before < options.top_p).at[..., 0].set(True)
        ranks = jax.vmap(jax.random.categorical)(keys, jnp.where(kept, logits, -jnp.inf))
        return jnp.take_along_axis(tokens, ranks[..., None], axis=-1)[..., 0]
    return jax.vmap(jax.random.categorical)(keys, logits)


def extend_beam(
    log_probs: Float[Array, "batch beam vocab"],
    totals: Float[Array, "batch beam"],
    growing: Bool[Array, "batch beam"],
) -> tuple[Int[Array, "batch beam"], Int[Array, "batch beam"], Bool[Array, "batch beam"]]:
    """Chooses the next beam. Returns each slot's parent slot, its candidate, and whether it is
    used.

    A hypothesis that has ended keeps a slot, and the growing ones compete for the rest. So a beam
    of 1 is greedy search, and the beam ends up as the n-best list.
    """
    batch, beam, vocab = log_probs.shape
    per_slot = min(beam, vocab)
    # XLA's fast top-k on a CPU needs two axes.
    best, tokens = jax.lax.top_k(log_probs.reshape(-1, vocab), per_slot)
    ended = ~growing & jnp.isfinite(totals)
    stays = jnp.where(ended[..., None] & (jnp.arange(per_slot) == 0), jnp.inf, -jnp.inf)
    candidates = jnp.where(growing[..., None], totals[..., None] + best.reshape(stays.shape), stays)
    priorities, chosen = jax.lax.top_k(candidates.reshape(batch, -1), beam)
    order = _assign_slots(chosen // per_slot)
    priorities, chosen = (jnp.take_along_axis(x, order, axis=1) for x in (priorities, chosen))
    tokens = jnp.take_along_axis(tokens.reshape(batch, -1), chosen, axis=1)
    return chosen // per_slot, tokens, priorities > -jnp.inf


def _assign_slots(parents: Int[Array, "batch beam"]) -> Int[Array, "batch beam"]:
    """Picks a child for each slot. A parent's first child stays in the parent's slot.

    The other children fill the free slots, so that few states have to be copied.
    """
    slots = jnp.arange(parents.shape[1])
    is_child = parents[:, None, :] == slots[:, None]  # (batch, slot, child)
    has_child, first_child = is_child.any(axis=2), is_child.argmax(axis=2)
    is_first = jnp.take_along_axis(first_child, parents, axis=1) == slots
    others, free = jnp.argsort(is_first, axis=1), jnp.cumsum(~has_child, axis=1) - 1
    return jnp.where(has_child, first_child, jnp.take_along_axis(others, free, axis=1))


def reorder_state(
    state: PyTree, parents: Int[Array, "batch beam"], needed: Bool[Array, "batch beam"]
) -> PyTree:
    """Gives each needed slot its parent's state. The state's first axes are (beam, batch)."""
    batch, beam = parents.shape

    def gather_all(state: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[parents.T, jnp.arange(batch)], state)

    def copy_those_that_move(state: PyTree) -> PyTree:
        """Copies in place. A slot that is read keeps a child, and so is never written."""
        moves = needed & (parents != jnp.arange(beam))
        rows, slots = jnp.nonzero(moves, size=moves.size)

        def copy(index: Array, state: PyTree) -> PyTree:
            row, slot = rows[index], slots[index]
            parent_state = jax.tree.map(lambda x: x[parents[row, slot], row], state)
            parent_state, state = jax.lax.optimization_barrier(
                (parent_state, state)
            )  # else XLA copies all
            return jax.tree.map(lambda x, new: x.at[slot, row].set(new), state, parent_state)

        return jax.lax.fori_loop(0, moves.sum(), copy, state)

    return copy_those_that_move(state) if jax.default_backend() == "cpu" else gather_all(state)
