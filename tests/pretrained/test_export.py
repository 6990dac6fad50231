"""Importing a model, fine-tuning it, and getting it out again."""

import errno
import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

import attnlab
from attnlab.pretrained.importing import import_model
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import files_under, locate
from attnlab.training.run import training
from tests.pretrained.folders import FOLDERS, changed_copy, read_json
from tests.support import (
    IMPORTED,
    LSTM_TEXT,
    TRANSFORMER,
    stored_params,
    tiny_config,
    write_reversals,
)

LLAMA = IMPORTED / "imported_llama"
ONLY_IMPORTED = "gpt_neox", "mamba2", "qwen3_5_text"
EXPORTED = {name: folder for name, folder in FOLDERS.items() if name not in ONLY_IMPORTED}
TOKENIZER_CONFIG = {"padding_side": "left", "chat_template": "{{ messages }}"}
GENERATION_CONFIG = {"do_sample": True, "temperature": 0.6}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("folder", EXPORTED.values(), ids=EXPORTED)
def test_an_export_has_the_tensors_that_transformers_wrote(cli, tmp_path, folder):
    import_model(str(folder), tmp_path / "run")
    flags = "export", f"--workdir={tmp_path / 'run'}", f"--output={tmp_path / 'out'}"
    assert cli(*flags).status == 0
    ours, theirs = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path / "out", folder)
    )
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name])
    ours, theirs = (json.loads((x / "config.json").read_text()) for x in (tmp_path / "out", folder))
    assert ours["model_type"] == theirs["model_type"]
    import_model(str(tmp_path / "out"), tmp_path / "again")
    first, again = (attnlab.load(tmp_path / name) for name in ("run", "again"))
    np.testing.assert_array_equal(first.logits("bad cafe"), again.logits("bad cafe"))
    assert "no empty folder" in cli(*flags).refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workdir", "flags", "reason"),
    [
        (LLAMA, ["--config.model.attention.soft_cap=5"], "soft_cap=5"),
        (LLAMA, ["--config.model.attention.cache_budget=9"], "cache_budget=9"),
        (LLAMA, ["--config.model.transformer.positions=alibi"], "positions=alibi"),
        (IMPORTED / "half_fine_tune", [], "sink=True"),
        (TRANSFORMER, [], "no t5"),
        (LSTM_TEXT, [], "was imported"),
    ],
)
def test_a_model_that_does_not_fit_is_not_exported(cli, tmp_path, workdir, flags, reason):
    assert (
        reason
        in cli("export", f"--workdir={workdir}", f"--output={tmp_path / 'a'}", *flags).refusal
    )
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("name", ONLY_IMPORTED)
def test_a_family_that_is_only_imported_is_refused_by_name(cli, tmp_path, name):
    import_model(str(FOLDERS[name]), tmp_path / "run")
    flags = f"--workdir={tmp_path / 'run'}", f"--output={tmp_path / 'out'}"
    assert name in cli("export", *flags).refusal
    assert not (tmp_path / "out").exists()


def _fine_tune(parent, workdir, **values):
    """Two steps, on pairs for a T5 and else on text in short windows."""
    if "t5" in parent.name:
        corpus = write_reversals(workdir.with_suffix(".tsv"), 20)
    else:
        (corpus := workdir.with_suffix(".txt")).write_text("bad cafe head ace bee\n" * 40)
        values = {"data__window": 8} | values
    values |= {"train__steps": 2, "train__learning_rate": 0.01, "train__dev_items": 2}
    config = tiny_config(corpus, train__init_from=parent, **values)
    with training(config, Workdir(workdir)):
        pass


