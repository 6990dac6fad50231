"""A conversion from start to end. Each step leaves its result on disk, so that it can resume."""

import json
import logging
from collections.abc import Callable, Sequence

from ml_collections import ConfigDict

from attnlab.config.layers import override
from attnlab.conversion import controls
from attnlab.conversion.layers import LayerFit, layer_fits
from attnlab.conversion.measures import (
    NEEDLE_SHARES,
    NEEDLES,
    Yardstick,
    first_examples,
    held_out_tokens,
    whole_windows,
)
from attnlab.conversion.plan import Plan, layer_path
from attnlab.conversion.report import Results, write_page
from attnlab.errors import UserError
from attnlab.runs.checkpoints import save_model
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime.progress import duration
from attnlab.runtime.storage import remove_folder, write_atomically
from attnlab.trained.loading import load_trained
from attnlab.trained.model import TrainedModel
from attnlab.training.distillation import stored_graph
from attnlab.training.run import training
from attnlab.training.setup import Run, set_up

log = logging.getLogger(__name__)

_CHOOSING_TOKENS = 2048
_FEWEST_WINDOWS, _FEWEST_HELD_OUT = 2, 32  # to train on, and tokens in each of dev and test


class Conversion:
    """Works in the folder `conversion` of the output, which becomes a workdir at the end."""

    def __init__(self, plan: Plan, output: Workdir) -> None:
        self._plan, self._output = plan, output
        folder = output.path / "conversion"
        self._identity_file, self._fits_file = folder / "asked.json", folder / "layers.json"
        self._results_file = folder / "results.json"
        self._stages = Workdir(folder / "layers"), Workdir(folder / "logits")

    def run(self) -> Results:
        """Does the steps that are not done yet."""
        self._output.require_ours_or_free()
        with self._output.locked():
            self._begin()
            if not self._results_file.exists():
                fits = self._fit_every_layer()
                layers = self._plan.chosen_layers({fit["layer"]: fit["kl"] for fit in fits})
                if not self._output.steps():
                    self._train_together(layers)
                results = self._compare(layers, fits)
                write_page(results, self._output.report)
                write_atomically(self._results_file, json.dumps(results, indent=2))
            for stage in self._stages:  # each keeps its config and its learning curves
                remove_folder(stage.checkpoints)
                remove_folder(stage.prepared)
        return json.loads(self._results_file.read_bytes())

    def _begin(self) -> None:
        """Refuses another model's folder and a text that is too short, before any training."""
        has_begun = self._output.steps() or self._stages[0].steps()
        if has_begun and not self._identity_file.exists():
            raise UserError(f"{self._output} already holds a model. Choose another --output.")
        identity = self._plan.identity()
        if has_begun:
            stored = json.loads(self._identity_file.read_bytes())
            if differing := [flag for flag in identity if identity[flag] != stored.get(flag)]:
                raise UserError(
                    f"{self._output} already holds a model, from a conversion that differs in "
                    f"{', '.join(differing)}. Repeat its command, or choose another --output."
                )
            return
        with set_up(self._plan.first_stage(), self._stages[0]) as run:
            _require_enough_text(run)
        for stale in (self._fits_file, self._results_file):  # their checkpoints were deleted
            stale.unlink(missing_ok=True)
        write_atomically(self._identity_file, json.dumps(identity, indent=2))

    def _fit_every_layer(self) -> list[LayerFit]:
        if not self._fits_file.exists():
            plan, stage = self._plan, self._stages[0]
            log.info("Step 1 of 4: fitting %s to %d layers.", plan.mixer, len(plan.candidates))
            self._train(plan.first_stage(), stage, _once(self._log_time_left))
            log.info("Step 2 of 4: measuring what each layer loses.")
            fitted = self._load(stage)
            dev = first_examples(fitted.kind, stage.read_split("dev"), _CHOOSING_TOKENS)
            windows = whole_windows(fitted.kind, dev)
            fits = layer_fits(fitted, self._load_parent(), plan.candidates, windows)
            write_atomically(self._fits_file, json.dumps(fits, indent=2))
        return json.loads(self._fits_file.read_bytes())

    def _train_together(self, layers: Sequence[int]) -> None:
        log.info(
            "Step 3 of 4: training layers %s on the parent's logits.", ",".join(map(str, layers))
        )
        fitted, stage = self._stages
        self._train(self._plan.second_stage(fitted, layers), stage)
        model = self._load(stage)
        config = override(model.config, {"train.init_from": str(self._plan.parent)})
        splits = {name: stage.read_split(name) for name in ("dev", "test")}
        save_model(self._output, config, model.vocabulary, model.params, model.plugins, splits)

    def _compare(self, layers: list[int], fits: list[LayerFit]) -> Results:
        log.info("Step 4 of 4: measuring the parent, the converted model and two controls.")
        plan, parent, converted = self._plan, self._load_parent(), self._load(self._output)
        examples = first_examples(
            parent.kind, self._output.read_split("test"), held_out_tokens(plan.tokens)
        )
        yardstick = Yardstick(parent, examples)
        of_parent, of_converted = yardstick.measure(parent), yardstick.measure(converted)
        del converted  # a model's weights take much memory
        of_removed = yardstick.measure(controls.without_mixers(parent, plan, layers))
        windowed, size = controls.with_windows(parent, plan, layers, of_converted["state_bytes"])
        return Results(
            parent_name=str(plan.parent),
            mixer=plan.mixer,
            layers=layers,
            layer_count=len(plan.parents_mixers),
            fits=fits,
            text=plan.text,
            context=plan.window,
            training_tokens=sum(map(_tokens_trained, self._stages)),
            test_tokens=sum(window.length for window in parent.kind.training_requests(examples)),
            window_size=size,
            parent=of_parent,
            removed=of_removed,
            window=yardstick.measure(windowed) if size else of_parent,
            converted=of_converted,
        )

    def _train(
        self, config: ConfigDict, stage: Workdir, on_status: Callable[[str], None] | None = None
    ) -> None:
        with training(config, stage, on_status=on_status) as trained:
            if trained.facts["stopped_by"] == "train.max_minutes":
                raise UserError(
                    "The conversion reached train.max_minutes. The same command goes on."
                )

    def _load(self, workdir: Workdir) -> TrainedModel:
        # The plan has run the same plugins, which the user has named or trusts.
        return load_trained([workdir], trust_code=True).without_warnings()

    def _load_parent(self) -> TrainedModel:
        """Loads the parent, set to read the text as the converted model does."""
        data = self._stages[0].stored_config()["data"]
        reading = {f"data.{key}": data[key] for key in ("window", "paragraphs")}
        parent = load_trained([self._plan.parent], trust_code=True, overrides=reading)
        return parent.without_warnings()

    def _log_time_left(self) -> None:
        """Estimates the whole conversion's time from the first stage's speed, by counting FLOPs.

        A token costs 2 FLOPs for each parameter in a forward pass, and as much again for the
        gradient by each layer's input, and for the gradient by each trained parameter.
        """
        plan, stage = self._plan, self._stages[0]
        last = [row for row in read_metrics(stage) if row["split"] == "train"][-1]
        first, second = plan.first_stage().train, plan.second_stage(stage, plan.candidates).train
        graph = stored_graph(stage, plan.parent_config, stage.read_vocabulary().sizes)
        mixers = graph.count_parameters(graph.mixer_parameters(map(layer_path, plan.candidates)))
        whole = graph.parameter_count
        body = whole - graph.shapes["target_table"].size
        first_flops = 2 * body + 6 * mixers
        # Four models read the test text in overlapping windows, and three also beside the parent.
        measured = (
            14 * held_out_tokens(plan.tokens) + 4 * NEEDLES * sum(NEEDLE_SHARES) * plan.window
        )
        flops = (
            (first.steps - last["step"]) * first.batch_tokens * first_flops
            + len(plan.candidates) * _CHOOSING_TOKENS * 2 * whole
            + second.steps * second.batch_tokens * (6 * whole + mixers)
            + measured * 2 * whole
        )
        seconds = flops / first_flops / last["target_tokens_per_second"]
        log.info("The whole conversion needs about %s more.", duration(seconds))


def _once(action: Callable[[], None]) -> Callable[[str], None]:
    """Makes a listener to a run's progress that acts at the first line."""
    waiting = [action]
    return lambda status: waiting.pop()() if waiting else None


def _require_enough_text(run: Run) -> None:
    window, trained = run.config.data.window, len(run.data.target.tokens)
    held_out = min(
        sum(len(run.kind.input_ids(row.target)) for row in rows[:_FEWEST_HELD_OUT])
        for rows in run.data.splits.values()
    )
    if trained < _FEWEST_WINDOWS * window or held_out < _FEWEST_HELD_OUT:
        raise UserError(
            f"{run.config.data.train} is too short: it leaves {trained:,} tokens to train on, and "
            f"{held_out:,} in a held-out part. A conversion needs {_FEWEST_WINDOWS * window:,} and "
            f"{_FEWEST_HELD_OUT}. Give a longer --text, such as a book."
        )


def _tokens_trained(stage: Workdir) -> int:
    return sum(row["target_tokens"] for row in read_metrics(stage) if row["split"] == "train")
