import json
import shutil

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import attnlab
from attnlab.data.readers.tfds import read_tfrecords
from attnlab.runs.checkpoints import load_history
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.training.sources import code_commit
from tests.support import (
    TRANSFORMER,
    assert_identical,
    stored_params,
    tiny_config,
    tiny_flags,
    write_reversals,
)


def _contents(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}


def test_what_a_run_leaves(undisturbed):
    rows = read_metrics(Workdir(undisturbed))
    training = [row for row in rows if row["split"] == "train"]
    assert [row["step"] for row in training] == [1, 2, 3, 4, 5, 6]
    assert all(row["target_tokens_per_second"] > 0 for row in training)
    assert [row["step"] for row in rows if row["split"] == "dev" and "loss" in row] == [2, 4, 6]
    results = json.loads((undisturbed / "results.json").read_text())
    assert (results["device_count"], results["split"], results["step"]) == (2, "dev", 6)

    (events,) = (undisturbed / "tensorboard").iterdir()
    scalars = [
        value.simple_value
        for record in read_tfrecords(events, 2, len(rows))
        for value in Event.FromString(record).summary.value
        if value.tag == "train/loss"
    ]
    assert scalars == pytest.approx([row["loss"] for row in training])


def test_repeating_a_finished_run_changes_nothing(cli, corpus, finished):
    before = _contents(finished)
    outcome = cli(*tiny_flags(corpus, finished))
    assert outcome.lines[0].startswith("dev set")
    assert "Reusing the prepared data" in outcome.err
    assert _contents(finished) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model__features": 32}, "model.features is 16 there and 32 here"),
        ({"seed": 1}, "seed"),
        ({"train__init_from": TRANSFORMER}, "train.init_from"),
        ({"train__steps": 4}, "has trained for 6 steps"),
        ({"data__test": "reverse:dev"}, "data.test has changed"),
    ],
)
def test_a_different_run_is_never_overwritten(cli, corpus, finished, change, named):
    before = _contents(finished)
    assert named in cli(*tiny_flags(corpus, finished, **change)).refusal
    assert _contents(finished) == before


def test_a_corpus_may_move_and_be_saved_again_but_not_change(cli, corpus, finished, tmp_path):
    moved = tmp_path / "moved.csv"
    moved.write_text(corpus.read_text().replace("\t", ";"), encoding="utf-16")
    assert cli(*tiny_flags(moved, finished)).status == 0
    write_reversals(changed := tmp_path / "changed.tsv", seed=1)
    assert "data.train has changed" in cli(*tiny_flags(changed, finished)).refusal


@pytest.mark.slow
def test_raising_the_steps_keeps_the_warm_up_and_logs_both_rates(cli, corpus, finished):
    outcome = cli(*tiny_flags(corpus, finished, train__steps=10, train__warmup_steps=None))
    assert "from 6 to 10, and the learning rate at step 6 from 0 to 0.0015" in outcome.err
    assert read_config(Workdir(finished)).train.warmup_steps == 2
    assert Workdir(finished).read_results()["step"] == 10


def test_early_stopping_keeps_the_best_checkpoint(corpus, tmp_path):
    frozen = {
        "train__learning_rate": 0,
        "train__steps": 100,
        "train__patience": 3,
        "train__keep": 1,
    }
    results = attnlab.train(tiny_config(corpus, **frozen), tmp_path)
    assert (results["stopped_by"], results["step"], results["best_step"]) == (
        "train.patience",
        8,
        2,
    )
    assert Workdir(tmp_path).steps() == [2, 8]


@pytest.mark.slow
def test_the_clock_stops_a_run_and_takes_checkpoints(corpus, tmp_path, undisturbed):
    results = attnlab.train(tiny_config(corpus, train__max_minutes=1e-9), tmp_path)
    assert (results["stopped_by"], results["step"]) == ("train.max_minutes", 1)
    attnlab.train(
        tiny_config(corpus, train__checkpoint_minutes=1e-9, train__keep=9, train__max_minutes=0),
        tmp_path,
    )
    assert Workdir(tmp_path).steps() == [1, 2, 3, 4, 5, 6]
    assert_identical(stored_params(tmp_path), stored_params(undisturbed))
    stopped, wanted = (load_history(Workdir(one)) for one in (tmp_path, undisturbed))
    assert stopped.stale_evaluations == wanted.stale_evaluations


def test_pmap_trains_as_shard_map_does(corpus, tmp_path, undisturbed):
    attnlab.train(tiny_config(corpus, train__parallelism="pmap"), tmp_path)
    got, wanted = (load_history(Workdir(w)).evaluations[-1] for w in (tmp_path, undisturbed))
    assert got == pytest.approx(wanted, rel=1e-4)


