"""Cross-layer attention (Brandon et al., 2024), which halves the KV cache.

    K_l, V_l = K_{l-1}, V_{l-1} in the layers l = 1, 3, 5, ...

Those layers have their own queries, and no keys, values or cache.
"""

from flax import nnx

from attnlab.attention import (
    AttentionMemory,
    Call,
    MixerSpec,
    SelfAttention,
    States,
    register_mixer,
)


@register_mixer("shared_kv")
class SharedKV(SelfAttention):
    def __init__(self, features: int, spec: MixerSpec, *, rngs: nnx.Rngs) -> None:
        super().__init__(features, spec, rngs=rngs)
        self.borrows = spec.layer % 2 == 1
        self.owner = f"layer {spec.layer - self.borrows}"
        if self.borrows:
            self.key = self.value = self.key_norm = None  # type: ignore[assignment]

    def memory(self, x: States, call: Call) -> AttentionMemory:
        if not self.borrows:
            call.shared[self.owner] = super().memory(x, call)
            return call.shared[self.owner]
        if self.owner not in call.shared:
            raise ValueError(f"shared_kv reads the keys of {self.owner}. Make that shared_kv too.")
        return call.shared.pop(self.owner)
