"""A study from start to end: tune each variant, train its seeds, and compare."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.config.inherit import is_import
from attnlab.config.layers import override
from attnlab.errors import UserError
from attnlab.runs.checkpoints import load_history
from attnlab.runs.config import resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.plugins import registries_restored, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.studies.comparison import Findings, chosen_metric, compare
from attnlab.studies.design import Study
from attnlab.studies.identity import effective_settings
from attnlab.studies.outcomes import Outcome, measure
from attnlab.studies.plan import PlannedRun, plan_variants, twin_notes
from attnlab.studies.running import run_all
from attnlab.studies.tuning import Tuning
from attnlab.training.configuring import run_plugins
from attnlab.training.optimizer import CHOICES

log = logging.getLogger(__name__)

_NOT_TUNED = (
    "Nothing was tuned: each verdict holds for one shared setting, such as the learning rate, "
    "which may suit the variants unequally. `tune` searches it for each."
)


class StudyRunner:
    """Making one checks everything, and trains nothing."""

    def __init__(
        self,
        study: Study,
        configs: Mapping[str, ConfigDict],
        seeds: Sequence[int],
        metric: str | None,
        folder: Path,
        trust_code: bool = False,
    ) -> None:
        self._study, self._seeds, self._metric = study, seeds, metric
        self._variants = plan_variants(configs, folder, study.tune, study.tests, trust_code)
        self._notes = twin_notes(self._variants)
        first = next(iter(self._variants.values()))[0].config
        run_plugins(override(first, {}))  # they may register the metric
        self._tuned_metric = chosen_metric(metric, first.train.metric, first.data.running_text)
        self.trials = [
            dataclasses.replace(run.with_seed(seeds[0]), is_trial=True)
            for runs in self._variants.values()
            for run in (runs if study.tune else ())
        ]
        self.failures: dict[str, str] = {}
        for note in self._notes:
            log.warning("%s", note)

    def _tuning(self) -> Tuning | None:
        return (
            Tuning.read(self._study.tune, self._tuned_metric, self.trials) if self.trials else None
        )

    def _is_tuned(self) -> bool:
        return not any(trial.missing() for trial in self.trials)

    def runs(self) -> list[PlannedRun]:
        """Seed by seed, so that an interrupted study has something of every variant."""
        chosen = [runs[0] for runs in self._variants.values()]
        if tuning := self._tuning():
            chosen = [dataclasses.replace(tuning.best(n)[0], is_trial=False) for n in tuning.trials]
        return [run.with_seed(seed) for seed in self._seeds for run in chosen]

    def listed(self, shard: slice) -> list[PlannedRun]:
        """As far as they are known: the seeds' runs follow from the trials."""
        return self.trials[shard] + (self.runs()[shard] if self._is_tuned() else [])

    def train(self, shard: slice, jobs: int | None) -> bool:
        """Returns whether there is something to report, and not a wait for other shards."""
        is_shard = shard != slice(None)
        if self.trials:
            # A trial that fails, as by too high a learning rate, only rules its value out.
            failed = run_all(self.trials[shard], jobs)
            self._notes += [f"A trial failed: {run}. {why}" for run, why in failed.items()]
            if is_shard and not self._is_tuned():
                log.info("Tuning is not complete. When all shards have ended, start them again.")
                return False
            if lost := self._variants.keys() - {run.variant for run in self.runs()}:
                self.failures |= dict.fromkeys(lost, "Every trial failed.")
        self.failures |= run_all(self.runs()[shard], jobs)
        if is_shard and (missing := sum(bool(run.missing()) for run in self.runs())):
            log.info("%d runs are still missing. The command without --shard reports.", missing)
            return False
        return True

    def findings(self, names: Sequence[str]) -> Findings | None:
        """Against the first of `names`. None if that one has no run."""
        runs, tuning = [run for run in self.runs() if not run.missing()], self._tuning()
        if not any(run.variant == names[0] for run in runs):
            return None
        comparisons = [
            compare(
                {n: [Outcome.read(r.outcome(test)) for r in runs if r.variant == n] for n in names},
                self._metric,
                test,
            )
            for test in ["", *self._study.tests]
        ]
        notes = [tuning.note(), *tuning.edge_warnings()] if tuning else [_NOT_TUNED]
        notes += (
            self._notes
            + _warnings(runs)
            + [f"Left out, as it failed: {r}. {why}" for r, why in self.failures.items()]
        )
        return Findings(self._study.question, comparisons, notes, tuning)


def _warnings(runs: Sequence[PlannedRun]) -> list[str]:
    """Those in the runs' logs, each once, with the variants that it concerns."""
    found: dict[str, dict[str, None]] = {}
    for run in runs:
        text = run.log.read_text("utf-8") if run.log.exists() else ""
        for warning in re.findall("^warning: (.*)", text, re.MULTILINE):
            found.setdefault(warning, {})[run.variant] = None
    return [f"Warning from {'; '.join(names)}: {warning}" for warning, names in found.items()]


def compare_trained(
    workdirs: Mapping[str, Sequence[Workdir]], metric: str | None, corpus: str, trust_code: bool
) -> Findings:
    for name, own in workdirs.items():
        with registries_restored():
            _require_seeds_of_one_config(name, own, trust_code)
    outcomes = {n: [measure(one, trust_code, corpus) for one in own] for n, own in workdirs.items()}
    return Findings("", [compare(outcomes, metric)], [])


def _require_seeds_of_one_config(name: str, workdirs: Sequence[Workdir], trust_code: bool) -> None:
    seeds, facts = set(), []
    for workdir in workdirs:
        run_stored_plugins(workdir, trust_code)
        config, history = resolve_stored(read_config(workdir), CHOICES), load_history(workdir)
        stopped_early = 0 < config.train.patience <= history.stale_evaluations
        if not (is_import(config) or stopped_early or history.step >= config.train.steps):
            raise UserError(
                f"{workdir} has trained for {history.step} of its {config.train.steps} steps. "
                f"Repeat its command to finish it, or leave it out."
            )
        seeds.add(config.seed)
        plugins = [path.read_bytes() for path in workdir.plugin_copies()]
        facts.append(effective_settings(config) | workdir.hashes() | {"plugins": plugins})
        if differing := [k for k in facts[0] | facts[-1] if facts[0].get(k) != facts[-1].get(k)]:
            raise UserError(
                f"{workdirs[0]} and {workdir} differ in {', '.join(differing[:5])}, so they are no "
                f"seeds of one variant. Give each its own name."
            )
    if len(seeds) < len(workdirs):
        raise UserError(
            f"Two runs of {name!r} have the same seed, so they would hide how much it varies. "
            f"Give runs that differ in --config.seed."
        )
