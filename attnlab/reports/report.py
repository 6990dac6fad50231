"""A run's report, as one page: scores, curves, attention maps, samples and the worst items."""

from collections.abc import Callable, Mapping

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from attnlab.analysis.maps import attention_maps
from attnlab.config.layers import flatten
from attnlab.evaluation.evaluate import Evaluation, ItemRecord
from attnlab.evaluation.metrics import (
    METRICS,
    Scores,
    format_score,
    format_size,
    label_of,
    shown_metrics,
)
from attnlab.inference.teacher_forcing import attention_kinds
from attnlab.models.graph import frozen_names
from attnlab.reports.curves import draw_bands, lengths_of, position_figure, score_by_length
from attnlab.reports.figures import heat_map
from attnlab.reports.learning import convergence, learning_curves
from attnlab.reports.pages import data_uri, fill_page
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.progress import duration
from attnlab.runtime.storage import write_atomically
from attnlab.search.options import SearchOptions, search_options
from attnlab.trained.model import TrainedModel

_SAMPLES = 12
_WORST = 20
_MAPS = 4
_PROMPTS = 6
_LONGEST_MAP = 600  # characters


def write_report(
    workdir: Workdir,
    model: TrainedModel,
    options: SearchOptions,
    results: Scores,
    evaluation: Evaluation,
) -> None:
    config, metric = model.config, model.config.train.metric
    records = evaluation.records(metric)
    item_metric = METRICS[records[0]["metric"]]
    template, complete_samples = _BY_KIND[model.kind.name]
    # The samples are drawn at random, so that they flatter nothing.
    order = np.random.default_rng(0).permutation(len(records))
    samples = complete_samples(model, [records[index] for index in order[:_SAMPLES]])
    worst_first = sorted(
        filter(_is_wrong, records),
        key=lambda x: x["score"],
        reverse=not item_metric.higher_is_better,
    )

    attention = "cross" if model.graph.has_encoder else "decoder"
    attends = attention in attention_kinds(model.graph)
    pairs = [(sample["source"], sample["output"] or sample["reference"]) for sample in samples]
    drawn = [(x, y) for x, y in pairs if attends and x and len(x + y) < _LONGEST_MAP][:_MAPS]
    targets = [target for _, target in drawn] if model.kind.writes_outputs else None
    maps = attention_maps(model, [source for source, _ in drawn], targets, options)
    rows = read_metrics(workdir)
    curves = learning_curves(rows, metric, results["best_step"])
    page = fill_page(
        template,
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
        attends=attends,
        search=options.describe() if records[0]["log_prob"] is not None else "teacher forcing",
        time=duration(results["training_seconds"]),
        trainable=_trainable_parameters(model, results),
        verdict=convergence(rows, metric, results["best_step"], results["stopped_by"]),
        only_in_training=_only_in_training(config),
        curves={title: data_uri(figure) for title, figure in curves.items()},
        on_dev={
            name: format_score(metric, results[f"{name}_on_dev"])
            for name in ("parent", "best")
            if f"{name}_on_dev" in results
        },
        metric_label=label_of(metric),
        by_length=data_uri(_by_length(evaluation, metric, config.data.train)),
        samples=samples,
        worst=worst_first[:_WORST],
        item_label=label_of(records[0]["metric"]),
        maps=[(sentence, data_uri(heat_map(sentence, attention))) for sentence in maps],
    )
    write_atomically(workdir.report, page)


def _trainable_parameters(model: TrainedModel, results: Scores) -> int:
    """Reads the count from the results. Earlier releases stored only the patterns."""
    names = model.graph.shapes.keys()
    trained = names - frozen_names(model.config.train.freeze, names)
    return results.get("trainable_parameters", model.graph.count_parameters(trained))


def _only_in_training(config: ConfigDict) -> list[str]:
    """Names what made this run's training loss higher than its dev loss."""
    causes = {
        "dropout": config.model.dropout or config.model.attention.dropout,
        "label smoothing": config.train.label_smoothing and not config.train.teacher,
    }
    return [name for name, applies in causes.items() if applies]


def _is_wrong(record: ItemRecord) -> bool:
    if record["metric"] == "accuracy":  # there was no search, and so there is no output
        return record["score"] < 100
    return record["output"] not in record.get("references", [record["reference"]])


def _continued(model: TrainedModel, sections: list[ItemRecord]) -> list[ItemRecord]:
    """Makes each section's first words a prompt, and lets the language model continue it."""
    sections, prompts = sections[:_PROMPTS], []
    for section in sections:
        prompt = " ".join(section["reference"].split(" ")[:8])[:80].rstrip()
        while len(model.kind.input_ids(prompt)) >= model.config.data.window and len(prompt) > 1:
            prompt = prompt[:-1].rstrip()
        prompts.append(prompt)
    n_bests = model.generations(prompts, search_options(temperature=0.8, max_length=60))
    return [
        {
            **section,
            "source": prompt,
            "output": best.text[len(prompt) :],
            "reference": section["reference"][len(prompt) : len(best.text)],
        }
        for prompt, section, (best,) in zip(prompts, sections, n_bests, strict=True)
    ]


# For each kind of corpus: the page's template, and what gives the samples their outputs.
_BY_KIND: Mapping[str, tuple[str, Callable[[TrainedModel, list[ItemRecord]], list[ItemRecord]]]] = {
    "pairs": ("report.html", lambda model, samples: samples),
    "text": ("report_text.html", _continued),
}


def _by_length(evaluation: Evaluation, name: str, corpus: str) -> Figure:
    if losses := evaluation.metrics.get("loss_by_position"):
        return position_figure(losses)
    figure, metric = Figure(figsize=(5, 3), layout="constrained"), METRICS[name](evaluation.units)
    lengths, axis = lengths_of(evaluation.items, corpus)
    band = score_by_length(metric, lengths, [metric.counts(evaluation.items)])
    draw_bands(figure.subplots(), [band], axis, label_of(name))
    return figure
