import numpy as np
import pytest
from flax import nnx

from attnlab.attention import Attention, Score, register_score
from tests.support import softmax


def _array(parameter):
    return np.asarray(parameter[...], np.float64)


def _mlp(score, s, h):
    w_1 = np.concatenate([_array(score.query_layer.kernel), _array(score.key_layer.kernel)]).T
    return _array(score.vector) @ np.tanh(w_1 @ np.concatenate([s, h]))


DEFINITIONS = {
    "dot": lambda score, s, h: h @ s,
    "scaled_dot": lambda score, s, h: h @ s / np.sqrt(len(s)),
    "bilinear": lambda score, s, h: h @ _array(score.key_layer.kernel) @ s,
    "mlp": _mlp,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_attention_matches_its_definition(name):
    random, key_features = np.random.default_rng(0), 6 if "dot" in name else 4
    queries, keys = random.normal(size=(3, 6)), random.normal(size=(5, key_features))
    values = random.normal(size=(5, 2))
    attention = Attention(6, key_features, score=name, rngs=nnx.Rngs(0))
    mask = np.array([True, True, False, True, True])

    inputs = (x[None].astype(np.float32) for x in (queries, keys, values))
    output, weights, _ = attention(*inputs, mask=mask[None, None])

    scores = np.array([[DEFINITIONS[name](attention.score, s, h) for h in keys] for s in queries])
    wanted = softmax(np.where(mask, scores, -np.inf))
    np.testing.assert_allclose(weights[0], wanted, atol=1e-5)
    np.testing.assert_allclose(output[0], wanted @ values, atol=1e-5)


def test_dot_needs_equal_sizes():
    with pytest.raises(ValueError, match="bilinear or mlp"):
        Attention(6, 4, score="dot", rngs=nnx.Rngs(0))


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(ValueError, match="built in"):
        register_score("dot")(type("Mine", (Score,), {}))
