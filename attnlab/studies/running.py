"""Trains a study's runs side by side, in processes that stay alive.

An accident is no result. A run whose process is killed starts again from its last checkpoint, and a
run that another process is training is waited for.
"""

import collections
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
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from attnlab.config.layers import as_layers, override
from attnlab.errors import Interrupted
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import total_memory
from attnlab.runtime.progress import Progress, duration
from attnlab.runtime.storage import write_atomically
from attnlab.studies.outcomes import is_current
from attnlab.studies.planned_run import PlannedRun
from attnlab.studies.worker import MARK, Ending, Job, Message

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_BYTES_PER_RUN = 3e9
_MOST_KILLS = 3  # after so many kills in one command, the run itself is the likely cause
_SECONDS_BETWEEN_TRIES = 2.0  # the pause before trying again a run that another process has locked
_SECONDS_OF_PATIENCE = 180.0  # how long a lock's holder may log no progress


class Attempt(NamedTuple):
    ending: Ending
    reason: str = ""  # why the run has no result


class _Accidents:
    """Decides which runs are tried again, from their earlier attempts."""

    def __init__(self) -> None:
        self._kills = collections.Counter[Path]()
        # For each locked run: what its holder had logged, and when that was first seen.
        self._progress: dict[Path, tuple[bytes, float]] = {}

    def tries_again(self, run: PlannedRun, attempt: Attempt) -> bool:
        if attempt.ending == Ending.KILLED:
            self._kills[run.folder] += 1
            if self._kills[run.folder] >= _MOST_KILLS:
                return False
            log.info("%s: %s Trying it again.", run, attempt.reason)
            return True
        return attempt.ending == Ending.LOCKED and self._waits_for_lock(run)

    def _waits_for_lock(self, run: PlannedRun) -> bool:
        metrics, now = Workdir(run.folder).metrics, time.monotonic()
        logged = metrics.read_bytes() if metrics.exists() else b""
        if run.folder not in self._progress:
            log.info("Another process is training %s. Waiting for it.", run)
        if run.folder not in self._progress or self._progress[run.folder][0] != logged:
            self._progress[run.folder] = logged, now
        if now - self._progress[run.folder][1] > _SECONDS_OF_PATIENCE:
            return False
        time.sleep(_SECONDS_BETWEEN_TRIES)
        return True


class Share(NamedTuple):
    """The part of the machine that one run gets."""

    cores: list[int]  # an empty list means all cores
    environment: dict[str, str]


def machine_shares(jobs: int | None, runs: int) -> list[Share]:
    """Divides the machine among the runs: by default one for each GPU, or else for each core.

    A TPU cannot be shared.
    """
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
    for index in range(count):
        environment = {}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index % len(gpus) :: count])
        if 0 < len(gpus) < count:
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        shares.append(Share(cores[index::count] if count <= len(cores) else [], environment))
    return shares


