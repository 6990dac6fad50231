"""Progress on stderr: a bar on a terminal or in a notebook, and plain lines in a log file."""

import contextlib
import io
import logging
import math
import os
import sys
from collections.abc import Iterator

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BEFORE_BAR = 1

duration = tqdm.format_interval


class Progress(tqdm):
    """Counts units of work with `update`. A job that is soon over shows nothing.

    With `has_status`, tqdm shows no rate, and the caller reports through `status` instead.
    """

    def __init__(
        self,
        unit: str,
        total: int | None = None,
        done: int = 0,
        *,
        has_status: bool = False,
        hidden: bool = False,
    ) -> None:
        self._is_bar = sys.stderr.isatty() or "ipykernel" in sys.modules
        if self._is_bar:
            options = _bar_size() | {
                "unit": f" {unit}",
                "delay": 0 if has_status else _SECONDS_BEFORE_BAR,
                "bar_format": "{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}" if has_status else None,
            }
        else:
            count = "{n}/{total}" if total else "{n}"
            options = {
                "file": _LogLines(),
                "position": 0,
                "miniters": 1,
                "delay": math.inf if has_status else _SECONDS_BETWEEN_LINES,
                "mininterval": _SECONDS_BETWEEN_LINES,
                "bar_format": f"{unit} {count}  {{desc}}",
            }
        super().__init__(total=total, initial=done, leave=False, disable=hidden, **options)

    def status(self, text: str) -> None:
        if self._is_bar:
            self.set_postfix_str(text)
        else:
            self.set_description_str(text)

    def make_way(self) -> None:
        """Clears the bar if results go to the same terminal. The next update draws it again."""
        if sys.stdout.isatty():
            self.clear()


class _LogLines(io.StringIO):
    """Writes each state of a bar as a line of its own, where tqdm would overwrite the last."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def _bar_size() -> dict[str, object]:
    """Some terminals report a size of 0, at which tqdm would show nothing."""
    with contextlib.suppress(OSError, ValueError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            return {"dynamic_ncols": True}
    return {"ncols": 100, "nrows": 24}


class LogHandler(logging.Handler):
    """Writes log lines above a bar instead of through it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """Stops absl from configuring the root logger, which it does if that logger has no handler."""
    stand_in = logging.NullHandler()
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
