"""The Extended Neural GPU (Kaiser and Bengio, 2016). See docs/models.md."""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.call import keep_where
from attnlab.attention.dropout import DropoutKey, dropout, split_key
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.registry import setting
from attnlab.models.convolution import centred_offsets, shifted
from attnlab.models.interfaces import (
    AttentionSpec,
    Decoded,
    Decoder,
    DecoderState,
    Encoder,
    Inputs,
    Length,
    Memory,
    MemorySpec,
    register_decoder,
    register_encoder,
)
from attnlab.models.layers import Resize, mean_of_real, scan
from attnlab.models.unfolding import Unfolding, real_only

# The memory, with the rows of each column side by side. The first row comes first.
Grid = Float[Array, "batch columns width*features"]
Live = Bool[Array, "batch columns"]
Matrix = Float[Array, "kernel*width*features outputs"]


@dataclasses.dataclass(frozen=True)
class NeuralGPUSettings:
    kernel: Annotated[int, setting("The kernel size, over columns and rows.", at_least=3)] = 3
    width: Annotated[int, setting("The memory's rows.", at_least=1)] = 2


def _convolve(grid: Grid, matrix: Matrix) -> Array:
    offsets = centred_offsets(len(matrix) // grid.shape[-1])
    taps = jnp.concatenate([shifted(grid, offset) for offset in offsets], axis=-1)
    return (taps.reshape(-1, len(matrix)) @ matrix).reshape(*grid.shape[:2], -1)


class Cell(NamedTuple):
    """A convolutional GRU's kernels, laid out so that each convolution is one matrix product."""

    gates: Matrix
    candidate: Matrix
    bias: Float[Array, "3*width*features"]

    def __call__(self, grid: Grid, live: Live, tape: Array | float = 0.0) -> Grid:
        """u, r = sigmoid(U_{u,r} * s + B + tape)
        s' = u s + (1 - u) tanh(U * (r s) + B + tape), and 0 outside the row's own columns
        """
        for_gates, for_candidate = jnp.split(self.bias + tape, [2 * grid.shape[-1]], axis=-1)
        update, reset = jnp.split(jax.nn.sigmoid(_convolve(grid, self.gates) + for_gates), 2, -1)
        candidate = jnp.tanh(_convolve(reset * grid, self.candidate) + for_candidate)
        return real_only(update * grid + (1 - update) * candidate, live)


class ConvolutionalGRU(nnx.Module):
    """The kernels of the update gate, the reset gate and the candidate, over columns and rows."""

    def __init__(self, features: int, kernel: int, width: int, rngs: nnx.Rngs) -> None:
        self.width = width
        taps = len(centred_offsets(kernel)), min(kernel, 2 * width - 1)  # others touch no row
        scale = (kernel * min(kernel, width) * features) ** -0.5
        shape = (*taps, features, 3, features)
        self.kernel = nnx.Param(nnx.initializers.normal(scale)(rngs.params(), shape))
        # The gates start open, so that a new memory lasts through many updates.
        self.bias = nnx.Param(jnp.repeat(jnp.array([1.0, 1.0, 0.0]), features))

    def cell(self) -> Cell:
        """Lays the kernels out as matrices. Call it once, before the loop over time."""
        kernel, rows = self.kernel[...], np.arange(self.width)
        taps = np.array(centred_offsets(kernel.shape[1]))
        reads = (rows[:, None] - rows == taps[:, None, None]).astype(kernel.dtype)
        # Taps along the columns and the rows; the rows read and written; the gate; features.
        dense = jnp.einsum("crigo,rxy->cxigyo", kernel, reads)
        size = self.width * kernel.shape[-1]
        gates, candidate = jnp.split(dense.reshape(-1, 3 * size), [2 * size], axis=1)
        return Cell(gates, candidate, jnp.tile(self.bias[...].reshape(3, -1), self.width).ravel())


def _first_row(columns: Float[Array, "batch columns features"], width: int) -> Grid:
    return jnp.pad(columns, [(0, 0), (0, 0), (0, (width - 1) * columns.shape[-1])])


@register_encoder("neural_gpu")
class NeuralGPUEncoder(Encoder):
    """Applies its layers once for each source token. Its states are the memory's first row."""

    def __init__(
        self,
        input_features: int,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        dropout: float,
        remat: bool,
        neural_gpu: NeuralGPUSettings,
        unfolding: Unfolding,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.dropout, self.remat = features, dropout, remat
        self.width, self.unfolding = neural_gpu.width, Unfolding(unfolding.ratio, unfolding.margin)
        self.resize = Resize(input_features, features, rngs=rngs)
        self.layers = nnx.List(
            ConvolutionalGRU(features, neural_gpu.kernel, self.width, rngs) for _ in range(layers)
        )

    def memory_spec(self) -> MemorySpec:
        return MemorySpec(self.features, {"columns": self.features, "grid": self.width})

    def __call__(self, inputs: Inputs, dropout_key: DropoutKey = None) -> Memory:
        vectors, segments, positions = inputs
        cells, live = [layer.cell() for layer in self.layers], self.unfolding.live(segments)

        def advance(grid: Grid, is_real: Array) -> tuple[Grid, None]:
            new = grid
            for cell in cells:
                new = cell(new, live)
            return keep_where(is_real, new, grid), None

        embedded = self.resize(dropout(vectors, self.dropout, dropout_key))
        first = _first_row(self.unfolding.pad(embedded, segments), self.width)
        grid, _ = scan(advance, first, (segments != 0).T, self.remat)
        columns = grid[..., : self.features]
        states = columns[:, : segments.shape[1]]
        extras = {"columns": columns, "grid": grid}
        return Memory(states, segments, positions, mean_of_real(states, segments), extras)


class NeuralGPUState(NamedTuple):
    grid: Grid
    tape: Float[Array, "batch columns input_features"]
    position: Int[Array, "batch"]


@register_decoder("neural_gpu")
class NeuralGPUDecoder(Decoder):
    """Step t writes y_{t-1} on the tape, updates the whole memory, and reads column t's first row.

    The states of an encoder of another family become the first row of a new memory.
    """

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
        neural_gpu: NeuralGPUSettings,
        unfolding: Unfolding,
        rngs: nnx.Rngs,
    ) -> None:
        if "grid" in memory.extras and memory.features != features:
            raise ValueError(
                f"A neural_gpu decoder goes on updating its encoder's memory, so both need one "
                f"size, but the encoder has {memory.features} features and the decoder {features}."
            )
        self.output_features, self.input_features = features, input_features
        self.dropout, self.remat = dropout, remat
        self.width, self.unfolding = neural_gpu.width, Unfolding(unfolding.ratio, unfolding.margin)
        self.resize = Resize(memory.features, features, rngs=rngs)
        self.layers = nnx.List(
            ConvolutionalGRU(features, neural_gpu.kernel, self.width, rngs) for _ in range(layers)
        )
        taps, gates = neural_gpu.kernel * input_features, 3 * self.width * features
        self.tape_layers = nnx.List(
            Linear(taps, gates, use_bias=False, rngs=rngs) for _ in range(layers)
        )
        self.final_norm = nnx.LayerNorm(features, rngs=rngs)

    def longest_output(self, source_length: Length) -> Length:
        return self.unfolding.length(source_length)

    def __call__(
        self, inputs: Inputs, memory: Memory, dropout_key: DropoutKey = None, carry: PyTree = None
    ) -> Decoded:
        live, first = self.start(memory, 0)
        cells = [layer.cell() for layer in self.layers]
        input_key, output_key = split_key(dropout_key, 2)
        vectors = dropout(inputs.vectors, self.dropout, input_key).swapaxes(0, 1)
        _, states = scan(lambda *now: self._advance(cells, live, *now), first, vectors, self.remat)
        return Decoded(dropout(self.final_norm(states.swapaxes(0, 1)), self.dropout, output_key))

    def start(self, memory: Memory, capacity: int) -> DecoderState:
        grid, live = memory.extras.get("grid"), self.unfolding.live(memory.segments)
        if grid is None:
            columns = self.unfolding.pad(self.resize(memory.states), memory.segments)
            grid = _first_row(columns, self.width)
        tape = jnp.zeros((*live.shape, self.input_features), grid.dtype)
        return DecoderState(live, NeuralGPUState(grid, tape, jnp.zeros(len(grid), jnp.int32)))

    def step(
        self, state: DecoderState, vectors: Float[Array, "batch input_features"]
    ) -> tuple[Float[Array, "batch output_features"], DecoderState]:
        cells = [layer.cell() for layer in self.layers]
        carry, output = self._advance(cells, state.fixed, state.moving, vectors)
        return self.final_norm(output), DecoderState(state.fixed, carry)

    def _advance(
        self, cells: list[Cell], live: Live, carry: NeuralGPUState, vectors: Array
    ) -> tuple[NeuralGPUState, Array]:
        # Steps past the memory's end stay at its last column, so that any target can be scored.
        column = jnp.minimum(carry.position, live.sum(axis=1) - 1)
        here = (jnp.arange(live.shape[1]) == column[:, None])[..., None]
        grid, tape = carry.grid, jnp.where(here, vectors[:, None], carry.tape)
        for cell, layer in zip(cells, self.tape_layers, strict=True):
            grid = cell(grid, live, _convolve(tape, layer.kernel[...]))
        output = jnp.sum(grid[..., : self.output_features], axis=1, where=here)
        return NeuralGPUState(grid, tape, carry.position + 1), output
