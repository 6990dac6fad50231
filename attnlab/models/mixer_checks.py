"""Faults that show only when a model's mixers run, found by tracing them on shapes alone."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from attnlab.attention import Mixer, MixerContext, SelfAttention
from attnlab.attention.core import PositionBias
from attnlab.errors import UserError, place_in_plugin
from attnlab.models.transformer import Stack

_LENGTH = 7  # no usual number of heads, so that an array with the two axes swapped is refused


class MixerFailure(UserError):
    """A mixer was built, and then raised a ValueError when it ran."""


def check_mixers(model: nnx.Module) -> str | None:
    """Traces the mixers. Returns a complaint if they ignore ALiBi or relative positions.

    A mixer without scores cannot use those, and passes as long as another layer does.
    """
    biased: list[tuple[Mixer, bool]] = []
    for _, stack in nnx.iter_modules(model):
        if isinstance(stack, Stack):
            shared: dict[str, PyTree] = {}
            x = jax.ShapeDtypeStruct((1, _LENGTH, stack.features), jnp.float32)
            mixers = [layer.self_attention for layer in stack.layers]
            is_usual = all(type(mixer) is SelfAttention for mixer in mixers)
            for mixer in mixers:
                reads = is_usual or _reads_bias(mixer, x, stack.relative_bias, shared)
                if stack.relative_bias:
                    biased.append((mixer, reads))
    for mixer, reads in biased:
        if mixer.has_scores and not reads:
            return (
                f"{type(mixer).__name__} never calls context.position_bias. Add "
                f"context.position_bias(distance) to its scores, or set has_scores = False in its "
                f"class if it has none, or choose other positions."
            )
    if biased and not any(reads for _, reads in biased):
        return "no mixer has scores to add them to. Add an attention layer, or choose none."
    return None


def _reads_bias(
    mixer: Mixer,
    x: jax.ShapeDtypeStruct,
    position_bias: PositionBias | None,
    shared: dict[str, PyTree],
) -> bool:
    """Traces a mixer, updates `shared`, and returns whether the mixer called the bias."""
    try:
        after, calls = _mix.eval_shape(mixer, x, position_bias, shared)
    except ValueError as error:
        failure = f"The mixer {type(mixer).__name__} fails when it runs."
        raise MixerFailure(f"{failure} {place_in_plugin(error)}{error}") from error
    shared.update(after)
    return bool(calls)


@jax.jit  # layers that are alike are then traced only once
def _mix(
    mixer: Mixer, x: Array, position_bias: PositionBias | None, shared: dict[str, PyTree]
) -> tuple[dict[str, PyTree], list[bool]]:
    calls = []

    def noted(distance: Array) -> Array:
        calls.append(True)
        assert position_bias
        return position_bias(distance)

    context = MixerContext(None, noted if position_bias else None, shared=shared)
    mixer.mix(x, jnp.ones((1, _LENGTH), jnp.int32), jnp.arange(_LENGTH)[None], None, context)
    return shared, calls
