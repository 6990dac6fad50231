"""What every encoder and decoder takes and returns.

A part's settings are its constructor's keyword-only arguments. It checks them there, and raises
ValueError for those that cannot work. Parts always return their attention weights: under `jit`,
weights that nobody reads are not kept.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from attnlab.attention.call import keep_where
from attnlab.attention.dropout import DropoutKey
from attnlab.attention.registry import Registry
from attnlab.attention.spec import AttentionSpec as AttentionSpec

# One array for each layer; None for a layer whose mixer gives no weights.
Weights = tuple[Float[Array, "batch heads query key"] | None, ...]
# A number of tokens, or an array with one for each row.
Length = TypeVar("Length", int, Array, np.ndarray)


class Inputs(NamedTuple):
    """Embedded tokens. Rows are padded at the end; a packed row holds several sentences."""

    vectors: Float[Array, "batch length features"]
    segments: Int[Array, "batch length"]  # 0 for padding, then 1, 2, ... for the row's sentences
    positions: Int[Array, "batch length"]  # from 0 in each sentence

    @classmethod
    def at(cls, vectors: Float[Array, "batch features"], position: Int[Array, "batch"]) -> "Inputs":
        """Returns the inputs of one decoding step."""
        return cls(vectors[:, None], jnp.ones_like(position)[:, None], position[:, None])

    def lengths(self) -> Int[Array, "batch"]:
        return jnp.count_nonzero(self.segments, axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Memory:
    """All that a decoder may know of the source. Search may pad its arrays with zeros."""

    states: Float[Array, "batch source features"]
    segments: Int[Array, "batch source"]
    positions: Int[Array, "batch source"]
    summary: Float[Array, "batch features"]  # the sentence embedding; meaningless if packed
    extras: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    weights: Weights = ()


@dataclasses.dataclass(frozen=True)
class MemorySpec:
    """What an encoder promises of its memory, so that a decoder can check its needs."""

    features: int
    extras: Mapping[str, object] = dataclasses.field(default_factory=dict)  # name -> description
    empty: bool = False  # without an encoder: the memory is one hidden position, and all zeros


class Decoded(NamedTuple):
    states: Float[Array, "batch target features"]
    carry: PyTree = None  # given to the next pass, it continues the same rows
    self_weights: Weights = ()
    cross_weights: Weights = ()


class LossTerm(nnx.Intermediate):
    """A loss term that a part sows in training as `loss_NAME`, summed over its tokens."""


class DecoderState(NamedTuple):
    """Two pytrees of fixed shape, all of whose arrays lead with the batch axis."""

    fixed: PyTree  # depends on the source alone: the beams of a search share it
    moving: PyTree  # changes with each step: each beam has its own


class Encoder(nnx.Module):
    """Reads the source into a `Memory`.

    It is built as `cls(input_features, attention, **settings, rngs=rngs)`.
    """

    features: int  # the size of its states
    takes_packed_rows: bool = False

    def memory_spec(self) -> MemorySpec:
        return MemorySpec(self.features)

    def __call__(self, inputs: Inputs, dropout_key: DropoutKey = None) -> Memory:
        raise NotImplementedError


class Decoder(nnx.Module):
    """Reads the memory and the target so far, and gives a state for each position.

    It is built as `cls(input_features, memory_spec, attention, **settings, rngs=rngs)`.
    """

    output_features: int
    takes_packed_rows: bool = False
    # Whether its carry is the moving part of its state, and can run on without end. A language
    # model then keeps it from window to window.
    carries_state: bool = False

    def longest_output(self, source_length: Length) -> Length | None:
        """Returns the most tokens that the decoder can write, or None if there is no limit."""
        return None

    def __call__(
        self, inputs: Inputs, memory: Memory, dropout_key: DropoutKey = None, carry: PyTree = None
    ) -> Decoded:
        """The teacher-forced pass: `inputs` holds each position's previous token."""
        raise NotImplementedError

    def start(self, memory: Memory, capacity: int) -> DecoderState:
        """Returns the state before the first of at most `capacity` steps. Rows are not packed."""
        raise NotImplementedError

    def step(
        self, state: DecoderState, vectors: Float[Array, "batch input_features"]
    ) -> tuple[Float[Array, "batch output_features"], DecoderState]:
        """Computes one position of the teacher-forced pass, to within 1e-5.

        The rows may be at different positions.
        """
        raise NotImplementedError

    def read(self, state: DecoderState, inputs: Inputs) -> DecoderState:
        """Prefill: returns the state after a prompt. Override it to read the prompt in one pass."""

        def advance(moving: PyTree, step: tuple[Array, Array]) -> tuple[PyTree, None]:
            vectors, is_real = step
            new = self.step(DecoderState(state.fixed, moving), vectors)[1].moving
            return keep_where(is_real, new, moving), None

        steps = inputs.vectors.swapaxes(0, 1), (inputs.segments != 0).T
        return DecoderState(state.fixed, jax.lax.scan(advance, state.moving, steps)[0])


ENCODERS = Registry(Encoder)
DECODERS = Registry(Decoder)
register_encoder = ENCODERS.register
register_decoder = DECODERS.register
