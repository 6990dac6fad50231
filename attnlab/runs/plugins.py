"""Runs a plugin: a user's file, which registers classes such as mixers under their names."""

import contextlib
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from attnlab.attention.registry import Registry
from attnlab.config.presets import failure_in
from attnlab.data.builtin import TASKS
from attnlab.errors import PLUGIN_MODULE, UserError
from attnlab.runs.workdir import Workdir


def run_plugin(path: Path) -> None:
    """Runs a plugin, even a second time, so that its classes replace any of the same names."""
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


def imported_user_files() -> list[Path]:
    """Lists the imported modules' files that belong to neither Python, a library nor attnlab.

    They include all of the user's modules that the plugins have imported so far.
    """
    not_the_users = [
        Path(sysconfig.get_path("stdlib")).resolve(),
        Path(__file__).resolve().parents[1],
    ]
    paths = set()
    for name, module in list(sys.modules.items()):
        # Reading module.__file__ would make a lazy module import itself.
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name == "__main__" or name.startswith(PLUGIN_MODULE):
            continue
        if "site-packages" not in file and "dist-packages" not in file:
            paths.add(Path(file).resolve())
    return sorted(
        path
        for path in paths
        if path.is_file() and not any(map(path.is_relative_to, not_the_users))
    )


def restore_gallery() -> None:
    """Puts back the classes of `attnlab.mechanisms`, which a plugin may have replaced."""
    for registry in Registry.instances:
        for name, built_in in registry.built_in().items():
            if registry[name].__module__.startswith(PLUGIN_MODULE):
                registry.classes[name] = built_in


def run_stored_plugins(workdir: Workdir, trust_code: bool) -> None:
    """Runs a trained workdir's plugins, after undoing what other plugins replaced."""
    workdir.require_trained()
    if (plugins := workdir.plugin_copies()) and not trust_code:
        raise UserError(
            f"{workdir} needs the Python code in {', '.join(map(str, plugins))}. If you trust it, "
            f"add --trust_code (in Python, trust_code=True)."
        )
    restore_gallery()
    for plugin in plugins:
        run_plugin(plugin)


@contextlib.contextmanager
def registries_restored() -> Iterator[None]:
    """Forgets, at the end of the block, what plugins have registered inside it.

    It also forgets the folders that they add to `sys.path`, and the modules from there, since the
    next plugin may have other modules of the same names.
    """
    before = {registry: dict(registry.classes) for registry in Registry.instances}
    tasks, path, modules = dict(TASKS), list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        for registry in Registry.instances:
            registry.classes = before.get(registry) or registry.built_in()
        TASKS.clear()
        TASKS.update(tasks)
        added, sys.path[:] = [str(entry) for entry in sys.path if entry not in path], path
        new = sys.modules.keys() - modules
        theirs = {name for name in new if "." not in name and PathFinder.find_spec(name, added)}
        for name in new:
            if name.partition(".")[0] in theirs:
                del sys.modules[name]
