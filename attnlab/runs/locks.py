"""Keeps a second trainer out of a workdir. A dead trainer's lock never blocks."""

import contextlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from attnlab.errors import Locked
from attnlab.runtime.storage import remove_file, write_atomically

log = logging.getLogger(__name__)

_BEAT_SECONDS = 5.0
_MISSED_BEATS = 6
_SETTLING_SECONDS = 0.1


def _taken(lock: Path) -> Locked:
    return Locked(
        f"Another process is training in {lock.parent}. Stop it, or choose another --workdir. "
        f"Processes that are to share one run need --distributed."
    )


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[bool]:
    """Takes a lock that the system frees when the process ends.

    It yields False if the file system has no locks.
    """
    # filelock's soft lock would block for ever after a kill on another machine.
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise _taken(path) from None
        except OSError:
            pass  # if the folder cannot be written to, the lease says so
        yield lock.is_locked


class Lease:
    """A lock for any storage: a file that its holder keeps rewriting.

    If the file does not change for a while, its holder is dead. So no two clocks need to agree. A
    disk needs a lease too, since on NFS or Lustre `file_lock` may be absent or bind one machine.
    """

    def __init__(self, path: Path, has_file_lock: bool = False) -> None:
        self._path, self._owner = path, secrets.token_hex(8)
        self._machine = f" file lock on {socket.gethostname()}" if has_file_lock else ""
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "Lease":
        content = self._read()
        # Whoever held the file lock on this machine before us has ended.
        if content and not (self._machine and content.endswith(self._machine)):
            log.info("%s is locked. Waiting to see if its trainer is alive.", self._path.parent)
            for _ in range(_MISSED_BEATS):
                time.sleep(_BEAT_SECONDS)
                if not (now := self._read()):
                    break
                if now != content:
                    raise _taken(self._path)
        self._write()
        if not self._machine:  # if two trainers start together, the one that wrote last stays
            time.sleep(_SETTLING_SECONDS)
            self.require_held()
        self._heart.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._heart.join()
        with contextlib.suppress(Exception):  # if it stays, it only delays the next trainer
            self.require_held()
            remove_file(self._path)

    def require_held(self) -> None:
        """Another process may have taken over while this one was stalled, or started with it."""
        if (content := self._read()) and not content.startswith(self._owner):
            raise _taken(self._path)

    def _beat(self) -> None:
        while not self._ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # the trainer meets the same fault when it saves
                self.require_held()
                self._write()

    def _write(self) -> None:
        write_atomically(self._path, f"{self._owner} {time.time()}{self._machine}")

    def _read(self) -> str:
        try:
            return self._path.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            return ""
