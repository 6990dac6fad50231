"""Trains variants with several seeds, and tells which of their differences are real."""

import contextlib
import dataclasses
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from attnlab.commands.shared_flags import split_workdirs
from attnlab.config.resolve import checked, parse_value
from attnlab.config.settings import SETTINGS
from attnlab.errors import UserError
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate, write_atomically

if TYPE_CHECKING:
    from attnlab.studies.comparison import Findings
    from attnlab.studies.design import Study
    from attnlab.studies.plan import PlannedRun

log = logging.getLogger(__name__)

_MARKER = ".study"
_OWN = ("runs", "logs", "report.html", "results.md", "results.csv", "results.tex")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("config", None, "A Python file with get_study().", values)
    flags.DEFINE_string("workdir", None, "The study's folder. By default runs/FILE_NAME.", values)
    flags.DEFINE_string("metric", None, "The score to compare, in place of the study's.", values)
    flags.DEFINE_string("baseline", None, "The variant to compare with. Else the first.", values)
    trained = (
        "In place of --config: NAME=WORKDIR,WORKDIR,... once for each variant, baseline first."
    )
    flags.DEFINE_multi_string("compare", None, trained, values)
    flags.DEFINE_string("corpus", None, "With --compare: the test set. Else the runs' own.", values)
    define_training_flags(values)


def define_training_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("dry_run", False, "Check and list the runs, and train none.", values)
    flags.DEFINE_string("shard", None, "I/N: train only part I of N, counted from 0.", values)
    flags.DEFINE_list("seeds", None, "In place of the study's, as in 0,1,2.", flag_values=values)
    flags.DEFINE_bool("large", False, "Use the study's settings for accelerators.", values)
    at_once = "Runs side by side. By default one for each GPU, or without any for each core."
    flags.DEFINE_integer("jobs", None, at_once, lower_bound=1, flag_values=values)
    flags.DEFINE_bool("trust_code", False, "Run the plugins that stored runs hold.", values)


def settings_help() -> str:
    return "--config.KEY=VALUE changes a setting in every run. `attnlab train --help` lists them."


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if bool(values.config) == bool(values.compare):
        raise UserError(
            "Give either a study, as in --config=experiments/quick.py, or trained runs, as in "
            "--compare=old=runs/a --compare=new=runs/b."
        )
    name = Path(values.config).stem if values.config else "comparison"
    folder = study_folder(values.workdir or f"runs/{name}")
    if values.config and values.corpus:
        raise UserError("--corpus is for --compare. A study's file names test sets under `tests`.")
    if values.config:
        _train(values, overrides, folder)
    elif overrides or values.dry_run or values.shard or values.seeds or values.large:
        raise UserError("--compare trains nothing. Drop the flags that are for training.")
    else:
        _compare_trained(values, folder)


def study_folder(path: str) -> Path:
    folder = locate(path)
    if not (folder / _MARKER).exists() and any((folder / own).exists() for own in _OWN):
        raise UserError(f"{folder} holds files that are no study's. Choose another --workdir.")
    return folder


def _train(values: flags.FlagValues, overrides: dict[str, str], folder: Path) -> None:
    from attnlab.runs.config import parse_overrides
    from attnlab.studies.design import load_study

    study = load_study(values.config)
    if study.model and values.seeds:
        raise UserError("A study of one model trains nothing. Drop --seeds.")
    study = dataclasses.replace(study, metric=values.metric or study.metric)
    findings, failures = train_studies(
        {folder: study}, values, parse_overrides(overrides), folder, values.baseline
    )
    if findings:
        _report(findings[folder], folder)
    if failures:
        raise failures


