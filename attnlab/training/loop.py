"""The training loop: steps, dev scores, checkpoints, and when to stop."""

import collections
import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from types import FrameType

import jax
import numpy as np
from ml_collections import ConfigDict

from attnlab.attention.core import paths_taken
from attnlab.batch import Batch
from attnlab.config.layers import Origin, origins
from attnlab.data.batching import Batcher, BatchLayout, Cursor, prefetch
from attnlab.errors import Diverged, Interrupted, UserError
from attnlab.evaluation.evaluate import Evaluation, evaluate
from attnlab.evaluation.metrics import DISTILLATION_LOSSES, METRICS, format_score
from attnlab.inference.compiled import Compiled
from attnlab.models.graph import Params
from attnlab.runs import checkpoints
from attnlab.runs.checkpoints import DevScore
from attnlab.runs.metrics_log import MetricsLog, NoLog
from attnlab.runtime import hosts
from attnlab.runtime.devices import describe, fetch
from attnlab.runtime.process import release_freed_memory
from attnlab.runtime.profiling import StepTracer
from attnlab.runtime.progress import Progress, duration
from attnlab.search.options import search_options
from attnlab.trained.model import TrainedModel
from attnlab.training.auxiliary_losses import auxiliary_losses, has_auxiliary_losses
from attnlab.training.curriculum import Curriculum
from attnlab.training.distillation import dev_requests
from attnlab.training.optimizer import make_schedule
from attnlab.training.parent import parent_if_changed
from attnlab.training.setup import Run
from attnlab.training.state import fetch_carry, first_state, place_teacher
from attnlab.training.step import StepMetrics
from attnlab.training.stopping import (
    SOLVED,
    cooling_factor,
    cost_of,
    has_stalled,
    is_progress,
    last_step,
    stop_reason,
)

log = logging.getLogger(__name__)

# The host runs this many steps ahead. The device then always has work queued, and a request to
# stop is not stuck behind a long queue.
_AHEAD = 2


