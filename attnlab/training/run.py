"""A whole run: set up, train, score the best checkpoint, and write the report."""

import contextlib
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from attnlab.config.layers import layer
from attnlab.evaluation.evaluate import evaluate, final_test_set
from attnlab.evaluation.metrics import Scores
from attnlab.inference.compiled import Compiled
from attnlab.reports.report import write_report
from attnlab.runs.checkpoints import load_params
from attnlab.runs.config import load_config
from attnlab.runs.metrics_log import MetricsRow, read_metrics
from attnlab.runs.workdir import Workdir, json_line
from attnlab.runtime import hosts
from attnlab.runtime.devices import describe, memory_errors, warn_of_unused_gpu
from attnlab.runtime.storage import write_atomically
from attnlab.search.options import search_options
from attnlab.trained.model import TrainedModel
from attnlab.training.description import RunDescription, require_resumable
from attnlab.training.loop import Trainer
from attnlab.training.programs import SharedWork
from attnlab.training.setup import Run, set_up
from attnlab.training.sources import code_commit, source_hash

log = logging.getLogger(__name__)

# After a change in one of these packages, a finished run is scored again.
_SCORING_PACKAGES = "evaluation", "inference", "kinds", "search", "trained"
_LONG_RUN_SECONDS = 60
TO_SAVE_MEMORY = (
    "Raise train.microbatches, or set model.remat=True, train.dtype=bfloat16 or, on several "
    "devices, train.shard_state=True: a run resumes with any of these. For a new run, lower "
    "train.batch_tokens, data.max_length or the model's size."
)


class Trained(NamedTuple):
    """A run whose training has stopped."""

    run: Run
    facts: Scores  # the entries of `results.json` that describe the training
    best_dev: MetricsRow | None  # the dev scores of the best step
    parent_dev: MetricsRow | None


def train(config: ConfigDict | str | os.PathLike[str], workdir: str | os.PathLike[str]) -> Scores:
    """Trains or resumes, and returns the content of `results.json`.

    `config` is a config, a preset's name or a config file.
    """
    is_named = isinstance(config, str | os.PathLike)
    return complete_run(load_config(config) if is_named else config, Workdir(workdir))


def complete_run(
    config: ConfigDict,
    workdir: Workdir,
    profile: str | None = None,
    command: list[str] | None = None,
) -> Scores:
    """Trains, and then scores the run unless its results are current."""
    with training(config, workdir, profile=profile, command=command) as (run, facts, best, parent):
        if best and parent:
            metric = run.config.train.metric
            facts |= {"parent_on_dev": parent[metric], "best_on_dev": best[metric]}
        conditions = {
            "step": facts["step"],
            "search": run.config.search.to_dict(),
            "test_items": run.config.train.test_items,
            "code": source_hash(*_SCORING_PACKAGES),
        }
        results = hosts.gather(workdir.read_results() if workdir.report.exists() else {})[0]
        if any(results.get(key) != value for key, value in conditions.items()):
            results = _score_and_report(run, facts | conditions)
    log.info("Report: %s", workdir.report)
    return results


@contextlib.contextmanager
def training(
    config: ConfigDict,
    workdir: Workdir,
    *,
    profile: str | None = None,
    command: list[str] | None = None,
    shared: SharedWork | None = None,
    on_status: Callable[[str], None] | None = None,
) -> Iterator[Trained]:
    """Trains a run on entry, and holds its workdir's lock for the block.

    The `command` is recorded in the workdir. By default it is the process's. Only a study gives
    `shared`, and it has checked the settings.
    """
    with (
        hosts.contact_errors(),
        memory_errors(TO_SAVE_MEMORY),
        set_up(config, workdir, shared, is_checked=shared is not None) as run,
    ):
        warn_of_unused_gpu()
        if run.config.train.init_from and not workdir.steps():
            _log_parent(run.config)
        _log_sizes(run)
        _require_same_code(run)
        yield _train(run, profile, command or sys.argv, on_status)


