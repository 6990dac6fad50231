"""Plans a study's runs, and checks all of them before any is trained."""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from ml_collections import ConfigDict

from attnlab.config.layers import Origin, flatten, layer, override, with_origin
from attnlab.config.settings import corpus_kind
from attnlab.data.builtin import longest_example, task_of
from attnlab.data.corpora import corpus_files
from attnlab.data.prepare import Preparation
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.evaluation.harness_names import harness_task
from attnlab.evaluation.metrics import metrics_for
from attnlab.kinds import kind_of
from attnlab.models.build import build_graph
from attnlab.runs.config import given_among, no_effect, resolve_stored, unread_settings
from attnlab.runs.migrations import read_config, with_presets_of
from attnlab.runs.plugins import imported_user_files, registries_restored, run_stored_plugins
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate, subfolders
from attnlab.studies.budget import FEED_FORWARD, Budget, budget_of, matching_feed_forward
from attnlab.studies.design import Settings, Study, combinations, folder_name, variant_config
from attnlab.studies.planned_run import PlannedRun, Test
from attnlab.trained.loading import with_overrides
from attnlab.training.code_sample import sample_code
from attnlab.training.configuring import configure, parent_hashes, run_plugins
from attnlab.training.description import (
    RunDescription,
    decisive_keys,
    holds_result_of,
    shares_a_fixed_vocabulary,
    short_hash,
)
from attnlab.training.distillation import require_teachers_vocabulary
from attnlab.training.optimizer import CHOICES
from attnlab.training.preparing import input_hashes, inputs_stamp, new_vocabulary
from attnlab.training.programs import programs_key
from attnlab.training.sources import source_hash, sources_of

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")


