"""Faults that show only when a model's mixers run, found by tracing them on shapes alone."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from attnlab.attention import Mixer, MixerContext, SelfAttention
from attnlab.errors import UserError, place_in_plugin
from attnlab.models.transformer import Stack


class MixerFailure(UserError):
    """A mixer was built, and then raised a ValueError when it ran."""


def check_mixers(model: nnx.Module) -> str | None:
    """Raises what the mixers raise. Says in words if they ignore ALiBi or relative positions.

    A mixer without scores cannot use those, and passes as long as another layer does.
    """
    biased: list[tuple[Mixer, bool]] = []
    for _, stack in nnx.iter_modules(model):
        if isinstance(stack, Stack):
            shared: dict[str, Any] = {}
            x = jax.ShapeDtypeStruct((1, 2, stack.features), jnp.float32)
            mixers = [layer.self_attention for layer in stack.layers]
            is_usual = all(type(mixer) is SelfAttention for mixer in mixers)
            for mixer in mixers:
                reads = is_usual or _reads_bias(mixer, x, stack.relative_bias, shared)
                biased += [(mixer, reads)] * bool(stack.relative_bias)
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


def _reads_bias(mixer: Mixer, x: Any, position_bias: Any, shared: dict[str, Any]) -> bool:
    """Also brings `shared` up to date."""
    try:
        after, calls = _mix.eval_shape(mixer, x, position_bias, shared)
    except ValueError as error:
        failure = f"The mixer {type(mixer).__name__} fails when it runs."
        raise MixerFailure(f"{failure} {place_in_plugin(error)}{error}") from error
    shared.update(after)
    return bool(calls)


@jax.jit  # layers that are alike are then traced only once
def _mix(mixer: Mixer, x: Array, position_bias: Any, shared: dict[str, Any]) -> Any:
    calls = []

    def noted(distance: Array) -> Array:
        calls.append(True)
        return position_bias(distance)

    context = MixerContext(None, position_bias and noted, shared=shared)
    mixer.mix(x, jnp.ones((1, 2), jnp.int32), jnp.arange(2)[None], None, context)
    return shared, calls
