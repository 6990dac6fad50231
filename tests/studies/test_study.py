import csv
import dataclasses
import io
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import attnlab
from attnlab.evaluation.metrics import METRICS, Item, Units
from attnlab.pretrained.importing import import_model
from attnlab.runs.workdir import Workdir
from attnlab.studies import running, tables
from attnlab.studies.comparison import Findings, compare
from attnlab.studies.design import Study
from attnlab.studies.outcomes import Outcome
from attnlab.studies.plan import Planner
from attnlab.studies.report import write_report
from tests.support import (
    IMPORTED,
    IMPORTS_ITS_FORMULA,
    LSTM,
    LSTM_TEXT,
    ROOT,
    STORED,
    TINY,
    TINY_MODELS,
    TRANSFORMER,
    TRANSFORMER_TEXT,
    finish,
    start,
    stored_params,
    story,
    tiny_config,
    write_reversals,
)

TWO = {"narrow": {}, "wide": {"model.features": 32}}
SPARSE = {"model.attention.normaliser": "sparsemax"}
BORROWED = {"a": SPARSE | {"plugins": [f"{ROOT}/experiments/plugins/sparsemax.py"]}, "b": SPARSE}
CRASH = """
import logging, os, sys
if "worker" in sys.argv[0]:
    logging.getLogger("attnlab.crash").warning("About to crash.")
    os.kill(os.getpid(), 9)
"""


def _listed(cli, *command):
    return cli(*command, "--dry_run").runs


def _planned(config, folder, tests=None):
    study = Study(base=config, tests=tests or {})
    (run,) = Planner(study, {"only": {}}, folder).plan_all()["only"]
    return run


