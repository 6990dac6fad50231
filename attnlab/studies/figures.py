"""A comparison's plots."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from attnlab.evaluation.metrics import label_of
from attnlab.reports.curves import (
    Band,
    draw_bands,
    draw_positions,
    lengths_of,
    loss_by_position,
    score_by_length,
    style_of,
)
from attnlab.reports.figures import fonts_for
from attnlab.studies.comparison import Comparison, Findings
from attnlab.studies.scaling import Scaling
from attnlab.studies.tuning import Tuning


def differences(comparison: Comparison) -> Figure:
    """Plots each run's score on the left, and each difference with its interval on the right."""
    variants = comparison.variants
    figure = Figure(figsize=(9, 1.3 + 0.4 * len(variants)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for row, variant in enumerate(variants):
        left.plot(variant.scores, [row] * len(variant.scores), "o", color=f"C{row}", alpha=0.6)
        if gap := variant.difference:
            right.plot([gap.low, gap.high], [row, row], color=f"C{row}")
            right.plot(gap.mean, row, "o", color=f"C{row}")
    right.axvline(0, color="0.6", linestyle=":")
    names = [variant.name for variant in variants]
    left.set_yticks(range(len(names)), names, parse_math=False, family=fonts_for("".join(names)))
    left.set(xlabel=f"{label_of(comparison.metric)}\n(a dot for each seed)")
    left.set_ylim(len(variants) - 0.5, -0.5)
    right.set(xlabel="difference from the baseline\n(with its interval)")
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(4))  # more long numbers would run into each other
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def curves(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = {"loss": "loss per token", comparison.metric: label_of(comparison.metric)}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        bands: list[Band] = []
        for variant in comparison.variants:
            runs = [
                {row["step"]: row.get(name, np.nan) for row in run.curve} for run in variant.runs
            ]
            steps = sorted({step for run in runs for step in run})
            # A run that has stopped keeps its last score, so that the mean stays over all seeds.
            last = [run[max(run)] if run else np.nan for run in runs]
            rows = [
                [run.get(step, end if step > max(run, default=0) else np.nan) for step in steps]
                for run, end in zip(runs, last, strict=True)
            ]
            bands.append((steps, np.array(rows)))
        draw_bands(axes, bands, "step", f"dev {title}")
        axes.set_xlim(left=0)
    _add_legend(figure, comparison)
    return figure


def by_length(comparisons: Sequence[Comparison]) -> Figure:
    """Plots the score against the length, over all tests that have the first test's metric.

    For a language model, it plots the loss by position in the longest window.
    """
    first, figure = comparisons[0], Figure(figsize=(7, 3.4), layout="constrained")
    comparisons = [
        comparison
        for comparison in comparisons
        if comparison.metric == first.metric and comparison.sample.corpus_kind != "harness"
    ] or [first]
    if "loss_by_position" in first.sample.metrics:
        longest = max(
            comparisons, key=lambda comparison: len(comparison.sample.metrics["loss_by_position"])
        )
        losses = ([run.metrics["loss_by_position"] for run in x.runs] for x in longest.variants)
        draw_positions(figure.subplots(), list(map(loss_by_position, losses)))
        _add_legend(figure, first)
        return figure
    items = [item for comparison in comparisons for item in comparison.sample.items]
    lengths, axis = lengths_of(items, first.sample.corpus)
    bands = []
    for per_test in zip(*(comparison.variants for comparison in comparisons), strict=True):
        runs = [
            np.concatenate(run)
            for run in zip(*(variant.counts for variant in per_test), strict=True)
        ]
        bands.append(score_by_length(first.scorer, lengths, runs))
    draw_bands(figure.subplots(), bands, axis, label_of(first.metric))
    _add_legend(figure, first)
    return figure


def by_state(comparison: Comparison) -> Figure:
    """Plots the score against the size of the decode state, with a bar that spans the seeds."""
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, variant in enumerate(comparison.variants):
        size, scores = (variant.median("state_bytes") or np.nan) / 1000, variant.scores
        axes.plot(size, scores.mean(), **style_of(index))  # type: ignore[arg-type]
        axes.vlines(size, scores.min(), scores.max(), color=f"C{index}")
    axes.set(xlabel="decoding state of one hypothesis, kB", ylabel=label_of(comparison.metric))
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure, comparison)
    return figure


def by_compute(scaling: Scaling) -> Figure:
    """Plots the score against training FLOPs, with a bar that spans the seeds."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(variant.name for variant in scaling.comparison.variants):
        points = sorted(
            (x for x in scaling.points if x.variant.name == name), key=lambda x: x.flops
        )
        flops, scores = [x.flops for x in points], [x.variant.scores for x in points]
        axes.plot(flops, list(map(np.mean, scores)), markersize=4, **style_of(index))  # type: ignore[arg-type]
        axes.vlines(flops, list(map(min, scores)), list(map(max, scores)), color=f"C{index}")
    axes.set(xlabel="training FLOPs", ylabel=label_of(scaling.comparison.metric), xscale="log")
    least, most = axes.get_xlim()
    if most > 5 * least:  # else Matplotlib's own labels, at every multiple, are far enough apart
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if most < 1000 * least else (1,)))
        axes.xaxis.set_major_formatter("{x:.0e}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure, scaling.comparison)
    return figure


def costs(findings: Findings) -> Figure:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = {
        "tokens_per_second": ("training tokens a second", 1),
        "memory_bytes": ("memory of a training pass, MB", 1e6),
        "state_bytes": ("decode state, kB", 1e3),
    }
    lengths = sorted({row["length"] for rows in findings.costs.values() for row in rows})
    for axes, (key, (title, unit)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for index, rows in enumerate(findings.costs.values()):
            values = [(row[key] or np.nan) / unit for row in rows]  # type: ignore[literal-required]
            axes.plot([row["length"] for row in rows], values, markersize=4, **style_of(index))
        axes.set(xlabel="tokens in the sequence", ylabel=title, xscale="log", yscale="log")
        axes.set_xticks(lengths, [f"{n:,}" for n in lengths])
        axes.set_xticks([], minor=True)
        axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure, findings.comparisons[0])
    return figure


def tuning_curves(tuning: Tuning, comparison: Comparison) -> Figure:
    """Plots each tuned setting with the others at their best. A ring marks the chosen value."""
    figure = Figure(figsize=(2.5 + 4.5 * len(tuning.grid), 3.4), layout="constrained")
    panels = figure.subplots(1, len(tuning.grid), squeeze=False)[0]
    for axes, (key, given) in zip(panels, tuning.grid.items(), strict=True):
        values = sorted(given) if all(type(x) in (int, float) for x in given) else list(given)
        for index, variant in enumerate(comparison.variants):
            best, top = tuning.best(variant.name)
            scores = np.full(len(values), np.nan)
            for run, score in tuning.trials[variant.name]:
                if {**run.point, key: None} == {**best.point, key: None}:
                    scores[values.index(run.point[key])] = score
            axes.plot(scores, markersize=4, **style_of(index))
            axes.scatter(values.index(best.point[key]), top, 130, "none", edgecolors=f"C{index}")
        axes.set_xticks(range(len(values)), list(map(str, values)), parse_math=False)
        axes.set(xlabel=key, ylabel=label_of(tuning.metric), title="on dev")
        axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure, comparison)
    return figure


def _add_legend(figure: Figure, comparison: Comparison) -> None:
    names = [variant.name for variant in comparison.variants]
    legend = figure.legend(
        figure.axes[0].lines, ["-"] * len(names), loc="outside right upper", frameon=False
    )
    # Given to `legend`, a name that starts with _ could be hidden, and one with $ a formula.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, family=fonts_for(name))
