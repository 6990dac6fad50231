"""A whole run: set up, train, score the best checkpoint, and write the report."""

import functools
import hashlib
import logging
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from attnlab.batch import END
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import evaluate, examples_of
from attnlab.reports.report import write_report
from attnlab.runs.checkpoints import load_params
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir, json_line
from attnlab.runtime import hosts
from attnlab.runtime.devices import describe, memory_errors, warn_of_unused_gpu
from attnlab.runtime.storage import write_atomically
from attnlab.search.options import search_options
from attnlab.training.loop import Trainer
from attnlab.training.probe import computes_the_same, probe
from attnlab.training.setup import Run, set_up

log = logging.getLogger(__name__)

_SCORING = "evaluation", "inference", "search"
_LONG_RUN = 60  # seconds
TO_SAVE_MEMORY = (
    "Raise train.microbatches, or set model.remat=True, train.dtype=bfloat16 or, on several "
    "devices, train.shard_state=True: a run resumes with any of these. For a new run, lower "
    "train.batch_tokens, data.max_length or the model's size."
)


def train(
    config: ConfigDict,
    workdir: Workdir,
    profile: str | None = None,
    command: list[str] | None = None,
    is_trial: bool = False,
) -> dict[str, Any]:
    """Returns the content of `results.json`. `command` is recorded; by default the process's.

    A trial, as in tuning, returns its best dev scores instead, and gets no test score or report.
    """
    with hosts.contact_errors(), memory_errors(TO_SAVE_MEMORY), set_up(config, workdir) as run:
        warn_of_unused_gpu()
        for line in run.data.summary.lines():
            log.info("%s", line)
        log.info("Parameters: %s.", f"{run.graph.parameter_count:,}")
        _require_same_code(run)
        trainer = Trainer(run)
        if hosts.is_first() and not trainer.finished():
            origin = {"command": shlex.join(command or sys.argv), "commit": code_commit()}
            workdir.note_command({"step": trainer.history.step, **origin})
        stopped_by = trainer.train(profile)
        if is_trial:
            dev = {row["step"]: row for row in read_metrics(workdir) if row["split"] == "dev"}
            return dev[trainer.history.ranked_steps()[0]] | {"stopped_by": stopped_by}
        results = hosts.gather(workdir.read_results() if workdir.report.exists() else {})[0]
        wanted = {
            "step": trainer.history.step,
            "search": run.config.search.to_dict(),
            "test_items": run.config.train.test_items,
            "code": code_hash(),
        }
        if any(results.get(k) != v for k, v in wanted.items()):
            results = _finish(run, trainer, wanted | {"stopped_by": stopped_by})
    log.info("Report: %s", workdir.report)
    return results


def _require_same_code(run: Run) -> None:
    config, workdir = run.config, run.workdir
    now = hosts.together(lambda: probe(config))
    if workdir.steps() and not computes_the_same(workdir, config, now):
        raise UserError(
            f"{workdir} was trained with code that computes something else: attnlab, or a module "
            f"that a plugin imports, has changed since. Restore it to resume, or choose another "
            f"--workdir."
        )
    if hosts.is_first() and not (workdir.steps() and workdir.manifest().get("probe")):
        workdir.update_manifest(probe=now)


def _finish(run: Run, trainer: Trainer, facts: dict[str, Any]) -> dict[str, Any]:
    config, workdir, model = run.config, run.workdir, trainer.model
    (best_step,), params = hosts.together(lambda: load_params(workdir, run.graph.shapes))
    hosts.require_same(best_step, f"Not every host can read the best step in {workdir}.")
    model.engine.use([params])
    split, limit = "test", config.train.test_items
    if split not in run.data.splits or limit == 0:
        split, limit = "dev", limit or config.train.dev_items
        log.info("No test set is scored, so the final scores are on dev, which chose the model.")
    options = search_options(config.search)
    examples = examples_of(run.data.splits[split], config.data.lexicon, limit)
    is_long = trainer.history.seconds > _LONG_RUN
    if is_long and jax.config.values["jax_compilation_cache_dir"] and not model.running_text:
        # The first `translate` of a short line then finds its programs in the compilation cache.
        model.engine.search([[END]], options)
    model.engine.precision = "highest"  # as in `attnlab evaluate`
    log.info("Scoring step %d on %s items of %s.", best_step, f"{len(examples):,}", split)
    evaluation = evaluate(model, examples, options, verbose=True)
    results = {
        "split": split,
        **evaluation.metrics,
        **facts,
        "metric": config.train.metric,
        "best_step": best_step,
        "parameters": run.graph.parameter_count,
        "training_seconds": round(trainer.history.seconds, 1),
        "device_count": trainer.mesh.size,
        "devices": describe(trainer.mesh),
        "precision": config.train.precision,
    }

    def write() -> None:
        for last in workdir.commands()[-1:]:
            results.update(command=last["command"], commit=last["commit"])
        records = evaluation.records(config.train.metric)
        write_atomically(workdir.outputs, "".join(json_line(one) + "\n" for one in records))
        write_report(workdir, model, options, results, evaluation)
        workdir.write_results(results)  # last: it marks the report as current

    hosts.on_first(write)
    return hosts.gather(results)[0]


def code_commit() -> str | None:
    """Of the checkout that attnlab runs from, with "-dirty" if it has changes. Else None."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return (
            subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
        )
    except OSError:  # git is not installed
        return None


@functools.cache
def code_hash() -> str:
    """Of the source that scores a trained model. After a change, a finished run is scored anew."""
    root, digest = Path(__file__).resolve().parents[1], hashlib.sha256()
    for package in _SCORING:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
