"""Orbax checkpoints: `params`, `optimizer` and `history` under each step's number."""

import dataclasses
import logging
import shutil
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from attnlab.errors import UserError, first_line
from attnlab.progress import root_logger_kept
from attnlab.runs.history import History
from attnlab.runs.workdir import Workdir

with root_logger_kept():
    from orbax.checkpoint import v1 as ocp

log = logging.getLogger(__name__)

_SPARE_BYTES = 1 << 20


class DamagedCheckpointError(UserError):
    def __init__(self, workdir: Workdir, step: int, reason: str) -> None:
        super().__init__(f"The checkpoint {workdir}/checkpoints/{step} is damaged ({reason}).")
        self.step = step


def save(workdir: Workdir, history: History, arrays: Mapping[str, Any]) -> None:
    """`arrays` has "params", and "optimizer" if training can go on. All is saved, or nothing."""
    arrays = jax.device_get(dict(arrays))
    checksums = {name: _checksum(tree) for name, tree in arrays.items()}
    parts = {**arrays, "history": dataclasses.asdict(history) | {"checksums": checksums}}
    _remove_leftovers(workdir)
    _require_room(workdir, arrays)
    try:
        with root_logger_kept():
            ocp.save_checkpointables(workdir.checkpoints / str(history.step), parts)
    except Exception as error:  # Orbax and TensorStore raise many types
        _remove_leftovers(workdir)
        raise OSError(getattr(error, "strerror", None) or first_line(error)) from error


def prune(workdir: Workdir, history: History, keep: int, keep_best: int) -> None:
    """Deletes the checkpoints that are neither recent nor among the best."""
    stored = workdir.steps()
    best = [step for step in history.ranked_steps() if step in stored][:keep_best]
    for step in set(stored[:-keep]) - set(best):
        # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
        (workdir.checkpoints / str(step)).rename(workdir.checkpoints / f"{step}.deleted-tmp")
    _remove_leftovers(workdir)


def restore(workdir: Workdir, shapes: Mapping[str, Any]) -> tuple[History, dict[str, Any]]:
    """The newest whole checkpoint, to resume from. Damaged newer ones are renamed, not deleted."""
    damaged: list[DamagedCheckpointError] = []
    for step in reversed(workdir.steps()):
        try:
            history, arrays = _load(workdir, step, shapes)
        except DamagedCheckpointError as error:
            damaged.append(error)
            continue
        for fault in damaged:
            folder = workdir.checkpoints / str(fault.step)
            aside = f"{fault.step}.damaged{len(list(folder.parent.glob('*.damaged*'))) or ''}"
            folder.rename(folder.with_name(aside))
            log.warning("%s It is now named %s. Going back to step %d.", fault, aside, step)
        return history, arrays
    raise _none_left(damaged[0])


def load_history(workdir: Workdir) -> History:
    """The newest that can be read."""
    damaged = []
    for step in reversed(workdir.steps()):
        try:
            return _load(workdir, step, {})[0]
        except DamagedCheckpointError as error:
            damaged.append(error)
    raise _none_left(damaged[0])


def load_params(
    workdir: Workdir, shapes: Mapping[str, Any], checkpoint: str | int = "best", count: int = 1
) -> tuple[list[int], dict[str, Any]]:
    """The mean of the `count` best or last checkpoints, or of those that end at a given step.

    Also returns their steps. One that is damaged, or that a running trainer deletes meanwhile, is
    passed over.
    """
    skipped: set[int] = set()
    while True:
        stored = [step for step in workdir.steps() if step not in skipped]
        steps = _choose(workdir, stored, checkpoint, count)
        try:
            return steps, _mean(workdir, steps, shapes)
        except DamagedCheckpointError as error:
            skipped.add(error.step)
            if str(error.step) == str(checkpoint):
                raise UserError(f"{error} Choose another checkpoint.") from error
            if not set(workdir.steps()) - skipped:
                raise _none_left(error) from error
            if error.step in workdir.steps():
                log.warning("%s Using another.", error)


def _choose(workdir: Workdir, stored: list[int], checkpoint: str | int, count: int) -> list[int]:
    if checkpoint == "best":
        ranked = [step for step in load_history(workdir).ranked_steps() if step in stored]
        steps = ranked + [step for step in reversed(stored) if step not in ranked]
    elif checkpoint == "last":
        steps = stored[::-1]
    elif str(checkpoint).isdecimal() and int(checkpoint) in stored:
        steps = [step for step in reversed(stored) if step <= int(checkpoint)]
    else:
        raise UserError(
            f"{workdir} has no checkpoint {checkpoint}. Use best, last or one of {stored}."
        )
    if not 1 <= count <= len(steps):
        raise UserError(
            f"Cannot average {count} checkpoints: {workdir} offers 1 to {len(steps)}. "
            f"train.keep and train.keep_best set how many a run keeps."
        )
    return steps[:count]


def _mean(workdir: Workdir, steps: Sequence[int], shapes: Mapping[str, Any]) -> dict[str, Any]:
    each = (_load(workdir, step, {"params": shapes})[1]["params"] for step in steps)
    total = next(each)
    for params in each:
        total = jax.tree.map(np.add, total, params)
    return total if len(steps) == 1 else {name: x / len(steps) for name, x in total.items()}


def _load(workdir: Workdir, step: int, shapes: Mapping[str, Any]) -> tuple[History, dict[str, Any]]:
    """The arrays come as NumPy's, whichever devices saved them."""
    like = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), dict(shapes))
    folder = workdir.checkpoints / str(step)
    try:
        with root_logger_kept():
            facts = ocp.load_checkpointables(folder, {"history": None})["history"]
            parts = {
                name: ocp.load_checkpointables(folder, {name: like[name]})[name] for name in like
            }
        checksums = facts.pop("checksums")
        history = History(**facts)
    except Exception as error:  # Orbax and TensorStore raise many types
        raise DamagedCheckpointError(workdir, step, first_line(error)) from error
    if history.step != step or any(_checksum(parts[n]) != checksums.get(n) for n in shapes):
        raise DamagedCheckpointError(workdir, step, "it does not match its checksums")
    return history, parts


def _require_room(workdir: Workdir, arrays: Any) -> None:
    """A write that fails halfway is safe too, but TensorStore's threads then print tracebacks."""
    needed = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays)) + _SPARE_BYTES
    disk = shutil.disk_usage(workdir.path)
    if disk.total and disk.free < needed:  # some mounts report no size at all
        raise OSError(f"No space left on device, where a checkpoint needs {needed / 1e6:,.0f} MB")


def _checksum(tree: Any) -> int:
    """A sum, so that it does not depend on the order of the arrays."""
    return sum(zlib.crc32(np.ascontiguousarray(leaf).data) for leaf in jax.tree.leaves(tree))


def _remove_leftovers(workdir: Workdir) -> None:
    for folder in workdir.checkpoints.glob("*-tmp*"):
        shutil.rmtree(folder, ignore_errors=True)


def _none_left(error: DamagedCheckpointError) -> UserError:
    return UserError(f"{error} No other can be read either. Restore the workdir from a copy.")
