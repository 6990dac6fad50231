"""What the speed benchmarks share: flags, measured processes and Multi30k. Linux only.

It imports no JAX, because a child's peak memory starts from its parent's.
"""

import argparse
import dataclasses
import gzip
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
ATTNLAB = (sys.executable, "-m", "attnlab.main")
# What attnlab.runtime.process.keep_freed_memory sets, in the form that any program takes.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": 0,
    "MALLOC_TRIM_THRESHOLD_": 2**30,
    "MALLOC_TOP_PAD_": 2**26,
}


def make_parser(description: str | None, *, peers: bool = True) -> argparse.ArgumentParser:
    def absolute(name: str) -> Path:
        return Path(name).absolute()  # resolving a Python's link would leave its environment

    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--scratch", type=absolute, required=True, help="keeps what is prepared, for reuse")
    add("--rounds", type=int, default=3, help="the sides take turns in each")
    if peers:
        add("--data", type=absolute, required=True, help="the folder of Multi30k's raw .gz files")
        add("--peers", type=absolute, required=True, help="the Python that make_peers.sh made")
    return parser


def read_multi30k(folder: Path, name: str) -> list[str]:
    with gzip.open(folder / f"{name}.gz", "rt", encoding="utf-8") as file:
        return [line.strip() for line in file]


def write_lines(path: Path, lines: Sequence[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def note(text: str) -> None:
    """Progress goes to stderr, so that stdout is only the result."""
    print(text, file=sys.stderr, flush=True)


def environment(variables: Mapping[str, object]) -> dict[str, str]:
    return os.environ | {name: str(value) for name, value in variables.items()}


def peer_variables(keep_freed_memory: bool) -> dict[str, object]:
    return {"OMP_NUM_THREADS": CORES, **(_KEEP_FREED_MEMORY if keep_freed_memory else {})}


def cache_variables(folder: str) -> dict[str, object]:
    """With these, a process finds no compiled programs but those in `folder`."""
    return {"XDG_CACHE_HOME": folder, "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax"}


@dataclasses.dataclass(frozen=True)
class Finished:
    seconds: float
    cpu_seconds: float
    gigabytes: float  # the peak resident size
    log: list[tuple[float, str]]  # each line of both streams, with the seconds since the start

    def find(self, start: str) -> tuple[float, str]:
        """The first line that starts so: its time, and the rest of it."""
        return next((at, line[len(start) :]) for at, line in self.log if line.startswith(start))


def run(
    *command: object, variables: Mapping[str, object] | None = None, stdin: Path | None = None
) -> Finished:
    started = time.perf_counter()
    with (stdin or Path(os.devnull)).open() as source:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            env=environment(variables or {}),
        )
    log = [(time.perf_counter() - started, line.rstrip("\n")) for line in process.stdout or ()]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("\n".join([*(line for _, line in log), f"Failed: {process.args}"]))
    seconds, cpu_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return Finished(seconds, cpu_seconds, usage.ru_maxrss * 1024 / 1e9, log)
