"""Mixers: all that a Transformer layer does across positions. Self-attention is the default."""

import contextvars
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnlab.attention.bounded_cache import BoundedCache
from attnlab.attention.cache import AttentionCache, AttentionMemory, KeyValueCache
from attnlab.attention.call import Call, positions_in
from attnlab.attention.core import PositionBias, Weights
from attnlab.attention.dropout import DropoutKey
from attnlab.attention.eviction import Eviction
from attnlab.attention.heads import Extras, Heads
from attnlab.attention.layer import AttentionLayer, States
from attnlab.attention.masks import Visibility
from attnlab.attention.registry import Registry, setting
from attnlab.attention.rotary import Base, rotation_refused
from attnlab.attention.spec import AttentionSpec

Tokens = Int[Array, "batch length"]


@dataclasses.dataclass(frozen=True)
class MixerSpec:
    """The settings of a mixer's layer, which the mixer gets when it is built."""

    causal: bool  # True in a decoder, where a position must not see later ones
    layer: int  # the layer's number, from 0
    attention: AttentionSpec
    use_bias: bool = True  # model.transformer.bias
    rotary_base: Base | None = None  # for `rotate`; None unless positions are rotary
    layers: int = 1  # the number of layers in the stack

    @property
    def heads(self) -> int:
        return self.attention.heads

    def head_features(self, features: int) -> int:
        if size := self.attention.head_features:
            return size
        if features % self.heads:
            raise ValueError(
                f"{self.heads} heads do not divide {features} features. Change one of the two."
            )
        return features // self.heads


class MixerContext(NamedTuple):
    """What a layer hands its mixer in each call. Read it by name: it may gain fields."""

    dropout_key: DropoutKey = None  # None outside training
    position_bias: PositionBias | None = None  # distances to scores, if the positions call for it
    packed: bool = True  # False if it is certain that no row holds several sequences
    shared: dict[str, PyTree] | None = None  # arrays that a mixer adds here reach the layers above


@dataclasses.dataclass(frozen=True)
class Mixed:
    """What a mixer returns. Under `jit`, weights that nobody reads are never computed."""

    output: States
    state: PyTree = None
    # `inspect` shows these weights. It reads them only in calls without a state.
    weights: Float[Array, "batch heads length length"] | None = None
    # Terms to add to the loss: a scalar, or (batch, length), whose mean over real tokens counts.
    losses: Mapping[str, Array] = dataclasses.field(default_factory=dict)


class Mixer(nnx.Module):
    """Moves information between positions. The layer adds the norm and the residual connection."""

    # Set it to False if there are no scores to which ALiBi or relative positions could be added.
    has_scores: ClassVar[bool] = True
    # Settings that the mixer's paper prescribes for the rest of the model. A scorecard uses them.
    paper_settings: ClassVar[Mapping[str, object]] = {}

    def __init__(self, features: int, spec: MixerSpec, *, rngs: nnx.Rngs) -> None:
        """A subclass's further keyword-only arguments are its settings."""

    def initial_state(self, batch: int, capacity: int, dtype: DTypeLike) -> PyTree:
        """Returns the decode state before the first of at most `capacity` positions.

        Only a decoder needs a state. It may be any pytree whose arrays keep their shapes and have
        the batch as their first axis.
        """
        raise NotImplementedError

    def mix(
        self, x: States, segments: Tokens, positions: Tokens, state: PyTree, context: MixerContext
    ) -> Mixed:
        """Mixes the positions. The same method serves training, prefill and a decoding step.

        Args:
            x: the layer's input.
            segments: 1, 2, ... for the sequences that are packed into a row; 0 for the padding at
                its end. A position may read only its own sequence.
            positions: from 0 in each sequence.
            state: None in training and in an encoder. Else each row holds one sequence, and `x`
                follows what the state has read. Padding must leave the state as it is.
        """
        raise NotImplementedError

    def __call__(
        self,
        x: States,
        segments: Tokens | None = None,
        *,
        dropout_key: DropoutKey = None,
        shared: dict[str, PyTree] | None = None,
    ) -> States:
        """Runs `mix` on whole sequences, in a model of your own. By default a row is a sequence.

        Mixers that read the layers below need one dict `shared` for all layers of a pass.
        """
        if x.ndim != 3:
            raise ValueError(f"A mixer needs the axes (batch, length, features), not {x.shape}.")
        output, after = _mix_sequences(self, x, segments, dropout_key, shared or {})
        if shared is not None:
            shared.update(after)
        return output


