"""Training speed and memory on Multi30k, German to English, beside OpenNMT-py's.

python experiments/speed/training.py --data=MULTI30K --peers=PYTHON --scratch=FOLDER
"""

import argparse
import dataclasses
import json
import shutil
import statistics
import sys
import tempfile
from typing import Any

import harness
import onmt_options
from flops import flops_per_target_token
from harness import ATTNLAB, HERE, note, run
from tables import print_machine, print_table, ratio, spread
from tuning import Settings, describe, fastest

import attnlab
from attnlab.runs.workdir import Workdir

TIMED_STEPS = {"bench_transformer": 20, "bench_rnn": 40}
DEV_LINES = 4  # a run must end with a score, which is not what is measured here
LEAN = {"keep_freed_memory": False, "num_workers": 0}


@dataclasses.dataclass(frozen=True)
class Result:
    speed: float  # real target tokens a second
    batch_tokens: float  # real target tokens
    gigabytes: float
    parameters: int
    compile_seconds: float = 0.0


class Benchmark:
    def __init__(self, flags: argparse.Namespace, preset: str) -> None:
        self.flags, self.preset, self.config = flags, preset, attnlab.load_config(preset)
        self.steps = flags.steps or TIMED_STEPS[preset]
        self.folder = flags.scratch / "training"
        names = "train.de", "train.en"
        train = [flags.data / f"{name}.gz" for name in names]
        dev = [
            harness.write_lines(
                self.folder / name, harness.read_multi30k(flags.data, name)[:DEV_LINES]
            )
            for name in ("val.de", "val.en")
        ]
        self.cache = tempfile.TemporaryDirectory(dir=self.folder)  # only the first round compiles
        self.our_flags = [
            f"--config={preset}",
            f"--config.data.train={train[0]},{train[1]}",
            f"--config.data.dev={dev[0]},{dev[1]}",
        ]
        prepared = self.folder / "prepared"
        self.pieces = prepared / "tokenizers" / "shared.model"
        if not self.pieces.exists():
            run(*ATTNLAB, "prepare", *self.our_flags, f"--workdir={prepared}")
        encode = Workdir(prepared).read_vocabulary().source.encode
        sides = (map(encode, harness.read_multi30k(flags.data, name)) for name in names)
        self.pairs = list(zip(*sides, strict=True))
        self.target_tokens = sum(len(target) for _, target in self.pairs)

    def train_ours(self) -> Result:
        workdir, warm_up = self.folder / self.preset, self.flags.warm_up
        steps = warm_up + self.steps
        shutil.rmtree(workdir, ignore_errors=True)
        finished = run(
            *ATTNLAB,
            *self.our_flags,
            f"--workdir={workdir}",
            f"--config.data.sentencepiece_model={self.pieces}",
            f"--config.train.steps={steps}",
            f"--config.train.log_every={warm_up}",
            variables=harness.cache_variables(self.cache.name),
        )
        rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
        speeds = [row["target_tokens_per_second"] for row in rows if row["split"] == "train"]
        speed = statistics.harmonic_mean(speeds[1:])
        batch_tokens = self.target_tokens / int(finished.find("Batches: ")[1].split()[0])
        started, parameters = finished.find("Parameters: ")
        # All the time up to the last step that the steps themselves do not account for.
        overhead = finished.find(f"step {steps}/")[0] - started - steps * batch_tokens / speed
        count = int(parameters.strip(".").replace(",", ""))
        return Result(speed, batch_tokens, finished.gigabytes, count, overhead)

    def peer_options(self, batch_tokens: float) -> dict[str, Any]:
        batches = round(self.target_tokens / batch_tokens)
        return {
            **onmt_options.corpus_options(self.folder, self.pairs, self.config.data.vocab_size),
            **onmt_options.model_options(self.config),
            "batch_size": onmt_options.batch_size(self.pairs, batches),
            "save_model": str(self.folder / "onmt"),
        }

    def train_peer(self, options: dict[str, Any], settings: Settings, part: int = 1) -> Result:
        """A trial takes 1 / `part` of the steps."""
        warm_up, steps = (max(count // part, 1) for count in (self.flags.warm_up, self.steps))
        options = options | settings | {"train_steps": warm_up + steps}
        variables = harness.peer_variables(options.pop("keep_freed_memory"))
        path = harness.write_lines(self.folder / f"{self.preset}.yaml", [json.dumps(options)])
        script = HERE / "onmt_train.py"
        finished = run(self.flags.peers, script, warm_up, "-config", path, variables=variables)
        facts = json.loads(finished.find("Measured: ")[1])
        return Result(gigabytes=finished.gigabytes + facts.pop("loader_gigabytes"), **facts)

    def tune_peer(self, options: dict[str, Any]) -> Settings:
        start = {"keep_freed_memory": True, "num_workers": 0}
        choices: dict[str, Any] = {"keep_freed_memory": (True, False), "num_workers": (0, 1, 2)}
        if self.config.model.decoder.kind == "transformer":
            choices["self_attn_type"] = "scaled-dot-flash", "scaled-dot"
            start["self_attn_type"] = choices["self_attn_type"][0]
        if self.flags.no_search:
            return start
        record = self.flags.scratch / "trials" / f"onmt-{self.preset}-{self.steps}.json"
        return fastest(record, lambda s: self.train_peer(options, s, 3).speed, start, choices)


def measure_peak() -> float:
    return float(run(sys.executable, HERE / "peak.py").log[-1][1])


def compare(flags: argparse.Namespace, preset: str) -> None:
    benchmark = Benchmark(flags, preset)
    ours, theirs, peaks = [], [], []
    for index in range(flags.rounds):
        peaks.append(measure_peak())
        ours.append(benchmark.train_ours())
        if index == 0:  # the peer's batches follow ours
            options = benchmark.peer_options(ours[0].batch_tokens)
            settings = benchmark.tune_peer(options)
        theirs.append(benchmark.train_peer(options, settings))
        note(f"{preset}: {ours[-1].speed:,.0f} tokens/s against {theirs[-1].speed:,.0f}")
    sides = {"attnlab": ours, f"OpenNMT-py, fastest: {describe(settings)}": theirs}
    if settings | LEAN != settings:  # what gains it speed may cost it memory
        lean = benchmark.train_peer(options, settings | LEAN)
        sides[f"OpenNMT-py, once with {describe(LEAN)}"] = [lean]

    print_table(
        [f"`{preset}`", "target tokens/s", "tokens a batch", "parameters", "peak memory, GB"],
        [
            [
                name,
                spread((result.speed for result in results), ",.0f"),
                f"{results[0].batch_tokens:,.0f}",
                f"{results[0].parameters:,}",
                f"{max(result.gigabytes for result in results):.2f}",
            ]
            for name, results in sides.items()
        ],
    )
    speeds = [result.speed for result in ours]
    lengths = [(len(source), len(target)) for source, target in benchmark.pairs]
    flops = flops_per_target_token(benchmark.config, lengths)
    share = statistics.median(speeds) * flops / 1e9 / max(peaks)
    print(f"Ratio: **{ratio(speeds, [result.speed for result in theirs])}**.")
    print(f"Initialising and compiling: {ours[0].compile_seconds:.0f} s.")
    print(f"At {flops / 1e6:.1f} useful MFLOP a target token, attnlab reaches", end=" ")
    print(f"{share:.0%} of the measured peak of {max(peaks):.0f} GFLOP/s.\n", flush=True)


def main() -> None:
    parser = harness.make_parser(__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", choices=list(TIMED_STEPS), default=list(TIMED_STEPS))
    add("--steps", type=int, help=f"timed steps, a multiple of --warm_up; else {TIMED_STEPS}")
    add("--warm_up", type=int, default=10, help="untimed steps, and steps between log rows")
    add("--no_search", action="store_true", help="do not look for the peer's fastest settings")
    flags = parser.parse_args()
    if any((flags.steps or TIMED_STEPS[preset]) % flags.warm_up for preset in flags.presets):
        parser.error("--steps must be a multiple of --warm_up.")
    for preset in flags.presets:
        compare(flags, preset)
    print_machine(flags.rounds, flags.peers, ["OpenNMT-py", "torch"])


if __name__ == "__main__":
    main()