def train_studies(
    studies: dict[Path, "Study"],
    values: flags.FlagValues,
    overrides: dict[str, Any],
    root: Path,
    baseline: str | None = None,
) -> tuple[dict[Path, "Findings"], UserError | None]:
    """Checks all, and then trains them. Returns what there is to report, and the failed runs."""
    from attnlab.studies.design import variant_settings

    shard, plans = _shard(values.shard), {}
    for folder, study in studies.items():
        given = [parse_value(text, None) for text in values.seeds] if values.seeds else study.seeds
        seeds = list(dict.fromkeys(checked("A seed", seed, SETTINGS["seed"]) for seed in given))
        variants = variant_settings(study, values.large, overrides)
        plans[study_folder(str(folder))] = (
            study,
            variants,
            seeds,
            _baseline_first(list(variants), baseline),
        )

    import jax

    jax.config.update("jax_platforms", "cpu")  # leaves the accelerators to the runs

    from attnlab.studies.running import Workers
    from attnlab.studies.study import StudyRunner

    runners = {
        folder: StudyRunner(study, variants, seeds, folder, values.trust_code)
        for folder, (study, variants, seeds, _) in plans.items()
    }
    if values.dry_run:
        for one in (run for runner in runners.values() for run in runner.listed(shard)):
            print(f"{_state(one)}\t{one}{' (tuning)' * one.is_trial}\t{one.folder}")
        return {}, None
    for folder in (root, *runners):
        write_atomically(folder / _MARKER, "")
    with contextlib.closing(Workers(values.jobs)) as workers:
        complete = []
        for folder, runner in runners.items():
            if folder != root:
                log.info("Study: %s", folder.name)
            complete.append(runner.train(shard, workers))
    findings = {
        folder: own
        for folder, runner in runners.items()
        if all(complete) and (own := runner.findings(plans[folder][-1]))
    }
    failures = {
        name if folder == root else f"{folder.name}, {name}": reason
        for folder, runner in runners.items()
        for name, reason in runner.failures().items()
    }
    if not failures:
        return findings, None
    count = max(sum(len(runner.listed(shard)) for runner in runners.values()), len(failures))
    return findings, UserError(
        f"{len(failures)} of {count} runs failed: {'; '.join(failures)}. The first: "
        f"{next(iter(failures.values()))} The same command tries again all that did not diverge."
    )


def _state(run: "PlannedRun") -> str:
    if run.is_finished():
        return "finished"
    if run.has_diverged():
        return "diverged"
    return "begun" if run.folder.exists() else "new"


def _baseline_first(names: list[str], baseline: str | None) -> list[str]:
    if baseline is not None and baseline not in names:
        raise UserError(f"There is no variant {baseline!r}. Choose from: {'; '.join(names)}.")
    return sorted(names, key=lambda name: name != baseline)


def _shard(text: str | None) -> slice:
    if text is None:
        return slice(None)
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard must be I/N with I from 0 to N - 1, as in 0/4, not {text!r}.")
    return slice(int(found[1]), None, int(found[2]))


def _compare_trained(values: flags.FlagValues, folder: Path) -> None:
    from attnlab.studies.design import require_plain_name

    workdirs: dict[str, list[Workdir]] = {}
    for given in values.compare:
        name, equals, paths = given.rpartition("=")
        if not equals or locate(given).exists():
            name = paths = given
        require_plain_name(name)
        workdirs.setdefault(name, []).extend(map(Workdir, split_workdirs(paths)))
    if len(workdirs) < 2:
        raise UserError("Give --compare once for each of two variants or more.")
    in_order = {name: workdirs[name] for name in _baseline_first(list(workdirs), values.baseline)}

    from attnlab.studies.study import compare_trained

    _report(
        compare_trained(in_order, values.metric, values.corpus or "", values.trust_code), folder
    )


def _report(findings: "Findings", folder: Path) -> None:
    from attnlab.studies.report import write_report
    from attnlab.studies.tables import as_text, tables_of

    print(as_text(tables_of(findings)), flush=True)
    write_atomically(folder / _MARKER, "")
    write_report(findings, folder)
    log.info("Report: %s", folder / "report.html")
