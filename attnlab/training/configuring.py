"""Builds the config of a run that is about to train: a new, a fine-tuned or a resumed one."""

import hashlib
import logging
from pathlib import Path

from ml_collections import ConfigDict

from attnlab.attention.multi_head import depends_on_distance_alone
from attnlab.config import inherit
from attnlab.config.layers import Origin, flatten, layer, origins, override, with_origin
from attnlab.config.resolve import names_in
from attnlab.config.settings import corpus_kind
from attnlab.data.pairs import Pair
from attnlab.errors import UserError
from attnlab.evaluation.evaluate import TOO_SHORT_FOR_BLEU, units_of
from attnlab.evaluation.metrics import Bleu, metrics_for
from attnlab.kinds import kind_of
from attnlab.models.build import all_settings, build_graph
from attnlab.models.graph import Params
from attnlab.runs.checkpoints import load_history
from attnlab.runs.config import parts_of, require_effect, resolve, resolve_stored, with_defaults
from attnlab.runs.migrations import earlier_methods, read_config, read_params, with_presets_of
from attnlab.runs.plugins import restore_gallery, run_plugin
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import locate
from attnlab.training.description import RunDescription, require_resumable, require_same_preset
from attnlab.training.distillation import require_suitable_teacher
from attnlab.training.optimizer import CHOICES, make_schedule

log = logging.getLogger(__name__)


def configure(
    config: ConfigDict,
    resumed: Workdir | None = None,
    *,
    needs_corpus: bool = True,
    needs_effect: bool = True,
) -> ConfigDict:
    """Runs the plugins, and resolves the layers. It refuses a key of the user's without effect."""
    config = with_defaults(config)
    # The config of a loaded model may serve as a preset. A new run reads by today's rules.
    if origins(config)["data.legacy_reading"] == Origin.STORED:
        config = override(config, {"data.legacy_reading": False}, Origin.STORED)
    config = with_origin(config, layer(config, Origin.STORED), Origin.PRESET)
    restore_gallery()
    run_plugins(config)
    if resumed:
        config = _resumed(config, resumed)
    elif config.train.init_from:
        config = _fine_tuned(config, Workdir(config.train.init_from))
    else:
        config = resolve(config, CHOICES)
    if needs_effect:
        require_effect(config, CHOICES)
    if config.train.teacher:
        _require_its_plugins(config, Workdir(config.train.teacher))
        require_suitable_teacher(config)
    _warn_of_absolute_positions(config)
    _warn_of_legacy_reading(config)
    _warn_of_earlier_methods(config)
    if config.train.metric not in (offered := metrics_for(corpus_kind(config))):
        raise UserError(
            f"For this kind of corpus, train.metric must be one of {', '.join(offered)}, not "
            f"{config.train.metric}."
        )
    Bleu(units_of(config.data, []))  # it raises now if the language's tokenizer is missing
    if needs_corpus and not config.data.train:
        example = kind_of(config).example_corpus
        raise UserError(f"This config needs your corpus. Add --config.data.train={example}.")
    return config


def run_plugins(config: ConfigDict) -> list[Path]:
    names = config.plugins if isinstance(config.plugins, list | tuple) else [config.plugins]
    plugins = [locate(str(name)) for name in names]
    if plugins:
        config.plugins = tuple(map(str, plugins))
    for plugin in plugins:
        run_plugin(plugin)
    return plugins


def with_useful_metric(config: ConfigDict, dev: list[Pair]) -> ConfigDict:
    """Replaces BLEU with chrF if the references are too short for BLEU."""
    references = [pair.target for pair in dev]
    if config.train.metric != "bleu" or Bleu(units_of(config.data, references)).suits(references):
        return config
    if origins(config)["train.metric"] == Origin.USER:
        raise UserError(f"{TOO_SHORT_FOR_BLEU} Choose another train.metric, such as chrf.")
    log.warning("%s chrF chooses the best checkpoint instead.", TOO_SHORT_FOR_BLEU)
    return override(config, {"train.metric": "chrf"}, Origin.STORED)


def _warn_of_absolute_positions(config: ConfigDict) -> None:
    model = config.model
    if model.transformer.positions == "rotary" and model.attention.self_score != "scaled_dot":
        (score,) = parts_of(config).constructors("model.attention.self_score", config)
        size = model.attention.head_features or model.decoder.features // model.attention.heads
        if not depends_on_distance_alone(score, size + size % 2):
            log.warning(
                "With rotary positions, the %s score depends on where two tokens stand, and not "
                "on their distance alone. Use another score, or relative positions.",
                model.attention.self_score,
            )


def _warn_of_legacy_reading(config: ConfigDict) -> None:
    data = config.data
    if data.legacy_reading and (corpus_kind(config) == "text" or data.lexicon):
        log.warning(
            "An earlier release began this run or its study, so it keeps that release's training "
            "text, which may hold copies of dev or test text. A new workdir leaves them out."
        )


