"""The recurrent encoder-decoder, without attention or with attention and input feeding."""

from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.call import keep_where
from attnlab.attention.dropout import DropoutKey, dropout, split_key
from attnlab.attention.kernels.matmul import Linear
from attnlab.attention.registry import setting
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
from attnlab.models.layers import scan

# (h,) or (h, c): the output comes first.
CellState = tuple[Float[Array, "batch features"], ...]
Projected = Float[Array, "batch gates*features"]


class Cell(nnx.Module):
    """`cell(cell.input(x), state)` is the next state. `input` is W x + b, `recurrent` is U h."""

    gates: ClassVar[int]
    state_arrays: ClassVar[int] = 1

    def __init__(self, input_features: int, features: int, *, rngs: nnx.Rngs) -> None:
        self.features = features
        self.input = Linear(input_features, self.gates * features, rngs=rngs)
        # Gain below 1, so that a state fades rather than turns chaotic before training shapes it.
        init = nnx.initializers.variance_scaling(0.5, "fan_in", "uniform")
        self.recurrent = Linear(
            features, self.gates * features, use_bias=False, kernel_init=init, rngs=rngs
        )

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        raise NotImplementedError


class TanhCell(Cell):
    """h' = tanh(W x + U h + b)"""

    gates = 1

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        return (jnp.tanh(projected + self.recurrent(state[0])),)


class GRUCell(Cell):
    """r, z = sigmoid(W x + U h + b); n = tanh(W_n x + b_n + r * U_n h); h' = (1 - z) * n + z * h"""

    gates = 3

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        x_reset, x_update, x_new = jnp.split(projected, 3, axis=-1)
        h_reset, h_update, h_new = jnp.split(self.recurrent(state[0]), 3, axis=-1)
        reset = jax.nn.sigmoid(x_reset + h_reset)
        update = jax.nn.sigmoid(x_update + h_update)
        return ((1 - update) * jnp.tanh(x_new + reset * h_new) + update * state[0],)


class LSTMCell(Cell):
    """i, f, g, o = W x + U h + b
    c' = sigmoid(f + 1) * c + sigmoid(i) * tanh(g); h' = sigmoid(o) * tanh(c')

    The 1 makes a new cell remember rather than forget.
    """

    gates = 4
    state_arrays = 2

    def __call__(self, projected: Projected, state: CellState) -> CellState:
        h, c = state
        i, f, g, o = jnp.split(projected + self.recurrent(h), 4, axis=-1)
        c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _run_cell(
    cell: Cell,
    inputs: Float[Array, "length batch input_features"],
    real: Bool[Array, "length batch"],
    remat: bool,
    reverse: bool,
) -> tuple[CellState, Float[Array, "length batch features"]]:
    def advance(state: CellState, step: tuple[Array, Array]) -> tuple[CellState, Array]:
        projected, is_real = step
        state = keep_where(is_real, cell(projected, state), state)
        return state, state[0]

    zeros = (jnp.zeros((inputs.shape[1], cell.features), inputs.dtype),) * cell.state_arrays
    return scan(advance, zeros, (cell.input(inputs), real), remat, reverse)


class RecurrentEncoder(Encoder):
    """Reads the source from a state of zeros. The summary is each direction's last state."""

    cell: ClassVar[type[Cell]]

    def __init__(
        self,
        input_features: int,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        bidirectional: Annotated[
            bool, setting("Recurrent encoders: also read backwards.", flat=True)
        ] = True,
        dropout: float,
        remat: bool,
        rngs: nnx.Rngs,
    ) -> None:
        directions = 2 if bidirectional else 1
        if features % directions:
            raise ValueError(
                f"A bidirectional encoder gives half of its features to each direction, so they "
                f"must be even, not {features}."
            )
        self.features = features
        self.dropout = dropout
        self.remat = remat
        self.layers = nnx.List(
            nnx.List(self.cell(size, features // directions, rngs=rngs) for _ in range(directions))
            for size in [input_features] + [features] * (layers - 1)
        )

    def memory_spec(self) -> MemorySpec:
        last_state = (self.cell, len(self.layers), self.features)
        return MemorySpec(self.features, {"last_state": last_state})

    def __call__(self, inputs: Inputs, dropout_key: DropoutKey = None) -> Memory:
        x, real = inputs.vectors.swapaxes(0, 1), (inputs.segments != 0).T
        last_state = []
        for cells, key in zip(self.layers, split_key(dropout_key, len(self.layers)), strict=True):
            x = dropout(x, self.dropout, key)
            passes = [
                _run_cell(cell, x, real, self.remat, reverse=i == 1) for i, cell in enumerate(cells)
            ]
            last, x = jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=-1), *passes)
            last_state.append(last)
        return Memory(
            x.swapaxes(0, 1),
            inputs.segments,
            inputs.positions,
            summary=last_state[-1][0],
            extras={"last_state": tuple(last_state)},
        )


class RecurrentMemory(NamedTuple):
    keys: Float[Array, "batch source key_features"]  # prepared by the score
    values: Float[Array, "batch source features"]
    mask: Bool[Array, "batch 1 source"]


class RecurrentState(NamedTuple):
    cells: tuple[CellState, ...]  # for each layer
    position: Int[Array, "batch"]
    context: Float[Array, "batch features"] | None = None
    score_state: PyTree = None


