"""What the VM is to run: checked here before anything costs money, and packed into one archive."""

import dataclasses
import io
import itertools
import json
import logging
import pprint
import re
import shutil
import tarfile
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.config.layers import Origin, as_layers, flatten, layer, nest, origins, override
from attnlab.data.corpora import (
    corpus_files,
    is_plain_text,
    map_corpus_files,
    open_corpus,
    split_corpora,
)
from attnlab.data.folders import FolderPart
from attnlab.data.readers.languages import language_code
from attnlab.data.readers.tables import require_rereadable
from attnlab.data.vocabulary import pretrained_file, read_sentencepiece
from attnlab.errors import UserError
from attnlab.launch.workers import BUNDLE, JOB, SCRIPT
from attnlab.models.build import all_settings
from attnlab.runs.config import resolve
from attnlab.runs.migrations import read_config
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import Json, is_remote, locate
from attnlab.training.configuring import configure
from attnlab.training.preparing import token_settings

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parents[1]
_CONFIG = """from attnlab.config.layers import from_layers


def get_config():
    return from_layers(**{})
"""
_MODELS = [f"data.{side}sentencepiece_model" for side in ("", "source_", "target_")]
_NOT_FOR_FINE_TUNING = ("prepared", "tensorboard")


@dataclasses.dataclass(frozen=True)
class Job:
    config: ConfigDict  # the config, with the paths that files have on the VM
    changed: list[str]  # the keys that were overridden, or whose files moved
    files: dict[str, Path]  # by their names in the bundle
    workdir: str  # the workdir's path on the VM
    requirements: str  # the content of a requirements file for pip


def require_bucket(workdir: str, spot: bool, workers: int) -> None:
    if (spot or workers > 1) and not is_remote(workdir):
        reason = "A spot VM can vanish" if spot else f"The VM's {workers} workers share no disk"
        raise UserError(f"{reason}, so the run needs --workdir=gs://BUCKET/FOLDER, not {workdir}.")


def make_job(config: ConfigDict, workdir: str, overridden: list[str], offline: bool) -> Job:
    """Checks a config and its files. `offline` skips the checks that need the network."""
    bucket = _open_bucket(workdir) if is_remote(workdir) and not offline else None
    resumed = bucket if bucket and bucket.steps() else None
    names = config.plugins if isinstance(config.plugins, list | tuple) else [config.plugins]
    config = override(config, {"plugins": tuple(map(str, names))} if names else {})
    if offline and "gs://" in str(config.data.train) and config.data.running_text is None:
        has_documents = config.model.encoder.kind == "none" and is_plain_text(config.data.train)
        config = override(config, {"data.running_text": has_documents}, Origin.DEFAULT)
    if offline and any(
        map(is_remote, (config.train.init_from, config.train.teacher, *config.plugins))
    ):
        built_in = {key: value for key, value in flatten(config).items() if key in all_settings()}
        resolved = resolve(nest(built_in, origins(config)))
    else:
        resolved = configure(config, resumed)

    inputs = _Inputs(resolved, offline)
    inputs.add_plugins()
    inputs.add_models(read_config(resumed) if resumed else None)
    inputs.add_corpora(bucket.read_stamp() if bucket else {})
    plain = flatten(resolved)  # as text and numbers, where Python gave paths or lists
    given = {k: v if v is None else plain.get(k, v) for k, v in layer(config).items()}
    moved = {k: v for k, v in inputs.moved.items() if k not in _MODELS or k in given}
    config = override(config, given | moved)
    changed = [key for key in flatten(config) if key in overridden or key in moved]
    return Job(config, changed, inputs.files, _on_the_vm(workdir), _requirements(resolved.data))


def _requirements(data: ConfigDict) -> str:
    """Returns the tested pins, and the extras that a TPU and the target language need."""
    pins = _shipped("requirements.txt").read_text("utf-8").splitlines()
    language = language_code(data.target_lang) or re.split("[-_]", data.target_lang.lower())[0]
    extras = [f"sacrebleu[{language}]"] if language in ("ja", "ko") and not data.tokenized else []
    return "\n".join([*pins, "jax[tpu]", *extras, ""])


