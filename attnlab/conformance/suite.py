"""Which small models are built around each part, and which checks each gets."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from attnlab.attention import StatefulScore
from attnlab.attention.mixers import MIXERS
from attnlab.config.layers import flatten, override
from attnlab.conformance.checks import (
    EVERY_CHECK,
    VOCAB,
    Check,
    DoesNotApply,
    Subject,
    blocks_equal_the_plain_path,
    has_finite_gradients,
    ignores_padding_and_neighbours,
    is_causal,
    learning_check,
    packed_equals_unpacked,
    step_equals_full_pass,
)
from attnlab.errors import UserError
from attnlab.models.build import CHOICES, build_graph
from attnlab.models.interfaces import DECODERS, ENCODERS
from attnlab.models.mixer_checks import MixerFailure
from attnlab.runs.config import base_config, parts_of, resolve

_SMALL = {
    "model.features": 32,
    "model.attention.heads": 2,
    "model.encoder.layers": 1,
    "model.decoder.layers": 1,
    "model.bytenet.kernel": 5,  # its one layer must see from end to end of the task's source
    "model.window.size": 5,
}
_RECURRENT = {"model.encoder.kind": "gru", "model.decoder.kind": "gru"}
_DECODER_ONLY = {"model.encoder.kind": "none", "data.running_text": False}
_TWO_LAYERS = {"model.encoder.layers": 2, "model.decoder.layers": 2}
_ROTARY, _ALIBI = ({"model.transformer.positions": kind} for kind in ("rotary", "alibi"))
_GROUPED = {"model.attention.heads": 4, "model.attention.key_value_heads": 2}
_RING: dict[str, object] = {"model.decoder.mixers": "window,attention"}
# A model that differs from another in one option gets only the checks which that could break.
_FOR_VARIANTS = (
    step_equals_full_pass,
    packed_equals_unpacked,
    ignores_padding_and_neighbours,
    blocks_equal_the_plain_path,
)
# These share three compiled programs, and find most faults.
_QUICK = (step_equals_full_pass, packed_equals_unpacked, is_causal, has_finite_gradients)
_SHORTEST, _LONGEST = 24, 600
_SHORTEST_FOR_MIXERS = 70  # past two chunks of linear attention


@dataclasses.dataclass(frozen=True)
class Case:
    """A check to run on a small model."""

    model: str  # its parts and options, joined by +
    check: str
    _run: Callable[[], None] = dataclasses.field(repr=False)

    def run(self) -> str:
        """Returns "passed", or "skipped: " and why. A failure raises, usually AssertionError."""
        try:
            self._run()
        except DoesNotApply as reason:
            return f"skipped: {reason}"
        return "passed"

    def __str__(self) -> str:
        return f"{self.model}-{self.check}"


class _Model(NamedTuple):
    settings: Mapping[str, object]
    checks: tuple[Check, ...] | None = None  # None: all


def cases(
    *names: str, settings: Mapping[str, object] | None = None, quick: bool = False
) -> list[Case]:
    """Returns the cases for the parts registered under these names, or for all parts.

    `settings` maps dotted config keys to the values with which to build the models. With `quick`,
    each part gets only the four checks that find most faults, on one model.
    """
    known = {"none", *(name for registry in CHOICES.values() for name in registry.names())}
    if unknown := set(names) - known:
        raise UserError(f"No part is registered as {min(unknown)!r}. Import its file first.")
    cases_of_part = _quick_cases if quick else _all_cases
    cases_by_name: dict[str, Case] = {}
    for name in names or sorted(known):
        for case in cases_of_part(name, settings or {}):
            cases_by_name.setdefault(str(case), case)
    return sorted(
        cases_by_name.values(), key=lambda case: (case.model.startswith("none"), case.model)
    )


def _all_cases(name: str, settings: Mapping[str, object]) -> Iterator[Case]:
    refusals, models = [], list(_models_around(name))
    for choice, checks in models:
        chosen = {**choice, **settings}
        try:
            yield from cases_of_model(chosen, checks)
        except Exception as error:  # a user's part may raise anything
            yield _unbuilt(chosen, error)
            if _is_refusal(error):
                refusals.append(error)
    if len(refusals) == len(models):
        raise refusals[0]


def _quick_cases(name: str, settings: Mapping[str, object]) -> Iterator[Case]:
    """Yields the quick checks of the last model that the part accepts, which is the simplest."""
    for choice in reversed([choice for choice, checks in _models_around(name) if checks is None]):
        chosen = {**choice, **settings}
        try:
            yield from cases_of_model(chosen, _QUICK)
        except Exception as error:  # a user's part may raise anything
            if _is_refusal(error):
                continue
            yield _unbuilt(chosen, error)
        return


def _models_around(name: str) -> Iterator[_Model]:
    if name == "none":
        yield from (_Model(base | {"model.attention.score": name}) for base in (_RECURRENT, {}))
        yield _Model(_DECODER_ONLY)
    for key in ("score", "normaliser"):
        if name in (registry := CHOICES[f"model.attention.{key}"]).names():
            in_cross_attention = {f"model.attention.{key}": name}
            in_self_attention: dict[str, object] = {f"model.attention.self_{key}": name}
            yield _Model(_RECURRENT | in_cross_attention)
            if not issubclass(registry[name], StatefulScore):
                yield _Model(in_cross_attention | in_self_attention)
                yield from _decoders_with(
                    in_self_attention | (_RING if key == "normaliser" else {})
                )
    if name in MIXERS.names():
        yield _Model(_TWO_LAYERS | {"model.encoder.mixers": name, "model.decoder.mixers": name})
        yield from _decoders_with({"model.decoder.mixers": name})
    if name in ENCODERS.names():
        yield _Model({"model.encoder.kind": name})
    if name in DECODERS.names():
        yield from (_Model(base | {"model.decoder.kind": name}) for base in ({}, _DECODER_ONLY))
    if name in ENCODERS.names() and name in DECODERS.names():
        yield _Model({"model.encoder.kind": name, "model.decoder.kind": name})


def _decoders_with(part: dict[str, object]) -> Iterator[_Model]:
    """Yields one model for each option, so that a part that refuses one still meets the rest."""
    base = _DECODER_ONLY | _TWO_LAYERS | part
    yield _Model(base | _ROTARY)
    yield from (_Model(base | option, _FOR_VARIANTS) for option in (_ALIBI, _GROUPED))


def cases_of_model(
    settings: Mapping[str, object], checks: tuple[Check, ...] | None = None
) -> list[Case]:
    config = _config(settings)
    if config.model.encoder.kind == "none" and config.model.unfolding.margin is None:
        config.model.unfolding.margin = 2 * _SHORTEST  # such a memory holds source and target
    config = resolve(config)
    parts, model = parts_of(config), config.model
    graph = build_graph(config, None, VOCAB, parts)

    # Any whole number among a part's own settings may be a window, which the lines must outgrow.
    sizes = [flatten(config)[key] for key in parts.owners if key in parts.read]
    if "model.window.size" in parts.read:
        sizes.append(model.window.size)
    is_usual = model.encoder.mixers == model.decoder.mixers == "attention"
    length = max(
        [
            _SHORTEST if is_usual else _SHORTEST_FOR_MIXERS,
            *(min(2 * n + 6, _LONGEST) for n in sizes if type(n) is int),
        ]
    )
    other_way = override(config, {"model.remat": not model.remat})
    subject = Subject(graph, length, lambda: build_graph(other_way, None, VOCAB))

    @functools.cache
    def ignores_groups() -> bool:
        """Whether the model is the same as one in which each query head has its own keys."""
        attention = model.attention
        if checks is None or attention.key_value_heads in (None, attention.heads):
            return False
        settings = {"model.attention.key_value_heads": attention.heads}
        ungrouped = build_graph(override(config, settings), None, VOCAB)
        if ungrouped.shapes != graph.shapes:
            return False
        batch = subject.unpacked(subject.pairs)
        other = Subject(ungrouped, length, subject.with_remat)
        return np.array_equal(other.logits(batch), subject.logits(batch))

    def run(check: Check) -> None:
        if ignores_groups():
            raise DoesNotApply("the mixer ignores model.attention.key_value_heads")
        check(subject)

    return [
        Case(_name(settings), check.__name__, functools.partial(run, check))
        for check in checks or (*EVERY_CHECK, learning_check(graph))
    ]


def _is_refusal(error: Exception) -> bool:
    """Whether a part refused its partner or an option on purpose, and did not crash."""
    return isinstance(error, UserError) and not isinstance(error, MixerFailure)


def _unbuilt(settings: Mapping[str, object], error: Exception) -> Case:
    def run() -> None:
        raise DoesNotApply(str(error)) if _is_refusal(error) else error

    return Case(_name(settings), "can_be_built", run)


def _config(settings: Mapping[str, object]) -> ConfigDict:
    return override(base_config(), _SMALL | dict(settings))


def _name(settings: Mapping[str, object]) -> str:
    model = _config(settings).model
    attention, positions = model.attention, model.transformer.positions
    names = [model.encoder.kind, model.decoder.kind, attention.score, attention.normaliser]
    if model.encoder.kind == "none":
        names[2:] = attention.self_score, attention.self_normaliser
    if model.decoder.mixers != "attention":
        names.append(model.decoder.mixers)
    if positions != "sinusoidal":
        names.append(positions)
    if attention.key_value_heads:
        names.append("grouped")
    return "+".join(map(str, names))
