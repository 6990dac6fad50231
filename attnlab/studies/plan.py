"""A study's runs, all checked before any is trained."""

import dataclasses
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from attnlab.config.layers import Origin, flatten, layer, override, with_origin
from attnlab.config.settings import corpus_kind
from attnlab.data.builtin import is_task, longest_example, task_of
from attnlab.data.corpora import corpus_files
from attnlab.errors import UserError
from attnlab.evaluation.metrics import metrics_for
from attnlab.inference.loading import overridden
from attnlab.models.build import build_graph
from attnlab.runs.config import no_effect, resolve_stored, without_effect
from attnlab.runs.migrations import read_config, with_presets_of
from attnlab.runs.plugins import imported_user_files, registries_restored, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.runtime.compilation_cache import reusing
from attnlab.runtime.storage import locate, subfolders
from attnlab.studies.design import Settings, combinations, labels
from attnlab.studies.identity import (
    Contents,
    Identity,
    Sources,
    are_unchanged,
    digest_of,
    file_hashes,
    shares_a_fixed_vocabulary,
    sources_of,
    stored_runs,
)
from attnlab.studies.outcomes import is_current
from attnlab.training.configuring import configure, parent_hashes, run_plugins
from attnlab.training.optimizer import CHOICES
from attnlab.training.probe import probe
from attnlab.training.run import code_hash


class Test(NamedTuple):
    corpus: str  # blank for the run's own test set
    overrides: Settings
    digest: str  # of the other fields
    skipped_positions: int = 0  # at the start of each line, which count for nothing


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
    tests: Mapping[str, Test]  # by name; that of the run's own is blank
    sources: Sources  # the code, when it was planned
    seed: int = 0
    is_trial: bool = False  # of tuning, which is scored on dev alone
    shape: str = ""  # runs with the same one share their compiled programs
    plugins: tuple[str, ...] = ()  # the variant's. Only runs with the same ones share a process
    stamp: str = ""  # of its files, when they were planned
    metrics: tuple[str, ...] = ()  # those that it has on dev, with its plugins
    model: str = ""  # the workdir that is scored, in a study without training
    cost_at: Sequence[int] = ()

    @property
    def folder(self) -> Path:
        name = f"{self.stem.name}-seed{self.seed}-{self.digest}"
        names = [name, *(f"{name}-{n + 2}" for n in range(len(self.taken)))]
        free = next(name for name in names if name not in self.taken)
        return self.stored.get(self.seed, self.stem.with_name(free))

    def outcome(self, test: str = "") -> Path:
        """Exists once the run is scored on that test set; "" is its own."""
        name = "trial" if self.is_trial else f"outcome-{self.tests[test].digest}".rstrip("-")
        return self.folder / f"{name}.json"

    def missing(self) -> list[str]:
        """The test sets on which it is not yet scored."""
        if self.is_trial:
            return [] if is_current(self.outcome()) else [""]
        return [test for test in self.tests if not is_current(self.outcome(test))]

    def costs(self) -> dict[int, Path]:
        """By length. Each exists once it is measured."""
        return {length: self.folder / f"cost-{length}.json" for length in self.cost_at}

    def is_finished(self) -> bool:
        return not self.missing() and all(map(is_current, self.costs().values()))

    @property
    def divergence(self) -> Path:
        """Exists if the run diverged, and holds the `Sources` of the code under which it did."""
        return self.folder / "diverged.json"

    def has_diverged(self) -> bool:
        """Whether it diverged under today's code. Any edit since may have mended the cause."""
        if not is_current(self.divergence) or not self.missing():
            return False
        return are_unchanged(json.loads(self.divergence.read_bytes()))

    def has_result(self) -> bool:
        """Scores and a divergence are results. A run that ended in any other way has none."""
        return self.is_finished() or self.has_diverged()

    @property
    def log(self) -> Path:
        return self.stem.parent.parent / "logs" / f"{self.folder.name}.log"

    def __str__(self) -> str:
        return ", ".join(
            [self.variant, *labels(self.point), *[f"seed {self.seed}"] * (not self.model)]
        )


