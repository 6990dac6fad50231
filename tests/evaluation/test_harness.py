"""`harness` agrees with `score`, with `evaluate` and with lm-eval's own transformers model."""

import dataclasses
import json
import math

import numpy as np
import pytest

import attnlab
from attnlab.batch import UNKNOWN
from attnlab.data.tokenizers import SentencePieceTokenizer, SymbolTokenizer
from attnlab.errors import UserError
from attnlab.pretrained.importing import import_model
from tests.support import (
    IMPORTED,
    LSTM_TEXT,
    ROOT,
    TRANSFORMER,
    TRANSFORMER_TEXT,
    UNPACKED,
    model,
    random_language_model,
    require_hub_model,
    story,
)

pytest.importorskip("lm_eval")
from lm_eval.api.instance import Instance

from attnlab.evaluation.harness import harness_model
from attnlab.evaluation.harness_settings import generation_settings

LLAMA, FORMAT_3 = IMPORTED / "imported_llama", UNPACKED / "workdirs/format_3"
REFERENCE = json.loads((ROOT / "tests/fixtures/harness_reference.json").read_text())


def _ask(subject, kind, *requests):
    instances = [Instance(kind, {}, tuple(args), 0, ("mine", 0, 1)) for args in requests]
    return getattr(harness_model(subject._trained), kind)(instances)


@pytest.fixture
def write_task(tmp_path, monkeypatch):
    """A function that writes a task on rows with a question `q` and an answer `a`."""
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)

    def write(name, kind, pairs, metrics, **more):
        rows = tmp_path / f"{name}.jsonl"
        rows.write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in pairs))
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path)},
            "test_split": "test",
            "output_type": kind,
            "doc_to_text": "{{q}}",
            "doc_to_target": "{{a}}",
            "metric_list": [{"metric": metric} for metric in metrics],
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | more))
        return f"--include_path={tmp_path}"

    return write


@pytest.mark.slow
def test_the_command_asks_all_three_kinds_of_request(cli, write_task):
    llama, prompts = model(LLAMA), ["bad cafe", "head ace bee", "a dab " * 40 + "gag"]
    answers = [llama.generate(prompts[0], max_length=4)[len(prompts[0]) :], " fed", " a"]
    pairs, settings = list(zip(prompts, answers, strict=True)), {"until": ["zzz"], "max_tokens": 4}
    write_task("last", "loglikelihood", pairs, ["perplexity", "acc"])
    write_task("whole", "loglikelihood_rolling", [("", x) for x in prompts], ["bits_per_byte"])
    tasks = write_task(
        "write", "generate_until", pairs, ["exact_match"], generation_kwargs=settings
    )
    flags = "harness", f"--workdir={LLAMA}", tasks
    found = json.loads(cli(*flags, "--json", "--tasks=last,whole,write", "--limit=2").out)
    last, whole = llama.score(prompts[:2], answers[:2]), llama.score(prompts[:2])
    perplexity = math.exp(-np.mean([x.log_prob for x in last]))
    assert found["last"]["perplexity"] == pytest.approx(perplexity, rel=1e-3)
    assert found["last"]["acc"] == np.mean([x.is_greedy for x in last])
    bits_per_byte = -sum(x.log_prob for x in whole) / math.log(2) / len("".join(prompts[:2]))
    assert found["whole"]["bits_per_byte"] == pytest.approx(bits_per_byte, rel=1e-4)
    assert found["write"]["exact_match"] == 0.5
    header, row, _ = cli(*flags, "--tasks=last").lines
    assert header.split()[-4:] == ["shots", "window", "cut", "requests"]
    assert row.split()[-3:] == ["0", str(llama.config.data.window), "1"]
    assert "Did you mean" in cli(*flags, "--tasks=lambada_opnai").refusal


def test_solved_examples_are_read_whole_or_their_loss_is_refused(cli, write_task):
    pairs = [(f"The {animal}", " barks.") for animal in ["cat", "dog", "cow", "owl"] * 2]
    tasks = write_task("sounds", "loglikelihood", pairs, ["perplexity"], target_delimiter="")

    def harness(workdir, shots, *more):
        flags = f"--workdir={workdir}", tasks, "--tasks=sounds", f"--num_fewshot={shots}"
        return cli("harness", *flags, "--json", "--config.data.window=16", *more)

    with_cache, with_fixed_state = FORMAT_3 / "forgetting", FORMAT_3 / "gated_delta_head"
    assert "window of 16 tokens" in harness(with_cache, 5).refusal
    cut = json.loads(harness(with_cache, 5, "--truncate_prompt").out)["sounds"]
    assert (cut["shots"], cut["window"], cut["cut_requests"]) == (5, 16, 8)
    whole = json.loads(harness(with_fixed_state, 5).out)["sounds"]
    assert (whole["shots"], whole["window"], whole["cut_requests"]) == (5, None, 0)


def test_a_fixed_state_reads_the_whole_prompt_in_each_kind_of_request():
    subject = random_language_model(model__decoder__mixers="gated_delta", data__window=8)
    prompt = "ab ba bb aa b" * 3
    ((log_prob, _),) = _ask(subject, "loglikelihood", (prompt, " ab"))
    assert log_prob == pytest.approx(subject.score(prompt, " ab").log_prob, abs=1e-4)
    assert log_prob != pytest.approx(subject.score(prompt[-6:], " ab").log_prob, abs=1e-2)
    (whole,) = _ask(subject, "loglikelihood_rolling", [prompt])
    assert whole == pytest.approx(subject.score(prompt).log_prob, abs=1e-3)
    (answer,) = _ask(subject, "generate_until", (prompt, {"max_gen_toks": 6}))
    assert prompt + answer == subject.generate(prompt, max_length=6)


