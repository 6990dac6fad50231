"""`attnlab harness`"""

import contextlib
import importlib.util
import json
import os
import sys

from absl import flags
from tabulate import tabulate

from attnlab.commands import chosen
from attnlab.errors import UserError, did_you_mean, first_line
from attnlab.runtime.storage import locate
from attnlab.trained.model import TrainedModel

# What the model was shown of each task. The output gives these beside the task's metrics.
_CONDITIONS = "shots", "window", "cut_requests"


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise UserError('This needs lm-eval. In the clone, run: pip install ".[harness]"')
    if values.include_path and not locate(values.include_path).is_dir():
        raise UserError(f"--include_path={values.include_path} is no folder. Check the path.")
    model = chosen.model(values, overrides)
    with contextlib.redirect_stdout(sys.stderr):
        results = _results(model, values)
    if values.json:
        print(json.dumps(results))
        return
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


def _results(model: TrainedModel, values: flags.FlagValues) -> dict[str, dict[str, float | None]]:
    os.environ["DISABLE_MULTIPROC"] = "1"  # its bootstrap would fork, which can hang JAX

    import lm_eval  # it is an optional extra

    from attnlab.evaluation.harness import TaskLoader, harness_model

    task_folder = values.include_path and str(locate(values.include_path))
    manager = TaskLoader(include_path=task_folder, include_defaults=False)
    if not set(values.tasks) <= set(manager.all_subtasks):  # listing the harness's own is slow
        manager = TaskLoader(include_path=task_folder)
    for name in values.tasks:
        if not manager.match_tasks([name]):
            raise UserError(
                f"The harness has no task {name!r}.{did_you_mean(name, manager.all_tasks)} For "
                f"one of your own, give its folder as --include_path."
            )
    subject = harness_model(model, manager.shots, values.truncate_prompt)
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
