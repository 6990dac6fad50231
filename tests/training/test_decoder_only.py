"""A model without an encoder, on pairs."""

import json

import jax
import numpy as np
import pytest

import attnlab
from attnlab.batch import START, text_batch
from attnlab.models.build import build_graph
from tests.support import UNPACKED, batch_of, config_of, model

WORKDIR = UNPACKED / "workdirs/format_2/decoder_only"


@pytest.mark.parametrize("kind", ["transformer", "gru"])
def test_it_is_a_language_model_of_the_source_and_then_the_target(kind):
    sizes = {"model__features": 8, "model__decoder__layers": 1, "model__decoder__kind": kind}
    graph = build_graph(config_of(model__encoder__kind="none", **sizes), None, 9)
    random, (source, target) = np.random.default_rng(0), ([3, 4, 5, 1], [7, 8, 1])
    params = {n: np.float32(random.normal(size=x.shape)) for n, x in graph.shapes.items()}
    run = jax.jit(lambda batch: graph.bind(params)(batch))
    as_text = run(text_batch([[*source, START, *target]], 1, 8))[0, 4:7]
    np.testing.assert_allclose(run(batch_of([(source, target)]))[0, :3], as_text, atol=1e-4)


def test_it_translates_scores_and_can_be_inspected(cli):
    lines = ["a b c", "t s r q p o n m", "e f g h"]
    found = model(WORKDIR).search(lines, beam_size=3)
    assert [best.text for best, *_ in found] == [line[::-1] for line in lines]
    scored = model(WORKDIR).score(lines, [line[::-1] for line in lines])
    assert [s.log_prob for s in scored] == pytest.approx([b.log_prob for b, *_ in found], abs=1e-4)
    assert (
        json.loads(cli("evaluate", f"--workdir={WORKDIR}", "--json").out)["sequence_error_rate"] < 5
    )

    attention = model(WORKDIR).attention("a b c")
    queries, keys = attention.labels("decoder")
    assert keys == [*"abc", "</s>", "<s>", "c", "b", "a"]
    assert attention.weights["decoder"].shape[2:] == (len(queries), len(keys))
    np.testing.assert_allclose(np.tril(attention.weights["decoder"]).sum(axis=-1), 1, atol=1e-5)
    assert any(attention.pharaoh(1, head) == "0-2 1-1 2-0" for head in range(4))
    with pytest.raises(attnlab.UserError, match="no encoder"):
        model(WORKDIR).embed("a")
