"""For entry points: settings of the whole process, and how an error ends it."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import signal
import sys
import traceback
from collections.abc import Callable

from attnlab.errors import UserError, place_in_plugin
from attnlab.runtime.compilation_cache import use_compilation_cache
from attnlab.runtime.progress import LogHandler
from attnlab.runtime.storage import cloud_errors

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def keep_freed_memory() -> None:
    """Stops glibc from returning buffers to the kernel, only to fault them in again.

    It affects the whole process, so only the command line calls it. Elsewhere than on glibc it
    does nothing. Threads keep their own arenas: with one for all, they wait for its lock.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**30)
    mallopt(_M_TOP_PAD, 2**26)


def release_freed_memory() -> None:
    """Returns it after all: what compiling or planning has freed is too scattered to use again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def guarded(job: Callable[[], None], debug: bool = False) -> int:
    """Runs a job with the log on stderr. A mistake becomes one message and an exit status."""
    log, handler = logging.getLogger("attnlab"), LogHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False
    try:
        with cloud_errors():
            job()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except Exception as error:
        place, message = place_in_plugin(error), str(error).strip()
        if not (place or isinstance(error, UserError | OSError)):
            raise
        if place and not isinstance(error, UserError):
            summary = message.partition("\n")[0]
            message = f"{place}{type(error).__name__}: {summary} (--debug shows the traceback)"
        if debug:
            traceback.print_exception(error)
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. {interrupt}".strip(), file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    finally:
        log.removeHandler(handler)
        log.propagate = True
    return 0


def set_up_process() -> None:
    """For entry points: the one place that changes settings of the whole process."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    keep_freed_memory()
    gc.set_threshold(100_000)  # importing and tracing make many objects, and few cycles
    atexit.register(gc.freeze)  # spares a last collection
    use_compilation_cache()
    os.environ.setdefault("EPATH_USE_TF", "0")  # TFDS would read gs:// through TensorFlow
    # Orbax and TFDS log through it, with tracebacks of failures that we report ourselves.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
