"""Matched parameters, FLOPs, sizes and the compute multiplier."""

import csv
import dataclasses
import json

import numpy as np
import pytest

from attnlab.data.examples import Item
from attnlab.evaluation.metrics import Units
from attnlab.models.build import build_graph
from attnlab.models.flops import flops_per_token
from attnlab.studies.comparison import Findings, compare
from attnlab.studies.outcomes import Outcome
from attnlab.studies.scaling import Scaling
from tests.support import TINY, config_of, story


def test_flops_equal_a_count_by_hand():
    def flops(source, **values):
        config = config_of(model__features=32, model__decoder__layers=2, **values)
        return flops_per_token(build_graph(config, None, 100), source, 256) / 6

    layer, output = 4 * 32**2 + 2 * 32 * 128, 32 * 100
    decoder = {"model__encoder__kind": "none"}
    assert flops(0, **decoder) == 2 * (layer + 2 * 32 * 128) + output  # a query sees 128 keys
    window = {"model__decoder__mixers": "window", "model__window__size": 8}
    assert (
        flops(0, **decoder, **window) == 2 * (layer + 2 * 32 * 9) + output
    )  # the ring and the new key
    encoding = 10 * (layer + 2 * 32 * 10) + 2 * 10 * 2 * 32**2  # and the cross-attention's keys
    cross = 2 * 32**2 + 2 * 32 * 10
    wanted = 2 * (layer + 2 * 32 * 128 + cross) + output + encoding / 256
    assert flops(10, model__encoder__layers=1) == pytest.approx(wanted)


def _budgets(cli, *command):
    """The rows of the table that a dry run prints after its runs, and the line that ends it."""
    _, *tables, last = cli(*command, "--dry_run").out.split("\n\n")
    return [row.split() for table in tables for row in table.split("\n")[1:]], last


def test_parameters_are_matched_and_a_dry_run_counts_all_runs(cli, study):
    variants = {"plain": {}, "delta": {"model.decoder.mixers": "gated_delta"}}
    tune = {"train.learning_rate": [0.01, 0.02]}
    unmatched, _ = _budgets(cli, *study(variants=variants))
    rows, last = _budgets(
        cli, *study(variants=variants, match="parameters", tune=tune, seeds=[0, 1, 2])
    )
    before, after = ([int(row[1].replace(",", "")) for row in x] for x in (unmatched, rows))
    assert before[1] > 1.05 * before[0]
    assert after == pytest.approx([before[0]] * 2, rel=0.01)
    assert rows[0][2] == f"{TINY['train.steps'] * TINY['train.batch_tokens']:,}"
    assert last.startswith("10 runs: 4 trials and 6 runs of seeds.")


