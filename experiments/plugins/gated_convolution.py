"""A gated short convolution, as in Hyena and BaseConv. It has no KV cache, and no heads."""

import jax
import jax.numpy as jnp
from flax import nnx

from attnlab.attention import Mixed, Mixer, register_mixer


@register_mixer("gated_convolution")
class GatedConvolution(Mixer):
    """y_t = W_o (g_t * sum_j w_j u_{t-j}), where u and the gate g are linear maps of x.

    It looks back over `kernel` positions, its own included, and in an encoder as far ahead.
    Its state is the last `kernel` - 1 values of u.
    """

    has_scores = False  # so it takes no ALiBi or relative positions

    def __init__(self, features, spec, *, kernel=3, rngs):
        if kernel < 2:
            raise ValueError(f"The kernel must be at least 2, not {kernel}.")
        self.back, self.ahead = kernel - 1, 0 if spec.causal else kernel - 1
        taps = self.back + 1 + self.ahead
        self.taps = nnx.Param(jax.random.normal(rngs.params(), (taps, features)) * taps**-0.5)
        self.inputs = nnx.Linear(features, 2 * features, rngs=rngs)
        self.output = nnx.Linear(features, features, rngs=rngs)

    def initial_state(self, batch, capacity, dtype):
        return jnp.zeros((batch, self.back, self.taps.shape[1]), dtype)

    def mix(self, x, segments, positions, state, context):
        u, gate = jnp.split(self.inputs(x), 2, axis=-1)
        batch, length, _ = x.shape
        earlier = self.initial_state(batch, 0, x.dtype) if state is None else state
        line = jnp.concatenate([earlier, jnp.pad(u, [(0, 0), (0, self.ahead), (0, 0)])], axis=1)

        # What came earlier belongs to the row's first sequence. A tap reads only its own sequence.
        owners = jnp.pad(segments, [(0, 0), (self.back, self.ahead)], constant_values=(1, 0))
        total = 0
        for tap, weight in enumerate(self.taps[...]):
            is_own = owners[:, tap : tap + length] == segments
            total += weight * line[:, tap : tap + length] * is_own[..., None]

        if state is not None:  # the values before the padding
            last = jnp.count_nonzero(segments, axis=1)[:, None] + jnp.arange(self.back)
            state = jnp.take_along_axis(line, last[..., None], axis=1)
        return Mixed(self.output(jax.nn.silu(gate) * total), state)
