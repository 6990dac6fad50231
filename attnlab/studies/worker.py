"""A process that does one run of a study after another, until one fails. All have the same plugins.

Each line of standard input holds a run's config and where its files go, as JSON.
"""

import json
import os
import sys
from typing import Any

from attnlab.errors import UserError
from attnlab.runs.workdir import Workdir
from attnlab.runtime.compilation_cache import reusing
from attnlab.runtime.process import guarded, set_up_process
from attnlab.runtime.storage import locate, write_atomically

DONE = "\0\n"  # ends the output of a run that succeeded


def work(job: dict[str, Any]) -> None:
    if job["cores"]:  # before JAX counts them
        os.sched_setaffinity(0, job["cores"])

    from attnlab.config.layers import from_layers
    from attnlab.model import load
    from attnlab.runtime.devices import run_steps_in_turn
    from attnlab.studies.cost import cost_at
    from attnlab.studies.identity import stamp_of
    from attnlab.studies.outcomes import measure
    from attnlab.training.configuring import configure
    from attnlab.training.run import complete_run

    run_steps_in_turn()
    config, workdir = from_layers(**job["config"]), Workdir(job["model"] or job["workdir"])
    with reusing(job["stamp"]):
        facts = None
        if job["stamp"] and stamp_of(configure(config, needs_effect=False)) != job["stamp"]:
            raise UserError(
                "A corpus or a plugin has changed since the study began. Start it again."
            )
        if job["trains"]:
            facts = complete_run(config, workdir, command=job["command"], only_trains=True)
            dev = facts.pop("dev")
            if facts["stopped_by"] == "train.max_minutes":
                raise UserError(
                    "It reached train.max_minutes before its end. The same command goes on."
                )
        for path, (corpus, overrides) in job["outcomes"].items():
            if job["trial"]:
                write_atomically(locate(path), json.dumps(dev))
                continue
            # The plan has checked that its plugins are the study's own, or trusted.
            outcome = measure(workdir, True, corpus, overrides)
            if facts and not (corpus or overrides):
                workdir.write_results({"split": outcome.split, **outcome.metrics, **facts})
            outcome.write(locate(path))
        for path, length in job["costs"].items():
            model = load(str(workdir), trust_code=True)
            cost = cost_at(model.compiled.graphs[0], model.params, model.config, length)
            write_atomically(locate(path), json.dumps(cost))


def _serve() -> None:
    for line in sys.stdin.buffer:
        work(json.loads(line))
        sys.stderr.flush()
        print(end=DONE, flush=True)


if __name__ == "__main__":
    set_up_process()
    sys.exit(guarded(_serve))
