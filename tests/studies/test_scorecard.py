import dataclasses
import json
import re
from unittest import mock

import numpy as np
import pytest

import attnlab
from attnlab.data.builtin import built_in_pairs
from attnlab.evaluation.metrics import Item, Units
from attnlab.studies.comparison import Findings, compare
from attnlab.studies.outcomes import Outcome
from attnlab.studies.probes import PROBES, paper_settings, studies, variant_of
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


def _verdicts(probes, study, comparisons):
    card = Scorecard(probes, {study: Findings("", comparisons, [])})
    return {(x["probe"], x["mixer"]): x["verdict"] for x in card.records()}


def test_a_run_that_was_cut_short_is_still_learning_and_a_solved_one_is_level():
    scores = {
        "attention": ((99.9, 100, 99.8), ["solved"] * 3),
        "just": ((96, 96.1, 96.2), ["solved"] * 3),
        "slow": ((80, 81, 80.5), ["still learning"] * 3),
        "uneven": ((80, 81, 80.5), ["still learning"] + ["stopped improving"] * 2),
        "limited": ((80, 81, 80.5), ["stopped improving"] * 3),
    }
    runs = {
        name: [
            dataclasses.replace(_outcome("parity", score), ending=ending)
            for score, ending in zip(*own, strict=True)
        ]
        for name, own in scores.items()
    }
    assert list(_verdicts(["parity"], "parity", [compare(runs)]).values()) == [
        "baseline",
        "solves it too",
        "still learning",
        "still learning (1 of 3 seeds)",
        "worse",
    ]


def test_ignoring_the_context_does_not_win_length():
    def comparison(test, metric, **losses):
        def run(loss):
            items = [
                Item("", [f"item {n}"], bits=6 * loss, repeat_loss=loss, repeat_tokens=1)
                for n in range(10)
            ]
            scores = {"characters": 1, "repeats": loss}
            return Outcome(metric, None, Units(), "test", scores, items, 1, 1, 1, [], None)

        runs = {name: [run(loss + n / 100) for n in range(3)] for name, loss in losses.items()}
        return compare(runs, metric, test)

    comparisons = [
        comparison("", "bits_per_byte", attention=2, window=2, forgetting=2),
        comparison("repeats", "repeats", attention=1, window=3, forgetting=1),
        comparison("length", "repeats", attention=4, window=3, forgetting=1),
    ]
    verdicts = _verdicts(["length"], "text", comparisons)
    assert list(verdicts.values()) == ["baseline", "steadier, but recalls less", "better"]


def test_a_mixer_holds_the_pairs_up_to_its_first_failure():
    def run(right_by_pairs):
        items = [
            Item(f"{pairs} {n}", ["v1 v2"], length=3 * pairs, tokens=1, right_tokens=right / 100)
            for pairs, right in right_by_pairs.items()
            for n in range(5)
        ]
        outcome = dataclasses.replace(_outcome("parity", 0), corpus="dense_recall:train")
        return dataclasses.replace(outcome, items=items, ending="stopped improving", state_bytes=1)

    runs = {"attention": [run({2: 99, 4: 99, 8: 91})], "small": [run({2: 99, 4: 89, 8: 95})]}
    card = Scorecard(["recall"], {"recall": Findings("", [compare(runs)], [])})
    assert [record["pairs"] for record in card.records()] == [8, 2]
    assert [row[2] for row in card.tables()[1].rows] == ["pairs held", "8 or more", "2"]


@pytest.mark.parametrize(
    ("mixer", "has_positions"),
    [("forgetting", False), ("stick_breaking", False), ("forgetting,attention", True)],
)
def test_a_mixer_gets_its_papers_settings_unless_they_would_reach_another(mixer, has_positions):
    wanted = {} if has_positions else {"model.transformer.positions": "none"}
    assert paper_settings(variant_of(mixer)) == wanted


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
        (["--mixer=window", "--probes=scaling", "--large"], "--text"),
        (["--mixer=mamba2:state_size=512", "--probes=parity"], "cannot be matched"),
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
    assert all(0.5 < x["score"] < 8 and 3.5 < x["chance"] < 4.5 for x in records)
    assert {(x["steps"], x["parameters"]) for x in records} == {(3, records[0]["parameters"])}
    page = (tmp_path / "out/report.html").read_text()
    assert "<bdi>mine</bdi></b> " in page and "mixer_convolution=0" in page
    links = set(re.findall('href="(?!data:)(.*?)"', page))
    assert {"results.tex", "results.csv", "text/curves.pdf"} <= links
    assert all((tmp_path / "out" / link).exists() for link in links)
    assert (tmp_path / "out/results.tex").read_text().count(r"\begin{tabular}") == 5
    assert (tmp_path / "out/text/cost.pdf").read_bytes().startswith(b"%PDF")
    short, long = (
        json.loads(next(tmp_path.glob(f"out/text/runs/mine*/cost-{n}.json")).read_text())
        for n in (256, 1024)
    )
    assert long["state_bytes"] == pytest.approx(4 * short["state_bytes"], rel=0.01)

    listed = cli(*command, "--mixer=window", "--dry_run").runs
    assert {(state, name.split(",")[0]) for state, name, _ in listed} == {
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
