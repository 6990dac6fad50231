"""Runs a user's file, which registers their own parts."""

import hashlib
import sys
import types
from pathlib import Path

from attnlab.config.presets import failure_in
from attnlab.errors import UserError


def run_plugin(path: Path) -> None:
    """Runs it anew each time, so that its parts replace any others of the same name."""
    if not path.is_file():
        raise UserError(f"There is no plugin file {path}. Check the path in `plugins`.")
    source = path.read_bytes()
    module = types.ModuleType(f"attnlab_plugin_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, str(path), "exec"), module.__dict__)
    except Exception as error:
        raise failure_in(path, error) from error
