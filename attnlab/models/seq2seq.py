"""The whole model: embeddings, an encoder or none, a decoder and the output layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from attnlab.attention.call import keep_where, positions_in
from attnlab.attention.dropout import DropoutKey, split_key
from attnlab.attention.kernels.matmul import transposed_product
from attnlab.batch import PAD, UNKNOWN, Batch, Rows
from attnlab.models.interfaces import (
    Decoded,
    Decoder,
    DecoderState,
    Encoder,
    Inputs,
    Length,
    LossTerm,
    Memory,
    MemorySpec,
)
from attnlab.models.layers import Resize

# A recurrent state that lasts from one batch to the next: arrays that lead with the batch axis.
Carry = list[Array]
NO_MEMORY = MemorySpec(1, empty=True)
_NEVER = -1e4  # the logit of a token that is hidden


class Seq2Seq(nnx.Module):
    """p(y_t | y_<t, x) = softmax(W decoder(y_<t, encoder(x))_t + b)

    Without an encoder, the decoder reads the source as its prompt, and then START and the target.
    With `labels` it reads only the source, and y_t is the label of x_t: p(y_t | x_<=t).
    Without a `source_vocab_size` both sides share one embedding. With `tie_output`, W is the
    target embedding.
    """

    def __init__(
        self,
        encoder: Encoder | None,
        decoder: Decoder,
        *,
        features: int,
        source_vocab_size: int | None,
        target_vocab_size: int,
        tie_output: bool,
        scale_embeddings: bool = True,
        scale_output: bool = False,
        hide_special_tokens: bool = False,
        labels: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        def table(size: int) -> nnx.Param:
            return nnx.Param(
                nnx.initializers.normal(features**-0.5)(rngs.params(), (size, features))
            )

        self.encoder = encoder
        self.decoder = decoder
        self.resize = Resize(decoder.output_features, features, rngs=rngs)
        self.source_table = table(source_vocab_size) if source_vocab_size else None
        self.target_table = table(target_vocab_size)
        self.output_table = None if tie_output else table(target_vocab_size)
        self.output_bias = nnx.Param(jnp.zeros(target_vocab_size))
        # The embeddings then have unit variance, while the table stays small enough to serve as W.
        self.input_scale = features**0.5 if scale_embeddings else 1.0
        self.output_scale = features**-0.5 if scale_output else 1.0
        self.hidden_tokens = (PAD, UNKNOWN) if hide_special_tokens else ()
        self.labels = labels
        self.dtype: DTypeLike = jnp.float32  # the activations' dtype

    @property
    def takes_packed_rows(self) -> bool:
        return self.decoder.takes_packed_rows and (self.encoder or self.decoder).takes_packed_rows

    def longest_output(self, source_length: Length) -> Length | None:
        """Returns the most tokens that the model can write, or None if there is no limit."""
        if self.encoder:
            return self.decoder.longest_output(source_length)
        most = self.decoder.longest_output(0)
        return None if most is None else most - source_length

    # Teacher forcing

    def __call__(
        self, batch: Batch, dropout_key: DropoutKey = None
    ) -> Float[Array, "batch target vocab"]:
        """Returns the logits for `batch.target.tokens`."""
        return self.project(self.states(batch, dropout_key)[0])

    def states(
        self, batch: Batch, dropout_key: DropoutKey = None, carry: Carry | None = None
    ) -> tuple[Float[Array, "batch target features"], Carry | None]:
        """Returns the states that the output layer reads, and the carry for the next batch."""
        _, decoded = self.run(batch, dropout_key, carry)
        carry = carry and _with_types(jax.tree.leaves(decoded.carry), carry)
        return self.output_states(decoded.states), carry

    def run(
        self, batch: Batch, dropout_key: DropoutKey = None, carry: Carry | None = None
    ) -> tuple[Memory, Decoded]:
        encoder_key, decoder_key = split_key(dropout_key, 2)
        tokens, segments, positions = batch.target
        memory, state = self.encode(batch.source, len(tokens), encoder_key), None
        if carry:
            first, structure = jax.tree.flatten(self.decoder.start(memory, 1).moving)
            kept = keep_where(batch.continues, _with_types(carry, first), first)
            state = jax.tree.unflatten(structure, kept)

        if self.labels and batch.source:
            source = Rows(*(_pad(x[:, : tokens.shape[1]], tokens) for x in batch.source))
            return memory, self.decoder(self._embed_source(source), memory, decoder_key, state)

        # Each position reads the token before it.
        before = jnp.reshape(batch.before, (len(tokens), -1))
        previous = jnp.where(positions > 0, jnp.roll(tokens, 1, axis=1), before)
        inputs = Inputs(self._embed(previous), segments, positions)
        if self.encoder or batch.source is None:
            return memory, self.decoder(inputs, memory, decoder_key, state)
        inputs, places = _interleave(self._embed_source(batch.source), inputs)
        decoded = self.decoder(inputs, memory, decoder_key, state)
        states = jnp.take_along_axis(decoded.states, places[..., None], axis=1)
        return memory, decoded._replace(states=states)

    def pop_loss_terms(self, source_tokens: Array, target_tokens: Array) -> dict[str, Array]:
        """Removes and returns the terms that parts added to the loss, each per token read."""
        read = {"encoder": source_tokens, "decoder": target_tokens}
        read["decoder"] += 0 if self.encoder or self.labels else source_tokens
        terms: dict[str, Array] = {}
        for (half, *_, key), sums in nnx.to_flat_state(nnx.pop(self, LossTerm)):
            name = str(key).removeprefix("loss_")
            terms[name] = terms.get(name, 0) + sum(sums.get_value()) / read[str(half)]
        return terms

    def encode(self, source: Rows | None, rows: int = 0, dropout_key: DropoutKey = None) -> Memory:
        """Encodes the source. A model without an encoder gets an empty memory of `rows` rows."""
        if self.encoder and source:
            return self.encoder(self._embed_source(source), dropout_key)
        states, hidden = jnp.zeros((rows, 1, 1), self.dtype), jnp.zeros((rows, 1), jnp.int32)
        return Memory(states, hidden, hidden, states[:, 0])

    # Decoding

    def start(self, source: Rows, capacity: int, width: int | None = None) -> DecoderState:
        """Returns the state whose next step reads START, with room for `capacity` steps.

        Given a `width`, the state has the shapes that a source of that width would give.
        """
        rows, source_width = source.tokens.shape
        memory, width = self.encode(source, rows), width or source_width
        if self.encoder is None:
            state = self.decoder.start(memory, width + capacity)
            return self.decoder.read(state, self._embed_source(source))
        if width != source_width:
            wide = jax.ShapeDtypeStruct((rows, width), jnp.int32)
            memory = jax.tree.map(_pad, memory, jax.eval_shape(self.encode, Rows(*[wide] * 3)))
        return self.decoder.start(memory, capacity)

    def prefill(self, text: Rows, capacity: int) -> DecoderState:
        """Returns the state after a prompt. The prompt counts towards `capacity`."""
        state = self.decoder.start(self.encode(None, len(text.tokens)), capacity)
        return self.decoder.read(state, Inputs(self._embed(text.tokens), *text[1:]))

    def step(
        self, state: DecoderState, previous: Int[Array, "batch"]
    ) -> tuple[Float[Array, "batch vocab"], DecoderState]:
        """Reads one token. Returns the logits of the next token, and the new state."""
        output, state = self.decoder.step(state, self._embed(previous))
        return self.project(self.output_states(output)), state

    # Embeddings and the output layer

    def output_states(self, decoded: Array) -> Float[Array, "*shape features"]:
        """Maps the decoder's output to the states that the output layer reads."""
        return self.resize(decoded) * self.output_scale

    def output_layer(self) -> tuple[Float[Array, "vocab features"], Float[Array, "vocab"]]:
        """Returns the output layer's matrix W and bias b."""
        table = self.target_table if self.output_table is None else self.output_table
        bias = jnp.asarray(self.output_bias[...])
        for token in self.hidden_tokens:
            bias = bias.at[token].set(_NEVER)
        return jnp.asarray(table[...]), bias

    def project(self, states: Float[Array, "*shape features"]) -> Float[Array, "*shape vocab"]:
        table, bias = self.output_layer()
        return transposed_product(states, table.astype(states.dtype), few=16) + bias

    def _embed_source(self, source: Rows) -> Inputs:
        return Inputs(self._embed(source.tokens, self.source_table), *source[1:])

    def _embed(self, tokens: Int[Array, "*shape"], table: nnx.Param | None = None) -> Array:
        table = self.target_table if table is None else table
        return (jnp.asarray(table[...])[tokens] * self.input_scale).astype(self.dtype)


def _interleave(source: Inputs, target: Inputs) -> tuple[Inputs, Int[Array, "batch target"]]:
    """Lays each row out as source 1, target 1, source 2, ..., padding.

    Also returns the place in the row of each target position.
    """
    vectors, segments, _ = (jnp.concatenate(both, 1) for both in zip(source, target, strict=True))
    slots = jnp.arange(segments.shape[1])
    order = jnp.argsort(jnp.where(segments == 0, len(slots), segments), axis=1, stable=True)
    segments = jnp.take_along_axis(segments, order, axis=1)
    vectors = jnp.take_along_axis(vectors, order[..., None], axis=1)
    joined = Inputs(vectors, segments, jnp.where(segments != 0, positions_in(segments), 0))
    return joined, jnp.argsort(order, axis=1)[:, source.segments.shape[1] :]


def _with_types(arrays: Carry, like: Carry) -> Carry:
    return [array.astype(other.dtype) for array, other in zip(arrays, like, strict=True)]


def _pad(array: Array, like: jax.ShapeDtypeStruct | Array) -> Array:
    return jnp.pad(
        array, [(0, new - old) for old, new in zip(array.shape, like.shape, strict=True)]
    )
