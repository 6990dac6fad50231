"""An imported model's numbers are those of transformers."""

import numpy as np
import pytest

import attnlab
from attnlab.pretrained.importing import import_model
from tests.support import IMPORTED, TRANSFORMER, model, require_hub_model, softmax

GPT2, LLAMA = IMPORTED / "imported_gpt2", IMPORTED / "imported_llama"


@pytest.mark.parametrize("workdir", [GPT2, LLAMA], ids=["without a start token", "with one"])
def test_a_continuation_gets_the_logits_of_the_joined_text(workdir):
    own, text = model(workdir), "head ace bee fed"
    ids = own.tokenize(text).ids
    wanted = np.log(softmax(own.logits(text)))[range(len(ids) - 1), ids[1:]]
    for cut in range(1, len(text)):  # also after a space, and inside a token
        found = own.score(text[:cut], text[cut:])
        assert len(found.tokens) > 0
        if len(found.tokens) < len(ids):
            np.testing.assert_allclose(
                found.token_log_probs, wanted[-len(found.tokens) :], atol=1e-4
            )
    assert own.score("head ", "ace").tokens == own.score("head", " ace").tokens
    assert own.score("", text).log_prob == pytest.approx(own.score(text).log_prob, abs=1e-4)
    assert own.score("<s>" + text).tokens == own.score(text).tokens
    assert own.score("").log_prob == 0


def test_is_greedy():
    own = model(TRANSFORMER)
    assert [x.is_greedy for x in own.score(["a b c"] * 2, ["c b a", "c a b"])] == [True, False]


@pytest.mark.slow
@pytest.mark.hub
def test_distilgpt2_gives_the_sums_of_transformers(tmp_path):
    require_hub_model("distilbert/distilgpt2", "tokenizer.json")
    import_model("distilbert/distilgpt2", tmp_path)
    own = attnlab.load(tmp_path)
    found = own.score([" Paris", "Q: 2+2?\nA: 4", "<|endoftext|>The mill turns."])
    assert [x.log_prob for x in found] == pytest.approx([-12.649, -38.041, -30.783], abs=2e-3)
    assert own.tokenize("Hello world").ids == [15496, 995]
    assert own.score("hello wor", "ld").tokens == ["\u2581world"]
    assert "duplicate_token" not in own.attention("東京は雨").pattern_scores("decoder")
