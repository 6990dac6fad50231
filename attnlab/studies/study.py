"""A study from start to end: tune each variant, train its seeds, and compare."""

import collections
import dataclasses
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from attnlab.config.inherit import is_import
from attnlab.config.layers import override
from attnlab.config.settings import corpus_kind
from attnlab.errors import UserError
from attnlab.runs.checkpoints import load_history
from attnlab.runs.config import resolve_stored, unread_settings
from attnlab.runs.migrations import read_config
from attnlab.runs.plugins import registries_restored, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.studies.budget import Budget
from attnlab.studies.comparison import (
    DIFFERENT_REPEATS,
    Comparison,
    Findings,
    chosen_metric,
    compare,
    require_outputs,
)
from attnlab.studies.design import Settings, Study
from attnlab.studies.outcomes import Outcome, is_current, measure
from attnlab.studies.plan import Planner, twin_notes
from attnlab.studies.planned_run import PlannedRun
from attnlab.studies.running import Workers
from attnlab.studies.tuning import Tuning
from attnlab.studies.worker import CHANGED
from attnlab.training.configuring import run_plugins
from attnlab.training.description import (
    Aspect,
    RunDescription,
    decisive_keys,
    shares_a_fixed_vocabulary,
)
from attnlab.training.optimizer import CHOICES
from attnlab.training.preparing import token_settings
from attnlab.training.stopping import stop_reason

log = logging.getLogger(__name__)

_TUNING_SEED, _MOST_WIDENINGS = 1000, 3
_NOT_TUNED = (
    "Nothing was tuned: each verdict holds for one shared setting, such as the learning rate, "
    "which may suit the variants unequally. `tune` searches it for each."
)


