"""A memory longer than the source, with a column for each output token."""

import dataclasses
from fractions import Fraction
from typing import Annotated

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.registry import setting
from attnlab.config.settings import MAX_TOKENS, corpus_kind
from attnlab.models.interfaces import Length, Memory


@dataclasses.dataclass(frozen=True)
class Unfolding:
    ratio: Annotated[
        float,
        setting(
            "bytenet and neural_gpu have ratio x source tokens + margin columns.",
            at_least=1,
            at_most=100,
        ),
    ] = 1.2
    margin: Annotated[
        int | None,
        setting(
            "None: 2, or data.window for a language model.",
            at_least=0,
            at_most=MAX_TOKENS,
            follows=lambda config: {"pairs": 2, "text": config.data.window}[corpus_kind(config)],
        ),
    ] = None

    def length(self, source: Length) -> Length:
        """Returns ceil(ratio x source) + margin, in integers, so that host and device agree."""
        ratio = Fraction(self.ratio).limit_denominator(1000)
        return -(-source * ratio.numerator // ratio.denominator) + (self.margin or 0)

    def live(self, segments: Int[Array, "batch source"]) -> Bool[Array, "batch columns"]:
        """Marks the columns that each row uses. They do not depend on the batch's padding."""
        column_counts = self.length(jnp.count_nonzero(segments, axis=1))
        return jnp.arange(self.length(segments.shape[1])) < column_counts[:, None]

    def pad(
        self, states: Float[Array, "batch source features"], segments: Int[Array, "batch source"]
    ) -> Float[Array, "batch columns features"]:
        more = self.length(segments.shape[1]) - segments.shape[1]
        return jnp.pad(real_only(states, segments), [(0, 0), (0, more), (0, 0)])


def real_only(states: Array, segments: Array) -> Array:
    return jnp.where((segments != 0)[..., None], states, 0)


def columns_of(memory: Memory) -> Float[Array, "batch columns features"]:
    """Returns the encoder's columns, or its states if it has none. Padding is all zeros."""
    return memory.extras.get("columns", real_only(memory.states, memory.segments))
