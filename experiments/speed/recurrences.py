"""One linear mixer of width 256, forward and backward on 4,096 tokens, beside transformers' layer.

python experiments/speed/recurrences.py --peers=PYTHON
"""

import argparse
import collections
import statistics
import sys
import time
from collections.abc import Callable

import harness
from tables import print_machine, print_table, ratio, spread

WIDTH, HEADS, CALLS = 256, 4, 7
# Each row of the table: a layer, and the layer with whose speed it is compared.
COMPARED = {
    "gated_delta": "transformers gated_delta",
    "mamba2": "transformers mamba2",
    "gated_delta by channel": "gated_delta",
    "gated_delta with other gates": "gated_delta",
    "kda": "gated_delta",
    "delta_product": "gated_delta",
    "rwkv7": "gated_delta",
}


def transformers_layer(name: str, length: int) -> Callable[[], object]:
    """Builds transformers' layer with the sizes that attnlab's has by default."""
    import torch
    import transformers
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    if name == "gated_delta":
        heads = {"linear_num_key_heads": HEADS, "linear_num_value_heads": HEADS}
        sizes = {"linear_key_head_dim": 48, "linear_value_head_dim": 96}
        config = transformers.Qwen3_5TextConfig(hidden_size=WIDTH, **heads, **sizes)
        layer = Qwen3_5GatedDeltaNet(config, 0)
    else:  # chunks of 64 are faster here than its default of 256
        sizes = {"num_heads": 8, "head_dim": 64, "state_size": 128, "n_groups": 1}
        layer = Mamba2Mixer(transformers.Mamba2Config(hidden_size=WIDTH, chunk_size=64, **sizes), 0)
    with torch.no_grad():  # some weights start empty, and a NaN or a tiny number would be slow
        for weight in layer.parameters():
            weight.normal_(0, 0.05)
    x = torch.randn(1, length, WIDTH, requires_grad=True)
    return lambda: layer(x).square().sum().backward()


def our_layer(name: str, length: int) -> Callable[[], object]:
    import jax
    from flax import nnx

    from attnlab.attention import Call, States, Write, make_mixer, register_mixer
    from attnlab.mechanisms.gated_delta import GatedDeltaNet

    @register_mixer("other_gates")
    class OtherGates(GatedDeltaNet):
        """A user's subclass, which erases with one gate and writes with its square."""

        def writes(self, x: States, call: Call) -> Write:
            key, value, log_decay, _ = self.plain_write(x, call)
            beta = jax.nn.sigmoid(self.split_heads(self.beta(x)))
            return Write(key, beta**2 * value, log_decay, erase=beta * key)

    settings = {"decay": "channel"} if name.endswith("by channel") else {}
    mixer = "other_gates" if name.endswith("other gates") else name.split()[0]
    layer = make_mixer(mixer, WIDTH, HEADS, **settings, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (1, length, WIDTH))
    gradient = jax.jit(jax.grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1)))
    return lambda: jax.block_until_ready(gradient(layer, x))


def time_one(name: str, length: int) -> None:
    """Prints the median time of several calls, after one call that warms up."""
    is_peer = name.startswith("transformers")
    run = transformers_layer(name.split()[1], length) if is_peer else our_layer(name, length)
    seconds = []
    for _ in range(1 + CALLS):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    print("Milliseconds:", 1000 * statistics.median(seconds[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that make_peers.sh made")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    names = list(dict.fromkeys(name for pair in COMPARED.items() for name in pair))
    times = collections.defaultdict(list)
    for name in names * flags.rounds:
        python = flags.peers if name.startswith("transformers") else sys.executable
        variables = harness.peer_variables(True)
        finished = harness.run(python, __file__, "one", name, flags.length, variables=variables)
        times[name].append(float(finished.find("Milliseconds:")[1]))
        harness.note(f"{name}: {times[name][-1]:.0f} ms")
    print_table(
        ["layer", "ms", "beside", "its ms", "ratio of speeds"],
        [
            [
                *(name, spread(times[name], ".0f")),
                *(other, spread(times[other], ".0f")),
                ratio(times[other], times[name]),
            ]
            for name, other in COMPARED.items()
        ],
    )
    print_machine(flags.rounds, flags.peers, ["torch", "transformers"])


if __name__ == "__main__":
    time_one(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["one"] else main()