class Planner:
    """Turns each variant into runs. Runs that are alike share one folder."""

    def __init__(
        self, study: Study, variants: Mapping[str, Settings], folder: Path, trust_code: bool = False
    ) -> None:
        self._study, self._variants, self._trust_code = study, variants, trust_code
        self._folder = folder / "runs"
        self._tests = {name: _as_test(name, test) for name, test in study.tests.items()}
        self._answers: dict[object, object] = {}
        self.matched_widths: dict[str, int] = {}  # the feed-forward widths that `match` has set
        self._descriptions: list[RunDescription] = []
        self._test_sets: dict[str, object] = {}  # by variant: what decides its test items
        self._read: set[str] = set()  # the user's settings, as KEY=VALUE, that some run reads
        # Those that some run does not read, each with that run's variant, its config and the key.
        self._unread: dict[str, tuple[str, ConfigDict, str]] = {}

    def plan_all(self) -> dict[str, list[PlannedRun]]:
        """Plans a run for each variant at each point of `tune`."""
        points = combinations(self._study.tune)
        runs = {name: [self.plan(name, point) for point in points] for name in self._variants}
        self._require_comparable()
        return runs

    def plan(self, name: str, point: Settings) -> PlannedRun:
        try:
            with registries_restored():  # a variant's plugins must serve no other variant
                return self._to_score(name) if self._study.model else self._to_train(name, point)
        except UserError as error:
            raise UserError(f"Variant {name!r}: {error}") from error

    def has_one_vocabulary(self) -> bool:
        return bool(self._study.model) or shares_a_fixed_vocabulary(self._descriptions)

    def budget(self, run: PlannedRun) -> Budget:
        with registries_restored():
            run_plugins(override(run.config, {}))
            return budget_of(
                run.config, self._vocabulary(run.config), self._preparation(run.config)
            )

    def _preparation(self, config: ConfigDict) -> Preparation:
        """Reads each corpus once, which also finds its faults."""
        question = "preparation", str(config.data), config.train.init_from, config.plugins
        return self._remembered(question, lambda: kind_of(config).preparation(config.data))

    def _vocabulary(self, config: ConfigDict) -> Vocabulary:
        preparation = self._preparation(config)
        return self._remembered(preparation, lambda: new_vocabulary(config, preparation))

    def _matched(self, name: str, given: ConfigDict) -> ConfigDict:
        """Gives a variant the baseline's number of parameters. The baseline is planned first."""
        config = self._with_study_defaults(given)[1]
        vocabulary = self._vocabulary(config)
        wanted = self._remembered(
            "parameters", lambda: build_graph(config, *vocabulary.sizes).parameter_count
        )
        if (width := matching_feed_forward(config, vocabulary, wanted)) is None:
            return given
        self.matched_widths[name] = width
        return override(given, {FEED_FORWARD: width})

    def _remembered(self, question: object, answer: Callable[[], Answer]) -> Answer:
        """Answers each question once. The points of a variant mostly ask the same."""
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]  # type: ignore[return-value]

    def _to_train(self, name: str, point: Settings) -> PlannedRun:
        stored = list(map(Workdir, subfolders(self._folder)))
        given = self._remembered(
            ("config", name),
            lambda: with_presets_of(variant_config(self._study, self._variants[name]), stored),
        )
        if self._study.match:
            given = self._remembered(("matched", name), lambda: self._matched(name, given))
        given, config = self._with_study_defaults(override(given, point))
        if (twin := self._remembered(("variant", str(config)), lambda: name)) != name:
            raise UserError(f"It and {twin!r} are the same. Drop one.")
        model_key = name, programs_key(config), str(config.data), str(config.search)
        unread = self._remembered(("unread", model_key), lambda: unread_settings(config, CHOICES))
        without_effect = given_among(config, unread)
        for key, value in layer(config).items():
            if key in without_effect:
                self._unread.setdefault(f"{key}={value}", (name, given, key))
            else:
                self._read.add(f"{key}={value}")

        parent, teacher = config.train.init_from, config.train.teacher
        if teacher:
            require_teachers_vocabulary(config, self._vocabulary(config))
        stamp, contents = self._remembered(
            ("contents", str(config.data), parent, teacher, config.plugins),
            lambda: (
                inputs_stamp(config),
                self._preparation(config).hashes | input_hashes(config),
            ),
        )
        description = RunDescription.of(config, contents, None, decisive_keys(config, unread))
        tests = {"": Test("", {}), **self._tests}
        tests = self._remembered(("tests", model_key), lambda: self._checked(tests, config))
        self._test_sets[name] = _test_set(config, description), tests[""].skipped_positions
        user_files = (
            [*map(locate, config.plugins), *imported_user_files()] if config.plugins else []
        )
        run = self._new_run(name, config, description, tests, user_files)

        def with_folders() -> PlannedRun:
            folders, taken_names = self._stored_runs(run.stem, config, description, model_key)
            return dataclasses.replace(
                run,
                layers=with_origin(given, without_effect, Origin.PRESET),
                programs_key=programs_key(config),
                inputs_stamp=stamp,
                stored=folders,
                taken_names=taken_names,
            )

        # Copies of a plugin in two folders may import other modules, so their paths count too.
        alike = self._remembered(("run", run.fingerprint, run.plugins), with_folders)
        return dataclasses.replace(alike, variant=name, point=point)

    def _to_score(self, name: str) -> PlannedRun:
        """Plans a run that only scores the study's model under the variant's settings."""
        workdir, variant = Workdir(self._study.model), _as_test("", self._variants[name])
        run_stored_plugins(workdir, self._trust_code)
        config = resolve_stored(read_config(workdir))
        config = override(config, {"plugins": variant.overrides.get("plugins", ())})
        plugins = run_plugins(config)
        tests = {
            test_name: test._replace(
                corpus=test.corpus or variant.corpus,
                overrides={**variant.overrides, **test.overrides},
            )
            for test_name, test in self._tests.items()
        }
        if variant.corpus or not tests or workdir.read_split("test"):
            tests = {"": variant, **tests}
        tests, self._test_sets[name] = self._checked(tests, config), variant.corpus
        user_files = [path for corpus in _corpora(tests) for path in corpus_files(corpus)]
        contents = self._remembered("weights", lambda: parent_hashes(workdir)) | {
            "overrides": short_hash(variant.overrides),
            "attnlab": source_hash("."),
        }
        if plugins or workdir.plugin_copies():  # they may import modules that no hash covers
            outputs = sample_code(_under(config, variant.overrides))["outputs"]
            contents["outputs"] = short_hash(np.round(outputs, 3).tolist())
            user_files += [*plugins, *imported_user_files()]
        description = RunDescription.of(
            config, contents, None, flatten(config).keys() - {"plugins"}
        )
        run = self._new_run(name, config, description, tests, user_files)
        return dataclasses.replace(run, model=str(self._study.model))

    def _new_run(
        self,
        name: str,
        config: ConfigDict,
        description: RunDescription,
        tests: Mapping[str, Test],
        user_files: list[Path],
    ) -> PlannedRun:
        self._descriptions.append(description)
        return PlannedRun(
            variant=name,
            point={},
            layers=config,
            config=config,
            stem=self._folder / folder_name(name),
            fingerprint=description.fingerprint,
            tests=tests,
            # A trial that is planned later must still see the code as it was at the study's start.
            sources=self._remembered(("sources", name), lambda: sources_of(user_files)),
            plugins=tuple(config.plugins),
            metrics=tuple(metrics_for(corpus_kind(config))),
        )

    def _with_study_defaults(self, layers: ConfigDict) -> tuple[ConfigDict, ConfigDict]:
        """Returns a variant's config as `train` is given it, and the same config resolved.

        Unless the user says otherwise, all runs take equal steps, and a test set is held out. The
        corpora of the further tests are left out of training.
        """
        given = layer(layers)
        layers = override(layers, {"train.patience": given.get("train.patience", 0)})
        if "data.test" not in given:
            layers = override(layers, {"data.hold_out_test": True}, Origin.PRESET)
        config = configure(layers, needs_effect=False)  # this runs the plugins that register tasks
        if not (corpora := kind_of(config).overlapping_tests(_corpora(self._tests))):
            return layers, config
        layers = override(layers, {"data.leave_out": (*given.get("data.leave_out", ()), *corpora)})
        return layers, configure(layers, needs_effect=False)

    def _checked(self, tests: Mapping[str, Test], config: ConfigDict) -> dict[str, Test]:
        """Checks that a model of this config can take each test, and gives each its fingerprint."""
        checked = {}
        for name, test in tests.items():
            try:
                test_config = _under(config, test.overrides)
            except UserError as error:
                raise UserError(f"Test {name!r}: {error}" if name else str(error)) from error
            fingerprint = test.corpus and self._examples_hash(test.corpus, test_config)
            if test.overrides:
                facts: list[object] = [fingerprint, test.overrides]
                # Other model settings, such as an eviction policy, run code that training did not.
                if any(key.startswith("model.") for key in test.overrides):
                    facts.append(source_hash("."))
                fingerprint = short_hash(facts)
            checked[name] = test._replace(fingerprint=fingerprint)
            if self._study.beyond_training and not harness_task(test.corpus):
                checked[name] = _beyond_training(checked[name], config)
        return checked

    def _examples_hash(self, corpus: str, config: ConfigDict) -> str:
        def read_and_hash() -> str:
            if task := harness_task(corpus):
                from attnlab.evaluation.harness_tasks import task_content  # an optional extra

                return short_hash(task_content(task, has_source=corpus_kind(config) == "pairs"))
            examples = kind_of(config).read_examples(corpus, config.data)
            return short_hash([(example.source, example.references) for example in examples])

        return self._remembered(("examples", corpus, str(config.data)), read_and_hash)

    def _stored_runs(
        self, stem: Path, config: ConfigDict, wanted: RunDescription, model_key: object
    ) -> tuple[dict[int, Path], frozenset[str]]:
        """Finds the folders that hold this run, by seed. Also names all of the variant's folders.

        A run is known by what its folder holds. The fingerprint in the name may be another
        release's.
        """
        folders, taken_names, has_stale = dict[int, Path](), set[str](), False
        for path in subfolders(stem.parent):
            named = re.fullmatch(rf"{stem.name}-seed(\d+)-([0-9a-f]{{10}})(-\d+)?", path.name)
            # A folder whose checkpoints were deleted still holds scores, which may be stale.
            if not named or not (Workdir(path).steps() or _holds_scores(path)):
                continue
            taken_names.add(path.name)
            seed, stored = int(named[1]), RunDescription.stored(Workdir(path))
            if stored.plugins != wanted.plugins and named[2] == wanted.fingerprint:
                if not self._trust_code:
                    raise UserError(
                        f"{path} holds other plugins than the study names. If you trust their "
                        f"code, add --trust_code. Else delete that folder."
                    )
                stored = dataclasses.replace(stored, plugins=wanted.plugins)
            if seed not in folders and holds_result_of(stored, wanted):
                code = self._remembered(("code", model_key), lambda: sample_code(config))
                if holds_result_of(stored, dataclasses.replace(wanted, code=code)):
                    folders[seed] = path
                else:
                    has_stale = True
        if has_stale and not folders:
            log.info(
                "The code of %s computes something else now, so it is trained anew.", stem.name
            )
        return folders, frozenset(taken_names)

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


