"""Learning curves from the rows of `metrics.jsonl`."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnlab.evaluation.metrics import LABELS

_STYLES: dict[str, dict[str, Any]] = {
    "train": {"color": "#8aa9c9"},
    "dev": {"color": "#c8501e", "marker": "o", "markersize": 4},
}


def learning_curves(rows: list[dict[str, Any]], metric: str, best_step: int) -> Figure:
    titles = {"loss": "loss per token", metric: f"dev {LABELS[metric]}"}
    titles["learning_rate"] = "learning rate"
    figure = Figure(figsize=(10.5, 3), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for split, style in _STYLES.items():
            points = [(r["step"], r[name]) for r in rows if r["split"] == split and name in r]
            if points:
                lone = {"marker": "o"} if len(points) == 1 else {}
                axes.plot(*zip(*points, strict=True), label=split, **style | lone)
        axes.axvline(best_step, color="0.6", linestyle=":", label="best checkpoint")
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("step")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if name == "loss":
            axes.legend(frameon=False)
    return figure