def _log_parent(config: ConfigDict) -> None:
    parent, rate = config.train.init_from, config.train.learning_rate
    changed = ", ".join(key for key in layer(config) if key.startswith("model."))
    with_changes = f" with changes to {changed}" if changed else ""
    log.info("Fine-tuning %s%s, at a learning rate of %g.", parent, with_changes, rate)


def _log_sizes(run: Run) -> None:
    for line in run.data.summary.lines():
        log.info("%s", line)
    count = run.graph.parameter_count
    frozen = run.graph.count_parameters(run.programs.frozen)
    if frozen or run.config.train.init_from:
        log.info("Parameters: %s, of which %s are trainable.", f"{count:,}", f"{count - frozen:,}")
    else:
        log.info("Parameters: %s.", f"{count:,}")


def _require_same_code(run: Run) -> None:
    workdir, sample = run.workdir, hosts.together(lambda: run.programs.code_sample)
    if workdir.steps():
        require_resumable(
            RunDescription.of(run.config, code=sample), RunDescription.stored(workdir)
        )
    # The sample of format 3, a list, tells less about the optimizer, and is replaced.
    is_stored = workdir.steps() and isinstance(workdir.manifest().get("probe"), dict)
    if hosts.is_first() and not is_stored:
        workdir.update_manifest(probe=sample)


def _train(
    run: Run, profile: str | None, command: list[str], on_status: Callable[[str], None] | None
) -> Trained:
    trainer = Trainer(run)
    if hosts.is_first() and not trainer.finished():
        origin = {"command": shlex.join(command), "commit": code_commit()}
        run.workdir.note_command({"step": trainer.history.step, **origin})
    stopped_by = trainer.train(profile, on_status)
    best_step = trainer.history.ranked_steps()[0]
    facts = {
        "step": trainer.history.step,
        "stopped_by": stopped_by,
        "metric": run.config.train.metric,
        "best_step": best_step,
        "parameters": run.graph.parameter_count,
        "trainable_parameters": run.graph.count_parameters(
            run.graph.shapes.keys() - run.programs.frozen
        ),
        "training_seconds": round(trainer.history.seconds, 1),
        "device_count": trainer.mesh.size,
        "devices": describe(trainer.mesh),
        "precision": run.config.train.precision,
    }
    rows = read_metrics(run.workdir) if hosts.is_first() else []
    by_place = {(row["split"], row["step"]): row for row in rows}
    best, parent = hosts.gather([by_place.get(("dev", best_step)), by_place.get(("parent", 0))])[0]
    return Trained(run, facts, best, parent)


def _score_and_report(run: Run, facts: Scores) -> Scores:
    config, workdir = run.config, run.workdir
    (best_step,), params = hosts.together(lambda: load_params(workdir, run.graph.shapes))
    hosts.require_same(best_step, f"Not every host can read the best step in {workdir}.")
    options = search_options(config.search)
    model = TrainedModel(run.kind, Compiled([run.graph], [params]), workdir)
    has_cache = jax.config.values["jax_compilation_cache_dir"]
    if has_cache and run.kind.writes_outputs and facts["training_seconds"] > _LONG_RUN_SECONDS:
        # The first `translate` of a short line then finds its programs in the compilation cache.
        model.hypotheses(["a"], options)
    model.compiled.precision = "highest"  # as in `attnlab evaluate`

    examples, split, _ = final_test_set(model)
    if split == "dev":
        log.info("No test set is scored, so the final scores are on dev, which chose the model.")
    log.info("Scoring step %d on %s items of %s.", best_step, f"{len(examples):,}", split)
    evaluation = evaluate(model, examples, options, verbose=True)
    results = {"split": split, **evaluation.metrics, **facts, "best_step": best_step}

    def write() -> None:
        for last in workdir.commands()[-1:]:
            results.update(command=last["command"], commit=last["commit"])
        records = evaluation.records(config.train.metric)
        write_atomically(workdir.outputs, "".join(json_line(record) + "\n" for record in records))
        write_report(workdir, model, options, results, evaluation)
        workdir.write_results(results)  # this comes last, and marks the report as current

    hosts.on_first(write)
    return hosts.gather(results)[0]
