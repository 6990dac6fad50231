"""Eviction policies: which key leaves a full KV cache, to make room for the next token's."""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention.registry import Registry, setting

PerKey = Float[Array, "batch budget"]
PerHeadAndKey = Float[Array, "batch heads budget"]


class CachedKeys(NamedTuple):
    """What a layer's cache holds, in no particular order.

    A policy whose scores have a head axis is shown one key-value head at a time. The weights are
    means over the query heads that read the keys shown.
    """

    # After QK-norm and rotation. A policy that sets `renumbers` gets them before rotation.
    keys: Float[Array, "batch heads budget features"]
    values: Float[Array, "batch heads budget features"]
    positions: Int[Array, "batch budget"]  # each key's position in the text
    ages: Int[Array, "batch budget"]  # 1 for the last token's key
    last_weights: PerKey  # the weight that the last query gave each key
    summed_weights: PerKey  # the sum of the weights that all queries so far gave it

    @property
    def budget(self) -> int:
        return self.positions.shape[1]


class Eviction(nnx.Module):
    """Ranks the cached keys. A subclass's keyword-only arguments are its settings."""

    least_budget: int = 1  # how many keys the policy always keeps, the new token's included
    # Whether a key's position for attention is its place among the kept keys, and not in the text.
    renumbers: bool = False

    def __init__(self) -> None: ...

    def score(self, cache: CachedKeys) -> PerKey | PerHeadAndKey:
        """The key with the lowest score leaves the cache; among equals, the oldest does.

        If the scores have a head axis, each key-value head drops its own key. Otherwise all heads
        of the layer drop the same one.
        """
        raise NotImplementedError


EVICTIONS = Registry(Eviction)
register_eviction = EVICTIONS.register


@register_eviction("recent")
class Recent(Eviction):
    """Keeps the last keys."""

    def score(self, cache: CachedKeys) -> PerKey:
        return cache.positions


@register_eviction("streaming")
class Streaming(Eviction):
    """StreamingLLM (Xiao et al., 2023) keeps the last keys, and the first as attention sinks.

    It numbers the keys by their place in the cache, so no distance exceeds the budget.
    """

    renumbers = True

    def __init__(
        self, *, sinks: Annotated[int, setting("The first keys, which stay.", at_least=1)] = 4
    ) -> None:
        self.sinks, self.least_budget = sinks, sinks + 1

    def score(self, cache: CachedKeys) -> PerKey:
        return jnp.where(cache.positions < self.sinks, jnp.inf, cache.positions)


@register_eviction("h2o")
class HeavyHitters(Eviction):
    """H2O (Zhang et al., 2023): each head keeps its latest keys, and those with the most weight.

    The two kinds share the budget equally.
    """

    least_budget = 2

    def score(self, cache: CachedKeys) -> PerHeadAndKey:
        return jnp.where(cache.ages < cache.budget // 2, jnp.inf, cache.summed_weights)[:, None]


@register_eviction("tova")
class Tova(Eviction):
    """TOVA (Oren et al., 2024) drops the key to which the last query gave the least weight.

    As in the paper, the weight is the mean over the layer's heads.
    """

    def score(self, cache: CachedKeys) -> PerKey:
        return cache.last_weights


@register_eviction("key_norm")
class KeyNorm(Eviction):
    """Each head keeps its keys of least norm (Devoto et al., 2024)."""

    def score(self, cache: CachedKeys) -> PerHeadAndKey:
        norms = jnp.linalg.norm(cache.keys.astype(jnp.float32), axis=-1)
        # In a first layer, all keys of one word have the same norm but for the rounding of their
        # rotation. They must count as equal, or that rounding would choose among them.
        largest = norms.max(axis=-1, keepdims=True)
        return -jnp.where(norms > (1 - 1e-6) * largest, largest, norms)
