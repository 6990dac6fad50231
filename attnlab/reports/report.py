"""A run's report, as one page: scores, curves, attention maps, samples and the worst items."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnlab.analysis.maps import attention_maps
from attnlab.config.layers import flatten
from attnlab.evaluation.evaluate import Evaluation
from attnlab.evaluation.metrics import METRICS, format_score, format_size, label_of, shown_metrics
from attnlab.inference.teacher_forcing import attention_kinds
from attnlab.reports.curves import draw_bands, lengths_of, position_figure, score_by_length
from attnlab.reports.figures import heat_map
from attnlab.reports.pages import data_uri, fill_page
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.progress import duration
from attnlab.runtime.storage import write_atomically
from attnlab.search.options import SearchOptions, search_options

if TYPE_CHECKING:
    from attnlab.model import Model

_SAMPLES = 12
_WORST = 20
_MAPS = 4
_PROMPTS = 6
_LONGEST_MAP = 600  # characters
_STYLES: dict[str, dict[str, Any]] = {
    "train": {"color": "#8aa9c9"},
    "dev": {"color": "#c8501e", "marker": "o", "markersize": 4},
}


def write_report(
    workdir: Workdir,
    model: "Model",
    options: SearchOptions,
    results: dict[str, Any],
    evaluation: Evaluation,
) -> None:
    config, metric = model.config, model.config.train.metric
    records = evaluation.records(metric)
    model.compiled.once = True  # it runs on a few samples
    # Drawn blindly, so that the samples flatter nothing.
    samples = [records[at] for at in np.random.default_rng(0).permutation(len(records))[:_SAMPLES]]
    if model.requests.is_text:
        samples = _continued(model, [one["reference"] for one in samples[:_PROMPTS]])
    sign = 1 if METRICS[records[0]["metric"]].higher_is_better else -1
    teacher_forced = records[0]["metric"] == "accuracy"
    wrong = [
        one
        for one in records
        if (
            one["score"] < 100
            if teacher_forced
            else one["output"] not in one.get("references", [one["reference"]])
        )
    ]

    kind = "cross" if model.compiled.graphs[0].has_encoder else "decoder"
    attends = kind in attention_kinds(model.compiled.graphs[0])
    shown = [
        (one["source"], one["output"] or one["reference"])
        for one in samples
        if attends
        and one["source"]
        and len(one["source"] + (one["output"] or one["reference"])) < _LONGEST_MAP
    ][:_MAPS]
    sources, targets = [source for source, _ in shown], [target for _, target in shown]
    maps = attention_maps(model, sources, None if model.requests.is_text else targets, options)
    page = fill_page(
        "report.html",
        name=workdir.path.name,
        config=config,
        settings=flatten(config),
        results=results,
        commands=workdir.commands(),
        scores={
            name: (label_of(name), format_score(name, results[name]))
            for name in shown_metrics(results, metric, config.data.lexicon)
        },
        size=format_size(results),
        is_text=model.requests.is_text,
        attends=attends,
        search=options.describe() if records[0]["log_prob"] is not None else "teacher forcing",
        time=duration(results["training_seconds"]),
        curves=data_uri(learning_curves(read_metrics(workdir), metric, results["best_step"])),
        on_dev={
            name: format_score(metric, results[f"{name}_on_dev"])
            for name in ("parent", "best")
            if f"{name}_on_dev" in results
        },
        metric_label=label_of(metric),
        by_length=data_uri(_by_length(evaluation, metric, config.data.train)),
        samples=samples,
        worst=sorted(wrong, key=lambda one: sign * one["score"])[:_WORST],
        item_label=label_of(records[0]["metric"]),
        maps=[(one, data_uri(heat_map(one, kind))) for one in maps],
    )
    write_atomically(workdir.report, page)


def _continued(model: "Model", sections: list[str]) -> list[dict[str, Any]]:
    """Each section's first words, the model's next ones, and its own."""
    prompts = [" ".join(text.split(" ")[:8])[:80].rstrip() for text in sections]
    for at in range(len(prompts)):
        while (
            len(model.tokenize(prompts[at]).ids) >= model.requests.window and len(prompts[at]) > 1
        ):
            prompts[at] = prompts[at][:-1].rstrip()
    found = model.generations(prompts, search_options(temperature=0.8, max_length=60))
    return [
        {
            "source": prompt,
            "output": best.text[len(prompt) :],
            "reference": own[len(prompt) : len(best.text)],
        }
        for prompt, own, (best,) in zip(prompts, sections, found, strict=True)
    ]


def _by_length(evaluation: Evaluation, name: str, corpus: str) -> Figure:
    if losses := evaluation.metrics.get("loss_by_position"):
        return position_figure(losses)
    figure, metric = Figure(figsize=(5, 3), layout="constrained"), METRICS[name](evaluation.units)
    lengths, axis = lengths_of(evaluation.items, corpus)
    band = score_by_length(metric, lengths, [metric.counts(evaluation.items)])
    draw_bands(figure.subplots(), [band], axis, label_of(name))
    return figure


def learning_curves(rows: list[dict[str, Any]], metric: str, best_step: int) -> Figure:
    titles = {"loss": "loss per token", metric: f"dev {label_of(metric)}"}
    titles["learning_rate"] = "learning rate"
    logged = {name for row in rows if row["split"] == "train" for name in row}
    for name in sorted(name for name in logged if name.endswith("_loss")):
        titles[name] = f"auxiliary loss: {name.removesuffix('_loss')}"
    row_count = math.ceil(len(titles) / 3)
    figure = Figure(figsize=(10.5, 3 * row_count), layout="constrained")
    for number, (name, title) in enumerate(titles.items(), start=1):
        axes = figure.add_subplot(row_count, 3, number)
        for split, style in _STYLES.items():
            points = [(r["step"], r[name]) for r in rows if r["split"] == split and name in r]
            if points:
                style = style | {"marker": "o"} if len(points) == 1 else style
                axes.plot(*zip(*points, strict=True), label=split, **style)
        for score in [r[name] for r in rows if r["split"] == "parent" and name in r][-1:]:
            axes.axhline(score, color="#2e7d4f", linestyle="--", linewidth=1, label="parent on dev")
        axes.axvline(best_step, color="0.6", linestyle=":", label="best checkpoint")
        axes.set_title(title, fontsize=11, parse_math=False)
        axes.set_xlabel("step")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if name == "loss":
            axes.legend(edgecolor="none")
    return figure
