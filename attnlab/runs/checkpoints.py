"""Orbax checkpoints: `params`, `optimizer` and `history` under each step's number."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from attnlab.errors import UserError
from attnlab.runs.history import History
from attnlab.runs.workdir import Workdir


@dataclasses.dataclass
class _KeepRecentAndBest:
    """An Orbax preservation policy that ranks by the history, as `choose_steps` does."""

    recent: int
    best: int
    ranked: Sequence[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = sorted(checkpoint.step for checkpoint in checkpoints)
        kept = steps[-self.recent :] + [step for step in self.ranked if step in steps][: self.best]
        return [checkpoint.step in kept for checkpoint in checkpoints]


class CheckpointWriter:
    """Saves whole checkpoints, and deletes those that are neither recent nor among the best."""

    def __init__(self, workdir: Workdir, keep: int = 1, keep_best: int = 1) -> None:
        self._policy = _KeepRecentAndBest(keep, keep_best)
        self._checkpointer = ocp.training.Checkpointer(
            workdir.checkpoints, preservation_policy=self._policy, cleanup_tmp_directories=True
        )

    def save(self, history: History, params: Mapping[str, Any], optimizer: Any = None) -> None:
        parts = {"params": params, "history": dataclasses.asdict(history)}
        if optimizer is not None:
            parts["optimizer"] = optimizer
        self._policy.ranked = history.ranked_steps()
        self._checkpointer.save_checkpointables(history.step, parts, force=True)

    def close(self) -> None:
        self._checkpointer.close()


def load_part(workdir: Workdir, step: int, name: str, shapes: Any = None) -> Any:
    """One part of a checkpoint. Arrays come as NumPy's, whichever devices saved them."""
    like = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    try:
        return ocp.load_checkpointables(workdir.checkpoints / str(step), {name: like})[name]
    except Exception as error:  # Orbax and TensorStore raise many types
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"Cannot read the {name} in {workdir}/checkpoints/{step} ({reason}). If that "
            f"checkpoint is damaged, delete its folder, and an earlier one is used."
        ) from error


def load_history(workdir: Workdir) -> History:
    return History(**load_part(workdir, workdir.steps()[-1], "history"))


def choose_steps(workdir: Workdir, checkpoint: str | int = "best", count: int = 1) -> list[int]:
    """The `count` best or last checkpoints, or the `count` that end at a given step."""
    stored = workdir.steps()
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


def load_params(
    workdir: Workdir, steps: Sequence[int], shapes: Mapping[str, Any]
) -> dict[str, Any]:
    """The mean of these checkpoints' parameters."""
    total = load_part(workdir, steps[0], "params", shapes)
    for step in steps[1:]:
        total = jax.tree.map(np.add, total, load_part(workdir, step, "params", shapes))
    return total if len(steps) == 1 else {name: x / len(steps) for name, x in total.items()}
