"""Each key of a model's configs is honoured, known to be harmless, or refused by name."""

import huggingface_hub.errors
import numpy as np
import pytest
import safetensors

import attnlab
from attnlab.pretrained import harmless_keys
from attnlab.pretrained.importing import import_model, read_settings
from attnlab.pretrained.model_files import ModelConfig
from attnlab.runs.workdir import Workdir
from tests.pretrained.folders import FOLDERS, changed_copy, read_json
from tests.support import ROOT, require_hub_model

TOKENIZERS = read_json(ROOT / "tests/fixtures/tokenizer_reference.json")
FILES = "config", "generation_config", "tokenizer_config"


@pytest.fixture
def import_copy(cli, tmp_path):
    def run(name, *flags, **changes):
        folder = tmp_path / "model"
        if not folder.exists():
            changed_copy(name, folder, **changes)
        return cli("import", f"--model={folder}", f"--workdir={tmp_path}/run", *flags)

    return run


@pytest.mark.parametrize("case", TOKENIZERS["cases"])
def test_a_tokenizer_gives_the_ids_of_transformers(tmp_path, case):
    folder = changed_copy(case["model"], tmp_path / "model", tokenizer_config=case["config"])
    if case["is_llama_2"]:
        (folder / "tokenizer.json").write_text(TOKENIZERS["llama_2_tokenizer"])
    import_model(str(folder), tmp_path / "run")
    tokenizer = Workdir(tmp_path / "run").read_vocabulary().target
    public_ids = np.array(tokenizer.public_ids())
    ids = [public_ids[tokenizer.encode_prompt(text)].tolist() for text in TOKENIZERS["texts"]]
    assert ids == case["ids"]


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("name", ["gpt2", "llama", "gated_t5"])
def test_an_unknown_key_is_refused_until_the_user_waives_it(import_copy, tmp_path, name, file):
    refusal = import_copy(name, **{file: {"new_trick": 2}}).refusal
    assert f"{file}.json" in refusal and "new_trick=2" in refusal
    assert not (tmp_path / "run").exists()
    assert import_copy(name, refusal.split()[-1].removesuffix(".")).status == 0


@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [
        ("gpt2", "config", "embd_pdrop", 0.3),
        ("gpt2", "config", "no_repeat_ngram_size", 3),
        ("llama", "config", "rope_scaling", {"rope_type": "linear", "factor": 2, "shift": 1}),
        ("llama", "generation_config", "repetition_penalty", 1.3),
        ("llama", "generation_config", "bad_words_ids", [[7]]),
        ("llama", "tokenizer_config", "split_special_tokens", True),
        ("llama", "tokenizer_config", "tokenizer_class", "CodeLlamaTokenizer"),
        ("llama", "tokenizer_config", "additional_special_tokens", [*"wxyz"]),
        ("llama", "tokenizer_config", "added_tokens_decoder", ["<s>"]),
        ("tied_t5", "generation_config", "decoder_start_token_id", 3),
        ("tied_t5", "tokenizer_config", "eos_token", "<end>"),
        ("tied_t5", "tokenizer_config", "do_lower_case", True),
    ],
)
def test_a_setting_that_attnlab_cannot_follow_is_refused(import_copy, name, file, key, value):
    refusal = import_copy(name, **{file: {key: value}}).refusal
    assert f"{file}.json" in refusal and f"{key}=" in refusal


@pytest.mark.parametrize("rate", [float("nan"), "n/a", 1.5])
def test_a_dropout_rate_that_cannot_work_is_refused(import_copy, rate):
    assert "dropout" in import_copy("llama", config={"attention_dropout": rate}).refusal


def _another(value):
    if isinstance(value, bool):
        return not value
    return value * 2 + 0.05 if isinstance(value, float) else value + 1


@pytest.mark.parametrize("name", FOLDERS)
def test_no_number_or_switch_that_transformers_wrote_is_read_without_effect(name):
    def settings_of(config):
        return read_settings(ModelConfig(name, config), ModelConfig(name, {}))

    config = read_json(FOLDERS[name] / "config.json")
    # The token ids and the vocabulary's size go into the tokenizer.
    exempt = {*harmless_keys.MODEL, "eos_token_id", "vocab_size"}
    if config.get("use_sliding_window") is False:
        exempt |= {"max_window_layers"}
    if "scale_decoder_outputs" in config:  # T5's tables are tied if the weights are the same
        exempt |= {"tie_word_embeddings"}
    exempt |= {"mamba2": harmless_keys.MAMBA2, "gpt_neox": {"is_decoder"}}.get(name, set())
    original, without_effect = settings_of(config), []
    for key, value in config.items():
        if key not in exempt and isinstance(value, int | float):
            try:
                if settings_of(config | {key: _another(value)}) == original:
                    without_effect.append(key)
            except attnlab.UserError:
                continue
    assert not without_effect


def test_a_models_beam_is_the_default_and_a_recipe_for_sampling_is_passed_on(cli, tmp_path):
    beam = {"num_beams": 3, "length_penalty": 0.6}
    import_model(
        str(changed_copy("tied_t5", tmp_path / "a", generation_config=beam)), tmp_path / "b"
    )
    search = attnlab.load(tmp_path / "b").config.search
    assert (search.beam_size, search.alpha) == (3, 0.6)

    recipe = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.1}
    folder = changed_copy("qwen2", tmp_path / "c", generation_config=recipe)
    outcome = cli("import", f"--model={folder}", f"--workdir={tmp_path}/d")
    assert outcome.status == 0
    assert "--temperature=0.7" in outcome.err and "repetition_penalty=1.1" in outcome.err


@pytest.mark.slow
@pytest.mark.hub
def test_distilgpt2_has_the_dropout_and_the_parameters_of_its_files(tmp_path):
    require_hub_model(name := "distilbert/distilgpt2", "tokenizer.json")
    count = import_model(name, tmp_path)
    with safetensors.safe_open(
        huggingface_hub.hf_hub_download(name, "model.safetensors"), "np"
    ) as f:
        names = [name for name in f.keys() if not name.endswith(".attn.bias")]  # noqa: SIM118
        assert count == sum(np.prod(f.get_slice(name).get_shape()) for name in names)
    model = Workdir(tmp_path).stored_config()["model"]
    assert (model["dropout"], model["attention"]["dropout"]) == (0.1, 0.1)


def test_a_tokenizers_config_that_cannot_be_fetched_is_not_taken_for_absent(
    cli, tmp_path, monkeypatch
):
    def download_all_but_it(model, name):
        if not (FOLDERS["llama"] / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("The connection failed.")
        return FOLDERS["llama"] / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_all_but_it)
    outcome = cli("import", "--model=someone/llama", f"--workdir={tmp_path}/run")
    assert "Cannot get tokenizer_config.json" in outcome.refusal
