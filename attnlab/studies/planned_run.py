"""One run of a study, and the files in its folder that tell how far it has come."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from attnlab.studies.design import Settings, labels
from attnlab.studies.outcomes import is_current
from attnlab.training.sources import Sources, are_unchanged


class Test(NamedTuple):
    corpus: str  # blank for the run's own test set
    overrides: Settings
    skipped_positions: int = 0  # how many positions at the start of each line are not scored
    fingerprint: str = ""  # identifies the test in the name of its outcome's file
    metric: str | None = None  # the test's own metric, in place of the study's


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    variant: str
    point: Settings  # the values of the tuned settings
    layers: ConfigDict  # the config as `train` is given it
    config: ConfigDict  # the same config, resolved
    stem: Path  # the path of a new folder starts with this
    fingerprint: str  # the fingerprint of the run's description
    tests: Mapping[str, Test]  # by name. The run's own test set has the name ""
    sources: Sources  # the code at the time of planning
    plugins: tuple[str, ...]  # only runs with the same plugins share a process
    metrics: tuple[str, ...]  # the metrics that the run has on dev, its plugins' metrics included
    model: str = ""  # in a study without training, the workdir that is scored
    programs_key: str = ""  # runs with the same key share their compiled programs
    inputs_stamp: str = ""  # a hash of the run's corpora at the time of planning
    stored: Mapping[int, Path] = dataclasses.field(default_factory=dict)  # its folders, by seed
    taken_names: frozenset[str] = frozenset()  # all of the variant's folders that hold some run
    seed: int = 0
    is_trial: bool = False  # a trial is for tuning, and is scored on dev alone
    cost_at: Sequence[int] = ()

    @property
    def folder(self) -> Path:
        name = f"{self.stem.name}-seed{self.seed}-{self.fingerprint}"
        names = [name, *(f"{name}-{n + 2}" for n in range(len(self.taken_names)))]
        free = next(name for name in names if name not in self.taken_names)
        return self.stored.get(self.seed, self.stem.with_name(free))

    def outcome(self, test: str = "") -> Path:
        """The file that exists once the run has been scored on that test."""
        name = "trial" if self.is_trial else f"outcome-{self.tests[test].fingerprint}".rstrip("-")
        return self.folder / f"{name}.json"

    def missing(self) -> list[str]:
        """Names the tests on which the run has not been scored yet."""
        tests = [""] if self.is_trial else self.tests
        return [test for test in tests if not is_current(self.outcome(test))]

    def costs(self) -> dict[int, Path]:
        """Maps each length to the file that holds the cost measured at that length."""
        return {length: self.folder / f"cost-{length}.json" for length in self.cost_at}

    def is_finished(self) -> bool:
        return not self.missing() and all(map(is_current, self.costs().values()))

    @property
    def divergence(self) -> Path:
        """The file that exists if the run diverged. It holds the `Sources` of that time."""
        return self.folder / "diverged.json"

    def has_diverged(self) -> bool:
        """Whether the run diverged under today's code. Any edit since may have mended the cause."""
        if not is_current(self.divergence) or not self.missing():
            return False
        return are_unchanged(json.loads(self.divergence.read_bytes()))

    def has_result(self) -> bool:
        """Scores and a divergence are results. A run that ended in any other way has none."""
        return self.is_finished() or self.has_diverged()

    @property
    def log(self) -> Path:
        return self.stem.parent.parent / "logs" / f"{self.folder.name}.log"

    @property
    def warnings_file(self) -> Path:
        return self.log.with_suffix(".warnings.json")

    def warnings(self) -> list[str]:
        """Reads the warnings of the run's attempts. Up to format 3, only the log holds them."""
        if is_current(self.warnings_file):
            return json.loads(self.warnings_file.read_bytes())["warnings"]
        lines = self.log.read_text("utf-8").split("\n") if self.log.exists() else []
        return [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]

    def __str__(self) -> str:
        seed = [] if self.model else [f"seed {self.seed}"]
        return ", ".join([self.variant, *labels(self.point), *seed])
