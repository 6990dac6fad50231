"""A study from start to end: tune each variant, train its seeds, and compare."""

import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from attnlab.config.inherit import is_import
from attnlab.config.layers import override
from attnlab.config.settings import corpus_kind
from attnlab.errors import UserError
from attnlab.runs.checkpoints import load_history
from attnlab.runs.config import resolve_stored
from attnlab.runs.migrations import read_config
from attnlab.runs.plugins import registries_restored, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.studies.comparison import Findings, chosen_metric, compare
from attnlab.studies.design import Settings, Study, variant_config
from attnlab.studies.identity import effective_settings
from attnlab.studies.outcomes import Outcome, measure
from attnlab.studies.plan import PlannedRun, Planner, plan_on_one_model, twin_notes
from attnlab.studies.running import Workers
from attnlab.studies.tuning import Tuning
from attnlab.training.configuring import run_plugins
from attnlab.training.optimizer import CHOICES

log = logging.getLogger(__name__)

_TUNING_SEED, _MOST_WIDENINGS = 1000, 3
_NOT_TUNED = (
    "Nothing was tuned: each verdict holds for one shared setting, such as the learning rate, "
    "which may suit the variants unequally. `tune` searches it for each."
)


class StudyRunner:
    """Making one checks everything, and trains nothing."""

    def __init__(
        self,
        study: Study,
        variants: Mapping[str, Settings],
        seeds: Sequence[int],
        folder: Path,
        trust_code: bool = False,
    ) -> None:
        self._study, self._seeds = study, [0] if study.model else seeds
        if study.model:
            self._variants = plan_on_one_model(
                str(study.model), variants, folder, study.tests, trust_code
            )
        else:
            configs = {name: variant_config(study, own) for name, own in variants.items()}
            planner = Planner(configs, folder, study.tests, trust_code)
            self._variants, self._plan_at = planner.plan_all(study.tune), planner.plan
        self._notes = twin_notes(self._variants)
        first = next(iter(self._variants.values()))[0].config
        run_plugins(override(first, {"plugins": ()} if study.model else {}))  # for its metric
        self._tuned_metric = chosen_metric(
            study.metric, first.train.metric, corpus_kind(first), bool(study.model)
        )
        if study.cost_at and not first.data.running_text:
            raise UserError("cost_at is for language models. Drop it from this study.")
        self._trials = self._first_trials() if study.tune else {}
        self.failures: dict[str, str] = {}
        for note in self._notes:
            log.warning("%s", note)

    def _first_trials(self) -> dict[str, list[PlannedRun]]:
        """With a seed that is not judged: the one that chose a rate was lucky at it."""

        def at(seed: int) -> dict[str, list[PlannedRun]]:
            return {n: [_trial(run, seed) for run in own] for n, own in self._variants.items()}

        # Format 2 tuned with the first seed. A study that it finished keeps its result.
        old = [run for own in at(self._seeds[0]).values() for run in own]
        self._widens = any(run.missing() for run in old) or self._seeds[0] == _TUNING_SEED
        if not self._widens:
            self._notes.append("The first seed also chose the tuned values, which flatters it.")
            return at(self._seeds[0])
        return at(next(seed for seed in itertools.count(_TUNING_SEED) if seed not in self._seeds))

    def trials(self, failed: Collection[Path] = ()) -> list[PlannedRun]:
        """As far as they are known: a variant's grid widens once all its trials have ended."""
        for name, own in self._trials.items():
            while self._widens and len(own) < len(self._variants[name]) + _MOST_WIDENINGS:
                tuning = Tuning.read(self._tuned_metric, {name: own})
                is_open = any(run.missing() and run.folder not in failed for run in own)
                if is_open or not tuning.trials or not (point := tuning.next_point(name)):
                    break
                own.append(_trial(self._plan_at(name, point), own[0].seed))
        return [run for own in self._trials.values() for run in own]

    def _tuning(self) -> Tuning | None:
        return Tuning.read(self._tuned_metric, self._trials) if self._trials else None

    def _is_tuned(self) -> bool:
        return not any(trial.missing() for trial in self.trials())

    def runs(self) -> list[PlannedRun]:
        """Seed by seed, so that an interrupted study has something of every variant."""
        chosen = [runs[0] for runs in self._variants.values()]
        if tuning := self._tuning():
            chosen = [dataclasses.replace(tuning.best(n)[0], is_trial=False) for n in tuning.trials]
        return [
            dataclasses.replace(run, seed=seed, cost_at=() if index else self._study.cost_at)
            for index, seed in enumerate(self._seeds)
            for run in chosen
        ]

    def listed(self, shard: slice) -> list[PlannedRun]:
        """As far as they are known: the seeds' runs follow from the trials."""
        return self.trials()[shard] + (self.runs()[shard] if self._is_tuned() else [])

    def train(self, shard: slice, workers: Workers) -> bool:
        """Returns whether there is something to report, and not a wait for other shards."""
        is_shard = shard != slice(None)
        if self._trials:
            # A trial that fails, as by too high a learning rate, only rules its value out.
            done: set[Path] = set()
            while new := [
                x for x in self.trials(done)[shard] if x.missing() and x.folder not in done
            ]:
                failed = workers.run_all(new)
                self._notes += [f"A trial failed: {run}. {why}" for run, why in failed.items()]
                done |= {run.folder for run in new}
            if is_shard and not self._is_tuned():
                log.info("Tuning is not complete. When all shards have ended, start them again.")
                return False
            if lost := self._variants.keys() - {run.variant for run in self.runs()}:
                self.failures |= dict.fromkeys(lost, "Every trial failed.")
        self.failures |= workers.run_all(self.runs()[shard])
        if is_shard and (missing := sum(not run.is_finished() for run in self.runs())):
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
                self._study.metric,
                test,
                one_model=bool(self._study.model),
                margin=self._study.margin,
                untuned=not (tuning or self._study.model),
            )
            for test in runs[0].tests
        ]
        notes = (
            [tuning.note(), *tuning.edge_warnings()]
            if tuning
            else [_NOT_TUNED] * (not self._study.model)
        )
        notes += (
            self._notes
            + _warnings(runs)
            + [f"Left out, as it failed: {r}. {why}" for r, why in self.failures.items()]
        )
        costs = {
            name: [
                json.loads(x.read_bytes())
                for r in runs
                if r.variant == name
                for x in r.costs().values()
                if x.exists()
            ]
            for name in (one.name for one in comparisons[0].variants if self._study.cost_at)
        }
        return Findings(
            self._study.question, comparisons, notes, tuning, bool(self._study.model), costs
        )


def _trial(run: PlannedRun, seed: int) -> PlannedRun:
    return dataclasses.replace(run, seed=seed, is_trial=True)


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
        is_whole = is_import(config) or workdir.manifest().get("weights_only")
        if not (is_whole or stopped_early or history.step >= config.train.steps):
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
