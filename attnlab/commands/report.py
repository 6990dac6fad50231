"""`attnlab report`"""

import logging

from absl import flags

from attnlab.errors import UserError
from attnlab.evaluation.evaluate import evaluate, final_test_set
from attnlab.reports.report import write_report
from attnlab.runs.workdir import Workdir
from attnlab.search.options import search_options
from attnlab.trained.loading import load_trained

log = logging.getLogger(__name__)


def run(values: flags.FlagValues) -> None:
    workdir = Workdir(values.workdir)
    model = load_trained([workdir], trust_code=values.trust_code, precision="highest")
    if not (results := workdir.read_results()):
        raise UserError(f"{workdir} has no results.json. Repeat its command to finish it.")
    model, options = model.without_warnings(), search_options(model.config.search)
    evaluation = evaluate(model, final_test_set(model).examples, options, verbose=True)
    write_report(workdir, model, options, results | evaluation.metrics, evaluation)
    log.info("Report: %s", workdir.report)
