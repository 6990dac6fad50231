"""From a config to a model."""

import functools
import logging
from collections.abc import Callable

from flax import nnx
from ml_collections import ConfigDict

from attnlab.attention.eviction import EVICTIONS
from attnlab.attention.mixers import MIXERS
from attnlab.attention.normalisers import NORMALISERS
from attnlab.attention.scores import SCORES
from attnlab.config.layers import Origin, origins
from attnlab.config.parts import Choices, Parts, built_in_settings, group_settings
from attnlab.config.resolve import names_in
from attnlab.config.settings import SETTINGS, Setting
from attnlab.errors import UserError, place_in_plugin
from attnlab.models.graph import GraphDefinition
from attnlab.models.interfaces import DECODERS, ENCODERS, AttentionSpec
from attnlab.models.mixer_checks import MixerFailure
from attnlab.models.seq2seq import NO_MEMORY, Seq2Seq

log = logging.getLogger(__name__)

CHOICES: Choices = {
    "model.encoder.kind": ENCODERS,
    "model.decoder.kind": DECODERS,
    "model.encoder.mixers": MIXERS,
    "model.decoder.mixers": MIXERS,
    "model.attention.score": SCORES,
    "model.attention.self_score": SCORES,
    "model.attention.normaliser": NORMALISERS,
    "model.attention.self_normaliser": NORMALISERS,
    "model.attention.eviction": EVICTIONS,
}
_SEQ2SEQ_KEYS = "tie_output", "scale_embeddings", "scale_output", "hide_special_tokens", "labels"


@functools.cache
def all_settings() -> dict[str, Setting]:
    """Lists every built-in setting, section by section."""
    settings = (
        SETTINGS | group_settings(AttentionSpec, "model.attention") | built_in_settings(CHOICES)
    )
    roots = [key.partition(".")[0] for key in settings]
    sections = [key.rpartition(".")[0] for key in settings]

    def place(key: str) -> tuple[int, int]:
        return roots.index(key.partition(".")[0]), sections.index(key.rpartition(".")[0])

    return {key: settings[key] for key in sorted(settings, key=place)}


def build_graph(
    config: ConfigDict,
    source_vocab_size: int | None,
    target_vocab_size: int,
    parts: Parts | None = None,
) -> GraphDefinition:
    """Builds the model of a resolved config. `source_vocab_size` is None for a shared vocabulary.

    If `parts` is given, it notes which settings the model reads.
    """
    parts = parts or Parts(config, CHOICES, all_settings())

    def chosen(key: str) -> Callable | None:
        return next(iter(parts.constructors(f"model.{key}", config)), None)

    make_encoder = chosen("encoder.kind")
    (make_decoder,) = parts.constructors("model.decoder.kind", config)
    attention = parts.group(
        AttentionSpec,
        "model.attention",
        config,
        score=make_encoder and chosen("attention.score"),
        **{
            n: chosen(f"attention.{n}")
            for n in ("normaliser", "self_score", "self_normaliser", "eviction")
        },
    )

    def make(rngs: nnx.Rngs) -> Seq2Seq:
        features = config.model.embedding_features
        encoder = make_encoder(features, attention, rngs=rngs) if make_encoder else None
        memory = encoder.memory_spec() if encoder else NO_MEMORY
        return Seq2Seq(
            encoder,
            make_decoder(features, memory, attention, rngs=rngs),
            features=features,
            source_vocab_size=source_vocab_size,
            target_vocab_size=target_vocab_size,
            **{name: config.model[name] for name in _SEQ2SEQ_KEYS},
            rngs=rngs,
        )

    try:
        graph = GraphDefinition(make, names_in(config.model.without_parameters))
    except MixerFailure:
        raise
    except ValueError as error:
        message = f"The settings under `model` cannot work. {place_in_plugin(error)}{error}"
        raise UserError(message) from error
    if graph.why_positions_are_ignored:
        _refuse_positions(config, graph.why_positions_are_ignored)
    if graph.max_positions and config.model.share_last_position:
        graph.max_positions = None
    read_here = (
        "share_last_position",
        "embedding_features",
        "without_parameters",
        "encoder.kind",
        "decoder.kind",
    )
    parts.read |= {f"model.{name}" for name in read_here + _SEQ2SEQ_KEYS}
    if make_encoder is None:
        parts.read.discard("model.attention.score")
    return graph


def _refuse_positions(config: ConfigDict, why: str) -> None:
    """Refuses positions that no mixer uses. A run that was trained with them only warns."""
    key, known = "model.transformer.positions", origins(config)
    message = f"{key}={config[key]} would have no effect: {why}"
    deciding = key, "model.encoder.mixers", "model.decoder.mixers"
    if any(known[deciding_key] != Origin.STORED for deciding_key in deciding):
        raise UserError(message)
    log.warning("%s", message)
