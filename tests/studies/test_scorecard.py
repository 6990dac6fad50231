import dataclasses
import json
from unittest import mock

import numpy as np
import pytest

import attnlab
from attnlab.data.builtin import built_in_pairs
from attnlab.evaluation.metrics import Item, Units
from attnlab.studies.comparison import Findings, compare
from attnlab.studies.outcomes import Outcome
from attnlab.studies.probes import PROBES, studies, variant_of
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


@pytest.mark.slow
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


def test_no_mixer_is_better_while_most_of_its_seeds_are_on_the_plateau():
    scores = {
        "attention": (52.2, 52.2, 51.8),
        "most": (57.6, 57.2, 56.9),
        "few": (57.6, 57.9, 57.2),
    }
    runs = {name: [_outcome("parity", x) for x in seeds] for name, seeds in scores.items()}
    comparison = compare(runs)
    assert [variant.verdict for variant in comparison.variants[1:]] == ["better"] * 2
    card = Scorecard(["parity"], {"parity": Findings("", [comparison], [])})
    assert [record["verdict"] for record in card.records()[1:]] == [
        "2 of 3 on the plateau",
        "better (1 of 3 on the plateau)",
    ]


@pytest.mark.slow
def test_parity_scores_only_the_positions_past_the_training_length(cli, tmp_path, jobs):
    settings = {
        "data.train": "parity/8:train",
        "data.test": "parity/12-16:test",
        "train.steps": 30,
        "train.optimizer": "adamw",
        "train.test_items": 20,
        "model.decoder.layers": 1,
    }
    design = dataclasses.replace(studies(None, False)["parity"], tune={})
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    command = "scorecard", f"--workdir={tmp_path}", "--probes=parity", "--mixer=sigmoid", *flags
    command += "--seeds=0", "--json"

    def attention_score(design):
        with mock.patch("attnlab.commands.scorecard.studies", return_value={"parity": design}):
            return json.loads(cli(*command).lines[0])[0]["score"]

    # Scores of whole lines that the workdir holds are not reused, and nothing is trained again.
    of_whole_lines = attention_score(dataclasses.replace(design, beyond_training=False))
    jobs.clear()
    score = attention_score(design)
    assert [job["trains"] for job in jobs] == [False] * 2

    folder = next(tmp_path.glob("parity/runs/attention*"))
    model, items = attnlab.load(folder), Outcome.read(folder / "outcome.json").items
    right = []
    for item in items:
        labels = model._trained.vocabulary.target.encode(item.references[0])[:-1]
        right.append(np.argmax(model.logits(item.source), axis=-1)[: len(labels)] == labels)
    assert of_whole_lines == pytest.approx(100 * np.concatenate(right).mean())
    assert score == pytest.approx(100 * np.concatenate([line[8:] for line in right]).mean())
    assert score != pytest.approx(of_whole_lines)
    assert "longer lines" in cli(*command, "--config.data.test=parity/8:test").refusal
