"""A study's runs, all checked before any is trained."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from attnlab.config.layers import Origin, layer, override, with_origin
from attnlab.errors import UserError
from attnlab.runs.config import no_effect, without_effect
from attnlab.runs.plugins import registries_restored
from attnlab.studies.design import Settings, combinations, labels
from attnlab.studies.identity import Contents, Identity, stored_runs
from attnlab.training.configuring import configure
from attnlab.training.optimizer import CHOICES


@dataclasses.dataclass(frozen=True)
class PlannedRun:
    variant: str
    point: Settings  # the tuned settings' values
    layers: ConfigDict  # what `train` is given
    config: ConfigDict  # resolved
    stem: Path  # of a new folder
    digest: str  # of all that the result depends on, but the seed and the code
    stored: Mapping[int, Path]  # by seed: the folders that hold this run already
    taken: frozenset[str]  # the names of those that hold another
    tests: Mapping[str, tuple[str, str]]  # by name: the corpus, and a hash of its text
    seed: int = 0
    is_trial: bool = False  # of tuning, which is scored on dev alone

    @property
    def folder(self) -> Path:
        name = f"{self.stem.name}-seed{self.seed}-{self.digest}"
        names = [name, *(f"{name}-{n + 2}" for n in range(len(self.taken)))]
        free = next(name for name in names if name not in self.taken)
        return self.stored.get(self.seed, self.stem.with_name(free))

    def outcome(self, test: str = "") -> Path:
        """Exists once the run is scored on that test set; "" is its own."""
        name = "trial" if self.is_trial else f"outcome-{self.tests[test][1]}" if test else "outcome"
        return self.folder / f"{name}.json"

    def missing(self) -> list[str]:
        """The test sets on which it is not yet scored."""
        tests = ["", *(() if self.is_trial else self.tests)]
        return [test for test in tests if not self.outcome(test).exists()]

    def with_seed(self, seed: int) -> "PlannedRun":
        return dataclasses.replace(self, seed=seed)

    @property
    def log(self) -> Path:
        return self.stem.parent.parent / "logs" / f"{self.folder.name}.log"

    def __str__(self) -> str:
        return ", ".join([self.variant, *labels(self.point), f"seed {self.seed}"])


def plan_variants(
    configs: Mapping[str, ConfigDict],
    folder: Path,
    tune: Mapping[str, Sequence[Any]] | None = None,
    tests: Mapping[str, str] | None = None,
    trust_code: bool = False,
) -> dict[str, list[PlannedRun]]:
    """For each variant, a run at each point of `tune`. Runs that are alike share one folder."""
    planner = _Planner(folder / "runs", {n: str(c) for n, c in (tests or {}).items()}, trust_code)
    variants: dict[str, list[PlannedRun]] = {}
    for name, config in configs.items():
        for point in combinations(tune or {}):
            try:
                with registries_restored():  # a variant's plugins serve no other
                    run = planner.plan(name, override(config, point), point)
            except UserError as error:
                raise UserError(f"Variant {name!r}: {error}") from error
            variants.setdefault(name, []).append(run)
    planner.require_comparable()
    return variants


class _Planner:
    def __init__(self, folder: Path, tests: Mapping[str, str], trust_code: bool) -> None:
        self._folder, self._tests, self._trust_code = folder, tests, trust_code
        self._contents, self._alike = Contents(), dict[str, PlannedRun]()
        self._names: dict[str, str] = {}  # of the variants, by their settings
        self._test_sets: dict[str, list[Any]] = {}
        self._read: set[str] = set()  # of the user's keys with their values, by any run
        self._unread: dict[str, tuple[str, ConfigDict, str]] = {}

    def plan(self, name: str, given: ConfigDict, point: Settings) -> PlannedRun:
        given = _for_a_study(given, list(self._tests.values()))
        config = configure(given, needs_effect=False)
        if (twin := self._names.setdefault(str(config), name)) != name:
            raise UserError(f"It and {twin!r} are the same. Drop one.")
        unread = without_effect(config, CHOICES)
        for key, value in layer(config).items():
            if key in unread:
                self._unread.setdefault(f"{key}={value}", (name, given, key))
            else:
                self._read.add(f"{key}={value}")
        identity = self._contents.identity(config)
        self._test_sets[name] = _test_set(config, identity)
        layers, digest = with_origin(given, unread, Origin.PRESET), identity.digest
        if alike := self._alike.get(digest):
            return dataclasses.replace(alike, variant=name, point=point)
        stem = self._folder / _slug(name)
        stored, taken = stored_runs(stem, config, identity, self._trust_code)
        tests = {n: (c, self._contents.test_hash(c, config)) for n, c in self._tests.items()}
        run = PlannedRun(name, point, layers, config, stem, digest, stored, taken, tests)
        return self._alike.setdefault(digest, run)

    def require_comparable(self) -> None:
        for setting, (name, given, key) in self._unread.items():
            if setting not in self._read:
                with registries_restored():
                    refusal = no_effect(configure(given, needs_effect=False), key, CHOICES)
                raise UserError(f"Variant {name!r}: {refusal}")
        (baseline, wanted), *others = self._test_sets.items()
        for name, test_set in others:
            if test_set != wanted:
                raise UserError(
                    f"The variants {baseline!r} and {name!r} would be scored on different items. "
                    f"Give all variants the same test set."
                )


def _for_a_study(config: ConfigDict, tests: list[str]) -> ConfigDict:
    """Unless the user says otherwise: equal steps for all, and a test set that chose nothing."""
    given = layer(config)
    config = override(config, {"train.patience": given.get("train.patience", 0)})
    if "data.test" not in given:
        config = override(config, {"data.hold_out_test": True}, Origin.PRESET)
    own = given.get("data.leave_out", ())
    return override(config, {"data.leave_out": (*own, *tests)} if tests else {})


def twin_notes(variants: Mapping[str, Sequence[PlannedRun]]) -> list[str]:
    """Names the variants that differ only in settings that they do not read."""
    groups: dict[str, list[str]] = {}
    for name, runs in variants.items():
        groups.setdefault(str([run.digest for run in runs]), []).append(repr(name))
    notes = [
        f"The variants {' and '.join(names)} build the same model and train it alike."
        for names in groups.values()
        if len(names) > 1
    ]
    if len(groups) == 1:
        raise UserError(f"{notes[0]} So there is nothing to compare: vary a setting that is read.")
    return notes


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower())[:40].strip("_") or "variant"


def _test_set(config: ConfigDict, identity: Identity) -> list[Any]:
    keys = ["data.train", "data.hold_out", "data.hold_out_share", "data.hold_out_test", "data.dev"]
    if config.data.test:
        keys = ["data.test"]
    elif config.data.dev and not config.data.hold_out_test:
        keys = ["data.dev"]
    facts = identity.settings | identity.hashes
    return [config.data.running_text, config.data.lexicon, *map(facts.get, keys)]
