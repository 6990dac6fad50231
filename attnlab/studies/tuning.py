"""Picks each variant's best values of the tuned settings, on dev."""

import dataclasses
import itertools
import json
import math
import numbers
from collections.abc import Mapping

from attnlab.config.settings import SettingValue
from attnlab.errors import UserError
from attnlab.evaluation.metrics import label_of
from attnlab.studies.design import labels
from attnlab.studies.planned_run import PlannedRun
from attnlab.training.stopping import cost_of, is_solved

RATE = "train.learning_rate"


@dataclasses.dataclass(frozen=True)
class Tuning:
    metric: str
    tried: Mapping[str, list[PlannedRun]]  # each variant's trials, with those that diverged
    trials: Mapping[str, list[tuple[PlannedRun, float]]]  # the trials that have a score, with it

    @classmethod
    def read(cls, metric: str, tried: Mapping[str, list[PlannedRun]]) -> "Tuning":
        scored: dict[str, list[tuple[PlannedRun, float]]] = {}
        for run in itertools.chain(*tried.values()):
            if run.missing():
                continue
            if metric not in (scores := json.loads(run.outcome().read_bytes())):
                raise UserError(
                    f"The trial in {run.folder} has no {metric} on dev. Choose another --metric, "
                    f"or delete that folder to train it again."
                )
            scored.setdefault(run.variant, []).append((run, scores[metric]))
        return cls(metric, tried, scored)

    @property
    def grid(self) -> dict[str, list[SettingValue]]:
        """Maps each tuned key to the values that were tried for any variant."""
        points = [run.point for run in itertools.chain(*self.tried.values())]
        return {key: list({repr(x[key]): x[key] for x in points}.values()) for key in points[0]}

    def next_point(self, variant: str) -> dict[str, SettingValue] | None:
        """Goes one step beyond the best learning rate, if that lies at the edge of those tried."""
        trial, score = self.best(variant)
        if self._has_solved(trial, score):
            return None
        best = trial.point
        rates = sorted({run.point.get(RATE, 0) for run in self.tried[variant]})
        for edge, beside in (rates[:2], rates[::-1][:2]) if len(rates) > 1 else ():
            if best[RATE] == edge and edge * beside > 0:
                return {**best, RATE: float(f"{edge * edge / beside:.2g}")}
        return None

    def best(self, variant: str) -> tuple[PlannedRun, float]:
        """Returns a variant's best trial and its score. The lower loss breaks a tie.

        Of the trials that have solved the task, the best is the one that solved it first.
        """

        def cost(trial: tuple[PlannedRun, float]) -> tuple[float, float, float]:
            scores = json.loads(trial[0].outcome().read_bytes())
            solved_at = scores["step"] if self._has_solved(*trial) else math.inf
            return solved_at, cost_of(self.metric, trial[1]), scores["loss"]

        return min(self.trials[variant], key=cost)

    def _has_solved(self, trial: PlannedRun, score: float) -> bool:
        train = trial.config.train
        return train.metric == self.metric and is_solved(train, cost_of(self.metric, score))

    def edge_warnings(self) -> list[str]:
        warnings = []
        for key, values in self.grid.items():
            if all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in values):
                at_edge = [
                    f"{name} ({value})"
                    for name, trials in self.trials.items()
                    if (value := self.best(name)[0].point[key]) in _ends(self.tried[name], key)
                    and len({run.fingerprint for run, _ in trials}) > 1
                    and not self._has_solved(*self.best(name))
                ]
                if at_edge:
                    warnings.append(
                        f"The best {key} lies at the edge of those tried for: "
                        f"{'; '.join(at_edge)}. A value beyond it may be better, so widen `tune`."
                    )
        return warnings

    def note(self) -> str:
        chosen = (f"{n}: {', '.join(labels(self.best(n)[0].point))}" for n in self.trials)
        (run, *_), *_ = self.tried.values()
        how = f"Tuned for each variant on dev ({label_of(self.metric)}), with the seed {run.seed}."
        if any(self._has_solved(*self.best(name)) for name in self.trials):
            how += " Of the trials that solved the task, the best is the one that solved it first."
        return f"{how} {'; '.join(chosen)}."


def _ends(runs: list[PlannedRun], key: str) -> tuple[SettingValue, SettingValue]:
    return min(run.point[key] for run in runs), max(run.point[key] for run in runs)
