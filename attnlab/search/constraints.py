"""Which tokens may come next."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.batch import END, PAD
from attnlab.search.options import SearchOptions


def candidates(
    log_probs: Float[Array, "batch beam vocab"],
    tokens: Int[Array, "batch beam capacity"],
    time: Int[Array, "batch"],
    forced: Int[Array, "batch"],
    prompted: Int[Array, "batch"],
    options: SearchOptions,
) -> tuple[Float[Array, "batch beam candidates"], Int[Array, "batch beam candidates"]]:
    """Returns the log-probabilities and ids of the tokens that search may choose next.

    A banned token has -inf. The rest is not renormalised, so that scores stay the model's.
    `forced` is the token that each row must take, or PAD if it is free. It overrules all else.
    """
    time, forced, vocab = time[:, None, None], forced[:, None, None], log_probs.shape[-1]
    min_time = prompted[:, None, None] + options.min_length * bool(options.ends)
    blocks_repeats = 0 < options.no_repeat_ngram <= tokens.shape[-1]
    ids = jnp.broadcast_to(jnp.arange(vocab), log_probs.shape)
    if not (options.sample or blocks_repeats) and vocab > (
        count := options.width + 1 + max(len(options.ends), 1)
    ):
        # PAD and the end tokens may be banned, so this takes more tokens than the beam holds.
        # XLA's fast top-k needs two axes.
        ids = jax.lax.top_k(log_probs.reshape(-1, vocab), count)[1].reshape(*ids.shape[:2], count)
        ids = jnp.where(forced == PAD, ids, jnp.where(jnp.arange(count) == 0, forced, PAD))
        log_probs = jnp.take_along_axis(log_probs, ids, axis=-1)
    banned = (ids == PAD) | (jnp.isin(ids, jnp.array([END, *options.ends])) & (time < min_time))
    if blocks_repeats:
        banned |= _repeats(tokens, time, options.no_repeat_ngram, vocab) | (log_probs == -jnp.inf)
        banned &= ~(banned.all(axis=-1, keepdims=True) & (ids == END))  # leave a way out
    return jnp.where(jnp.where(forced == PAD, banned, ids != forced), -jnp.inf, log_probs), ids


def _repeats(
    tokens: Int[Array, "batch beam capacity"], time: Int[Array, "batch 1 1"], size: int, vocab: int
) -> Bool[Array, "batch beam vocab"]:
    """Marks the tokens that would complete an n-gram which the hypothesis already holds."""
    starts, context = jnp.arange(tokens.shape[-1] - size + 1), jnp.arange(size - 1)
    latest = jnp.take_along_axis(tokens, jnp.maximum(time - size + 1, 0) + context, -1)[:, :, None]
    matches = (tokens[..., starts[:, None] + context] == latest).all(axis=-1)
    followers = jnp.where(matches & (starts + size <= time), tokens[..., size - 1 :], PAD)
    nothing = jnp.zeros((*tokens.shape[:2], vocab), bool)
    return jnp.put_along_axis(nothing, followers, True, axis=-1, inplace=False)
