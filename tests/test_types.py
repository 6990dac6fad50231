"""What mypy, and so an editor, makes of the public API."""

import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = """
from typing import assert_type

import numpy as np

import attnlab
from attnlab.inference.next_words import NextWord
from attnlab.trained.results import Hypothesis, Likelihood, Tokenized

model = attnlab.load("runs/default")
assert_type(model.score("a"), Likelihood)
assert_type(model.score(["a"]), list[Likelihood])
assert_type(model.translate("a", beam_size=2), str)
assert_type(model.translate(line for line in "ab"), list[str])
assert_type(model.search("a"), list[Hypothesis])
assert_type(model.generate(["a"]), list[str])
assert_type(model.next_words("a"), list[NextWord])
assert_type(model.tokenize("a"), Tokenized)
assert_type(model.activations(["a"]), list[dict[str, np.ndarray]])
assert_type(model.attention("a").pharaoh(), str)
assert_type(model.intervene(without_heads="cross:0.0").heads()[0]["induction"], float | None)
model.translate("a", beams=2)  # type: ignore[call-overload]
attnlab.lod  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_results_have_their_types_and_mistakes_are_found():
    assert (ROOT / "attnlab/py.typed").exists()
    command = [sys.executable, "-m", "mypy", "--warn-unused-ignores", "-c", PROGRAM]
    command[3:3] = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
