"""A whole run: set up, train, score the best checkpoint, and write the report."""

import contextlib
import logging
from typing import Any

from ml_collections import ConfigDict

from attnlab.evaluation.evaluate import evaluate, group_references
from attnlab.progress import Progress
from attnlab.reports.report import write_report
from attnlab.runs.checkpoints import choose_steps, load_params
from attnlab.runs.workdir import Workdir
from attnlab.search.options import search_options
from attnlab.training.loop import Trainer
from attnlab.training.setup import Run, set_up

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: Workdir) -> dict[str, Any]:
    """Returns the content of `results.json`."""
    run = set_up(config, workdir)
    with workdir.locked():
        run.write()
        trainer = Trainer(run)
        stopped_by = trainer.train()
        results = workdir.read_results()
        wanted = {"step": trainer.history.step, "search": run.config.search.to_dict()}
        if not workdir.report.exists() or any(results.get(k) != v for k, v in wanted.items()):
            results = _finish(run, trainer, wanted | {"stopped_by": stopped_by})
    log.info("Report: %s", workdir.report)
    return results


def _finish(run: Run, trainer: Trainer, facts: dict[str, Any]) -> dict[str, Any]:
    translator, options = trainer.translator, search_options(run.config.search)
    (best_step,) = choose_steps(run.workdir)
    translator.engine.use([load_params(run.workdir, [best_step], run.blueprint.shapes)])
    split = "test" if "test" in run.splits else "dev"
    if split == "dev":
        log.info("There is no data.test, so the final scores are on dev, which chose the model.")
    log.info("Scoring step %d on %s, %s.", best_step, split, options.describe())
    items = len(group_references(run.splits[split], run.config.data.lexicon))
    with contextlib.closing(Progress("line", items)) as progress:
        evaluation = evaluate(translator, run.splits[split], options, progress.advance)
    results = {
        "split": split,
        **evaluation.metrics,
        **facts,
        "best_step": best_step,
        "parameters": run.blueprint.parameter_count,
        "training_seconds": round(trainer.history.seconds, 1),
        "device_count": trainer.mesh.size,
    }
    write_report(run.workdir, translator, options, results, evaluation.items)
    run.workdir.write_results(results)  # last: it marks the report as current
    return results