def _shipped(name: str) -> Path:
    """Locates a file that is inside the package in a wheel, and beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).exists() else _PACKAGE.parent / name


def _open_bucket(name: str) -> Workdir:
    workdir, bucket = Workdir(name), "/".join(name.split("/")[:3])
    try:
        # An empty bucket does not "exist" for a user who may list it but not read its metadata.
        if not locate(bucket).exists():
            next(locate(bucket).iterdir(), None)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"There is no bucket {bucket}. `gcloud storage buckets create` makes one."
        ) from None
    workdir.require_ours_or_free()
    return workdir


def _on_the_vm(workdir: str) -> str:
    if is_remote(workdir):
        return workdir.rstrip("/")
    if Workdir(workdir).steps():
        log.warning("This machine's run in %s is not sent. Copy it to a bucket to go on.", workdir)
    path = locate(workdir)
    if path.is_relative_to(Path.home()):  # a shell has made this machine's home of ~
        path = path.relative_to(Path.home())
    if path.name in ("", ".."):
        raise UserError(f"--workdir={workdir} would be all of the VM's home. Name a folder in it.")
    return str(path)


class _Inputs:
    """Checks the files that a config names, and gives the local ones a place in the bundle.

    A file's place depends only on its setting and its name, since a resume compares paths.
    """

    def __init__(self, config: ConfigDict, offline: bool) -> None:
        self._config, self._offline = config, offline
        self.files: dict[str, Path] = {}
        self.moved: dict[str, object] = {}  # the settings whose values differ on the VM

    def add_plugins(self) -> None:
        if names := self._config.plugins:
            self.moved["plugins"] = tuple(self._add(f"plugin{i}", n) for i, n in enumerate(names))

    def add_models(self, stored: ConfigDict | None) -> None:
        """Adds the tokenizers or the parent model. A resumed run, with `stored`, needs neither.

        A teacher is needed at every step, so it is always added.
        """
        config = self._config
        if config.train.teacher and not is_remote(config.train.teacher):
            self._add_workdir("train.teacher")
        if stored is not None:
            for key in (*_MODELS, "train.init_from"):
                sent = stored[key].startswith(JOB) and not is_remote(config[key])
                if sent and locate(config[key]).absolute().name == Path(stored[key]).name:
                    self.moved[key] = stored[key]
        elif not config.train.init_from:
            name = config.data.pretrained_tokenizer
            if name and not is_remote(name) and locate(name).exists():  # else the VM fetches it
                file = str(pretrained_file(name))
                self.moved["data.pretrained_tokenizer"] = self._add("tokenizer", file)
            for key in (key for key in _MODELS if config[key]):
                if not (self._offline and is_remote(config[key])):
                    read_sentencepiece(locate(config[key]))
                self.moved[key] = self._add(key, config[key])
        elif not is_remote(config.train.init_from):  # it brings its own tokenizers
            self._add_workdir("train.init_from")

    def _add_workdir(self, key: str) -> None:
        folder = locate(self._config[key]).absolute()
        place = f"inputs/{key}/{folder.name}"
        kept = (path for path in folder.iterdir() if path.name not in _NOT_FOR_FINE_TUNING)
        self.files |= {f"{place}/{path.name}": path for path in kept}
        self.moved[key] = f"{JOB}/{place}"

    def add_corpora(self, stamp: Json) -> None:
        """Checks and adds the corpora. `stamp` tells which are already prepared in the workdir."""
        if not self._config.data.train:
            raise UserError("This config needs your corpus. Add --config.data.train=CORPUS.")
        for split, (corpus, part) in split_corpora(self._config.data, in_buckets=False).items():
            if corpus.startswith(("tfds:", "multi30k:")):
                self._add_data_set(corpus, self._is_prepared(split, stamp))
            else:
                self._add_files(f"data.{split}", corpus, part, self._is_prepared(split, stamp))

    def _is_prepared(self, split: str, stamp: Json) -> bool:
        config = override(self._config, self.moved)
        data, now = config.data, token_settings(config)
        if not stamp or any(now.get(key, x) != x for key, x in stamp["settings"].items()):
            return False
        return stamp["corpora"].get(split, [None])[0] == data[split]

    def _add_files(self, key: str, corpus: str, part: FolderPart, is_prepared: bool) -> None:
        if not (self._offline and "gs://" in corpus):
            paths = corpus_files(corpus)
            if is_prepared and not all(path.exists() for path in paths):
                return
            for path in paths:
                require_rereadable(path)
            log.info("Checking %s.", corpus)
            open_corpus(corpus, self._config.data, part).check()
        numbers = itertools.count()
        moved = map_corpus_files(corpus, lambda x: self._add(f"{key}{next(numbers)}", x), part)
        if moved != corpus:
            self.moved[key] = moved

    def _add_data_set(self, corpus: str, is_prepared: bool) -> None:
        from attnlab.data.readers.tfds import folder_name, prepared_files  # slow to import

        data = self._config.data
        folder = folder_name(data)
        self.moved["data.tfds_dir"] = folder if is_remote(folder) else f"{JOB}/inputs/tfds"
        if self._offline and is_remote(folder):
            return
        if not prepared_files(corpus, data) and (is_prepared or self._offline):
            if not is_prepared and corpus.startswith("tfds:"):
                log.warning("%s is not in %s. A real launch checks for it first.", corpus, folder)
            return
        next(iter(open_corpus(corpus, data)))  # reading all of WMT would take many minutes
        shards = prepared_files(corpus, data)
        if missing := [shard for shard in shards if not shard.exists()]:
            raise UserError(f"{missing[0]} is missing. Copy or prepare {corpus} again.")
        if not is_remote(folder):
            root = locate(folder).resolve()
            version = shards[0].parent.relative_to(root)
            for part in (version, Path(version.parts[0], ".config")):  # names the default config
                if (root / part).exists():
                    self.files[f"inputs/tfds/{part}"] = root / part

    def _add(self, label: str, name: str) -> str:
        """Returns the name on the VM. A file that is given twice is sent once."""
        if is_remote(name):
            return name
        path = locate(name).absolute()
        known = [place for place, other in self.files.items() if other == path]
        place = known[0] if known else f"inputs/{label}/{path.name}"
        self.files[place] = path
        return f"{JOB}/{place}"


def write_bundle(job: Job, folder: Path) -> None:
    """Writes BUNDLE, and beside it SCRIPT, which unpacks it."""
    script = shutil.copy(_PACKAGE / "launch" / SCRIPT, folder)
    files = {SCRIPT: Path(script), "attnlab": _PACKAGE} | job.files
    if (configs := _shipped("configs")).parent != _PACKAGE:
        files["attnlab/configs"] = configs
    texts = {
        # Already evaluated, since a config file may import its neighbours or read other files.
        "config.py": _CONFIG.format(pprint.pformat(as_layers(job.config))),
        "requirements.txt": job.requirements,
        "workdir": job.workdir,
        "workdir.json": json.dumps(job.workdir),
    }
    if not is_remote(job.workdir):
        texts["link"] = re.sub(r"[^\w.-]+", "_", job.workdir).strip("._")[-200:] or "run"
    with tarfile.open(folder / BUNDLE, "w", dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, name, filter=_without_caches)
        for name, text in texts.items():
            content, entry = text.encode(errors="surrogateescape"), tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def _without_caches(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if entry.name.endswith("/__pycache__"):
        return None
    entry.mode |= 0o700 if entry.isdir() else 0o600  # the next launch must be able to remove it
    return entry
