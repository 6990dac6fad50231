"""What a run's report says about its training."""

import pytest

import attnlab
from attnlab.reports.learning import convergence
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from tests.support import TINY, tiny_config


@pytest.mark.parametrize(
    ("name", "scores", "best_step", "words"),
    [
        ("bleu", [5, 20, 28, 30, 30.2], 500, "had converged"),
        ("bleu", [5, 30, 28, 27, 26], 200, "had converged"),
        ("bleu", [5, 10, 15, 20, 25], 500, "still improving: its dev score (BLEU) went from 20.00"),
        ("bleu", [0, 0, 0, 0, 0], 500, "never beat its first"),
        ("bleu", [7], 100, "too few"),
        ("perplexity", [90, 50, 40, 35, 30], 500, "still improving"),
        ("perplexity", [30, 35, 40, 50, 90], 0, "never beat step 0"),
        ("kl", [0.9, 0.5, 0.4, 0.3, 0.2], 500, "(KL from the teacher) went from 0.300"),
    ],
)
def test_the_sentence_on_convergence(name, scores, best_step, words):
    rows = [{"split": "dev", "step": 100 * n, name: x} for n, x in enumerate(scores, start=1)]
    metric = "perplexity" if name == "kl" else name
    assert words in convergence(rows, metric, best_step, "train.steps")


def test_a_short_run_has_curves(corpus, tmp_path):
    usual = {key: x for key, x in TINY.items() if not key.endswith("_every")}
    config = attnlab.load_config(
        "transformer", usual | {"data.train": str(corpus), "train.steps": 20}
    )
    attnlab.train(config, tmp_path)
    rows = read_metrics(Workdir(tmp_path))
    assert [row["step"] for row in rows if row["split"] == "train"] == [*range(1, 21)]
    assert [row["step"] for row in rows if row["split"] == "dev"] == [5, 10, 15, 20]


def test_a_fine_tune_that_changed_nothing_says_so(undisturbed, corpus, tmp_path):
    own = {"train__learning_rate": 0.0, "train__freeze": "*,-output_bias", "model__dropout": 0.0}
    config = tiny_config(
        corpus, train__init_from=str(undisturbed), train__label_smoothing=0.0, **own
    )
    attnlab.train(config, tmp_path)
    page = " ".join((tmp_path / "report.html").read_text().split()).partition("All settings")[0]
    trainable = attnlab.load(tmp_path).params["output_bias"].size
    assert '<p class="verdict">The run never beat step 0' in page
    assert f"of which {trainable} are trainable. Its parent is <code>{undisturbed}</code>" in page
    assert "The training loss includes" not in page
