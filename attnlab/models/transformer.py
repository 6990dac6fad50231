"""The Transformer (Vaswani et al., 2017), with any mixer in the place of self-attention."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from attnlab.attention import (
    HeadOutputs,
    KeyValueCache,
    Mixed,
    Mixer,
    MixerContext,
    MixerSpec,
    SelfAttention,
    in_float32,
)
from attnlab.attention.bounded_cache import BoundedCache
from attnlab.attention.call import keep_where, short_convolution
from attnlab.attention.core import PositionBias
from attnlab.attention.dropout import DropoutKey, dropout, split_key
from attnlab.attention.heads import weighted_sum
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.masks import Visibility
from attnlab.attention.mixers import bound_cache, initial_states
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
from attnlab.models.positions import AbsolutePositions, Alibi, RelativeBias
from attnlab.models.transformer_settings import TransformerSettings

States = Float[Array, "batch length features"]
MakeMixer = Callable[..., Mixer]


class TransformerMemory(NamedTuple):
    """The memory as the decoder's layers read it."""

    projected: PyTree  # each layer's keys and values for cross-attention; a layer gets only its own
    segments: Int[Array, "batch source"]
    positions: Int[Array, "batch source"]
    summary: Float[Array, "batch features"] | None  # only without cross-attention


class TransformerState(NamedTuple):
    mixers: tuple[PyTree, ...]  # each layer's state, which only its mixer understands
    position: Int[Array, "batch"]


class LayerOutput(NamedTuple):
    x: States
    state: PyTree  # the mixer's
    self_weights: Array | None
    cross_weights: Array | None
    losses: dict[str, Array]
    shared: dict[str, PyTree]  # what the mixers so far pass up the stack
    mixer_output: States


class LayerRecord(NamedTuple):
    """What a layer read in one pass, and what its mixer wrote."""

    inputs: Inputs
    mixer_output: States


