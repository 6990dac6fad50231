"""A process that does one run of a study after another, until one fails. All have the same plugins.

Each line of standard input holds a `Job` as JSON. The output is the runs' logs, and between those
lines the `Message`s for the study, each after `MARK`.
"""

import enum
import json
import logging
import sys
from collections.abc import Callable
from typing import Literal, NotRequired, TypedDict

from attnlab.config.layers import Layers, from_layers
from attnlab.errors import Diverged, Locked, UserError, first_line
from attnlab.runs.plugins import imported_user_files
from attnlab.runs.workdir import Workdir
from attnlab.runtime.devices import run_steps_in_turn
from attnlab.runtime.process import error_message, guarded
from attnlab.runtime.storage import cloud_errors, locate, write_atomically
from attnlab.studies.cost import cost_at
from attnlab.studies.outcomes import measure
from attnlab.studies.planned_run import Test
from attnlab.trained.loading import load_trained
from attnlab.training.configuring import configure
from attnlab.training.preparing import inputs_stamp
from attnlab.training.programs import SharedWork
from attnlab.training.run import training
from attnlab.training.sources import Sources, are_unchanged, sources_of

MARK = "\0message: "
CHANGED = (
    "A corpus or a plugin has changed since the study began, or a module that a plugin imports, or "
    "attnlab itself. Start it again."
)


class Ending(enum.StrEnum):
    """How an attempt at a run ended. Only the first two say something about the run's settings."""

    FINISHED = enum.auto()
    DIVERGED = enum.auto()
    LOCKED = enum.auto()  # another process is training the run
    FAILED = enum.auto()  # the run raised an error, after which the worker ends
    KILLED = enum.auto()  # the worker does not live to report this


class Job(TypedDict):
    config: Layers
    inputs_stamp: str  # this and the next are as they were when the run was planned
    sources: Sources
    workdir: str
    model: str  # in a study without training, the workdir that is scored
    trial: bool
    trains: bool
    outcomes: dict[str, Test]  # the tests that are still missing, by their files' paths
    costs: dict[str, int]  # the lengths that are still missing, likewise
    divergence: str  # the path of the file that says that the run diverged
    command: list[str]


class Message(TypedDict):
    subject: Literal["progress", "warning", "ending"]
    text: str  # for an ending, the reason why the run has no result
    ending: NotRequired[Ending]


class Worker:
    """Keeps the compiled programs and the prepared data of its runs for the runs that follow."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send, self._shared = send, SharedWork()

    def work(self, job: Job) -> Ending:
        try:
            self._train_and_score(job)
        except Locked:
            return Ending.LOCKED
        except Diverged as error:
            print(error, file=sys.stderr)
            # A plugin may import further modules only once it computes, unseen by the plan.
            sources = sources_of(imported_user_files() if job["sources"]["files"] else [])
            sources["files"] |= job["sources"]["files"]
            write_atomically(locate(job["divergence"]), json.dumps(sources))
            return Ending.DIVERGED
        return Ending.FINISHED

    def _train_and_score(self, job: Job) -> None:
        config, workdir = from_layers(**job["config"]), Workdir(job["model"] or job["workdir"])
        stamp = job["inputs_stamp"] and inputs_stamp(configure(config, needs_effect=False))
        if stamp != job["inputs_stamp"] or not are_unchanged(job["sources"]):
            raise UserError(CHANGED)
        facts = dev_scores = graph = None
        if job["trains"]:
            with training(
                config, workdir, command=job["command"], shared=self._shared, on_status=self._report
            ) as trained:
                facts, dev_scores, graph = trained.facts, trained.best_dev, trained.run.graph
            if facts["stopped_by"] == "train.max_minutes":
                raise UserError(
                    "It reached train.max_minutes before its end. The same command goes on."
                )
        for path, (corpus, overrides, skipped_positions, *_) in job["outcomes"].items():
            if job["trial"]:
                write_atomically(locate(path), json.dumps(dev_scores))
                continue
            # The plan has checked that the workdir's plugins are the study's, or are trusted.
            outcome = measure(workdir, True, corpus, overrides, skipped_positions, graph)
            if facts and not (corpus or overrides):
                workdir.write_results({"split": outcome.split, **outcome.metrics, **facts})
            outcome.write(locate(path))
        for path, length in job["costs"].items():
            model = load_trained([workdir], trust_code=True, graph=graph)
            cost = cost_at(model.graph, model.params, model.config, length)
            write_atomically(locate(path), json.dumps(cost))

    def _report(self, status: str) -> None:
        self._send(Message(subject="progress", text=status))


def _send(message: Message) -> None:
    sys.stderr.flush()
    print(f"{MARK}{json.dumps(message)}", flush=True)


class _WarningSender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send(Message(subject="warning", text=record.getMessage()))


def _serve() -> None:
    run_steps_in_turn()
    logging.getLogger("attnlab").addHandler(_WarningSender(logging.WARNING))
    worker = Worker(_send)
    for line in sys.stdin.buffer:
        try:
            with cloud_errors():
                ending = worker.work(json.loads(line))
        except Exception as error:
            reason = error_message(error) or f"{type(error).__name__}: {first_line(error)}"
            _send(Message(subject="ending", text=reason, ending=Ending.FAILED))
            raise
        _send(Message(subject="ending", text="", ending=ending))


def main() -> int:
    return guarded(_serve)
