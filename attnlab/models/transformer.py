"""The Transformer (Vaswani et al., 2017), with any mixer in the place of self-attention."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from attnlab.attention import KeyValueCache, Mixer, MixerContext, MixerSpec
from attnlab.attention.core import PositionBias
from attnlab.attention.dropout import DropoutKey, dropout, split_key
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.masks import Visibility
from attnlab.attention.mixers import initial_states
from attnlab.attention.registry import setting
from attnlab.models.interfaces import (
    AttentionSpec,
    Decoded,
    Decoder,
    DecoderState,
    Encoder,
    Inputs,
    LossTerm,
    Memory,
    MemorySpec,
    register_decoder,
    register_encoder,
)
from attnlab.models.layers import FeedForward, Resize, mean_of_real
from attnlab.models.positions import AbsolutePositions, Alibi, MaxPositions, RelativeBias

States = Float[Array, "batch length features"]
MakeMixer = Callable[..., Mixer]


@dataclasses.dataclass(frozen=True)
class TransformerSettings:
    feed_forward: Annotated[
        int | None, setting("The feed-forward hidden size. None: 4 times the width.", at_least=1)
    ] = None
    activation: Annotated[Literal["relu", "gelu", "silu"], "In the feed-forward net."] = "relu"
    gated: Annotated[bool, "A gated feed-forward net, as in GLU and SwiGLU."] = False
    norm: Annotated[Literal["pre", "post"], "Pre-norm or post-norm."] = "pre"
    norm_kind: Annotated[Literal["layer", "rms"], "LayerNorm or RMSNorm."] = "layer"
    norm_epsilon: Annotated[float, setting("Added to the variance.", at_least=1e-30)] = 1e-6
    bias: Annotated[bool, "Biases in projections and norms."] = True
    positions: Annotated[
        Literal["sinusoidal", "learned", "rotary", "relative", "alibi", "none"],
        "The position encoding.",
    ] = "sinusoidal"
    max_positions: MaxPositions = None
    scale_positions: Annotated[bool, "Multiply learned positions by the root of the width."] = True
    rotary_base: Annotated[float, setting("The base of the rotary wavelengths.", at_least=1)] = (
        10000.0
    )
    relative_buckets: Annotated[int, setting("Buckets of relative positions.", at_least=4)] = 32
    relative_max_distance: Annotated[
        int, setting("The distance at which the last bucket begins.", at_least=1)
    ] = 128

    def make_norm(self, features: int, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
        if self.norm_kind == "rms":
            return nnx.RMSNorm(features, epsilon=self.norm_epsilon, rngs=rngs)
        return nnx.LayerNorm(features, epsilon=self.norm_epsilon, use_bias=self.bias, rngs=rngs)


class TransformerMemory(NamedTuple):
    """The memory as the decoder's layers read it."""

    projected: Any  # keys and values for cross-attention: of each layer, or inside a layer its own
    segments: Int[Array, "batch source"]
    positions: Int[Array, "batch source"]
    summary: Float[Array, "batch features"] | None  # only without cross-attention


class TransformerState(NamedTuple):
    mixers: tuple[Any, ...]  # each layer's state, which only its mixer understands
    position: Int[Array, "batch"]


class LayerOutput(NamedTuple):
    x: States
    state: Any  # the mixer's
    self_weights: Array | None
    cross_weights: Array | None
    losses: dict[str, Array]
    shared: dict[str, Any]  # what the mixers so far pass up the stack


class Residual(nnx.Module):
    """Pre-norm: x + f(norm(x)). Post-norm: norm(x + f(x))."""

    def __init__(
        self, features: int, rate: float, settings: TransformerSettings, rngs: nnx.Rngs
    ) -> None:
        self.norm = settings.make_norm(features, rngs)
        self.pre = settings.norm == "pre"
        self.rate = rate

    def before(self, x: States) -> States:
        return self.norm(x) if self.pre else x

    def add(self, x: States, update: States, dropout_key: DropoutKey) -> States:
        x = x + dropout(update, self.rate, dropout_key)
        return x if self.pre else self.norm(x)


