"""A whole run: set up, train, score the best checkpoint, and write the report."""

import functools
import hashlib
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from attnlab.errors import UserError
from attnlab.evaluation.evaluate import evaluate, examples_of
from attnlab.runs.checkpoints import load_params
from attnlab.runs.config import load_config
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir, json_line
from attnlab.runtime import hosts
from attnlab.runtime.devices import describe, memory_errors, warn_of_unused_gpu
from attnlab.runtime.storage import write_atomically
from attnlab.search.options import search_options
from attnlab.training.loop import Trainer
from attnlab.training.optimizer import frozen_names
from attnlab.training.probe import computes_the_same, probe
from attnlab.training.setup import Run, set_up

log = logging.getLogger(__name__)

_SCORING = "evaluation", "inference", "search"  # after a change there, a run is scored anew
_LONG_RUN = 60  # seconds
TO_SAVE_MEMORY = (
    "Raise train.microbatches, or set model.remat=True, train.dtype=bfloat16 or, on several "
    "devices, train.shard_state=True: a run resumes with any of these. For a new run, lower "
    "train.batch_tokens, data.max_length or the model's size."
)


def train(
    config: ConfigDict | str | os.PathLike[str], workdir: str | os.PathLike[str]
) -> dict[str, Any]:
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
    only_trains: bool = False,
) -> dict[str, Any]:
    """As `train`. `command` is recorded; by default the process's.

    With `only_trains`, as in a study, there is no test score and no report. The result then has the
    best scores on dev under "dev".
    """
    with hosts.contact_errors(), memory_errors(TO_SAVE_MEMORY), set_up(config, workdir) as run:
        warn_of_unused_gpu()
        for line in run.data.summary.lines():
            log.info("%s", line)
        count, shapes = run.graph.parameter_count, run.graph.shapes
        frozen = run.graph.count_parameters(frozen_names(run.config.train.freeze, shapes))
        trainable = f", of which {count - frozen:,} are trainable" * bool(
            frozen or run.config.train.init_from
        )
        log.info("Parameters: %s%s.", f"{count:,}", trainable)
        _require_same_code(run)
        trainer = Trainer(run)
        if hosts.is_first() and not trainer.finished():
            origin = {"command": shlex.join(command or sys.argv), "commit": code_commit()}
            workdir.note_command({"step": trainer.history.step, **origin})
        stopped_by = trainer.train(profile)
        facts = {
            "step": trainer.history.step,
            "stopped_by": stopped_by,
            "metric": run.config.train.metric,
            "best_step": trainer.history.ranked_steps()[0],
            "parameters": run.graph.parameter_count,
            "training_seconds": round(trainer.history.seconds, 1),
            "device_count": trainer.mesh.size,
            "devices": describe(trainer.mesh),
            "precision": run.config.train.precision,
        }
        logged = hosts.gather(_logged_scores(workdir, facts["best_step"]))[0]
        if only_trains:
            return facts | {"dev": logged["dev"]}
        if logged.keys() == {"dev", "parent"}:
            metric = run.config.train.metric
            facts |= {
                "parent_on_dev": logged["parent"][metric],
                "best_on_dev": logged["dev"][metric],
            }
        results = hosts.gather(workdir.read_results() if workdir.report.exists() else {})[0]
        wanted = {
            "step": trainer.history.step,
            "search": run.config.search.to_dict(),
            "test_items": run.config.train.test_items,
            "code": code_hash(*_SCORING),
        }
        if any(results.get(k) != v for k, v in wanted.items()):
            results = _finish(run, trainer, facts | wanted)
    log.info("Report: %s", workdir.report)
    return results


def _logged_scores(workdir: Workdir, best_step: int) -> dict[str, dict[str, float]]:
    """The scores on dev of the best step, under "dev", and of the parent, under "parent"."""
    wanted = ("dev", best_step), ("parent", 0)
    rows = read_metrics(workdir) if hosts.is_first() else []
    return {row["split"]: row for row in rows if (row["split"], row["step"]) in wanted}


def _require_same_code(run: Run) -> None:
    config, workdir = run.config, run.workdir
    now = hosts.together(lambda: probe(config))
    if workdir.steps() and not computes_the_same(workdir, config, now):
        raise UserError(
            f"{workdir} was trained with code that computes something else: attnlab, or a module "
            f"that a plugin imports, has changed since. Restore it to resume, or choose another "
            f"--workdir."
        )
    # An earlier format's probe, a list, tells less about the optimizer, and is replaced.
    is_stored = workdir.steps() and isinstance(workdir.manifest().get("probe"), dict)
    if hosts.is_first() and not is_stored:
        workdir.update_manifest(probe=now)


def _finish(run: Run, trainer: Trainer, facts: dict[str, Any]) -> dict[str, Any]:
    config, workdir, model = run.config, run.workdir, trainer.model
    (best_step,), params = hosts.together(lambda: load_params(workdir, run.graph.shapes))
    hosts.require_same(best_step, f"Not every host can read the best step in {workdir}.")
    model.compiled.use([params])
    split, limit = "test", config.train.test_items
    if split not in run.data.splits or limit == 0:
        split, limit = "dev", limit or config.train.dev_items
        log.info("No test set is scored, so the final scores are on dev, which chose the model.")
    options = search_options(config.search)
    examples = examples_of(run.data.splits[split], config.data, limit)
    is_long = trainer.history.seconds > _LONG_RUN
    if is_long and jax.config.values["jax_compilation_cache_dir"] and not model.requests.is_text:
        # The first `translate` of a short line then finds its programs in the compilation cache.
        model.compiled.once = False
        model.search_ids(["a"], options)
    model.compiled.precision = "highest"  # as in `attnlab evaluate`
    log.info("Scoring step %d on %s items of %s.", best_step, f"{len(examples):,}", split)
    evaluation = evaluate(model, examples, options, verbose=True)
    results = {"split": split, **evaluation.metrics, **facts, "best_step": best_step}

    def write() -> None:
        from attnlab.reports.report import write_report  # Matplotlib, which a study's runs spare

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
def code_hash(*packages: str) -> str:
    """Of attnlab's source in these folders."""
    root, digest = Path(__file__).resolve().parents[1], hashlib.sha256()
    for package in packages:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
