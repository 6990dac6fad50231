"""The files of a run. docs/internals.md describes the format."""

import contextlib
import importlib.metadata
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from ml_collections import ConfigDict

from attnlab.config.layers import layer, preset_of
from attnlab.data.pairs import Pair
from attnlab.data.tokenizers import Tokenizer
from attnlab.data.vocabulary import Vocabulary, stored_tokenizer
from attnlab.errors import UserError
from attnlab.runs.locks import Lease, file_lock
from attnlab.runtime.storage import (
    Json,
    files_under,
    is_remote,
    locate,
    remove_folder,
    write_atomically,
)

Container = TypeVar("Container", dict, list)

FORMAT_VERSION = 4
COMMITTED = "commit_success.txt"  # the file of a checkpoint that goes into a bucket last
_LIBRARIES = ("attnlab", "jax", "flax", "optax", "orbax-checkpoint", "sentencepiece", "sacrebleu")
_MANIFEST = "manifest.json"
_FOLDERS = ("tokenizers", "imported", "splits", "prepared", "plugins", "checkpoints", "tensorboard")
_FILES = ("config.json", "metrics.jsonl", "results.json", "outputs.jsonl", "report.html")


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = str(path)
        if not self._name:
            raise UserError("The workdir must be a folder's name, not ''.")
        self.is_remote = is_remote(path)
        # Orbax takes only absolute paths.
        self.path = locate(path) if self.is_remote else locate(path).resolve()
        self._lease: Lease | None = None
        self.checkpoints = self.path / "checkpoints"
        self.prepared = self.path / "prepared"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.outputs = self.path / "outputs.jsonl"
        self.report = self.path / "report.html"

    def __str__(self) -> str:
        return self._name

    def steps(self) -> list[int]:
        """Lists the steps of the complete checkpoints. On a disk, a folder gets its number last."""
        if self.is_remote:
            names = [name.removesuffix(f"/{COMMITTED}") for name in files_under(self.checkpoints)]
        else:
            names = [path.name for path in self.checkpoints.glob("*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def look_again(self) -> None:
        """Lists the parent folders, since NFS remembers that a name was absent until then."""
        for folder in () if self.is_remote else reversed(self.checkpoints.parents):
            with contextlib.suppress(OSError):
                next(folder.iterdir(), None)

    def require_trained(self) -> None:
        if not (self.path / _MANIFEST).is_file():
            state = "is no attnlab workdir" if self.path.exists() else "does not exist"
            raise UserError(f"{self} {state}. Check the path, or train a model there first.")
        self._require_known_format()
        if not self.steps():
            raise UserError(f"{self} has no checkpoint yet. Let its training run further.")

    def require_ours_or_free(self) -> None:
        """Refuses a folder in which a run would replace something that attnlab did not write."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self} is a file. Give a folder as the workdir.")
        manifest = self.path / _MANIFEST
        if manifest.is_file() and b'"format_version"' in manifest.read_bytes():
            self._require_known_format()
            return
        for name in (_MANIFEST, *_FOLDERS, *_FILES):
            if (self.path / name).exists():
                raise UserError(
                    f"{self} is no attnlab workdir, and its {name} would be overwritten. "
                    f"Choose another --workdir."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out."""
        if self.is_remote:
            with Lease(self.path / ".lock") as self._lease:
                yield
            return
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with file_lock(self.path / ".lock") as held:
            try:
                with Lease(self.path / ".lease", held) as self._lease:
                    yield
            finally:
                if not (self.path / _MANIFEST).exists():  # a refused run leaves nothing behind
                    with contextlib.suppress(OSError):
                        (self.path / ".lock").unlink()
                        for folder in made:
                            folder.rmdir()

    @contextlib.contextmanager
    def locked_for_a_model(self) -> Iterator[None]:
        self.require_ours_or_free()
        with self.locked():
            if self.steps():
                raise UserError(f"{self} already holds a model. Choose another workdir.")
            yield

    def require_lock(self) -> None:
        if self._lease:
            self._lease.require_held()

    def claim(self) -> None:
        """Marks the folder as a workdir, before anything else is written to it."""
        if not (self.path / _MANIFEST).exists():
            self._write_json(_MANIFEST, {"format_version": FORMAT_VERSION})

    def write_data(
        self, vocabulary: Vocabulary, splits: dict[str, list[Pair]], hashes: dict[str, str]
    ) -> None:
        """Stores the vocabulary and the splits, replacing those of an earlier attempt."""
        for folder in ("tokenizers", "imported", "splits"):
            remove_folder(self.path / folder)
        for side in ("shared",) if vocabulary.shared else ("source", "target"):
            tokenizer = vocabulary.source if side == "source" else vocabulary.target
            path = self.path / "tokenizers" / f"{side}{tokenizer.suffix}"
            write_atomically(path, tokenizer.to_bytes())
        for name, content in vocabulary.imported_files.items():
            write_atomically(self.path / "imported" / name, content)
        for name, pairs in splits.items():
            self._write_json(f"splits/{name}.json", pairs, indent=None)
        self.update_manifest(hashes=hashes, splits=sorted(splits), libraries=_library_versions())

    def write_plugins(self, plugins: Sequence[Path]) -> None:
        copies = {f"plugins/{i}_{path.name}": path.read_bytes() for i, path in enumerate(plugins)}
        for name, content in copies.items():
            write_atomically(self.path / name, content)
        self.update_manifest(plugins=list(copies))

    def write_stamp(self, stamp: Json) -> None:
        self._write_json("prepared/stamp.json", stamp)

    def read_stamp(self) -> Json:
        """Reads what the prepared tokens were made from. It is empty if they are unfinished."""
        try:
            return self._read_json("prepared/stamp.json")
        except UserError:
            return {}

    def write_config(self, config: ConfigDict, given_before: Iterable[str] = ()) -> None:
        self._write_json("config.json", config.to_dict())
        given, preset = sorted({*layer(config), *given_before}), preset_of(config)
        self.update_manifest(format_version=FORMAT_VERSION, given=given, preset=preset)

    def stored_config(self) -> Json:
        """Reads the config as it was written. `migrations.read_config` gives today's form."""
        return self._read_json("config.json")

    def manifest(self) -> Json:
        return self._read_json(_MANIFEST)

    def note_command(self, facts: Json) -> None:
        self.update_manifest(commands=[*self.commands(), facts])

    def commands(self) -> list[Json]:
        """Lists each command that trained here, with its first step and the code's commit."""
        return self._read_json(_MANIFEST).get("commands", [])

    def hashes(self) -> dict[str, str]:
        return self._in_manifest("hashes", dict)

    def plugin_copies(self) -> list[Path]:
        return [self.path / name for name in self._in_manifest("plugins", list)]

    def read_split(self, name: str) -> list[Pair]:
        """Reads the stored dev or test set, which is empty if the run has none."""
        if name not in self._in_manifest("splits", list):
            return []
        try:
            return [Pair(*pair) for pair in self._read(f"splits/{name}.json", list)]
        except TypeError as error:
            raise self._damaged(f"splits/{name}.json") from error

    def read_vocabulary(self) -> Vocabulary:
        sides: dict[str, Tokenizer] = {}
        imported = self.path / "imported"
        names = [name for name in files_under(imported) if not name.startswith(".")]
        imported_files = {name: (imported / name).read_bytes() for name in names}
        try:
            for name in files_under(folder := self.path / "tokenizers"):
                if not (path := folder / name).name.startswith("."):
                    sides[path.stem] = stored_tokenizer(path.suffix, path.read_bytes())
            if "shared" in sides:
                return Vocabulary(sides["shared"], sides["shared"], imported_files)
            return Vocabulary(sides["source"], sides["target"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise self._damaged("tokenizers") from error

    def write_results(self, results: Json) -> None:
        self._write_json("results.json", results)

    def read_results(self) -> Json:
        """Reads `results.json`. The result is empty if that is missing or damaged."""
        try:
            return self._read_json("results.json")
        except UserError:
            return {}

    def _require_known_format(self) -> None:
        version = self._read_json(_MANIFEST).get("format_version")
        if type(version) is not int:
            raise UserError(f"{self} is no attnlab workdir: its {_MANIFEST} has no format_version.")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self} has format {version}, and this attnlab reads up to {FORMAT_VERSION}. "
                f"Upgrade attnlab."
            )

    def _in_manifest(self, key: str, kind: type[Container]) -> Container:
        if not isinstance(value := self.manifest().get(key), kind):
            raise self._damaged(_MANIFEST)
        return value

    def update_manifest(self, **facts: object) -> None:
        self._write_json(_MANIFEST, self._read_json(_MANIFEST) | facts)

    def _write_json(self, name: str, content: object, indent: int | None = 2) -> None:
        text = json.dumps(content, indent=indent, ensure_ascii=False)
        write_atomically(self.path / name, text + "\n")

    def _read_json(self, name: str) -> Json:
        return self._read(name, dict)

    def _read(self, name: str, kind: type[Container]) -> Container:
        try:
            content = json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise self._damaged(name) from error
        if not isinstance(content, kind):
            raise self._damaged(name)
        return content

    def _damaged(self, name: str) -> UserError:
        return UserError(f"{self}/{name} is missing or damaged. Restore it from a copy.")


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def json_line(content: Mapping[str, object]) -> str:
    """Formats a line of JSONL. It escapes the characters that some readers take for line ends."""
    text = json.dumps(content, ensure_ascii=False)
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
