"""Orbax checkpoints: `params`, `optimizer` and `history` under each step's number.

A run's frozen parameters are written once, under `frozen`, and its checkpoints hold the others.
"""

import contextlib
import dataclasses
import errno
import logging
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import jax
import numpy as np
from jaxtyping import PyTree
from ml_collections import ConfigDict

from attnlab.batch import round_up
from attnlab.data.pairs import Pair
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.runs.pytrees import read_pytree, write_pytrees
from attnlab.runs.workdir import COMMITTED, Workdir
from attnlab.runtime.storage import (
    copy_file,
    files_under,
    local_copy,
    remove_file,
    remove_folder,
    staged,
)

log = logging.getLogger(__name__)

_SPARE_BYTES = 1 << 20
_FROZEN = "frozen"
_ARRAYS = ("params", "optimizer", "carry")
_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space or raise the quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
}


class DevScore(TypedDict):
    step: int
    cost: float  # the dev metric, negated if higher is better, or else the distillation loss
    perplexity: float
    extra: NotRequired[bool]  # it was made because the run stopped, and not by train.eval_every


@dataclasses.dataclass
class History:
    """Where training stood at a checkpoint."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # the index of the next batch in its epoch
    planned_steps: int = 0  # train.steps at the time
    seconds: float = 0.0
    stale_evaluations: int = 0  # dev scores since the best one
    cooling_since: int = 0  # the step at which its patience ran out, in a run with a cool-down
    level: int = 0  # the level of the curriculum, if there is one
    frozen_checksum: int = 0  # that of the parameters under `frozen`, or 0 if there are none
    evaluations: list[DevScore] = dataclasses.field(default_factory=list)

    def ranked_steps(self, extra: bool = True) -> list[int]:
        """The evaluated steps, best first."""
        rows = [row for row in self.evaluations if extra or "extra" not in row]
        ranked = sorted(rows, key=lambda row: (row["cost"], row["perplexity"]))
        return [row["step"] for row in ranked]


class DamagedCheckpointError(UserError):
    def __init__(self, workdir: Workdir, step: int, reason: str) -> None:
        super().__init__(f"The checkpoint {workdir}/checkpoints/{step} is damaged ({reason}).")
        self.step, self.reason = step, reason


def save(
    workdir: Workdir,
    history: History,
    arrays: Mapping[str, PyTree],
    frozen: Mapping[str, PyTree] | None = None,
) -> None:
    """Saves a whole checkpoint or nothing. `arrays` has "params", and what else training needs.

    It returns only when the checkpoint has been read back, so older ones may then be deleted.
    Of several hosts, only the first calls this. A run gives its `frozen` parameters only the first
    time, and this notes their checksum in `history`.
    """
    arrays = jax.device_get(dict(arrays))
    if frozen:
        history.frozen_checksum = _checksum(frozen)
    checksums = {name: _checksum(tree) for name, tree in arrays.items()}
    parts = {**arrays, "history": dataclasses.asdict(history) | {"checksums": checksums}}
    workdir.require_lock()
    stored = workdir.steps()
    try:
        _remove_leftovers(workdir)
        if frozen:
            _write_frozen(workdir, history, frozen)
        _write_folder(workdir.checkpoints / str(history.step), parts, arrays)
        _read_back(workdir, history.step, arrays)
    except OSError as error:
        with contextlib.suppress(OSError):
            _remove_leftovers(workdir)
        intact = f" The checkpoint of step {stored[-1]} is intact." if stored else ""
        remedy = _REMEDIES.get(error.errno or 0, "Check that the workdir can be written to")
        raise UserError(
            f"Cannot save step {history.step} in {workdir}: {error.strerror or error}.{intact} "
            f"{remedy}, then repeat the command."
        ) from error


def _write_folder(path: Path, parts: Mapping[str, PyTree], arrays: PyTree) -> None:
    with staged(path, last=COMMITTED) as folder:
        unfinished = folder.with_name(f"{folder.name}.saving-tmp")
        unfinished.mkdir(parents=True)
        _require_space(unfinished, arrays)
        write_pytrees(unfinished, parts)
        (unfinished / COMMITTED).touch()
        unfinished.rename(folder)


def _write_frozen(workdir: Workdir, history: History, frozen: Mapping[str, PyTree]) -> None:
    remove_folder(workdir.checkpoints / _FROZEN)  # an attempt without a checkpoint may have left it
    _write_folder(workdir.checkpoints / _FROZEN, {"params": dict(frozen)}, frozen)
    try:
        _read_frozen(workdir, history)
    except UserError as error:
        raise OSError(errno.EIO, "The frozen parameters cannot be read back") from error


def _read_frozen(workdir: Workdir, history: History) -> dict[str, np.ndarray]:
    """Reads the parameters that all checkpoints share. No other step can stand in for them."""
    damaged = UserError(
        f"{workdir}/checkpoints/{_FROZEN}, which holds the frozen parameters, is missing or "
        f"damaged. Restore it from a copy."
    )
    with local_copy(workdir.checkpoints / _FROZEN) as folder:
        try:
            frozen = read_pytree(folder / "params")
        except UserError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types
            raise damaged from error
    if _checksum(frozen) != history.frozen_checksum:
        raise damaged
    return frozen


def _read_back(workdir: Workdir, step: int, arrays: Mapping[str, PyTree]) -> None:
    try:
        _load(workdir, step, arrays, check_only=True)
    except DamagedCheckpointError as error:
        _discard(workdir, step)
        raise OSError(errno.EIO, f"Read back after writing, {error.reason}") from error


def prune(workdir: Workdir, history: History, keep: int, keep_best: int) -> None:
    """Deletes the checkpoints that are neither recent nor among the best."""
    stored = workdir.steps()
    best = [step for step in history.ranked_steps() if step in stored][:keep_best]
    for step in set(stored[:-keep]) - set(best):
        _discard(workdir, step)
    _remove_leftovers(workdir)


def _discard(workdir: Workdir, step: int) -> None:
    """Marks a checkpoint as deleted in one step, so that a kill cannot leave half of one."""
    folder = workdir.checkpoints / str(step)
    if workdir.is_remote:
        remove_file(folder / COMMITTED)
    else:
        folder.rename(folder.with_name(f"{step}.deleted-tmp"))


def restore(
    workdir: Workdir, shapes: Mapping[str, PyTree], set_aside: bool = True
) -> tuple[History, dict[str, PyTree]]:
    """Loads the newest intact checkpoint. Damaged newer ones are renamed, not deleted."""
    damaged: list[DamagedCheckpointError] = []
    for step in reversed(workdir.steps()):
        try:
            history, arrays = _load(workdir, step, shapes)
        except DamagedCheckpointError as error:
            damaged.append(error)
            continue
        for fault in damaged if set_aside else ():
            aside = _set_aside(workdir, fault.step)
            log.warning("%s It is now named %s. Going back to step %d.", fault, aside, step)
        return history, arrays
    raise _none_left(damaged[0])


def load_history(workdir: Workdir) -> History:
    """Loads the history of the newest checkpoint that can be read."""
    damaged = []
    for step in reversed(workdir.steps()):
        try:
            return _load(workdir, step, {})[0]
        except DamagedCheckpointError as error:
            damaged.append(error)
    raise _none_left(damaged[0])


def load_params(
    workdir: Workdir, shapes: Mapping[str, PyTree], checkpoint: str | int = "best", count: int = 1
) -> tuple[list[int], dict[str, PyTree]]:
    """Averages the `count` best or last checkpoints, or the `count` that end at a given step.

    It also returns their steps. It skips a checkpoint that is damaged, or that a running trainer
    deletes meanwhile. An average is refused if one of the `count` best was not kept.
    """
    best = checkpoint == "best"
    skipped: dict[int, DamagedCheckpointError] = {}
    while True:
        stored = [step for step in workdir.steps() if step not in skipped]
        try:
            ranked = _load(workdir, stored[-1], {})[0].ranked_steps() if stored and best else []
            steps = _choose(workdir, stored, ranked, checkpoint, count)
            params = _mean(workdir, steps, shapes)
            break
        except DamagedCheckpointError as error:
            skipped[error.step] = error
            if str(error.step) == str(checkpoint):
                raise UserError(f"{error} Choose another checkpoint.") from error
            if not set(workdir.steps()) - set(skipped):
                raise _none_left(error) from error

    used = f"the mean of {_in_words(steps)}" if count > 1 else _in_words(steps)
    if damaged := [str(error) for step, error in skipped.items() if step in workdir.steps()]:
        log.warning("%s Using %s instead.", " ".join(damaged), used)
    elif deleted := [step for step in ranked[:count] if step not in (*stored, *skipped)]:
        if count > 1:
            raise UserError(
                f"Cannot average the {count} best checkpoints: {workdir} did not keep "
                f"{_in_words(deleted)}. Average fewer, or train with train.keep_best={count}."
            )
        log.warning(
            "Using %s, as %s did not keep %s, which scored better. Training with "
            "train.keep_best=1 keeps the best.",
            *(used, workdir, _in_words(deleted)),
        )
    elif count > 1:
        log.info("Using %s.", used)
    return steps, params


def require_consecutive(workdir: Workdir, steps: Sequence[int], train: ConfigDict) -> None:
    """Refuses a mean of the last checkpoints that skips some, to reach older ones kept as best."""
    every = train.checkpoint_every
    saved = range(round_up(min(steps), every), max(steps), every)
    if len(steps) > train.keep and (deleted := set(saved) - set(steps)):
        raise UserError(
            f"Cannot average {len(steps)} consecutive checkpoints: {workdir} did not keep step "
            f"{max(deleted)}. Average fewer, or train with train.keep={len(steps)}."
        )


def _in_words(steps: Sequence[int]) -> str:
    *others, last = sorted(steps)
    return f"steps {', '.join(map(str, others))} and {last}" if others else f"step {last}"


def _choose(
    workdir: Workdir, stored: list[int], ranked: list[int], checkpoint: str | int, count: int
) -> list[int]:
    if checkpoint == "best":
        steps = [step for step in ranked if step in stored]
        if not steps:  # no stored checkpoint has a dev score
            steps = stored[::-1]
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


def _mean(
    workdir: Workdir, steps: Sequence[int], shapes: Mapping[str, PyTree]
) -> dict[str, PyTree]:
    checkpoints = (_load(workdir, step, {"params": shapes})[1]["params"] for step in steps)
    total = next(checkpoints)
    for params in checkpoints:
        total = jax.tree.map(np.add, total, params)
    return total if len(steps) == 1 else {name: x / len(steps) for name, x in total.items()}


def _load(
    workdir: Workdir, step: int, shapes: Mapping[str, PyTree], check_only: bool = False
) -> tuple[History, dict[str, PyTree]]:
    """Reads a checkpoint as NumPy arrays, whichever devices saved it, and verifies its checksums.

    With `check_only`, it drops each part once that is verified, to save memory.
    """
    unused = tuple(name for name in _ARRAYS if name not in shapes)
    with contextlib.ExitStack() as stack:
        try:  # a failing network is no damage, and is not caught
            folder = stack.enter_context(local_copy(workdir.checkpoints / str(step), unused))
        except FileNotFoundError as error:
            raise DamagedCheckpointError(workdir, step, "a file has gone") from error

        def read(name: str, wanted: PyTree = None) -> PyTree:
            try:
                return read_pytree(folder / name, wanted)
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many types
                raise DamagedCheckpointError(workdir, step, f"its {name} cannot be read") from error

        facts = read("history")
        try:
            checksums, history = facts.pop("checksums"), History(**facts)
        except (KeyError, TypeError) as error:
            raise DamagedCheckpointError(workdir, step, "its history cannot be read") from error
        parts, is_intact = {}, history.step == step
        for name, wanted in shapes.items():
            frozen = {}
            if name == "params" and history.frozen_checksum and not check_only:
                frozen = _read_frozen(workdir, history)
                wanted = {key: x for key, x in wanted.items() if key not in frozen}
            part = read(name, wanted)
            is_intact &= _checksum(part) == checksums.get(name)
            if not check_only:
                parts[name] = part | frozen if frozen else part
    if not is_intact:
        raise DamagedCheckpointError(workdir, step, "it does not match its checksums")
    return history, parts


def _set_aside(workdir: Workdir, step: int) -> str:
    """Renames a damaged checkpoint, and returns its new name."""
    folder = workdir.checkpoints / str(step)
    earlier = sum(".damaged" in path.name for path in workdir.checkpoints.iterdir())
    aside = folder.with_name(f"{step}.damaged{earlier or ''}")
    if workdir.is_remote:
        with local_copy(folder) as copy:
            for name in files_under(copy):
                copy_file(copy / name, aside / name)
        remove_file(folder / COMMITTED)
    else:
        folder.rename(aside)
    return aside.name


def _require_space(folder: Path, arrays: PyTree) -> None:
    """A write that fails halfway is safe too, but would first fill the disk for everyone."""
    needed = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays)) + _SPARE_BYTES
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # some mounts report no size at all
        reason = f"No space left on device, where a checkpoint needs {needed / 1e6:,.0f} MB"
        raise OSError(errno.ENOSPC, reason)


def _checksum(tree: PyTree) -> int:
    """Sums the arrays' CRCs, so that the checksum does not depend on their order."""
    leaves = map(np.ascontiguousarray, jax.tree.leaves(tree))
    return sum(zlib.crc32(leaf.view(np.uint8).data) for leaf in leaves)


def _remove_leftovers(workdir: Workdir) -> None:
    if workdir.is_remote:
        begun = {name.partition("/")[0] for name in files_under(workdir.checkpoints)}
        names = set(filter(str.isdecimal, begun)) - set(map(str, workdir.steps()))
    else:
        names = {folder.name for folder in workdir.checkpoints.glob("*-tmp*")}
    for name in names:
        remove_folder(workdir.checkpoints / name)


def _none_left(error: DamagedCheckpointError) -> UserError:
    return UserError(f"{error} No other can be read either. Restore the workdir from a copy.")


def save_model(
    workdir: Workdir,
    config: ConfigDict,
    vocabulary: Vocabulary,
    params: Mapping[str, PyTree],
    plugins: Sequence[Path] = (),
    splits: dict[str, list[Pair]] | None = None,
) -> None:
    """Writes a whole workdir for weights that were not trained in it. The caller has the lock."""
    workdir.claim()
    workdir.write_data(vocabulary, splits or {}, {})
    workdir.write_plugins(plugins)
    workdir.write_config(config)
    workdir.update_manifest(weights_only=True)
    save(workdir, History(), {"params": {name: np.asarray(x) for name, x in params.items()}})
