"""Trains a study's runs side by side, in processes that stay alive. A crash costs only one run."""

import contextlib
import functools
import importlib.util
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from attnlab.config.layers import as_layers, override
from attnlab.errors import Interrupted
from attnlab.runtime.devices import total_memory
from attnlab.runtime.progress import Progress, duration
from attnlab.runtime.storage import write_atomically
from attnlab.studies.plan import PlannedRun
from attnlab.studies.worker import DONE

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_BYTES_PER_RUN = 3e9


class Share(NamedTuple):
    """The part of the machine that one run gets."""

    cores: list[int]  # none: all
    environment: dict[str, str]


def machine_shares(jobs: int | None, runs: int) -> list[Share]:
    """By default one for each GPU, or without any for each core. A TPU cannot be shared."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        gpus = [str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    gpus = [gpu for gpu in gpus if gpu not in ("", "-1")]
    usual = len(gpus) or min(len(cores), int(total_memory() / _BYTES_PER_RUN))
    count = min(jobs or (1 if importlib.util.find_spec("libtpu") else usual), runs)
    if count <= 1:
        return [Share([], {})]
    shares = []
    for at in range(count):
        environment = {}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[at % len(gpus) :: count])
        if 0 < len(gpus) < count:
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        shares.append(Share(cores[at::count] if count <= len(cores) else [], environment))
    return shares


class Workers:
    """Closing it ends the processes. Those that are training save first."""

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs, self._workers = jobs, list["_Worker"]()
        self._lock, self._stopped, self._shown = threading.Lock(), False, time.monotonic()

    def run_all(self, runs: Sequence[PlannedRun]) -> dict[str, str]:
        """Skips the finished ones. Returns the reason for each that failed, by its name."""
        runs = list({run.folder: run for run in runs}.values())
        waiting, failures = [run for run in runs if not run.is_finished()], dict[str, str]()
        count, started = len(waiting), time.monotonic()
        if len(shares := machine_shares(self._jobs, count)) > len(self._workers):
            self._end_processes()
            self._workers = list(map(_Worker, shares))
        log.info(
            "%d runs, of which %d are finished; %d at a time.",
            len(runs),
            len(runs) - count,
            len(shares),
        )

        def work(worker: _Worker) -> None:
            while run := self._next(worker, waiting):
                if reason := worker.run(run, functools.partial(self._show, progress, run)):
                    failures[str(run)] = f"{reason} The log is {run.log}."
                    if not self._stopped:
                        log.warning("%s failed: %s", run, failures[str(run)])
                progress.advance()
                left = (time.monotonic() - started) / (count - len(waiting)) * len(waiting)
                progress.status(
                    f"{run} {'failed' if reason else 'done'}; about {duration(left)} left"
                )

        with (
            contextlib.closing(
                Progress("run", len(runs), len(runs) - count, own_status=True)
            ) as progress,
            futures.ThreadPoolExecutor(len(self._workers)) as threads,
            _sigterm_interrupts(),
        ):
            try:
                list(threads.map(work, self._workers))
            except BaseException as error:
                self.close()
                if not isinstance(error, KeyboardInterrupt):
                    raise
                number = getattr(error, "signal_number", signal.SIGINT)
                raise Interrupted("The same command goes on with the study.", number) from None
        return {str(run): failures[str(run)] for run in runs if str(run) in failures}

    def _next(self, worker: "_Worker", waiting: list[PlannedRun]) -> PlannedRun | None:
        """One whose programs this worker has compiled; else, if it can, one that no other has."""
        with self._lock:
            if self._stopped or not waiting:
                return None
            taken = {shape for one in self._workers for shape in one.shapes}
            costs = [
                (x.shape not in worker.shapes, x.shape in taken, x.plugins != worker.plugins)
                for x in waiting
            ]
            run = waiting.pop(costs.index(min(costs)))
            worker.start(run)
            return run

    def _show(self, progress: Progress, run: PlannedRun, line: str) -> None:
        is_due = time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES
        if "tokens/s" in line and (is_due or sys.stderr.isatty()):
            progress.status(f"{run}: {line.strip()}")
            self._shown = time.monotonic()

    def close(self) -> None:
        with self._lock:
            self._stopped = True
        self._end_processes()

    def _end_processes(self) -> None:
        for worker in self._workers:
            worker.end()


class _Worker:
    def __init__(self, share: Share) -> None:
        self._share, self.shapes = share, list[str]()
        self.plugins: tuple[str, ...] = ()
        self._process: Any = None
        self._is_busy = False

    def start(self, run: PlannedRun) -> None:
        """Has a process ready in which no other plugins have run: they may change anything."""
        if run.plugins != self.plugins:
            self.end()
        if self._process is None or self._process.poll() is not None:
            self.shapes, self.plugins = [], run.plugins
            self._process = subprocess.Popen(
                [sys.executable, "-m", "attnlab.studies.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env=os.environ | self._share.environment,
            )
        self.shapes.append(run.shape)
        self._is_busy = True

    def run(self, run: PlannedRun, on_line: Callable[[str], None]) -> str | None:
        """The reason, if it failed."""
        process, lines = self._process, []
        with contextlib.suppress(BrokenPipeError):
            print(
                json.dumps(_job(run, self._share), default=os.fspath),
                file=process.stdin,
                flush=True,
            )
        while (line := process.stdout.readline()) and not line.endswith(DONE):
            lines.append(line)
            on_line(line)
        self._is_busy = False
        earlier = run.log.read_text("utf-8") if run.log.exists() else ""
        write_atomically(run.log, earlier + "".join(lines))
        if line:
            return None
        self._wait()
        if process.returncode < 0:
            return f"It was ended by signal {-process.returncode}, perhaps for lack of memory."
        last = "".join(lines[-1:]).strip().removeprefix("error: ")
        return last or f"It ended with {process.returncode}."

    def end(self) -> None:
        if self._process:
            self._process.terminate()
            if not self._is_busy:  # else `run` reads its last lines, and waits
                self._wait()

    def _wait(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            pass


def _job(run: PlannedRun, share: Share) -> dict[str, Any]:
    missing = run.missing()
    return {
        "config": as_layers(override(run.layers, {"seed": run.seed})),
        "stamp": run.stamp,
        "workdir": str(run.folder),
        "trial": run.is_trial,
        "model": run.model,
        "trains": not (run.model or run.outcome().exists()),
        "outcomes": {str(run.outcome(test)): run.tests[test][:2] for test in missing},
        "costs": {str(path): n for n, path in run.costs().items() if not path.exists()},
        "cores": share.cores,
        "command": sys.argv,
    }


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, frame: Any) -> None:
        raise Interrupted("", number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
