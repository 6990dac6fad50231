"""Under default settings nothing is lost, and the experiment is the one that was asked for."""

import json
import shutil

import pytest

import attnlab
from attnlab.attention import ScaledDotScore
from attnlab.runs.checkpoints import load_history
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.training import optimizer
from attnlab.training.setup import set_up
from tests.fixtures.make_workdirs import write_inputs
from tests.support import (
    IMPORTS_ITS_FORMULA,
    STORED,
    TRANSFORMER,
    story,
    tiny_config,
    tiny_flags,
    write_reversals,
)


def _prepared(config, workdir):
    with set_up(config, Workdir(workdir)) as run:
        return run


@pytest.mark.slow
def test_what_the_user_gave_stays_until_they_give_another(cli, corpus, tmp_path):
    assert cli(*tiny_flags(corpus, tmp_path, train__keep=50)).status == 0
    command = "--config=transformer", f"--workdir={tmp_path}"
    assert "model.features=16" in cli(*command, "--config.train.steps=12").err
    assert Workdir(tmp_path).steps() == [2, 4, 6, 8, 10, 12]
    assert cli(*command, "--config.train.steps=14", "--config.train.keep=1").status == 0
    assert len(Workdir(tmp_path).steps()) <= 2
    assert "from the preset transformer" in cli("--config=rnn", command[1]).refusal


def test_a_refusal_names_only_what_the_user_gave(cli, corpus, finished):
    refusal = cli(*tiny_flags(corpus, finished, model__features=32)).refusal
    assert refusal.count("features") == 1


@pytest.mark.slow
def test_the_three_best_checkpoints_are_kept_and_averaged(corpus, tmp_path):
    own = {"train__learning_rate": 0, "train__steps": 14, "train__patience": 0}
    attnlab.train(
        tiny_config(corpus, train__keep_best=attnlab.base_config().train.keep_best, **own), tmp_path
    )
    best = load_history(Workdir(tmp_path)).ranked_steps()[:3]
    assert list(attnlab.load(tmp_path, average=3)._trained.steps) == [best] == [[2, 4, 6]]


@pytest.mark.slow
def test_a_run_does_not_go_on_under_another_formula(
    cli, corpus, tmp_path, monkeypatch, own_registries
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "formula.py").write_text("SCALE = 1.0\n")
    (plugin := tmp_path / "mine.py").write_text(IMPORTS_ITS_FORMULA)
    flags = tiny_flags(corpus, tmp_path / "run", plugins=plugin, model__attention__score="mine")
    assert cli(*flags).status == 0
    edits = [
        ("formula.SCALE", 0.9),
        (ScaledDotScore, "__call__", lambda self, q, k: q @ k.mT / q.shape[-1]),
        (optimizer.optax, "adamw", lambda rate, *_, **__: optimizer.optax.sgd(rate)),
    ]
    for edit in edits:
        with monkeypatch.context() as edited:
            edited.setattr(*edit)
            assert "computes something else" in cli(*flags).refusal
    monkeypatch.setattr(ScaledDotScore, "__call__", lambda _, q, k: q @ k.mT / q.shape[-1] ** 0.5)
    assert cli(*flags).status == 0


def test_nor_does_a_run_of_an_earlier_format(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    shutil.copytree(STORED.with_name("format_2") / "transformer_text", "run")
    monkeypatch.setattr(ScaledDotScore, "__call__", lambda self, q, k: q @ k.mT / q.shape[-1])
    monkeypatch.setattr("attnlab.models.graph.GraphDefinition.__eq__", lambda a, b: a is b)
    with pytest.raises(attnlab.UserError, match="computes something else"):
        attnlab.train("language_model", "run")


@pytest.mark.slow
def test_learned_positions_follow_the_length_in_training(corpus, tmp_path):
    (book := tmp_path / "book.txt").write_text("\n".join(story(60)))
    own = {"model__transformer__positions": "learned"}
    config = tiny_config(book, model__encoder__kind="none", data__window=320, **own)
    assert _prepared(config, tmp_path / "text").graph.max_positions == 320

    (test := tmp_path / "test.tsv").write_text(f"{'a ' * 11}\tb\n")
    config = tiny_config(corpus, data__test=test, data__max_length=8, train__steps=2, **own)
    attnlab.train(config, tmp_path / "pairs")
    assert read_config(Workdir(tmp_path / "pairs")).model.transformer.max_positions == 12
    with pytest.raises(attnlab.UserError, match="13 tokens, and the model has learned only 12"):
        attnlab.load(tmp_path / "pairs").translate("a " * 12)


def test_a_generated_task_is_never_cut(tmp_path, own_registries):
    @attnlab.register_task("long")
    class Long(attnlab.Task):
        examples = 200

        def example(self, random, size):
            return " ".join(random.choice(list("abc"), size)), "a b c a"

    summary = _prepared(tiny_config("long/250-300:train"), tmp_path / "a").data.summary
    assert not summary.dropped and summary.lengths[0]["longest"] > 290
    with pytest.raises(attnlab.UserError, match="would drop the longer examples"):
        _prepared(tiny_config("long/250-300:train", data__max_length=280), tmp_path / "b")


@pytest.mark.slow
def test_in_evaluation_the_limit_covers_the_reference_and_cuts_are_counted(cli, tmp_path):
    workdir = shutil.copytree(TRANSFORMER, tmp_path / "run")
    config = json.loads((workdir / "config.json").read_text())
    config["search"] |= {"length_ratio": 0.0, "length_margin": 2}
    (workdir / "config.json").write_text(json.dumps(config))
    (corpus := tmp_path / "a.tsv").write_text("a b c d e f\tf e d c b a\n")
    flags = "evaluate", f"--workdir={workdir}", f"--corpus={corpus}"
    scores = json.loads(cli(*flags, "--json").out)
    assert (scores["sequence_error_rate"], scores["cut_outputs"]) == (0, 0)
    assert "1 cut at the length limit" in cli(*flags, "--max_length=3").out


@pytest.mark.parametrize("key", ["data__test", "data__dev", "data__leave_out"])
def test_pairs_that_are_scored_are_not_trained_on(tmp_path, key):
    own = write_reversals(tmp_path / "a.tsv", 50).read_text().splitlines()
    scored = write_reversals(tmp_path / "b.tsv", 20, seed=1, longest=9)
    scored.write_text(scored.read_text() + own[0] + "\n")
    given = {key: [scored] if key == "data__leave_out" else scored}
    data = _prepared(tiny_config(tmp_path / "*.tsv", **given), tmp_path / "run").data
    trained = {data.vocabulary.source.decode(data.source[n]) for n in range(len(data.source))}
    assert not trained & {line.partition("\t")[0] for line in scored.read_text().splitlines()}
    assert f"Left out of train: {data.summary.left_out} pairs" in " ".join(data.summary.lines())
    assert data.summary.left_out >= 22
