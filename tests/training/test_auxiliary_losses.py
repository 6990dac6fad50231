"""A loss that a plugin's mixer adds is shown for dev too, and in the report."""

import numpy as np
import pytest

import attnlab
from attnlab.reports.learning import learning_curves
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from tests.support import tiny_flags, write_reversals

PLUGIN = """
from attnlab.attention import Mixed, Mixer, register_mixer


@register_mixer("idle")
class Idle(Mixer):
    def initial_state(self, batch, capacity, dtype):
        return {}

    def mix(self, x, segments, positions, state, context):
        return Mixed(x, state, losses={"position": positions * 1.0, "rent": 0.25})
"""


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("is_text", [False, True], ids=["pairs", "text"])
def test_an_auxiliary_loss_is_measured_on_dev(cli, tmp_path, own_registries, is_text):
    (plugin := tmp_path / "idle.py").write_text(PLUGIN)
    own = {"model__decoder__mixers": "idle", "model__decoder__layers": 2, "train__steps": 2}
    if is_text:
        (corpus := tmp_path / "a.txt").write_text("a b c d " * 100)
        (dev := tmp_path / "dev.txt").write_text("d c b a d c b a d c b")
        own |= {"model__encoder__kind": "none", "data__window": 8, "data__running_text": True}
        lengths = [8, 3]
    else:
        corpus, dev = (write_reversals(tmp_path / f"{n}.tsv", n, seed=n) for n in (40, 7))
        lengths = [len(line.split()) // 2 + 1 for line in dev.read_text().splitlines()]
    outcome = cli(*tiny_flags(corpus, tmp_path / "run", plugins=plugin, data__dev=dev, **own))
    assert outcome.status == 0, outcome.err

    rows = read_metrics(Workdir(tmp_path / "run"))
    (row,) = [row for row in rows if row["split"] == "dev"]
    mean_position = np.hstack([np.arange(length) for length in lengths]).mean()
    assert (row["position_loss"], row["rent_loss"]) == pytest.approx((2 * mean_position, 0.5))
    assert row["loss"] == pytest.approx(
        attnlab.load(tmp_path / "run", trust_code=True).evaluate("dev")["loss"], rel=1e-4
    )
    assert any(
        "dev loss" in line and "rent_loss 0.500" in line for line in outcome.err.splitlines()
    )
    curves = learning_curves(rows, "perplexity", 2)
    for title, parts in (
        ("auxiliary loss: rent", ["rent_loss"]),
        ("loss per token, with auxiliary losses", ["loss", "rent_loss", "position_loss"]),
    ):
        lines = {line.get_label(): line.get_ydata() for line in curves[title].axes[0].lines}
        for split in ("train", "dev"):
            last = [row for row in rows if row["split"] == split][-1]
            assert lines[split][-1] == pytest.approx(sum(last[name] for name in parts))
