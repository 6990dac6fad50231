"""A process that does one run of a study after another, until one fails. All have the same plugins.

Each line of standard input holds a `Job` as JSON. The output is the runs' logs, and after each run
a line with `MARK` and the run's `Ending`.
"""

import enum
import json
import os
import sys
from typing import TYPE_CHECKING, Any, TypedDict

from attnlab.errors import Diverged, Locked, UserError
from attnlab.runs.workdir import Workdir
from attnlab.runtime.compilation_cache import reusing
from attnlab.runtime.process import guarded, set_up_process
from attnlab.runtime.storage import locate, write_atomically

if TYPE_CHECKING:
    from attnlab.studies.identity import Sources

MARK = "\0ending: "


class Ending(enum.StrEnum):
    """How an attempt at a run ended. Only the first two say something about the run's settings."""

    FINISHED = enum.auto()
    DIVERGED = enum.auto()
    LOCKED = enum.auto()  # another process is training it
    # A worker does not live to report these two.
    KILLED = enum.auto()
    FAILED = enum.auto()  # with an error


class Job(TypedDict):
    config: dict[str, Any]  # its layers
    stamp: str  # of the corpora and the plugins, when the run was planned
    sources: "Sources"
    workdir: str
    model: str  # the workdir that is scored, in a study without training
    trial: bool
    trains: bool
    # By the path of each missing outcome: the corpus, the overrides and the skipped positions.
    outcomes: dict[str, tuple[str, dict[str, Any], int]]
    costs: dict[str, int]  # by the path of each missing cost: the length
    divergence: str  # the path of the file that says that the run diverged
    cores: list[int]
    command: list[str]


def work(job: Job) -> Ending:
    if job["cores"]:  # before JAX counts them
        os.sched_setaffinity(0, job["cores"])

    from attnlab.runs.plugins import imported_user_files
    from attnlab.studies.identity import sources_of

    try:
        with reusing(job["stamp"] and f"{job['stamp']} {job['sources']}"):
            _train_and_score(job)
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


def _train_and_score(job: Job) -> None:
    from attnlab.config.layers import from_layers
    from attnlab.model import load
    from attnlab.runtime.devices import run_steps_in_turn
    from attnlab.studies.cost import cost_at
    from attnlab.studies.identity import CHANGED, are_unchanged, stamp_of
    from attnlab.studies.outcomes import measure
    from attnlab.training.configuring import configure
    from attnlab.training.run import complete_run

    run_steps_in_turn()
    config, workdir = from_layers(**job["config"]), Workdir(job["model"] or job["workdir"])
    stamp = job["stamp"] and stamp_of(configure(config, needs_effect=False))
    if stamp != job["stamp"] or not are_unchanged(job["sources"]):
        raise UserError(CHANGED)
    facts = None
    if job["trains"]:
        facts = complete_run(config, workdir, command=job["command"], only_trains=True)
        dev = facts.pop("dev")
        if facts["stopped_by"] == "train.max_minutes":
            raise UserError(
                "It reached train.max_minutes before its end. The same command goes on."
            )
    for path, (corpus, overrides, skipped_positions) in job["outcomes"].items():
        if job["trial"]:
            write_atomically(locate(path), json.dumps(dev))
            continue
        # The plan has checked that its plugins are the study's own, or trusted.
        outcome = measure(workdir, True, corpus, overrides, skipped_positions)
        if facts and not (corpus or overrides):
            workdir.write_results({"split": outcome.split, **outcome.metrics, **facts})
        outcome.write(locate(path))
    for path, length in job["costs"].items():
        model = load(str(workdir), trust_code=True)
        cost = cost_at(model.compiled.graphs[0], model.params, model.config, length)
        write_atomically(locate(path), json.dumps(cost))


def _serve() -> None:
    for line in sys.stdin.buffer:
        ending = work(json.loads(line))
        sys.stderr.flush()
        print(f"{MARK}{ending}", flush=True)


if __name__ == "__main__":
    set_up_process()
    sys.exit(guarded(_serve))