class Layer(nnx.Module):
    """A mixer, cross-attention if there is a source to attend to, and a feed-forward net."""

    def __init__(
        self,
        features: int,
        make_mixer: MakeMixer,
        spec: MixerSpec,
        memory: MemorySpec | None,
        rate: float,
        settings: TransformerSettings,
        rngs: nnx.Rngs,
    ) -> None:
        cross = None
        if memory:
            cross = spec.attention.cross_attention(features, memory, rngs, use_bias=spec.use_bias)
        hidden = settings.feed_forward or 4 * features
        self.self_attention = make_mixer(features, spec, rngs=rngs)  # checkpoints use this name
        self.self_residual = Residual(features, rate, settings, rngs)
        self.cross_attention = cross
        self.cross_residual = Residual(features, rate, settings, rngs) if cross else None
        self.feed_forward = FeedForward(
            features, hidden, settings.activation, settings.gated, settings.bias, rngs
        )
        self.feed_forward_residual = Residual(features, rate, settings, rngs)

    def __call__(
        self,
        inputs: Inputs,
        state: Any,
        source: TransformerMemory | None,
        position_bias: PositionBias | None,
        dropout_key: DropoutKey,
        shared: dict[str, Any],
        packed: bool,
    ) -> LayerOutput:
        (x, segments, positions), cross_weights = inputs, None
        keys = split_key(dropout_key, 5)
        shared = dict(shared)  # remat may call the layer again, with the dict from below
        context = MixerContext(keys[0], position_bias, packed, shared)
        mixed = self.self_attention.mix(
            self.self_residual.before(x), segments, positions, state, context
        )
        x = self.self_residual.add(x, mixed.output.astype(x.dtype), keys[1])

        if source and self.cross_attention and self.cross_residual:
            update, cross_weights = self.cross_attention.attend_visible(
                self.cross_residual.before(x),
                positions,
                source.projected.keys,
                source.projected.values,
                Visibility(positions, source.positions, segments, source.segments),
                dropout_key=keys[2],
            )
            x = self.cross_residual.add(x, update, keys[3])

        update = self.feed_forward(self.feed_forward_residual.before(x))
        x = self.feed_forward_residual.add(x, update, keys[4])
        return LayerOutput(x, mixed.state, mixed.weights, cross_weights, dict(mixed.losses), shared)


class Stack(nnx.Module):
    """The layers of an encoder, or, given a `memory`, of a decoder, which is causal."""

    def __init__(
        self,
        input_features: int,
        features: int,
        layers: int,
        mixers: Sequence[MakeMixer],
        memory: MemorySpec | None,
        attention: AttentionSpec,
        rate: float,
        settings: TransformerSettings,
        remat: bool,
        rngs: nnx.Rngs,
    ) -> None:
        if len(mixers) > layers:
            raise ValueError(
                f"The pattern names {len(mixers)} mixers, but there are only {layers} layers. "
                f"Add layers, or shorten it."
            )
        kind, causal = settings.positions, memory is not None
        self.features, self.rate, self.remat = features, rate, remat
        self.packed = True  # a caller that never packs rows says so, for the fused kernel's sake
        self.resize = Resize(input_features, features, rngs=rngs)
        learned = kind == "learned"
        rows, scaled = (settings.max_positions, settings.scale_positions) if learned else (0, False)
        self.positions = AbsolutePositions(kind, features, rows, rngs, scaled)
        self.relative_bias = _position_bias(settings, attention, causal, rngs)
        base = settings.rotary_base if kind == "rotary" else None
        specs = [MixerSpec(causal, n, attention, settings.bias, base) for n in range(layers)]
        self.layers = nnx.List(
            Layer(features, make_mixer, spec, memory, rate, settings, rngs)
            for spec, make_mixer in zip(specs, itertools.cycle(mixers))
        )
        self.final_norm = settings.make_norm(features, rngs) if settings.norm == "pre" else None

    def __call__(
        self,
        inputs: Inputs,
        source: TransformerMemory | None = None,
        states: tuple[Any, ...] | None = None,
        dropout_key: DropoutKey = None,
    ) -> Decoded:
        """With the mixers' `states`, it goes on from those, and its carry is the next ones."""
        input_key, *layer_keys = split_key(dropout_key, 1 + len(self.layers))
        x = self.positions(self.resize(inputs.vectors), inputs.positions)
        if source and source.summary is not None:
            x += source.summary[:, None]
        x = dropout(x, self.rate, input_key)

        run: Any = functools.partial(Layer.__call__, packed=self.packed)
        run, outputs = jax.checkpoint(run) if self.remat else run, []
        if isinstance(x, jax.core.Tracer):  # layers that are alike are then compiled only once
            run = jax.jit(run)
        shared: dict[str, Any] = {}
        for index, (layer, key) in enumerate(zip(self.layers, layer_keys, strict=True)):
            state = states[index] if states else None
            own = source._replace(projected=source.projected[index]) if source else None
            x, *more, losses, shared = run(
                layer, inputs._replace(vectors=x), state, own, self.relative_bias, key, shared
            )
            outputs.append(more)
            for name, term in losses.items() if dropout_key is not None else ():
                self.sow(LossTerm, f"loss_{name}", _sum_over_real(term, inputs.segments))

        x = self.final_norm(x) if self.final_norm else x
        new_states, self_weights, cross_weights = zip(*outputs, strict=True)
        return Decoded(x, new_states if states else None, self_weights, cross_weights)


