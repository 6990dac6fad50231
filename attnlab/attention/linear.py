"""Linear attention as a mixer, in steps that a subclass overrides."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from attnlab.attention.call import Call, keep_where
from attnlab.attention.core import Weights
from attnlab.attention.heads import HeadOutputs, Heads, join_heads, split_heads
from attnlab.attention.kernels.matmul import Linear, times
from attnlab.attention.kernels.recurrence import Write, read_in_chunks
from attnlab.attention.layer import States
from attnlab.attention.mixers import Mixed, Mixer, MixerContext, MixerSpec, Tokens, first_state
from attnlab.attention.precision import Float32Param
from attnlab.attention.registry import setting
from attnlab.attention.spans import goes_in_spans, read_in_spans

Decay = Annotated[Literal["head", "channel"], "One decay for each head, or for each key channel."]
Kernel = Annotated[int, setting("The short convolution's kernel size. 1: none.", at_least=1)]
Epsilon = Annotated[float, setting("The heads' norm adds this to the variance.", at_least=1e-30)]
KeySize = Annotated[int | None, setting("The size of a key. None: as in attention.", at_least=1)]
ValueSize = Annotated[int | None, setting("The size of a value. None: as a key.", at_least=1)]
ValueHeads = Annotated[
    int | None, setting("The heads, each with a state. None: model.attention.heads.", at_least=1)
]
KeyHeads = Annotated[
    int | None, setting("With fewer, heads share queries and keys. None: as many.", at_least=1)
]
WritesPerToken = Annotated[int, setting("The keys and values that a token writes.", at_least=1)]


class LinearAttention(Mixer):
    """A linear recurrence. Each head keeps a matrix S of keys by values, at any length.

    Each token changes S as its `writes` say, and then reads S^T q / sqrt(key size) with its query.
    `read_out` turns what was read into the heads' outputs. A subclass overrides these steps, each
    of which serves training, prefill and decoding alike. By default:

        q, k, v = SiLU(causal convolution(W x)), and q and k have length 1
        S <- exp(g) S + k v^T,  with g = -exp(A) softplus(W_g x + b)
        output = W_o (RMSNorm(S^T q / sqrt(key size)) * SiLU(W_r x))

    In an encoder, the tokens write and read in both directions, and the two results are added.

    Args:
        key_size: the size of a query and a key; by default that of attention's heads.
        value_size: the size of a value; by default `key_size`.
        value_heads: the number of heads; by default `spec.heads`.
        key_heads: with fewer than `value_heads`, a group of heads shares its queries and keys.
        writes_per_token: each write gets projections of its own for its key and its value.
        decay: "head", or "channel" for a decay for each channel of the keys.
        kernel: the size of the convolution's kernel.
        norm_epsilon: what the RMSNorm adds to the variance.
    """

    has_scores = False
    has_unit_keys = True  # whether the default queries and keys are scaled to length 1

    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        key_size: KeySize = None,
        value_size: ValueSize = None,
        value_heads: ValueHeads = None,
        key_heads: KeyHeads = None,
        writes_per_token: WritesPerToken = 1,
        decay: Decay = "head",
        kernel: Kernel = 4,
        norm_epsilon: Epsilon = 1e-5,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.causal = features, spec.causal
        self.heads = heads = value_heads or spec.heads
        self.key_heads, self.writes_per_token = key_heads or heads, writes_per_token
        self.key_size = key_size or spec.head_features(features)
        self.value_size = value_size or self.key_size
        if heads % self.key_heads:
            raise ValueError(f"key_heads ({key_heads}) must divide the {heads} heads.")
        linear = partial(Linear, use_bias=False, rngs=rngs)
        all_keys, all_values = self.key_heads * self.key_size, heads * self.value_size

        # The queries, and then each write's key and value, stand side by side in one projection.
        channels = all_keys + writes_per_token * (all_keys + all_values)
        self.inputs = linear(features, channels)
        self.taps = nnx.Param(_uniform(rngs, (kernel, channels), -(kernel**-0.5), kernel**-0.5))
        self.taps_bias: nnx.Param | None = nnx.data(None)

        # A decay for each channel passes through a bottleneck as wide as a key.
        decays = heads * self.key_size if decay == "channel" else heads
        self.decay_down = linear(features, self.key_size if decay == "channel" else heads)
        self.decay_up = nnx.data(linear(self.key_size, decays) if decay == "channel" else None)
        first_steps = jnp.exp(_uniform(rngs, (decays,), jnp.log(1e-3), jnp.log(1e-1)))
        self.decay_bias = Float32Param(jnp.log(jnp.expm1(first_steps)))  # softplus undoes this
        self.log_rate: nnx.Param | None = self.first_log_rate(0, 16, rngs)

        self.norm = nnx.RMSNorm(self.value_size, epsilon=norm_epsilon, rngs=rngs)
        self.gate: nnx.Linear = linear(features, all_values)
        self.head_outputs = HeadOutputs(heads)
        self.output: nnx.Linear = linear(all_values, features)

    def first_log_rate(self, low: float, high: float, rngs: nnx.Rngs) -> Float32Param:
        """Draws the parameter A of each head's decay, with exp(A) uniform from `low` to `high`."""
        return Float32Param(jnp.log(_uniform(rngs, (self.heads,), max(low, 1e-4), high)))

    def use_gated_linear_block(self, spec: MixerSpec, rngs: nnx.Rngs) -> None:
        """Gives the layer the convolution, decay, norm and output bias of `gated_linear`."""
        normal = nnx.initializers.normal(len(self.taps) ** -0.5)
        self.taps = nnx.Param(normal(rngs.params(), self.taps.shape))
        decays = len(self.decay_bias)
        rank = min(decays, 16)
        self.decay_down = Linear(self.features, rank, use_bias=False, rngs=rngs)
        self.decay_up = Linear(rank, decays, use_bias=False, rngs=rngs) if rank < decays else None
        # At first, memories last for 10 to 1,000 positions.
        self.decay_bias = Float32Param(jnp.linspace(jnp.log(1e-3), jnp.log(1e-1), decays))
        self.log_rate = None
        self.norm.epsilon = 1e-6
        all_values = self.heads * self.value_size
        self.output = Linear(all_values, self.features, use_bias=spec.use_bias, rngs=rngs)

    def split_heads(self, x: Float[Array, "batch length heads*n"]) -> Heads:
        """Gives each head an equal share of the features: (batch, heads, length, n)."""
        return split_heads(x, x.shape[-1] // self.heads)

    def join_heads(self, heads: Heads) -> Float[Array, "batch length heads*n"]:
        """Undoes `split_heads`."""
        return join_heads(heads)

    # The steps

    def queries(self, x: States, call: Call) -> Heads:
        """Returns the queries, (batch, heads, length, key size)."""
        return self._keys("queries", 0, x, call)

    def writes(self, x: States, call: Call) -> Write | Sequence[Write]:
        """Returns what each token writes to the state: one `Write`, or a list of them in order.

        By default it returns `plain_write`, or with `writes_per_token` above 1 a list of those.
        """
        writes = [self.plain_write(x, call, number) for number in range(self.writes_per_token)]
        return writes if len(writes) > 1 else writes[0]

    def read_out(self, heads: Heads, x: States, call: Call) -> Heads:
        """Turns what the queries have read into the heads' outputs, before the output projection.

        Both are (batch, heads, length, value size). By default it applies the norm and the gate.
        """
        return self.normed(heads) * jax.nn.silu(self.split_heads(self.gate(x)))

    def recurrence(self, queries: Heads, writes: Sequence[Write], call: Call) -> Heads:
        """Returns what each query reads. Override it, with `call.scan`, for another kind of rule.

        An encoder calls it a second time, with the tokens in reverse order.
        """
        shape = len(queries), self.heads, queries.shape[-1], writes[0].value.shape[-1]
        zeros = jnp.zeros(shape, jnp.promote_types(queries.dtype, jnp.float32))
        is_new = (call.positions[:, 0] == 0) & (call.segments[:, 0] != 0)
        first = keep_where(is_new, zeros, call.recall("matrices", zeros))
        heads, last = read_in_chunks(queries, writes, first, call.segments)
        call.keep("matrices", last)
        return heads

    # The parts of the default steps

    def plain_write(self, x: States, call: Call, number: int = 0) -> Write:
        """Returns a token's write of this number, without erasing. Only write 0 decays."""
        all_keys, all_values = self.key_heads * self.key_size, self.heads * self.value_size
        start = all_keys + number * (all_keys + all_values)
        key = self._keys(f"keys {number}", start, x, call)
        value = self._projected(f"values {number}", start + all_keys, all_values, x, call)
        if number > 0:
            return Write(key, self.split_heads(value))
        call.values = self.split_heads(value)
        log_decay = -self.step_sizes(x)
        if self.log_rate is not None:
            log_decay = times(log_decay, jnp.exp(self.log_rate[...])[None, :, None, None])
        return Write(key, call.values, log_decay)

    def step_sizes(self, x: States) -> Float[Array, "batch heads length #key"]:
        """Returns softplus(W_g x + b) in float32: how much time each token lets pass."""
        logits = self.decay_down(x)
        logits = self.decay_up(logits) if self.decay_up else logits
        return self.split_heads(jax.nn.softplus(logits + self.decay_bias[...]))

    def normed(self, heads: Heads) -> Heads:
        """Applies the layer's RMSNorm to each head."""
        if heads.shape[-1] != self.value_size:
            raise ValueError(
                f"Write.value has {heads.shape[-1]} features, but the layer's value_size is "
                f"{self.value_size}. Pass value_size to LinearAttention's constructor."
            )
        return self.norm(heads.reshape(-1, self.value_size)).reshape(heads.shape)

    def _keys(self, name: str, start: int, x: States, call: Call) -> Heads:
        """Returns queries or keys, with a copy for each head that shares them."""
        projected = self._projected(name, start, self.key_heads * self.key_size, x, call)
        keys = split_heads(projected, self.key_size)
        keys = unit_length(keys) if self.has_unit_keys else keys
        return keys.repeat(self.heads // self.key_heads, axis=1)

    def _projected(self, name: str, start: int, size: int, x: States, call: Call) -> States:
        """Returns SiLU(convolution(W x)) for `size` of the channels of `inputs`."""
        channels = slice(start, start + size)
        projected = call.once(self.inputs, x)[..., channels]
        convolved = call.convolve(f"inputs: {name}", projected, self.taps[:, channels])
        if self.taps_bias is not None:
            convolved = (convolved.reshape(-1, size) + self.taps_bias[channels]).reshape(
                convolved.shape
            )
        return jax.nn.silu(convolved)

    # The bookkeeping

    def initial_state(self, batch: int, capacity: int, dtype: DTypeLike) -> PyTree:
        """Returns zeros for the matrices, and for each array that the steps ask `call` to keep."""
        return first_state(self, batch, capacity, dtype)

    def mix(
        self, x: States, segments: Tokens, positions: Tokens, state: PyTree, context: MixerContext
    ) -> Mixed:
        shared = {} if context.shared is None else context.shared
        call = Call(segments, positions, state, shared, context.packed, capacity=0)
        whole_rows = Call(segments, positions, None, dict(shared), context.packed, capacity=0)
        if self.causal and goes_in_spans(self, x, call):
            heads, writes = read_in_spans(self, x, call), None
        else:
            (heads, writes), whole_rows = self._read(x, call), call
        output = self.output(join_heads(self.head_outputs(heads, positions)))
        is_linear = type(self).recurrence is LinearAttention.recurrence
        if is_linear and state is None and context.dropout_key is None:
            weights = self._weights(writes or self._read(x, whole_rows)[1], whole_rows)
            return Mixed(output, weights=weights)
        return Mixed(output, call.state)

    def _read(self, x: States, call: Call) -> tuple[Heads, list[Write]]:
        """Runs the steps, which decide what the decode state holds."""
        call.queries = self.queries(x, call)
        writes = _checked(self.writes(x, call), self.heads, call)
        heads = self.read_out(self._in_each_direction(writes, call).astype(x.dtype), x, call)
        wanted = len(x), self.heads, x.shape[1], self.output.in_features // self.heads
        if jnp.shape(heads) != wanted:
            raise ValueError(
                f"read_out must return the axes (batch, heads, length, value size), here {wanted}, "
                f"but its result has the shape {jnp.shape(heads)}."
            )
        return heads.astype(x.dtype), writes

    def _in_each_direction(self, writes: list[Write], call: Call) -> Heads:
        heads = self.recurrence(call.queries, writes, call)
        if self.causal:
            return heads
        call, writes = call.again(backwards=True), jax.tree.map(lambda y: y[:, :, ::-1], writes)
        return heads + self.recurrence(call.queries, writes, call)[:, :, ::-1]

    def _weights(self, writes: list[Write], call: Call) -> Weights:
        """Computes how much of each token's value each query reads.

        What is read is linear in the values, so one-hot values give the weights. A gate that scales
        a value, as the delta rule's beta does, counts as a part of its weight.
        """
        size_of = partial(jnp.linalg.norm, axis=-1, keepdims=True)
        ungated = writes[-1].value if call.values is None else call.values
        ungated_sizes = jnp.maximum(size_of(jnp.float32(ungated)), 1e-30)
        one_hot = jnp.eye(ungated.shape[2])
        marked = [
            write._replace(value=one_hot * size_of(jnp.float32(write.value)) / ungated_sizes)
            for write in writes
        ]
        return self._in_each_direction(marked, call.again())


def unit_length(x: Heads) -> Heads:
    """Scales each vector to length 1."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.promote_types(x.dtype, jnp.float32))
    rows *= jax.lax.rsqrt(jnp.sum(rows * rows, axis=-1, keepdims=True) + 1e-6)
    return rows.reshape(x.shape)


def _uniform(
    rngs: nnx.Rngs, shape: tuple[int, ...], low: float | Array, high: float | Array
) -> Array:
    return jax.random.uniform(rngs.params(), shape, minval=low, maxval=high)


def _checked(writes: Write | Sequence[Write], heads: int, call: Call) -> list[Write]:
    """Checks the shapes of the queries and of the writes. Returns the writes as a list."""
    listed = [writes] if isinstance(writes, Write) else writes
    if not (isinstance(listed, Sequence) and listed and all(isinstance(w, Write) for w in listed)):
        raise ValueError(
            f"writes must return a Write or a list of them, not {type(writes).__name__}."
        )
    batch, length = call.segments.shape

    def require(name: str, x: Array | None, sizes: tuple[int, ...], may_be_shared: bool) -> None:
        shape = jnp.shape(x) if x is not None else None
        fits = shape is not None and len(shape) == 4 and shape[::2] == (batch, length)
        if shape and fits:
            fits = heads % shape[1] == 0 if may_be_shared else shape[1] == heads
            fits &= not sizes or shape[3] in sizes
        if not fits:
            last = " or ".join(map(str, dict.fromkeys(sizes))) or "any"
            raise ValueError(
                f"{name} needs the axes (batch, heads, length, n), here ({batch}, {heads}, "
                f"{length}, {last}), but its shape is {shape}."
            )

    require("The result of queries", call.queries, (), may_be_shared=True)
    key_size, checked = call.queries.shape[-1], list[Write]()
    for number, write in enumerate(listed):
        name = f"In write {number}, Write" if len(listed) > 1 else "Write"
        require(f"{name}.key", write.key, (key_size,), may_be_shared=True)
        value_sizes = checked[0].value.shape[-1:] if checked else ()
        require(f"{name}.value", write.value, value_sizes, may_be_shared=False)
        if write.erase is not None:
            require(f"{name}.erase", write.erase, (key_size,), may_be_shared=True)
        if write.log_decay is not None:
            require(f"{name}.log_decay", write.log_decay, (1, key_size), may_be_shared=True)
        checked.append(write)
    return checked
