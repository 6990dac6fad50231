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
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attnlab.errors import UserError, first_line
from attnlab.runtime import hosts
from attnlab.runtime.progress import root_logger_kept

with root_logger_kept():
    import orbax.checkpoint as ocp

_MANIFEST, _FIRST_HOST = "manifest.ocdbt", "ocdbt.process_0"
# Orbax takes a path for a glob pattern, and /gs/ for gs://. TensorStore reserves .__lock.
_MISREAD = re.compile(r"[^\w./-]|^/(gs|s3|az|hf)/|\.__lock")


def write_pytrees(folder: Path, trees: Mapping[str, Any]) -> None:
    """Each in a subfolder, one after another, so that none is still being written after an error.

    For the first host: Orbax writes NumPy arrays only where `jax.process_index()` is 0.
    """
    try:
        with _plain(folder) as plain, root_logger_kept(), _checkpointer() as checkpointer:
            for name, tree in trees.items():
                checkpointer.save(plain / name, ocp.args.PyTreeSave(tree))
    except UserError:
        raise
    except ValueError as error:  # TensorStore's, with the system's error somewhere in its text
        if found := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise OSError(errno.EIO, first_line(error)) from error
    # With this list, Orbax's other loaders take the folder for one checkpoint.
    handlers = dict.fromkeys(trees, ocp.PyTreeCheckpointHandler.typestr())
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": handlers}))


def read_pytree(folder: Path, shapes: Any = None) -> Any:
    """With the structure and the dtypes of `shapes`, or else as plain dicts and lists."""
    like = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    types = ocp.checkpoint_utils.construct_restore_args(like)
    with _readable(folder) as plain, root_logger_kept(), _checkpointer() as checkpointer:
        return checkpointer.restore(plain, ocp.args.PyTreeRestore(like, types))


@contextlib.contextmanager
def _plain(folder: Path) -> Iterator[Path]:
    """The folder by a path that Orbax takes literally: its own, or a temporary link's."""
    if not _MISREAD.search(str(folder)):
        yield folder
        return
    with _links({"folder": folder}) as links:
        yield links / "folder"


def _readable(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """Also finds the data that earlier releases misplaced under a path that Orbax misread.

    Under lr[3e-4] it is one level too deep. Under a\\b it went to the folder a/b.
    """
    stray = f"{folder.parent}.saving-tmp/{folder.name}.orbax-checkpoint-tmp".replace("\\", "/")
    for data in () if (folder / _MANIFEST).exists() else (folder, Path(stray)):
        if (data / _FIRST_HOST / _MANIFEST).exists():
            entries = (*folder.iterdir(), *(data / _FIRST_HOST).iterdir())
            return _links({path.name: path for path in entries})
    return _plain(folder)


@contextlib.contextmanager
def _links(targets: Mapping[str, Path]) -> Iterator[Path]:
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


def _checkpointer() -> ocp.Checkpointer:
    alone = ocp.options.MultiprocessingOptions(hosts.index(), active_processes={hosts.index()})
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _ArrayHandler()),
        *((kind, _ScalarHandler()) for kind in (int, float, np.number)),
        (str, ocp.type_handlers.StringHandler()),
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, multiprocessing_options=alone, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


class _ArrayHandler(ocp.type_handlers.NumpyHandler):
    """Lets every read or write end before it raises an error.

    Orbax closes its event loop at the first, and each of those still running prints a traceback.
    """

    async def _background_serialize(self, values: Any, infos: Any, args: Any) -> None:
        write = super()._background_serialize
        await _finish_all(write([v], [i], [a]) for v, i, a in zip(values, infos, args, strict=True))

    async def deserialize(self, infos: Any, args: Any) -> list[np.ndarray]:
        read = super().deserialize
        arrays = await _finish_all(read([i], [a]) for i, a in zip(infos, args, strict=True))
        return [array for (array,) in arrays]


class _ScalarHandler(ocp.type_handlers.ScalarHandler, _ArrayHandler):
    pass


async def _finish_all(jobs: Iterable[Awaitable[Any]]) -> list[Any]:
    results = await asyncio.gather(*jobs, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
