"""Identifies the source files that a run was made with: attnlab's, and the user's."""

import functools
import hashlib
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from attnlab.runtime.storage import locate, open_buffered

_PACKAGE = Path(__file__).resolve().parents[1]


class Sources(TypedDict):
    """The hashes of the code that a run depends on."""

    attnlab: str
    files: dict[str, str]  # a hash for each plugin and each module that a plugin imports, by path


def sources_of(files: Iterable[Path]) -> Sources:
    return Sources(attnlab=source_hash("."), files={str(path): file_hash(path) for path in files})


def are_unchanged(sources: Sources) -> bool:
    paths = map(locate, sources["files"])
    return sources == sources_of(path for path in paths if path.is_file())


def file_hash(path: Path) -> str:
    with open_buffered(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def source_hash(*packages: str) -> str:
    """Hashes attnlab's source in these folders."""
    digest = hashlib.sha256()
    for package in packages:
        for path in sorted((_PACKAGE / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def code_commit() -> str | None:
    """Names the commit that attnlab runs from, with "-dirty" if the checkout has changes."""
    if not (_PACKAGE.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        answer = subprocess.run(command, cwd=_PACKAGE.parent, capture_output=True, text=True)
    except OSError:  # git is not installed
        return None
    return answer.stdout.strip() or None
