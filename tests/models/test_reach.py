"""How far each stack sees, measured through gradients."""

import jax
import numpy as np
import pytest

from attnlab.batch import fill_rows
from attnlab.models import Inputs
from attnlab.models.build import build_graph
from tests.support import config_of

LENGTH, MIDDLE, WIDTH = 81, 40, 16


def _seen(kind, side, layers):
    """The offsets of the inputs on which the middle position's state depends."""
    values = {f"model__{side}__kind": kind, f"model__{side}__layers": layers}
    graph = build_graph(config_of(model__features=WIDTH, **values), None, 9)
    random, rows = np.random.default_rng(0), fill_rows([[[3] * LENGTH]], 1, LENGTH)
    params = {
        name: np.float32(name.endswith("scale") + 0.2 * random.normal(size=x.shape))
        for name, x in graph.shapes.items()
    }

    def middle(vectors, params):
        model, inputs = graph.bind(params), Inputs(vectors, *rows[1:])
        output = model.encoder(inputs) if side == "encoder" else model.decoder(inputs, memory)
        return output.states[0, MIDDLE, 0]

    shapes = jax.eval_shape(lambda p: graph.bind(p).encode(rows), params)
    memory = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    gradient = jax.jit(jax.grad(middle))(random.normal(size=(1, LENGTH, WIDTH)), params)
    return (np.flatnonzero(np.abs(gradient[0]).sum(axis=1)) - MIDDLE).tolist()


@pytest.mark.parametrize("layers", [1, 4])
@pytest.mark.parametrize(
    ("kind", "reach"), [("convs2s", lambda n: n), ("bytenet", lambda n: 2**n - 1)], ids=["n", "2^n"]
)
def test_convolutions(kind, reach, layers):
    assert _seen(kind, "encoder", layers) == list(range(-reach(layers), reach(layers) + 1))
    assert _seen(kind, "decoder", layers) == list(range(-2 * reach(layers), 1))


def test_self_attention_sees_everywhere_in_one_layer():
    assert _seen("transformer", "encoder", 1) == list(range(-MIDDLE, MIDDLE + 1))
    assert _seen("transformer", "decoder", 1) == list(range(-MIDDLE, 1))
