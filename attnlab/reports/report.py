"""One page that needs no other file: scores, curves, sample outputs and attention maps."""

import base64
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from attnlab.config.settings import flatten
from attnlab.evaluation.evaluate import Item
from attnlab.evaluation.metrics import LABELS
from attnlab.inference.translator import Translator
from attnlab.inspection.figures import heat_map, render
from attnlab.progress import duration
from attnlab.reports.curves import learning_curves
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.search.options import SearchOptions
from attnlab.storage import write_atomically

_SAMPLES = 12
_MAPS = 4


def write_report(
    workdir: Workdir,
    translator: Translator,
    options: SearchOptions,
    results: dict[str, Any],
    items: list[Item],
) -> None:
    config = translator.config
    # Drawn blindly, so that the samples flatter nothing.
    drawn = np.random.default_rng(0).permutation(len(items))[:_SAMPLES]
    samples = [items[index] for index in drawn]
    shown = [item for item in samples if item.source and len(item.source + item.output) < 600]
    sentences = translator.attention(
        [item.source for item in shown[:_MAPS]], [item.output for item in shown[:_MAPS]], options
    )
    curves = learning_curves(read_metrics(workdir), config.train.metric, results["best_step"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html").render(
        name=workdir.path.name,
        config=config,
        settings=flatten(config),
        results=results,
        labels=LABELS,
        search=options.describe(),
        time=duration(results["training_seconds"]),
        curves=_data_uri(curves),
        samples=samples,
        maps=[(s, _data_uri(heat_map(s, "cross"))) for s in sentences if "cross" in s.weights],
        too_long=not sentences,
    )
    write_atomically(workdir.report, page)


def _data_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode()
