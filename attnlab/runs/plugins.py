"""Runs a user's file, which registers their own parts."""

import contextlib
import hashlib
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from attnlab.attention.registry import Registry
from attnlab.config.presets import failure_in
from attnlab.data.builtin import TASKS
from attnlab.errors import PLUGIN_MODULE, UserError
from attnlab.runs.workdir import Workdir


def run_plugin(path: Path) -> None:
    """Runs it anew each time, so that its parts replace any others of the same name."""
    if not path.is_file():
        raise UserError(f"There is no plugin file {path}. Check the path in `plugins`.")
    source = path.read_bytes()
    module = types.ModuleType(f"{PLUGIN_MODULE}{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, str(path), "exec"), module.__dict__)
    except Exception as error:
        raise failure_in(path, error) from error


def run_stored_plugins(workdir: Workdir, trust_code: bool) -> None:
    workdir.require_trained()
    if (plugins := workdir.plugin_copies()) and not trust_code:
        raise UserError(
            f"{workdir} needs the Python code in {', '.join(map(str, plugins))}. If you trust it, "
            f"add --trust_code (in Python, trust_code=True)."
        )
    for plugin in plugins:
        run_plugin(plugin)


@contextlib.contextmanager
def registries_restored() -> Iterator[None]:
    """What plugins register inside is forgotten afterwards."""
    before = {registry: dict(registry.classes) for registry in Registry.instances}
    tasks = dict(TASKS)
    try:
        yield
    finally:
        for registry in Registry.instances:
            registry.classes = before.get(registry) or registry.built_in()
        TASKS.clear()
        TASKS.update(tasks)
