import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece

import attnlab
from tests.support import ROOT, batch_of, require_hub_model, tiny_config, write_reversals

TINY_T5 = ROOT / "tests/fixtures/tiny_t5"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY_T5 / "gated", tmp_path / "model")


@pytest.fixture
def bring(cli, tmp_path):
    return lambda model: cli("import", f"--model={model}", f"--workdir={tmp_path}/run")


def _assert_logits(workdir, folder, close):
    expected, run = np.load(folder / "expected.npz"), attnlab.load(workdir)._trained.compiled
    batch = batch_of([(expected["source"], expected["target"])], width=40)
    logits = jax.jit(lambda params: run.graphs[0].bind(params)(batch))(run.params[0])
    np.testing.assert_allclose(logits[0], expected["logits"], atol=close)


@pytest.mark.parametrize("name", ["tied", "gated"])
def test_logits_equal_those_of_transformers(bring, tmp_path, name):
    assert bring(TINY_T5 / name).status == 0
    _assert_logits(tmp_path / "run", TINY_T5 / name, 1e-4)
    assert "already holds a model" in bring(TINY_T5 / name).refusal


def test_shards_in_bfloat16_and_a_tokenizer_in_json(bring, folder, tmp_path):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for part in set(places.values()):
        own = {n: x.astype(ml_dtypes.bfloat16) for n, x in tensors.items() if places[n] == part}
        safetensors.numpy.save_file(own, folder / part)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
    vocab = [[pieces.id_to_piece(i), pieces.get_score(i)] for i in range(32)] + [
        ["<extra_id_0>", 0]
    ]
    added = [{"id": i, "content": vocab[i][0], "special": True} for i in (0, 1, 2, 32)]
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": vocab}, "added_tokens": added})
    )
    for name in ("model.safetensors", "spiece.model"):
        (folder / name).unlink()

    assert bring(folder).status == 0
    _assert_logits(tmp_path / "run", folder, 0.1)
    tokenizer = attnlab.load(tmp_path / "run")._trained.vocabulary.target
    assert tokenizer.encode("abc de hg")[:-1] == pieces.encode("abc de hg")
    ids = [32, *tokenizer.encode("abc de")[:-1], 39]
    assert tokenizer.encode("<extra_id_0> abc de<extra_id_93>")[:-1] == ids
    assert tokenizer.decode(ids) == "<extra_id_0> abc de <extra_id_93>"


@pytest.mark.slow
def test_the_other_commands_work_on_it(cli, bring, tmp_path):
    bring(TINY_T5 / "tied")
    workdir, corpus = f"--workdir={tmp_path}/run", write_reversals(tmp_path / "a.tsv", 20)
    assert len(cli("score", workdir, f"--corpus={corpus}").lines) == 20
    assert len(cli("inspect", workdir, "--entropy", "--max_length=5", stdin="abc\n").lines) == 13
    assert "no test set" in cli("evaluate", workdir).refusal
    config = tiny_config(corpus, train__init_from=tmp_path / "run", train__steps=2)
    assert attnlab.train(config, tmp_path / "tuned")["step"] == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "umt5"}, "model_type='umt5'"),
        ({"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ({"feed_forward_proj": "gated-tanh"}, "gated-tanh"),
        ({"tokenizer_class": "ByT5Tokenizer"}, "ByT5Tokenizer"),
        ({"num_layers": 1}, "encoder.block.1"),
        ({"num_layers": 3}, "encoder.block.2"),
        ({"d_ff": 21}, "shape"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(bring, folder, tmp_path, change, named):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    assert named in bring(folder).refusal
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["config.json", "spiece.model", "model.safetensors"])
def test_damaged_and_missing_files(bring, folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert str(folder) in bring(folder).refusal
    (folder / name).unlink()
    assert name in bring(folder).refusal


@pytest.mark.slow
@pytest.mark.hub
def test_t5_small_from_the_hub(cli, bring, tmp_path):
    require_hub_model("google-t5/t5-small", "spiece.model", "tokenizer.json")
    assert bring("google-t5/t5-small").status == 0
    source = "translate English to German: The house is wonderful.\n"
    assert cli("translate", f"--workdir={tmp_path}/run", stdin=source).lines == [
        "Das Haus ist wunderbar."
    ]
    gaps = "The <extra_id_0> walks in <extra_id_1> park"
    assert cli("translate", f"--workdir={tmp_path}/run", stdin=gaps).lines == [
        "<extra_id_0> park offers <extra_id_1> the <extra_id_2> park."
    ]
