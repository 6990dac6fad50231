"""Builds a registered mixer by its name, without a config, for use in any Flax model."""

import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, TypeVar

from flax import nnx

from attnlab.attention.mixers import MIXERS, Mixer, MixerSpec
from attnlab.attention.normalisers import NORMALISERS, Softmax
from attnlab.attention.scores import SCORES
from attnlab.attention.spec import AttentionSpec

Part = TypeVar("Part")


def make_mixer(
    name: str,
    features: int,
    heads: int,
    *,
    causal: bool = True,
    layer: int = 0,
    layers: int = 1,
    rotary_base: float | None = None,
    use_bias: bool = True,
    score: str = "scaled_dot",
    normaliser: str = "softmax",
    rngs: nnx.Rngs,
    **settings: object,
) -> Mixer:
    """Builds a layer to call on (batch, length, features).

    Args:
        name: a mixer's name. A normaliser's name gives attention with that normaliser.
        layer: the layer's place in your stack, from 0.
        layers: the number of layers in your stack. The first values of `rwkv7` depend on it.
        rotary_base: gives rotary positions, as with 10000.
        settings: those of the mixer, the score and the normaliser, such as `size`, and those under
            `model.attention`, such as `key_value_heads`.
    """
    if name in NORMALISERS.classes and name not in MIXERS.classes:
        name, normaliser = "attention", name
    mixer_class, score_class = MIXERS[name], SCORES[score]
    normaliser_class = NORMALISERS[normaliser]
    settings["heads"] = heads

    attention_settings = _settings_of(AttentionSpec)
    # These two need a stack that steps its layers one token at a time.
    del attention_settings["cache_budget"], attention_settings["eviction"]
    known = dict(attention_settings)
    for part in (mixer_class, score_class, normaliser_class):
        known |= _settings_of(part)
    for key, value in settings.items():
        if key not in known:
            raise ValueError(f"{name} has no setting {key!r}. Choose from {', '.join(known)}.")
        _check_value(key, value, known[key].annotation)
    attention_values = {
        key: settings.get(key, parameter.default) for key, parameter in attention_settings.items()
    }

    def with_settings(part: type[Part]) -> Callable[..., Part]:
        """Binds a part's settings. A keyword without a default gets `model.attention`'s value."""
        keywords = {}
        for key, parameter in inspect.signature(part.__init__).parameters.items():
            values = attention_values if parameter.default is parameter.empty else settings
            if parameter.kind is parameter.KEYWORD_ONLY and key in values:
                keywords[key] = values[key]
        return partial(part, **keywords)

    attention = AttentionSpec(
        None,
        Softmax,
        with_settings(score_class),
        with_settings(normaliser_class),
        **attention_values,  # type: ignore[arg-type]
    )
    spec = MixerSpec(causal, layer, attention, use_bias, rotary_base, layers)
    return with_settings(mixer_class)(features, spec, rngs=rngs)


def _settings_of(part: type) -> dict[str, inspect.Parameter]:
    """Returns the constructor's parameters that have defaults."""
    parameters = inspect.signature(part.__init__).parameters  # type: ignore[misc]
    return {key: value for key, value in parameters.items() if value.default is not value.empty}


def _check_value(key: str, value: object, annotation: object) -> None:
    """Checks a value against the choices and the least value that its setting declares."""
    if typing.get_origin(annotation) is not Annotated or value is None:
        return
    kind, facts, *_ = typing.get_args(annotation)
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        raise ValueError(f"{key} must be one of {typing.get_args(kind)}, not {value!r}.")
    if isinstance(facts, dict) and value < facts.get("at_least", value):
        raise ValueError(f"{key} must be at least {facts['at_least']}, not {value}.")