def _position_bias(
    settings: TransformerSettings, attention: AttentionSpec, causal: bool, rngs: nnx.Rngs
) -> PositionBias | None:
    if settings.positions == "relative":
        buckets, max_distance = settings.relative_buckets, settings.relative_max_distance
        return RelativeBias(attention.heads, buckets, max_distance, causal, rngs)
    return Alibi(attention.heads) if settings.positions == "alibi" else None


def _sum_over_real(term: Array, segments: Int[Array, "batch length"]) -> Float[Array, ""]:
    if jnp.shape(term) not in ((), segments.shape):
        raise ValueError(f"A loss term must be a scalar or (batch, length), not {term.shape}.")
    return jnp.where(segments != 0, term, 0).sum(dtype=jnp.float32)


@register_encoder("transformer")
class TransformerEncoder(Encoder):
    """Its summary is the mean of its states."""

    takes_packed_rows = True

    def __init__(
        self,
        input_features: int,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        mixers: Sequence[MakeMixer],
        dropout: float,
        remat: bool,
        transformer: TransformerSettings,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = features
        self.stack = Stack(
            input_features,
            features,
            layers,
            mixers,
            None,
            attention,
            dropout,
            transformer,
            remat,
            rngs,
        )

    def __call__(self, inputs: Inputs, dropout_key: DropoutKey = None) -> Memory:
        states, _, weights, _ = self.stack(inputs, dropout_key=dropout_key)
        summary = mean_of_real(states, inputs.segments)
        return Memory(states, inputs.segments, inputs.positions, summary, weights=weights)


@register_decoder("transformer")
class TransformerDecoder(Decoder):
    """Without cross-attention, the summary is added to the input at every position."""

    def __init__(
        self,
        input_features: int,
        memory: MemorySpec,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        mixers: Sequence[MakeMixer],
        dropout: float,
        remat: bool,
        transformer: TransformerSettings,
        rngs: nnx.Rngs,
    ) -> None:
        attends = attention.score is not None
        self.output_features = features
        self.takes_packed_rows = attends or memory.empty  # a row has only one summary
        self.bridge = None if attends else Linear(memory.features, features, rngs=rngs)
        self.stack = Stack(
            input_features,
            features,
            layers,
            mixers,
            memory,
            attention,
            dropout,
            transformer,
            remat,
            rngs,
        )

    def __call__(
        self, inputs: Inputs, memory: Memory, dropout_key: DropoutKey = None, carry: Any = None
    ) -> Decoded:
        return self.stack(inputs, self._source(memory), dropout_key=dropout_key)

    def start(self, memory: Memory, capacity: int) -> DecoderState:
        batch, dtype = len(memory.states), memory.states.dtype
        mixers = (layer.self_attention for layer in self.stack.layers)
        states = initial_states(mixers, batch, capacity, dtype)
        position = jnp.zeros(batch, jnp.int32)
        return DecoderState(self._source(memory), TransformerState(states, position))

    def read(self, state: DecoderState, inputs: Inputs) -> DecoderState:
        states = self.stack(inputs, state.fixed, state.moving.mixers).carry
        return DecoderState(state.fixed, TransformerState(states, inputs.lengths()))

    def step(
        self, state: DecoderState, vectors: Float[Array, "batch input_features"]
    ) -> tuple[Float[Array, "batch output_features"], DecoderState]:
        source, (states, position) = state
        decoded = self.stack(Inputs.at(vectors, position), source, states)
        moving = TransformerState(decoded.carry, position + 1)
        return decoded.states[:, 0], DecoderState(source, moving)

    def _source(self, memory: Memory) -> TransformerMemory:
        projected: tuple[KeyValueCache | None, ...] = tuple(
            layer.cross_attention.project(memory.states) if layer.cross_attention else None
            for layer in self.stack.layers
        )
        summary = self.bridge(memory.summary) if self.bridge else None
        return TransformerMemory(projected, memory.segments, memory.positions, summary)
