"""Sigmoid attention (Ramapuram et al., 2024): keys do not compete for a query's weight.

    alpha_ij = sigmoid(z_ij - log n)

At first, the weights of n keys then sum to about 1. Choose n near the training length.
"""

import math
from typing import Annotated

import jax

from attnlab.attention import Normaliser, register_normaliser, setting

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
    def __init__(self, *, length: Length = None, rngs):
        self.bias = -math.log(length or 64)  # outside a config, as data.window's default

    def __call__(self, scores, mask, distance):
        return jax.nn.sigmoid(scores + self.bias)
