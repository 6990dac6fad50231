"""Attention as Flax NNX modules, for use in any model: nothing here imports the rest of attnlab.

Attention is three steps: score, normalise, sum. In a mask, True means "may attend".
"""

from attnlab.attention.cache import KeyValueCache
from attnlab.attention.masks import causal_mask, segment_mask
from attnlab.attention.multi_head import MultiHeadAttention
from attnlab.attention.normalisers import Normaliser, Softmax, register_normaliser
from attnlab.attention.scores import (
    BilinearScore,
    DotScore,
    MLPScore,
    ScaledDotScore,
    Score,
    StatefulScore,
    register_score,
)
from attnlab.attention.single_head import Attention

__all__ = [
    "Attention",
    "BilinearScore",
    "DotScore",
    "KeyValueCache",
    "MLPScore",
    "MultiHeadAttention",
    "Normaliser",
    "ScaledDotScore",
    "Score",
    "Softmax",
    "StatefulScore",
    "causal_mask",
    "register_normaliser",
    "register_score",
    "segment_mask",
]
