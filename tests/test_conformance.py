import jax
import jax.numpy as jnp
import pytest
from jax.experimental import io_callback

import attnlab
from attnlab import conformance
from attnlab.attention import (
    Mixed,
    Normaliser,
    Score,
    SelfAttention,
    Softmax,
    register_mixer,
    register_normaliser,
    register_score,
    rotate,
)
from attnlab.config.layers import override
from attnlab.conformance.suite import cases_of_model
from attnlab.errors import UserError
from attnlab.models import register_decoder
from attnlab.models.build import CHOICES
from attnlab.models.transformer import TransformerDecoder
from attnlab.runs.config import parts_of
from attnlab.runs.plugins import run_plugin
from tests.support import ROOT, settings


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
FORWARD, STEPS = ("full_pass", "unpacked", "causal"), ("full_pass",)
ALL = (*FORWARD, "neighbours", "finite_gradients", "plain_path", "reverse", "look_back")
WITH_MEMORY_SAVERS = (*ALL, "keeps_the_gradients", "bfloat16")  # other tests try each family's
GALLERY = "value_residual,value_residual,shared_kv,shared_kv,forgetting,differential,block_sparse"
GROUPED = {"model__attention__heads": 4, "model__attention__key_value_heads": 2}
LINEAR = "gated_linear,gated_delta", "mamba2,kda", "rwkv7,delta_product,rwkv7"
NORMALISERS = settings(
    model__attention__normaliser="sigmoid", model__attention__self_normaliser="stick_breaking"
)
# `conformance.cases()` pairs each part with a fixed partner, and so checks that partner many times.
# Here each part meets every check once, and further pairings meet those that they could fail.
MODELS = [
    (_pair("rnn", "rnn", model__attention__score="dot"), ALL),
    (_pair("gru", "gru", model__attention__score="none"), ALL),
    (_pair("lstm", "lstm", model__attention__score="mlp"), ALL),
    (_pair("transformer", "transformer"), ALL),
    (_mixers(None, f"{GALLERY},cope", **GROUPED, **OPTIONS), WITH_MEMORY_SAVERS),
    (_mixers("attention", "window") | NORMALISERS, ALL),
    (_transformer(score="bilinear", positions="rotary", gated=True, activation="silu"), ALL),
    *((_pair(kind, kind), ALL) for kind in ("convs2s", "bytenet", "neural_gpu")),
    (
        _pair(
            "none",
            "transformer",
            model__transformer__positions="alibi",
            model__transformer__convolution=3,
            model__transformer__mixer_convolution=4,
        ),
        ALL,
    ),
    (_mixers(None, "window,latent", model__attention__qk_norm=True, **OPTIONS), ALL),
    *(
        (_mixers(None, mixers, model__transformer__positions="none"), WITH_MEMORY_SAVERS)
        for mixers in LINEAR
    ),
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
    (
        _mixers(
            "cope,differential,mamba2,kda,delta_product,rwkv7",
            "attention",
            model__transformer__positions="rotary",
            model__transformer__rotary_fraction=0.5,
            model__transformer__parallel_residual=True,
            model__transformer__mixer_convolution=3,
        ),
        (*FORWARD, "neighbours", "plain_path"),
    ),
    (_pair("convs2s", "gru"), ("full_pass", "neighbours")),
    (_pair("neural_gpu", "convs2s"), ("full_pass", "neighbours")),
    (_pair("lstm", "bytenet"), ("full_pass", "neighbours")),
]


def _name(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else ""


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("model", "checks"), MODELS, ids=_name)
def test_built_in_parts(model, checks):
    chosen = [case for case in cases_of_model(model) if str(case).endswith(checks)]
    outcomes = {case.check: case.run() for case in chosen}
    skipped = {check for check, outcome in outcomes.items() if outcome != "passed"}
    halves = {model.get(f"model.{half}.kind", "transformer") for half in ("encoder", "decoder")}
    may_be_skipped = set()
    if (
        not halves <= {"transformer", "convs2s", "none"}
        or model.get("model.attention.score") == "none"
    ):
        may_be_skipped.add("packed_equals_unpacked")
    if not halves <= {"transformer", "none"} or model.get("model.decoder.mixers") in LINEAR:
        may_be_skipped.add("blocks_equal_the_plain_path")
    assert outcomes.keys() - skipped
    assert skipped <= may_be_skipped


def test_every_built_in_part_is_checked():
    used = set()
    for model, checks in MODELS:
        parts = parts_of(override(attnlab.base_config(), model))
        used |= {part.cls for own in parts.chosen.values() for part in own if {*ALL} <= {*checks}}
    registries = [x for key, x in CHOICES.items() if "eviction" not in key]  # see test_eviction.py
    used -= {*CHOICES["model.attention.eviction"].classes.values()}
    assert used == {cls for registry in registries for cls in registry.built_in().values()}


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


