"""One causal layer of width 256 and 4 heads, forward and backward on a long row, beside PyTorch's.

python experiments/speed/blockwise.py --peers=PYTHON
"""

import argparse
import collections
import statistics
import sys
import time
from collections.abc import Callable

import harness
from tables import print_machine, print_table, ratio, spread

WIDTH, HEADS, WINDOW = 256, 4, 256
SCORES = "scaled_dot", "bilinear", "mlp"


def pytorch(length: int) -> Callable[[], object]:
    """Its fused attention, which on a CPU is flash attention, between the same four projections."""
    import torch

    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(4)]
    x = torch.randn(1, length, WIDTH, requires_grad=True)

    def run() -> None:
        split = (layer(x).view(1, length, HEADS, -1).transpose(1, 2) for layer in layers[:3])
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            heads = torch.nn.functional.scaled_dot_product_attention(*split, is_causal=True)
        layers[3](heads.transpose(1, 2).reshape(x.shape)).square().sum().backward()

    return run


def ours(name: str, length: int) -> Callable[[], object]:
    """`name` is a score of `MultiHeadAttention`, or a mixer."""
    import jax
    from flax import nnx

    from attnlab import attention
    from attnlab.attention.mixers import MIXERS
    from attnlab.models import AttentionSpec

    if name in SCORES:
        layer = attention.MultiHeadAttention(WIDTH, HEADS, score=name, rngs=nnx.Rngs(0))
    else:
        spec = AttentionSpec(
            None, attention.Softmax, attention.ScaledDotScore, attention.Softmax, HEADS
        )
        own = {"size": WINDOW} if name == "window" else {}
        layer = MIXERS[name](WIDTH, attention.MixerSpec(True, 0, spec), **own, rngs=nnx.Rngs(0))

    def loss(layer: nnx.Module, x: jax.Array) -> jax.Array:
        if name in SCORES:
            return (layer(x, causal=True).output ** 2).sum()
        positions = jax.numpy.arange(length)[None]
        mixed = layer.mix(x, positions * 0 + 1, positions, None, attention.MixerContext())
        return (mixed.output**2).sum()

    x = jax.random.normal(jax.random.key(0), (1, length, WIDTH))
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(layer, x).compile()
    return lambda: jax.block_until_ready(compiled(layer, x))


def time_one(name: str, length: int) -> None:
    """The faster of two calls."""
    run, seconds = pytorch(length) if name == "PyTorch" else ours(name, length), []
    for _ in range(2):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    print("Seconds:", min(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that make_peers.sh made")
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    full = flags.length
    cases = [
        ("PyTorch", full),
        ("scaled_dot", full),
        ("scaled_dot", full // 2),
        ("bilinear", full),
        ("mlp", full // 4),
    ]
    cases += [("window", full), ("window", full // 2)]
    seconds, gigabytes = collections.defaultdict(list), collections.defaultdict(list)
    for case in cases * flags.rounds:
        python = flags.peers if case[0] == "PyTorch" else sys.executable
        finished = harness.run(
            python, __file__, "one", *case, variables=harness.peer_variables(True)
        )
        seconds[case].append(float(finished.find("Seconds:")[1]))
        gigabytes[case].append(finished.gigabytes)
        harness.note(f"{case}: {seconds[case][-1]:.2f} s, {finished.gigabytes:.2f} GB")
    print_table(
        ["layer", "tokens", "seconds", "speed, with PyTorch's as 1", "peak memory, GB"],
        [
            [
                *case,
                spread(seconds[case]),
                ratio(seconds["PyTorch", full], seconds[case]) if case[1] == full else "",
                f"{statistics.median(gigabytes[case]):.2f}",
            ]
            for case in cases
        ],
    )
    print_machine(flags.rounds, flags.peers, ["torch"])


if __name__ == "__main__":
    time_one(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["one"] else main()
