"""Runs attnlab as a user does, and measures it from outside."""

import dataclasses
import os
import subprocess
import sys
import time


@dataclasses.dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float  # of all threads; other programs on the machine change it little
    peak_gigabytes: float
    log: list[tuple[float, str]]  # each line, with the seconds since the start

    def time_of(self, text: str) -> float:
        return next(seconds for seconds, line in self.log if text in line)


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "attnlab.main", *map(str, arguments)]


def measure(*arguments: object) -> Measured:
    started = time.monotonic()
    process = subprocess.Popen(
        command(*arguments), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    )
    log = [(time.monotonic() - started, line) for line in process.stdout or ()]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("".join(line for _, line in log))
    unit = 1 if sys.platform == "darwin" else 1024
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Measured(time.monotonic() - started, cpu_seconds, usage.ru_maxrss * unit / 1e9, log)
