"""Attention as Flax NNX modules, for use in any model: nothing here imports the rest of attnlab.

Attention is three steps: score, normalise, sum. In a mask, True means "may attend".
"""

from attnlab.attention import gated_linear as gated_linear  # importing a mixer registers it
from attnlab.attention import latent as latent
from attnlab.attention.cache import KeyValueCache
from attnlab.attention.dropout import dropout as apply_dropout
from attnlab.attention.heads import HeadOutputs
from attnlab.attention.kernels.linear_attention import linear_attention, linear_attention_recurrence
from attnlab.attention.masks import causal_mask, segment_mask
from attnlab.attention.mixers import (
    Mixed,
    Mixer,
    MixerContext,
    MixerSpec,
    register_mixer,
    visible_keys,
)
from attnlab.attention.multi_head import MultiHeadAttention
from attnlab.attention.normalisers import Normaliser, Softmax, register_normaliser
from attnlab.attention.precision import Float32Param
from attnlab.attention.rotary import rotate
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
    "Float32Param",
    "HeadOutputs",
    "KeyValueCache",
    "MLPScore",
    "Mixed",
    "Mixer",
    "MixerContext",
    "MixerSpec",
    "MultiHeadAttention",
    "Normaliser",
    "ScaledDotScore",
    "Score",
    "Softmax",
    "StatefulScore",
    "apply_dropout",
    "causal_mask",
    "linear_attention",
    "linear_attention_recurrence",
    "register_mixer",
    "register_normaliser",
    "register_score",
    "rotate",
    "segment_mask",
    "visible_keys",
]
