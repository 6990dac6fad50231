"""`attnlab scorecard`"""

import dataclasses
import json
import logging

import jax
from absl import flags

from attnlab.commands import study as study_command
from attnlab.errors import UserError, did_you_mean
from attnlab.runs.config import parse_overrides
from attnlab.runs.plugins import registries_restored, run_plugin
from attnlab.runtime.storage import locate
from attnlab.studies.probes import BASELINE, PROBES, studies, variant_of
from attnlab.studies.scorecard import Scorecard
from attnlab.studies.tables import as_text

log = logging.getLogger(__name__)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    jax.config.update("jax_platforms", "cpu")  # leaves the accelerators to the runs
    folder = study_command.study_folder(values.workdir or "runs/scorecard")
    probes = list(dict.fromkeys(values.probes or PROBES))
    if unknown := next((name for name in probes if name not in PROBES), None):
        raise UserError(
            f"There is no probe {unknown!r}.{did_you_mean(unknown, PROBES)} Choose from "
            f"{', '.join(PROBES)}."
        )
    given = parse_overrides(overrides)
    files = [*(values.plugins or ()), *given.pop("plugins", ())]
    if not (mixers := [name for name in values.mixer if name != BASELINE]):
        raise UserError(f"{BASELINE} is the baseline. Name another mixer to compare with it.")
    chosen = {PROBES[name].study: None for name in probes}
    if "text" not in chosen and (values.text or "data.window" in given):
        raise UserError(
            "--text and data.window are for the probes text and length. Add one to --probes."
        )
    designs = studies(values.text, values.large, given.pop("data.window", None))
    with registries_restored():
        for file in files:
            run_plugin(locate(file))
        variants = {BASELINE: {}, **{x: {**variant_of(x), "plugins": files} for x in mixers}}
    planned = {
        folder / name: dataclasses.replace(
            designs[name], variants=variants, question=PROBES[name].question
        )
        for name in chosen
    }
    findings, failures = study_command.train_studies(planned, values, given, folder)
    if findings:
        scorecard = Scorecard(probes, {path.name: of_study for path, of_study in findings.items()})
        print(
            json.dumps(scorecard.records())
            if values.json
            else as_text([scorecard.summary(), *scorecard.costs()]),
            flush=True,
        )
        scorecard.write(folder)
        log.info("Report: %s", folder / "report.html")
    if failures:
        raise failures
