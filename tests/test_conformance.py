import jax.numpy as jnp
import pytest

import attnlab
from attnlab import conformance
from attnlab.attention import (
    Mixed,
    Normaliser,
    Score,
    Softmax,
    register_mixer,
    register_normaliser,
    register_score,
)
from attnlab.attention.mixers import SelfAttention
from attnlab.config.layers import override
from attnlab.conformance.suite import cases_of_model
from attnlab.errors import UserError
from attnlab.models import register_decoder
from attnlab.models.build import CHOICES
from attnlab.models.transformer import TransformerDecoder
from attnlab.runs.config import parts_of
from tests.support import settings


def _pair(encoder, decoder, **more):
    return settings(model__encoder__kind=encoder, model__decoder__kind=decoder, **more)


def _transformer(encoder="transformer", score="scaled_dot", **own):
    own = {f"model.transformer.{key}": value for key, value in own.items()}
    scores = {"model__attention__score": score, "model__attention__self_score": score}
    return _pair(encoder, "transformer", **scores, model__attention__key_value_heads=1) | own


def _mixers(encoder, decoder, **more):
    layers = {"model__decoder__layers": decoder.count(",") + 1, "model__decoder__mixers": decoder}
    if encoder is None:
        return settings(model__encoder__kind="none", **layers, **more)
    return settings(
        model__encoder__layers=encoder.count(",") + 1,
        model__encoder__mixers=encoder,
        **layers,
        **more,
    )


OPTIONS = {f"model__attention__{name}": True for name in ("sink", "output_gate")}
OPTIONS |= {"model__attention__soft_cap": 5, "model__transformer__positions": "rotary"}
DEEP = settings(model__encoder__layers=3, model__decoder__layers=3, model__bytenet__kernel=3)
STACKED = settings(model__encoder__layers=2, model__decoder__layers=2, model__encoder__features=12)
STACKED |= settings(model__encoder__bidirectional=False, model__decoder__input_feeding=False)
ALL, FORWARD, STEPS = (), ("full_pass", "unpacked", "causal"), ("full_pass",)
# `conformance.cases()` pairs each part with a fixed partner, and so checks that partner many times.
# Here each part meets every check once, and further pairings meet those that they could fail.
MODELS = [
    (_pair("rnn", "rnn", model__attention__score="dot"), ALL),
    (_pair("gru", "gru", model__attention__score="none"), ALL),
    (_pair("lstm", "lstm", model__attention__score="mlp"), ALL),
    (_pair("transformer", "transformer"), ALL),
    (_transformer(score="bilinear", positions="rotary", gated=True, activation="silu"), ALL),
    *((_pair(kind, kind), ALL) for kind in ("convs2s", "bytenet", "neural_gpu")),
    (_pair("none", "transformer", model__transformer__positions="alibi"), ALL),
    (_mixers(None, "window,latent", model__attention__qk_norm=True, **OPTIONS), ALL),
    (_mixers(None, "gated_linear,gated_delta", model__transformer__positions="none"), ALL),
    (
        _mixers(
            "window,latent,gated_linear,gated_delta",
            "gated_delta,window",
            model__gated_delta__decay="channel",
            model__gated_linear__decay="head",
            model__transformer__positions="relative",
        ),
        (*FORWARD, "neighbours"),
    ),
    *((_pair("none", kind), FORWARD) for kind in ("lstm", "convs2s", "bytenet", "neural_gpu")),
    (_transformer(score="mlp", norm="post", positions="learned", activation="gelu"), FORWARD),
    (_transformer(score="dot", positions="relative", norm_kind="rms", bias=False), FORWARD),
    (_pair("bytenet", "transformer", model__attention__score="none"), FORWARD),
    (
        _pair("gru", "gru", model__attention__score="bilinear") | STACKED,
        ("full_pass", "neighbours"),
    ),
    *((_pair(kind, kind) | DEEP, STEPS) for kind in ("convs2s", "bytenet")),
    (
        _pair("transformer", "neural_gpu") | DEEP | {"model.encoder.layers": 1},
        ("full_pass", "neighbours"),
    ),
    (_pair("convs2s", "gru"), ("full_pass", "neighbours")),
    (_pair("neural_gpu", "convs2s"), ("full_pass", "neighbours")),
    (_pair("lstm", "bytenet"), ("full_pass", "neighbours")),
]


