"""`attnlab study`"""

import contextlib
import dataclasses
import logging
import re
from pathlib import Path

import jax
from absl import flags

from attnlab.commands.chosen import split_workdirs
from attnlab.config.resolve import checked, parse_value
from attnlab.config.settings import SETTINGS
from attnlab.errors import UserError
from attnlab.runs.config import parse_overrides
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate, write_atomically
from attnlab.studies import report
from attnlab.studies.comparison import Findings
from attnlab.studies.design import (
    Settings,
    Study,
    load_study,
    require_plain_name,
    size_folder,
    studies_by_size,
    variant_settings,
)
from attnlab.studies.planned_run import PlannedRun
from attnlab.studies.running import Workers
from attnlab.studies.scaling import Scaling
from attnlab.studies.study import StudyRunner, compare_trained, train_together
from attnlab.studies.tables import as_text, budget_table, tables_of

log = logging.getLogger(__name__)

_MARKER = ".study"
_STUDY_FILES = ("runs", "logs", "report.html", "results.md", "results.csv", "results.tex")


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
    if not (folder / _MARKER).exists() and any((folder / name).exists() for name in _STUDY_FILES):
        raise UserError(f"{folder} holds files that are no study's. Choose another --workdir.")
    return folder


def _train(values: flags.FlagValues, overrides: dict[str, str], folder: Path) -> None:
    jax.config.update("jax_platforms", "cpu")  # leaves the accelerators to the runs
    study = load_study(values.config)
    if study.model and values.seeds:
        raise UserError("A study of one model trains nothing. Drop --seeds.")
    study = dataclasses.replace(study, metric=values.metric or study.metric)
    findings, failures = train_studies(
        {folder: study}, values, parse_overrides(overrides), folder, values.baseline
    )
    if isinstance(of_study := findings.get(folder), Scaling):
        print(as_text(report.tables_with_sizes(of_study)), flush=True)
        report.write_scaling_report(of_study, study.question or folder.name, folder)
        log.info("Report: %s", folder / "report.html")
    elif of_study:
        _report(of_study, folder)
    if failures:
        raise failures


def train_studies(
    studies: dict[Path, Study],
    values: flags.FlagValues,
    overrides: Settings,
    root: Path,
    baseline: str | None = None,
) -> tuple[dict[Path, Findings | Scaling], UserError | None]:
    """Checks and then trains all studies. Returns the findings, and an error for failed runs.

    A study with sizes is trained as one study for each size, each in a folder of its own.
    """
    plain: dict[Path, Study] = {}
    for folder, study in studies.items():
        sized = studies_by_size(study) if study.sizes else {}
        plain |= {folder / size_folder(size): x for size, x in sized.items()} or {folder: study}
    findings, failures = _train_plain_studies(plain, values, overrides, root, baseline)
    results: dict[Path, Findings | Scaling] = {}
    for folder, study in studies.items():
        folders = {size: folder / size_folder(size) for size in study.sizes}
        if by_size := {size: findings[path] for size, path in folders.items() if path in findings}:
            results[folder] = Scaling(by_size)
        elif folder in findings:
            results[folder] = findings[folder]
    return results, failures


def _train_plain_studies(
    studies: dict[Path, Study],
    values: flags.FlagValues,
    overrides: Settings,
    root: Path,
    baseline: str | None,
) -> tuple[dict[Path, Findings], UserError | None]:
    shard, runners, variant_names = _shard(values.shard), {}, {}
    for folder, study in studies.items():
        if values.seeds:  # the user has said which seeds to train
            study = dataclasses.replace(study, most_seeds=0)
        given = [parse_value(text, None) for text in values.seeds] if values.seeds else study.seeds
        seeds = list(dict.fromkeys(checked("A seed", seed, SETTINGS["seed"]) for seed in given))
        variants = variant_settings(study, values.large, overrides)
        variant_names[folder] = _baseline_first(list(variants), baseline)
        study_folder(str(folder))
        try:
            runners[folder] = StudyRunner(study, variants, seeds, folder, values.trust_code)
        except UserError as error:
            if folder == root:
                raise
            raise UserError(f"{folder.relative_to(root)}: {error}") from error
    if values.dry_run:
        _print_plan(runners, shard, root)
        return {}, None

    for folder in {root, *runners, *(x.parent for x in runners if x != root)}:
        write_atomically(folder / _MARKER, "")
    with contextlib.closing(Workers(values.jobs)) as workers:
        by_name = {"" if x == root else str(x.relative_to(root)): runners[x] for x in runners}
        train_together(by_name, shard, workers)
    complete = [runner.is_complete(shard) for runner in runners.values()]
    findings = {
        folder: of_study
        for folder, runner in runners.items()
        if all(complete) and (of_study := runner.findings(variant_names[folder]))
    }
    failures = {
        name if folder == root else f"{folder.relative_to(root)}, {name}": reason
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


def _print_plan(runners: dict[Path, StudyRunner], shard: slice, root: Path) -> None:
    """Prints a line for each run that is known yet, and then what each study will cost."""
    for run in (run for runner in runners.values() for run in runner.listed(shard)):
        print(f"{_state(run)}\t{run}{' (tuning)' if run.is_trial else ''}\t{run.folder}")
    trials = seeds = 0
    for folder, runner in runners.items():
        if budgets := runner.budgets():
            title = "variant" if folder == root else str(folder.relative_to(root))
            print(f"\n{as_text([budget_table(title, budgets)])}")
        trials += sum(count for _, count, _ in budgets.values())
        seeds += sum(count for _, _, count in budgets.values())
    if seeds:
        print(
            f"\n{trials + seeds} runs: {trials} trials and {seeds} runs of seeds. A run that stops "
            f"early takes less, and tuning or split seeds may add runs."
        )


def _state(run: PlannedRun) -> str:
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
    parts = re.fullmatch(r"(\d+)/(\d+)", text)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise UserError(f"--shard must be I/N with I from 0 to N - 1, as in 0/4, not {text!r}.")
    return slice(int(parts[1]), None, int(parts[2]))


def _compare_trained(values: flags.FlagValues, folder: Path) -> None:
    workdirs: dict[str, list[Workdir]] = {}
    for given in values.compare:
        name, equals, paths = given.rpartition("=")
        if not equals or locate(given).exists():
            name = paths = given
        require_plain_name(name)
        workdirs.setdefault(name, []).extend(split_workdirs(paths))
    if len(workdirs) < 2:
        raise UserError("Give --compare once for each of two variants or more.")
    in_order = {name: workdirs[name] for name in _baseline_first(list(workdirs), values.baseline)}
    _report(
        compare_trained(in_order, values.metric, values.corpus or "", values.trust_code), folder
    )


def _report(findings: Findings, folder: Path) -> None:
    print(as_text(tables_of(findings)), flush=True)
    write_atomically(folder / _MARKER, "")
    report.write_report(findings, folder)
    log.info("Report: %s", folder / "report.html")
