"""Sigmoid attention (Ramapuram et al., 2024): keys do not compete for a query's weight.

    alpha_ij = sigmoid(z_ij - log n)

At first, the weights of n keys then sum to about 1. Choose n near the training length.
"""

import math
from typing import Annotated

import jax
from flax import nnx

from attnlab.attention import Distances, Mask, Normaliser, Scores, register_normaliser, setting

Length = Annotated[
    int | None,
    setting(
        "The scores get the bias -log(length). None: data.window.",
        at_least=1,
        follows=lambda config: config.data.window,
    ),
]


@register_normaliser("sigmoid")
class Sigmoid(Normaliser):
    def __init__(self, *, length: Length = None, rngs: nnx.Rngs) -> None:
        self.bias = -math.log(length or 64)  # outside a config, as data.window's default

    def __call__(self, scores: Scores, mask: Mask, distance: Distances) -> Scores:
        return jax.nn.sigmoid(scores + self.bias)