def plan_on_one_model(
    model: str,
    variants: Mapping[str, Settings],
    folder: Path,
    tests: Mapping[str, Any],
    trust_code: bool,
) -> dict[str, list[PlannedRun]]:
    """Runs that only score a trained model, each under its variant's settings."""
    workdir, contents, planned = Workdir(model), Contents(), {}
    token = uuid.uuid4()  # variants with the same plugins share what is built
    run_stored_plugins(workdir, trust_code)
    stored, weights = resolve_stored(read_config(workdir)), parent_hashes(workdir)
    for name, settings in variants.items():
        (own,) = _tests_of({"": settings}).values()
        named = {
            n: Test(t.corpus or own.corpus, {**own.overrides, **t.overrides}, "")
            for n, t in _tests_of(tests).items()
        }
        if own.corpus or not named or workdir.read_split("test"):
            named = {"": own, **named}
        if own.corpus != next(iter(variants.values())).get("data.test", ""):
            raise UserError(f"Variant {name!r} has another data.test. Give all the same one.")
        try:
            with registries_restored(), reusing(f"{token} {settings.get('plugins')}"):
                plugins = run_plugins(override(stored, {"plugins": settings.get("plugins", ())}))
                checked = _checked_tests(named, stored, contents)
                # attnlab's own code is hashed below. A plugin may import other modules.
                has_code = plugins or workdir.plugin_copies()
                computes, files = [], [x for t in named.values() for x in corpus_files(t.corpus)]
                if has_code:
                    outputs = probe(_under(stored, own.overrides))["outputs"]
                    computes = np.round(outputs, 3).tolist()
                    files += [*plugins, *imported_user_files()]
        except UserError as error:
            raise UserError(f"Variant {name!r}: {error}") from error
        facts = weights, str(stored), own.overrides, file_hashes(plugins), code_hash("."), computes
        stem = folder / "runs" / _slug(name)
        planned[name] = [
            PlannedRun(
                name,
                {},
                stored,
                stored,
                stem,
                digest_of(facts),
                {},
                frozenset(),
                checked,
                sources_of(files),
                plugins=tuple(map(str, plugins)),
                model=model,
            )
        ]
    return planned


def _tests_of(given: Mapping[str, Any]) -> dict[str, Test]:
    tests = {}
    for name, test in given.items():
        own = dict(test) if isinstance(test, Mapping) else {"data.test": test}
        if name and "plugins" in own:
            raise UserError(f"Test {name!r} names plugins. List them in the variants instead.")
        tests[name] = Test(str(own.pop("data.test", "")), own, "")
    return tests


def _checked_tests(
    tests: Mapping[str, Test], config: ConfigDict, contents: Contents
) -> dict[str, Test]:
    """With their digests."""
    checked = {}
    for name, (corpus, overrides, *_) in tests.items():
        try:
            own = _under(config, overrides)
        except UserError as error:
            raise UserError(f"Test {name!r}: " * bool(name) + str(error)) from error
        text = corpus and contents.test_hash(corpus, own)
        facts: list[object] = [text, overrides]
        # Other model settings, such as an eviction policy, run code that the run's probe does not.
        if any(key.startswith("model.") for key in overrides):
            facts.append(code_hash("."))
        checked[name] = Test(corpus, overrides, digest_of(facts) if overrides else text)
    return checked


def _beyond_training(test: Test, config: ConfigDict) -> Test:
    """The same test, in which only the positions past the longest training line count."""
    train, corpus = config.data.train, test.corpus or config.data.test
    if not (task_of(train).labels and task_of(corpus).labels):
        raise UserError(
            "Only tasks with labels are scored past the training length. Name such tasks in "
            "data.train and data.test, such as parity/32:train and parity/64:test."
        )
    length, tested = (longest_example(name, by_words=True) - 1 for name in (train, corpus))
    if tested <= length:
        raise UserError(
            f"Only the positions past the training length of {length} are scored, and {corpus} "
            f"has none. Test on longer lines."
        )
    digest = f"{test.digest}-past{length}".lstrip("-")
    return test._replace(digest=digest, skipped_positions=length)


def _under(config: ConfigDict, overrides: Settings) -> ConfigDict:
    """The config of a trained model that is loaded with these overrides."""
    if not (own := {k: v for k, v in overrides.items() if k != "plugins"}):
        return config
    config, sizes = with_origin(config, flatten(config), Origin.STORED), (None, 32)
    return overridden(config, own, sizes, build_graph(config, *sizes).shapes)[0]


