"""Settings of the whole process, and how an error ends it. Only entry points use this file."""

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
    """Stops glibc from returning freed buffers to the kernel, only to fault them in again.

    This affects the whole process, so only the command line calls it. Without glibc it does
    nothing. Threads keep separate arenas, since they would wait for the lock of a shared one.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**30)
    mallopt(_M_TOP_PAD, 2**26)


def release_freed_memory() -> None:
    """Hands freed memory back to the kernel.

    What compiling or planning has freed is too scattered for the allocator to use again.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def error_message(error: Exception) -> str | None:
    """Words an error for the user. Returns None for a fault in attnlab, which needs a traceback."""
    message = str(error).strip()
    if not isinstance(error, UserError) and (place := place_in_plugin(error)):
        summary = message.partition("\n")[0]
        return f"{place}{type(error).__name__}: {summary} (--debug shows the traceback)"
    return message if isinstance(error, UserError | OSError) else None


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
        if (message := error_message(error)) is None:
            raise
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
    """Changes the settings of the whole process. No other function in attnlab does."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    keep_freed_memory()
    gc.set_threshold(100_000)  # importing and tracing make many objects, and few cycles
    atexit.register(gc.freeze)  # spares a last collection
    use_compilation_cache()
    os.environ.setdefault("EPATH_USE_TF", "0")  # TFDS would read gs:// through TensorFlow
    # Orbax and TFDS log through absl, with tracebacks of failures that we report ourselves.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Hides the echoes of a failed checkpoint, which attnlab reports in one message.

    Orbax closes its event loop at the first array that fails. Every other array that is still
    being read or written would then print a traceback.
    """
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