class StudyRunner:
    """Runs one study. Its constructor checks everything, and trains nothing."""

    def __init__(
        self,
        study: Study,
        variants: Mapping[str, Settings],
        seeds: Sequence[int],
        folder: Path,
        trust_code: bool = False,
    ) -> None:
        self._study, self._seeds = study, [0] if study.model else seeds
        self._planner = Planner(study, variants, folder, trust_code)
        self._variants = self._planner.plan_all()
        self._has_one_vocabulary = self._planner.has_one_vocabulary()
        self._notes, self._matching = twin_notes(self._variants), list[str]()
        self._more_seeds: dict[str, dict[str, int]] = {}  # `_seeds_needed` by the runs' names
        first = next(iter(self._variants.values()))[0].config
        if study.model:
            run_stored_plugins(Workdir(study.model), trust_code)
        run_plugins(override(first, {}))  # a plugin may register the metric
        allows_perplexity = bool(study.model or (self._has_one_vocabulary and study.metric))
        self._metric = chosen_metric(
            study.metric, first.train.metric, corpus_kind(first), allows_perplexity
        )
        self._require_metric()
        if widths := "; ".join(f"{n}: {x}" for n, x in self._planner.matched_widths.items()):
            self._matching = [f"Parameters are matched by these feed-forward widths. {widths}."]
        if study.cost_at and corpus_kind(first) != "text":
            raise UserError("cost_at is for language models. Drop it from this study.")
        self._trials = self._first_trials() if study.tune else {}
        self._accidents: dict[Path, str] = {}  # why this command left a run without a result
        for note in self._notes:
            log.warning("%s", note)

    def _require_metric(self) -> None:
        """Refuses now a metric that some run would lack after all its training."""
        runs = list(itertools.chain(*self._variants.values()))
        metrics = {self._metric, *(test.metric for test in runs[0].tests.values() if test.metric)}
        readings = {str([token_settings(x.config), x.config.data.window]) for x in runs}
        if "repeats" in metrics and len(readings) > 1:
            raise UserError(DIFFERENT_REPEATS)
        for run in runs:
            for metric in metrics:
                chosen_metric(metric, "", corpus_kind(run.config), self._has_one_vocabulary)
                require_outputs(metric, run.config.train.metric)
            if self._study.tune and self._metric not in run.metrics:
                raise UserError(
                    f"The variant {run.variant!r} cannot be tuned by {self._metric}, since none of "
                    f"its plugins registers that metric. List the plugin in the study's settings."
                )

    def _first_trials(self) -> dict[str, list[PlannedRun]]:
        """Plans the trials. They have their own seed: the seed that picks a rate is lucky at it."""

        def with_seed(seed: int) -> dict[str, list[PlannedRun]]:
            return {n: [_trial(run, seed) for run in runs] for n, runs in self._variants.items()}

        # Format 2 tuned with the first seed. A study that it finished keeps its result.
        old = [run for runs in with_seed(self._seeds[0]).values() for run in runs]
        self._widens = any(run.missing() for run in old) or self._seeds[0] == _TUNING_SEED
        if not self._widens:
            self._notes.append("The first seed also chose the tuned values, which flatters it.")
            return with_seed(self._seeds[0])
        return with_seed(
            next(seed for seed in itertools.count(_TUNING_SEED) if seed not in self._seeds)
        )

    def trials(self, shard: slice = slice(None)) -> list[PlannedRun]:
        """Lists the shard's trials, as far as they are known yet.

        A variant's grid widens once all its trials have a result. The new trial belongs to
        whichever shard sees that first, so tuning ends when each shard has run once.
        """
        first_trials = [
            trial
            for name, trials in self._trials.items()
            for trial in trials[: len(self._variants[name])]
        ]
        of_other_shards = set(map(id, first_trials)) - set(map(id, first_trials[shard]))
        for name, trials in self._trials.items():
            while self._widens and len(trials) < len(self._variants[name]) + _MOST_WIDENINGS:
                tuning = Tuning.read(self._metric, {name: trials})
                has_winner = tuning.trials and all(trial.has_result() for trial in trials)
                if not has_winner or not (point := tuning.next_point(name)):
                    break
                trials.append(_trial(self._planner.plan(name, point), trials[0].seed))
        all_trials = itertools.chain(*self._trials.values())
        return [trial for trial in all_trials if id(trial) not in of_other_shards]

    def _tuning(self) -> Tuning | None:
        """Reads the tuning of each variant whose trials have all finished."""
        if not self._trials:
            return None
        unsettled = {trial.variant for trial in self.trials() if not trial.has_result()}
        settled = {name: trials for name, trials in self._trials.items() if name not in unsettled}
        return Tuning.read(self._metric, settled)

    def runs(self, shard: slice = slice(None)) -> list[PlannedRun]:
        """Lists the shard's runs of the seeds, for the variants that are tuned or need no tuning.

        They go seed by seed, so that an interrupted study has something of every variant.
        """
        chosen = {name: runs[0] for name, runs in self._variants.items()}
        if tuning := self._tuning():
            chosen = {name: tuning.best(name)[0] for name in tuning.trials}
        counts = dict.fromkeys(chosen, len(self._seeds))
        while needed := self._seeds_needed(self._with_seeds(chosen, counts)):
            counts |= needed
        return self._with_seeds(chosen, counts, shard)

    def _with_seeds(
        self,
        chosen: Mapping[str, PlannedRun],
        counts: Mapping[str, int],
        shard: slice = slice(None),
    ) -> list[PlannedRun]:
        taken = {*self._seeds, *(trials[0].seed for trials in self._trials.values())}
        further = (seed for seed in itertools.count() if seed not in taken)
        most = max(counts.values(), default=0)
        seeds = itertools.islice(itertools.chain(self._seeds, further), most)
        return [
            dataclasses.replace(
                chosen[name],
                seed=seed,
                is_trial=False,
                cost_at=self._study.cost_at if index == 0 else (),
            )
            for (index, seed), name in list(itertools.product(enumerate(seeds), self._variants))[
                shard
            ]
            if index < counts.get(name, 0)
        ]

    def _seeds_needed(self, runs: Sequence[PlannedRun]) -> dict[str, int]:
        """Finds the variants that need more seeds before the counts of their successes can tell."""
        names, most = list(self._variants), self._study.most_seeds
        have = collections.Counter(run.variant for run in runs)
        if not (most and len(have) == len(names) and all(run.has_result() for run in runs)):
            return {}
        if (key := str(list(map(str, runs)))) not in self._more_seeds:
            needed: dict[str, int] = {}
            for comparison in self._comparisons(runs, names):
                for variant in comparison.variants:
                    gap = variant.difference
                    count = gap and gap.by_seed_counts and not gap.is_real and gap.seeds_needed
                    for name in (names[0], variant.name) if count and count <= most else ():
                        needed[name] = max(needed.get(name, 0), count or 0)
            self._more_seeds[key] = {name: n for name, n in needed.items() if n > have[name]}
        return self._more_seeds[key]

    def _comparisons(self, planned: Sequence[PlannedRun], names: Sequence[str]) -> list[Comparison]:
        """Compares the variants on each test. The list is empty if the baseline has no score."""
        runs = [run for run in planned if not run.missing()]
        if not any(run.variant == names[0] for run in runs):
            return []
        return [
            compare(
                {n: [Outcome.read(r.outcome(name)) for r in runs if r.variant == n] for n in names},
                test.metric or self._study.metric,
                name,
                one_model=bool(self._study.model),
                margin=self._study.margin,
                untuned=not (self._trials or self._study.model),
                one_vocabulary=self._has_one_vocabulary,
                diverged=collections.Counter(run.variant for run in planned if run.has_diverged()),
            )
            for name, test in runs[0].tests.items()
        ]

    def budgets(self) -> dict[str, tuple[Budget, int, int]]:
        """Gives each variant's budget for one run, its trials so far, and its runs of seeds."""
        if self._study.model:
            return {}
        seeds = collections.Counter(run.variant for run in self.runs())
        return {
            name: (
                self._planner.budget(runs[0]),
                len(self._trials.get(name, ())),
                max(seeds[name], len(self._seeds)),
            )
            for name, runs in self._variants.items()
        }

    def listed(self, shard: slice = slice(None)) -> list[PlannedRun]:
        """Lists all runs that are known yet. The seeds' runs follow from the trials."""
        return self.trials(shard) + self.runs(shard)

    def note_accidents(self, reasons: Mapping[Path, str]) -> None:
        """Takes the reasons, by folder, why this command has left runs without a result."""
        self._accidents = dict(reasons)

    def is_complete(self, shard: slice) -> bool:
        """Returns False if the report has to wait for other shards."""
        if shard == slice(None):
            return True
        if not all(trial.has_result() for trial in self.trials()):
            log.info("Tuning is not complete. When all shards have ended, start them again.")
            return False
        if missing := sum(not run.has_result() for run in self.runs()):
            log.info("%d runs are still missing. The command without --shard reports.", missing)
        return not missing

    def failures(self) -> dict[str, str]:
        """Maps the name of each missing run, or of a whole missing variant, to the reason."""
        failures = {}
        for run in self.listed():
            if run.folder in self._accidents and not run.has_result():
                failures[str(run)] = self._accidents[run.folder]
                if run.is_trial:
                    failures[str(run)] += " The variant's seeds wait for this trial."
            elif not run.is_trial and run.has_diverged():
                failures[str(run)] = f"It diverged, so lower its rate. The log is {run.log}."
        for name, trials in self._trials.items():
            if all(trial.has_diverged() for trial in trials):
                failures[name] = "Every trial diverged, so give `tune` lower rates."
        return failures

    def findings(self, names: Sequence[str]) -> Findings | None:
        """Compares the variants with the first of `names`. Returns None if that one has no run."""
        planned, trials, tuning = self.runs(), self.trials(), self._tuning()
        runs = [run for run in planned if not run.missing()]
        if not any(run.variant == names[0] for run in runs):
            return None
        if not self._study.model:
            _require_one_code([*runs, *(trial for trial in trials if not trial.missing())])
        comparisons = self._comparisons(planned, names)
        notes = [tuning.note()] if tuning else [] if self._study.model else [_NOT_TUNED]
        notes += [*self._matching, *self._notes]
        notes += [
            f"A trial failed: {trial}. It diverged, which rules its values out."
            for trial in trials
            if trial.has_diverged()
        ]
        warnings = [*(tuning.edge_warnings() if tuning else ()), *_warnings(runs)]
        warnings += [
            f"Left out, as it failed: {run}. {why}" for run, why in self.failures().items()
        ]
        costs = {
            name: [
                json.loads(x.read_bytes())
                for r in runs
                if r.variant == name
                for x in r.costs().values()
                if is_current(x)
            ]
            for name in (variant.name for variant in comparisons[0].variants if self._study.cost_at)
        }
        return Findings(
            self._study.question,
            comparisons,
            notes,
            tuning,
            bool(self._study.model),
            costs,
            warnings,
        )


