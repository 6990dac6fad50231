"""A registered mixer by its name, without a config, for use in any Flax model."""

import inspect
import typing
from functools import partial
from typing import Annotated, Any, Literal

from flax import nnx

from attnlab.attention.mixers import MIXERS, Mixer, MixerSpec
from attnlab.attention.normalisers import NORMALISERS, Softmax
from attnlab.attention.scores import SCORES
from attnlab.attention.spec import AttentionSpec


def make_mixer(
    name: str,
    features: int,
    heads: int,
    *,
    causal: bool = True,
    layer: int = 0,
    rotary_base: float | None = None,
    use_bias: bool = True,
    score: str = "scaled_dot",
    normaliser: str = "softmax",
    rngs: nnx.Rngs,
    **settings: Any,
) -> Mixer:
    """A layer to call on (batch, length, features). A normaliser's name gives attention with it.

    Args:
        layer: its place in your stack, from 0.
        rotary_base: gives rotary positions, as with 10000.
        settings: those of the mixer, the score and the normaliser, such as `size`, and those under
            `model.attention`, such as `key_value_heads`.
    """
    if name in NORMALISERS.classes and name not in MIXERS.classes:
        name, normaliser = "attention", name
    parts = MIXERS[name], SCORES[score], NORMALISERS[normaliser]
    options = {n: p for n, p in _parameters(AttentionSpec).items() if p.default is not p.empty}
    del options["cache_budget"], options["eviction"]  # they need a stack that steps its layers
    own = [{n: p for n, p in _parameters(x).items() if p.kind is p.KEYWORD_ONLY} for x in parts]
    known = options | {n: p for one in own for n, p in one.items() if p.default is not p.empty}
    for key, value in (settings | {"heads": heads}).items():
        if key not in known:
            raise ValueError(f"{name} has no setting {key!r}. Choose from {', '.join(known)}.")
        _check(key, value, known[key].annotation)
    given = {n: p.default for n, p in options.items()} | settings | {"heads": heads}

    def filled(part: Any, keywords: dict[str, inspect.Parameter]) -> Any:
        """As in a config, a keyword without a default gets the option of its name."""
        names = (
            n for n, p in keywords.items() if n in (given if p.default is p.empty else settings)
        )
        return partial(part, **{n: given[n] for n in names})

    make, make_score, make_normaliser = map(filled, parts, own)
    shared: dict[str, Any] = {n: given[n] for n in options}
    attention = AttentionSpec(None, Softmax, make_score, make_normaliser, **shared)
    return make(features, MixerSpec(causal, layer, attention, use_bias, rotary_base), rngs=rngs)


def _parameters(part: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(part.__init__).parameters)


def _check(key: str, value: Any, annotation: Any) -> None:
    """Against the choices and the least value that a setting declares."""
    if typing.get_origin(annotation) is not Annotated or value is None:
        return
    kind, about, *_ = typing.get_args(annotation)
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        raise ValueError(f"{key} must be one of {typing.get_args(kind)}, not {value!r}.")
    if isinstance(about, dict) and value < about.get("at_least", value):
        raise ValueError(f"{key} must be at least {about['at_least']}, not {value}.")