@pytest.mark.slow
def test_it_resumes_goes_on_past_a_crash_and_skips_what_is_finished(
    cli, study, tmp_path, monkeypatch
):
    (crash := tmp_path / "crash.py").write_text(CRASH)
    variants = {"narrow": {}, "crash": {"plugins": [str(crash)]}, "wide": TWO["wide"]}
    command = study(variants=variants)
    process = start(*command, "--jobs=1")
    while not list(tmp_path.glob("out/runs/narrow*/config.json")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert "The same command goes on" in finish(process, status=143)[1]
    assert [state for state, *_ in _listed(cli, *command)] == ["begun", "new", "new"]

    outcome = cli(*command)
    assert "1 of 3 runs failed: crash, seed 0" in outcome.refusal
    _, narrow, wide, *_ = outcome.out.splitlines()
    assert narrow.startswith("narrow")
    assert "(one seed; untuned)" in wide
    assert "ended by signal 9" in (tmp_path / "out/report.html").read_text()
    (warnings,) = tmp_path.glob("out/logs/crash*.warnings.json")
    assert set(json.loads(warnings.read_text())["warnings"]) == {"About to crash."}

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/runs/**/*")}
    assert "2 are finished" in cli(*study(variants=TWO)).err
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/runs/**/*")}
    assert "2 runs are still missing" in cli(*study(variants=TWO), "--seeds=0,1", "--shard=0/4").err
    assert "verdict holds for one shared setting" in " ".join(outcome.out.split())
    assert "parameter counts differ by over 10%: wide has" in " ".join(outcome.out.split())


@pytest.mark.slow
def test_tuning_on_dev_and_a_test_set_that_is_added_later(cli, study, tmp_path, jobs):
    fields = {
        "variants": TWO,
        "metric": "accuracy",
        "tune": {"train.learning_rate": [0, 0.03, 1e30]},
    }
    flags = "--jobs=1", f"--config.data.test={write_reversals(tmp_path / 'test.tsv', 9, seed=1)}"
    flags += "--config.train.steps=40", "--config.train.eval_every=40"
    out = " ".join(cli(*study(**fields), *flags).out.split())
    assert [job["trial"] for job in jobs] == [True] * 6 + [False] * 2
    assert "narrow: learning_rate=0.03; wide: learning_rate=0.03." in out
    assert "A trial failed: wide, learning_rate=1e+30" in out
    assert "edge" not in out
    splits = [
        json.loads(path.read_text())["split"] for path in tmp_path.glob("out/runs/*/trial.json")
    ]
    assert splits == ["dev"] * 4
    assert (tmp_path / "out/tuning.png").exists()

    jobs.clear()
    fields |= {"tune": {"train.learning_rate": [0, 0.03]}, "tests": {"long": "reverse/9-12:dev"}}
    out = cli(*study(**fields), *flags).out
    assert [job["trains"] for job in jobs] == [False] * 2
    assert "variant, on long" in out
    assert "lies at the edge" in " ".join(out.split())  # which 0 gives no step to widen by
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out/results.csv").read_text())))
    # Keys and values of 13 source and 13 target positions, in 16 features; then a few counters.
    assert [row["test"] for row in rows] == ["", "", "long", "long"]
    assert 0 <= int(rows[2]["state_bytes"]) - 4 * 2 * 16 * (13 + 13) < 200


@pytest.mark.slow
def test_variants_share_prepared_data_only_if_it_is_the_same(cli, study, tmp_path, jobs):
    variants = TWO | {"letters": {"data.tokenizer": "character"}}
    outcome = cli(*study(variants=variants, metric="accuracy"), "--config.train.steps=2")
    assert outcome.err.count("Making the vocabulary") == 2
    sizes = {
        path.name[0]: Workdir(path).read_vocabulary().sizes for path in tmp_path.glob("*/runs/*")
    }
    assert sizes["n"] == sizes["w"] != sizes["l"]


@pytest.mark.slow
@pytest.mark.figures
def test_a_winner_at_the_edge_widens_the_grid_with_a_seed_that_is_not_judged(cli, study, tmp_path):
    command = study(variants=TWO, metric="accuracy", tune={"train.learning_rate": [1e-6, 1e-5]})
    assert cli(*command, "--jobs=1").status == 0
    runs = [name for state, name, _ in _listed(cli, *command) if state == "finished"]
    rates = "1e-06", "1e-05", "0.0001", "0.001", "0.01"
    assert runs[:5] == [f"narrow, learning_rate={rate}, seed 1000 (tuning)" for rate in rates]
    assert runs[10:] == [f"{name}, learning_rate=0.01, seed 0" for name in TWO]

    # A worker that had other seeds and rates before gives what a run on its own does.
    folder = Path(_listed(cli, *command)[-2][-1])
    own = {"data__hold_out_test": True, "train__learning_rate": 0.01}
    attnlab.train(tiny_config(tmp_path / "pairs.tsv", **own), tmp_path / "alone")
    for name, array in stored_params(tmp_path / "alone").items():
        np.testing.assert_allclose(stored_params(folder)[name], array, atol=1e-5)
    assert not (folder / "report.html").exists()
    assert cli("report", f"--workdir={folder}").status == 0
    assert "Sample outputs" in (folder / "report.html").read_text()


def test_verdicts_with_a_margin_and_seeds_that_solve_the_task_or_not():
    def runs(*errors):
        each = ([Item("a", ["b"], "c" if at < n else "b") for at in range(1000)] for n in errors)
        return [
            Outcome("sequence_error_rate", "", Units(), "test", {}, x, 9, 1, 1, [], None)
            for x in each
        ]

    variants = {"old": runs(500, 502, 504), "near": runs(501, 505, 503), "luck": runs(0, 10, 600)}
    _, _, near, luck = tables.cells(compare(variants, margin=2.0))
    assert near[5] == "same"
    assert luck[1].endswith("(2 of 3 solved)")
    assert re.fullmatch(r"cannot tell \(needs about \d+ seeds\)", luck[5])


def test_a_verdict_that_diverged_seeds_could_reverse_is_withheld():
    def runs(*errors):
        sets = ([Item("a", ["b"], "c" if at < n else "b") for at in range(1000)] for n in errors)
        return [
            Outcome("sequence_error_rate", "", Units(), "test", {}, x, 9, 1, 1, [], None)
            for x in sets
        ]

    def verdicts(**diverged):
        variants = {"old": runs(500, 502, 504), "good": runs(400, 403), "bad": runs(600, 603)}
        return [row[5] for row in tables.cells(compare(variants, diverged=diverged))[2:]]

    assert verdicts() == ["better", "worse"]
    assert verdicts(good=1, bad=1) == ["cannot tell (1 of 3 diverged)", "worse (1 of 3 diverged)"]
    assert verdicts(old=1) == ["better", "cannot tell (the baseline diverged)"]


def test_variants_that_are_alike_are_named_and_share_their_runs(cli, study):
    lstm = {"model.encoder.kind": "lstm", "model.decoder.kind": "lstm"}
    grid = {"model.attention.heads": [1, 2]}
    outcome = cli(*study(variants={"transformer": {}, "lstm": lstm}, grid=grid), "--dry_run")
    assert "'lstm, heads=1' and 'lstm, heads=2' build the same model" in outcome.err
    assert len({folder for _, _, folder in outcome.runs}) == 3
    assert "heads=1 has no effect" in cli(*study(variants={"lstm": lstm}, grid=grid)).refusal
    shared = "--config.model.attention.heads=2", "--dry_run"
    assert cli(*study(variants={"transformer": {}, "lstm": lstm}), *shared).status == 0


def test_runs_share_the_gpus_or_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    shares = running.machine_shares(None, 9)
    assert shares == [
        ([0, 2], {"CUDA_VISIBLE_DEVICES": "3"}),
        ([1, 3], {"CUDA_VISIBLE_DEVICES": "5"}),
    ]
    assert running.machine_shares(None, 1) == running.machine_shares(1, 9) == [([], {})]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert running.machine_shares(4, 9) == [([core], {}) for core in range(4)]


def test_a_run_gets_a_new_folder_when_its_config_data_or_plugin_changes(cli, study, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text("")
    command = study(variants={"plain": {}, "mine": {"plugins": [str(plugin)]}})

    def folders(*flags):
        return {folder for *_, folder in _listed(cli, *command, *flags)}

    first, moved = folders(), shutil.copy(tmp_path / "pairs.tsv", tmp_path / "moved.tsv")
    assert folders(f"--config.data.train={moved}", "--config.train.max_minutes=5") == first
    assert not folders("--config.train.steps=7") & first
    plugin.write_text("changed = True")
    assert len(folders() & first) == 1
    write_reversals(tmp_path / "pairs.tsv", seed=1)
    assert not folders() & first
    assert not (tmp_path / "out").exists()


def test_a_file_that_changes_during_a_study_is_noticed(tmp_path, jobs):
    config = tiny_config(write_reversals(tmp_path / "pairs.tsv"))
    run = _planned(config, tmp_path)
    write_reversals(tmp_path / "pairs.tsv", seed=1)
    assert "has changed" in running._Worker(None).run(run, print).reason


def test_a_test_under_other_model_settings_is_scored_again_by_other_code(tmp_path, monkeypatch):
    def outcome_files():
        config = tiny_config(write_reversals(tmp_path / "pairs.tsv"))
        tests = {"beam": {"search.beam_size": 2}, "cache": {"model.attention.cache_budget": 8}}
        run = _planned(config, tmp_path, tests)
        return [run.outcome(test) for test in ("", *tests)]

    before = outcome_files()
    monkeypatch.setattr("attnlab.studies.plan.source_hash", lambda _: "upgraded")
    assert [a == b for a, b in zip(before, outcome_files(), strict=True)] == [True, True, False]


def test_what_a_study_does_unless_it_is_asked_otherwise(tmp_path):
    def planned(**values):
        config = tiny_config(write_reversals(tmp_path / "pairs.tsv"), **values)
        config = _planned(config, tmp_path).config
        return config.data.hold_out_test, config.train.patience

    assert planned() == (True, 0)
    assert planned(data__test="", train__patience=5) == (False, 5)


@pytest.mark.slow
def test_a_parents_weights_are_part_of_a_runs_identity(tmp_path):
    def digest(parent):
        config = tiny_config(write_reversals(tmp_path / "pairs.tsv"), train__init_from=parent)
        return _planned(config, tmp_path).fingerprint

    folder = shutil.copytree(ROOT / "tests/fixtures/tiny_t5/tied", tmp_path / "t5")
    for name in "ab":
        import_model(str(folder), tmp_path / name)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(
        {n: 2 * x for n, x in tensors.items()}, folder / "model.safetensors"
    )
    import_model(str(folder), tmp_path / "c")
    assert digest(tmp_path / "a") == digest(tmp_path / "b") != digest(tmp_path / "c")


@pytest.mark.slow
def test_changed_code_warnings_and_foreign_plugins(cli, study, tmp_path, jobs, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "formula.py").write_text("SCALE = 1.0\n")
    (plugin := tmp_path / "mine.py").write_text(IMPORTS_ITS_FORMULA)
    mine = {"plugins": [str(plugin)], "model.attention.score": "mine"}
    command = *study(variants={"plain": {}, "mine": mine}), "--jobs=1"
    assert "on the test set" in " ".join(cli(*command).out.split())

    first = _listed(cli, *command)
    (tmp_path / "out/logs").mkdir()
    (tmp_path / "out/logs" / f"{Path(first[1][2]).name}.log").write_text("warning: No GPU.\n")
    assert "Warning from mine: No GPU." in cli(*command).out
    for name in ("results.md", "results.csv", "results.tex", "report.html"):
        text = (tmp_path / "out" / name).read_text()
        assert "Warning from mine: No GPU." in text and "on the test set" in text

    monkeypatch.setattr("formula.SCALE", 0.5)
    plain, changed = _listed(cli, *command)
    assert plain == first[0] and changed[0] == "new" and changed[2] != first[1][2]
    monkeypatch.setattr("formula.SCALE", 1.0)
    assert _listed(cli, *command) == first

    next(tmp_path.glob("out/runs/mine*/plugins/*")).write_text("raise SystemExit")
    assert "--trust_code" in cli(*command).refusal


@pytest.mark.slow
def test_no_variant_is_touched_by_the_plugins_of_another(cli, study, tmp_path, own_registries):
    variants, find = {}, "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n"
    for name, scale in {"a": 1, "b": 20}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "formula.py").write_text(f"SCALE = {scale}\n")
        (plugin := tmp_path / name / "mine.py").write_text(find + IMPORTS_ITS_FORMULA)
        variants[name] = {"plugins": [str(plugin)], "model.attention.score": "mine"}
    command = *study(variants=variants, metric="accuracy"), "--config.train.steps=2", "--jobs=1"
    assert cli(*command).status == 0
    a, b = (Outcome.read(x).metrics["loss"] for x in tmp_path.glob("out/runs/*/outcome.json"))
    assert a != pytest.approx(b, rel=1e-3)
    own_registries()
    assert [state for state, *_ in _listed(cli, *command)] == ["finished"] * 2


def test_only_finished_seeds_of_one_config_are_compared(cli, tmp_path):
    flags = "study", f"--workdir={tmp_path}", f"--compare=a={LSTM}"
    assert "no seeds of one" in cli(*flags, f"--compare=b={LSTM},{TRANSFORMER}").refusal
    half = STORED.with_name("format_2") / "half_fine_tune"
    assert "10 of its 20 steps" in cli(*flags, f"--compare=b={half}").refusal


def test_a_grid_and_its_shards(cli, study):
    command = study(variants=TWO, grid={"model.attention.heads": [1, 2]}, seeds=[3, 4])
    runs = _listed(cli, *command)
    assert [name for _, name, _ in runs[:2]] == [f"narrow, heads={n}, seed 3" for n in (1, 2)]
    shards = [run for shard in range(3) for run in _listed(cli, *command, f"--shard={shard}/3")]
    assert sorted(shards) == sorted(runs)
    assert len({folder for *_, folder in runs}) == 8


@pytest.mark.parametrize(
    ("fields", "flag", "advice"),
    [
        ({"variants": TWO | {"odd": {"model.attention.heads": 3}}}, "", "Variant 'odd'"),
        ({"variants": TWO | {"typo": {"model.feature": 8}}}, "", "model.features?"),
        ({"variants": TWO | {"lost": {"data.train": "lost.tsv"}}}, "", "lost.tsv"),
        ({"variants": TWO | {"again": {}}}, "", "are the same"),
        ({"variants": TWO | {"other": {"data.test": "copy:dev"}}}, "", "different items"),
        ({"variants": TWO | {"a\nb": {"model.features": 8}}}, "", "one line of text"),
        ({"variants": BORROWED}, "", "Variant 'b': model.attention.normaliser"),
        ({"variants": TWO, "tests": {"x": BORROWED["a"]}}, "", "Test 'x' names plugins"),
        ({"variants": {"one": {}}}, "", "two variants or more"),
        ({"variants": ["a", "b"]}, "", "must be dicts"),
        ({"grid": {"model.features": 8}}, "", "list of different values"),
        ({"variants": TWO, "seeds": [0, 0]}, "", "list of different values"),
        ({"variants": TWO, "varients": {}}, "", "study.py, line 3"),
        ({"variants": TWO}, "--config.model.features=8", "variants set model.features"),
        ({"variants": TWO}, "--seeds=x", "whole number"),
        ({"variants": TWO}, "--shard=2/2", "from 0 to N - 1"),
        ({"variants": TWO}, "--metric=perplexity", "must be one of bleu"),
        ({"variants": TWO}, "--baseline=x", "Choose from: narrow; wide"),
        ({"variants": TWO}, "--large", "no `large` settings"),
    ],
)
def test_mistakes_are_found_before_any_training(cli, study, tmp_path, fields, flag, advice):
    assert advice in cli(*study(**fields), *[flag] * bool(flag)).refusal
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [path for path in ROOT.glob("experiments/*.py") if "def get_study" in path.read_text()],
    ids=lambda path: path.stem,
)
def test_the_shipped_studies_are_sound(cli, tmp_path, own_registries, monkeypatch, path):
    (book := tmp_path / "book.txt").write_text("\n".join(story(9)))
    corpus = (
        book
        if path.stem in ("language_models", "muon_text")
        else write_reversals(tmp_path / "pairs.tsv")
    )
    flag = f"--config.data.train={corpus}"
    if path.stem == "eviction":
        monkeypatch.chdir(tmp_path)
        shutil.copytree(IMPORTED / "imported_llama", "runs/SmolLM2-135M")
        flag = f"--config.data.test={book}"
    assert len(_listed(cli, "study", f"--config={path}", flag)) >= 6


