"""Trains a study's runs side by side, each in a process of its own, and goes on past failures."""

import contextlib
import importlib.util
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from attnlab.config.layers import as_layers, override
from attnlab.errors import Interrupted
from attnlab.runtime.devices import total_memory
from attnlab.runtime.progress import Progress, duration
from attnlab.runtime.storage import write_atomically
from attnlab.studies.plan import PlannedRun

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


def run_all(runs: Sequence[PlannedRun], jobs: int | None = None) -> dict[str, str]:
    """Skips the finished ones. Returns the reason for each that failed, by its name."""
    runs = list({run.folder: run for run in runs}.values())
    waiting, failures = [run for run in runs if run.missing()], {}
    done, started = len(runs) - len(waiting), time.monotonic()
    shares = machine_shares(jobs, len(waiting))
    log.info("%d runs, of which %d are finished; %d at a time.", len(runs), done, len(shares))
    with (
        contextlib.closing(Progress("run", len(runs), done, own_status=True)) as progress,
        futures.ThreadPoolExecutor(len(shares)) as threads,
        _sigterm_interrupts(),
    ):
        workers = _Workers(shares, progress)
        try:
            running = {threads.submit(workers.run, run): run for run in waiting}
            for count, future in enumerate(futures.as_completed(running), start=1):
                run, reason = running[future], future.result()
                if reason:
                    failures[str(run)] = f"{reason} The log is {run.log}."
                    log.warning("%s failed: %s", run, failures[str(run)])
                progress.advance()
                left = (
                    (time.monotonic() - started) / max(count, len(shares)) * (len(waiting) - count)
                )
                progress.status(
                    f"{run} {'failed' if reason else 'done'}; about {duration(left)} left"
                )
        except KeyboardInterrupt as interrupt:
            number = getattr(interrupt, "signal_number", signal.SIGINT)
            raise Interrupted("The same command goes on with the study.", number) from None
        finally:
            workers.stop()
    return {str(run): failures[str(run)] for run in waiting if str(run) in failures}


class _Workers:
    def __init__(self, shares: list[Share], progress: Progress) -> None:
        self._free: queue.SimpleQueue[Share] = queue.SimpleQueue()
        for share in shares:
            self._free.put(share)
        self._progress, self._shown = progress, time.monotonic()
        self._processes: list[subprocess.Popen[str]] = []
        self._lock, self._stopped = threading.Lock(), False

    def stop(self) -> None:
        """Those that run save first, and no other starts."""
        with self._lock:
            self._stopped = True
            for process in self._processes:
                process.terminate()

    def run(self, run: PlannedRun) -> str | None:
        """The reason, if it failed."""
        with self._lock:
            if self._stopped:
                return None
            share = self._free.get()
            process = subprocess.Popen(
                [sys.executable, "-m", "attnlab.studies.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env=os.environ | share.environment,
            )
            self._processes.append(process)
        lines = []
        with process:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps(_job(run, share), default=os.fspath))
            for line in process.stdout:
                lines.append(line)
                is_due = time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES
                if "tokens/s" in line and (is_due or sys.stderr.isatty()):
                    self._progress.status(f"{run}: {line.strip()}")
                    self._shown = time.monotonic()
        self._free.put(share)
        earlier = run.log.read_text("utf-8") if run.log.exists() else ""
        write_atomically(run.log, earlier + "".join(lines))
        if process.returncode < 0:
            return f"It was ended by signal {-process.returncode}, perhaps for lack of memory."
        last = "".join(lines[-1:]).strip().removeprefix("error: ")
        return (last or f"It ended with {process.returncode}.") if process.returncode else None


def _job(run: PlannedRun, share: Share) -> dict[str, Any]:
    missing = run.missing()
    return {
        "config": as_layers(override(run.layers, {"seed": run.seed})),
        "digest": run.digest,
        "workdir": str(run.folder),
        "trial": run.is_trial,
        "trains": "" in missing,
        "outcomes": {str(run.outcome(test)): test and run.tests[test][0] for test in missing},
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