def _with_tokenizer(kind):
    texts = story(20)
    if kind == "sentencepiece":
        return random_language_model(SentencePieceTokenizer.train(texts, 40, verbatim=True))
    return random_language_model(SymbolTokenizer.train(kind, texts, 40, verbatim=True))


@pytest.mark.parametrize(
    "source",
    [
        *("whitespace", "character", "sentencepiece"),
        *(LSTM_TEXT, TRANSFORMER_TEXT, FORMAT_3 / "gated_delta_channel"),
        *(IMPORTED / "imported_gpt2", LLAMA),
    ],
    ids=lambda source: getattr(source, "name", source),
)
def test_harness_score_and_evaluate_agree_on_a_language_model(source, tmp_path):
    subject = _with_tokenizer(source) if isinstance(source, str) else model(source)
    is_import = "imported" in str(source)
    known, with_unknown = ("bad cafe\n", "") if is_import else ("The cat\n", "The zqz cat\n")
    for text in filter(None, (known, with_unknown)):
        (corpus := tmp_path / "text.txt").write_text(text)
        evaluated, scored = subject.evaluate(corpus), subject.score(text)
        (whole,) = _ask(subject, "loglikelihood_rolling", [text])
        assert -whole / math.log(2) / len(text) == pytest.approx(
            evaluated["bits_per_byte"], rel=1e-4
        )
        assert -np.mean(scored.token_log_probs) == pytest.approx(evaluated["loss"], rel=1e-4)
        # `score` gives the probability of the tokens, and the other two also spell <unk>.
        spelling = scored.log_prob - whole
        assert (spelling > 1e-3) == (evaluated["unknown_tokens"] > 0) and spelling > -1e-3
        ((log_prob, is_greedy),) = _ask(subject, "loglikelihood", (text[:3], text[3:]))
        continued = subject.score(text[:3], text[3:])
        assert log_prob == pytest.approx(continued.log_prob - spelling, abs=1e-3)
        assert is_greedy == continued.is_greedy


def test_an_unknown_word_never_matches():
    subject = _with_tokenizer("whitespace")
    table = np.zeros(subject.params["target_table"].shape)
    table[UNKNOWN] = 1
    norm = "decoder.stack.final_norm"
    constant = {f"{norm}.scale": np.zeros(8), f"{norm}.bias": np.ones(8), "target_table": table}
    subject = subject.with_params(constant)
    assert subject.logits("The cat")[-1].argmax() == UNKNOWN
    assert not _ask(subject, "loglikelihood", ("The cat", " zzzqqq"))[0][1]
    assert not subject.score("The cat", " zzzqqq").is_greedy


@pytest.mark.parametrize("workdir", [TRANSFORMER, IMPORTED / "decoder_only"], ids=lambda x: x.name)
def test_a_continuation_after_a_source_need_not_be_a_whole_target(workdir):
    subject = model(workdir)
    start, wrong = _ask(subject, "loglikelihood", ("a b c d ", " d c"), ("a b c d", "d c a b"))
    whole = subject.score("a b c d", "d c b a").token_log_probs
    assert start == (pytest.approx(sum(whole[:2]), abs=1e-4), True)
    assert wrong[0] < start[0] and not wrong[1]
    assert _ask(subject, "generate_until", ("a b c d", {"until": [" b"]})) == ["d c"]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        *(
            ({key: 1}, {"max_length": 1})
            for key in ("max_tokens", "max_new_tokens", "max_gen_toks")
        ),
        ({"max_completion_tokens": 2, "min_new_tokens": 2}, {"max_length": 2, "min_length": 2}),
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram": 2}),
        ({"num_beams": 3}, {"beam_size": 3}),
        ({"do_sample": True, "temperature": 0}, {}),
        ({"do_sample": False, "temperature": 0.7, "top_p": 0.5}, {}),
        ({"repetition_penalty": 1.0, "use_cache": True, "top_k": None}, {}),
        ({"do_sample": True}, {"sample": True}),
        (
            {"temperature": 0.7, "top_k": -1, "top_p": 0.5, "seed": 3},
            {"sample": True, "temperature": 0.7, "top_p": 0.5, "seed": 3},
        ),
    ],
    ids=str,
)
def test_a_generation_setting_is_honoured(given, wanted):
    greedy = generation_settings("mine", {}).options
    assert (greedy.width, greedy.sample, greedy.max_length) == (1, False, 256)
    assert generation_settings("mine", given).options == dataclasses.replace(greedy, **wanted)


@pytest.mark.parametrize(
    "key", ["repetition_penalty", "max_length", "length_penalty", "min_p", "not_yet_invented"]
)
def test_any_other_generation_setting_is_refused_by_name(key):
    with pytest.raises(UserError, match=f"mine has {key}: 2 "):
        _ask(model(LLAMA), "generate_until", ("a", {key: 2}))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", REFERENCE["answers"])
def test_the_answers_are_those_of_lm_evals_transformers_model(name, tmp_path, optimised):
    require_hub_model(name, "tokenizer.json")
    import_model(name, tmp_path)
    subject, requests, wanted = attnlab.load(tmp_path), REFERENCE["requests"], REFERENCE["answers"]
    assert _ask(subject, "loglikelihood", *requests["loglikelihood"]) == [
        (pytest.approx(log_prob, abs=2e-3), is_greedy)
        for log_prob, is_greedy in wanted[name]["loglikelihood"]
    ]
    answers = _ask(subject, "generate_until", *requests["generate_until"])
    assert answers == wanted[name]["generate_until"]


def test_without_lm_eval_the_command_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert '".[harness]"' in cli("harness", f"--workdir={LLAMA}", "--tasks=a").refusal