def _as_test(name: str, test: str | Settings) -> Test:
    overrides = dict(test) if isinstance(test, Mapping) else {"data.test": test}
    if name and "plugins" in overrides:
        raise UserError(f"Test {name!r} names plugins. List them in the variants instead.")
    corpus, metric = str(overrides.pop("data.test", "")), overrides.pop("metric", None)
    if metric and harness_task(corpus):
        raise UserError(f"Test {name!r} is scored by its task's own metric. Drop `metric`.")
    return Test(corpus, overrides, metric=str(metric) if metric else None)


def _corpora(tests: Mapping[str, Test]) -> list[str]:
    """Lists the corpora that the tests name, apart from the harness's tasks."""
    return [x.corpus for x in tests.values() if x.corpus and not harness_task(x.corpus)]


def _beyond_training(test: Test, config: ConfigDict) -> Test:
    """Changes a test so that only the positions past the longest training line count."""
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
    fingerprint = f"{test.fingerprint}-past{length}".lstrip("-")
    return test._replace(fingerprint=fingerprint, skipped_positions=length)


def _under(config: ConfigDict, overrides: Settings) -> ConfigDict:
    """Returns the config that a trained model has when it is loaded with these overrides."""
    if not (settings := {key: value for key, value in overrides.items() if key != "plugins"}):
        return config
    config, sizes = with_origin(config, flatten(config), Origin.STORED), (None, 32)
    return with_overrides(config, settings, sizes, build_graph(config, *sizes).shapes)[0]


