"""A run's data: prepared once into its workdir, and reused until the files or settings change.

A stamp beside the tokens records what they were made from. It only tells whether they are current,
without parsing a corpus. Whether a run is the same run is a question for its description.
"""

import dataclasses
import logging
import shutil

from ml_collections import ConfigDict

from attnlab.config.layers import layer
from attnlab.config.settings import SETTINGS, corpus_kind
from attnlab.data.corpora import SIDES, corpus_stamp
from attnlab.data.prepare import Preparation, PreparedData
from attnlab.data.summary import Summary
from attnlab.data.token_store import map_tokens
from attnlab.data.vocabulary import Vocabulary, pretrained_file
from attnlab.errors import UserError
from attnlab.kinds import kind_of
from attnlab.runs.migrations import read_stamp
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import Json, local_copy, locate, remove_folder, staged
from attnlab.training.configuring import parent_hashes, weights_hash
from attnlab.training.description import RunDescription, require_resumable, short_hash
from attnlab.training.sources import file_hash

log = logging.getLogger(__name__)

_SENTENCEPIECE = "data.source_sentencepiece_model", "data.target_sentencepiece_model"
_SPLITS = ("train", "dev", "test")


def prepare_data(
    config: ConfigDict, workdir: Workdir, sibling: Workdir | None = None
) -> PreparedData:
    """Prepares the data, or copies it from a `sibling` run that has the same.

    The caller holds the workdir's lock. A workdir with checkpoints keeps its vocabulary.
    """
    data, resumes = config.data, bool(workdir.steps())
    inputs = input_hashes(config, resumes)
    if resumes:
        require_resumable(RunDescription.of(config, inputs), RunDescription.stored(workdir))
    is_current = _is_current(read_stamp(workdir), config, None if resumes else inputs)
    if is_current and (prepared := open_prepared(workdir)):
        log.info("Reusing the prepared data.")
        return prepared
    can_copy = sibling and not (resumes or workdir.is_remote)
    if sibling and can_copy and _is_current(read_stamp(sibling), config, inputs):  # noqa: SIM102
        if prepared := open_prepared(sibling):
            _copy_data(sibling, workdir, prepared)
            return prepared

    preparation = kind_of(config).preparation(data)
    hashes = preparation.hashes | inputs
    if resumes:
        require_resumable(RunDescription.of(config, hashes), RunDescription.stored(workdir))
        vocabulary = workdir.read_vocabulary()
    else:
        vocabulary = new_vocabulary(config, preparation)
    stamp = {
        "corpora": {name: [data[name], corpus_stamp(data[name], data)] for name in _named(data)},
        "settings": token_settings(config),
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
    workdir.write_stamp(stamp | {"summary": dataclasses.asdict(summary)})  # this marks it complete
    if (prepared := open_prepared(workdir)) is None:
        raise UserError(f"Cannot read the data in {workdir} back. Restore it from a copy.")
    return prepared


def new_vocabulary(config: ConfigDict, preparation: Preparation) -> Vocabulary:
    """Returns the vocabulary of a run that has not begun: its parent's, or one of its own."""
    if config.train.init_from:
        return Workdir(config.train.init_from).read_vocabulary()
    return preparation.make_vocabulary()


def _copy_data(source: Workdir, target: Workdir, prepared: PreparedData) -> None:
    target.claim()
    target.write_stamp({})
    without_stamp = shutil.ignore_patterns("stamp.json")
    shutil.copytree(source.prepared, target.prepared, ignore=without_stamp, dirs_exist_ok=True)
    target.write_data(prepared.vocabulary, prepared.splits, source.hashes())
    target.write_stamp(source.read_stamp())


def _named(data: ConfigDict) -> list[str]:
    return [split for split in _SPLITS if data[split]]


def token_settings(config: ConfigDict) -> Json:
    """Picks the data settings that the tokens depend on."""
    data, settings = config.data, {key: SETTINGS[f"data.{key}"] for key in config.data}
    values = {
        key: data[key]
        for key, setting in settings.items()
        if setting.changes_tokens and setting.corpus in (None, corpus_kind(config))
    }
    return values | {"leave_out": [corpus_stamp(name, data) for name in data.leave_out]}


def input_hashes(config: ConfigDict, resumes: bool = False) -> dict[str, str]:
    """Hashes the files beside the corpora that a run reads."""
    hashes = _vocabulary_hashes(config, resumes)
    if config.train.teacher:
        hashes["train.teacher"] = weights_hash(Workdir(config.train.teacher))
    return hashes


def _vocabulary_hashes(config: ConfigDict, resumes: bool) -> dict[str, str]:
    """Hashes the parent, or the tokenizers' files. A run that resumes does without missing ones."""
    if config.train.init_from:
        parent = Workdir(config.train.init_from)
        is_named = "train.init_from" in layer(config) and parent.steps()
        return parent_hashes(parent) if is_named or not resumes else {}
    paths = {key: locate(config[key]) for key in _SENTENCEPIECE}
    if name := config.data.pretrained_tokenizer:
        paths["data.pretrained_tokenizer"] = locate(name) if resumes else pretrained_file(name)
    return {key: file_hash(path) for key, path in paths.items() if path.is_file()}


def inputs_stamp(config: ConfigDict) -> str:
    """Changes when a corpus, a tokenizer's file or the parent does. It parses no corpus."""
    data = config.data
    corpora = [x for x in (data.train, data.dev, data.test, *data.leave_out) if x]
    return short_hash([[corpus_stamp(corpus, data) for corpus in corpora], input_hashes(config)])


def _is_current(stamp: Json, config: ConfigDict, inputs: dict[str, str] | None) -> bool:
    data = config.data
    if "summary" not in stamp or Summary(**stamp["summary"]).corpus_kind != corpus_kind(config):
        return False
    stamped = {"legacy_reading": True} | stamp["settings"]  # earlier releases stamped no such key
    # A setting that is newer than the stamp is taken to be unchanged.
    if any(stamped.get(key, value) != value for key, value in token_settings(config).items()):
        return False
    if list(stamp["corpora"]) != _named(data):
        return False
    if inputs is not None and stamp["tokenizers"] != inputs:
        return False
    absent = []
    for split, (corpus, stored) in stamp["corpora"].items():
        now = corpus_stamp(data[split], data)
        if now is None and corpus == data[split]:
            absent.append(corpus)
        elif now is None or now != stored:
            return False
    if absent:
        log.warning("Cannot find %s. The copy prepared earlier stands in.", " or ".join(absent))
    return True


def open_prepared(workdir: Workdir) -> PreparedData | None:
    """Opens a workdir's prepared data. Returns None if the token files are missing or damaged."""
    summary, vocabulary = Summary(**read_stamp(workdir)["summary"]), workdir.read_vocabulary()
    with local_copy(workdir.prepared) as folder:  # a memory map outlasts its file's name
        source, target = (
            map_tokens(folder / side, getattr(vocabulary, side).size, count)
            for side, count in zip(SIDES, summary.sequences, strict=True)
        )
    if source is None or target is None:
        return None
    splits = {name: workdir.read_split(name) for name in summary.pairs if name != "train"}
    return PreparedData(vocabulary, source, target, splits, summary)
