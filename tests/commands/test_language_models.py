import json
import math

import numpy as np
import pytest

import attnlab
from attnlab.data.spelling import spelling_bits
from attnlab.data.tokenizers import SymbolTokenizer
from tests.support import LSTM_TEXT, TRANSFORMER, TRANSFORMER_TEXT, model, story

BOTH = pytest.mark.parametrize("workdir", [LSTM_TEXT, TRANSFORMER_TEXT], ids=lambda w: w.name)


@BOTH
def test_generate(cli, workdir):
    flags = "generate", f"--workdir={workdir}", "--prompt=The dog barks. The owl"
    (record,) = map(json.loads, cli(*flags, "--format=jsonl").lines)
    assert record["text"].startswith("The dog barks. The owl hoots.")
    assert len(record["tokens"]) == 100
    assert cli(*flags).out == record["text"] + "\n"
    assert model(workdir).generate("The dog barks. The owl") == record["text"]

    word, probability = cli(*flags, "--next_words=3").lines[0].split("\t")
    assert word == "hoots"
    assert 0.8 < float(probability) <= 1
    animals = dict(model(workdir).next_words("The dog barks. The", 4))
    assert animals == pytest.approx(dict.fromkeys(["cat", "dog", "cow", "owl"], 0.25), abs=0.1)


def test_a_limit_of_no_tokens_is_refused(cli):
    assert "max_length=0" in cli("generate", f"--workdir={LSTM_TEXT}", "--max_length=0").refusal
    with pytest.raises(ValueError, match="max_length=0"):
        model(LSTM_TEXT).generate("a", max_length=0)


def test_samples_follow_their_seed():
    one, again, other = (model(LSTM_TEXT).generate("", sample=True, seed=n) for n in (1, 1, 2))
    assert one == again != other
    assert len(set(model(LSTM_TEXT).generate([""] * 3, sample=True, seed=1))) == 3


def test_when_every_token_would_repeat_the_paragraph_ends():
    text = model(TRANSFORMER_TEXT).generate("The", no_repeat_ngram=1, beam_size=3, max_length=40)
    assert len(text) == 43
    assert len(set(text.replace("\n", ""))) == len(text.replace("\n", ""))


def _evaluate(cli, workdir, path, text):
    path.write_text(text, "utf-8")
    return json.loads(cli("evaluate", f"--workdir={workdir}", f"--corpus={path}", "--json").out)


@BOTH
def test_bits_per_character_are_the_scored_bits_over_all_characters(cli, tmp_path, workdir):
    line = max(story(5, seed=1), key=len)
    scores, scored = _evaluate(cli, workdir, tmp_path / "a.txt", line), model(workdir).score(line)
    bits = -scored.log_prob / math.log(2)
    assert scores["bits_per_character"] == pytest.approx(bits / (len(line) + 1), rel=1e-4)
    assert scores["perplexity"] == pytest.approx(2 ** (bits / len(scored.tokens)), rel=1e-4)
    assert 0.1 < scores["bits_per_character"] < 0.3  # 2 bits choose each sentence of 15 characters
    (row,) = cli("score", f"--workdir={workdir}", f"--corpus={tmp_path / 'a.txt'}").lines
    assert float(row.split()[0]) == pytest.approx(scored.log_prob, abs=1e-3)


def test_unseen_characters_are_paid_for(cli, tmp_path):
    line = "The 猫 purrs."
    scores = _evaluate(cli, TRANSFORMER_TEXT, tmp_path / "a.txt", line)
    of_tokens = -model(TRANSFORMER_TEXT).score(line).log_prob / math.log(2)
    assert scores["unknown_tokens"] == 1
    assert scores["bits_per_character"] * (len(line) + 1) - of_tokens > 24


def test_spellings_share_at_most_all_probability():
    tokenizer = SymbolTokenizer("whitespace", ["a", "b"] * 500)
    total = sum(2 ** -spelling_bits([["a"], ["b"], ["ab"], ["c"], ["é"]], tokenizer))
    assert 0.9 < total <= 1


def test_inspect(cli, tmp_path):
    outputs = [f"--output={tmp_path / name}" for name in ("a.npz", "a.svg", "a.html")]
    outcome = cli(
        "inspect", f"--workdir={TRANSFORMER_TEXT}", "--entropy", *outputs, stdin="The cat"
    )
    assert len(outcome.lines) == 1 + 2 * 4
    weights = np.load(tmp_path / "a.npz")["decoder_0"]
    assert weights.shape == (2, 4, 8, 8)
    np.testing.assert_allclose(np.tril(weights).sum(axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose(
        model(TRANSFORMER_TEXT).attention("The cat").weights["decoder"], weights
    )


@pytest.mark.parametrize(
    ("command", "workdir", "flag", "advice"),
    [
        ("translate", LSTM_TEXT, "--beam_size=1", "Use generate"),
        ("generate", TRANSFORMER, "--prompt=a", "use translate"),
        ("generate", LSTM_TEXT, "--prompt=\udce9", "not utf-8"),
        ("generate", LSTM_TEXT, f"--workdir={TRANSFORMER}", "cannot be ensembled"),
        ("inspect", LSTM_TEXT, "--entropy", "lstm decoder has no attention"),
        ("inspect", TRANSFORMER_TEXT, "--alignments", "no cross attention"),
    ],
    ids=lambda value: str(value)[-12:].encode("ascii", "replace").decode(),
)
def test_the_wrong_kind_of_model_or_text(cli, command, workdir, flag, advice):
    assert advice in cli(command, f"--workdir={workdir}", flag, stdin="The\n").refusal


def test_the_api_names_the_right_method():
    with pytest.raises(attnlab.UserError, match="Use generate"):
        model(LSTM_TEXT).translate("The")
