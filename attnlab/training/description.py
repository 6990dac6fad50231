"""One description of a run, and the one answer to the question "Is this the same run?".

Resuming, reusing a study's folder and pooling seeds all read `RunDescription.differences`. They
only differ in which differences they allow.
"""

import dataclasses
import enum
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from attnlab.config.inherit import UNKNOWN_SETTING, is_set_by_fine_tuning
from attnlab.config.layers import Origin, Values, flatten, origins, preset_of
from attnlab.config.settings import Setting, SettingValue
from attnlab.errors import UserError
from attnlab.runs.checkpoints import load_history
from attnlab.runs.config import parts_of
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate
from attnlab.training.code_sample import CodeSample, computes_the_same, trained_by_the_same_code
from attnlab.training.optimizer import CHOICES
from attnlab.training.sources import file_hash

# These settings name files. The content of a file counts, and its path does not.
_NAMES_A_FILE = re.compile(
    r"plugins|data\.(train|dev|test|\w*sentencepiece_model|pretrained_tokenizer)"
    r"|train\.(init_from|teacher)"
)


class Aspect(enum.Enum):
    SETTING = enum.auto()
    CONTENT = enum.auto()  # the content of a file that a setting names
    CODE = enum.auto()


class Difference(NamedTuple):
    aspect: Aspect
    key: str
    here: SettingValue
    there: SettingValue  # the value in the stored run


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """All that a run's result depends on. A part that is None is not known, and is not compared."""

    settings: Values  # the settings, in the types that JSON has
    origins: Mapping[str, Origin]
    preset: str | None
    plugins: Sequence[str]  # the hash of each file
    # The hashes of the corpora, the tokenizers and the parent, by the setting that names each.
    contents: Mapping[str, str] | None = None
    code: CodeSample | None = None
    decisive_keys: Collection[str] = ()  # the settings that can change this run's result
    workdir: Workdir | None = None  # the run's workdir, if the run is stored

    @classmethod
    def of(
        cls,
        config: ConfigDict,
        contents: Mapping[str, str] | None = None,
        code: CodeSample | None = None,
        decisive_keys: Collection[str] = (),
    ) -> "RunDescription":
        plugins = [file_hash(locate(name)) for name in config.plugins]
        settings, preset = _as_json(config), preset_of(config)
        return cls(settings, origins(config), preset, plugins, contents, code, decisive_keys)

    @classmethod
    def stored(cls, workdir: Workdir, config: ConfigDict | None = None) -> "RunDescription":
        """Describes the run in a workdir. A caller that has read its `config` already gives it."""
        config = config or read_config(workdir)
        plugins = list(map(file_hash, workdir.plugin_copies()))
        settings, preset = _as_json(config), preset_of(config)
        return cls(settings, origins(config), preset, plugins, workdir.hashes(), workdir=workdir)

    @property
    def fingerprint(self) -> str:
        """Hashes everything but the seed. The hash is part of a study's folder names."""
        decisive = {key: self.settings[key] for key in self.decisive_keys}
        return short_hash([decisive, self.contents, self.plugins])

    def differences(self, stored: "RunDescription") -> Iterator[Difference]:
        """Yields how this run differs from a stored one. The code, which is slow, comes last."""
        for key, value in self.settings.items():
            if value != stored.settings.get(key):
                yield Difference(Aspect.SETTING, key, value, stored.settings.get(key))
        if self.plugins != stored.plugins:
            yield Difference(Aspect.CONTENT, "plugins", self.plugins, stored.plugins)
        if self.contents is not None and stored.contents is not None:
            for key in {**self.contents, **stored.contents}:
                if (here := self.contents.get(key)) != (there := stored.contents.get(key)):
                    yield Difference(Aspect.CONTENT, key, here, there)
        if stored.workdir and not self._computes_as(stored.workdir):
            yield Difference(Aspect.CODE, "code", None, None)

    def _computes_as(self, workdir: Workdir) -> bool:
        if self.workdir:
            return trained_by_the_same_code(self.workdir, workdir)
        return self.code is None or computes_the_same(workdir, self.code)

    def decisive_differences(self, stored: "RunDescription") -> Iterator[Difference]:
        """Yields the differences that can change the result."""
        for difference in self.differences(stored):
            if difference.aspect != Aspect.SETTING or difference.key in self.decisive_keys:
                yield difference


def _as_json(config: ConfigDict) -> Values:
    return {key: list(x) if isinstance(x, tuple) else x for key, x in flatten(config).items()}


