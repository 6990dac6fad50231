"""A run's data: prepared once into its workdir, and reused until the files or settings change."""

import dataclasses
import hashlib
import logging
import shutil
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from attnlab.config.layers import layer
from attnlab.config.settings import SETTINGS
from attnlab.data.corpora import SIDES, corpus_stamp
from attnlab.data.pairs import Pair
from attnlab.data.prepare import Preparation
from attnlab.data.summary import Summary
from attnlab.data.token_store import Selection, Sequences, map_tokens
from attnlab.data.vocabulary import Vocabulary, pretrained_file
from attnlab.errors import UserError
from attnlab.models.graph import GraphDefinition
from attnlab.runs.migrations import read_stamp
from attnlab.runs.workdir import Workdir
from attnlab.runtime.compilation_cache import reused
from attnlab.runtime.storage import local_copy, locate, open_buffered, remove_folder, staged
from attnlab.training.configuring import parent_hashes, require_same_content

log = logging.getLogger(__name__)

_SENTENCEPIECE = "data.source_sentencepiece_model", "data.target_sentencepiece_model"
_SPLITS = ("train", "dev", "test")


@dataclasses.dataclass(frozen=True)
class PreparedData:
    vocabulary: Vocabulary
    source: Sequences  # empty for a language model
    target: Sequences
    splits: dict[str, list[Pair]]  # "dev", and "test" if there is one
    summary: Summary


def prepare_data(config: ConfigDict, workdir: Workdir) -> PreparedData:
    """The caller holds the workdir's lock. A workdir with checkpoints keeps its vocabulary."""
    data, resumes = config.data, bool(workdir.steps())
    inputs = input_hashes(config, resumes)
    if resumes:
        _require_same_inputs(inputs, workdir)
    if _is_current(read_stamp(workdir), data, None if resumes else inputs) and (
        found := open_prepared(workdir)
    ):
        log.info("Reusing the prepared data.")
        return found

    sibling = reused(("prepared", str(data)), lambda: workdir)  # an earlier run of a study
    is_alike = not (resumes or workdir.is_remote) and _is_current(read_stamp(sibling), data, inputs)
    if is_alike and (found := open_prepared(sibling)):
        workdir.claim()
        workdir.write_stamp({})
        shutil.copytree(
            sibling.prepared, workdir.prepared, ignore=lambda *_: ["stamp.json"], dirs_exist_ok=True
        )
        workdir.write_data(found.vocabulary, found.splits, sibling.hashes())
        workdir.write_stamp(sibling.read_stamp())
        return found

    preparation = Preparation(data)
    hashes = preparation.hashes | inputs
    if resumes:
        _require_same_inputs(hashes, workdir)
        vocabulary = workdir.read_vocabulary()
    elif config.train.init_from:
        vocabulary = Workdir(config.train.init_from).read_vocabulary()
    else:
        vocabulary = preparation.make_vocabulary()
    stamp = {
        "corpora": {name: [data[name], corpus_stamp(data[name], data)] for name in _given(data)},
        "settings": token_settings(data),
        "tokenizers": inputs,
    }
    workdir.claim()
    workdir.write_stamp({})
    try:
        with staged(workdir.prepared) as folder:
            splits, summary = preparation.tokenise(vocabulary, folder)
    except BaseException:
        remove_folder(workdir.prepared)  # it may be what filled the disk
        raise
    if not resumes:
        workdir.write_data(vocabulary, splits, hashes)
    workdir.write_stamp(stamp | {"summary": dataclasses.asdict(summary)})  # last
    found = open_prepared(workdir)
    if found is None:
        raise UserError(f"Cannot read the data in {workdir} back. Restore it from a copy.")
    return found


def _given(data: ConfigDict) -> list[str]:
    return [name for name in _SPLITS if data[name]]


def token_settings(data: ConfigDict) -> dict[str, Any]:
    """Those that the tokens depend on."""
    settings = {key: SETTINGS[f"data.{key}"] for key in data}
    other = "pairs" if data.running_text else "text"
    values = {
        k: data[k] for k, one in settings.items() if one.changes_tokens and one.corpus != other
    }
    return values | {"leave_out": [corpus_stamp(name, data) for name in data.leave_out]}


def _require_same_inputs(hashes: dict[str, str], workdir: Workdir) -> None:
    stored = workdir.hashes()
    changed = [key for key, value in hashes.items() if value != stored.get(key, value)]
    require_same_content([key.partition(":")[0] for key in changed], workdir)


def input_hashes(config: ConfigDict, resumes: bool = False) -> dict[str, str]:
    """Of the parent, or of tokenizers from elsewhere. A resume does not need them to be there."""
    if config.train.init_from:
        parent = Workdir(config.train.init_from)
        is_named = "train.init_from" in layer(config) and parent.steps()
        return parent_hashes(parent) if is_named or not resumes else {}
    hashes = {}
    paths = {key: locate(config[key]) for key in _SENTENCEPIECE}
    if name := config.data.pretrained_tokenizer:
        paths["data.pretrained_tokenizer"] = locate(name) if resumes else pretrained_file(name)
    for key, path in paths.items():
        if path.is_file():
            with open_buffered(path) as file:
                hashes[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _is_current(stamp: dict[str, Any], data: ConfigDict, inputs: dict[str, str] | None) -> bool:
    if "summary" not in stamp or bool(stamp["summary"].get("characters")) != data.running_text:
        return False
    stamped = {"legacy_reading": True} | stamp["settings"]  # earlier releases stamped no such key
    for key, value in token_settings(data).items():  # one that is newer than the stamp is as it was
        if stamped.get(key, value) != value:
            return False
    if list(stamp["corpora"]) != _given(data):
        return False
    if inputs is not None and stamp["tokenizers"] != inputs:
        return False
    absent = []
    for name, (corpus, stored) in stamp["corpora"].items():
        now = corpus_stamp(data[name], data)
        if now is None and corpus == data[name]:
            absent.append(corpus)
        elif now is None or now != stored:
            return False
    if absent:
        log.warning("Cannot find %s. The copy prepared earlier stands in.", " or ".join(absent))
    return True


def open_prepared(workdir: Workdir) -> PreparedData | None:
    summary, vocabulary = Summary(**read_stamp(workdir)["summary"]), workdir.read_vocabulary()
    with local_copy(workdir.prepared) as folder:  # a mapping outlasts its file's name
        source, target = (
            map_tokens(folder / side, getattr(vocabulary, side).size, count)
            for side, count in zip(SIDES, summary.sequences, strict=True)
        )
    if source is None or target is None:
        return None
    splits = {name: workdir.read_split(name) for name in summary.pairs if name != "train"}
    return PreparedData(vocabulary, source, target, splits, summary)


def within_reach(data: PreparedData, window: int, graph: GraphDefinition) -> PreparedData:
    """Without the training pairs whose target is longer than the model can write."""
    if graph.longest_output(0) is None:
        return data
    if data.summary.characters:
        if graph.longest_output(0) < window:
            raise UserError(
                f"This decoder writes at most {graph.longest_output(0)} tokens without a "
                f"source. Lower data.window to that, or raise model.unfolding.margin."
            )
        return data
    fit = np.flatnonzero(data.target.lengths <= graph.longest_output(data.source.lengths))
    if not len(fit):
        raise UserError(
            "Every target is longer than the model can write for its source. Raise "
            "model.unfolding.ratio or model.unfolding.margin."
        )
    return dataclasses.replace(
        data,
        source=Selection.among(data.source, fit),
        target=Selection.among(data.target, fit),
        summary=dataclasses.replace(data.summary, beyond_model=len(data.target) - len(fit)),
    )
