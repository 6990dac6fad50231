import jax
import numpy as np
import pytest

import attnlab
from attnlab.training.optimizer import AdamW, Muon
from tests.support import stored_params, tiny_config, write_reversals

SHAPES = {
    "a.kernel": (6, 10),
    "b.kernel": (10, 6),
    "c.kernel": (8, 8),
    "table": (9, 4),
    "bias": (4,),
}
ADAM = {"adam_b1": 0.9, "adam_b2": 0.98, "adam_epsilon": 1e-8, "weight_decay": 0.1}


def _newton_schulz(matrix):
    """The steps act on each singular value alone."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_kernels_follow_the_equation_and_the_rest_adamw():
    random, matrices = np.random.default_rng(0), {name: name != "bias" for name in SHAPES}
    params, *gradients = (
        {n: np.float32(random.normal(size=s)) for n, s in SHAPES.items()} for _ in range(3)
    )
    updates = {}
    for kind in (Muon, AdamW):
        optimizer = kind(**ADAM)(lambda step: 0.01, matrices)
        state = optimizer.init(params)
        for gradient in gradients:
            updates[kind], state = jax.jit(optimizer.update)(gradient, state, params)
    for name, shape in SHAPES.items():
        wanted = updates[AdamW][name]
        if name.endswith("kernel"):
            first, second = (np.float64(own[name]) for own in gradients)
            nesterov = second + 0.95 * (second + 0.95 * first)
            wanted = -0.01 * (
                0.2 * max(shape) ** 0.5 * _newton_schulz(nesterov) + 0.1 * params[name]
            )
        np.testing.assert_allclose(updates[Muon][name], wanted, atol=1e-6)


@pytest.mark.slow
def test_it_resumes_with_sharded_state_and_frozen_parameters(tmp_path):
    corpus = write_reversals(tmp_path / "pairs.tsv")
    own = {"train__optimizer": "muon", "train__freeze": "encoder.*", "train__schedule": "constant"}
    attnlab.train(tiny_config(corpus, **own), tmp_path / "whole")
    attnlab.train(tiny_config(corpus, **own, train__steps=2), parts := tmp_path / "parts")
    early, whole = stored_params(parts), stored_params(tmp_path / "whole")
    attnlab.train(tiny_config(corpus, **own, train__shard_state=True), parts)
    for name, array in stored_params(parts).items():
        assert np.array_equal(array, early[name]) == name.startswith("encoder.")
        if not name.endswith("key.bias"):  # its gradient is rounding noise, which Adam scales up
            assert array == pytest.approx(whole[name], abs=1e-4)
