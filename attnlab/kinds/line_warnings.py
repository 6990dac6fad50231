"""Warnings about single lines of a user's input."""

import collections
import logging
from collections.abc import Sequence

from attnlab.batch import UNKNOWN

log = logging.getLogger(__name__)

_MAX_WARNINGS = 10  # on each subject


class LineWarnings:
    """Logs the first few warnings on each subject, and keeps quiet about the rest."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def check_input(
        self,
        side: str,
        lines: Sequence[Sequence[int]],
        first_line: int,
        trained_length: int | None = None,
    ) -> None:
        for number, ids in enumerate(lines, start=first_line):
            if trained_length and len(ids) > trained_length:
                self._warn(
                    "long lines",
                    f"Line {number}: the {side} has {len(ids)} tokens, and training saw at most "
                    f"{trained_length}. It is read whole, but expect a poor result.",
                )
            if UNKNOWN in ids:
                self._warn(
                    "unknown symbols",
                    f"Line {number}: the {side} has symbols that the vocabulary lacks, which are "
                    f"read as <unk>.",
                )

    def unfinished(self, number: int) -> None:
        self._warn(
            "unfinished outputs",
            f"Line {number}: the output reached its length limit unfinished. max_length sets it.",
        )

    def _warn(self, subject: str, message: str) -> None:
        self._counts[subject] += 1
        if self._counts[subject] < _MAX_WARNINGS:
            log.warning("%s", message)
        elif self._counts[subject] == _MAX_WARNINGS:
            log.warning("%s Further %s are not reported.", message, subject)
