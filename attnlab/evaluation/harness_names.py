"""Recognises a test that names a task of lm-evaluation-harness, without importing that extra."""

import importlib.util

from attnlab.errors import UserError


def require_harness() -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise UserError('This needs lm-eval. In the clone, run: pip install ".[harness]"')


def harness_task(corpus: str) -> str:
    """Returns the task that a test such as harness:piqa names. Other corpora give ""."""
    if not corpus.startswith("harness:"):
        return ""
    require_harness()
    if not (task := corpus.removeprefix("harness:").strip()):
        raise UserError("Name a task after harness:, as in harness:piqa.")
    return task
