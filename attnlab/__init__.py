"""attnlab: attention in sequence-to-sequence models, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnlab.data.builtin import Task, register_task
    from attnlab.errors import UserError
    from attnlab.evaluation.metrics import Metric, register_metric
    from attnlab.model import load
    from attnlab.runs.config import base_config, load_config
    from attnlab.studies.design import Study
    from attnlab.training.optimizer import Optimizer, register_optimizer
    from attnlab.training.run import train

# These names are imported when they are first used, so that `--help` does not wait for JAX.
_HOMES = {
    "Metric": "attnlab.evaluation.metrics",
    "Optimizer": "attnlab.training.optimizer",
    "Study": "attnlab.studies.design",
    "Task": "attnlab.data.builtin",
    "UserError": "attnlab.errors",
    "base_config": "attnlab.runs.config",
    "load": "attnlab.model",
    "load_config": "attnlab.runs.config",
    "register_metric": "attnlab.evaluation.metrics",
    "register_optimizer": "attnlab.training.optimizer",
    "register_task": "attnlab.data.builtin",
    "train": "attnlab.training.run",
}
__all__ = [
    "Metric",
    "Optimizer",
    "Study",
    "Task",
    "UserError",
    "base_config",
    "load",
    "load_config",
    "register_metric",
    "register_optimizer",
    "register_task",
    "train",
]


if not TYPE_CHECKING:  # a type checker would take this to mean that every name exists

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'attnlab' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
