"""The memory of two causal layers, forward and backward on one long row.

python experiments/speed/mixer_memory.py

The figures are XLA's own, of the compiled program. Nothing runs, so a busy machine gives the same.
"""

import argparse

import jax
from flax import nnx

from attnlab.attention import make_mixer

WIDTH, HEADS = 256, 4
NAMES = (
    "attention,window,latent,forgetting,differential,value_residual,shared_kv,block_sparse,"
    "cope,sigmoid,stick_breaking,gated_linear,gated_delta,kda,mamba2,delta_product,rwkv7"
)


def megabytes(name: str, length: int) -> float:
    """Of temporary arrays: all but the parameters, the input and their gradients."""

    def make() -> nnx.List:
        rngs = nnx.Rngs(0)
        return nnx.List(make_mixer(name, WIDTH, HEADS, layer=n, rngs=rngs) for n in range(2))

    def loss(layers: nnx.List, x: jax.Array) -> jax.Array:
        shared: dict[str, jax.Array] = {}
        for layer in layers:
            x += layer(x, shared=shared)
        return (x**2).sum()

    inputs = nnx.eval_shape(make), jax.ShapeDtypeStruct((1, length, WIDTH), "float32")
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs).compile()
    return program.memory_analysis().temp_size_in_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--names", default=NAMES, help="mixers or normalisers, parted by commas")
    arguments = parser.parse_args()
    usual = megabytes("attention", arguments.length)
    print("| mechanism | MB | times attention's |\n|---|---|---|")
    for name in arguments.names.split(","):
        own = megabytes(name, arguments.length)
        print(f"| `{name}` | {own:,.0f} | {own / usual:.2f} |", flush=True)


if __name__ == "__main__":
    main()