def _export(cli, workdir, *flags):
    output = workdir.with_name(f"{workdir.name}-exported")
    outcome = cli("export", f"--workdir={workdir}", f"--output={output}", *flags)
    assert outcome.status == 0, outcome.err
    return output


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTED)
def test_all_that_fine_tuning_did_not_change_is_the_parents(cli, tmp_path, name):
    padding = {"pad_token": "<pad>" if "t5" in name else "<a>"}
    config = {"pad_token_id": 0} | ({"attention_dropout": 0.2} if name == "llama" else {})
    original = changed_copy(
        name,
        tmp_path / "original",
        config=config,
        tokenizer_config=TOKENIZER_CONFIG | padding,
        generation_config=GENERATION_CONFIG,
    )
    (original / "chat_template.jinja").write_text("{{ bos_token }}")
    import_model(str(original), parent := tmp_path / name)
    _fine_tune(parent, tmp_path / "tuned")
    shutil.rmtree(parent)
    exported = _export(cli, tmp_path / "tuned", "--checkpoint=last")

    names = {path.name for path in original.iterdir()} - {"expected.npz"}
    assert {path.name for path in exported.iterdir()} == names
    for file in names - {"model.safetensors"}:
        read = read_json if file.endswith(".json") else pathlib.Path.read_bytes
        assert read(exported / file) == read(original / file), file
    import_model(str(exported), tmp_path / "again")
    first, tuned, again = (
        stored_params(tmp_path / run, step)
        for run, step in (("tuned", 0), ("tuned", 2), ("again", 0))
    )
    for key in tuned:
        rows = slice(3, None) if key.endswith("_table") else slice(None)  # two rows are unused
        np.testing.assert_array_equal(again[key][rows], tuned[key][rows])
    assert not np.array_equal(tuned["target_table"], first["target_table"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values", "changed_keys"),
    [
        (
            "gpt2",
            {"model__tie_output": False, "model__dropout": 0.0},
            {"tie_word_embeddings": False, "resid_pdrop": 0, "embd_pdrop": 0},
        ),
        ("llama", {"data__window": 80}, {"max_position_embeddings": 80}),
        ("llama", {"model__transformer__rotary_base": 90.0}, {"rope_theta": 90}),
        ("mistral", {"model__window__size": 3}, {"sliding_window": 3}),
        ("tied_t5", {"model__tie_output": False}, {"tie_word_embeddings": False}),
    ],
)
def test_what_fine_tuning_changed_is_exported(cli, tmp_path, name, values, changed_keys):
    import_model(str(FOLDERS[name]), parent := tmp_path / name)
    _fine_tune(parent, tmp_path / "tuned", **values)
    exported = _export(cli, tmp_path / "tuned", "--checkpoint=last")
    assert changed_keys.items() <= read_json(exported / "config.json").items()
    import_model(str(exported), tmp_path / "again")
    tuned, again = (attnlab.load(tmp_path / run, checkpoint="last") for run in ("tuned", "again"))
    np.testing.assert_allclose(again.logits("bad cafe"), tuned.logits("bad cafe"), atol=1e-5)


@pytest.mark.slow
def test_a_stored_import_without_its_files_keeps_its_positions(cli, tmp_path):
    _fine_tune(LLAMA, tmp_path / "tuned")
    config = read_json(_export(cli, tmp_path / "tuned") / "config.json")
    assert config["max_position_embeddings"] == Workdir(LLAMA).stored_config()["data"]["window"]


def test_a_saved_model_keeps_the_imported_files(cli, tmp_path):
    original = changed_copy("llama", tmp_path / "original", tokenizer_config=TOKENIZER_CONFIG)
    import_model(str(original), tmp_path / "parent")
    attnlab.load(tmp_path / "parent").save(tmp_path / "saved")
    assert read_json(_export(cli, tmp_path / "saved") / "tokenizer_config.json") == TOKENIZER_CONFIG


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("failing", ["pathlib.Path.write_bytes", "safetensors.numpy.save_file"])
def test_a_full_disk_leaves_nothing_of_an_export(cli, tmp_path, monkeypatch, failing, exists):
    def write_a_part(first, second, *_):
        (first if isinstance(first, pathlib.Path) else second).write_text("a part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    output = tmp_path / "models/exported"
    if exists:
        output.mkdir(parents=True)
    flags, before = ("export", f"--workdir={LLAMA}", f"--output={output}"), {*tmp_path.rglob("*")}
    with monkeypatch.context() as full_disk:
        full_disk.setattr(failing, write_a_part)
        assert f"Cannot write {output}: No space left" in cli(*flags).refusal
    assert {*tmp_path.rglob("*")} == before

    assert cli(*flags).status == 0
    (usual := tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in output.iterdir()} == {usual.stat().st_mode}


def test_an_export_goes_into_a_bucket(cli, bucket):
    flags = "export", f"--workdir={LLAMA}", f"--output={bucket}/exported"
    assert cli(*flags).status == 0
    names = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {*files_under(locate(f"{bucket}/exported"))} == names
    assert "no empty folder" in cli(*flags).refusal