def short_hash(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def decisive_keys(config: ConfigDict, unread: Collection[str]) -> list[str]:
    """Lists the settings that can change a run's result, apart from the seed and file names."""
    known, ignored = parts_of(config, CHOICES).known(), {"seed", *unread}
    if config.data.test:
        ignored.add("data.hold_out_test")
    return [
        key
        for key in flatten(config)
        if key not in ignored and known[key].changes_result and not _NAMES_A_FILE.fullmatch(key)
    ]


# Resuming


def require_same_preset(
    wanted: RunDescription, stored: RunDescription, known: Mapping[str, Setting]
) -> None:
    """Refuses to resume under another preset. `wanted` has not yet taken the stored values.

    Presets of the same name are not compared, since a release may have changed one.
    """
    if wanted.preset and wanted.preset == stored.preset:
        return
    compared = {Origin.PRESET}
    if stored.preset not in (None, wanted.preset):
        compared.add(Origin.DEFAULT)
    for aspect, key, value, _ in wanted.differences(stored):
        if aspect != Aspect.SETTING or wanted.origins[key] not in compared or value is None:
            continue
        setting = known.get(key, UNKNOWN_SETTING)
        is_the_parents = stored.settings["train.init_from"] and is_set_by_fine_tuning(key, setting)
        is_the_presets = stored.origins.get(key, Origin.USER) != Origin.USER and not is_the_parents
        if is_the_presets and setting.changes_result and not setting.resumable:
            start = f"the preset {stored.preset}" if stored.preset else "another config"
            raise UserError(
                f"{stored.workdir} holds a different run, from {start}. Repeat its --config to "
                f"resume it, or choose another --workdir."
            )


def require_resumable(
    wanted: RunDescription, stored: RunDescription, known: Mapping[str, Setting] | None = None
) -> None:
    """Refuses to resume a different run. With the `known` settings, it checks the user's too."""
    settings, files, same_code = [], set(), True
    for aspect, key, here, there in wanted.differences(stored):
        if aspect == Aspect.CODE:
            same_code = False
        elif aspect == Aspect.CONTENT and None not in (here, there):
            files.add(key.partition(":")[0])
        elif aspect == Aspect.SETTING and known and wanted.origins[key] == Origin.USER:
            is_new_default = key not in stored.settings and here == known[key].default
            gains_a_parent = key == "train.init_from" and not there
            changes_the_loss = key == "train.teacher" and bool(here) != bool(there)
            if gains_a_parent or changes_the_loss or not (known[key].resumable or is_new_default):
                settings.append(f"{key} is {there!r} there and {here!r} here")
    if files:
        raise UserError(
            f"{stored.workdir} holds a different run: the content of {' and '.join(sorted(files))} "
            f"has changed. Restore it to resume, or choose another --workdir."
        )
    if settings:
        more = f"; and {len(settings) - 5} more" if len(settings) > 5 else ""
        raise UserError(
            f"{stored.workdir} holds a different run: {'; '.join(settings[:5])}{more}. Repeat its "
            f"settings to resume it, or choose another --workdir."
        )
    if not same_code:
        raise UserError(
            f"{stored.workdir} was trained with code that computes something else: attnlab, or a "
            f"module that a plugin imports, has changed since. Restore it to resume, or choose "
            f"another --workdir."
        )


# Reusing


def holds_result_of(stored: RunDescription, wanted: RunDescription) -> bool:
    """Whether training the `wanted` run would repeat the stored one, seeds aside."""
    return all(
        difference.aspect == Aspect.SETTING and _is_harmless(difference, stored)
        for difference in wanted.decisive_differences(stored)
    )


def _is_harmless(difference: Difference, stored: RunDescription) -> bool:
    _, key, here, there = difference
    if key == "train.patience" and stored.workdir:  # it makes no difference until it stops the run
        history = load_history(stored.workdir)
        ran_out = 0 < there <= history.stale_evaluations
        return not here and not (ran_out and history.step < stored.settings["train.steps"])
    # Preparing the data fills in some values that the user left open.
    filled_in = {
        "length_ratio": here is None,
        "metric": (here, there) == ("bleu", "chrf"),
        "max_positions": isinstance(here, int) and (there or 0) > here,
    }
    return stored.origins.get(key) != Origin.USER and filled_in.get(key.rpartition(".")[2], False)


def shares_a_fixed_vocabulary(runs: Collection[RunDescription]) -> bool:
    """Whether all runs take one vocabulary from a tokenizer's file or from a parent."""
    keys = "data.pretrained_tokenizer", "data.target_sentencepiece_model", "train.init_from"
    vocabularies = {tuple(map((run.contents or {}).get, keys)) for run in runs}
    return len(vocabularies) == 1 and any(vocabularies.pop())