class StreamSite(HeadOutputs):
    """A place where what a layer writes to the residual stream can be read or replaced."""

    def __init__(self, label: str) -> None:
        super().__init__(1)
        self.label = label

    def of(self, x: States, positions: Int[Array, "batch length"]) -> States:
        return self(x[:, None], positions)[:, 0]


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
    """A mixer, cross-attention if there is a source to attend to, and any feed-forward net."""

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
        hidden = 4 * features if settings.feed_forward is None else settings.feed_forward
        self.is_parallel = hidden > 0 and settings.parallel_residual
        if self.is_parallel and settings.norm == "post":
            raise ValueError("parallel_residual needs pre-norm. Set model.transformer.norm=pre.")
        self.self_attention = make_mixer(features, spec, rngs=rngs)  # checkpoints use this name
        self.self_residual = Residual(features, rate, settings, rngs)
        self.cross_attention = cross
        self.cross_residual = Residual(features, rate, settings, rngs) if cross else None
        self.feed_forward = (
            FeedForward(features, hidden, settings.activation, settings.gated, settings.bias, rngs)
            if hidden
            else None
        )
        self.feed_forward_residual = Residual(features, rate, settings, rngs) if hidden else None
        self.inner_rate = rate if settings.inner_dropout else 0.0
        self.to_mixer, self.to_stream = StreamSite("mixer"), StreamSite("residual")
        self.to_mlp = StreamSite("mlp") if hidden else None
        kernel = settings.mixer_convolution
        # This is a Canon layer (Allen-Zhu, 2025), with that paper's first values.
        self.mixer_taps = (
            nnx.Param(rngs.uniform((kernel, features), minval=-1) / kernel**0.5) if kernel else None
        )

    def with_recent_inputs(self, state: PyTree, batch: int, dtype: DTypeLike) -> PyTree:
        """Completes a mixer's first state with that of the convolution, if the layer has one."""
        if self.mixer_taps is None:
            return state
        kernel, features = self.mixer_taps.shape
        return state, jnp.zeros((batch, kernel - 1, features), dtype)

    def _mixed(self, inputs: Inputs, state: PyTree, context: MixerContext) -> Mixed:
        x, segments, positions = inputs
        x = self.self_residual.before(x)
        if self.mixer_taps is None:
            return self.self_attention.mix(x, segments, positions, state, context)
        mixer_state, recent = state or self.with_recent_inputs(None, len(x), x.dtype)
        convolved, recent = short_convolution(x, self.mixer_taps[...], segments, positions, recent)
        mixed = self.self_attention.mix(x + convolved, segments, positions, mixer_state, context)
        return dataclasses.replace(mixed, state=state and (mixed.state, recent))

    def __call__(
        self,
        inputs: Inputs,
        state: PyTree,
        source: TransformerMemory | None,
        position_bias: PositionBias | None,
        dropout_key: DropoutKey,
        shared: dict[str, PyTree],
        packed: bool,
    ) -> LayerOutput:
        (x, segments, positions), cross_weights = inputs, None
        keys = split_key(dropout_key, 6)
        shared = dict(shared)  # remat may call the layer again, with the dict from below
        context = MixerContext(keys[0], position_bias, packed, shared)
        mixed = self._mixed(inputs, state, context)
        mixer_output = self.to_mixer.of(mixed.output.astype(x.dtype), positions)
        x = self.self_residual.add(x, mixer_output, keys[1])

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

        if self.feed_forward and self.feed_forward_residual and self.to_mlp:
            read = self.feed_forward_residual.before(inputs.vectors if self.is_parallel else x)
            update = self.feed_forward(read, self.inner_rate, keys[5])
            x = self.feed_forward_residual.add(x, self.to_mlp.of(update, positions), keys[4])
        x = self.to_stream.of(x, positions)
        losses = dict(mixed.losses)
        return LayerOutput(
            x, mixed.state, mixed.weights, cross_weights, losses, shared, mixer_output
        )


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
        self.inner_rate = rate if settings.inner_dropout else 0.0
        self.packed = True  # a caller that never packs rows says so, for the fused kernel's sake
        self.always_reports_losses = False  # otherwise mixers' losses count only in training
        # Distillation sets these two. A pass adds each layer's record to `records`. With
        # `teacher_records`, each layer reads what the teacher's layer read.
        self.records: list[LayerRecord] | None = nnx.data(None)
        self.teacher_records: list[LayerRecord] | None = nnx.data(None)
        self.resize = Resize(input_features, features, rngs=rngs)
        learned = kind == "learned"
        rows, scaled = (settings.max_positions, settings.scale_positions) if learned else (0, False)
        self.positions = AbsolutePositions(kind, features, rows, rngs, scaled)
        self.relative_bias = _position_bias(settings, attention, causal, rngs)
        base = settings.rotary() if kind == "rotary" else None
        specs = [
            MixerSpec(causal, n, attention, settings.bias, base, layers) for n in range(layers)
        ]
        self.layers = nnx.List(
            Layer(features, make_mixer, spec, memory, rate, settings, rngs)
            for spec, make_mixer in zip(specs, itertools.cycle(mixers))
        )
        self.final_norm = settings.make_norm(features, rngs) if settings.norm == "pre" else None
        shape = settings.convolution if causal else 0, features
        # Larger taps would blur each token with its neighbours, which slows the linear mixers.
        self.taps = (
            nnx.Param(nnx.initializers.normal(0.15)(rngs.params(), shape)) if shape[0] else None
        )
        self.cache_budget = attention.cache_budget if causal else 0
        for layer in self.layers if self.cache_budget else ():
            bound_cache(layer.self_attention, self.cache_budget, attention.eviction())

    def __call__(
        self,
        inputs: Inputs,
        source: TransformerMemory | None = None,
        states: tuple[PyTree, ...] | None = None,
        dropout_key: DropoutKey = None,
    ) -> Decoded:
        """Runs the layers. Given the mixers' `states`, it continues from them.

        The result's carry then holds the new states.
        """
        input_key, *layer_keys, output_key = split_key(dropout_key, 2 + len(self.layers))
        x = self.positions(self.resize(inputs.vectors), inputs.positions)
        if source and source.summary is not None:
            x += source.summary[:, None]
        recent: tuple[Array, ...] = ()
        if self.taps is not None:
            (before,) = states[-1:] if states else self._no_inputs(len(x), x.dtype)
            mixed, after = short_convolution(
                x, self.taps[...], inputs.segments, inputs.positions, before
            )
            x, recent, states = x + mixed, (after,), states and states[:-1]
        inputs = inputs._replace(vectors=dropout(x, self.rate, input_key))
        evicts = _bounded_caches(states) if states else 0 < self.cache_budget < x.shape[1]
        run = self._token_by_token if evicts and x.shape[1] > 1 else self._layers
        decoded, losses = run(inputs, source, states, layer_keys)
        if states:
            decoded = decoded._replace(carry=(*decoded.carry, *recent))
        for name, term in losses:
            self.sow(LossTerm, f"loss_{name}", term)
        x = self.final_norm(decoded.states) if self.final_norm else decoded.states
        return decoded._replace(states=dropout(x, self.inner_rate, output_key))

    def initial_states(self, batch: int, capacity: int, dtype: DTypeLike) -> tuple[PyTree, ...]:
        """Returns each layer's first state, followed by that of the convolution if there is one."""
        return *self._layer_states(batch, capacity, dtype), *self._no_inputs(batch, dtype)

    def _layer_states(self, batch: int, capacity: int, dtype: DTypeLike) -> tuple[PyTree, ...]:
        states = initial_states((x.self_attention for x in self.layers), batch, capacity, dtype)
        return tuple(
            layer.with_recent_inputs(state, batch, dtype)
            for layer, state in zip(self.layers, states, strict=True)
        )

    def _no_inputs(self, batch: int, dtype: DTypeLike) -> list[Array]:
        return (
            []
            if self.taps is None
            else [jnp.zeros((batch, len(self.taps) - 1, self.features), dtype)]
        )

    def _layers(
        self,
        inputs: Inputs,
        source: TransformerMemory | None,
        states: PyTree,
        keys: list[DropoutKey],
    ) -> tuple[Decoded, list[tuple[str, Array]]]:
        """Runs each layer on all positions. Also returns the terms that mixers add to the loss."""
        run: Callable[..., LayerOutput] = functools.partial(Layer.__call__, packed=self.packed)
        if self.remat:
            run = jax.checkpoint(run)
        x, outputs = inputs.vectors, []
        if isinstance(x, jax.core.Tracer):  # layers that are alike are then compiled only once
            run = jax.jit(run)
        shared: dict[str, PyTree] = {}
        terms = []
        for index, (layer, key) in enumerate(zip(self.layers, keys, strict=True)):
            state = states[index] if states else None
            layer_source = source._replace(projected=source.projected[index]) if source else None
            layer_inputs = inputs._replace(vectors=x)
            if self.teacher_records:
                layer_inputs = self.teacher_records[index].inputs
            x, *state_and_weights, losses, shared, mixer_output = run(
                layer, layer_inputs, state, layer_source, self.relative_bias, key, shared
            )
            if self.records is not None:
                self.records.append(LayerRecord(layer_inputs, mixer_output))
            outputs.append(state_and_weights)
            if key is not None or self.always_reports_losses:
                for name, term in losses.items():
                    terms.append((name, _sum_over_real(term, inputs.segments)))
        new_states, self_weights, cross_weights = zip(*outputs, strict=True)
        return Decoded(x, new_states if states else None, self_weights, cross_weights), terms

    def _token_by_token(
        self,
        inputs: Inputs,
        source: TransformerMemory | None,
        states: PyTree,
        keys: list[DropoutKey],
    ) -> tuple[Decoded, list[tuple[str, Array]]]:
        """Runs `_layers` one token at a time, since each step decides what a full cache evicts."""
        (batch, length, _), dtype = inputs.vectors.shape, inputs.vectors.dtype
        mixers, names = [layer.self_attention for layer in self.layers], list[str]()
        first = states or self._layer_states(batch, length, dtype)

        def step(before: PyTree, token: PyTree) -> PyTree:
            index, (x, segment, position) = token
            if self.packed and not states:
                before = keep_where(position == 0, first, before)
            token_source = source and source._replace(
                segments=jnp.int32(source.segments == segment[:, None])
            )
            token_keys = [key if key is None else jax.random.fold_in(key, index) for key in keys]
            token_inputs = Inputs(x[:, None], jnp.int32(segment != 0)[:, None], position[:, None])
            decoded, terms = self._layers(token_inputs, token_source, before, token_keys)
            names[:] = [name for name, _ in terms]
            # From the cache's slots to the places in the row. A layer may read the cache below it.
            weights: list[Array | None] = []
            places = None
            for mixer, state, by_slot in zip(
                mixers, decoded.carry, decoded.self_weights, strict=True
            ):
                for cache in () if states else _bounded_caches(state):  # decoding shows no weights
                    start = (index - position)[:, None, None]
                    places = jax.nn.one_hot(start + cache.positions, length)
                if isinstance(mixer, SelfAttention) and by_slot is not None and places is not None:
                    weights.append(_spread(by_slot, places))
                else:
                    weights.append(None)
            after = keep_where(segment != 0, decoded.carry, before) if states else decoded.carry
            by_token = decoded.states[:, None], tuple(weights), decoded.cross_weights
            return after, (jax.tree.map(lambda y: y[:, :, 0], by_token), [x for _, x in terms])

        tokens = jnp.arange(length), jax.tree.map(lambda y: y.swapaxes(0, 1), inputs)
        last, (by_token, terms) = jax.lax.scan(step, first, tokens)
        x, *weights = jax.tree.map(lambda y: jnp.moveaxis(y, 0, 2), by_token)
        decoded = Decoded(x[:, 0], last if states else None, *weights)
        return decoded, list(zip(names, map(jnp.sum, terms), strict=True))


@in_float32()
def _spread(
    weights: Float[Array, "batch heads 1 slot"], places: Float[Array, "batch groups slot length"]
) -> Float[Array, "batch heads 1 length"]:
    """Moves each weight from its key's slot in the cache to that key's place in the row."""
    return weighted_sum(weights, places)


def _bounded_caches(state: PyTree) -> list[BoundedCache]:
    parts = jax.tree.leaves(state, lambda part: isinstance(part, BoundedCache))
    return [part for part in parts if isinstance(part, BoundedCache)]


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
    """A stack that reads in both directions. Its summary is the mean of its states."""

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
    """A causal stack. If it has no cross-attention, each position's input gains the summary."""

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
        self, inputs: Inputs, memory: Memory, dropout_key: DropoutKey = None, carry: PyTree = None
    ) -> Decoded:
        return self.stack(inputs, self._source(memory), dropout_key=dropout_key)

    def start(self, memory: Memory, capacity: int) -> DecoderState:
        batch, dtype = len(memory.states), memory.states.dtype
        states = self.stack.initial_states(batch, capacity, dtype)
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
