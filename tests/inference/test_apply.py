"""`Model.apply`: the logits as a function of the weights."""

import jax
import numpy as np
import pytest

import attnlab
from attnlab.errors import UserError
from tests.support import IMPORTED, LSTM_TEXT, TRANSFORMER

GPT2, TEXT = IMPORTED / "imported_gpt2", "The cat purrs."


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("workdir", [GPT2, IMPORTED / "imported_llama", LSTM_TEXT])
def test_it_gives_the_models_logits_and_their_gradient(workdir):
    model = attnlab.load(workdir)
    ids, params = np.array(model.tokenize(TEXT).ids), model.params
    np.testing.assert_allclose(model.apply(params, ids), model.logits(TEXT), atol=1e-4)

    def last_logit(table):
        return model.apply({"target_table": table}, np.stack([ids[::-1], ids]))[1, -1, 5]

    table = params["target_table"]
    direction = np.random.default_rng(0).normal(size=table.shape) * 1e-3 * table.std()
    up, down = (model.with_params({"target_table": table + x}) for x in (direction, -direction))
    slope = (up.logits(TEXT) - down.logits(TEXT))[-1, 5] / 2
    gradient = jax.jit(jax.grad(last_logit))(table)
    assert np.vdot(gradient, direction) == pytest.approx(slope, rel=0.05, abs=1e-5)


def test_it_keeps_interventions_and_marks_unknown_ids_under_jit():
    model = attnlab.load(GPT2).intervene(without_heads="decoder:0.0")
    ids = np.array(model.tokenize(TEXT).ids)
    good, bad = jax.jit(model.apply)(model.params, np.stack([ids, ids + 10**6]))
    np.testing.assert_allclose(good, model.logits(TEXT), atol=1e-4)
    assert np.isnan(bad).all()


@pytest.mark.parametrize(
    ("workdir", "params", "ids", "message"),
    [
        (GPT2, {}, [-1], "ids must be from 0"),
        (GPT2, {}, [0.5], "must be integers"),
        (GPT2, {}, [1] * 5000, "learned only"),
        (GPT2, {"table": np.ones(1)}, [1], "no parameter 'table'"),
        (GPT2, {"target_table": np.ones(1)}, [1], "in the shape"),
        (TRANSFORMER, {}, [1], "for language models"),
    ],
)
def test_bad_arguments_are_refused(workdir, params, ids, message):
    with pytest.raises(UserError, match=message):
        attnlab.load(workdir).apply(params, ids)
