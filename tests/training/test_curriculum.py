"""Curricula, stopping rules and repeated rows."""

import itertools
import shutil

import numpy as np
import pytest
from ml_collections import ConfigDict

import attnlab
from attnlab.data.batching import Batcher, Cursor, StreamBatcher
from attnlab.data.builtin import built_in_pairs
from attnlab.data.examples import Item
from attnlab.data.token_store import Sequences
from attnlab.runs.checkpoints import History, load_history
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.training.curriculum import Curriculum
from attnlab.training.stopping import is_progress, stop_reason
from tests.support import assert_identical, stored_params, tiny_config, write_reversals


def test_levels_double_and_each_is_passed_on_its_own_items():
    curriculum = Curriculum(np.array([6, 12, 24, 48]), threshold=80)
    assert curriculum.longest == [6, 12, 24, 48]

    assert Curriculum(np.array([6] + [12, 24] * 10), threshold=80).longest == [12, 24]

    def level_after(level, *right):
        rows = zip(curriculum.longest, right, strict=True)
        items = [Item("", [], length=n, tokens=100, right_tokens=x) for n, x in rows]
        return curriculum.level_after(level, items)

    assert level_after(0, 79, 100, 100, 100) == 0
    assert level_after(0, 100, 80, 79, 100) == 2  # easy items do not carry the harder ones
    assert level_after(1, 0, 0, 0, 0) == 1  # it never steps back
    assert level_after(0, 100, 100, 100, 100) == 3


def test_a_limit_on_sources_keeps_the_shapes_of_the_batches():
    side = Sequences.of([[3] * n + [1] for n in [2, 4, 8, 16] * 20])
    batcher = Batcher(side, side, batch_tokens=64, packed=True, seed=0)
    whole = batcher.make(batcher.plan(0)[0])
    batcher.limit_sources(4)
    pairs = np.concatenate([planned.pairs for planned in batcher.plan(0)])
    assert sorted(pairs) == [index for index in range(80) if index % 4 < 2]
    assert batcher.make(batcher.plan(0)[0]).source.tokens.shape == whole.source.tokens.shape


def test_small_gains_restore_patience_only_once_they_add_up():
    train = ConfigDict({"min_delta": 2.0, "patience": 3, "steps": 99, "metric": "accuracy"})
    train.stop_at, train.teacher, history, progress = 97.0, "", History(), []
    for history.step, score in enumerate([50, 51, 51.5, 52, 53, 53.5, 53.9], start=1):
        assert stop_reason(train, history) is None
        history.evaluations.append({"step": history.step, "cost": -score, "perplexity": 1})
        progress.append(is_progress(train, history))
        history.stale_evaluations = 0 if progress[-1] else history.stale_evaluations + 1
    assert progress == [True, False, False, True, False, False, False]
    assert stop_reason(train, history) == "train.patience"
    history.evaluations.append({"step": 8, "cost": -97, "perplexity": 1})
    assert stop_reason(train, history) == "train.stop_at"


def test_repeated_rows_depend_on_neither_the_hosts_nor_a_resume():
    def rows(start=0, **layout):
        batcher = StreamBatcher(
            np.arange(10_000),
            batch_tokens=8 * 32,
            window=32,
            seed=1,
            repeated_rows=lambda step: 0.5 * (step < 4),
            **layout,
        )
        batches = itertools.islice(batcher.batches(Cursor(0, start)), 6 - start)
        return np.array([batch.target.tokens for batch, _ in batches])

    whole = rows()
    distinct = np.array([[len(set(row)) for row in batch] for batch in whole])
    assert (distinct <= 16).sum(axis=1).tolist() == [4, 4, 4, 4, 0, 0]
    assert (distinct[distinct > 16] == 32).all()
    for row, period in zip(whole[0], distinct[0], strict=True):
        np.testing.assert_array_equal(row[period:], row[:-period])
    np.testing.assert_array_equal(rows(start=2), whole[2:])
    np.testing.assert_array_equal(np.hstack([rows(host=n, hosts=2) for n in range(2)]), whole)


def test_dense_recall_asks_for_each_value_once():
    pairs = built_in_pairs("dense_recall/2-8", "dev")
    assert {len(source.split()) for source, _ in pairs} == {6, 12, 24}
    for source, target in pairs:
        tokens, labels = source.split(), target.split()
        size = len(tokens) // 3
        values = dict(zip(tokens[: 2 * size : 2], tokens[1 : 2 * size : 2], strict=True))
        assert sorted(tokens[2 * size :]) == sorted(values)
        assert labels == ["-"] * 2 * size + [values[key] for key in tokens[2 * size :]]


@pytest.mark.slow
def test_a_run_that_stalls_cools_down_before_it_stops(tmp_path):
    rule = {"train__patience": 1, "train__min_delta": 1000, "train__cooldown_steps": 4}
    pace = {"train__steps": 20, "train__eval_every": 3, "train__log_every": 1}
    rate = {"train__schedule": "constant", "train__warmup_steps": 0, "train__learning_rate": 0.004}
    config = tiny_config(write_reversals(tmp_path / "a.tsv"), **rule, **pace, **rate)
    results = attnlab.train(config, tmp_path / "run")
    assert (results["step"], results["stopped_by"]) == (10, "train.patience")
    rows = read_metrics(Workdir(tmp_path / "run"))
    rates = [1000 * row["learning_rate"] for row in rows if row["split"] == "train"]
    assert rates == pytest.approx([4] * 7 + [3, 2, 1])
    assert [row["step"] for row in rows if row["split"] == "dev"] == [3, 6, 9, 10]


@pytest.mark.slow
def test_a_run_climbs_its_curriculum_stops_when_solved_and_resumes_alike(tmp_path):
    settings = {
        "data.train": "dense_recall/2-8:train",
        "model.features": 32,
        "model.attention.heads": 1,
        "model.decoder.layers": 2,
        "model.transformer.feed_forward": 32,
        "model.transformer.mixer_convolution": 4,
        "train.batch_tokens": 512,
        "train.steps": 1000,
        "train.warmup_steps": 20,
        "train.eval_every": 50,
        "train.patience": 0,
        "train.keep": 20,
        "train.curriculum": 80,
        "train.stop_at": 90,
        "train.dev_items": 64,
        "train.test_items": 64,
    }
    config = attnlab.load_config("transformer_lm", settings)
    results = attnlab.train(config, tmp_path / "whole")
    assert results["stopped_by"] == "train.stop_at" and results["step"] < 1000
    assert results["accuracy"] > 80
    assert load_history(Workdir(tmp_path / "whole")).level == 2

    resumed = Workdir(shutil.copytree(tmp_path / "whole", tmp_path / "resumed"))
    for step in resumed.steps()[2:]:
        shutil.rmtree(resumed.checkpoints / str(step))
    attnlab.train(config, resumed.path)
    assert_identical(stored_params(resumed.path), stored_params(tmp_path / "whole"))
