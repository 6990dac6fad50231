"""What a user waits for besides the steps. Every command starts with an empty compilation cache.

python experiments/speed/waits.py --data=MULTI30K_RAW --scratch=scratch [study first_train ...]
"""

import json
import statistics
import tempfile
from pathlib import Path

import harness
from harness import ATTNLAB, CORES

# The tutorial's model and task.
SMALL = {
    "data.train": "recall/2-8:train",
    "model.encoder.kind": "none",
    "model.decoder.layers": 2,
    "model.features": 64,
    "model.dropout": 0.0,
    "model.transformer.feed_forward": 64,
    "train.steps": 600,
    "train.batch_tokens": 512,
    "train.eval_every": 300,
    "train.dev_items": 300,
    "train.test_items": 500,
    "train.optimizer": "adamw",
    "search.beam_size": 1,
}
STUDY = f"""import attnlab
def get_study():
    grid = {{"model.transformer.norm": ["pre", "post"]}}
    return attnlab.Study(base="transformer", settings={SMALL}, grid=grid)
"""
PLUGIN = """import attnlab, optax
@attnlab.register_optimizer("optax_muon")
class Muon(attnlab.Optimizer):
    def __call__(self, learning_rate, matrices):
        return optax.contrib.muon(learning_rate)
"""


def attnlab(folder: Path, *arguments: object, settings: dict | None = None) -> harness.Finished:
    flags = [f"--config.{key}={value}" for key, value in (settings or {}).items()]
    with tempfile.TemporaryDirectory() as cache:
        variables = harness.cache_variables(cache)
        return harness.run(*ATTNLAB, *arguments, *flags, f"--workdir={folder}", variables=variables)


def training_rows(workdir: Path) -> list[dict]:
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == "train"]


def study(folder: Path, data: Path) -> str:
    file = harness.write_lines(folder / "study.py", [STUDY])
    finished = attnlab(folder / "study", "study", f"--config={file}")
    runs = [training_rows(workdir) for workdir in (folder / "study" / "runs").iterdir()]
    steps = sum(
        rows[-1]["step"] / statistics.harmonic_mean(row["steps_per_second"] for row in rows)
        for rows in runs
    )
    share = steps / (finished.seconds * CORES)
    return f"{len(runs)} runs take {finished.seconds:.0f} s, and their steps {share:.0%} of it"


def first_train(folder: Path, data: Path) -> str:
    settings = {
        "model.encoder.kind": "none",
        "model.decoder.layers": 2,
        "model.decoder.mixers": "gated_delta",
        "train.steps": 5,
    }
    lines = harness.read_multi30k(data, "train.en")[:6000]
    corpora = {"text": harness.write_lines(folder / "text.txt", lines), "pairs": "reverse:train"}
    seconds = {
        name: attnlab(
            folder / name, "--config=transformer", settings=settings | {"data.train": corpus}
        ).cpu_seconds
        for name, corpus in corpora.items()
    }
    each = " and ".join(f"{x:.0f} on {name}" for name, x in seconds.items())
    return f"5 steps of two gated_delta layers take CPU-seconds: {each}"


def rnn_compilation(folder: Path, data: Path) -> str:
    settings = {
        "data.train": f"{data}/train.de.gz,{data}/train.en.gz",
        "train.steps": 80,
        "train.dev_items": 1,
        "train.test_items": 0,
    }
    finished = attnlab(folder / "run", "--config=bench_rnn", settings=settings)
    rows = training_rows(folder / "run")
    steps = rows[-1]["step"] / statistics.harmonic_mean(row["steps_per_second"] for row in rows)
    started, ended = (finished.find(text)[0] for text in ("Parameters: ", "step 80/"))
    shapes = finished.find("Batches: ")[1].split(", ")[2].partition(";")[0]
    return (
        f"initialising and compiling bench_rnn, of {shapes}, takes {ended - started - steps:.0f} s"
    )


def optimizers(folder: Path, data: Path) -> str:
    plugin, speeds = harness.write_lines(folder / "plugin.py", [PLUGIN]), {}
    for name in ("adamw", "muon", "optax_muon"):
        settings = {
            "data.train": f"{data}/train.en.gz",
            "train.optimizer": name,
            "train.steps": 40,
            "train.log_every": 10,
            "train.dev_items": 1,
            "train.test_items": 0,
        } | ({"plugins": plugin} if name == "optax_muon" else {})
        attnlab(folder / name, "--config=transformer_lm", settings=settings)
        rows = training_rows(folder / name)
        speeds[name] = statistics.median(row["target_tokens_per_second"] for row in rows)
    return ", ".join(f"{name} trains on {speed:,.0f} tokens/s" for name, speed in speeds.items())


def main() -> None:
    waits = {wait.__name__: wait for wait in (study, first_train, rnn_compilation, optimizers)}
    parser = harness.make_parser(__doc__, peers=False)
    parser.add_argument("--data", type=Path, required=True, help="Multi30k's raw .gz files")
    parser.add_argument("waits", nargs="*", help=f"of {', '.join(waits)}; by default all")
    flags = parser.parse_args()
    flags.scratch.mkdir(parents=True, exist_ok=True)
    for _ in range(flags.rounds):
        for name in flags.waits or waits:
            with tempfile.TemporaryDirectory(dir=flags.scratch) as folder:
                print(waits[name](Path(folder), flags.data.absolute()), flush=True)


if __name__ == "__main__":
    main()
