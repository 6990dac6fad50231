import json
import shutil

import jax
import numpy as np
import pytest

import attnlab
from attnlab.batch import Batch, fill_rows, text_batch
from attnlab.config.layers import layer
from attnlab.models.build import build_graph
from attnlab.pretrained.importing import import_model
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import make_mesh
from attnlab.training.configuring import configure, parent_params
from attnlab.training.setup import build_optimizer
from attnlab.training.state import new_state
from attnlab.training.step import configured_step
from tests.support import ROOT, STORED, TRANSFORMER, settings

FIXTURES, IMPORTS = ROOT / "tests/fixtures", STORED.with_name("format_2")
REFERENCE = json.loads((FIXTURES / "transformers_reference.json").read_text())["training"]
STORED_AS = {"gpt2": "gpt2", "llama": "llama", "qwen2": "qwen2", "tied": "t5", "gated": "gated_t5"}
GPT2 = IMPORTS / "imported_gpt2"


def _tuning(parent, preset="language_model", **values):
    own = settings(train__init_from=parent, data__train="book.txt") | settings(**values)
    return attnlab.load_config(preset, own)


@pytest.mark.parametrize("is_stored", [False, True], ids=["new", "stored"])
@pytest.mark.parametrize("folder", REFERENCE)
def test_an_import_trains_as_it_does_in_transformers(tmp_path, folder, is_stored):
    parent, wanted = IMPORTS / f"imported_{STORED_AS[folder.split('/')[1]]}", REFERENCE[folder]
    if not is_stored:
        import_model(str(FIXTURES / folder), parent := tmp_path)
    is_t5, vocabulary = "t5" in folder, Workdir(parent).read_vocabulary()
    own = {"train__weight_decay": 0.01, "train__learning_rate": 1e-3, "model__dropout": 0}
    own |= {"train__schedule": "constant", "train__warmup_steps": 0}
    config = configure(_tuning(parent, data__train="a.tsv" if is_t5 else "a.txt", **own))
    graph, mesh = build_graph(config, *vocabulary.sizes), make_mesh(jax.devices()[:1])
    spare_rows = 0 if is_t5 else 2 * (2 - config.model.tie_output)  # for padding and <unk>
    assert graph.parameter_count - spare_rows * config.model.features == wanted["parameters"]

    optimizer, losses = build_optimizer(config, graph), []
    step = configured_step(config.train, 0, graph, optimizer, mesh)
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
