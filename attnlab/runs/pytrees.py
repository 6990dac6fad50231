"""Writes and reads pytrees of NumPy arrays or numbers through Orbax, on this host alone.

This uses `Checkpointer`, not `orbax.checkpoint.v1`, whose save waits for every host. v1 also mixes
`jax.process_index()` with the id given to the coordinator, and the two can differ on a TPU slice.
"""

import asyncio
import contextlib
import errno
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from attnlab.errors import UserError, first_line
from attnlab.runtime import hosts
from attnlab.runtime.progress import root_logger_kept

with root_logger_kept():
    import orbax.checkpoint as ocp

_MANIFEST, _FIRST_HOST = "manifest.ocdbt", "ocdbt.process_0"
# Orbax takes a path for a glob pattern, and /gs/ for gs://. TensorStore reserves .__lock.
_MISREAD = re.compile(r"[^\w./-]|^/(gs|s3|az|hf)/|\.__lock")


def write_pytrees(folder: Path, trees: Mapping[str, PyTree]) -> None:
    """Writes each pytree into a subfolder of its name, one after another.

    Only host 0 may call this: Orbax writes NumPy arrays only where `jax.process_index()` is 0.
    """
    try:
        with _literal_path(folder) as plain, root_logger_kept(), _checkpointer() as checkpointer:
            for name, tree in trees.items():
                checkpointer.save(plain / name, ocp.args.PyTreeSave(tree))
    except UserError:
        raise
    except ValueError as error:  # TensorStore puts the system's error code into its text
        if error_code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(error_code[1]), os.strerror(int(error_code[1]))) from error
        raise OSError(errno.EIO, first_line(error)) from error
    # With this list, Orbax's other loaders take the folder for one checkpoint.
    handlers = dict.fromkeys(trees, ocp.PyTreeCheckpointHandler.typestr())
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": handlers}))


def read_pytree(folder: Path, shapes: PyTree = None) -> PyTree:
    """Reads a pytree with the structure and dtypes of `shapes`, or else as dicts and lists."""
    like = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    types = ocp.checkpoint_utils.construct_restore_args(like)
    scalars = _PatientScalars()
    readers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _PatientArrays()), (int, scalars), (float, scalars)
    )
    with _readable(folder) as plain, root_logger_kept(), _checkpointer(readers) as checkpointer:
        return checkpointer.restore(plain, ocp.args.PyTreeRestore(like, types))


class _PatientArrays(ocp.type_handlers.NumpyHandler):
    """Waits for all reads before it raises the first failure.

    Orbax raises at once. The reads that are still under way then print tracebacks when they end.
    """

    async def deserialize(
        self,
        infos: Sequence[ocp.type_handlers.ParamInfo],
        args: Sequence[ocp.RestoreArgs] | None = None,
    ) -> Sequence[np.ndarray]:
        read = super().deserialize
        reads = (read([info], args and [args[index]]) for index, info in enumerate(infos))
        arrays: list[np.ndarray] = []
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            arrays += result
        return arrays


class _PatientScalars(ocp.type_handlers.ScalarHandler, _PatientArrays):
    """Reads numbers as `_PatientArrays` reads arrays."""


@contextlib.contextmanager
def _literal_path(folder: Path) -> Iterator[Path]:
    """Gives a path to the folder that Orbax takes literally: if need be, a temporary link."""
    if not _MISREAD.search(str(folder)):
        yield folder
        return
    with _links({"folder": folder}) as links:
        yield links / "folder"


def _readable(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """Gives a path for reading the folder, even if an earlier release misplaced its data.

    Orbax misread some paths. Under lr[3e-4] the data is one level too deep, and under a\\b it went
    to the folder a/b.
    """
    stray = f"{folder.parent}.saving-tmp/{folder.name}.orbax-checkpoint-tmp".replace("\\", "/")
    for data in () if (folder / _MANIFEST).exists() else (folder, Path(stray)):
        if (data / _FIRST_HOST / _MANIFEST).exists():
            entries = (*folder.iterdir(), *(data / _FIRST_HOST).iterdir())
            return _links({path.name: path for path in entries})
    return _literal_path(folder)


@contextlib.contextmanager
def _links(targets: Mapping[str, Path]) -> Iterator[Path]:
    """Gives a temporary folder with a link of each name to its target."""
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="attnlab-")))
            for name, target in targets.items():
                (folder / name).symlink_to(target)
        except OSError as error:  # this must not pass for a checkpoint's damage
            raise UserError(
                f"Cannot make a temporary link ({error}). Set $TMPDIR to a folder on a local disk."
            ) from error
        yield folder


def _checkpointer(readers: ocp.type_handlers.TypeHandlerRegistry | None = None) -> ocp.Checkpointer:
    alone = ocp.options.MultiprocessingOptions(hosts.index(), active_processes={hosts.index()})
    options = {"type_handler_registry": readers} if readers else {}
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=alone, **options)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
