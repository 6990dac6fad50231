"""Decoding with the key-value cache and without it, on bench_transformer with random weights.

python experiments/speed/decoder_cache.py --scratch=FOLDER        (it gets decoder_cache.png)
"""

import time
from pathlib import Path
from typing import Any

import harness
import jax
import numpy as np
from matplotlib.figure import Figure
from tables import print_machine, print_table, ratio, spread

import attnlab
from attnlab.batch import Rows, fill_rows, round_up
from attnlab.models import Inputs
from attnlab.models.build import build_graph
from attnlab.models.graph import Params
from attnlab.runs.config import resolve
from attnlab.runtime.process import keep_freed_memory

SOURCE_LENGTH = 32
BUCKET = 32  # without the cache, a prefix is padded to a multiple of this

Timed = tuple[list[float], np.ndarray]  # the seconds of each token, and the last one's logits


class Decoders:
    """Both are fed the same random tokens, so their logits can be compared.

    The encoder runs once, outside the timing, and only one position reaches the output layer.
    """

    def __init__(self, batch: int, length: int) -> None:
        config = resolve(attnlab.load_config("bench_transformer"))
        graph = build_graph(config, None, config.data.vocab_size)
        self._params, self._length = graph.initialise(0), length
        random = np.random.default_rng(0)
        self._source, self._target = (
            fill_rows(random.integers(3, config.data.vocab_size, (batch, 1, size)), batch, size)
            for size in (SOURCE_LENGTH, length)
        )

        def step(params: Params, state: Any, previous: jax.Array) -> tuple[jax.Array, Any]:
            return graph.bind(params).step(state, previous)

        def full_pass(params: Params, memory: Any, prefix: Rows, position: int) -> jax.Array:
            model = graph.bind(params)
            previous = jax.numpy.pad(prefix.tokens[:, :-1], ((0, 0), (1, 0)))  # START is 0
            decoded = model.decoder(Inputs(model._embed(previous), *prefix[1:]), memory)
            return model.project(decoded.states[:, position])

        self._start = jax.jit(lambda params, rows: graph.bind(params).start(rows, length))
        self._encode = jax.jit(lambda params, rows: graph.bind(params).encode(rows))
        self._step, self._full_pass = jax.jit(step, donate_argnums=1), jax.jit(full_pass)

    def cached(self) -> Timed:
        state, seconds = jax.block_until_ready(self._start(self._params, self._source)), []
        for previous in np.pad(self._target.tokens.T[:-1], ((1, 0), (0, 0))):  # START is 0
            started = time.perf_counter()
            logits, state = jax.block_until_ready(self._step(self._params, state, previous))
            seconds.append(time.perf_counter() - started)
        return seconds, np.asarray(logits)

    def uncached(self, stride: int = 1) -> Timed:
        memory, seconds = jax.block_until_ready(self._encode(self._params, self._source)), []
        for position in range(0, self._length, stride):
            # The decoder is causal, so the later tokens of a bucket serve as its padding.
            prefix = Rows(*(side[:, : round_up(position + 1, BUCKET)] for side in self._target))
            started = time.perf_counter()
            logits = self._full_pass(self._params, memory, prefix, position).block_until_ready()
            seconds.append(time.perf_counter() - started)
        return seconds, np.asarray(logits)


def measure(batch: int, length: int, rounds: int) -> np.ndarray:
    """Seconds, by decoder (cached first), round and token."""
    decoders = Decoders(batch, length)
    decoders.cached()
    decoders.uncached(stride=BUCKET)  # compiles every bucket
    seconds = []
    for _ in range(rounds):
        (cached, logits), (uncached, expected) = decoders.cached(), decoders.uncached()
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        seconds.append([cached, uncached])
    return np.array(seconds).swapaxes(0, 1)


def plot(timings: dict[int, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(4.5 * len(timings), 3.4), layout="constrained")
    panels = figure.subplots(1, len(timings), squeeze=False)[0]
    for axes, (batch, (cached, uncached)) in zip(panels, timings.items(), strict=True):
        lengths = np.arange(1, cached.shape[1] + 1)
        for label, seconds in (("without the cache", uncached), ("with the cache", cached)):
            axes.plot(lengths, 1e3 * np.median(seconds, axis=0), label=label)
        axes.set(title=f"Batch of {batch}", xlabel="output length, tokens", ylabel="ms per token")
        axes.set(xlim=(0, lengths[-1]), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, loc="upper left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = harness.make_parser(__doc__, peers=False)
    parser.add_argument("--length", type=int, default=256, help="output tokens")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16], help="rows at once")
    flags = parser.parse_args()
    keep_freed_memory()
    timings = {batch: measure(batch, flags.length, flags.rounds) for batch in flags.batches}
    totals = {batch: seconds.sum(axis=2) for batch, seconds in timings.items()}
    print_table(
        [f"{flags.length} output tokens", "with the cache, s", "without it, s", "ratio"],
        [
            [f"batch of {batch}", spread(cached), spread(uncached), ratio(uncached, cached)]
            for batch, (cached, uncached) in totals.items()
        ],
    )
    print_machine(flags.rounds)
    plot(timings, flags.scratch / "decoder_cache.png")


if __name__ == "__main__":
    main()
