"""Masks and distances between positions. True means "may attend"."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

# Far below any real score, yet a normaliser can sum thousands of them in float32.
HIDDEN_SCORE = -1e30


Value = TypeVar("Value")


def _static(default: Value) -> Value:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visibility:
    """Which keys each query may see, as a rule. A fast path reads it without building the mask."""

    query_positions: Int[Array, "#batch query"]
    # With a head axis if the key-value heads of a bounded cache hold different tokens.
    key_positions: Int[Array, "#batch key"] | Int[Array, "batch key_heads key"]
    query_segments: Int[Array, "#batch query"]  # a query sees its own segment, and 0 is padding
    key_segments: Int[Array, "#batch key"]
    allowed: Bool[Array, "#batch #query #key"] | None = None  # any further mask
    causal: bool = _static(False)
    window: int = _static(0)  # keys at this distance or more are hidden; 0: none are
    in_order: bool = _static(False)  # query i and key i are both at position i
    # The keys are those that a ring or a bounded cache still holds: they come in any order, and
    # their positions may have gaps.
    shuffled: bool = _static(False)
    packed: bool = _static(True)  # False promises one sequence a row, and then its padding

    @classmethod
    def within(
        cls,
        segments: Int[Array, "#batch length"],
        causal: bool = False,
        window: int = 0,
        packed: bool = True,
    ) -> "Visibility":
        """Returns the rule for self-attention over whole rows.

        Slots stand in for positions: a sequence has the same distances anywhere in its row.
        """
        slots = jnp.arange(segments.shape[1])[None]
        return cls(
            slots, slots, segments, segments, None, causal, window, in_order=True, packed=packed
        )

    @property
    def differs_by_head(self) -> bool:
        return self.key_positions.ndim == 3

    def distance(self) -> Int[Array, "#batch query key"]:
        if self.differs_by_head:
            raise ValueError(
                "Under this eviction policy each head holds other tokens, so the heads share no "
                "distances. Read them in score_mod, or choose recent, streaming or tova."
            )
        return distances(self.query_positions, self.key_positions)

    def mask(self) -> Bool[Array, "#batch query key"]:
        mask = segment_mask(self.query_segments, self.key_segments)
        if self.allowed is not None:
            mask &= self.allowed
        if self.causal:
            mask &= self.distance() <= 0
        if self.window:
            mask &= jnp.abs(self.distance()) < self.window
        return mask


def causal_mask(length: int) -> Bool[Array, "1 length length"]:
    """Returns a mask in which each position sees itself and the positions before it."""
    return jnp.tri(length, dtype=bool)[None]


def segment_mask(
    query_segments: Int[Array, "batch query"], key_segments: Int[Array, "batch key"]
) -> Bool[Array, "batch query key"]:
    """Returns a mask in which each position sees its own sequence. Segment 0 is padding."""
    keys = key_segments[:, None, :]
    return (query_segments[:, :, None] == keys) & (keys != 0)


def distances(
    query_positions: Int[Array, "#batch query"], key_positions: Int[Array, "#batch key"]
) -> Int[Array, "#batch query key"]:
    """Returns each key's position minus each query's, which is negative for the past."""
    return key_positions[:, None, :] - query_positions[:, :, None]


def checked_mask(mask: Array | None, batch: int, queries: int, keys: int) -> Array:
    """Checks that a caller's mask has three axes. Without a mask, every key is visible."""
    if mask is None:
        return jnp.ones((1, 1, keys), bool)
    mask, full = jnp.asarray(mask), (batch, queries, keys)
    if mask.dtype != bool:
        raise ValueError(f"A mask must be boolean, with True for 'may attend', not {mask.dtype}.")
    # Two axes are refused: (batch, key) and (query, key) cannot be told apart.
    if mask.ndim != 3 or any(got not in (1, n) for got, n in zip(mask.shape, full, strict=True)):
        raise ValueError(
            f"A mask needs the axes (batch, query, key) = {full}, where any may have length 1, "
            f"but its shape is {mask.shape}."
        )
    return mask