class RecurrentDecoder(Decoder):
    """Starts from the encoder's last state, or from tanh(W summary + b) if that does not fit.

    s_t = cell([embed(y_{t-1}); c_{t-1}], s_{t-1})
    c_t = attention(s_t, h)
    output = tanh(W_f [s_t; c_t] + b_f), or s_t itself without attention
    """

    cell: ClassVar[type[Cell]]
    carries_state = True

    def __init__(
        self,
        input_features: int,
        memory: MemorySpec,
        attention: AttentionSpec,
        *,
        features: int,
        layers: int,
        input_feeding: Annotated[
            bool, setting("Recurrent decoders: feed in the last context vector.", flat=True)
        ] = True,
        dropout: float,
        remat: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.dropout = dropout
        self.remat = remat
        self.layers = nnx.List(
            self.cell(size, features, rngs=rngs)
            for size in [input_features] + [features] * (layers - 1)
        )
        fits = memory.extras.get("last_state") == (self.cell, layers, features)
        state_size = layers * self.cell.state_arrays * features
        self.bridge = None if fits else Linear(memory.features, state_size, rngs=rngs)

        self.attention = attention.single_head(features, memory, rngs)
        attends = self.attention is not None
        # The part of the first cell's input matrix that reads c_{t-1}.
        self.feed = (
            Linear(memory.features, self.cell.gates * features, use_bias=False, rngs=rngs)
            if attends and input_feeding
            else None
        )
        self.combine = (
            Linear(features + memory.features, input_features, rngs=rngs) if attends else None
        )
        self.output_features = input_features if attends else features

    def __call__(
        self, inputs: Inputs, memory: Memory, dropout_key: DropoutKey = None, carry: PyTree = None
    ) -> Decoded:
        source, first = self.start(memory, inputs.vectors.shape[1])
        input_key, loop_key, output_key = split_key(dropout_key, 3)
        x = dropout(inputs.vectors.swapaxes(0, 1), self.dropout, input_key)
        step_keys = None if loop_key is None else jax.random.split(loop_key, len(x))

        def advance(
            carry: RecurrentState, step: tuple[Array, Array, DropoutKey]
        ) -> tuple[RecurrentState, PyTree]:
            projected, is_real, key = step
            new, weights = self._advance(source, carry, projected, key)
            return keep_where(is_real, new, carry), (new.cells[-1][0], new.context, weights)

        steps = (self.layers[0].input(x), (inputs.segments != 0).T, step_keys)
        carry, (states, contexts, weights) = scan(advance, carry or first, steps, self.remat)
        outputs = self._output(states, contexts, output_key).swapaxes(0, 1)
        cross_weights = () if weights is None else (jnp.moveaxis(weights, 0, 2),)
        return Decoded(outputs, carry, cross_weights=cross_weights)

    def start(self, memory: Memory, capacity: int) -> DecoderState:
        if self.bridge is None:
            cells = memory.extras["last_state"]
        else:
            by_layer = jnp.split(jnp.tanh(self.bridge(memory.summary)), len(self.layers), axis=-1)
            cells = tuple(tuple(jnp.split(x, self.cell.state_arrays, axis=-1)) for x in by_layer)
        position = jnp.zeros(len(memory.summary), jnp.int32)
        if self.attention is None:
            return DecoderState(None, RecurrentState(cells, position))
        keys, score_state = self.attention.start(memory.states)
        source = RecurrentMemory(keys, memory.states, (memory.segments != 0)[:, None])
        context = jnp.zeros_like(memory.states[:, 0])
        return DecoderState(source, RecurrentState(cells, position, context, score_state))

    def step(
        self, state: DecoderState, vectors: Float[Array, "batch input_features"]
    ) -> tuple[Float[Array, "batch output_features"], DecoderState]:
        carry, _ = self._advance(state.fixed, state.moving, self.layers[0].input(vectors), None)
        output = self._output(carry.cells[-1][0], carry.context, None)
        return output, DecoderState(state.fixed, carry)

    def _advance(
        self,
        source: RecurrentMemory,
        carry: RecurrentState,
        projected: Projected,
        dropout_key: DropoutKey,
    ) -> tuple[RecurrentState, Float[Array, "batch 1 source"] | None]:
        """Takes one step. It holds only the work that must be inside the loop over time."""
        attention_key, *layer_keys = split_key(dropout_key, len(self.layers))
        if self.feed is not None and carry.context is not None:
            projected += self.feed(carry.context)
        cells = [self.layers[0](projected, carry.cells[0])]
        for index, key in enumerate(layer_keys, start=1):
            cell, below = self.layers[index], dropout(cells[-1][0], self.dropout, key)
            cells.append(cell(cell.input(below), carry.cells[index]))
        if self.attention is None:
            return RecurrentState(tuple(cells), carry.position + 1), None
        context, weights, score_state = self.attention.attend(
            cells[-1][0][:, None],
            source.keys,
            source.values,
            mask=source.mask,
            positions=carry.position[:, None],
            state=carry.score_state,
            dropout_key=attention_key,
        )
        return RecurrentState(tuple(cells), carry.position + 1, context[:, 0], score_state), weights

    def _output(self, states: Array, contexts: Array | None, dropout_key: DropoutKey) -> Array:
        if self.combine is None or contexts is None:
            return dropout(states, self.dropout, dropout_key)
        joined = dropout(jnp.concatenate([states, contexts], axis=-1), self.dropout, dropout_key)
        return jnp.tanh(self.combine(joined))


@register_encoder("rnn")
class TanhEncoder(RecurrentEncoder):
    cell = TanhCell


@register_encoder("gru")
class GRUEncoder(RecurrentEncoder):
    cell = GRUCell


@register_encoder("lstm")
class LSTMEncoder(RecurrentEncoder):
    cell = LSTMCell


@register_decoder("rnn")
class TanhDecoder(RecurrentDecoder):
    cell = TanhCell


@register_decoder("gru")
class GRUDecoder(RecurrentDecoder):
    cell = GRUCell


@register_decoder("lstm")
class LSTMDecoder(RecurrentDecoder):
    cell = LSTMCell
