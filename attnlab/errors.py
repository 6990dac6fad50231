"""The exceptions that end a command with one message and no traceback."""

import difflib
import textwrap
import traceback
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake the user can mend. The message names the cause and the remedy."""


class Diverged(UserError):
    """The loss or the weights are no longer finite. That is a result of the run's settings."""


class Locked(UserError):
    """Another process is training in the workdir."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggests the closest known word in a sentence. Returns "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: Exception) -> str:
    """Shortens a library's error to one line, which can stand inside a message of ours."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return textwrap.shorten(line, 400, placeholder=" ...") or type(error).__name__


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and its state was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


PLUGIN_MODULE = "attnlab_plugin_"  # how the name of a plugin's module starts


def place_in_plugin(error: BaseException | None) -> str:
    """Returns "FILE, line N: " if a plugin's code led to the error or its cause, and else ""."""
    while error is not None:
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals.get("__name__", "").startswith(PLUGIN_MODULE):
                return f"{frame.f_code.co_filename}, line {line}: "
        error = error.__cause__
    return ""
