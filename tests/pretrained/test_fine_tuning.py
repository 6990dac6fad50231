import collections
import json
import shutil

import jax
import numpy as np
import pytest

import attnlab
from attnlab.batch import Batch, fill_rows, text_batch
from attnlab.config.layers import layer
from attnlab.evaluation.metrics import format_score
from attnlab.pretrained.importing import import_model
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import make_mesh
from attnlab.training.configuring import configure, parent_params
from attnlab.training.programs import Programs
from attnlab.training.state import new_state
from tests.pretrained.folders import FOLDERS, changed_copy
from tests.support import ROOT, STORED, TRANSFORMER, settings, stored_params

FIXTURES, IMPORTS = ROOT / "tests/fixtures", STORED.with_name("format_2")
REFERENCE = json.loads((FIXTURES / "transformers_reference.json").read_text())["training"]
STORED_AS = {"gpt2": "gpt2", "llama": "llama", "qwen2": "qwen2", "tied": "t5", "gated": "gated_t5"}
GPT2 = IMPORTS / "imported_gpt2"


def _tuning(parent, preset="language_model", **values):
    own = settings(train__init_from=parent, data__train="book.txt") | settings(**values)
    return attnlab.load_config(preset, own)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_stored", [False, True], ids=["new", "stored"])
@pytest.mark.parametrize("folder", REFERENCE)
def test_an_import_trains_as_it_does_in_transformers(tmp_path, folder, is_stored):
    parent, wanted = IMPORTS / f"imported_{STORED_AS[folder.split('/')[1]]}", REFERENCE[folder]
    if not is_stored:
        import_model(str(FIXTURES / folder), parent := tmp_path)
    is_t5, vocabulary = "t5" in folder, Workdir(parent).read_vocabulary()
    own = {"train__weight_decay": 0.01, "train__learning_rate": 1e-3, "model__dropout": 0}
    own |= {"train__schedule": "constant", "train__warmup_steps": 0}
    own |= {"model__attention__dropout": 0}
    config = configure(_tuning(parent, data__train="a.tsv" if is_t5 else "a.txt", **own))
    programs = Programs(config, vocabulary.sizes)
    programs.mesh = mesh = make_mesh(jax.devices()[:1])
    assert programs.graph.parameter_count == wanted["parameters"]

    optimizer, step, losses = programs.optimizer, programs.train_step(config), []
    state = new_state(parent_params(Workdir(parent)), optimizer, mesh, False)
    for ids in np.array(wanted["batches"] * 5):
        if is_t5:
            batch = Batch.of(*(fill_rows(side[:, None], 2, 8) for side in (ids, ids[:, ::-1])))
        else:
            batch = text_batch(np.vectorize(vocabulary.target._ours.get)(ids), 2, 7)
        state, metrics = step(state, batch)
        losses.append(float(metrics.loss / metrics.weight))
    assert losses == pytest.approx(wanted["losses"], abs=1e-3)


def test_the_parent_overrides_the_preset_and_the_user_overrides_both():
    config = configure(_tuning(GPT2))
    assert (config.model.decoder.kind, config.model.dropout) == ("transformer", 0)
    assert (config.data.window, config.train.learning_rate) == (64, 5e-5)
    own = {"model__decoder__mixers": "gated_delta", "train__learning_rate": 4e-3}
    config = configure(_tuning(GPT2, data__window=8, **own))
    assert settings(data__window=8, **own).items() < layer(config).items()

    config = configure(_tuning(TRANSFORMER, "rnn", data__train="a.tsv", model__features=8))
    assert (config.model.decoder.features, config.train.learning_rate) == (8, 0.0015)


@pytest.mark.parametrize("own", [{"data__tokenizer": "character"}, {"data__vocab_size": 30}])
def test_another_tokenizer_is_refused(own):
    with pytest.raises(attnlab.UserError, match="keeps the tokenizer"):
        configure(_tuning(GPT2, **own))


