"""How a run has learnt: its learning curves, and a sentence on whether it had converged."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnlab.evaluation.metrics import DISTILLATION_LOSSES, METRICS, label_of
from attnlab.runs.metrics_log import MetricsRow

_STYLES: dict[str, dict] = {
    "train": {"color": "#5b8cc0"},
    "dev": {"color": "#c8501e", "marker": "o", "markersize": 4},
}
# A run has converged if the last fifth of its steps brought at most this share of its whole gain.
_LAST_STEPS, _NEGLIGIBLE_GAIN = 0.2, 0.02


def _distillation_loss(rows: Sequence[MetricsRow]) -> str | None:
    return next((name for name in DISTILLATION_LOSSES if any(name in row for row in rows)), None)


def learning_curves(rows: Sequence[MetricsRow], metric: str, best_step: int) -> dict[str, Figure]:
    """Draws each curve as a figure, by its title. The first is of the loss that was trained."""
    main = _distillation_loss(rows) or "loss"
    logged = {name for row in rows if row["split"] == "train" for name in row}
    auxiliary = sorted(name for name in logged if name.endswith("_loss"))
    title = DISTILLATION_LOSSES.get(main, "loss per token")
    sums = {  # each curve is the sum of these logged values
        f"{title}, with auxiliary losses" if auxiliary else title: [main, *auxiliary],
        f"dev {label_of(metric)}": [metric],
        "learning rate": ["learning_rate"],
        **{f"auxiliary loss: {name.removesuffix('_loss')}": [name] for name in auxiliary},
    }
    figures = {title: _curve(rows, names, title, best_step) for title, names in sums.items()}
    next(iter(figures.values())).axes[0].legend(edgecolor="none")
    return figures


def _curve(rows: Sequence[MetricsRow], names: Sequence[str], title: str, best_step: int) -> Figure:
    def points(split: str) -> list[tuple[int, float]]:
        complete = (row for row in rows if row["split"] == split and row.keys() >= {*names})
        return [(row["step"], sum(row[name] for name in names)) for row in complete]

    figure = Figure(figsize=(3.7, 3), layout="constrained")
    axes = figure.subplots()
    for split, style in _STYLES.items():
        if line := points(split):
            style = style | {"marker": "o"} if len(line) == 1 else style
            axes.plot(*zip(*line, strict=True), label=split, **style)
    for _, score in points("parent")[-1:]:
        axes.axhline(score, color="#2e7d4f", linestyle="--", linewidth=1, label="parent on dev")
    axes.axvline(best_step, color="0.6", linestyle=":", label="best checkpoint")
    axes.set_title(title, fontsize=11, parse_math=False)
    axes.set_xlabel("step")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def convergence(rows: Sequence[MetricsRow], metric: str, best_step: int, stopped_by: str) -> str:
    """Says whether the run had converged, was still improving, or never beat its start.

    It goes by the dev score that picks the best checkpoint.
    """
    if name := _distillation_loss(rows):
        label, sign, decimals = DISTILLATION_LOSSES[name], 1, 3
    else:
        name, label, decimals = metric, label_of(metric), METRICS[metric].decimals
        sign = -1 if METRICS[metric].higher_is_better else 1
    show = f"{{:.{decimals}f}}".format
    scores = {row["step"]: row[name] for row in rows if row["split"] == "dev" and name in row}
    if best_step == 0:
        return "The run never beat step 0, so these scores are those of the model before training."
    if stopped_by == "train.stop_at":
        return f"The run solved its task at step {best_step:,}, where it reached train.stop_at."
    earlier = [step for step in scores if step <= (1 - _LAST_STEPS) * max(scores)]
    if not earlier or best_step not in scores:
        return "The run has too few dev scores to tell whether it had converged."
    step = min(earlier, key=lambda step: sign * scores[step])
    first, before, best = scores[min(scores)], scores[step], scores[best_step]
    if all(score == first for score in scores.values()):
        return f"The run never beat its first dev score ({label}: {show(first)})."
    if before == best:
        return f"The run had converged: its dev score ({label}) was best by step {step:,}."
    change = f"from {show(before)} at step {step:,} to {show(best)} at step {best_step:,}"
    if abs(before - best) <= _NEGLIGIBLE_GAIN * abs(first - best):
        return f"The run had converged: its dev score ({label}) only went {change}."
    return f"The run was still improving: its dev score ({label}) went {change}."
