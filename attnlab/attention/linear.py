"""Flax's linear layer, made faster on a CPU."""

from flax import nnx
from jaxtyping import Array


class Linear(nnx.Linear):
    """Joins the leading axes first. Else XLA makes a transposed copy for the kernel's gradient."""

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        outputs = super().__call__(inputs.reshape(-1, inputs.shape[-1]))
        return outputs.reshape(*inputs.shape[:-1], self.out_features)
