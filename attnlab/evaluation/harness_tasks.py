"""Finds and runs the tasks of lm-evaluation-harness. This file needs the extra `harness`."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Sequence

import lm_eval
from lm_eval.api.metrics import mean
from lm_eval.api.task import Task
from lm_eval.tasks import TaskManager

from attnlab.data.examples import Item
from attnlab.errors import UserError, did_you_mean, first_line
from attnlab.evaluation.evaluate import Evaluation
from attnlab.evaluation.harness import HarnessModel, harness_model
from attnlab.evaluation.metrics import METRICS, Units
from attnlab.runtime.storage import Json, locate
from attnlab.trained.model import TrainedModel


class TaskLoader(TaskManager):
    """Remembers the tasks that the harness loads, since a request does not tell its shots."""

    loaded_tasks: dict[str, Task]

    def load(self, task_list: list[str]) -> object:
        loaded = super().load(task_list)
        self.loaded_tasks = loaded["tasks"]
        return loaded

    def shots(self, task: str) -> int:
        return int(self.loaded_tasks[task].config.num_fewshot or 0)


def find_tasks(names: Sequence[str], folder: str | None = None) -> tuple[TaskLoader, list[str]]:
    """Looks up tasks, groups, patterns and paths of tasks' files. `folder` holds further tasks."""
    files = {name: locate(name) for name in names if name.endswith((".yaml", ".yml"))}
    if missing := [name for name, path in files.items() if not path.is_file()]:
        raise UserError(f"There is no task file {missing[0]}. Check the path.")
    loader = TaskLoader(include_path=folder, include_defaults=False)
    if not set(names) <= {*loader.all_subtasks, *files}:  # listing the harness's own is slow
        loader = TaskLoader(include_path=folder)
    tasks: list[str] = []
    for name in names:
        if not (matches := [str(files[name])] if name in files else loader.match_tasks([name])):
            raise UserError(
                f"The harness has no task {name!r}.{did_you_mean(name, loader.all_tasks)} For "
                f"one of your own, give the path of its YAML file."
            )
        tasks += matches
    return loader, list(dict.fromkeys(tasks))


@contextlib.contextmanager
def _in_the_harness() -> Iterator[None]:
    os.environ["DISABLE_MULTIPROC"] = "1"  # its bootstrap would fork, which can hang JAX
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (ConnectionError, FileNotFoundError) as error:
        raise UserError(
            f"Cannot get a task's data ({first_line(error)}). Check the network."
        ) from error


def run_tasks(
    subject: HarnessModel,
    loader: TaskLoader,
    tasks: list[str],
    *,
    shots: int | None = None,
    limit: int | None = None,
    keeps_items: bool = False,
) -> Json:
    """Returns the harness's results. With `keeps_items`, they have each item under "samples"."""
    with _in_the_harness():
        return lm_eval.simple_evaluate(
            subject,
            tasks=tasks,
            task_manager=loader,
            num_fewshot=shots,
            limit=limit,
            log_samples=keeps_items,
            torch_random_seed=None,
            bootstrap_iters=0 if keeps_items else 1000,
        )


# A task as a study's test


def task_content(name: str, has_source: bool) -> list[object]:
    """Loads a task, and checks that a study can score it. Returns all that decides its score."""
    loader, tasks = find_tasks([name])
    try:
        with _in_the_harness():
            loader.load(tasks)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"The harness cannot load {name}: {first_line(error)}") from error
    if _metric_of(name, loader) == "bits_per_byte" and has_source:
        raise UserError(f"The task {name} scores whole documents, which needs a language model.")
    return [
        [task.config.to_dict(keep_callable=False), list(task.eval_docs)]
        for task in loader.loaded_tasks.values()
    ]


def _metric_of(name: str, loader: TaskLoader) -> str:
    """Picks the first of a task's metrics that adds up over items, as an interval needs."""

    def of_task(task: Task) -> list[str]:
        return [
            metric
            for metric, aggregate in task.aggregation().items()
            if metric == "bits_per_byte" or (aggregate is mean and task.higher_is_better()[metric])
        ]

    first, *others = [*map(of_task, loader.loaded_tasks.values())] or [[]]
    for metric in first:
        if all(metric in metrics for metrics in others):
            return metric
    raise UserError(
        f"The task {name} has no accuracy and no bits_per_byte, so a study cannot give it an "
        f"interval. Score it with `attnlab harness`."
    )


def score_task(model: TrainedModel, name: str, limit: int | None) -> Evaluation:
    """Scores a model on a task. The items of a group of tasks are pooled."""
    loader, tasks = find_tasks([name])
    subject = harness_model(model, loader.shots)
    samples = run_tasks(subject, loader, tasks, limit=limit, keeps_items=True)["samples"]
    their_metric, items = _metric_of(name, loader), []
    for task in sorted(samples):
        first_filter = samples[task][0]["filter"]
        items += [_item(x, their_metric) for x in samples[task] if x["filter"] == first_filter]
    metric = their_metric if their_metric == "bits_per_byte" else "harness"
    scorer = METRICS[metric](Units())
    facts = {"harness_metric": their_metric, "cut_requests": subject.cut_requests.total()}
    return Evaluation({metric: scorer.score(scorer.counts(items).sum(0))} | facts, items, Units())


def _item(sample: Json, metric: str) -> Item:
    context = str(sample["arguments"][0][0])
    if metric == "bits_per_byte":
        return Item("", [str(sample["target"])], bits=-sample[metric][0] / math.log(2))
    if not 0 <= (score := float(sample[metric])) <= 1:
        raise UserError(f"A study needs each item's {metric} to lie from 0 to 1, unlike {score}.")
    return Item(context, [str(sample["target"])], tokens=1, right_tokens=score)
