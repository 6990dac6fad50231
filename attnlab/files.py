"""Writing a file so that it is never seen half done."""

import os
from pathlib import Path


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader, or a run that is killed, finds the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
