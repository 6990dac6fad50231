"""Where the commands read lines and write results."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TextIO

from attnlab.errors import UserError
from attnlab.runtime.storage import is_remote, locate, open_for_writing

CHUNK = 2048  # this many lines are sorted by length and run together


def path_or_standard(name: str | None) -> Path | None:
    return None if name in (None, "-") else locate(str(name))


def check_output(output: Path | None, inputs: Iterable[Path | None]) -> None:
    """Refuses an output that cannot be written, or that is an input. None is a standard stream."""
    if output is not None and output.is_dir():
        raise UserError(f"--output={output} is a folder. Name a file.")
    written = _identity(output, sys.stdout)
    if written and any(_identity(path, sys.stdin) == written for path in inputs):
        raise UserError(f"The output {output or 'stream'} is also the input. Name another file.")


def _identity(path: Path | None, standard: TextIO) -> object:
    """Identifies a regular file, through any link or redirection. Anything else gives None."""
    if is_remote(path):
        return str(path)
    try:
        place = standard.fileno() if path is None else path
        facts = os.stat(place)  # noqa: PTH116 (it may be a descriptor)
        return (facts.st_dev, facts.st_ino) if os.path.isfile(place) else None  # noqa: PTH113
    except (OSError, ValueError):
        return None


def write_lines(output: Path | None, chunks: Iterator[list[str]]) -> None:
    """Writes each chunk as it comes. A file stays as it was until the first one is ready."""
    first_chunk = next(chunks, [])
    with contextlib.ExitStack() as stack:
        file: IO[str] = sys.stdout
        if output is not None:
            file = stack.enter_context(open_for_writing(output))
        for chunk in itertools.chain([first_chunk], chunks):
            file.writelines(line + "\n" for line in chunk)
            file.flush()
