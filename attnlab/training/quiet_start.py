"""Turns a swapped-in mixer's output down, so that its first, random outputs disturb little.

The rest of a trained model does far better without a layer's output than with noise in its place.
"""

import logging
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from attnlab.attention import LinearAttention, Mixer, SelfAttention
from attnlab.models.graph import GraphDefinition, Params, name_patterns
from attnlab.models.transformer import Stack

log = logging.getLogger(__name__)

_QUIET = 0.05
_TOKENS = 8


def unlike_the_parents(
    graph: GraphDefinition, parents_mixers: Mapping[str, Mixer], parent: Params
) -> list[str]:
    """Lists the layers whose mixers cannot go on where the parent's left off.

    A mixer can if it has the class of the parent's, or if it is of the same family and takes all
    of its weights. A window in the place of attention is such a mixer.
    """

    def goes_on(layer: str) -> bool:
        new, old = graph.mixers[layer], parents_mixers[layer]
        if type(new) is type(old):
            return True
        families = SelfAttention, LinearAttention, type(old)
        weights = (name for name in parent if name.startswith(f"{layer}.self_attention."))
        return any(isinstance(new, x) and isinstance(old, x) for x in families) and all(
            name in graph.shapes and graph.shapes[name].shape == parent[name].shape
            for name in weights
        )

    return [layer for layer in graph.mixers if layer in parents_mixers and not goes_on(layer)]


def quietened(graph: GraphDefinition, params: Params, layers: Collection[str]) -> Params:
    """Scales down, in each of these layers, a parameter to which the output is proportional."""
    names = _volume_parameters(graph, params, layers) if layers else []
    if names:
        log.info(
            "To start the new mixers quietly, %s is scaled by %g.", name_patterns(names), _QUIET
        )
    return params | {name: _QUIET * params[name] for name in names}


def _volume_parameters(
    graph: GraphDefinition, params: Params, layers: Collection[str]
) -> list[str]:
    """Finds the smallest such parameter of each mixer: mostly a norm's gain, or else a kernel."""
    without_biases = {name: 0 * x if name.endswith(".bias") else x for name, x in params.items()}
    names = []
    for stack_path, stack in nnx.iter_modules(graph.bind(without_biases)):
        if not isinstance(stack, Stack):
            continue
        shape, shared = (1, _TOKENS, stack.features), dict[str, PyTree]()
        x = jnp.float32(np.random.default_rng(0).normal(size=shape))
        for index, layer in enumerate(stack.layers):
            path = ".".join(map(str, (*stack_path, "layers", index)))
            powers = _powers(layer.self_attention, x, shared)
            linear = [f"{path}.self_attention.{n}" for n, p in powers.items() if abs(p - 1) < 1e-3]
            if path in layers and linear:
                names.append(
                    min(linear, key=lambda name: (params[name].size, "output" not in name))
                )
    return names


def _powers(mixer: Mixer, x: jax.Array, shared: dict[str, PyTree]) -> dict[str, float]:
    """Measures the power of each parameter with which the size of the mixer's output grows.

    The power is d log |output| / d log scale, where the parameter is multiplied by the scale.
    """
    by_parameter, after = _traced_powers(mixer, x, shared)
    shared.update(after)
    flat = nnx.to_flat_state(nnx.state(by_parameter))
    return {".".join(map(str, path)): float(power[...]) for path, power in flat}


@jax.jit  # layers that are alike are then compiled only once
def _traced_powers(
    mixer: Mixer, x: jax.Array, shared: dict[str, PyTree]
) -> tuple[Mixer, dict[str, PyTree]]:
    def log_size(mixer: Mixer) -> tuple[jax.Array, dict[str, PyTree]]:
        after = dict(shared)
        return jnp.log(jnp.linalg.norm(mixer(x, shared=after))), after

    with jax.default_matmul_precision("highest"):
        gradients, after = jax.grad(log_size, has_aux=True)(mixer)
    return jax.tree.map(jnp.vdot, gradients, mixer), after
