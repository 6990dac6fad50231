"""Which small models are built around each part, and which checks each gets."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from attnlab.attention import StatefulScore
from attnlab.attention.mixers import MIXERS
from attnlab.config.layers import flatten, override
from attnlab.conformance.checks import VOCAB, Subject, checks_for
from attnlab.errors import UserError
from attnlab.models.build import CHOICES, build_blueprint
from attnlab.models.interfaces import DECODERS, ENCODERS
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
_SHORTEST, _LONGEST = 24, 600
_SHORTEST_FOR_MIXERS = 70  # past two chunks of linear attention


@dataclasses.dataclass(frozen=True)
class Case:
    """One check of one small model."""

    _name: str
    _subject: Subject
    _check: Callable[[Subject], None]

    def run(self) -> None:
        """Raises AssertionError if the check fails."""
        self._check(self._subject)

    def __str__(self) -> str:
        return f"{self._name}-{self._check.__name__}"


def cases(*names: str, settings: Mapping[str, Any] | None = None) -> list[Case]:
    """The cases for the parts registered under these names; without names, for all.

    `settings` maps dotted config keys to the values with which to build the models.
    """
    known = {"none", *(name for registry in CHOICES.values() for name in registry.names())}
    if unknown := set(names) - known:
        raise UserError(f"No part is registered as {min(unknown)!r}. Import its file first.")
    found: dict[str, Case] = {}
    for name in names or sorted(known):
        refusals = []
        for choice in (choices := list(_models_around(name))):
            try:
                own = cases_of_model(choice | dict(settings or {}))
                found = {str(case): case for case in own} | found
            except UserError as error:
                refusals.append(error)
        # An encoder or a decoder may refuse a partner. Any other refusal is a fault.
        has_partners = name in ENCODERS.names() + DECODERS.names()
        if refusals and (len(refusals) == len(choices) or not has_partners):
            raise refusals[0]
    return sorted(found.values(), key=lambda case: (case._name.startswith("none"), case._name))


def _models_around(name: str) -> Iterator[dict[str, Any]]:
    if name == "none":
        yield from (base | {"model.attention.score": name} for base in (_RECURRENT, {}))
        yield _DECODER_ONLY
    for key in ("score", "normaliser"):
        if name in (registry := CHOICES[f"model.attention.{key}"]).names():
            cross, own = {f"model.attention.{key}": name}, {f"model.attention.self_{key}": name}
            yield _RECURRENT | cross
            if not issubclass(registry[name], StatefulScore):
                yield from (cross | own, _DECODER_ONLY | own)
    if name in MIXERS.names():
        yield {"model.encoder.mixers": name, "model.decoder.mixers": name}
        yield _DECODER_ONLY | {"model.decoder.mixers": name}
    if name in ENCODERS.names():
        yield {"model.encoder.kind": name}
    if name in DECODERS.names():
        yield from (base | {"model.decoder.kind": name} for base in ({}, _DECODER_ONLY))
    if name in ENCODERS.names() and name in DECODERS.names():
        yield {"model.encoder.kind": name, "model.decoder.kind": name}


def cases_of_model(settings: Mapping[str, Any]) -> list[Case]:
    config = override(base_config(), _SMALL | dict(settings))
    if config.model.encoder.kind == "none" and config.model.unfolding.margin is None:
        config.model.unfolding.margin = 2 * _SHORTEST  # such a memory holds source and target
    config = resolve(config)
    parts, model = parts_of(config), config.model
    blueprint = build_blueprint(config, None, VOCAB, parts)

    # Any whole number among a part's own settings may be a window, which the lines must outgrow.
    sizes = [flatten(config)[key] for key in parts.owners if key in parts.read]
    sizes += [model.window.size] * ("model.window.size" in parts.read)
    is_usual = model.encoder.mixers == model.decoder.mixers == "attention"
    length = max(
        [
            _SHORTEST if is_usual else _SHORTEST_FOR_MIXERS,
            *(min(2 * n + 6, _LONGEST) for n in sizes if type(n) is int),
        ]
    )
    names = [
        model.encoder.kind,
        model.decoder.kind,
        model.attention.score,
        model.attention.normaliser,
    ]
    if not blueprint.has_encoder:
        names[2:] = model.attention.self_score, model.attention.self_normaliser
    names += [model.decoder.mixers] * (model.decoder.mixers != "attention")
    subject = Subject(blueprint, length)
    in_blocks = model.decoder.kind == "transformer" and not blueprint.has_encoder
    return [Case("+".join(names), subject, check) for check in checks_for(blueprint, in_blocks)]
