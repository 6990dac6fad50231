"""What a run's result depends on, and whether a folder holds that run already."""

import dataclasses
import hashlib
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from ml_collections import ConfigDict

from attnlab.config.layers import flatten, layer
from attnlab.data.corpora import corpus_stamp
from attnlab.data.prepare import Preparation
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import read_examples
from attnlab.runs.checkpoints import load_history
from attnlab.runs.config import parts_of, resolve_stored, unread_settings
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate, subfolders
from attnlab.training.optimizer import CHOICES
from attnlab.training.preparing import input_hashes
from attnlab.training.probe import computes_the_same, probe
from attnlab.training.run import code_hash

log = logging.getLogger(__name__)

CHANGED = (
    "A corpus or a plugin has changed since the study began, or a module that a plugin imports, or "
    "attnlab itself. Start it again."
)

# What counts is the content of the files that these name, wherever they are.
_FILES = re.compile(
    r"plugins|data\.(train|dev|test|\w*sentencepiece_model|pretrained_tokenizer)|train\.init_from"
)


@dataclasses.dataclass(frozen=True)
class Identity:
    settings: dict[str, Any]  # those that are read, and that change the result
    hashes: dict[str, str]  # of the corpora, the tokenizers and the parent
    plugins: list[str]
    stamp: str  # of the files as they were stored, which the result does not depend on

    @property
    def digest(self) -> str:
        return digest_of([self.settings, self.hashes, self.plugins])

    @property
    def shape(self) -> str:
        """The same for runs that differ only in their learning rate."""
        return dataclasses.replace(self, settings=self.settings | {"train.learning_rate": 0}).digest


def digest_of(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[
        :10
    ]


def file_hashes(paths: list[Path]) -> list[str]:
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]


class Sources(TypedDict):
    """The hashes of the code that a run depends on, at the time when the study planned it."""

    attnlab: str
    files: dict[str, str]  # by path: plugins, and the modules that they import


def sources_of(files: Iterable[Path]) -> Sources:
    paths = list(files)
    hashes = dict(zip(map(str, paths), file_hashes(paths), strict=True))
    return Sources(attnlab=code_hash("."), files=hashes)


def are_unchanged(sources: Sources) -> bool:
    paths = map(locate, sources["files"])
    return sources == sources_of(path for path in paths if path.is_file())


def shares_a_fixed_vocabulary(hashes: Iterable[dict[str, str]]) -> bool:
    """Whether all runs take one vocabulary from a tokenizer's file or from a parent."""
    keys = "data.pretrained_tokenizer", "data.target_sentencepiece_model", "train.init_from"
    vocabularies = {tuple(map(run_hashes.get, keys)) for run_hashes in hashes}
    return len(vocabularies) == 1 and any(vocabularies.pop())


def effective_settings(config: ConfigDict) -> dict[str, Any]:
    known, ignored = parts_of(config, CHOICES).known(), {"seed", *unread_settings(config, CHOICES)}
    ignored |= {"data.hold_out_test"} if config.data.test else set()
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in flatten(config).items()
        if key not in ignored and known[key].changes_result and not _FILES.fullmatch(key)
    }


def stamp_of(config: ConfigDict) -> str:
    """Changes with any file that the config names. It is quick, since no corpus is parsed."""
    data = config.data
    corpora = [
        corpus_stamp(x, data) for x in (data.train, data.dev, data.test, *data.leave_out) if x
    ]
    return digest_of(
        [corpora, input_hashes(config), file_hashes(list(map(locate, config.plugins)))]
    )


class Contents:
    """Hashes of what configs name. Each corpus is read once, which also finds its faults."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def identity(self, config: ConfigDict) -> Identity:
        plugins = file_hashes([locate(name) for name in config.plugins])
        if (key := f"{config.data} {config.train.init_from} {config.plugins}") not in self._known:
            stamp = stamp_of(config)
            self._known[key] = Preparation(config.data).hashes | input_hashes(config), stamp
        hashes, stamp = self._known[key]
        return Identity(effective_settings(config), hashes, plugins, stamp)

    def test_hash(self, corpus: str, config: ConfigDict) -> str:
        if (key := f"{corpus} {config.data}") not in self._known:
            self._known[key] = digest_of([one[:2] for one in read_examples(corpus, config.data)])
        return self._known[key]


def stored_runs(
    stem: Path, config: ConfigDict, identity: Identity, trust_code: bool
) -> tuple[dict[int, Path], frozenset[str]]:
    """By seed, the folders that hold this run; and the names of the variant's other folders.

    A run is known by what it holds, and not by its name, whose digest a release may change.
    """
    found, taken, stale = dict[int, Path](), set[str](), 0
    for path in subfolders(stem.parent):
        named = re.fullmatch(rf"{stem.name}-seed(\d+)-([0-9a-f]{{10}})(-\d+)?", path.name)
        # A folder whose checkpoints were deleted still holds scores, which may be stale.
        if not named or not ((workdir := Workdir(path)).steps() or _holds_scores(path)):
            continue
        taken.add(path.name)
        if file_hashes(workdir.plugin_copies()) != identity.plugins:
            if named[2] != identity.digest:
                continue
            if not trust_code:
                raise UserError(
                    f"{path} holds other plugins than the study names. If you trust their code, "
                    f"add --trust_code. Else delete that folder."
                )
        if int(named[1]) not in found and _holds(workdir, identity):
            stored = resolve_stored(read_config(workdir), CHOICES)
            if computes_the_same(workdir, stored, probe(config)):
                found[int(named[1])] = path
            else:
                stale += int(named[1]) not in found
    if stale and not found:
        log.info("The code of %s computes something else now, so it is trained anew.", stem.name)
    return found, frozenset(taken)


def _holds_scores(folder: Path) -> bool:
    return (folder / "trial.json").exists() or any(folder.glob("outcome*.json"))


def _holds(workdir: Workdir, identity: Identity) -> bool:
    if workdir.hashes() != identity.hashes:
        return False
    stored = read_config(workdir)
    given, values = layer(stored), flatten(stored)

    def agrees(key: str, wanted: Any) -> bool:
        if values.get(key) == wanted:
            return True
        if key == "train.patience":  # it makes no difference until it stops the run
            history = load_history(workdir)
            stopped = (
                0 < values[key] <= history.stale_evaluations and history.step < stored.train.steps
            )
            return not wanted and not stopped
        from_data = {  # what preparing the data may have made of a value that was left open
            "length_ratio": wanted is None,
            "metric": (wanted, values.get(key)) == ("bleu", "chrf"),
            "max_positions": isinstance(wanted, int) and (values.get(key) or 0) > wanted,
        }
        return key not in given and from_data.get(key.rpartition(".")[2], False)

    return all(agrees(key, value) for key, value in identity.settings.items())