class RotatesByIndex(SelfAttention):
    """Right in training, and wrong in a step, whose index is always 0."""

    def __init__(self, features, spec, *, rngs):
        super().__init__(features, spec, rngs=rngs)
        self.base, self.rotary_base = self.rotary_base, None

    def queries(self, x, call):
        return rotate(super().queries(x, call), jnp.arange(x.shape[1])[None], self.base)


class BiasByIndex(SelfAttention):
    def mix(self, x, segments, positions, state, context):
        if bias := context.position_bias:
            context = context._replace(position_bias=lambda d: bias(d - d[:, :1, :1]))
        return super().mix(x, segments, positions, state, context)


class AssumesEqualHeads(SelfAttention):
    def combine(self, attend, q, k, v):
        return attend(q + k.mean(axis=2, keepdims=True) * 0, k, v)


class LeaksAboveTheFirstLayer(SelfAttention):
    def keys_values(self, x, call):
        k, v = super().keys_values(x, call)
        below, call.shared["v"] = call.shared.get("v", 0 * v), v
        return k, v + jnp.roll(below, -1, axis=2)


class NotPairwise(SelfAttention):
    """Only in blocks as small as the check's, so that the trial on random inputs misses it."""

    def score_mod(self, scores, q, k, distance):
        return scores + 0.1 * jnp.arange(scores.shape[-1]) * (scores.shape[-1] == 8)


class LogsFromInside(SelfAttention):
    """Remat cannot repeat a side effect."""

    def queries(self, x, call):
        io_callback(lambda size: None, None, jax.lax.stop_gradient(x).std())
        return super().queries(x, call)


class NeedsFloat32(SelfAttention):
    """There, 1000 + 1 is 1000."""

    def keys_values(self, x, call):
        return super().keys_values(jax.lax.optimization_barrier(x + 1000) - 1000, call)


class InSlotOrder(Normaliser):
    """Stick-breaking that takes the last slot for the nearest key."""

    def __call__(self, scores, mask, distance):
        return jnp.exp(scores + jax.lax.cumsum(jax.nn.log_sigmoid(-scores), scores.ndim - 1, True))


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


def _case(cases, end):
    return [case for case in cases if str(case).endswith(end)][-1]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("register", "part", "check", "message"),
    [
        (register_normaliser, Leaky, "neighbours", "Padding"),
        (register_normaliser, Blind, "reverse", "loss is"),
        (register_normaliser, InSlotOrder, "rotary-step_equals_full_pass", "Steps differ"),
        (register_score, Rooted, "finite_gradients", "not finite"),
        (register_decoder, Peeking, "causal", "a later one"),
        (register_decoder, Peeking, "unpacked", "affect each other"),
        (register_decoder, InLockstep, "full_pass", "Steps differ"),
        (register_mixer, Forgetful, "rotary-step_equals_full_pass", "Steps differ"),
        (register_mixer, Counting, "rotary-step_equals_full_pass", "Steps differ"),
        (register_mixer, Deaf, "look_back", "loss is"),
        (register_mixer, RotatesByIndex, "rotary-step_equals_full_pass", "Steps differ"),
        (register_mixer, BiasByIndex, "alibi-step_equals_full_pass", "Steps differ"),
        (register_mixer, AssumesEqualHeads, "grouped-can_be_built", "shapes"),
        (register_mixer, LeaksAboveTheFirstLayer, "rotary-is_causal", "a later one"),
        (register_mixer, NotPairwise, "rotary-blocks_equal_the_plain_path", "own query and key"),
        (register_mixer, LogsFromInside, "rotary-remat_keeps_the_gradients", "remat"),
        (register_mixer, NeedsFloat32, "rotary-works_in_bfloat16", "far from float32"),
    ],
)
def test_each_check_catches_its_fault(own_registries, monkeypatch, register, part, check, message):
    monkeypatch.setattr("attnlab.conformance.checks._TASK_STEPS", 250)
    register("faulty")(part)
    case = _case(conformance.cases("faulty"), check)
    with pytest.raises(Exception, match=message):
        case.run()


@pytest.mark.slow
def test_a_mixer_on_the_bare_interface_conforms_and_is_told_what_was_skipped(own_registries):
    run_plugin(ROOT / "tests/fixtures/smeared_from_nothing.py")
    cases = conformance.cases("smeared")
    outcomes = {case.check: case.run() for case in cases if case.model.endswith("rotary")}
    assert outcomes.pop("blocks_equal_the_plain_path").startswith("skipped: no block ran")
    assert set(outcomes.values()) == {"passed"}
    assert "never calls context.position_bias" in _case(cases, "alibi-can_be_built").run()


def test_grouped_heads_are_skipped_for_a_mixer_that_ignores_them(own_registries):
    run_plugin(ROOT / "tests/fixtures/smeared_from_nothing.py")
    check = "grouped-packed_equals_unpacked"
    outcome = _case(conformance.cases("smeared"), check).run()
    assert outcome == "skipped: the mixer ignores model.attention.key_value_heads"
    assert _case(conformance.cases("value_residual"), check).run() == "passed"


def test_an_unknown_name_is_refused():
    with pytest.raises(UserError, match="nonesuch"):
        conformance.cases("nonesuch")
