"""Which tokens may come next."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.data.tokenizers import END, PAD
from attnlab.search.options import SearchOptions


def constrain(
    log_probs: Float[Array, "batch beam vocab"],
    tokens: Int[Array, "batch beam capacity"],
    time: Int[Array, "batch"],
    forced: Int[Array, "batch"],
    options: SearchOptions,
) -> Float[Array, "batch beam vocab"]:
    """Gives -inf to what may not come next. The rest is not renormalised: scores stay the model's.

    `forced` is the token that each row must take, or PAD if it is free. It overrules all else.
    """
    vocab, time = jnp.arange(log_probs.shape[-1]), time[:, None, None]
    banned = (vocab == PAD) | ((vocab == END) & (time < options.min_length))
    if 0 < options.no_repeat_ngram <= tokens.shape[-1]:
        banned |= _repeats(tokens, time, options.no_repeat_ngram, len(vocab))
        banned &= ~(banned.all(axis=-1, keepdims=True) & (vocab == END))  # leave a way out
    forced = forced[:, None, None]
    return jnp.where(jnp.where(forced == PAD, banned, vocab != forced), -jnp.inf, log_probs)


def _repeats(
    tokens: Int[Array, "batch beam capacity"], time: Int[Array, "batch 1 1"], size: int, vocab: int
) -> Bool[Array, "batch beam vocab"]:
    """The tokens that would complete an n-gram which the hypothesis already holds."""
    starts, context = jnp.arange(tokens.shape[-1] - size + 1), jnp.arange(size - 1)
    latest = jnp.take_along_axis(tokens, jnp.maximum(time - size + 1, 0) + context, -1)[:, :, None]
    matches = (tokens[..., starts[:, None] + context] == latest).all(axis=-1)
    followers = jnp.where(matches & (starts + size <= time), tokens[..., size - 1 :], PAD)
    nothing = jnp.zeros((*tokens.shape[:2], vocab), bool)
    return jnp.put_along_axis(nothing, followers, True, axis=-1, inplace=False)
