"""Trains and decodes a full-sized model on an accelerator, in bfloat16, and prints its speeds.

python experiments/speed/accelerator.py --mixer=attention --corpus='texts/*.txt' --workdir=runs/big
python experiments/speed/accelerator.py --base --corpus=train.en,train.de --workdir=runs/base

The first trains a language model of 100 million parameters, and the second Transformer base.
"""

import argparse
import json
import logging
import statistics
import time
from collections.abc import Callable

import jax
from flops import flops_per_target_token, flops_per_text_token
from ml_collections import ConfigDict
from peak import gigaflops

import attnlab
from attnlab.model import Model
from attnlab.runs.config import parse_overrides
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.process import set_up_process

LANGUAGE_MODEL = {
    "data.vocab_size": 20_000,
    "data.tokenizer_sample": 20_000,
    "data.window": 2048,
    "model.features": 768,
    "model.decoder.layers": 12,
    "model.attention.heads": 12,
    "model.transformer.feed_forward": 2048,
    "train.batch_tokens": 32_768,
    "train.learning_rate": 3e-3,
}
BASE = {"data.dev": "", "data.test": "", "data.hold_out_test": True}
NEW_TOKENS, PROMPT_COUNTS = 256, (1, 64)


def make_config(arguments: argparse.Namespace) -> ConfigDict:
    settings = BASE if arguments.base else LANGUAGE_MODEL
    settings = settings | {
        "data.train": arguments.corpus,
        "train.dtype": "bfloat16",
        "train.steps": arguments.steps,
        "train.eval_every": arguments.steps,
        "train.log_every": max(arguments.steps // 10, 1),
        "train.dev_items": 64,
        "train.test_items": 64,
    }
    if not arguments.base:
        settings["model.decoder.mixers"] = arguments.mixer
    changes = parse_overrides(dict(change.split("=", 1) for change in arguments.set))
    preset = "wmt_base" if arguments.base else "transformer_lm"
    return attnlab.load_config(preset, settings | changes)


def warm_seconds(work: Callable[[], object]) -> float:
    """The median time of three calls, after a first call that compiles."""
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def language_model_figures(model: Model) -> tuple[float, dict[str, float]]:
    """The FLOPs of training on one token, and the speeds of greedy decoding."""
    speeds = {}
    for count in PROMPT_COUNTS:
        prompts = [f"Number {number} is" for number in range(count)]
        lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}
        seconds = warm_seconds(lambda: model.generate(prompts, **lengths))  # noqa: B023
        speeds[f"decoded_tokens_per_second_{count}"] = count * NEW_TOKENS / seconds
    matrices = sum(array.size for array in model.params.values() if array.ndim > 1)
    return flops_per_text_token(model.config, matrices), speeds


def translation_figures(model: Model, workdir: Workdir) -> tuple[float, dict[str, float]]:
    """The FLOPs of training on one target token, and the speed of beam search on the test set."""
    pairs, vocabulary = workdir.read_split("test"), workdir.read_vocabulary()
    lengths = [
        (len(vocabulary.source.encode(source)), len(vocabulary.target.encode(target)))
        for source, target, *_ in pairs
    ]
    sources = [source for source, *_ in pairs]
    seconds = warm_seconds(lambda: model.translate(sources))
    flops = flops_per_target_token(model.config, lengths, vocabulary.target.size)
    return flops, {"sentences_per_second": len(sources) / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--mixer", default="attention")
    parser.add_argument("--base", action="store_true", help="Transformer base, on pairs")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--set", action="append", default=[], help="a setting, as KEY=VALUE")
    parser.add_argument("--peak", type=float, default=989, help="TFLOP/s; by default an H100's")
    arguments = parser.parse_args()
    set_up_process()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("attnlab").setLevel(logging.INFO)

    results = attnlab.train(make_config(arguments), arguments.workdir)
    memory = jax.local_devices()[0].memory_stats() or {}
    workdir = Workdir(arguments.workdir)
    rows = [row for row in read_metrics(workdir) if row["split"] == "train"]
    speed = statistics.median(row["target_tokens_per_second"] for row in rows[1:])
    model = attnlab.load(arguments.workdir, dtype="bfloat16")
    flops, decoding = (
        translation_figures(model, workdir) if arguments.base else language_model_figures(model)
    )
    size = 512 if jax.default_backend() == "cpu" else 16_384
    matrix = jax.random.normal(jax.random.key(0), (size, size), "bfloat16")
    figures = {
        "devices": results["devices"],
        "parameters": results["parameters"],
        "test_loss": results["loss"],
        "trained_tokens_per_second": speed,
        "share_of_peak": speed * flops / (arguments.peak * 1e12 * results["device_count"]),
        "matrix_product_teraflops": gigaflops(jax.jit(jax.numpy.matmul), matrix) / 1e3,
        "training_memory_gb": memory.get("peak_bytes_in_use", 0) / 1e9,
    }
    print(json.dumps(figures | decoding))


if __name__ == "__main__":
    main()