def _name(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else ""


@pytest.mark.parametrize(("model", "checks"), MODELS, ids=_name)
def test_built_in_parts(model, checks):
    chosen = [case for case in cases_of_model(model) if str(case).endswith(checks or "")]
    assert chosen
    for case in chosen:
        case.run()


def test_every_built_in_part_meets_every_check():
    used = set()
    for model, checks in MODELS:
        parts = parts_of(override(attnlab.base_config(), model))
        used |= {part.cls for own in parts.chosen.values() for part in own if checks == ALL}
    assert used == {cls for registry in CHOICES.values() for cls in registry.built_in().values()}


class Forgetful(SelfAttention):
    """Its state holds too few positions, which only lines longer than `reach` show."""

    def __init__(self, features, spec, *, reach=30, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.reach = reach

    def mix(self, x, segments, positions, state, context):
        mixed = super().mix(x, segments, positions, state, context)
        lost = (positions[..., None] >= 2 * self.reach) & (state is not None)
        return Mixed(jnp.where(lost, 0, mixed.output), mixed.state)


class Deaf(SelfAttention):
    def mix(self, x, segments, positions, state, context):
        return Mixed(x, state)


class Counting(SelfAttention):
    """Takes the padding after a prompt for a part of it."""

    def mix(self, x, segments, positions, state, context):
        segments = segments if state is None else jnp.ones_like(segments)
        return super().mix(x, segments, positions, state, context)


class Leaky(Normaliser):
    def __call__(self, scores, mask, distance):
        return jnp.ones_like(scores) / scores.shape[-1]  # counts the padding


class Rooted(Score):
    def __call__(self, queries, keys):
        return jnp.sqrt(0 * (queries @ keys.swapaxes(-1, -2)) ** 2)


class Blind(Softmax):
    def __call__(self, scores, mask, distance):
        return 0 * scores


class Peeking(TransformerDecoder):
    def __call__(self, inputs, memory, dropout_key=None, carry=None):
        vectors = inputs.vectors + jnp.roll(inputs.vectors, -2, axis=1)
        return super().__call__(inputs._replace(vectors=vectors), memory, dropout_key)


class InLockstep(TransformerDecoder):
    def step(self, state, vectors):
        moving = state.moving._replace(
            position=state.moving.position.at[:].set(state.moving.position[0])
        )
        return super().step(state._replace(moving=moving), vectors)


@pytest.mark.parametrize(
    ("register", "part", "checks"),
    [
        (register_normaliser, Leaky, ["neighbours"]),
        (register_score, Rooted, ["gradients"]),
        (register_normaliser, Blind, ["reverse"]),
        (register_decoder, Peeking, ["causal", "full_pass", "unpacked"]),
        (register_decoder, InLockstep, ["full_pass"]),
        (register_mixer, Forgetful, ["full_pass"]),
        (register_mixer, Counting, ["full_pass"]),
        (register_mixer, Deaf, ["look_back"]),
    ],
)
def test_each_check_catches_its_fault(own_registries, monkeypatch, register, part, checks):
    monkeypatch.setattr("attnlab.conformance.checks._TASK_STEPS", 250)
    register("faulty")(part)
    cases = conformance.cases("faulty")
    for check in checks:
        with pytest.raises(AssertionError):
            [case for case in cases if str(case).endswith(check)][-1].run()


def test_an_unknown_name_is_refused():
    with pytest.raises(UserError, match="nonesuch"):
        conformance.cases("nonesuch")
