import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import attnlab
from attnlab.pretrained.importing import import_model
from attnlab.search.options import search_options
from tests.support import ROOT, stored_params, tiny_config

TINY = ROOT / "tests/fixtures/tiny_language_models"
REFERENCE = json.loads((ROOT / "tests/fixtures/transformers_reference.json").read_text())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    import_model(str(TINY / "llama"), workdir := tmp_path_factory.mktemp("llama"))
    return workdir


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "gpt_neox", "mamba2", "qwen3_5_text", "mistral", "qwen2", "qwen3"]
)
def test_log_probabilities_and_greedy_output_equal_those_of_transformers(tmp_path, name):
    import_model(str(TINY / name), tmp_path)
    model, expected = attnlab.load(tmp_path), np.load(TINY / name / "expected.npz")
    prompts = expected["prompts"].tolist()
    np.testing.assert_allclose(
        model.score(prompts[-1] + "\n").token_log_probs, expected["log_probs"], atol=2e-4
    )
    tokenizer = model._trained.vocabulary.target
    found = model._trained.generations(prompts, search_options(max_length=12))
    for index, (best,) in enumerate(found):
        ids = [tokenizer._ours[token] for token in expected[f"greedy_{index}"].tolist()]
        assert best.tokens == tokenizer.pieces(ids)
        assert best.text == prompts[index] + tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, "activation_function='mish'"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "SequenceClassification"),
        ("gpt2", {"n_layer": 1}, "h.1."),
        ("gpt2", {"vocab_size": 40}, "vocab_size"),
        ("gpt2", {"vocab_size": 10**9}, "model.safetensors has the shape (48, 16)"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("llama", {"eos_token_id": [5, 48]}, "eos_token_id"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 8}}, "rope_scaling"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "truncate": False}}, "truncate"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"model_type": "gemma"}, "gemma"),
        ("llama", {"mlp_bias": False}, "down_proj.bias"),
        ("llama", {"attention_bias": True}, "lacks the tensor"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("gpt_neox", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("gpt_neox", {"num_attention_heads": 5}, "heads"),
        ("mamba2", {"use_bias": True}, "use_bias"),
        ("mamba2", {"time_step_limit": [0.01, 5]}, "time_step_limit"),
        ("mamba2", {"num_heads": 3}, "num_heads"),
        ("mamba2", {"state_size": 3}, "shape"),
        ("qwen3_5_text", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("qwen3_5_text", {"num_experts": 8}, "num_experts"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(cli, tmp_path, name, change, named):
    folder = shutil.copytree(TINY / name, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    assert named in cli("import", f"--model={folder}", f"--workdir={tmp_path}/run").refusal
    assert not (tmp_path / "run").exists()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2", "gpt_neox"])
def test_heads_patching_and_the_logit_lens_work_on_an_import(tmp_path, name):
    import_model(str(TINY / name), tmp_path)
    model, clean, corrupt = attnlab.load(tmp_path), "hgfhgfh", "gfhgfhg"
    assert len(model.tokenize(clean).ids) == len(model.tokenize(corrupt).ids)
    heads = [record["head"] for record in model.heads()]
    assert all(np.isfinite(record["entropy"]) for record in model.heads())
    np.testing.assert_allclose(model.logit_lens(clean)[-1], model.logits(clean), atol=1e-4)

    # With all of a layer's heads patched in, its mixer writes what it wrote for the other text.
    layer = [head for head in heads if head.startswith("decoder:0.")]
    patched = model.intervene(patch=model.activations(clean, layer))
    got, wanted, usual = (
        x.activations(text, "decoder:0.mixer")["decoder:0.mixer"]
        for x, text in ((patched, corrupt), (model, clean), (model, corrupt))
    )
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert not np.allclose(usual, wanted, atol=1e-2)


def _changed(name, folder, file="config.json", **change):
    folder = shutil.copytree(TINY / name, folder)
    content = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(content | change))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(REFERENCE["variations"])))
def test_variations_of_a_config_are_read_as_transformers_reads_them(tmp_path, number):
    name, change, wanted = REFERENCE["variations"][number]
    import_model(str(_changed(name, tmp_path / "model", **change)), tmp_path / "run")
    found = attnlab.load(tmp_path / "run").score("head ace bee fed a dab gag").token_log_probs
    np.testing.assert_allclose(found[: len(wanted)], wanted, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_generation_stops_at_every_end_token(tmp_path, file):
    written = np.load(TINY / "llama/expected.npz")["greedy_0"].tolist()
    folder = _changed("llama", tmp_path / "model", file, eos_token_id=[5, written[2]])
    import_model(str(folder), tmp_path / "run")
    ((best,),) = attnlab.load(tmp_path / "run")._trained.generations(["a"], search_options())
    assert len(best.tokens) == written.index(written[2]) + 1


def test_damaged_files_are_named(cli, tmp_path):
    def refusal(folder):
        return cli("import", f"--model={folder}", f"--workdir={tmp_path}/run").refusal

    folder = _changed("llama", tmp_path / "a", "model.safetensors.index.json", weight_map=["a"])
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][3] = np.nan
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert "model.safetensors of" in refusal(folder) and "NaN" in refusal(folder)
    (folder / "model.safetensors").unlink()
    assert "model.safetensors.index.json" in refusal(folder)
    described = json.loads((TINY / "llama/tokenizer.json").read_text())["model"]
    described["vocab"]["a"] = 10**9
    folder = _changed("llama", tmp_path / "b", "tokenizer.json", model=described)
    assert "tokenizer.json of" in refusal(folder)


def test_integer_weights_and_a_damaged_tokenizer_are_refused(cli, tmp_path):
    folder = shutil.copytree(TINY / "llama", tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].astype(np.int8)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    flags = f"--model={folder}", f"--workdir={tmp_path}/run"
    assert "quantised" in cli("import", *flags).refusal
    (folder / "tokenizer.json").write_text("{}")
    assert "Cannot read tokenizer.json" in cli("import", *flags).refusal


def test_overrides_run_the_weights_under_other_settings(llama):
    text, window = "head ace bee fed a dab gag", {"model.window.size": 4}
    whole = attnlab.load(llama).score(text).token_log_probs
    with pytest.raises(attnlab.UserError, match=r"no effect.*model\.decoder\.mixers=window"):
        attnlab.load(llama, overrides=window)
    narrow = attnlab.load(llama, overrides=window | {"model.decoder.mixers": "window"})
    same = np.isclose(narrow.score(text).token_log_probs, whole, atol=1e-5)
    assert same.tolist() == [True] * 4 + [False] * (len(whole) - 4)
    with pytest.raises(attnlab.UserError, match=r"layers\.\{0-1\}\.self_attention\.sink"):
        attnlab.load(llama, overrides={"model.attention.sink": True})
    with pytest.raises(attnlab.UserError, match="cannot change for a trained"):
        attnlab.load(llama, overrides={"data.vocab_size": 50})


@pytest.mark.slow
def test_a_new_part_is_trained_beside_frozen_weights(llama, tmp_path):
    (text := tmp_path / "text.txt").write_text("bad cafe.\n\n" * 200)
    config = tiny_config(
        text,
        data__window=16,
        model__attention__sink=True,
        train__init_from=llama,
        train__freeze="*,-*.sink,-*.1.*.query.*",
        train__steps=2,
    )
    attnlab.train(config, tmp_path / "run")
    old, new = stored_params(llama), stored_params(tmp_path / "run", 2)
    changed = {name for name in new if not np.array_equal(new[name], old.get(name, np.zeros(4)))}
    own = "0.self_attention.sink", "1.self_attention.sink"
    own += ("1.self_attention.query.kernel",)
    assert changed == {f"decoder.stack.layers.{name}" for name in own}
    config.train.freeze = "encoder.*"
    with pytest.raises(attnlab.UserError, match="no parameter's name matches"):
        attnlab.train(config, tmp_path / "other")


def test_the_module_holds_the_parameters(llama):
    model = attnlab.load(llama)
    assert model.params.keys() == stored_params(llama).keys()
    kernel = model.module.decoder.stack.layers[1].self_attention.key.kernel[...]
    assert jax.numpy.array_equal(
        kernel, model.params["decoder.stack.layers.1.self_attention.key.kernel"]
    )


def test_prompts_from_a_file_and_streaming_on_a_terminal(cli, llama, tmp_path, monkeypatch):
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfa bad\r\nfed\r\n")
    flags = f"--workdir={llama}", f"--input={tmp_path}/prompts.txt", "--max_length=6"
    records = list(map(json.loads, cli("generate", *flags, "--format=jsonl").lines))
    assert [(one["line"], one["prompt"]) for one in records] == [(1, "a bad"), (2, "fed")]
    piped = cli("generate", *flags).out
    assert piped == "\n\n".join(one["text"] for one in records) + "\n"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert cli("generate", *flags).out == piped
    seen = []
    attnlab.load(llama)._trained.generations(
        ["fed"], search_options(max_length=6), 1, False, seen.append
    )
    assert len(seen) == len(records[1]["tokens"])
    assert seen[-1] == records[1]["text"]
