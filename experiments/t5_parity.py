"""Compares an imported T5, on our attention and cache, with what t5_reference.py stored.

python experiments/t5_parity.py WORKDIR REFERENCE.npz GERMAN_FILE
"""

import sys
from pathlib import Path

import jax
import numpy as np
import sacrebleu

import attnlab
from attnlab.batch import Batch, fill_rows
from attnlab.models.build import build_graph
from attnlab.runs.checkpoints import load_params
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir

WIDTH = 96


def main(path: str, stored: str, german: str) -> None:
    reference, workdir = np.load(stored), Workdir(path)
    sources, theirs = reference["sources"].tolist(), reference["outputs"].tolist()
    ours = attnlab.load(path).translate(sources, beam_size=1, max_length=256)  # as the reference
    right = [Path(german).read_text("utf-8").splitlines()[: len(ours)]]
    print(f"equal outputs: {sum(map(str.__eq__, ours, theirs))} of {len(ours)}")
    for name, outputs in (("attnlab", ours), ("transformers", theirs)):
        print(f"BLEU, {name}: {sacrebleu.corpus_bleu(outputs, right).score:.2f}")

    vocabulary = workdir.read_vocabulary()
    graph = build_graph(read_config(workdir), *vocabulary.sizes)
    _, params = load_params(workdir, graph.shapes)
    logits, gaps = jax.jit(lambda params, batch: graph.bind(params)(batch)), []
    for index in range(sum(name.startswith("logits") for name in reference)):
        sides = vocabulary.source.encode(sources[index]), reference[f"target_{index}"]
        got = logits(params, Batch.of(*(fill_rows([[ids]], 1, WIDTH) for ids in sides)))
        gaps.append(
            np.abs(np.asarray(got)[0, : len(sides[1])] - reference[f"logits_{index}"]).max()
        )
    print(f"largest difference in the logits of {len(gaps)} sentences: {max(gaps):.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