def train_together(runners: Mapping[str, StudyRunner], shard: slice, workers: Workers) -> None:
    """Trains the shard of several studies, which `runners` has by their names.

    Results call for further runs: more trials, the seeds of a tuned variant, or more seeds. So the
    runs go in rounds. The studies share each round, so that no worker idles while another does
    one study's last trial.
    """
    tried: set[str] = set()
    accidents: dict[Path, str] = {}
    while True:
        runs = {
            f"{name}, {run}" if name else str(run): run
            for name, runner in runners.items()
            for run in runner.listed(shard)
            if run.folder not in accidents
        }
        if runs.keys() <= tried:
            break
        accidents |= workers.run_all(runs)
        tried |= runs.keys()
    for runner in runners.values():
        runner.note_accidents(accidents)


def _trial(run: PlannedRun, seed: int) -> PlannedRun:
    return dataclasses.replace(run, seed=seed, is_trial=True)


def _require_one_code(runs: Sequence[PlannedRun]) -> None:
    """Refuses to pool runs whose code computed different things, whichever file had changed."""
    firsts: dict[tuple[str, str], RunDescription] = {}
    for run in runs:
        stored = RunDescription.stored(Workdir(run.folder))
        first = firsts.setdefault((run.variant, run.programs_key), stored)
        if any(difference.aspect == Aspect.CODE for difference in first.differences(stored)):
            raise UserError(f"The runs of {run.variant!r} compute different things. {CHANGED}")