@jax.jit  # XLA then drops the unused weights, whose size is the square of the length
def _mix_sequences(
    mixer: Mixer, x: States, segments: Tokens | None, key: DropoutKey, shared: dict[str, PyTree]
) -> tuple[States, dict[str, PyTree]]:
    context = MixerContext(key, packed=segments is not None, shared=shared)
    segments = jnp.ones(x.shape[:2], jnp.int32) if segments is None else segments
    return mixer.mix(x, segments, positions_in(segments), None, context).output, shared


MIXERS = Registry(Mixer)
register_mixer = MIXERS.register


class Visible(NamedTuple):
    """The keys and values that self-attention reads, and which of them each query may see."""

    keys: Float[Array, "batch heads key key_features"]
    values: Float[Array, "batch heads key value_features"]
    visibility: Visibility
    cache: KeyValueCache | None  # the cache, with the new keys and values in it

    @property
    def mask(self) -> Bool[Array, "batch query key"]:
        return self.visibility.mask()

    @property
    def distance(self) -> Int[Array, "#batch query key"]:
        """The key's position minus the query's."""
        return self.visibility.distance()


def visible_keys(
    keys: Heads,
    values: Heads,
    segments: Tokens,
    positions: Tokens,
    cache: KeyValueCache | None,
    causal: bool,
) -> Visible:
    """Adds new keys and values to a `KeyValueCache`, and returns what each query may see."""
    if cache is None:
        return Visible(keys, values, Visibility.within(segments, causal=causal), None)
    cache = cache.append(keys, values, jnp.count_nonzero(segments, axis=1))
    slots = jnp.arange(cache.capacity)[None]
    one_sequence = jnp.ones_like(positions), jnp.ones_like(slots)
    visibility = Visibility(positions, slots, *one_sequence, causal=True)
    return Visible(cache.keys, cache.values, visibility, cache)


class Attend(Protocol):
    def __call__(self, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Weights]:
        """Scores, masks, normalises and sums, on the fastest path that applies.

        Returns the heads' outputs and the weights.
        """


