"""Finds and runs config files."""

import os
import runpy
import traceback
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.config.layers import Origin, flatten, layer, nest, origins
from attnlab.errors import UserError, did_you_mean
from attnlab.runtime.storage import local_copy, locate


def _preset_folder() -> Path:
    """The presets lie inside the installed package, or beside the package in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _preset_folder().glob("*.py"))


def read_config_file(name: str | os.PathLike[str]) -> ConfigDict:
    """Reads a preset by name, or the result of `get_config()` in a Python file."""
    name, names = os.fspath(name), preset_names()
    path = _preset_folder() / f"{name}.py" if name in names else locate(name)
    if path.suffix != ".py" or not path.is_file():
        raise UserError(
            f"The config {name!r} is neither a Python file nor a preset."
            f"{did_you_mean(path.stem, names)} The presets are {', '.join(names)}."
        )
    config = call_in_file(path, "get_config")
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), which returns the config.")
    if path.resolve().parent != _preset_folder():
        return config
    preset_origins = dict.fromkeys(layer(config), Origin.PRESET)
    return nest(flatten(config), origins(config) | preset_origins, preset=path.stem)


def call_in_file(path: Path, name: str) -> object:
    """Calls a function in a user's Python file. Returns None if there is no such function."""
    with local_copy(path) as file:
        try:
            function = runpy.run_path(str(file)).get(name)
            return function() if function else None
        except UserError:
            raise
        except Exception as error:
            raise failure_in(file, error) from error


def failure_in(path: Path, error: Exception) -> UserError:
    """Turns an exception in a user's Python file into one message that names the line."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    place = f"{path}, line {lines[-1]}" if lines else str(path)
    return UserError(f"{place}: {type(error).__name__}: {error}")