def _warn_of_earlier_methods(config: ConfigDict) -> None:
    for key, value in earlier_methods(flatten(config)).items():
        if config[key] == value and origins(config)[key] != Origin.USER:
            log.warning(
                "This run has %s=%s, as earlier releases had. So its %s is not the paper's method.",
                *(key, value, key.split(".")[1]),
            )


def _require_its_plugins(config: ConfigDict, workdir: Workdir) -> None:
    workdir.require_trained()
    if workdir.plugin_copies() and not config.plugins:
        raise UserError(
            f"{workdir} needs the code in {', '.join(map(str, workdir.plugin_copies()))}. If you "
            f"trust it, list it in --config.plugins."
        )


# Fine-tuning


def _fine_tuned(config: ConfigDict, workdir: Workdir) -> ConfigDict:
    _require_its_plugins(config, workdir)
    stored = read_config(workdir)
    parent = with_origin(resolve_stored(stored), layer(stored), Origin.USER)
    config = resolve(inherit.fine_tuning(config, parent, all_settings()), CHOICES)
    config = _with_room_for_projections(config, parent)
    inherit.require_same_tokenizer(config, parent, parts_of(config, CHOICES).known())
    return config


def _with_room_for_projections(config: ConfigDict, parent: ConfigDict) -> ConfigDict:
    """Gives a swapped-in linear block attention's heads, so that the parent's weights fit.

    For Mamba-2, that is how Wang et al. (2024) start it from a Transformer.
    """
    sizes: dict[str, int] = {}
    for half in ("encoder", "decoder"):
        features, heads = config.model[half].features, config.model.attention.heads
        size = config.model.attention.head_features or features // heads
        swapped_in = set(names_in(config.model[half].mixers)) - _mixer_names(parent)
        if "gated_delta" in swapped_in:
            sizes |= {"model.gated_delta.key_size": size, "model.gated_delta.value_size": size}
        if "mamba2" in swapped_in and heads * size % features == 0:
            sizes |= {"model.mamba2.expand": heads * size // features, "model.mamba2.groups": heads}
            sizes |= {"model.mamba2.head_size": size, "model.mamba2.state_size": size}
    return override(config, sizes, Origin.PARENT).lock()


def _mixer_names(config: ConfigDict) -> set[str]:
    return {*names_in(config.model.encoder.mixers), *names_in(config.model.decoder.mixers)}


def parent_params(parent: Workdir) -> Params:
    config, sizes = resolve_stored(read_config(parent)), parent.read_vocabulary().sizes
    return read_params(parent, build_graph(config, *sizes).shapes)[1]


def weights_hash(workdir: Workdir) -> str:
    digest = hashlib.sha256()
    for _, array in sorted(parent_params(workdir).items()):
        digest.update(array.tobytes())
    return digest.hexdigest()


def parent_hashes(parent: Workdir) -> dict[str, str]:
    """Hashes a parent's vocabulary and its weights."""
    vocabulary = parent.read_vocabulary()
    content = vocabulary.source.to_bytes() + vocabulary.target.to_bytes()
    return {
        "train.init_from": hashlib.sha256(content).hexdigest(),
        "train.init_from:weights": weights_hash(parent),
    }


# Resuming


def _resumed(config: ConfigDict, workdir: Workdir) -> ConfigDict:
    _require_its_plugins(config, workdir)
    stored = read_config(workdir)
    # Other plugins are refused first, since they may not even build the stored model.
    require_resumable(RunDescription.of(config), RunDescription.stored(workdir, stored))
    if inherit.is_import(stored) or workdir.manifest().get("weights_only"):
        raise UserError(
            f"{workdir} holds an imported or saved model. To fine-tune it, choose another "
            f"--workdir and add --config.train.init_from={workdir}."
        )
    stored = with_origin(resolve_stored(stored, CHOICES), layer(stored), Origin.USER)
    known = parts_of(stored, CHOICES).known()
    config = with_presets_of(config, [workdir])
    stored_run = RunDescription.stored(workdir, stored)
    require_same_preset(RunDescription.of(config), stored_run, known)
    config = resolve(inherit.resuming(config, stored, known, workdir), CHOICES)
    require_resumable(RunDescription.of(config), stored_run, parts_of(config, CHOICES).known())
    done = load_history(workdir).step
    if config.train.steps < done:
        raise UserError(
            f"{workdir} has trained for {done} steps, more than train.steps={config.train.steps}. "
            f"Raise train.steps, or choose another --workdir."
        )
    if config.train.steps != stored.train.steps:
        log.info(
            "train.steps goes from %d to %d, and the learning rate at step %d from %.3g to %.3g.",
            *(stored.train.steps, config.train.steps, done),
            *(float(make_schedule(c.train)(done)) for c in (stored, config)),
        )
    return config
