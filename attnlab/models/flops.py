"""Counts the arithmetic of training any model, from the matrix products that it traces."""

import math

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from attnlab.batch import fill_rows
from attnlab.models.graph import GraphDefinition, Params
from attnlab.models.interfaces import DecoderState


def flops_per_token(graph: GraphDefinition, source_length: int, target_length: int) -> float:
    """Counts the FLOPs of training on one target token, in sequences of these lengths.

    A target token costs what a decoding step costs in the middle of its sequence, plus its share of
    reading the source. So keys that a mask hides cost nothing, and a recurrence costs the same
    however it is cut into chunks. A multiply-add is 2 FLOPs, and the gradient costs twice the
    forward pass. Elementwise work and the optimizer are left out. A language model has no source.
    """
    half = max(target_length // 2, 1)
    has_source = source_length > 0 and not graph.labels

    def start(params: Params) -> DecoderState:
        if has_source:
            return graph.bind(params).start(fill_rows([], 1, source_length), half)
        return graph.bind(params).prefill(fill_rows([], 1, 1), half)

    def step(params: Params, state: DecoderState) -> jax.Array:
        return graph.bind(params).step(state, jnp.zeros(1, jnp.int32))[0]

    reading, state = jax.make_jaxpr(start, return_shape=True)(graph.shapes)
    writing = _multiply_adds(jax.make_jaxpr(step)(graph.shapes, state).jaxpr)
    return 6 * (writing + (_multiply_adds(reading.jaxpr) / target_length if has_source else 0))


def _multiply_adds(jaxpr: Jaxpr) -> int:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated"):
        # A condition runs one of its branches, and a scan runs its body `length` times.
        inner = list(map(_multiply_adds, jaxprs_in_params(params)))
        return max(inner) if name == "cond" else sum(inner) * params.get("length", 1)
    arrays = *equation.invars[:2], equation.outvars[0]
    left, right, result = (array.aval.shape for array in arrays)  # type: ignore[attr-defined]
    if name == "dot_general":
        (summed_axes, _), _ = params["dimension_numbers"]
        return math.prod(result) * math.prod(left[axis] for axis in summed_axes)
    output_channels = right[params["dimension_numbers"].rhs_spec[0]]
    return math.prod(result) * math.prod(right) // output_channels
