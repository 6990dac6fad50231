import dataclasses
import json

import numpy as np
import pytest

from attnlab.data.builtin import built_in_pairs
from attnlab.evaluation.metrics import Item, Units
from attnlab.studies.comparison import Findings, compare
from attnlab.studies.outcomes import Outcome
from attnlab.studies.probes import PROBES, variant_of
from attnlab.studies.scorecard import Scorecard
from tests.support import story

MINE = """
from attnlab.attention import SelfAttention, register_mixer


@register_mixer("mine")
class Mine(SelfAttention):
    def queries(self, x, call):
        return 2 * super().queries(x, call)
"""


def _outcome(task, accuracy):
    pairs = built_in_pairs(task, "dev")[:200]
    items = [
        Item(source, [target], tokens=1, right_tokens=accuracy / 100) for source, target in pairs
    ]
    outcome = Outcome(
        "accuracy", None, Units(), "test", {"accuracy": accuracy}, items, 1, 1, 1, [], None
    )
    return dataclasses.replace(outcome, corpus=f"{task}:train")


def test_chance_is_what_a_model_scores_that_ignores_the_keys():
    harmonic = np.mean(1 / np.arange(1, 5))  # a little more, where two keys have one value
    assert PROBES["recall"].chance(_outcome("recall/4", 0)) == pytest.approx(100 * harmonic, abs=1)


def test_a_run_on_its_plateau_is_not_called_worse():
    scores = {
        "attention": (99, 100, 99.5),
        "stuck": (50, 51, 50.5),
        "late": (50, 99, 51),
        "weak": (80, 81, 80.5),
    }
    runs = {name: [_outcome("parity", x) for x in own] for name, own in scores.items()}
    card = Scorecard(["parity"], {"parity": Findings("", [compare(runs)], [])})
    assert [record["verdict"] for record in card.records()] == [
        "baseline",
        "on the plateau",
        "2 of 3 on the plateau",
        "worse",
    ]
    assert "(1 of 3 solved)" in card.summary().rows[3][1]


def test_a_mixer_may_be_a_pattern_or_a_normaliser_with_settings():
    assert variant_of("gated_delta:negative_eigenvalues,window:size=8") == {
        "model.decoder.mixers": "gated_delta,window",
        "model.gated_delta.negative_eigenvalues": True,
        "model.window.size": 8,
    }
    assert variant_of("sigmoid") == {
        "model.attention.self_normaliser": "sigmoid",
        "model.decoder.mixers": "attention",
    }


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "Name a mixer"),
        (["--mixer=forgeting"], "Did you mean"),
        (["--mixer=attention"], "is the baseline"),
        (["--mixer=window", "--probes=recal"], "Did you mean"),
        (["--mixer=window:sise=3", "--probes=parity"], "model.window.size"),
        (["--mixer=window", "--probes=parity", "--text=a.txt"], "--probes"),
    ],
)
def test_mistakes_are_found_before_any_training(cli, tmp_path, flags, advice):
    assert advice in cli("scorecard", f"--workdir={tmp_path}/out", *flags).refusal
    assert not (tmp_path / "out").exists()


@pytest.mark.figures
def test_the_baseline_is_trained_once_for_a_workdir(cli, tmp_path, own_registries):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "book.txt").write_text("\n".join(story(100)))
    command = "scorecard", f"--workdir={tmp_path}/out", f"--text={tmp_path}/book.txt", "--seeds=0"
    command += "--probes=text,length", "--config.train.steps=3", "--config.data.window=8"
    command += "--config.model.decoder.layers=1", "--config.model.features=8", "--jobs=1"
    (line,) = cli(*command, "--mixer=mine", f"--plugins={tmp_path}/mine.py", "--json").lines
    records = json.loads(line)
    assert [(x["probe"], x["mixer"]) for x in records] == [
        (probe, mixer) for probe in ("text", "length") for mixer in ("attention", "mine")
    ]
    assert all(2 < x["score"] < 8 and 3.5 < x["chance"] < 4.5 for x in records)
    assert "<bdi>mine</bdi></b> " in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "out/results.tex").read_text().count(r"\begin{tabular}") == 4
    assert (tmp_path / "out/text/cost.pdf").read_bytes().startswith(b"%PDF")
    short, long = (
        json.loads(next(tmp_path.glob(f"out/text/runs/mine*/cost-{n}.json")).read_text())
        for n in (256, 1024)
    )
    assert long["state_bytes"] == pytest.approx(4 * short["state_bytes"], rel=0.01)

    listed = [line.split("\t")[:2] for line in cli(*command, "--mixer=window", "--dry_run").lines]
    assert {(state, name.split(",")[0]) for state, name in listed} == {
        ("finished", "attention"),
        ("new", "window"),
    }