@register_mixer("attention")
class SelfAttention(AttentionLayer, Mixer):
    """Multi-head self-attention, in steps that a subclass overrides.

    They run in this order: `queries`; `memory`, which calls `keys_values`; and `combine`, whose
    `attend` calls `score_mod`. Each serves training, prefill and decoding alike.
    """

    window = 0  # keys at this distance or more are hidden, and leave the cache; 0: none are
    # `bound_cache` sets these two. The stack then calls the mixer with one token at a time.
    _budget: int = 0
    _eviction: Eviction

    def __init__(self, features: int, spec: MixerSpec, *, rngs: nnx.Rngs) -> None:
        options = spec.attention.self_options()
        options["use_bias"] = spec.use_bias
        if spec.rotary_base:
            options |= {"rotary": True, "rotary_base": spec.rotary_base}
        super().__init__(features, **options, rngs=rngs)
        self.features, self.causal = features, spec.causal

    def queries(self, x: States, call: Call) -> Heads:
        """Returns the queries, before QK-norm and rotation."""
        return self.split_heads(self.query(x))

    def keys_values(self, x: States, call: Call) -> tuple[Heads, Heads]:
        """Returns the new tokens' keys and values, before QK-norm and rotation.

        Both have `key_value_heads` heads.
        """
        return self.split_heads(self.key(x)), self.split_heads(self.value(x))

    def memory(self, x: States, call: Call) -> AttentionMemory:
        """Returns the keys and values to attend to, after QK-norm, rotation and the cache.

        Extras that are set before this step are cached with the keys. Extras that are set after it
        belong to the queries alone.
        """
        if self._renumbers(call):
            return self._renumbered_memory(x, call)
        new = self._new_tokens(x, call)
        new = new._replace(keys=self._placed_keys(new.keys, call.positions))
        return new if call.state is None else self._through_cache(new, call, call.state)

    def _new_tokens(self, x: States, call: Call) -> AttentionMemory:
        keys, values = (y.astype(x.dtype) for y in self.keys_values(x, call))
        visibility = Visibility.within(call.segments, self.causal, self.window, call.packed)
        return AttentionMemory(keys, values, call._checked_extras(), visibility)

    def _through_cache(
        self, new: AttentionMemory, call: Call, state: dict[str, object]
    ) -> AttentionMemory:
        """Adds the new tokens to the cache in `state`, and returns what they attend to."""
        cache = state.get("cache")
        if cache is None and 0 < self._budget < call.capacity:
            cache = BoundedCache.like(new, self._budget, self._eviction, call.queries.shape[1])
        if isinstance(cache, BoundedCache):
            memory, state["cache"] = cache.extend(new, call.positions, self._eviction)
            return memory
        if not isinstance(cache, AttentionCache):
            cache = AttentionCache.like(new, call.capacity)
        memory, state["cache"] = cache.extend(new, call.positions)
        return memory

    def _renumbers(self, call: Call) -> bool:
        """Whether this call numbers tokens by their place in the cache, as StreamingLLM does."""
        return call.state is not None and self._budget > 0 and self._eviction.renumbers

    def _renumbered_memory(self, x: States, call: Call) -> AttentionMemory:
        """A key's place changes as others leave, so keys are cached first and rotated after."""
        assert call.state is not None
        with rotation_refused(
            f"{type(self).__name__} rotates its keys in keys_values, so this eviction policy "
            f"cannot renumber them. Override `rotated` instead, or choose another eviction."
        ):
            new = self._new_tokens(x, call)
        new = new._replace(keys=self._normed_keys(new.keys))
        memory = self._through_cache(new, call, call.state)
        evicted_count = jnp.maximum(call.positions[:, :1] - (self._budget - 1), 0)

        def at_places(key_positions: Int[Array, "#batch key"]) -> Heads:
            return self._rotated_and_prepared(memory.keys, key_positions - evicted_count)

        key_positions = memory.visibility.key_positions
        if not memory.visibility.differs_by_head:
            return memory._replace(keys=at_places(key_positions))
        heads = jnp.arange(memory.keys.shape[1])
        return memory._replace(keys=jax.vmap(at_places, 1, 1)(key_positions)[:, heads, heads])

    def score_mod(
        self, scores: Weights, q: Extras, k: Extras, distance: Int[Array, "1 query key"]
    ) -> Weights:
        """Changes the scores, after any cap and position bias. A score of -inf hides its key.

        Long sequences are computed in blocks. If each result depends on its own query and key
        alone, it gets blocks of both. If it reads a query's whole row, it gets blocks of whole
        rows, with the keys in order and the hidden ones included.
        No fused kernel runs if it is overridden.

        Args:
            scores: float32.
            q, k: `call.extras` of those queries and those keys.
            distance: the key's position minus the query's.
        """
        return scores

    def combine(self, attend: Attend, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Weights]:
        """Returns the heads' outputs, and the weights that `inspect` shows.

        An override may call `attend` several times.
        """
        return attend(q, k, v)

    def initial_state(self, batch: int, capacity: int, dtype: DTypeLike) -> PyTree:
        """Returns zeros for the cache, and for every array that the steps ask `call` to keep."""
        return first_state(self, batch, capacity, dtype)

    def mix(
        self, x: States, segments: Tokens, positions: Tokens, state: PyTree, context: MixerContext
    ) -> Mixed:
        shared = {} if context.shared is None else context.shared
        call = Call(segments, positions, state, shared, context.packed, capacity=0)
        memory, numbers = self._read(x, call), itertools.count()
        modifies = type(self).score_mod is not SelfAttention.score_mod

        def attend(q: Heads, k: Heads, v: Heads) -> tuple[Heads, Weights]:
            key, number = context.dropout_key, next(numbers)
            core = dataclasses.replace(
                self._core(),
                is_self_attention=True,
                position_bias=context.position_bias,
                dropout_key=jax.random.fold_in(key, number) if number and key is not None else key,
                score_mod=jax.tree_util.Partial(type(self).score_mod, self) if modifies else None,
                query_extras=call._checked_extras() if modifies else {},
                key_extras=memory.extras if modifies else {},
            )
            heads, weights = core.attend(q, k, v, memory.visibility)
            assert weights is not None
            return heads, weights

        heads, weights = self.combine(attend, call.queries, memory.keys, memory.values)
        if call.state and isinstance(cache := call.state.get("cache"), BoundedCache):
            call.state["cache"] = cache.weighted(weights)
        return Mixed(self._joined(heads.astype(x.dtype), x, positions), call.state, weights)

    def _read(self, x: States, call: Call) -> AttentionMemory:
        """Runs the steps that get `call`. They decide what the decode state holds."""
        positions = call.positions
        if self._renumbers(call):  # the query has the last place in the cache
            positions = jnp.minimum(positions, self._budget - 1)
        call.queries = self._placed_queries(self.queries(x, call).astype(x.dtype), positions)
        return self.memory(x, call)


