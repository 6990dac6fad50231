"""The one exception that means "your input, not our bug"."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake the user can mend. The message names the cause and the remedy."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