LSTM = {"model.encoder.kind": "lstm", "model.decoder.kind": "lstm"}
TWO = {"a": {}, "b": {"model.attention.qk_norm": True}}
WIDTHS = {"small": {"model.features": 8}, "big": {"model.features": 16}}


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"variants": {"a": {}, "b": {"model.features": 64}}, "match": "parameters"}, "Raise the"),
        ({"variants": {"a": {}, "b": LSTM}, "match": "parameters"}, "no feed-forward net"),
        ({"grid": {"model.transformer.feed_forward": [8, 9]}, "match": "parameters"}, "itself"),
        ({"variants": TWO, "match": "flops"}, 'must be "parameters"'),
        ({"variants": TWO, "sizes": {"small": {}}}, "two sizes or more"),
        ({"variants": TWO, "sizes": {"a": {}, "A": {"train.steps": 9}}}, "differ in names"),
        ({"variants": TWO, "sizes": {"a": {}, "b": {"train.test_items": 9}}}, "same items"),
        ({"grid": {"model.features": [8, 16]}, "sizes": WIDTHS}, "sizes set model.features"),
        ({"variants": TWO, "sizes": WIDTHS | {"c": {"model.features": 0}}}, "size-c: "),
        ({"variants": TWO, "tests": {"far": {"metric": "repeats"}}}, "metric must be one of"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(cli, study, tmp_path, fields, advice):
    assert advice in cli(*study(**fields)).refusal
    assert not (tmp_path / "out").exists()


def _scaling(multiplier, seed=0, noise=0.0, slope=0.2):
    """The baseline's loss is linear in log FLOPs, and the variant's lies on the same line."""
    random, by_size = np.random.default_rng(seed), {}

    def run(flops, worth):
        bits = 4 - slope * np.log(worth) + noise * random.normal()
        items = [Item("", [f"{n:02}"], bits=2 * bits + np.sin(n)) for n in range(20)]
        scores = {"characters": 40}
        outcome = Outcome("bits_per_byte", None, Units(), "test", scores, items, 1, 1, 1, [], None)
        return dataclasses.replace(outcome, flops=flops)

    for flops in (1, 10, 100):
        runs = {
            "baseline": [run(flops, flops) for _ in range(3)],
            "variant": [run(1.1 * flops, 1.1 * flops * multiplier) for _ in range(3)],
        }
        by_size[str(flops)] = Findings("", [compare(runs)], [])
    return Scaling(by_size)


def test_the_multiplier_is_read_from_the_baselines_curve():
    scaling = _scaling(2.0)
    multipliers = [point.multiplier for point in scaling.points if point.multiplier]
    np.testing.assert_allclose([x[:3] for x in multipliers], 2.0)
    assert [x.is_extrapolated for x in multipliers] == [False, False, True]
    assert [row[-2] for row in scaling.table().rows[2::2]] == ["2.00", "2.00", "2.00*"]
    worse_with_size = _scaling(2.0, slope=-0.2)
    assert not any(point.multiplier for point in worse_with_size.points)
    assert "does not improve with size" in worse_with_size.table().notes[-1]


@pytest.mark.slow
def test_the_multipliers_interval_covers_the_truth():
    points = [point for seed in range(60) for point in _scaling(1.5, seed, noise=0.03).points]
    multipliers = [point.multiplier for point in points if point.multiplier]
    assert np.mean([x.low < 1.5 < x.high for x in multipliers]) > 0.92
    assert np.mean([x.low > 1 for x in multipliers]) > 0.3


@pytest.mark.slow
@pytest.mark.figures
def test_a_study_with_sizes_and_a_harness_task(cli, study, jobs, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)
    (tmp_path / "book.txt").write_text("\n".join(story(200)))
    sounds = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots"}
    rows = [
        {"q": f"{start} {name}", "a": n} for start in ("The", "A") for n, name in enumerate(sounds)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sounds",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": f"{tmp_path}/rows.jsonl"},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{q}}",
        "doc_to_target": "a",
        "doc_to_choice": list(sounds.values()),
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "sounds.yaml").write_text(json.dumps(task))
    settings = {"data.train": f"{tmp_path}/book.txt", "data.window": 16, "train.batch_tokens": 64}
    settings |= {"model.decoder.layers": 1, "model.attention.heads": 2, "data.vocab_size": 40}
    sizes = {
        "small": {"model.features": 8, "train.steps": 2},
        "big": {"model.features": 16, "train.steps": 40},
    }
    fields = {"base": "transformer_lm", "settings": settings, "variants": TWO, "sizes": sizes}

    unknown = study(**fields, tests={"sounds": f"harness:{tmp_path}/none.yaml"})
    assert "no task file" in cli(*unknown).refusal and not jobs
    command = study(**fields, tests={"sounds": f"harness:{tmp_path}/sounds.yaml"})
    planned, _ = _budgets(cli, *command)
    assert "big: variant, on sounds" in "\n".join(cli(*command).lines)

    def table(path):
        return list(csv.DictReader((tmp_path / "out" / path).read_text().splitlines()))

    for row, plan in zip(table("results.csv"), planned, strict=True):
        got = f"{int(row['parameters']):,}", f"{int(row['tokens']):,}", f"{float(row['flops']):.2e}"
        assert list(got) == plan[1:4]
        assert bool(row["multiplier"]) == (row["variant"] == "b")
    workdir = next(tmp_path.glob("out/size-big/runs/a-*"))
    direct = cli("harness", f"--workdir={workdir}", f"--tasks={tmp_path}/sounds.yaml", "--json")
    (row,) = (
        x for x in table("size-big/results.csv") if (x["variant"], x["test"]) == ("a", "sounds")
    )
    assert float(row["mean"]) == pytest.approx(100 * json.loads(direct.out)["sounds"]["acc"])
    assert (tmp_path / "out/by_compute.pdf").exists()
    assert 'href="size-big/report.html"' in (tmp_path / "out/report.html").read_text()
    assert "no task 'piqqa'" in cli(*study(**fields, tests={"x": "harness:piqqa"})).refusal
