"""`attnlab harness`"""

import json

from absl import flags
from tabulate import tabulate

from attnlab.commands import chosen
from attnlab.errors import UserError
from attnlab.evaluation.harness_names import require_harness
from attnlab.runtime.storage import locate
from attnlab.trained.model import TrainedModel

# What the model was shown of each task. The output gives these beside the task's metrics.
_CONDITIONS = "shots", "window", "cut_requests"


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    require_harness()
    if values.include_path and not locate(values.include_path).is_dir():
        raise UserError(f"--include_path={values.include_path} is no folder. Check the path.")
    model = chosen.model(values, overrides)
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
    from attnlab.evaluation.harness import harness_model  # lm-eval is an optional extra
    from attnlab.evaluation.harness_tasks import find_tasks, run_tasks

    manager, tasks = find_tasks(
        values.tasks, values.include_path and str(locate(values.include_path))
    )
    subject = harness_model(model, manager.shots, values.truncate_prompt)
    evaluation = run_tasks(subject, manager, tasks, shots=values.num_fewshot, limit=values.limit)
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
