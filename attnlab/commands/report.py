"""Draws the report.html of a run that has none, as a study's runs do."""

import logging

from absl import flags

from attnlab.errors import UserError
from attnlab.runs.workdir import Workdir

log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "A run that has finished.", values)
    flags.DEFINE_bool("trust_code", False, "Run the plugins that the workdir holds.", values)


def run(values: flags.FlagValues) -> None:
    if not values.workdir:
        raise UserError("Name the run's folder, as in --workdir=runs/default.")

    from attnlab.evaluation.evaluate import evaluate, examples_of
    from attnlab.model import load
    from attnlab.reports.report import write_report
    from attnlab.search.options import search_options

    workdir = Workdir(values.workdir)
    model = load(values.workdir, trust_code=values.trust_code, precision="highest")
    if not (results := workdir.read_results()):
        raise UserError(f"{workdir} has no results.json. Repeat its command to finish it.")
    config, split = model.config, results["split"]
    examples = examples_of(workdir.read_split(split), config.data, config.train[f"{split}_items"])
    options = search_options(config.search)
    evaluation = evaluate(model.without_warnings(), examples, options, verbose=True)
    write_report(
        workdir, model.without_warnings(), options, results | evaluation.metrics, evaluation
    )
    log.info("Report: %s", workdir.report)
