"""Dot-product attention as one kernel of JAX's: cuDNN's on a GPU, and splash attention on a TPU."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from attnlab.attention.heads import Heads
from attnlab.attention.masks import Visibility

_LARGEST_MASK = 8192**2  # cuDNN holds it as numbers, so blocks serve longer rows better
_SPLASH_BLOCK = 512


def kernel() -> Literal["cudnn", "xla", "splash"] | None:
    """Names this device's kernel. cuDNN needs an Ampere GPU or later, and splash a TPU v4."""
    device = jax.local_devices()[0]
    if device.platform == "tpu":
        return None if device.device_kind.startswith(("TPU v2", "TPU v3")) else "splash"
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cudnn" if is_cuda and float(device.compute_capability) >= 8 else None


def obstacles(
    queries: Heads, keys: Heads, values: Heads, visibility: Visibility
) -> dict[str, bool]:
    """Maps each reason that could keep the kernel from running to whether it holds here."""
    arrays, count, length = (queries, keys, values), queries.shape[2], keys.shape[2]
    to_any_kernel = {
        "there is no TPU v4 or later, and no GPU with cuDNN attention": kernel() is None,
        "the dtype is not bfloat16 or float16": queries.dtype.itemsize != 2,
        "queries, keys and values differ in dtype": len({x.dtype for x in arrays}) > 1,
        "a head's size is over 128": any(x.shape[-1] > 128 for x in arrays),
        "there is one query": count == 1,
    }
    if kernel() == "splash":
        is_plain = visibility.in_order and visibility.allowed is None
        return to_any_kernel | {
            "splash attention is for self-attention without a cache": not is_plain,
            "the rows are short": count < 2 * _SPLASH_BLOCK,
        }
    return to_any_kernel | {
        "the mask is too large": _needs_mask(visibility) and count * length > _LARGEST_MASK
    }


def describe(visibility: Visibility) -> str:
    if kernel() == "splash":
        return "splash attention"
    return "cuDNN" if _needs_mask(visibility) else "cuDNN, without a mask"


def attend(
    queries: Heads, keys: Heads, values: Heads, visibility: Visibility, scale: float
) -> Heads:
    """softmax(scale q . k) v"""
    run = _splash if kernel() == "splash" else _cudnn
    # The kernels want one size for all three, a multiple of 8. Zeros change no product.
    size = -(-max(keys.shape[-1], values.shape[-1]) // 8) * 8
    q, k, v = (_padded(x, size, axis=3) for x in (queries, keys, values))
    return run(q, k, v, visibility, scale)[..., : values.shape[-1]]


def _needs_mask(visibility: Visibility) -> bool:
    """Whether cuDNN needs a mask. It knows causality, a backward window and final padding."""
    looks_ahead = bool(visibility.window) and not visibility.causal
    is_plain = visibility.in_order and not visibility.packed and visibility.allowed is None
    return looks_ahead or not is_plain


def _cudnn(
    queries: Heads, keys: Heads, values: Heads, visibility: Visibility, scale: float
) -> Heads:
    (batch, _, count, _), length = queries.shape, keys.shape[2]
    rules: dict[str, PyTree] = {"is_causal": visibility.causal}
    if _needs_mask(visibility):
        mask = jnp.broadcast_to(visibility.mask(), (batch, count, length))[:, None]
        sees = mask.any(axis=-1, keepdims=True)
        # A query with every key hidden sees them all, which keeps it finite, and then gives zeros.
        mask = jnp.pad(mask, [(0, 0), (0, 0), (0, count % 2), (0, length % 2)])
        rules = {"mask": mask | ~mask.any(axis=-1, keepdims=True)}
    else:
        real = jnp.broadcast_to(visibility.key_segments != 0, (batch, length))
        sees = real[:, None, :, None]
        keys, values = jnp.where(sees, keys, 0), jnp.where(sees, values, 0)  # for their gradients
        if visibility.window:
            rules["local_window_size"] = visibility.window - 1, 0
        elif not visibility.causal:  # else no real query reaches the padding
            rules["key_value_seq_lengths"] = jnp.maximum(real.sum(axis=1, dtype=jnp.int32), 1)
    # In training, cuDNN takes only even lengths.
    queries, keys, values = (_padded(x, 2).swapaxes(1, 2) for x in (queries, keys, values))
    implementation = kernel()
    assert implementation != "splash"
    heads = jax.nn.dot_product_attention(
        queries, keys, values, scale=scale, implementation=implementation, **rules
    )
    return jnp.where(sees, heads.swapaxes(1, 2)[:, :, :count], 0)


def _splash(
    queries: Heads, keys: Heads, values: Heads, visibility: Visibility, scale: float
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    batch, heads, count, _ = queries.shape
    queries, keys, values = (_padded(x, _SPLASH_BLOCK) for x in (queries * scale, keys, values))
    length = queries.shape[2]
    segments = jnp.broadcast_to(visibility.key_segments, (batch, count))
    ids = jnp.pad(segments, [(0, 0), (0, length - count)])
    reach = (visibility.window or length) - 1
    band = splash.LocalMask((length, length), (reach, 0 if visibility.causal else reach), 0)
    sizes = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    blocks: dict[str, PyTree] = {f"block_{name}": _SPLASH_BLOCK for name in sizes}

    def run(queries: Heads, keys: Heads, values: Heads, ids: Array) -> PyTree:
        one_row = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([band] * heads),
            block_sizes=splash.BlockSizes(**blocks),
            interpret=jax.default_backend() != "tpu",
        )
        return jax.vmap(one_row)(queries, keys, values, splash.SegmentIds(ids, ids))

    result = _at_default_precision(run)(queries, keys, values, ids)
    return jnp.where((segments != 0)[:, None, :, None], result[:, :, :count], 0)


def _at_default_precision(function: Callable[..., Array]) -> Callable[..., Array]:
    """Runs a function and its backward pass at the default precision, as splash requires."""

    def at_default(inner: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        with jax.default_matmul_precision("default"):
            return inner(*arguments)

    wrapped = jax.custom_vjp(lambda *arrays: at_default(function, *arrays))
    wrapped.defvjp(lambda *arrays: at_default(jax.vjp, function, *arrays), at_default)
    return wrapped


def _padded(x: Heads, multiple: int, axis: int = 2) -> Heads:
    return jnp.pad(
        x, [(0, -x.shape[axis] % multiple if index == axis else 0) for index in range(4)]
    )
