"""Mixture of block attention, MoBA (Lu et al., 2025): each query picks the blocks that it reads.

    query i sees its own block, and the `top_k` other blocks B with the highest q_i . mean(k_B)

In a decoder those are earlier blocks. This computes MoBA's result, but saves no time: it scores
every key to choose the blocks.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import (
    AttentionMemory,
    Call,
    Distances,
    Extras,
    Heads,
    MixerSpec,
    SelfAttention,
    States,
    Visibility,
    Weights,
    map_query_blocks,
    register_mixer,
    setting,
)

Size = Annotated[int, setting("The keys in a block.", at_least=1)]
TopK = Annotated[int, setting("The blocks that a query sees beside its own.", at_least=1)]


def _sum_by_block(by_key: Weights, places: jax.Array, blocks: int) -> Weights:
    """Adds up each query's numbers over the keys of each block."""

    def of_one_head(by_key: jax.Array, places: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(by_key.T, places, blocks).T

    return jnp.vectorize(of_one_head, signature="(q,k),(k)->(q,b)")(by_key, places)


@register_mixer("block_sparse")
class BlockSparse(SelfAttention):
    def __init__(
        self, features: int, spec: MixerSpec, *, size: Size = 16, top_k: TopK = 2, rngs: nnx.Rngs
    ) -> None:
        super().__init__(features, spec, rngs=rngs)
        self.size, self.top_k = size, top_k

    def memory(self, x: States, call: Call) -> AttentionMemory:
        call.extras["block"] = query_blocks = call.positions[:, None, :, None] // self.size
        memory = super().memory(x, call)
        key_blocks = memory.extras["block"]
        blocks = jnp.arange(memory.keys.shape[2] // self.size + 1)[None, None, None]
        places = key_blocks[..., 0]  # each key's place among the blocks
        if memory.visibility.shuffled:  # a cache that evicts may hold keys of any block
            blocks = jnp.sort(key_blocks.mT)
            places = jnp.argmax(key_blocks == blocks, axis=-1)

        def best_blocks(queries: tuple[Heads, Heads], visibility: Visibility) -> Heads:
            (q, own_block), seen = queries, jnp.float32(visibility.mask()[:, None])
            scores = jax.lax.stop_gradient(self.scores(q, memory.keys)) * seen
            sums, counts = (_sum_by_block(y, places, blocks.shape[-1]) for y in (scores, seen))
            means = jnp.where((counts > 0) & (blocks != own_block), sums / counts, -jnp.inf)
            best = jax.lax.top_k(means, min(self.top_k, blocks.shape[-1]))[1]
            return jnp.take_along_axis(jnp.where(counts > 0, blocks, -1), best, axis=-1)

        queries = call.queries, query_blocks
        call.extras["best"] = map_query_blocks(best_blocks, queries, memory.visibility)
        return memory

    def score_mod(self, scores: Weights, q: Extras, k: Extras, distance: Distances) -> Weights:
        is_best = (q["best"][..., None, :] == k["block"][:, :, None]).any(axis=-1)
        return jnp.where(is_best | (q["block"] == k["block"].mT), scores, -jnp.inf)