class Planner:
    """Runs that are alike share one folder."""

    def __init__(
        self,
        configs: Mapping[str, ConfigDict],
        folder: Path,
        tests: Mapping[str, Any] | None = None,
        trust_code: bool = False,
        beyond_training: bool = False,
    ) -> None:
        self._beyond_training = beyond_training
        self._folder = folder / "runs"
        stored = list(map(Workdir, subfolders(self._folder)))
        self._configs = {name: with_presets_of(own, stored) for name, own in configs.items()}
        self._tests, self._trust_code = _tests_of(tests or {}), trust_code
        self._contents, self._alike = Contents(), dict[tuple[str, ...], PlannedRun]()
        self._id = uuid.uuid4()
        self._names: dict[str, str] = {}  # of the variants, by their settings
        self._test_sets: dict[str, list[Any]] = {}
        self._sources: dict[str, Sources] = {}  # by variant, as they were at the study's start
        self._hashes: list[dict[str, str]] = []  # of each run's corpora and tokenizers
        self._read: set[str] = set()  # of the user's keys with their values, by any run
        self._unread: dict[str, tuple[str, ConfigDict, str]] = {}

    def plan_all(
        self, tune: Mapping[str, Sequence[Any]] | None = None
    ) -> dict[str, list[PlannedRun]]:
        """For each variant, a run at each point of `tune`."""
        points = combinations(tune or {})
        variants = {name: [self.plan(name, point) for point in points] for name in self._configs}
        self._require_comparable()
        return variants

    def has_one_vocabulary(self) -> bool:
        return shares_a_fixed_vocabulary(self._hashes)

    def plan(self, name: str, point: Settings) -> PlannedRun:
        try:
            # A variant's plugins serve no other, and its points share what is built.
            with registries_restored(), reusing(f"{self._id} {name}"):
                return self._plan(name, override(self._configs[name], point), point)
        except UserError as error:
            raise UserError(f"Variant {name!r}: {error}") from error

    def _plan(self, name: str, given: ConfigDict, point: Settings) -> PlannedRun:
        corpora = [test.corpus for test in self._tests.values() if test.corpus]
        given, config = _for_a_study(given, corpora)
        if (twin := self._names.setdefault(str(config), name)) != name:
            raise UserError(f"It and {twin!r} are the same. Drop one.")
        unread = without_effect(config, CHOICES)
        for key, value in layer(config).items():
            if key in unread:
                self._unread.setdefault(f"{key}={value}", (name, given, key))
            else:
                self._read.add(f"{key}={value}")
        identity = self._contents.identity(config)
        self._hashes.append(identity.hashes)
        tests = {"": Test("", {}, ""), **_checked_tests(self._tests, config, self._contents)}
        if self._beyond_training:
            tests = {label: _beyond_training(test, config) for label, test in tests.items()}
        self._test_sets[name] = [*_test_set(config, identity), tests[""].skipped_positions]
        if name not in self._sources:
            files = [*map(locate, config.plugins), *imported_user_files()]
            self._sources[name] = sources_of(files if config.plugins else [])
        layers, digest = with_origin(given, unread, Origin.PRESET), identity.digest
        # Copies of a plugin in two folders may import other modules.
        if alike := self._alike.get((digest, *config.plugins)):
            return dataclasses.replace(alike, variant=name, point=point)
        stem = self._folder / _slug(name)
        stored, taken = stored_runs(stem, config, identity, self._trust_code)
        run = PlannedRun(
            *(name, point, layers, config, stem, digest, stored, taken, tests, self._sources[name]),
            shape=identity.shape,
            plugins=tuple(config.plugins),
            stamp=identity.stamp,
            metrics=tuple(metrics_for(corpus_kind(config))),
        )
        return self._alike.setdefault((digest, *config.plugins), run)

    def _require_comparable(self) -> None:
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


def _for_a_study(layers: ConfigDict, tests: list[str]) -> tuple[ConfigDict, ConfigDict]:
    """A variant's config with a study's defaults: as `train` is given it, and resolved.

    Unless the user says otherwise, all runs take equal steps, and a test set is held out. The
    corpora of the further `tests` are left out of training.
    """
    given = layer(layers)
    layers = override(layers, {"train.patience": given.get("train.patience", 0)})
    if "data.test" not in given:
        layers = override(layers, {"data.hold_out_test": True}, Origin.PRESET)
    config = configure(layers, needs_effect=False)  # which runs the plugins that register tasks
    if config.data.running_text:
        tests = [name for name in tests if not is_task(name)]  # generated prompts are in no book
    if not tests:
        return layers, config
    layers = override(layers, {"data.leave_out": (*given.get("data.leave_out", ()), *tests)})
    return layers, configure(layers, needs_effect=False)


def twin_notes(variants: Mapping[str, Sequence[PlannedRun]]) -> list[str]:
    """Names the variants that differ only in settings that they do not read."""
    groups: dict[str, list[str]] = {}
    for name, runs in variants.items():
        groups.setdefault(str([(x.digest, x.plugins) for x in runs]), []).append(repr(name))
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
