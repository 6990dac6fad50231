import numpy as np
import pytest

import attnlab
from attnlab.data.builtin import built_in_pairs
from attnlab.errors import UserError

SETTINGS = {
    "data.train": "parity/12:train",
    "model.features": 16,
    "model.decoder.layers": 1,
    "train.steps": 150,
    "train.batch_tokens": 260,
    "train.buckets": 1,
    "train.learning_rate": 0.03,
    "train.eval_every": 150,
}


def _examples(corpus):
    return [[side.split() for side in pair] for pair in built_in_pairs(corpus, "dev")[:100]]


@pytest.mark.slow
def test_each_task_follows_its_rule():
    for bits, labels in _examples("parity/1-9"):
        assert labels == [("even", "odd")[bits[: at + 1].count("1") % 2] for at in range(len(bits))]
    for line, labels in _examples("selective_copy/1-9"):
        marker = line.index(">")
        assert labels == ["-"] * (marker + 1) + [x for x in line[:marker] if x != "."]
    for line, labels in _examples("fuzzy_recall"):
        half = len(line) // 2
        assert sorted(line[:half]) == sorted(line[half:])
        wanted = [x if at >= half and x[0] == "v" else "-" for at, x in enumerate(line)]
        assert labels == [*wanted[1:], "-"]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("parity")
    own = SETTINGS | {"model.decoder.kind": "gru"}
    results = attnlab.train(attnlab.load_config("transformer", own), workdir)
    return attnlab.load(workdir), results


def test_a_recurrent_model_learns_parity_and_labels_longer_lines(tagger):
    model, results = tagger
    assert results["accuracy"] > 99
    assert (
        model.translate("1 0 1 1 0 " * 4).split()
        == ("odd odd even odd odd even even odd even even " * 2).split()
    )


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["attention", "gated_delta"])
def test_a_label_is_never_read_and_no_later_token(tmp_path, mixer):
    own = {k: v for k, v in SETTINGS.items() if k != "train.buckets"}
    own |= {"model.decoder.mixers": mixer, "train.steps": 2, "train.test_items": 8}
    attnlab.train(attnlab.load_config("transformer_lm", own), tmp_path)
    model = attnlab.load(tmp_path)
    logits = model.logits("1 0 1 1")
    np.testing.assert_array_equal(model.logits("1 0 1 1", "even odd odd even"), logits)
    changed = model.logits("1 0 0 1")
    np.testing.assert_allclose(changed[:2], logits[:2], atol=1e-6)
    assert np.abs(changed[2] - logits[2]).max() > 1e-4
    queries, keys = model.attention("1 0 1", "odd odd even").labels("decoder")
    assert (queries[:3], keys[:3]) == (["1", "0", "1"], ["1", "0", "1"])
    assert len(model.heads()) == 4


def test_mistakes(tagger, cli, tmp_path, own_registries):
    with pytest.raises(UserError, match="3 tokens and 2 labels"):
        tagger[0].score("1 0 1", "odd odd")
    with pytest.raises(UserError, match="likeliest label"):
        tagger[0].translate("1 0 1", temperature=2)
    train = "train", "--config=transformer", f"--workdir={tmp_path}"
    for corpus, flag in {"parity": "encoder.kind=lstm", "copy": "labels=True"}.items():
        refusal = cli(
            *train, f"--config.data.train={corpus}:train", f"--config.model.{flag}"
        ).refusal
        assert "cannot take effect" in refusal

    @attnlab.register_task("uneven")
    class Uneven(attnlab.Task):
        labels = True

        def example(self, random, size):
            return "a b", "x"

    assert "one label for each" in cli(*train, "--config.data.train=uneven:train").refusal
