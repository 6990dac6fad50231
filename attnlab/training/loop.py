"""The training loop: steps, dev scores, checkpoints, and when to stop."""

import contextlib
import logging
import time
from typing import Any

import jax
import numpy as np

from attnlab.data.batcher import Batcher, Cursor
from attnlab.data.batches import Batch
from attnlab.data.prefetch import prefetch
from attnlab.devices import describe, make_mesh, replicate
from attnlab.errors import Interrupted, UserError
from attnlab.evaluation.evaluate import evaluate
from attnlab.evaluation.metrics import HIGHER_IS_BETTER, LABELS
from attnlab.inference.engine import Engine
from attnlab.inference.translator import Translator
from attnlab.progress import Progress, duration
from attnlab.runs import checkpoints
from attnlab.runs.history import History
from attnlab.runs.metrics_log import MetricsLog
from attnlab.runs.workdir import Workdir
from attnlab.search.options import search_options
from attnlab.training.interrupts import deferred_interrupts
from attnlab.training.meter import Meter
from attnlab.training.optimizer import make_optimizer, make_schedule
from attnlab.training.setup import Run
from attnlab.training.step import TrainState, make_train_step

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, run: Run) -> None:
        self._run, self._train = run, run.config.train
        self._optimizer = make_optimizer(self._train)
        self._meter = Meter()
        self._compiled_shapes: set[Any] = set()
        self.mesh = make_mesh()
        self.history, state = self._first_state()
        if self._train.steps > self.history.planned_steps:
            self.history.stale_evaluations = 0
        self.history.planned_steps = self._train.steps
        self._state = replicate(state, self.mesh)
        self._step = make_train_step(
            run.blueprint,
            self._optimizer,
            self.mesh,
            seed=run.config.seed,
            label_smoothing=self._train.label_smoothing,
            microbatches=self._train.microbatches,
            dtype=self._train.dtype,
            parallelism=self._train.parallelism,
        )
        engine = Engine(
            [run.blueprint],
            [self._state.params],
            length_ratio=run.config.search.length_ratio,
            length_margin=run.config.search.length_margin,
        )
        self.translator = Translator(run.config, run.data.vocabulary, engine)

    def _first_state(self) -> tuple[History, TrainState]:
        run, shapes = self._run, self._run.blueprint.shapes
        if run.workdir.steps():
            wanted = {"params": shapes, "optimizer": jax.eval_shape(self._optimizer.init, shapes)}
            history, arrays = checkpoints.restore(run.workdir, wanted)
            return history, TrainState(jax.numpy.int32(history.step), **arrays)
        if self._train.init_from:
            _, params = checkpoints.load_params(Workdir(self._train.init_from), shapes)
        else:
            params = run.blueprint.initialise(run.config.seed)
        return History(), TrainState(jax.numpy.int32(0), params, self._optimizer.init(params))

    def finished(self) -> str | None:
        """The setting that ends the run for good, if one does."""
        if self.history.step >= self._train.steps:
            return "train.steps"
        if 0 < self._train.patience <= self.history.stale_evaluations:
            return "train.patience"
        return None

    def train(self) -> str:
        """Trains until a setting stops it, and returns that setting's name."""
        if reason := self.finished():
            log.info("This run has reached %s. Raise train.steps to go on.", reason)
            return reason
        train, history, workdir = self._train, self.history, self._run.workdir
        batches = prefetch(self._make_batcher().batches(Cursor(history.epoch, history.batch)))
        if history.step:
            log.info("Resuming from step %d.", history.step)
        started = last_save = time.monotonic()
        earlier_seconds = history.seconds
        self._meter = Meter()

        with (
            contextlib.closing(batches),
            contextlib.closing(MetricsLog(workdir, history.step)) as metrics,
            contextlib.closing(Progress("step", train.steps, history.step, own_status=True)) as bar,
            deferred_interrupts() as signals,
        ):
            while not reason:
                batch, (history.epoch, history.batch) = next(batches)
                self._take_step(batch)
                bar.advance()

                step = history.step
                out_of_time = 0 < 60 * train.max_minutes <= time.monotonic() - started
                on_schedule = step % train.eval_every == 0
                evaluates = on_schedule or out_of_time or step == train.steps
                overdue = 0 < 60 * train.checkpoint_minutes <= time.monotonic() - last_save
                saves = step % train.checkpoint_every == 0 or overdue or bool(signals)
                if evaluates or saves or step % train.log_every == 0:
                    self._log_training(metrics, bar)
                if not (evaluates or saves):
                    continue
                with self._meter.untimed():
                    if evaluates:
                        self._evaluate(metrics, on_schedule)
                    reason = self.finished() or ("train.max_minutes" if out_of_time else None)
                    interrupted = bool(signals)  # one that comes later waits for the next step
                    if (
                        saves
                        or reason
                        or interrupted
                        or step in history.ranked_steps()[: train.keep_best]
                    ):
                        history.seconds = earlier_seconds + time.monotonic() - started
                        metrics.upload()
                        self._save()
                        last_save = time.monotonic()
                if interrupted or (signals and reason):
                    raise Interrupted(f"Saved step {step}. The same command resumes.", signals[0])
        log.info("Reached %s at step %d, after %s.", reason, step, duration(history.seconds))
        return reason

    def _make_batcher(self) -> Batcher:
        run = self._run
        batcher = Batcher(
            run.data.source,
            run.data.target,
            batch_tokens=self._train.batch_tokens,
            packed=run.blueprint.takes_packed_rows,
            seed=run.config.seed,
            row_multiple=self.mesh.size * self._train.microbatches,
        )
        log.info(
            "Batches: %d an epoch, %s, %d shapes; real tokens: %.1f%% source, %.1f%% target.",
            len(batcher.plan(self.history.epoch)),
            "packed" if run.blueprint.takes_packed_rows else "bucketed",
            len(batcher.widths),
            *(100 * share for share in batcher.fill(self.history.epoch)),
        )
        log.info("Training on %s. Each new shape is compiled first.", describe(self.mesh))
        return batcher

    def _take_step(self, batch: Batch) -> None:
        shape = batch.source.tokens.shape, batch.target.tokens.shape
        with contextlib.nullcontext() if shape in self._compiled_shapes else self._meter.untimed():
            self._state, metrics = self._step(self._state, batch)
            self._meter.add(metrics)
        self._compiled_shapes.add(shape)
        self.history.step += 1

    def _log_training(self, metrics: MetricsLog, bar: Progress) -> None:
        step, values = self.history.step, self._meter.read()
        self._require_finite(values["loss"] + values["gradient_norm"])
        left = (self._train.steps - step) / values.pop("steps_per_second")
        values["learning_rate"] = float(make_schedule(self._train)(step - 1))
        metrics.write("train", step, values | {"epoch": self.history.epoch + 1})
        speed = values["target_tokens_per_second"]
        bar.status(f"loss {values['loss']:.3f}, {speed:,.0f} tokens/s, {duration(left)} left")

    def _evaluate(self, metrics: MetricsLog, on_schedule: bool) -> None:
        """An evaluation that the clock caused neither uses up patience nor restores it."""
        history, metric = self.history, self._train.metric
        self.translator.engine.use([self._state.params])
        scores = evaluate(self.translator, self._run.data.splits["dev"], search_options()).metrics
        self._require_finite(scores["loss"])
        metrics.write("dev", history.step, {name: scores[name] for name in ("loss", *LABELS)})
        cost = -scores[metric] if metric in HIGHER_IS_BETTER else scores[metric]
        row = {"step": history.step, "cost": cost, "perplexity": scores["perplexity"]}
        history.evaluations.append(row if on_schedule else row | {"extra": True})
        is_best = history.ranked_steps()[0] == history.step
        if on_schedule:
            improved = history.ranked_steps(extra=False)[0] == history.step
            history.stale_evaluations = 0 if improved else history.stale_evaluations + 1
        log.info(
            "step %d  dev loss %.3f, %s %.2f%s",
            *(history.step, scores["loss"], metric, scores[metric]),
            " (best)" if is_best else "",
        )

    def _save(self) -> None:
        arrays = jax.device_get({"params": self._state.params, "optimizer": self._state.optimizer})
        for array in jax.tree.leaves(arrays):
            self._require_finite(array)
        checkpoints.save(self._run.workdir, self.history, arrays)
        checkpoints.prune(self._run.workdir, self.history, self._train.keep, self._train.keep_best)

    def _require_finite(self, value: float | np.ndarray) -> None:
        if not np.isfinite(value).all():
            raise UserError(
                f"Training diverged by step {self.history.step}: the loss or the weights are not "
                f"finite. Earlier checkpoints are intact. Start a run in another --workdir with a "
                f"lower train.learning_rate; train.init_from can give it this one's best weights."
            )