@pytest.mark.slow
def test_a_relative_workdir_with_a_space(cli, corpus, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert cli(*tiny_flags(corpus, "../my run")).status == 0
    shutil.move(tmp_path / "my run", tmp_path / "moved, again")
    assert len(cli("translate", "--workdir=../moved, again", stdin="a b\n").lines) == 1


def test_fine_tuning_starts_from_the_other_run(corpus, tmp_path):
    config = tiny_config(
        corpus, train__init_from=TRANSFORMER, train__steps=2, train__learning_rate=1e-5
    )
    assert attnlab.train(config, tmp_path)["sequence_error_rate"] < 50
    tuned, parent = stored_params(tmp_path), stored_params(TRANSFORMER, "best")
    assert 0 < max(np.abs(tuned[name] - parent[name]).max() for name in parent) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"model__attention__score": "mlp"}, {"model__encoder__kind": "transformer"}]
)
def test_the_rnn_preset_learns_to_reverse_from_files(tmp_path, change, optimised):
    """A narrow model on short lines, to save time."""
    corpus = write_reversals(tmp_path / "pairs.tsv", count=3000, longest=6)
    smaller = {"model.features": 32, "model.embedding_features": 32, "train.batch_tokens": 256}
    overrides = {"data.train": corpus, "train.steps": 500, "train.eval_every": 500, **smaller}
    overrides |= {"train.buckets": 1}
    overrides |= {"data.hold_out": 50, "search.beam_size": 1, "train.learning_rate": 0.01}
    overrides |= {key.replace("__", "."): value for key, value in change.items()}
    results = attnlab.train(attnlab.load_config("rnn", overrides), tmp_path / "run")
    assert results["sequence_error_rate"] <= 10


def test_each_item_is_kept_and_evaluate_writes_the_same(cli, finished, tmp_path):
    kept = [json.loads(line) for line in (finished / "outputs.jsonl").read_text().splitlines()]
    assert [(one["source"], one["reference"]) for one in kept] == Workdir(finished).read_split(
        "dev"
    )
    assert all(one["length"] == len(one["source"].split()) for one in kept)
    assert cli("evaluate", f"--workdir={finished}", f"--output={tmp_path / 'a.jsonl'}").status == 0
    assert (tmp_path / "a.jsonl").read_text() == (finished / "outputs.jsonl").read_text()


@pytest.mark.slow
def test_the_test_set_can_be_cut_or_skipped_and_the_command_is_recorded(cli, corpus, tmp_path):
    flags = tiny_flags(
        corpus,
        tmp_path,
        data__test=write_reversals(tmp_path / "test.tsv", seed=5),
        train__metric="token_error_rate",
    )
    first, *scores = cli(*flags, "--config.train.test_items=4").lines
    assert first.startswith("test set, 4 items")
    assert [line[:8] for line in scores] == ["sequence", "token er", "perplexi"]  # no BLEU or chrF
    results = Workdir(tmp_path).read_results()
    assert {"bleu", "chrf"} < results.keys()
    assert results["command"].endswith("--config.train.test_items=4")
    assert results["commit"] == code_commit()
    assert cli(*flags, "--config.train.test_items=0").lines[0].startswith("dev set")


@pytest.mark.slow
def test_bleu_chooses_no_checkpoint_among_single_words(cli, tmp_path):
    rows = write_reversals(corpus := tmp_path / "a.tsv").read_text().splitlines()
    corpus.write_text("".join(row[: row.index("\t") + 2] + "\n" for row in rows))
    assert (
        "Choose another" in cli(*tiny_flags(corpus, tmp_path / "b", train__metric="bleu")).refusal
    )
    for is_new in (True, False):
        outcome = cli(*tiny_flags(corpus, tmp_path / "run"))
        assert ("chrF chooses the best checkpoint" in outcome.err) == is_new
        assert outcome.lines[1].split()[:5] == ["BLEU", "-", "BLEU", "cannot", "work"]
    assert read_config(Workdir(tmp_path / "run")).train.metric == "chrf"


@pytest.mark.parametrize("name", ["config.json", "manifest.json", "splits/dev.json"])
@pytest.mark.parametrize("content", ["[1]", '{"format_', "null"])
def test_a_damaged_file_of_the_workdir_is_named(cli, finished, name, content):
    (finished / name).write_text(content)
    assert f"{name} is missing or damaged" in cli("evaluate", f"--workdir={finished}").refusal


@pytest.mark.slow
def test_a_hybrid_on_recall_in_bfloat16(cli, tmp_path):
    mixers = {"model__decoder__mixers": "gated_delta,window,latent", "model__decoder__layers": 3}
    mixers |= {"model__encoder__kind": "none", "train__dtype": "bfloat16", "model__window__size": 3}
    small = {"train__dev_items": 20, "train__test_items": 20}
    outcome = cli(*tiny_flags("recall/2-3:train", tmp_path, **mixers, **small))
    assert outcome.lines[-1].startswith("teacher-forced accuracy")
    model = attnlab.load(tmp_path, dtype="bfloat16")
    (best, _) = model.search("k1 v2 k3 v4", n_best=2, min_length=8, max_length=8)
    stepped, whole = best.token_log_probs, model.score("k1 v2 k3 v4", best.text).token_log_probs
    np.testing.assert_allclose(stepped[:4], whole[:4], atol=0.1)