def _holds_scores(folder: Path) -> bool:
    return (folder / "trial.json").exists() or any(folder.glob("outcome*.json"))


def _test_set(config: ConfigDict, run: RunDescription) -> list[object]:
    """Lists what decides a run's test items. Variants compare only if it is the same."""
    keys = ["data.train", "data.hold_out", "data.hold_out_share", "data.hold_out_test", "data.dev"]
    if config.data.test:
        keys = ["data.test"]
    elif config.data.dev and not config.data.hold_out_test:
        keys = ["data.dev"]
    facts = {key: run.settings[key] for key in run.decisive_keys} | dict(run.contents or {})
    return [corpus_kind(config), config.data.lexicon, *map(facts.get, keys)]


def twin_notes(variants: Mapping[str, Sequence[PlannedRun]]) -> list[str]:
    """Names the variants that differ only in settings that they do not read."""
    groups: dict[str, list[str]] = {}
    for name, runs in variants.items():
        groups.setdefault(str([(x.fingerprint, x.plugins) for x in runs]), []).append(repr(name))
    notes = [
        f"The variants {' and '.join(names)} build the same model and train it alike."
        for names in groups.values()
        if len(names) > 1
    ]
    if len(groups) == 1:
        raise UserError(f"{notes[0]} So there is nothing to compare: vary a setting that is read.")
    return notes