@pytest.mark.slow
def test_trained_runs_are_compared_as_they_are(cli, tmp_path):
    flags = "study", f"--workdir={tmp_path}", f"--compare=good={TRANSFORMER}"
    assert cli(*flags, f"--compare=poor={STORED / 'bytenet'}").status == 0
    good, poor = csv.DictReader(io.StringIO((tmp_path / "results.csv").read_text()))
    assert (good["verdict"], poor["verdict"]) == ("baseline", "worse (one seed)")
    corpus = f"--corpus={write_reversals(tmp_path / 'other.tsv', 7)}"
    assert "set of 7 items" in " ".join(cli(*flags, f"--compare={LSTM}", corpus).out.split())
    assert "same seed" in cli(*flags, f"--compare=twice={LSTM},{LSTM}").refusal
    assert "different test sets" in cli(*flags, f"--compare={LSTM_TEXT}").refusal
    assert "no study's" in cli(*flags, f"--compare={LSTM}", f"--workdir={_taken(tmp_path)}").refusal


def _taken(folder):
    (folder / "mine/runs").mkdir(parents=True)
    return folder / "mine"


def test_language_models_are_compared_in_bits_per_character(cli, tmp_path):
    compared = (f"--compare={workdir}" for workdir in (LSTM_TEXT, TRANSFORMER_TEXT))
    assert cli("study", f"--workdir={tmp_path}", *compared).status == 0
    rows = csv.DictReader(io.StringIO((tmp_path / "results.csv").read_text()))
    for row, workdir in zip(rows, (LSTM_TEXT, TRANSFORMER_TEXT), strict=True):
        wanted = Workdir(workdir).read_results()["bits_per_character"]
        assert float(row["mean"]) == pytest.approx(wanted, rel=1e-3)
        assert "Each model reads 32 tokens at a time" in row["notes"]
    assert "Loss by position" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_test_may_be_settings(cli, study, tmp_path, jobs):
    (book := tmp_path / "book.txt").write_text("\n".join(story(60)))
    own = {key: value for key, value in TINY.items() if not key.startswith(("model.enc", "search"))}
    own |= {"data.train": str(book), "data.window": 8, "model.embedding_features": 16}
    variants = {kind: {"model.decoder.kind": kind} for kind in ("lstm", "transformer")}
    fields = {"base": "language_model", "settings": own, "variants": variants}
    assert cli(*study(**fields, tests={"long": {"data.window": 24}}), "--jobs=1").status == 0
    outcomes = map(Outcome.read, sorted(tmp_path.glob("out/runs/*/outcome*.json")))
    assert [len(one.metrics["loss_by_position"]) for one in outcomes] == [24, 8, 24, 8]
    assert "Test 'x'" in cli(*study(**fields, tests={"x": {"train.steps": 9}})).refusal