class Workers:
    """The worker processes. Closing ends them, and those that are training save first."""

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs, self._workers = jobs, list["_Worker"]()
        self._lock, self._stopped, self._shown = threading.Lock(), False, time.monotonic()
        self._attempts = collections.Counter[Path]()  # by the run's folder

    def run_all(self, by_name: Mapping[str, PlannedRun]) -> dict[Path, str]:
        """Does the runs that have no result yet. Returns each failed run's reason, by folder."""
        names = {run.folder: name for name, run in by_name.items()}
        runs = [by_name[name] for name in names.values()]
        waiting, failures = [run for run in runs if not run.has_result()], dict[Path, str]()
        count, started, accidents = len(waiting), time.monotonic(), _Accidents()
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
                name = names[run.folder]
                attempt = worker.run(run, functools.partial(self._show, progress, name))
                if not self._stopped and accidents.tries_again(run, attempt):
                    with self._lock:
                        waiting.append(run)
                    continue
                if attempt.reason:
                    failures[run.folder] = f"{attempt.reason} The log is {run.log}."
                    if not self._stopped:
                        log.warning("%s failed: %s", name, failures[run.folder])
                progress.update()
                left = (time.monotonic() - started) / (count - len(waiting)) * len(waiting)
                state = "done" if attempt.ending == Ending.FINISHED else attempt.ending
                progress.status(f"{name} {state}; about {duration(left)} left")

        with (
            Progress("run", len(runs), len(runs) - count, has_status=True) as progress,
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
        return failures

    def _next(self, worker: "_Worker", waiting: list[PlannedRun]) -> PlannedRun | None:
        """Picks a worker's next run: best one that it has compiled, and else one that no other has.

        A run that has met an accident waits until the others have had their turn.
        """
        with self._lock:
            if self._stopped or not waiting:
                return None
            compiled = {key for other in self._workers for key in other.programs_keys}
            costs = [
                (
                    self._attempts[run.folder],
                    run.programs_key not in worker.programs_keys,
                    run.programs_key in compiled,
                    run.plugins != worker.plugins,
                )
                for run in waiting
            ]
            run = waiting.pop(costs.index(min(costs)))
            self._attempts[run.folder] += 1
            worker.start(run)
            return run

    def _show(self, progress: Progress, name: str, status: str) -> None:
        is_due = time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES
        if is_due or sys.stderr.isatty():
            progress.status(f"{name}: {status}")
            self._shown = time.monotonic()

    def close(self) -> None:
        with self._lock:
            self._stopped = True
        self._end_processes()

    def _end_processes(self) -> None:
        for worker in self._workers:
            worker.end()


class _Worker:
    """The study's end of the pipes to one worker process."""

    def __init__(self, share: Share) -> None:
        self._share = share
        # The `programs_key` of each run that this process has done.
        self.programs_keys: list[str] = []
        self.plugins: tuple[str, ...] = ()
        self._process: subprocess.Popen[str] | None = None
        self._is_busy = False

    def start(self, run: PlannedRun) -> None:
        """Makes sure of a process in which no other plugins have run: they may change anything."""
        if run.plugins != self.plugins:
            self.end()
        if self._process is None or self._process.poll() is not None:
            self.programs_keys, self.plugins = [], run.plugins
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "attnlab.studies.start_worker",
                    *map(str, self._share.cores),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env=os.environ | self._share.environment,
            )
        self.programs_keys.append(run.programs_key)
        self._is_busy = True

    def run(self, run: PlannedRun, on_status: Callable[[str], None]) -> Attempt:
        process, log_lines, warnings, attempt = self._process, [], run.warnings(), None
        assert process and process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job_for(run), default=os.fspath), file=process.stdin, flush=True)
        for line in process.stdout:
            if MARK not in line:
                log_lines.append(line)
                continue
            message: Message = json.loads(line.partition(MARK)[2])
            if message["subject"] == "progress":
                on_status(message["text"])
            elif message["subject"] == "warning":
                warnings.append(message["text"])
            else:
                attempt = Attempt(Ending(message["ending"]), message["text"])
                if attempt.ending != Ending.FAILED:  # else its traceback follows, and it ends
                    break
        self._is_busy = False
        if attempt and attempt.ending == Ending.LOCKED:  # the log is the other process's to write
            return Attempt(Ending.LOCKED, "Another process holds its folder, and logs no progress.")
        earlier = run.log.read_text("utf-8") if run.log.exists() else ""
        write_atomically(run.log, earlier + "".join(log_lines))
        write_atomically(run.warnings_file, json.dumps({"warnings": warnings}))
        if attempt is None or attempt.ending == Ending.FAILED:
            self._wait()
        return attempt or _unreported_end(process.returncode)

    def end(self) -> None:
        if self._process:
            self._process.terminate()
            if not self._is_busy:  # else `run` reads its last lines, and waits
                self._wait()

    def _wait(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process or contextlib.nullcontext():
            pass


def _unreported_end(status: int) -> Attempt:
    if status < 0 or status > 128:  # a worker that catches a signal saves, and exits with 128 more
        cause = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return Attempt(Ending.KILLED, f"It was ended by signal {abs(status) % 128}{cause}.")
    return Attempt(Ending.FAILED, f"Its process ended with the status {status}.")


def job_for(run: PlannedRun) -> Job:
    tests = {run.outcome(name): run.tests[name] for name in run.missing()}
    if run.is_trial:
        trains = bool(tests)
    else:  # only a run that has reached its end is ever scored
        is_scored = any(run.folder.glob("outcome*.json"))
        trains = not (run.model or (is_scored and Workdir(run.folder).steps()))
    return Job(
        config=as_layers(override(run.layers, {"seed": run.seed})),
        inputs_stamp=run.inputs_stamp,
        sources=run.sources,
        workdir=str(run.folder),
        model=run.model,
        trial=run.is_trial,
        trains=trains,
        outcomes={str(path): test for path, test in tests.items()},
        costs={str(path): n for n, path in run.costs().items() if not is_current(path)},
        divergence=str(run.divergence),
        command=sys.argv,
    )


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Interrupted("", number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
