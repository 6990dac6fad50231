"""Writes an export's folder whole, or leaves nothing of it."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from attnlab.errors import UserError, first_line
from attnlab.runtime.storage import remove_folder, staged

_CONFIG = "config.json"  # it comes last, since a folder without it is no model
_UNFINISHED = ".unfinished"  # holds the files until all are written. Only a killed export leaves it


def require_free(folder: Path) -> None:
    if folder.exists() and (
        not folder.is_dir() or any(path.name != _UNFINISHED for path in folder.iterdir())
    ):
        raise UserError(f"{folder} exists, and is no empty folder. Choose another --output.")


def write_folder(
    folder: Path, files: Mapping[str, bytes], tensors: Mapping[str, np.ndarray]
) -> None:
    """Writes the weights and the other `files` into a folder that has passed `require_free`."""
    try:
        with contextlib.ExitStack() as undo:
            with staged(folder, last=_CONFIG) as local:
                _write_locally(local, files, tensors)
                undo.callback(_remove_quietly, folder)  # an upload may fail halfway
            undo.pop_all()
    except (OSError, safetensors.SafetensorError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        size = sum(tensor.nbytes for tensor in tensors.values()) + sum(map(len, files.values()))
        raise UserError(
            f"Cannot write {folder}: {reason}. The export needs {size / 1e6:,.1f} MB. Check the "
            f"free space and the permissions, then repeat the command."
        ) from error


def _write_locally(
    folder: Path, files: Mapping[str, bytes], tensors: Mapping[str, np.ndarray]
) -> None:
    unfinished = folder / _UNFINISHED
    with contextlib.ExitStack() as undo:
        for missing in [path for path in (*reversed(folder.parents), folder) if not path.exists()]:
            missing.mkdir()
            undo.callback(missing.rmdir)
        remove_folder(unfinished)
        unfinished.mkdir()
        undo.callback(remove_folder, unfinished)
        for name, content in files.items():
            (unfinished / name).write_bytes(content)
        weights = unfinished / "model.safetensors"
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(contiguous, weights, {"format": "pt"})
        shutil.copymode(unfinished / _CONFIG, weights)  # safetensors lets only the owner read it
        for path in sorted(unfinished.iterdir(), key=lambda path: path.name == _CONFIG):
            undo.callback(path.rename(folder / path.name).unlink)
        unfinished.rmdir()
        undo.pop_all()


def _remove_quietly(folder: Path) -> None:
    """Removes a folder, and ignores errors: they must not hide the export's own failure."""
    with contextlib.suppress(Exception):
        remove_folder(folder)
