"""What a run has done so far: the part of a checkpoint that is not arrays."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class History:
    step: int = 0
    epoch: int = 0
    batch: int = 0  # the next one in its epoch's plan
    planned_steps: int = 0  # train.steps at the time
    seconds: float = 0.0
    stale_evaluations: int = 0  # since the best
    # A "step", a "cost" (the dev metric, negated if more is better) and a "perplexity" each,
    # and "extra" if it was made because the run stopped, and not by train.eval_every.
    evaluations: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def ranked_steps(self, extra: bool = True) -> list[int]:
        """The evaluated steps, best first."""
        rows = [row for row in self.evaluations if extra or "extra" not in row]
        ranked = sorted(rows, key=lambda row: (row["cost"], row["perplexity"]))
        return [row["step"] for row in ranked]
