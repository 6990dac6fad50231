"""ConvS2S (Gehring et al., 2017). See docs/models.md."""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from attnlab.attention import StatefulScore, segment_mask
from attnlab.attention.dropout import DropoutKey, dropout, split_key
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.registry import setting
from attnlab.models.convolution import Convolution, Ring, Segments, States
from attnlab.models.interfaces import (
    AttentionSpec,
    Decoded,
    Decoder,
    DecoderState,
    Encoder,
    Inputs,
    Memory,
    MemorySpec,
    register_decoder,
    register_encoder,
)
from attnlab.models.layers import Resize, mean_of_real
from attnlab.models.positions import AbsolutePositions, MaxPositions

HALF = 0.5**0.5  # keeps the variance of a sum of two terms


@dataclasses.dataclass(frozen=True)
class ConvS2SSettings:
    kernel: Annotated[int, setting("The convolutions' kernel size.", at_least=2)] = 3
    max_positions: MaxPositions = None


def _gated_convolution(
    features: int, kernel: int, causal: bool, rate: float, rngs: nnx.Rngs
) -> Convolution:
    """Builds a convolution whose gain makes up for dropout and for the gate after it.

    The gate quarters the variance.
    """
    gain = 4 * (1 - rate)
    return Convolution(features, 2 * features, kernel=kernel, causal=causal, gain=gain, rngs=rngs)