def _warnings(runs: Sequence[PlannedRun]) -> list[str]:
    """Lists each warning of the runs once, with the variants that it concerns."""
    variants: dict[str, dict[str, None]] = {}
    for run in runs:
        for warning in run.warnings():
            variants.setdefault(warning, {})[run.variant] = None
    return [f"Warning from {'; '.join(names)}: {warning}" for warning, names in variants.items()]


def compare_trained(
    workdirs: Mapping[str, Sequence[Workdir]], metric: str | None, corpus: str, trust_code: bool
) -> Findings:
    """Compares runs that were trained outside a study. `workdirs` has each variant's seeds."""
    runs = []
    for name, seeds in workdirs.items():
        with registries_restored():
            runs += _seeds_of_one_run(name, seeds, trust_code)
    outcomes = {
        name: [measure(workdir, trust_code, corpus) for workdir in seeds]
        for name, seeds in workdirs.items()
    }
    comparison = compare(outcomes, metric, one_vocabulary=shares_a_fixed_vocabulary(runs))
    return Findings("", [comparison], [])


def _seeds_of_one_run(
    name: str, workdirs: Sequence[Workdir], trust_code: bool
) -> list[RunDescription]:
    """Describes a variant's runs, and refuses them unless they differ in their seeds alone."""
    runs: list[RunDescription] = []
    for workdir in workdirs:
        run_stored_plugins(workdir, trust_code)
        config, history = resolve_stored(read_config(workdir), CHOICES), load_history(workdir)
        is_whole = is_import(config) or workdir.manifest().get("weights_only")
        if not (is_whole or stop_reason(config.train, history)):
            raise UserError(
                f"{workdir} has trained for {history.step} of its {config.train.steps} steps. "
                f"Repeat its command to finish it, or leave it out."
            )
        keys = decisive_keys(config, unread_settings(config, CHOICES))
        runs.append(dataclasses.replace(RunDescription.stored(workdir, config), decisive_keys=keys))
        differences = list(runs[-1].decisive_differences(runs[0]))
        if differing := [x.key for x in differences if x.aspect != Aspect.CODE]:
            raise UserError(
                f"{workdirs[0]} and {workdir} differ in {', '.join(differing[:5])}, so they are no "
                f"seeds of one variant. Give each its own name."
            )
        if differences:
            raise UserError(
                f"{workdirs[0]} and {workdir} were trained with code that computes different "
                f"things, so they are no seeds of one variant. Give each its own name."
            )
    if len({run.settings["seed"] for run in runs}) < len(runs):
        raise UserError(
            f"Two runs of {name!r} have the same seed, so they would hide how much it varies. "
            f"Give runs that differ in --config.seed."
        )
    return runs
