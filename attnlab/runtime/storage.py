"""Files on a local disk or in Google Cloud Storage.

A bucket has no folders, renames or appends, but an object appears whole or not at all. Libraries
that need a real file get a local copy. If writing or copying fails, the OSError's `filename` is the
path that the user knows, never a temporary one.
"""

import contextlib
import errno
import io
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import fsspec

from attnlab.errors import UserError, first_line

Json = dict[str, Any]  # an object as a JSON file holds it

_SCHEME = "gs://"
_CLOUD_LIBRARIES = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.")
_FORBIDDEN = "Forbidden: "  # how gcsfs begins the plain OSError of a status 403
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_remote(name: object) -> bool:
    return str(name).startswith(_SCHEME)


def locate(name: str | os.PathLike[str]) -> Path:
    """Turns a name into a path. A path in a bucket has most of pathlib's methods."""
    text = os.fspath(name)
    scheme, is_address, rest = text.partition("://")
    if not (is_address and scheme.isalnum()):
        return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's fails on a name like ~old)
    if not is_remote(text) or not rest.partition("/")[0]:
        raise UserError(f"Cannot use {text}. Give a local path, or one as gs://BUCKET/NAME.")
    from attnlab.runtime.buckets import BucketPath  # slow to import

    return cast(Path, BucketPath(text))


def without_tensorflow() -> contextlib.AbstractContextManager[object]:
    """Makes TFDS use gcsfs inside the block, although it creates epath paths of its own."""
    from unittest import mock

    from etils.epath import register

    from attnlab.runtime.buckets import BucketPath

    return mock.patch.dict(register._URI_PREFIXES_TO_CLS, {_SCHEME: BucketPath})


@contextlib.contextmanager
def cloud_errors() -> Iterator[None]:
    """Turns the many exceptions of the libraries behind gs:// into one message."""
    try:
        yield
    except Exception as error:
        refused = isinstance(error, OSError) and _FORBIDDEN in str(error)
        if not (refused or f"{type(error).__module__}.".startswith(_CLOUD_LIBRARIES)):
            raise
        raise UserError(
            f"Google Cloud Storage failed ({first_line(error)}). Check the network and your access "
            f"to the bucket; `gcloud auth application-default login` logs in."
        ) from error


def open_buffered(path: Path) -> io.BufferedReader:
    return io.BufferedReader(cast(io.RawIOBase, path.open("rb")))


def open_for_writing(path: Path) -> IO[str]:
    if is_remote(path):
        write_atomically(path, b"")  # a refusal must come now, not after all the work
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w", encoding="utf-8")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces a file so that a reader finds the old content or the new, even after a kill."""
    content = content.encode() if isinstance(content, str) else content
    with _failing_as(path):
        if is_remote(path):
            _file_system(path)[0].pipe_file(str(path), content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")  # one per writer
        try:
            with temporary.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def files_under(folder: Path) -> list[str]:
    """Lists the files at any depth, by their names relative to the folder."""
    file_system, root = _file_system(folder)
    try:
        paths = file_system.find(root)
    except FileNotFoundError:  # there is no such bucket
        return []
    prefix = root.rstrip("/") + "/"
    return [path[len(prefix) :] for path in paths if path.startswith(prefix) and path[-1] != "/"]


def visible_files(folder: Path) -> list[Path]:
    """Lists the files at any depth, except hidden ones. A linked folder is entered only once."""
    if is_remote(folder):
        return [folder / name for name in files_under(folder) if "/." not in f"/{name}"]

    def fail(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    files, seen = [], set()
    for root, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        is_new = (real := os.path.realpath(root)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and name[0] != ".")
        files += [Path(root, name) for name in names if is_new and name[0] != "."]
    return files


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir()) if folder.exists() else []


def remove_file(path: Path) -> None:
    file_system, name = _file_system(path)
    file_system.rm_file(name)


def remove_folder(folder: Path) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    for name in files_under(folder):
        remove_file(folder / name)


def copy_file(source: Path, target: Path) -> None:
    """Uploads a local file into a bucket, or downloads one from a bucket."""
    remote = target if is_remote(target) else source
    file_system, _ = _file_system(remote)
    with _failing_as(remote):
        if remote is target:
            file_system.put_file(str(source), str(target))
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            file_system.get_file(str(source), str(target))


@contextlib.contextmanager
def local_copy(path: Path, leave_out: tuple[str, ...] = ()) -> Iterator[Path]:
    """Gives a local path as it is, and downloads a remote file or folder to a temporary place.

    The copy of a folder lacks the files whose names start with one of `leave_out`.
    """
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="attnlab-") as temporary:
        copy = Path(temporary) / path.name
        if path.is_file():
            copy_file(path, copy)
        for name in files_under(path):
            if not name.startswith(leave_out):
                copy_file(path / name, copy / name)
        yield copy


@contextlib.contextmanager
def staged(folder: Path, last: str = "") -> Iterator[Path]:
    """Gives a local folder to write into. For a bucket, it is uploaded if the block succeeds.

    Files named `last` are uploaded after the others, so that they can mark the folder as complete.
    """
    with contextlib.ExitStack() as stack:
        local = folder
        if is_remote(folder):
            temporary = stack.enter_context(tempfile.TemporaryDirectory(prefix="attnlab-"))
            local = Path(temporary).resolve() / folder.name
        try:
            yield local
        except OSError as error:  # the caller may be reading other files too
            unnamed_write = error.filename is None and error.errno in _NO_SPACE
            if not (unnamed_write or Path(str(error.filename)).is_relative_to(local)):
                raise
            with _failing_as(folder):
                raise
        if is_remote(folder):
            for name in sorted(files_under(local), key=lambda name: Path(name).name == last):
                copy_file(local / name, folder / name)


@contextlib.contextmanager
def _failing_as(path: Path) -> Iterator[None]:
    """Makes an OSError in the block name this path, and not a temporary one."""
    try:
        yield
    except OSError as error:
        code, reason = error.errno or errno.EIO, error.strerror or first_line(error)
        if is_remote(path) and code in _NO_SPACE:
            reason += f" in {tempfile.gettempdir()} ($TMPDIR)"
        elif isinstance(error, FileNotFoundError) and not error.errno:  # gcsfs gives only a name
            code, reason = errno.ENOENT, "No such bucket or object"
        raise OSError(code, reason, str(path)) from error


def _file_system(path: Path) -> tuple[fsspec.AbstractFileSystem, str]:
    """The path's fsspec file system, and its name there."""
    if is_remote(path):
        return path.fs, str(path).removeprefix(_SCHEME)  # type: ignore[attr-defined]
    return fsspec.filesystem("file"), os.path.abspath(path)  # noqa: PTH100 (links must stay)