def test_a_study_of_one_model_trains_nothing(cli, study, tmp_path, jobs):
    (text := tmp_path / "a.txt").write_text("bad cafe head ace bee fed a dab gag\n" * 40)
    workdir, budget = str(IMPORTED / "imported_llama"), {"model.attention.cache_budget": 6}
    fields = {"base": "default", "seeds": (0, 1, 2), "model": workdir, "metric": "perplexity"}
    fields |= {"settings": {"data.test": str(text), "train.test_items": 3}}
    fields |= {"variants": {"whole": {}, "bounded": budget}, "tests": {"needle": "needle/1:test"}}
    out = cli(*study(**fields)).out
    assert [job["trains"] for job in jobs] == [False] * 2
    assert "seed" not in out.replace("seeds", "") and "exact match" in out
    _, bounded, *_ = csv.DictReader(io.StringIO((tmp_path / "out/results.csv").read_text()))
    wanted = attnlab.load(workdir, overrides=budget).evaluate(text)["perplexity"]
    assert float(bounded["mean"]) == pytest.approx(wanted, rel=1e-4)
    assert float(bounded["low"]) < float(bounded["difference"]) < float(bounded["high"])
    assert cli(*study(**fields)).status == 0 and len(jobs) == 2


@pytest.mark.figures
def test_names_and_text_stay_text_in_every_format(tmp_path):
    name = r"=_<b>|$x_$ 50% & \input{a}"
    items = [Item(f"<i>{n}", [f"<i>{n}"], f"<i>{n}") for n in range(40)]
    curve = [{"step": 1, "loss": 1.0, "sequence_error_rate": 0.0}]
    right = Outcome(
        "sequence_error_rate", "greedy", Units(), "test", {}, items, 9, 1, 1, curve, None
    )
    wrong = dataclasses.replace(right, items=[dataclasses.replace(i, output="<u>") for i in items])
    comparison = compare({"wrong": [wrong] * 3, name: [right] * 3}, test="<s>")
    findings = Findings("<s>", [comparison], [])
    assert tables.cells(comparison)[2][:6] == [
        *(name, "0.00 ± 0.00", "-100.00", "-100.00 to -82.38", "<0.001", "better")
    ]
    write_report(findings, tmp_path)
    page = (tmp_path / "report.html").read_text().partition("<body>")[2]
    assert not any(tag in page for tag in ("<i>", "<u>", "<s>", "=_<b>"))
    assert r"=\_\<b\>\|\$x\_\$ 50% \& \\input{a}" in (tmp_path / "results.md").read_text()
    latex = r"=\_\ensuremath{<}b\ensuremath{>}\textbar{}\$x\_\$ 50\% \& \textbackslash{}input\{a\}"
    assert latex in (tmp_path / "results.tex").read_text()
    assert list(csv.reader(io.StringIO(tables.as_csv(findings))))[2][0] == f"'{name}"


