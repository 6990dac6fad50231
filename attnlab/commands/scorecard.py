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
from attnlab.studies.earlier_probes import EARLIER_PROBES, earlier_studies, has_earlier_probes
from attnlab.studies.probes import (
    BASELINE,
    PROBES,
    SCALING,
    SCALING_QUESTION,
    paper_settings,
    studies,
    variant_of,
)
from attnlab.studies.scorecard import Scorecard, method_notes
from attnlab.studies.tables import as_text

log = logging.getLogger(__name__)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    jax.config.update("jax_platforms", "cpu")  # leaves the accelerators to the runs
    folder = study_command.study_folder(values.workdir or "runs/scorecard")
    is_earlier, given = has_earlier_probes(folder), parse_overrides(overrides)
    probes = _chosen_probes(values.probes, is_earlier)
    files = [*(values.plugins or ()), *given.pop("plugins", ())]
    if not (mixers := [name for name in values.mixer if name != BASELINE]):
        raise UserError(f"{BASELINE} is the baseline. Name another mixer to compare with it.")
    chosen = [*dict.fromkeys(name if name == SCALING else PROBES[name].study for name in probes)]
    if not {"text", SCALING} & {*chosen} and (values.text or "data.window" in given):
        raise UserError(
            "--text and data.window are for the probes text, repeats, length and scaling. Add one "
            "to --probes."
        )
    if values.large and SCALING in chosen and not values.text:
        raise UserError(
            "With --large, scaling trains on billions of tokens. Name a corpus in --text."
        )
    design = earlier_studies if is_earlier else studies
    designs = design(values.text, values.large, given.pop("data.window", None))
    with registries_restored():
        for file in files:
            run_plugin(locate(file))
        of_mixers = {name: variant_of(name) for name in mixers}
        from_papers = {
            name: {key: x for key, x in paper_settings(of_mixers[name]).items() if key not in given}
            for name in ([] if is_earlier else mixers)
        }
    variants = {x: {**from_papers.get(x, {}), **of_mixers[x], "plugins": files} for x in mixers}
    planned = {
        folder / name: dataclasses.replace(
            designs[name],
            variants={BASELINE: {}, **variants},
            question=SCALING_QUESTION if name == SCALING else PROBES[name].question,
        )
        for name in chosen
    }
    findings, failures = study_command.train_studies(planned, values, given, folder)
    if findings:
        by_study = {path.name: of_study for path, of_study in findings.items()}
        notes = [] if is_earlier else method_notes(from_papers, given)
        scorecard = Scorecard(probes, by_study, notes)
        shown = json.dumps(scorecard.records()) if values.json else as_text(scorecard.tables())
        print(shown, flush=True)
        scorecard.write(folder)
        log.info("Report: %s", folder / "report.html")
    if failures:
        raise failures


def _chosen_probes(asked: list[str] | None, is_earlier: bool) -> list[str]:
    probes, known = (
        [*dict.fromkeys(asked or (EARLIER_PROBES if is_earlier else PROBES))],
        [*PROBES, SCALING],
    )
    for name in probes:
        if name not in known:
            raise UserError(
                f"There is no probe {name!r}.{did_you_mean(name, known)} Choose from "
                f"{', '.join(known)}."
            )
        if is_earlier and name not in EARLIER_PROBES:
            raise UserError(f"This scorecard is older than {name}. Choose another --workdir.")
    if is_earlier:
        log.warning(
            "An earlier release began this scorecard, so it keeps that release's probes. They show "
            "how soon a mixer learns, more than what it can hold. For today's, choose another "
            "--workdir."
        )
    return probes
