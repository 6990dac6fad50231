"""Line plots that a run's report and a study's share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnlab.data.builtin import task_of
from attnlab.data.examples import Item
from attnlab.evaluation.metrics import Metric

_MOST_BINS = 8
_FEWEST_IN_A_BIN = 20
_MARKERS = "osD^vPX*<>hp"  # more than there are colours

Band = tuple[Sequence[float], np.ndarray]  # x, and a row of y for each run


def score_by_length(metric: Metric, lengths: np.ndarray, runs: Sequence[np.ndarray]) -> Band:
    """Scores each run's counts in bins of items of similar length, and about equal size."""
    count = min(max(len(lengths) // _FEWEST_IN_A_BIN, 1), _MOST_BINS)
    bins = np.searchsorted(np.quantile(lengths, np.arange(1, count) / count), lengths)
    members = [bins == index for index in np.unique(bins)]
    scores = [[metric.score(run[inside].sum(axis=0)) for inside in members] for run in runs]
    return [lengths[inside].mean() for inside in members], np.array(scores)


def loss_by_position(runs: Sequence[Sequence[float]]) -> Band:
    """Averages the later positions in bins that widen, to calm the noise."""
    length = min(map(len, runs))
    edges = np.unique(np.geomspace(1, length + 1, 20).round().astype(int)) - 1
    means = [np.add.reduceat(run[:length], edges[:-1]) / np.diff(edges) for run in runs]
    return ((edges[:-1] + edges[1:] + 1) / 2).tolist(), np.array(means)


def draw_positions(axes: Axes, bands: Sequence[Band]) -> None:
    draw_bands(axes, bands, "position in the window", "loss, nats a token")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")


def position_figure(losses: Sequence[float]) -> Figure:
    figure = Figure(figsize=(5, 3), layout="constrained")
    draw_positions(figure.subplots(), [loss_by_position([losses])])
    return figure


def lengths_of(items: Sequence[Item], corpus: str) -> tuple[np.ndarray, str]:
    """Measures the items in the unit that suits the corpus. Also returns the axis's label."""
    task = task_of(corpus)
    lengths = np.array([item.length for item in items]) / task.tokens_per_unit
    return lengths, f"input length in {task.unit}"


def style_of(index: int) -> dict[str, str]:
    """Styles a variant's line. The colours repeat after ten, and the kind of line then changes."""
    line = ("-", "--", ":")[index // 10 % 3]
    return {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)], "linestyle": line}


def draw_bands(axes: Axes, bands: Sequence[Band], x_name: str, y_name: str) -> None:
    """Draws each variant's mean over seeds, in a band from the least to the greatest seed."""
    for index, (x, rows) in enumerate(bands):
        axes.plot(x, np.nanmean(rows, axis=0), markersize=4, **style_of(index))  # type: ignore[arg-type]
        least, greatest = np.nanmin(rows, axis=0), np.nanmax(rows, axis=0)
        axes.fill_between(x, least, greatest, color=f"C{index}", alpha=0.15, lw=0)
    axes.set(xlabel=x_name, ylabel=y_name)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
