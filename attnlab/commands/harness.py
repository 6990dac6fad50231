"""Runs the tasks of lm-evaluation-harness on a model."""

import contextlib
import importlib.util
import json
import os
import sys
from typing import TYPE_CHECKING

from absl import flags

from attnlab.commands import shared_flags
from attnlab.commands.shared_flags import settings_help as settings_help
from attnlab.errors import UserError, did_you_mean, first_line
from attnlab.runtime.storage import locate

if TYPE_CHECKING:
    from attnlab.model import Model

# What the model was shown of each task. The output gives these beside the task's metrics.
_CONDITIONS = "shots", "window", "cut_requests"


def define_flags(values: flags.FlagValues) -> None:
    shared_flags.define_model_flags(values, precision="highest")
    flags.DEFINE_list("tasks", None, "The harness's names, as in lambada_openai,piqa.", values)
    flags.DEFINE_string("include_path", None, "A folder with the YAML files of more tasks.", values)
    flags.DEFINE_integer("limit", None, "Only the first so many items of each.", 1, None, values)
    shots = "Solved examples before each item. By default the task's."
    flags.DEFINE_integer("num_fewshot", None, shots, 0, None, values)
    cut = "Read only the end of a prompt whose solved examples do not fit the model's context."
    flags.DEFINE_bool("truncate_prompt", False, cut, values)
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
            scores.get(name.replace(",", "_stderr,") if "," in name else f"{name}_stderr"),
            *map(scores.get, _CONDITIONS),
        )
        for task, scores in results.items()
        for name, value in scores.items()
        if "_stderr" not in name and name not in _CONDITIONS
    ]
    headers = ["task", "metric", "value", "standard error", "shots", "window", "cut requests"]
    print(tabulate(rows, headers, "plain", floatfmt=".4f", missingval="-"))


def _results(model: "Model", values: flags.FlagValues) -> dict[str, dict[str, float | None]]:
    os.environ["DISABLE_MULTIPROC"] = "1"  # its bootstrap would fork, which can hang JAX

    import lm_eval

    from attnlab.evaluation.harness import HarnessModel, TaskLoader

    own = values.include_path and str(locate(values.include_path))
    manager = TaskLoader(include_path=own, include_defaults=False)
    if not set(values.tasks) <= set(manager.all_subtasks):  # listing the harness's own is slow
        manager = TaskLoader(include_path=own)
    for name in values.tasks:
        if not manager.match_tasks([name]):
            raise UserError(
                f"The harness has no task {name!r}.{did_you_mean(name, manager.all_tasks)} For "
                f"one of your own, give its folder as --include_path."
            )
    subject = HarnessModel(model, manager.shots, values.truncate_prompt)
    try:
        evaluation = lm_eval.simple_evaluate(
            subject,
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
    results: dict[str, dict[str, float | None]] = {}
    for task, scores in evaluation["results"].items():
        results[task] = {
            name.removesuffix(",none"): float(value)
            for name, value in scores.items()
            if "," in name and not isinstance(value, str)
        }
        if task in manager.loaded_tasks:  # as opposed to a group of tasks
            conditions = manager.shots(task), subject.window, subject.cut_requests[task]
            results[task].update(zip(_CONDITIONS, conditions, strict=True))
    return results