def test_two_variants_that_get_all_of_16_items_right_are_not_the_same():
    items = [Item(str(n), ["b"], "b", tokens=3, right_tokens=3) for n in range(16)]
    run = Outcome("bleu", "", Units(), "test", {"accuracy": 100}, items, 9, 1, 1, [], None)
    for metric in ("sequence_error_rate", "token_error_rate", "accuracy", "chrf"):
        for seeds in (1, 3):
            comparison = compare({"a": [run] * seeds, "b": [run] * seeds}, metric, margin=2)
            _, _, row = tables.cells(comparison)
            assert row[3] == "-20.59 to +20.59"  # 1 - 0.025^(1/16)
            assert row[5].startswith("cannot tell")


METRIC_PLUGIN = """
import attnlab

@attnlab.register_metric("blanks")
class Blanks(attnlab.Metric):
    def count(self, item):
        return not item.output, 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["parity/8:train", "pairs", "text"])
def test_every_metric_works_with_tuning_or_is_refused_before_training(
    cli, study, tmp_path, jobs, corpus, monkeypatch
):
    monkeypatch.setattr("attnlab.studies.report.write_report", lambda *_: None)  # it is slow
    (book := tmp_path / "book.txt").write_text("\n".join(story(60)))
    (plugin := tmp_path / "blanks.py").write_text(METRIC_PLUGIN)
    settings = TINY | {"train.steps": 2, "train.dev_items": 4, "train.test_items": 4}
    settings["data.train"] = str(
        {"pairs": tmp_path / "pairs.tsv", "text": book}.get(corpus, corpus)
    )
    if corpus != "pairs":
        settings["model.encoder.kind"] = "none"
        del settings["model.encoder.layers"], settings["search.beam_size"]
    variants = {"a": {"plugins": [str(plugin)]}, "b": {"train.warmup_steps": 1}}
    command = study(settings=settings, variants=variants, tune={"train.learning_rate": [0.01]})
    worked = []
    for metric in (*METRICS.names(), "blanks"):
        jobs.clear()
        outcome = cli(*command, f"--metric={metric}")
        if outcome.status:
            assert metric in outcome.refusal and not jobs
        else:
            worked.append(metric)
    assert ("bits_per_byte" if corpus == "text" else "accuracy") in worked
    assert ("sequence_error_rate" in worked) == (corpus == "pairs")


@pytest.mark.slow
def test_trained_language_models_take_a_needle_test_and_perplexity_with_one_tokenizer(
    cli, study, tmp_path, jobs
):
    words = np.random.default_rng(0).choice(["bad", "cafe", "head", "ace", "bee"], (300, 8))
    (book := tmp_path / "book.txt").write_text("\n".join(map(" ".join, words)))
    settings = {"data.train": str(book), "data.window": 16, "train.optimizer": "adamw"}
    settings |= {"model.features": 16, "model.decoder.layers": 1, "train.batch_tokens": 64}
    settings |= {"train.steps": 2, "train.dev_items": 2, "train.test_items": 2}
    fields = {"base": "transformer_lm", "variants": TWO, "metric": "perplexity"}
    fields["tests"] = {"needle": {"data.test": "needle/2:test"}}
    assert "one fixed vocabulary" in cli(*study(**fields, settings=settings)).refusal
    assert "variant, on needle" in cli(*study(**fields | {"metric": None}, settings=settings)).out
    shutil.rmtree(tmp_path / "out")
    settings["data.pretrained_tokenizer"] = str(TINY_MODELS / "gpt2/tokenizer.json")
    assert cli(*study(**fields, settings=settings)).status == 0
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out/results.csv").read_text())))
    assert [row["metric"] for row in rows] == ["perplexity"] * 2 + ["exact_match"] * 2
    narrow = attnlab.load(next(tmp_path.glob("out/runs/narrow*")))
    assert float(rows[0]["mean"]) == pytest.approx(narrow.evaluate()["perplexity"], rel=1e-4)


def _latex_tables():
    name = r"""-1 α=0.5 "Λ" [a]--b_<é> 50% & \input{a}"""
    rows = [
        ["variant", "teacher-forced accuracy, %", "top-1", "interval"],
        [name, "1.5 ± 0.1\nsame", "-0.25", "-inf to -1e-3"],
        ["[first]", "*", "", ""],
    ]
    return tables.as_latex([tables.Table("Scores", rows, (0,), ["A note\nof 100% text."])] * 2)


def test_latex_has_a_minus_only_in_front_of_a_number():
    latex = _latex_tables()
    assert "teacher{-}forced" in latex and "top{-}1" in latex
    assert "$-$0.25 & $-$inf to $-$1e{-}3" in " ".join(latex.split())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed.")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_tables_compile(tmp_path, packages):
    (tmp_path / "results.tex").write_text(_latex_tables(), "utf-8")
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}"
        r"\begin{document}\input{results}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert ("Overfull" in done.stdout) == ("graphicx" not in packages)
