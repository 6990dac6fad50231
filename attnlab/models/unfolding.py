"""A memory longer than the source, with a column for each output token."""

import dataclasses
from fractions import Fraction
from typing import Annotated, Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from attnlab.attention.registry import setting
from attnlab.config.settings import MAX_TOKENS
from attnlab.models.interfaces import Memory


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
            follows=lambda config: config.data.window if config.data.running_text else 2,
        ),
    ] = None

    def length(self, source: Any) -> Any:
        """ceil(ratio x source) + margin, in whole numbers, so that host and device agree."""
        ratio = Fraction(self.ratio).limit_denominator(1000)
        return -(-source * ratio.numerator // ratio.denominator) + self.margin

    def live(self, segments: Int[Array, "batch source"]) -> Bool[Array, "batch columns"]:
        """Each row's own columns, which the batch's padding does not change."""
        own = self.length(jnp.count_nonzero(segments, axis=1))
        return jnp.arange(self.length(segments.shape[1])) < own[:, None]

    def pad(
        self, states: Float[Array, "batch source features"], segments: Int[Array, "batch source"]
    ) -> Float[Array, "batch columns features"]:
        more = self.length(segments.shape[1]) - segments.shape[1]
        return jnp.pad(real_only(states, segments), [(0, 0), (0, more), (0, 0)])


def real_only(states: Array, segments: Array) -> Array:
    return jnp.where((segments != 0)[..., None], states, 0)


def columns_of(memory: Memory) -> Float[Array, "batch columns features"]:
    """Those of an encoder that unfolds, else its states. Past a row's end they are zeros."""
    return memory.extras.get("columns", real_only(memory.states, memory.segments))
