"""Runs the tasks of lm-evaluation-harness on a model."""

import contextlib
import importlib.util
import json
import os
import sys
from typing import Any

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.errors import UserError, did_you_mean, first_line
from attnlab.runtime.storage import locate


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values, precision="highest")
    flags.DEFINE_list("tasks", None, "The harness's names, as in lambada_openai,piqa.", values)
    flags.DEFINE_string("include_path", None, "A folder with the YAML files of more tasks.", values)
    flags.DEFINE_integer("limit", None, "Only the first so many items of each.", 1, None, values)
    shots = "Solved examples before each item. By default the task's."
    flags.DEFINE_integer("num_fewshot", None, shots, 0, None, values)
    flags.DEFINE_bool("json", False, "Print each task's metrics as one JSON object.", values)


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if not values.tasks:
        raise UserError("Name the tasks, as in --tasks=lambada_openai.")
    if not importlib.util.find_spec("lm_eval"):
        raise UserError('This needs lm-eval. In the clone, run: pip install ".[harness]"')
    if values.include_path and not locate(values.include_path).is_dir():
        raise UserError(f"--include_path={values.include_path} is no folder. Check the path.")
    model = shared_flags.load_model(values, overrides)
    with contextlib.redirect_stdout(sys.stderr):
        results = _results(model, values)
    if values.json:
        print(json.dumps(results))
        return

    from tabulate import tabulate  # slow to import

    rows = [
        (
            task,
            name,
            value,
            own.get(name.replace(",", "_stderr,") if "," in name else f"{name}_stderr"),
        )
        for task, own in results.items()
        for name, value in own.items()
        if "_stderr" not in name
    ]
    print(tabulate(rows, ["task", "metric", "value", "standard error"], "plain", floatfmt=".4f"))


def _results(model: Any, values: flags.FlagValues) -> dict[str, dict[str, float]]:
    os.environ["DISABLE_MULTIPROC"] = "1"  # its bootstrap would fork, which can hang JAX

    import lm_eval
    from lm_eval.tasks import TaskManager

    from attnlab.evaluation.harness import HarnessModel

    own = values.include_path and str(locate(values.include_path))
    manager = TaskManager(include_path=own, include_defaults=False)
    if not set(values.tasks) <= set(manager.all_subtasks):  # listing the harness's own is slow
        manager = TaskManager(include_path=own)
    for name in values.tasks:
        if not manager.match_tasks([name]):
            raise UserError(
                f"The harness has no task {name!r}.{did_you_mean(name, manager.all_tasks)} For "
                f"one of your own, give its folder as --include_path."
            )
    try:
        found = lm_eval.simple_evaluate(
            HarnessModel(model),
            tasks=manager.match_tasks(values.tasks),
            task_manager=manager,
            num_fewshot=values.num_fewshot,
            limit=values.limit,
            log_samples=False,
            torch_random_seed=None,
            bootstrap_iters=1000,
        )
    except (ConnectionError, FileNotFoundError) as error:
        raise UserError(
            f"Cannot get a task's data ({first_line(error)}). Check the network."
        ) from error
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in own.items()
            if "," in name and not isinstance(value, str)
        }
        for task, own in found["results"].items()
    }
