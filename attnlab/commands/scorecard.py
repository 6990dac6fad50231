"""Runs six probes on a mixer beside attention, each tuned and with seeds."""

import dataclasses
import json
import logging

from absl import flags

from attnlab.commands import study as study_command
from attnlab.commands.study import settings_help as settings_help
from attnlab.errors import UserError, did_you_mean

log = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    meaning = (
        "A mixer or normaliser, or a pattern such as gated_delta,attention. Settings may follow, "
        "as in window:size=16. Give it once for each."
    )
    flags.DEFINE_multi_string("mixer", None, meaning, values)
    flags.DEFINE_list("plugins", [], "Python files that register mixers, parted by commas.", values)
    probes = "Only these of recall, fuzzy_recall, selective_copy, parity, text and length."
    flags.DEFINE_list("probes", None, probes, values)
    flags.DEFINE_string(
        "text", None, "The corpus for text and length. Else Python's own source.", values
    )
    flags.DEFINE_string(
        "workdir", None, "Holds a study for each probe. By default runs/scorecard.", values
    )
    flags.DEFINE_bool(
        "json", False, "Print a list with an object for each mixer and probe.", values
    )
    study_command.define_training_flags(values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if not values.mixer:
        raise UserError("Name a mixer, as in --mixer=forgetting or --mixer=mine --plugins=mine.py.")
    folder = study_command.study_folder(values.workdir or "runs/scorecard")

    from attnlab.runs.config import parse_overrides
    from attnlab.runs.plugins import registries_restored, run_plugin
    from attnlab.runtime.storage import locate
    from attnlab.studies.probes import BASELINE, PROBES, studies, variant_of
    from attnlab.studies.scorecard import Scorecard
    from attnlab.studies.tables import as_text

    probes = list(dict.fromkeys(values.probes or PROBES))
    if unknown := next((name for name in probes if name not in PROBES), None):
        raise UserError(
            f"There is no probe {unknown!r}.{did_you_mean(unknown, PROBES)} Choose from "
            f"{', '.join(PROBES)}."
        )
    given = parse_overrides(overrides)
    files = [*values.plugins, *given.pop("plugins", ())]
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
        scorecard = Scorecard(probes, {path.name: own for path, own in findings.items()})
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
