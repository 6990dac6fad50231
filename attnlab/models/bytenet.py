"""ByteNet (Kalchbrenner et al., 2016). See docs/models.md."""

import dataclasses
import itertools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from attnlab.attention.dropout import DropoutKey, dropout, split_key
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.registry import setting
from attnlab.models.convolution import Convolution, Ring, States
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
from attnlab.models.layers import mean_of_real
from attnlab.models.positions import sinusoids
from attnlab.models.unfolding import Unfolding, columns_of, real_only


@dataclasses.dataclass(frozen=True)
class ByteNetSettings:
    kernel: Annotated[int, setting("The convolutions' kernel size.", at_least=2)] = 3
    max_dilation: Annotated[
        int, setting("Dilations double up to this, then start again.", at_least=1)
    ] = 16


class Block(nnx.Module):
    """h' = h + W_2 f(conv(f(W_1 f(h)))), where f = ReLU(norm(.)) and W_1 halves the width."""

    def __init__(
        self, features: int, kernel: int, dilation: int, causal: bool, rate: float, rngs: nnx.Rngs
    ) -> None:
        inner = -(-features // 2)
        self.rate = rate
        self.norms = nnx.List(nnx.LayerNorm(size, rngs=rngs) for size in (features, inner, inner))
        self.contract = Linear(features, inner, rngs=rngs)
        self.convolution = Convolution(
            inner, inner, kernel=kernel, dilation=dilation, causal=causal, rngs=rngs
        )
        self.expand = Linear(inner, features, rngs=rngs)

    def __call__(
        self, inputs: Inputs, ring: Ring | None, dropout_key: DropoutKey
    ) -> tuple[States, Ring]:
        """Returns the states and the next step's ring. Given a `ring`, the inputs are one step."""
        x, segments, positions = inputs
        inner = jax.nn.relu(self.norms[1](self.contract(jax.nn.relu(self.norms[0](x)))))
        if ring is None:
            ring = self.convolution.ring_after(inner, segments)
            inner = self.convolution(inner, segments)
        else:
            inner, ring = self.convolution.step(inner, ring, positions[:, 0])
        update = self.expand(jax.nn.relu(self.norms[2](inner)))
        return x + dropout(update, self.rate, dropout_key), ring


class Stack(nnx.Module):
    """Blocks with dilations 1, 2, 4, ... up to `max_dilation`, and then from 1 again."""

    def __init__(
        self,
        input_features: int,
        features: int,
        layers: int,
        causal: bool,
        rate: float,
        remat: bool,
        settings: ByteNetSettings,
        rngs: nnx.Rngs,
    ) -> None:
        self.rate, self.remat = rate, remat
        self.input = Linear(input_features, features, rngs=rngs)
        dilations = [2**power for power in range(settings.max_dilation.bit_length())]
        self.blocks = nnx.List(
            Block(features, settings.kernel, dilation, causal, rate, rngs)
            for dilation in itertools.islice(itertools.cycle(dilations), layers)
        )
        self.final_norm = nnx.LayerNorm(features, rngs=rngs)

    def __call__(
        self, inputs: Inputs, rings: tuple[Ring, ...] | None, dropout_key: DropoutKey
    ) -> tuple[States, tuple[Ring, ...]]:
        input_key, *keys = split_key(dropout_key, 1 + len(self.blocks))
        x = self.input(dropout(inputs.vectors, self.rate, input_key))
        x += sinusoids(inputs.positions, x.shape[-1]).astype(x.dtype)
        run = jax.checkpoint(Block.__call__) if self.remat else Block.__call__
        after = []
        for index, block in enumerate(self.blocks):
            ring = rings[index] if rings else None
            x, ring = run(block, inputs._replace(vectors=x), ring, keys[index])
            after.append(ring)
        return self.final_norm(x), tuple(after)


@register_encoder("bytenet")
class ByteNetEncoder(Encoder):
    """Reads the source padded to its unfolded length. Its summary is the mean of its states."""

    def __init__(
        self,
        input_features: int,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        dropout: float,
        remat: bool,
        bytenet: ByteNetSettings,
        unfolding: Unfolding,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = features
        self.unfolding = Unfolding(unfolding.ratio, unfolding.margin)
        self.stack = Stack(input_features, features, layers, False, dropout, remat, bytenet, rngs)

    def memory_spec(self) -> MemorySpec:
        return MemorySpec(self.features, {"columns": self.features})

    def __call__(self, inputs: Inputs, dropout_key: DropoutKey = None) -> Memory:
        vectors, segments, positions = inputs
        live = self.unfolding.live(segments)
        unfolded = Inputs(
            self.unfolding.pad(vectors, segments), live, jnp.arange(live.shape[1])[None]
        )
        columns = real_only(self.stack(unfolded, None, dropout_key)[0], live)
        states = columns[:, : segments.shape[1]]
        summary = mean_of_real(states, segments)
        return Memory(states, segments, positions, summary, {"columns": columns})


class ByteNetState(NamedTuple):
    rings: tuple[Ring, ...]  # for each block
    position: Int[Array, "batch"]


@register_decoder("bytenet")
class ByteNetDecoder(Decoder):
    """Step t reads [embed(y_{t-1}); the encoder's column t]. It has no attention."""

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
        bytenet: ByteNetSettings,
        rngs: nnx.Rngs,
    ) -> None:
        self.output_features = features
        both = input_features + memory.features
        self.stack = Stack(both, features, layers, True, dropout, remat, bytenet, rngs)

    def __call__(
        self, inputs: Inputs, memory: Memory, dropout_key: DropoutKey = None, carry: PyTree = None
    ) -> Decoded:
        return Decoded(self.stack(_with_columns(inputs, columns_of(memory)), None, dropout_key)[0])

    def start(self, memory: Memory, capacity: int) -> DecoderState:
        batch, dtype = len(memory.states), memory.states.dtype
        rings = tuple(block.convolution.empty_ring(batch, dtype) for block in self.stack.blocks)
        return DecoderState(columns_of(memory), ByteNetState(rings, jnp.zeros(batch, jnp.int32)))

    def read(self, state: DecoderState, inputs: Inputs) -> DecoderState:
        _, rings = self.stack(_with_columns(inputs, state.fixed), None, None)
        return DecoderState(state.fixed, ByteNetState(rings, inputs.lengths()))

    def step(
        self, state: DecoderState, vectors: Float[Array, "batch input_features"]
    ) -> tuple[Float[Array, "batch output_features"], DecoderState]:
        columns, (rings, position) = state
        states, rings = self.stack(
            _with_columns(Inputs.at(vectors, position), columns), rings, None
        )
        return states[:, 0], DecoderState(columns, ByteNetState(rings, position + 1))


def _with_columns(inputs: Inputs, columns: Float[Array, "batch columns features"]) -> Inputs:
    """Appends to each position's vector the encoder's column at that position."""
    indices = inputs.positions[..., None]
    column = jnp.take_along_axis(columns, indices, axis=1, mode="fill", fill_value=0)
    return inputs._replace(vectors=jnp.concatenate([inputs.vectors, column], axis=-1))