class Meter:
    """Measures the mean loss and the speed since the last `read`."""

    def __init__(self) -> None:
        self._pending: collections.deque[StepMetrics] = collections.deque()
        self._reset()

    def _reset(self) -> None:
        self._losses: dict[str, float] = collections.defaultdict(float)
        self._weight = self._gradient_norm = 0.0
        self._steps = self._tokens = self._untimed_steps = self._untimed_tokens = 0
        self._started, self._untimed_seconds = time.perf_counter(), 0.0

    def add(self, metrics: StepMetrics) -> None:
        self._pending.append(metrics)
        self._collect(pending=_AHEAD)

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Leaves the time inside out of the speed, along with any step that is taken there."""
        self._collect()
        started, steps, tokens = time.perf_counter(), self._steps, self._tokens
        release_freed_memory()  # such work has buffers of other sizes than the steps around it
        yield
        self._collect()
        release_freed_memory()
        self._untimed_seconds += time.perf_counter() - started
        self._untimed_steps += self._steps - steps
        self._untimed_tokens += self._tokens - tokens

    def read(self) -> dict[str, float]:
        """Waits for the steps under way. If every step was untimed, the speed counts them all."""
        self._collect()
        steps, tokens = self._steps, self._tokens
        seconds = time.perf_counter() - self._started
        if steps > self._untimed_steps:
            steps, tokens = steps - self._untimed_steps, tokens - self._untimed_tokens
            seconds -= self._untimed_seconds
        values = {
            **{name: total / max(self._weight, 1) for name, total in self._losses.items()},
            "gradient_norm": self._gradient_norm / self._steps,
            "target_tokens_per_second": tokens / seconds,
            "steps_per_second": steps / seconds,
            "target_tokens": self._tokens,
        }
        self._reset()
        return values

    def _collect(self, pending: int = 0) -> None:
        while len(self._pending) > pending:
            metrics = jax.device_get(self._pending.popleft())
            self._losses["loss"] += float(metrics.loss)
            for name, term in metrics.terms.items():
                self._losses[f"{name}_loss"] += float(term)
            self._weight += float(metrics.weight)
            self._gradient_norm += float(metrics.gradient_norm)
            self._tokens += int(metrics.tokens)
            self._steps += 1


def batch_layout(config: ConfigDict, devices: int) -> BatchLayout:
    return BatchLayout(
        batch_tokens=config.train.batch_tokens,
        seed=config.seed,
        row_multiple=devices * config.train.microbatches,
        host=hosts.index(),
        hosts=hosts.count(),
    )


def _steps_for_a_curve(config: ConfigDict) -> list[int]:
    """Picks steps for further dev scores, in a run so short that it would have only one."""
    train = config.train
    is_chosen = origins(config)["train.eval_every"] == Origin.USER
    if is_chosen or train.init_from or train.steps > train.eval_every:
        return []
    return [quarters * train.steps // 4 for quarters in (1, 2, 3)]


class Trainer:
    def __init__(self, run: Run) -> None:
        self._run, self._train = run, run.config.train
        self._meter = Meter()
        self._compiled_shapes: set[object] = set()
        self.mesh = run.programs.mesh
        self.history, self._state = first_state(run, self.mesh)
        if self._train.steps > self.history.planned_steps:
            self.history.stale_evaluations = self.history.cooling_since = 0
        self.history.planned_steps = self._train.steps
        self._step, self._peak_rate = run.programs.train_step(run.config), self._train.learning_rate
        self._has_saved_frozen = bool(self.history.frozen_checksum)
        self._distillation, self._teachers_own = run.programs.distillation, Params()
        if self._distillation:
            weights, self._teachers_own = place_teacher(run, self._state, self.mesh)
            self._step = dataclasses.replace(self._step, teacher=weights)
        self._dev = run.kind.examples(
            run.data.splits["dev"], run.config.data, self._train.dev_items
        )
        self._has_auxiliary_losses = has_auxiliary_losses(run.graph)
        self._batcher = run.kind.batcher(run.data, batch_layout(run.config, self.mesh.size))
        self._curriculum = None
        if self._train.curriculum and isinstance(self._batcher, Batcher):
            self._curriculum = Curriculum(run.data.source.lengths - 1, self._train.curriculum)

    def finished(self) -> str | None:
        """Names the setting that has ended the run for good, if one has."""
        return stop_reason(self._train, self.history)

    def train(
        self, profile: str | None = None, on_status: Callable[[str], None] | None = None
    ) -> str:
        """Trains until a setting stops it, and returns that setting's name.

        `profile` is a folder for a trace of a few steps. `on_status` gets each line of progress.
        """
        if reason := self.finished():
            remedy = "Change it" if reason == SOLVED else "Raise train.steps"
            log.info("This run has reached %s. %s to go on.", reason, remedy)
            return reason
        train, history, workdir = self._train, self.history, self._run.workdir
        log.info("Batches: %s.", self._batcher.describe(history.epoch))
        log.info("Training on %s. Each new shape is compiled first.", describe(self.mesh))
        batches = self._batches()
        is_new = not workdir.steps()
        # Only host 0 knows which settings the user gave, and all must evaluate at the same steps.
        steps_for_a_curve = hosts.gather(_steps_for_a_curve(self._run.config))[0]
        if history.step:
            log.info("Resuming from step %d.", history.step)
        started = last_save = time.monotonic()
        earlier_seconds, saved_step = history.seconds, history.step
        self._meter, all_hosts, quiet = Meter(), hosts.AsyncAllReduce(), not hosts.is_first()

        with (
            contextlib.closing(batches),
            contextlib.closing(NoLog() if quiet else MetricsLog(workdir, history.step)) as metrics,
            Progress("step", train.steps, history.step, has_status=True, hidden=quiet) as bar,
            deferred_interrupts() as signals,
            StepTracer(profile, history.step, train.steps) as tracer,
        ):
            if train.init_from and hosts.gather(is_new)[0]:  # step 0 may stay the best
                with self._meter.untimed():
                    self._evaluate_parent_and_step_0(metrics)
                    self._save(metrics)
            while not reason:
                tracer.before(history.step, self._state)
                self._take_step(next(batches))
                bar.update()

                # Signals and clocks differ from host to host, and all must act at the same step.
                step, now = history.step, time.monotonic()
                signal, out_of_time, overdue_at = all_hosts.max(
                    [
                        max(signals, default=0),
                        0 < 60 * train.max_minutes <= now - started,
                        (0 < 60 * train.checkpoint_minutes <= now - last_save) * step,
                    ]
                )
                on_schedule = step % train.eval_every == 0
                is_last = out_of_time or step == last_step(train, history)
                evaluates = on_schedule or is_last or step in steps_for_a_curve
                saves = step % train.checkpoint_every == 0 or overdue_at > saved_step or signal
                if evaluates or saves or step % train.log_every == 0:
                    bar.status(status := self._log_training(metrics))
                    if on_status:
                        on_status(f"step {step}/{train.steps}  {status}")
                if not (evaluates or saves):
                    continue
                with self._meter.untimed():
                    if evaluates:
                        self._evaluate(metrics, on_schedule)
                    reason = self.finished() or ("train.max_minutes" if out_of_time else None)
                    signal = max(hosts.gather(max(signals, default=0)))
                    is_kept = step in history.ranked_steps()[: train.keep_best]
                    if saves or reason or signal or is_kept:
                        history.seconds = earlier_seconds + time.monotonic() - started
                        self._save(metrics)
                        last_save, saved_step = time.monotonic(), step
                if reason:  # else a signal that came while saving waits for the next step
                    signal = max(hosts.gather(max(signals, default=0)))
                if signal:
                    raise Interrupted(f"Saved step {step}. The same command resumes.", signal)
        log.info("Reached %s at step %d, after %s.", reason, step, duration(history.seconds))
        return reason

    def _batches(self) -> Generator[Batch, None, None]:
        """Yields the batches, and notes their place. Each level of a curriculum has its own."""
        history, batcher = self.history, self._batcher
        while True:
            level = history.level
            if self._curriculum and isinstance(batcher, Batcher):
                batcher.limit_sources(longest := self._curriculum.longest[level])
                log.info("Curriculum: sources of up to %d tokens.", longest)
            cursor = Cursor(history.epoch, history.batch)
            with contextlib.closing(prefetch(batcher.batches(cursor))) as batches:
                while history.level == level:
                    batch, (history.epoch, history.batch) = next(batches)
                    yield batch

    def _take_step(self, batch: Batch) -> None:
        shape = tuple(array.shape for array in jax.tree.leaves(batch))
        step = self._step
        if self.history.cooling_since:
            self._peak_rate = self._train.learning_rate * cooling_factor(self._train, self.history)
            step = dataclasses.replace(step, learning_rate=self._peak_rate)
        if shape in self._compiled_shapes:
            self._state, metrics = step(self._state, batch)
            self._meter.add(metrics)
        else:
            with self._meter.untimed(), paths_taken() as paths:
                self._state, metrics = step(self._state, batch)
                self._meter.add(metrics)
            if not self._compiled_shapes:
                taken = self._run.programs.attention_paths  # a shared step is not traced again
                taken.update(paths)
                log.info("Attention path: %s.", "; ".join(sorted(taken)) or "plain")
                if hosts.is_first():
                    self._run.workdir.update_manifest(attention_paths=sorted(taken))
            self._compiled_shapes.add(shape)
        self.history.step += 1

    def _log_training(self, metrics: MetricsLog) -> str:
        """Writes a row of training metrics, and returns a line that sums it up."""
        step, values = self.history.step, self._meter.read()
        self._require_finite(values["loss"] + values["gradient_norm"])
        if self._distillation:  # "loss" always means the cross-entropy
            values = {self._distillation.loss_name: values.pop("loss"), **values}
        left = (self._train.steps - step) / values["steps_per_second"]
        values["learning_rate"] = float(make_schedule(self._train, self._peak_rate)(step - 1))
        metrics.write("train", step, values | {"epoch": self.history.epoch + 1})
        speed = values["target_tokens_per_second"]
        losses = ", ".join(f"{name} {x:.3f}" for name, x in values.items() if _is_loss(name))
        return f"{losses}, {speed:,.0f} tokens/s, {duration(left)} left"

    def _evaluate_parent_and_step_0(self, metrics: MetricsLog) -> None:
        if self._train.teacher not in ("", self._train.init_from):  # the parent is an earlier stage
            self._evaluate(metrics, on_schedule=False)
            return
        parent = hosts.together(lambda: parent_if_changed(self._run))
        if parent is None:
            log.info("Step 0 is the parent.")
            metrics.write("parent", 0, self._evaluate(metrics, on_schedule=False))
            return
        try:
            scores = _numbers(evaluate(parent, self._dev, search_options()))
        except UserError as error:  # the dev set is too long for its positions, for example
            log.warning("The parent cannot be scored on this dev set. %s", error)
        else:
            metrics.write("parent", 0, scores)
            log.info("parent  %s", self._describe(scores))
        del parent  # frees the devices of its weights
        log.info("Step 0 has the parent's weights under your model settings, before any training.")
        self._evaluate(metrics, on_schedule=False)

    def _describe(self, scores: dict[str, float]) -> str:
        metric = self._train.metric
        losses = {name: x for name, x in scores.items() if _is_loss(name) and name != metric}
        shown = ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
        return f"dev {shown}, {metric} {format_score(metric, scores[metric])}"

    def _evaluate(self, metrics: MetricsLog, on_schedule: bool) -> dict[str, float]:
        """Scores the dev set. An unscheduled score neither uses patience nor restores it."""
        history, metric = self.history, self._train.metric
        model = TrainedModel(
            self._run.kind, Compiled([self._run.graph], [fetch(self._state.params)])
        )
        evaluation = evaluate(model, self._dev, search_options())
        if metric not in (scores := _numbers(evaluation)):
            raise UserError(
                f"The dev set has nothing to score by {metric}. Choose another train.metric."
            )
        if self._has_auxiliary_losses:
            scores |= auxiliary_losses(model, self._dev)
        cost = cost_of(metric, scores[metric])
        if distillation := self._distillation:
            teacher = model.compiled.with_relative(distillation.teacher, fetch(self._teachers_own))
            both = model.compiled.with_second(teacher)
            requests = dev_requests(model.kind, self._dev)
            cost = float(distillation.mean_losses(both, requests, model.kind).mean())
            scores[distillation.loss_name] = cost
            self._require_finite(cost)
        self._require_finite(scores["loss"])
        metrics.write("dev", history.step, scores)
        row = DevScore(step=history.step, cost=cost, perplexity=scores["perplexity"])
        history.evaluations.append(row if on_schedule else {**row, "extra": True})
        is_best = history.ranked_steps()[0] == history.step
        if on_schedule:
            improved = is_progress(self._train, history)
            if self._curriculum:
                level = self._curriculum.level_after(history.level, evaluation.items)
                if level > history.level:
                    history.level, history.epoch, history.batch = level, history.epoch + 1, 0
                    improved = True
            history.stale_evaluations = 0 if improved else history.stale_evaluations + 1
            if self._train.cooldown_steps and has_stalled(self._train, history):
                history.cooling_since = history.cooling_since or history.step
        log.info(
            "step %d  %s%s", history.step, self._describe(scores), " (best)" if is_best else ""
        )
        return scores

    def _save(self, metrics: MetricsLog) -> None:
        """All hosts bring their parts together, and wait until the first has written them."""
        params, frozen_names = self._state.params, self._run.programs.frozen
        trained = {name: array for name, array in params.items() if name not in frozen_names}
        arrays = fetch({"params": trained, "optimizer": self._state.optimizer})
        frozen = {} if self._has_saved_frozen else fetch({x: params[x] for x in frozen_names})
        if self._state.carry:
            arrays["carry"] = fetch_carry(self._state.carry, self._run, self.mesh)
        for array in jax.tree.leaves(arrays):
            self._require_finite(array)

        def write() -> None:
            workdir, train = self._run.workdir, self._train
            metrics.upload()
            checkpoints.save(workdir, self.history, arrays, frozen)
            checkpoints.prune(workdir, self.history, train.keep, train.keep_best)

        hosts.on_first(write, slow=True)
        self._has_saved_frozen = True

    def _require_finite(self, value: float | np.ndarray) -> None:
        if not np.isfinite(value).all():
            raise Diverged(
                f"Training diverged by step {self.history.step}: the loss or the weights are not "
                f"finite. Earlier checkpoints are intact. Start a run in another --workdir with a "
                f"lower train.learning_rate; train.init_from can give it this one's best weights."
            )


def _is_loss(name: str) -> bool:
    return name.endswith("loss") or name in DISTILLATION_LOSSES


def _numbers(evaluation: Evaluation) -> dict[str, float]:
    scores = evaluation.metrics
    return {name: scores[name] for name in ("loss", *METRICS.names()) if name in scores}


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM in a list, so that training can save before it stops.

    A second Ctrl-C interrupts at once. A second SIGTERM does not, since schedulers and wrappers
    often pass one on twice.
    """
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def request(number: int, frame: FrameType | None) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, previous[signal.SIGINT])

    for number in numbers:
        signal.signal(number, request)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