@pytest.mark.slow
def test_the_parent_may_stay_the_best_and_may_move(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text("bad cafe head\n" * 100)
    shutil.copytree(GPT2, "parent")
    own = {"train__learning_rate": 10, "train__batch_tokens": 64, "data__window": 16}
    assert attnlab.train(_tuning("parent", train__steps=2, **own), "run")["best_step"] == 0
    assert read_metrics(Workdir("run"))[0]["step"] == 0

    shutil.move("parent", "moved")
    for steps, parent in ((3, "parent"), (4, "moved")):
        assert attnlab.train(_tuning(parent, train__steps=steps), "run")["step"] == steps
    with pytest.raises(attnlab.UserError, match=r"content of train\.init_from has changed"):
        attnlab.train(_tuning(IMPORTS / "imported_qwen2"), "run")
    with pytest.raises(attnlab.UserError, match="64 learned positions, and this run needs 65"):
        attnlab.train(_tuning("moved", data__window=65), "longer")
    with pytest.raises(attnlab.UserError, match="64 learned positions"):
        attnlab.load("moved", overrides={"data.window": 65})


@pytest.mark.parametrize(
    ("name", "change", "rates"),
    [
        ("gpt2", {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.3}, (0.2, 0.3, False)),
        ("llama", {"attention_dropout": 0.3}, (0, 0.3, False)),
        ("gated_t5", {"dropout_rate": 0.2}, (0.2, 0.2, True)),
    ],
)
def test_fine_tuning_has_the_dropout_of_the_imported_config(tmp_path, name, change, rates):
    import_model(str(changed_copy(name, tmp_path / "model", config=change)), tmp_path / "parent")
    corpus = "a.tsv" if "t5" in name else "a.txt"
    model = configure(_tuning(tmp_path / "parent", data__train=corpus)).model
    assert (model.dropout, model.attention.dropout, model.transformer.inner_dropout) == rates


@pytest.mark.slow
def test_t5_has_dropout_in_every_place_where_transformers_has_it(tmp_path, monkeypatch):
    import_model(str(FOLDERS["gated_t5"]), tmp_path)
    widths = []

    def note_width(inputs, rate, key):
        widths.extend([inputs.shape[-1]] * (rate > 0 and key is not None))
        return inputs

    for module in ("models.transformer", "models.layers", "attention.core"):
        monkeypatch.setattr(f"attnlab.{module}.dropout", note_width)
    with jax.disable_jit():  # else layers that are alike are traced only once
        batch = Batch.of(*[fill_rows([[[5, 6, 7]]], 1, 3)] * 2)
        attnlab.load(tmp_path).module(batch, jax.random.key(0))
    # Two encoder layers and one decoder layer have four attention blocks and three feed-forward
    # nets. The stream has dropout after each of the seven, and at both ends of both stacks.
    assert collections.Counter(widths) == {3: 4, 20: 3, 12: 7 + 4}


def _fine_tune(cli, tmp_path, parent=GPT2, **values):
    """Returns the command's outcome, its metrics of step 0 by split, and its workdir."""
    (text := tmp_path / "a.txt").write_text("bad cafe head ace bee\n" * 40)
    workdir = tmp_path / f"run{len([*tmp_path.iterdir()])}"
    own = {"data__train": text, "data__window": 16, "train__steps": 1, "train__batch_tokens": 32}
    own = settings(train__init_from=parent, **own | values)
    flags = [f"--config.{key}={value}" for key, value in own.items()]
    outcome = cli("--config=language_model", f"--workdir={workdir}", *flags)
    assert outcome.status == 0, outcome.err
    rows = {row["split"]: row for row in read_metrics(Workdir(workdir)) if row["step"] == 0}
    return outcome, rows, workdir


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"model__tie_output": False}, {"model__transformer__max_positions": 80}]
)
def test_a_model_that_only_gains_freedom_starts_with_the_parents_score(cli, tmp_path, change):
    outcome, rows, workdir = _fine_tune(cli, tmp_path, **change)
    assert rows["dev"]["loss"] == pytest.approx(rows["parent"]["loss"], rel=1e-5)
    assert "New" not in outcome.err
    if "model__tie_output" in change:
        first, trained = stored_params(workdir, 0), stored_params(workdir, 1)
        np.testing.assert_array_equal(first["output_table"], first["target_table"])
        assert not np.array_equal(trained["output_table"], trained["target_table"])


@pytest.mark.slow
def test_a_changed_model_is_shown_beside_its_parent(cli, tmp_path):
    parent = IMPORTS / "imported_llama"
    _, unchanged, _ = _fine_tune(cli, tmp_path, parent=parent)
    change = {"model__decoder__mixers": "attention,latent", "parent": parent}
    outcome, rows, workdir = _fine_tune(cli, tmp_path, **change)
    assert rows["parent"] == pytest.approx(unchanged["dev"] | {"split": "parent"})
    assert rows["dev"]["loss"] != pytest.approx(rows["parent"]["loss"], abs=1e-3)
    assert f"parent  dev loss {rows['parent']['loss']:.3f}" in outcome.err
    assert "Step 0 is the parent" not in outcome.err
    shown = format_score("bits_per_character", rows["parent"]["bits_per_character"])
    assert f"{shown} for the parent" in outcome.out
    assert f"{shown} for the parent" in (workdir / "report.html").read_text()

    name = "decoder.stack.layers.1.self_attention.query.kernel"
    (line,) = [line for line in outcome.err.splitlines() if name in line]
    shapes = (stored_params(run, 0)[name].shape for run in (parent, workdir))
    assert "{} in the parent and {} here".format(*shapes) in line
    assert "layers.0" not in outcome.err
