"""An imported model's numbers are those of transformers and of lm-evaluation-harness."""

import json
import math

import numpy as np
import pytest

import attnlab
from attnlab.pretrained.importing import import_model
from tests.support import IMPORTED, TRANSFORMER, model, require_hub_model, softmax

GPT2, LLAMA = IMPORTED / "imported_gpt2", IMPORTED / "imported_llama"
TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: "{rows}"}}, cache_dir: "{cache}"}}
test_split: test
output_type: {kind}
doc_to_text: "{text}"
doc_to_target: "{target}"
"""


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


def test_the_harness_asks_all_three_kinds_of_request(cli, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)
    own, prompts = model(LLAMA), ["bad cafe", "head ace bee", "a dab " * 40 + "gag"]
    written = [own.generate(x, max_length=4)[len(x) :] for x in prompts[:2]]
    rows = [{"q": q, "a": a} for q, a in zip(prompts, [written[0], " fed", " a"], strict=True)]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {
        "last": ("loglikelihood", "{{q}}", "{{a}}", "perplexity, acc"),
        "whole": ("loglikelihood_rolling", "", "{{q}}", "bits_per_byte"),
        "write": ("generate_until", "{{q}}", "{{a}}", "exact_match"),
    }
    for name, (kind, text, target, metrics) in tasks.items():
        task = TASK.format(
            name=name, rows=file, cache=tmp_path, kind=kind, text=text, target=target
        )
        task += f"metric_list: {json.dumps([{'metric': x} for x in metrics.split(', ')])}\n"
        task += "generation_kwargs: {until: [zzz], max_gen_toks: 4}\n" * (name == "write")
        (tmp_path / f"{name}.yaml").write_text(task)
    flags = "harness", f"--workdir={LLAMA}", f"--include_path={tmp_path}", "--json"
    found = json.loads(cli(*flags, "--tasks=last,whole,write", "--limit=2").out)
    last, whole = own.score(prompts[:2], [written[0], " fed"]), own.score(prompts[:2])
    assert found["last"]["perplexity"] == pytest.approx(
        math.exp(-np.mean([x.log_prob for x in last])), rel=1e-3
    )
    assert found["last"]["acc"] == np.mean([x.is_greedy for x in last])
    bits = -sum(x.log_prob for x in whole) / math.log(2)
    assert found["whole"]["bits_per_byte"] == pytest.approx(
        bits / len("".join(prompts[:2])), rel=1e-4
    )
    assert found["write"]["exact_match"] == 0.5
    assert cli(*flags[:-1], "--tasks=last,whole,write").lines[0].split()[:2] == ["task", "metric"]
    assert "Did you mean" in cli(*flags, "--tasks=lambada_opnai").refusal


def test_without_lm_eval_the_command_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert '".[harness]"' in cli("harness", f"--workdir={LLAMA}", "--tasks=a").refusal
