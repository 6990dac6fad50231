import ast
import re
import sys

import numpy as np
import pytest
from flax import nnx
from scipy.optimize import brentq

import attnlab
from attnlab import conformance
from attnlab.attention.normalisers import NORMALISERS, normalise
from attnlab.runs.plugins import run_plugin
from tests.support import ROOT, softmax

FILES = {
    "coverage": "coverage_score.py",
    "sparsemax": "sparsemax.py",
    "local": "local_window.py",
    "gated_convolution": "gated_convolution.py",
}
SCORES = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)
MASK, DISTANCE = np.arange(7)[None] < 6, np.arange(7) - np.arange(5)[:, None]


@pytest.fixture(autouse=True)
def plugins(own_registries):
    for name in FILES.values():
        run_plugin(ROOT / "experiments/plugins" / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_they_conform(name):
    """A normaliser is called alike in all models, so the cheapest stands for them."""
    outcomes = [
        (case.check, case.run())
        for case in conformance.cases(name)
        if name not in ("sparsemax", "local") or str(case).startswith("gru")
    ]
    passed = {check for check, outcome in outcomes if outcome == "passed"}
    assert passed >= {"step_equals_full_pass", "ignores_padding_and_neighbours"}
    may_be_skipped = {"blocks_equal_the_plain_path", "packed_equals_unpacked", "can_be_built"}
    assert {check for check, _ in outcomes} - passed <= may_be_skipped


@pytest.mark.parametrize("name", FILES.values())
def test_they_use_public_names_only(name):
    source = (ROOT / "experiments/plugins" / name).read_text()
    assert len(source.splitlines()) < 60
    assert set(re.findall(r"\battention\.(\w+)\(", source)) <= set(attnlab.attention.__all__)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("attnlab."):
            assert {one.name for one in node.names} <= set(sys.modules[node.module].__all__)


def _weights(name, **settings):
    return normalise(NORMALISERS[name](**settings, rngs=nnx.Rngs(0)), SCORES, MASK, DISTANCE)


def test_sparsemax_is_the_projection_onto_the_simplex():
    for got, row in zip(_weights("sparsemax"), SCORES[:, :6], strict=True):
        tau = brentq(lambda tau, row=row: (row - tau).clip(0).sum() - 1, -9, 9)
        np.testing.assert_allclose(got, [*(row - tau).clip(0), 0], atol=1e-6)


def test_the_window_is_a_softmax_of_the_near_keys():
    wanted = [0, *softmax(SCORES[2, 1:4]), 0, 0, 0]
    np.testing.assert_allclose(_weights("local", radius=1)[2], wanted, atol=1e-6)