# While a stack's first states are made: the shapes of what the layers so far have shared.
_shared_below: contextvars.ContextVar[dict[str, PyTree]] = contextvars.ContextVar("shared_below")


class _InSteps(Protocol):
    """A mixer whose steps get a `Call`."""

    features: int

    def _read(self, x: States, call: Call) -> object: ...


def first_state(mixer: _InSteps, batch: int, capacity: int, dtype: DTypeLike) -> PyTree:
    """Traces a mixer's steps on one token, and returns zeros for all that they keep."""
    below = _shared_below.get({})
    x = jax.ShapeDtypeStruct((batch, 1, mixer.features), dtype)
    state, shared = _first_step.eval_shape(mixer, x, below, capacity)
    below.update(shared)
    return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), state)


@partial(jax.jit, static_argnums=3)  # layers that are alike are then traced only once
def _first_step(mixer: _InSteps, x: States, shared: dict[str, PyTree], capacity: int) -> PyTree:
    ones = jnp.ones(x.shape[:2], jnp.int32)
    call = Call(ones, 0 * ones, {}, shared, False, capacity)
    mixer._read(x, call)
    return call.state, call.shared


def initial_states(
    mixers: Iterable[Mixer], batch: int, capacity: int, dtype: DTypeLike
) -> tuple[PyTree, ...]:
    """Returns each mixer's first state. A state may depend on what the layers below share."""
    token = _shared_below.set({})
    try:
        return tuple(mixer.initial_state(batch, capacity, dtype) for mixer in mixers)
    finally:
        _shared_below.reset(token)


def bound_cache(mixer: Mixer, budget: int, policy: Eviction) -> None:
    """Limits a mixer's cache to `budget` keys. A state of fixed size is left as it is."""
    if budget < policy.least_budget:
        raise ValueError(
            f"cache_budget={budget} is below the {policy.least_budget} keys that "
            f"{type(policy).__name__} always keeps, the new one included. Raise it, or choose "
            f"another eviction."
        )
    if isinstance(mixer, SelfAttention):
        mixer._budget, mixer._eviction = budget, policy
        return
    states = (partial(mixer.initial_state, 1, n, jnp.float32) for n in (2**16, 2**17))
    if jax.eval_shape(next(states)) != jax.eval_shape(next(states)):
        raise ValueError(
            f"{type(mixer).__name__} keeps a cache of its own, which cache_budget cannot bound. "
            f"Make it a subclass of SelfAttention."
        )


@register_mixer("window")
class WindowAttention(SelfAttention):
    """Sliding-window attention. Its KV cache is a ring of `size` slots."""

    def __init__(
        self,
        features: int,
        spec: MixerSpec,
        *,
        size: Annotated[
            int,
            setting(
                "The keys that a query sees, its own included; in an encoder, to each side.",
                at_least=1,
            ),
        ] = 64,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(features, spec, rngs=rngs)
        self.window = size
