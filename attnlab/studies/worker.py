"""One run of a study, as a process of its own, so that its crash ends no other.

Standard input holds its config and where its files go, as JSON.
"""

import json
import os
import sys

from attnlab.errors import UserError
from attnlab.runs.workdir import Workdir
from attnlab.runtime.process import guarded, set_up_process
from attnlab.runtime.storage import locate, write_atomically


def _work() -> None:
    job = json.loads(sys.stdin.buffer.read())

    if job["cores"]:  # before JAX counts them
        os.sched_setaffinity(0, job["cores"])

    from attnlab.config.layers import from_layers
    from attnlab.runtime.devices import run_steps_in_turn
    from attnlab.studies.identity import Contents
    from attnlab.studies.outcomes import measure
    from attnlab.training.configuring import configure
    from attnlab.training.run import train

    run_steps_in_turn()
    config, workdir = from_layers(**job["config"]), Workdir(job["workdir"])
    if Contents().identity(configure(config, needs_effect=False)).digest != job["digest"]:
        raise UserError("A corpus or a plugin has changed since the study began. Start it again.")
    if job["trains"]:
        results = train(config, workdir, command=job["command"], is_trial=job["trial"])
        if results["stopped_by"] == "train.max_minutes":
            raise UserError(
                "It reached train.max_minutes before its end. The same command goes on."
            )
    for path, corpus in job["outcomes"].items():
        if job["trial"]:
            write_atomically(locate(path), json.dumps(results))
        else:
            # The plan has checked that its plugins are the study's own, or trusted.
            measure(workdir, True, corpus).write(locate(path))


if __name__ == "__main__":
    set_up_process()
    sys.exit(guarded(_work))
