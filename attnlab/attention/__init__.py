"""Attention as Flax NNX modules, for use in any model: they know nothing of the rest of attnlab.

Attention is three steps: score, normalise, sum. In a mask, True means "may attend".
"""

from attnlab.attention import gated_linear as gated_linear  # importing a mixer registers it
from attnlab.attention import latent as latent
from attnlab.attention.cache import AttentionMemory, KeyValueCache
from attnlab.attention.call import Call
from attnlab.attention.core import Distances, Weights
from attnlab.attention.dropout import dropout as apply_dropout
from attnlab.attention.eviction import CachedKeys, Eviction, register_eviction
from attnlab.attention.heads import Extras, HeadOutputs, Heads
from attnlab.attention.kernels.matmul import times
from attnlab.attention.kernels.recurrence import (
    Write,
    linear_attention,
    linear_attention_recurrence,
)
from attnlab.attention.kernels.rows import map_query_blocks
from attnlab.attention.layer import AttentionLayer, States
from attnlab.attention.linear import LinearAttention, unit_length
from attnlab.attention.masks import Visibility, causal_mask, segment_mask
from attnlab.attention.mixers import (
    Attend,
    Mixed,
    Mixer,
    MixerContext,
    MixerSpec,
    SelfAttention,
    WindowAttention,
    register_mixer,
    visible_keys,
)
from attnlab.attention.multi_head import MultiHeadAttention
from attnlab.attention.normalisers import Mask, Normaliser, Softmax, register_normaliser
from attnlab.attention.precision import Float32Param, in_float32
from attnlab.attention.registry import setting
from attnlab.attention.rotary import rotate
from attnlab.attention.scores import (
    BilinearScore,
    DotScore,
    MLPScore,
    ScaledDotScore,
    Score,
    Scores,
    StatefulScore,
    register_score,
)
from attnlab.attention.single_head import Attention
from attnlab.attention.standalone import make_mixer

# isort: split
import attnlab.mechanisms  # noqa: F401 (last, since the gallery is written with the names above)

__all__ = [
    "Attend",
    "Attention",
    "AttentionLayer",
    "AttentionMemory",
    "BilinearScore",
    "CachedKeys",
    "Call",
    "Distances",
    "DotScore",
    "Eviction",
    "Extras",
    "Float32Param",
    "HeadOutputs",
    "Heads",
    "KeyValueCache",
    "LinearAttention",
    "MLPScore",
    "Mask",
    "Mixed",
    "Mixer",
    "MixerContext",
    "MixerSpec",
    "MultiHeadAttention",
    "Normaliser",
    "ScaledDotScore",
    "Score",
    "Scores",
    "SelfAttention",
    "Softmax",
    "StatefulScore",
    "States",
    "Visibility",
    "Weights",
    "WindowAttention",
    "Write",
    "apply_dropout",
    "causal_mask",
    "in_float32",
    "linear_attention",
    "linear_attention_recurrence",
    "make_mixer",
    "map_query_blocks",
    "register_eviction",
    "register_mixer",
    "register_normaliser",
    "register_score",
    "rotate",
    "segment_mask",
    "setting",
    "times",
    "unit_length",
    "visible_keys",
]
