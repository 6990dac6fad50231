"""Flax's linear layer and some products, made faster on a CPU."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

Matrix = Float[Array, "_ _"]


class Linear(nnx.Linear):
    """Flax's linear layer, applied to the inputs as one matrix of rows.

    With more axes, XLA makes a transposed copy of the inputs for the kernel's gradient.
    """

    transposed: Matrix | None = None  # takes the kernel's place, as (outputs, inputs)

    def hold_transposed(self, kernel: Matrix) -> None:
        del self.kernel
        self.transposed = nnx.data(kernel)

    def __getattr__(self, name: str) -> nnx.Param:
        """Rebuilds `kernel` for a user's part that reads it after `hold_transposed`."""
        if name == "kernel" and self.transposed is not None:
            return nnx.Param(self.transposed.T)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        rows = inputs.reshape(-1, inputs.shape[-1])
        if self.transposed is not None:
            outputs = self._biased(transposed_product(rows, self.transposed, few=64))
        elif rows.dtype == self.kernel.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
            outputs = self._biased(product(rows, self.kernel[...])).astype(rows.dtype)
        else:
            outputs = super().__call__(rows)
        return outputs.reshape(*inputs.shape[:-1], self.out_features)

    def _biased(self, outputs: Matrix) -> Matrix:
        return outputs if self.bias is None else outputs + self.bias[...]


def transposed_product(rows: Float[Array, "*shape inputs"], weights: Matrix, few: int) -> Array:
    """Returns rows W^T, in float32.

    On a CPU, XLA repacks the right operand at every call, which can take longer than the product.
    So for up to `few` rows, W stands on the left. The barrier keeps XLA from swapping it back.
    """
    count = rows.size // rows.shape[-1]
    if jax.default_backend() == "cpu" and rows.dtype == jnp.float32 and 0 < count <= few:
        columns = jax.lax.optimization_barrier(weights @ rows.reshape(count, -1).T)
        return columns.T.reshape(*rows.shape[:-1], -1)
    return jnp.einsum("...i,oi->...o", rows, weights, preferred_element_type=jnp.float32)


def times(x: Array, factor: Array) -> Array:
    """Returns x * factor, for arrays with equally many axes. On a CPU its gradient is faster.

    A broadcast factor's gradient is a sum. XLA takes 10 times as long for a sum over an array that
    has an axis of size 1, such as a batch of one row. So the product leaves those axes out.
    """
    ones = tuple(axis for axis in range(x.ndim) if x.shape[axis] == factor.shape[axis] == 1)
    return jnp.expand_dims(x.squeeze(ones) * factor.squeeze(ones), ones)


@jax.custom_vjp
def product(left: Matrix, right: Matrix) -> Matrix:
    """Multiplies two matrices of one dtype, and returns the result in float32.

    Only in this form, and untransposed, does XLA use a CPU's bfloat16 instructions. The barrier
    keeps it from folding a transpose into the product, which it then could not run.
    """
    if left.dtype == jnp.bfloat16 and jax.default_backend() == "cpu":
        left, right = jax.lax.optimization_barrier((left, right))
    return jnp.dot(left, right, preferred_element_type=jnp.float32)


def _gradients(factors: tuple[Matrix, Matrix], d_result: Matrix) -> tuple[Matrix, Matrix]:
    left, right = factors
    d_result = d_result.astype(left.dtype)
    d_left, d_right = product(d_result, right.T), product(left.T, d_result)
    return d_left.astype(left.dtype), d_right.astype(right.dtype)


product.defvjp(lambda left, right: (product(left, right), (left, right)), _gradients)
