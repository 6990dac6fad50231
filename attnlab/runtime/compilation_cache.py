"""Turns on JAX's persistent compilation cache, so that a repeated command compiles nothing."""

import contextlib
import os
import platform
import re
import zlib
from pathlib import Path

_MAX_BYTES = 2**30


def use_compilation_cache() -> None:
    """Sets the cache's folder, unless the user has. Call it before JAX is imported."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = root / "attnlab" / f"compiled-{processor_hash()}"
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # there is no home folder, or it is read-only
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def uses_default_cache() -> bool:
    """Whether the cache is in the folder that attnlab chose, and not in one that the user named."""
    return os.environ.get("JAX_COMPILATION_CACHE_DIR", "").endswith(f"compiled-{processor_hash()}")


def processor_hash() -> str:
    """Identifies the CPU's instruction set.

    The machines of a cluster share a home folder, and code compiled for one CPU may crash another.
    """
    features = platform.machine()
    with contextlib.suppress(OSError):
        line = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        features += line[0] if line else ""
    return f"{zlib.crc32(features.encode()):08x}"
