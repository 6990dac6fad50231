"""python experiments/fine_tuning_control.py runs/converted --steps=200

A third control for `attnlab convert`: the parent keeps its attention in the converted layers, and
fine-tunes it on the same text. Choose the steps so that this trains as long as the conversion did.
It prints the control's row of the conversion's table, and its training time.
"""

import argparse
import json

import attnlab
from attnlab.conversion.measures import Yardstick, first_examples, held_out_tokens
from attnlab.conversion.plan import layer_path
from attnlab.conversion.report import cells_of, table_of
from attnlab.runs.workdir import Workdir
from attnlab.trained.loading import load_trained
from attnlab.training.run import training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("converted", type=Workdir, help="the --output of a finished conversion")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--learning_rate", type=float, default=3e-4)
arguments = parser.parse_args()

converted = arguments.converted
results = json.loads((converted.path / "conversion/results.json").read_bytes())
trained_patterns = [f"-{layer_path(layer)}.self_attention.*" for layer in results["layers"]]
settings = {
    "data.train": results["text"],
    "data.window": results["context"],
    "data.hold_out_test": True,
    "train.init_from": results["parent_name"],
    "train.freeze": ",".join(["*", *trained_patterns]),
    "train.steps": arguments.steps,
    "train.batch_tokens": results["context"],
    "train.learning_rate": arguments.learning_rate,
    "train.dev_items": 8,
    "train.keep": 1,
    "train.keep_best": 1,
}
workdir = Workdir(f"{converted}-fine-tuned")
with training(attnlab.load_config("transformer_lm", settings), workdir) as trained:
    seconds = trained.facts["training_seconds"]

window = {"data.window": results["context"]}
parent = load_trained([Workdir(results["parent_name"])], overrides=window)
tokens = json.loads((converted.path / "conversion/asked.json").read_bytes())["--tokens"]
examples = first_examples(parent.kind, converted.read_split("test"), held_out_tokens(tokens))
measures = Yardstick(parent, examples).measure(load_trained([workdir]))
print(dict(zip(table_of(results).rows[0][1:], cells_of(measures), strict=True)))
print(f"Training took {seconds:.0f} s.")
