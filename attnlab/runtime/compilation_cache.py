"""Keeps what is compiled: on disk for a repeated command, and in memory for a study's runs."""

import contextlib
import contextvars
import functools
import os
import platform
import re
import zlib
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

Made = TypeVar("Made")

_MOST_BYTES = 2**30
_code = contextvars.ContextVar("code", default="")


@contextlib.contextmanager
def reusing(code: str) -> Iterator[None]:
    """The caller promises that all code, plugins too, is the same whenever `code` is.

    A blank one promises nothing.
    """
    token = _code.set(code)
    try:
        yield
    finally:
        _code.reset(token)


def reused(key: Hashable, make: Callable[[], Made]) -> Made:
    """`make()`, or under `reusing` what it gave before. `key` has all else that it depends on."""
    kept = _slot(_code.get(), key) if _code.get() else []
    if not kept:
        kept.append(make())
    return kept[0]


@functools.lru_cache(256)
def _slot(code: str, key: Hashable) -> list[Any]:
    return []


def use_compilation_cache() -> None:
    """For the command line, before JAX is imported. The user's own JAX settings come first."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = root / "attnlab" / f"compiled-{processor()}"
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # no home, or none to write to
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def uses_own_cache() -> bool:
    """As opposed to none, or a folder that the user named."""
    return os.environ.get("JAX_COMPILATION_CACHE_DIR", "").endswith(f"compiled-{processor()}")


def processor() -> str:
    """The machines of a cluster share a home, and code for one CPU may crash another."""
    features = platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        features += found[0] if found else ""
    return f"{zlib.crc32(features.encode()):08x}"