@register_encoder("convs2s")
class ConvS2SEncoder(Encoder):
    """h' = (h + GLU(conv(h))) sqrt(0.5) in each layer. Its summary is the mean of its states."""

    takes_packed_rows = True

    def __init__(
        self,
        input_features: int,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        dropout: float,
        remat: bool,
        convs2s: ConvS2SSettings,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.dropout, self.remat = features, dropout, remat
        self.positions = AbsolutePositions("learned", input_features, convs2s.max_positions, rngs)
        self.resize = Resize(input_features, features, rngs=rngs)
        self.layers = nnx.List(
            _gated_convolution(features, convs2s.kernel, False, dropout, rngs)
            for _ in range(layers)
        )

    def memory_spec(self) -> MemorySpec:
        return MemorySpec(self.features, {"values": self.features})

    def __call__(self, inputs: Inputs, dropout_key: DropoutKey = None) -> Memory:
        def block(convolution: Convolution, x: States, key: DropoutKey) -> States:
            update = convolution(dropout(x, self.dropout, key), inputs.segments)
            return (x + jax.nn.glu(update)) * HALF

        input_key, *keys = split_key(dropout_key, 1 + len(self.layers))
        embedded = self.positions(inputs.vectors, inputs.positions) * HALF
        x = embedded = self.resize(dropout(embedded, self.dropout, input_key))
        for convolution, key in zip(self.layers, keys, strict=True):
            x = (jax.checkpoint(block) if self.remat else block)(convolution, x, key)
        summary, values = mean_of_real(x, inputs.segments), (x + embedded) * HALF
        return Memory(x, inputs.segments, inputs.positions, summary, {"values": values})


class ConvS2SMemory(NamedTuple):
    """The memory as the decoder's layers read it."""

    keys: tuple[Array | None, ...]  # the keys that each layer's score has prepared
    values: Float[Array, "batch source features"]
    segments: Segments
    positions: Int[Array, "batch source"]
    summary: Float[Array, "batch features"] | None  # only without attention


class LayerState(NamedTuple):
    """What one layer keeps from step to step."""

    ring: Ring
    score_state: PyTree


class ConvS2SState(NamedTuple):
    layers: tuple[LayerState, ...]
    position: Int[Array, "batch"]


class DecoderLayer(nnx.Module):
    """u = GLU(conv(h))
    c = attention((W_q u + g) sqrt(0.5), keys, values), where g is the target's embedding
    h' = (h + (u + W_c c) sqrt(0.5)) sqrt(0.5)
    """

    def __init__(
        self,
        features: int,
        kernel: int,
        memory: MemorySpec,
        attention: AttentionSpec,
        rate: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.rate = rate
        self.convolution = _gated_convolution(features, kernel, True, rate, rngs)
        self.attention = attention.single_head(memory.features, memory, rngs)
        self.query = Linear(features, memory.features, rngs=rngs) if self.attention else None
        self.context = Linear(memory.features, features, rngs=rngs) if self.attention else None

    def __call__(
        self,
        x: States,
        target: Inputs,
        source: ConvS2SMemory,
        keys: Array,
        past: LayerState,
        dropout_key: DropoutKey,
        stepping: bool,
    ) -> tuple[States, LayerState, Array | None]:
        """Returns the states, the past of the next step, and the attention weights."""
        input_key, attention_key = split_key(dropout_key, 2)
        dropped = dropout(x, self.rate, input_key)
        if stepping:
            update, ring = self.convolution.step(dropped, past.ring, target.positions[:, 0])
        else:
            update = self.convolution(dropped, target.segments)
            ring = self.convolution.ring_after(dropped, target.segments)
        update, weights, score_state = jax.nn.glu(update), None, None
        if self.attention and self.query and self.context:
            context, weights, score_state = self.attention.attend(
                (self.query(update) + target.vectors) * HALF,
                keys,
                source.values,
                mask=segment_mask(target.segments, source.segments),
                positions=target.positions,
                key_positions=source.positions,
                state=past.score_state,
                dropout_key=attention_key,
            )
            update, weights = (update + self.context(context)) * HALF, weights[:, None]
        return (x + update) * HALF, LayerState(ring, score_state), weights


@register_decoder("convs2s")
class ConvS2SDecoder(Decoder):
    """Every layer attends. Without attention, the summary is added to each position's input."""

    def __init__(
        self,
        input_features: int,
        memory: MemorySpec,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        dropout: float,
        remat: bool,
        convs2s: ConvS2SSettings,
        rngs: nnx.Rngs,
    ) -> None:
        self.output_features, self.dropout, self.remat = features, dropout, remat
        self.positions = AbsolutePositions("learned", input_features, convs2s.max_positions, rngs)
        self.resize = Resize(input_features, features, rngs=rngs)
        self.layers = nnx.List(
            DecoderLayer(features, convs2s.kernel, memory, attention, dropout, rngs)
            for _ in range(layers)
        )
        first = self.layers[0].attention
        self.bridge = None if first else Linear(memory.features, features, rngs=rngs)
        self.for_queries = Resize(input_features, memory.features, rngs=rngs) if first else None
        # A row has only one summary, and one state of a score.
        self.takes_packed_rows = (
            not isinstance(first.score, StatefulScore) if first else memory.empty
        )

    def __call__(
        self, inputs: Inputs, memory: Memory, dropout_key: DropoutKey = None, carry: PyTree = None
    ) -> Decoded:
        return self._run(inputs, self.start(memory, 0), dropout_key, stepping=False)

    def start(self, memory: Memory, capacity: int) -> DecoderState:
        batch, dtype = len(memory.states), memory.states.dtype
        keys, pasts = [], []
        for layer in self.layers:
            layer_keys, state = (
                layer.attention.start(memory.states) if layer.attention else (None, None)
            )
            keys.append(layer_keys)
            pasts.append(LayerState(layer.convolution.empty_ring(batch, dtype), state))
        values = memory.extras.get("values", memory.states)
        summary = self.bridge(memory.summary) if self.bridge else None
        source = ConvS2SMemory(tuple(keys), values, memory.segments, memory.positions, summary)
        return DecoderState(source, ConvS2SState(tuple(pasts), jnp.zeros(batch, jnp.int32)))

    def read(self, state: DecoderState, inputs: Inputs) -> DecoderState:
        return DecoderState(state.fixed, self._run(inputs, state, None, stepping=False).carry)

    def step(
        self, state: DecoderState, vectors: Float[Array, "batch input_features"]
    ) -> tuple[Float[Array, "batch output_features"], DecoderState]:
        decoded = self._run(Inputs.at(vectors, state.moving.position), state, None, stepping=True)
        return decoded.states[:, 0], DecoderState(state.fixed, decoded.carry)

    def _run(
        self, inputs: Inputs, state: DecoderState, dropout_key: DropoutKey, stepping: bool
    ) -> Decoded:
        source, carry = state
        input_key, output_key, *layer_keys = split_key(dropout_key, 2 + len(self.layers))
        embedded = self.positions(inputs.vectors, inputs.positions) * HALF
        embedded = dropout(embedded, self.dropout, input_key)
        x = self.resize(embedded)
        if self.for_queries:
            inputs = inputs._replace(vectors=self.for_queries(embedded))
        else:
            x += source.summary[:, None]

        run = DecoderLayer.__call__
        if self.remat:
            run = jax.checkpoint(run, static_argnums=7)
        pasts, weights = [], []
        by_layer = zip(self.layers, source.keys, carry.layers, layer_keys, strict=True)
        for layer, keys, past, layer_key in by_layer:
            x, past, layer_weights = run(layer, x, inputs, source, keys, past, layer_key, stepping)
            pasts.append(past)
            if layer_weights is not None:
                weights.append(layer_weights)
        carry = ConvS2SState(tuple(pasts), carry.position + inputs.lengths())
        return Decoded(dropout(x, self.dropout, output_key), carry, cross_weights=tuple(weights))
