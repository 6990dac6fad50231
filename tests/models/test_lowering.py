"""Training, scoring and generation, lowered for a GPU and a TPU on a machine that has neither.

Lowering finds what fails while tracing, and shows the dtypes. It does not compile.
"""

import itertools
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend.core import jaxprs_in_params

from attnlab.attention import Mixed, Mixer, MultiHeadAttention, register_mixer
from attnlab.attention.core import paths_taken
from attnlab.attention.kernels import fused
from attnlab.attention.mixers import MIXERS
from attnlab.attention.normalisers import NORMALISERS
from attnlab.batch import fill_rows, text_batch
from attnlab.inference import compiled
from attnlab.models.build import build_graph
from attnlab.models.interfaces import DECODERS, ENCODERS
from attnlab.models.transformer_settings import TransformerSettings
from attnlab.runtime.devices import make_mesh
from attnlab.search.loop import Requests
from attnlab.search.options import search_options
from attnlab.training.step import make_train_step, state_shapes
from tests.support import batch_of, config_of

KERNELS = {"cuda": "__cudnn$fmha", "tpu": "tpu_custom_call"}
WIDTH = 256  # two of the splash kernel's smallest blocks
POSITIONS = typing.get_args(typing.get_args(TransformerSettings.__annotations__["positions"])[0])


def _pretend(monkeypatch, platform, chip="TPU v4"):
    """Only the facts about the device are made up. The choice of a kernel is the product's."""
    device = types.SimpleNamespace(
        platform={"cuda": "gpu"}.get(platform, platform),
        device_kind=chip,
        compute_capability="8.0",
        client=types.SimpleNamespace(platform_version=platform),
    )
    with monkeypatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: [device])
        kernel = fused.kernel()
    monkeypatch.setattr(fused, "kernel", lambda: kernel)
    monkeypatch.setattr(fused, "_SPLASH_BLOCK", WIDTH // 2)
    monkeypatch.setattr(jax, "default_backend", lambda: device.platform)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: float(least) <= 8)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)


def _graph(encoder, decoder, layers=1, **more):
    sizes = {"features": 32, "decoder__layers": layers}
    sizes |= {"encoder__layers": 1} if encoder != "none" else {}
    model = sizes | {"encoder__kind": encoder, "decoder__kind": decoder} | more
    return build_graph(config_of(**{f"model__{k}": v for k, v in model.items()}), None, 12)


def _programs(graph, dtype="bfloat16"):
    """By name, each traced as its command would, with the precision that it has by default."""
    mesh, optimizer, options = make_mesh(), optax.sgd(1.0), search_options(beam_size=2)
    is_text = not graph.has_encoder
    batch = text_batch([], 2, WIDTH) if is_text else batch_of([], 2, WIDTH)
    step = make_train_step(graph, optimizer, mesh, dtype=dtype, shard_state=True)
    yield "training", jax.jit(step).trace(state_shapes(graph.shapes, optimizer), batch)

    def generate(models, source, requests):
        static = {"options": options, "window": 8 if is_text else None}  # so that it slides
        pool = compiled.start_rows(models, source, requests, width=16, **static)
        return compiled.search_rows(models, pool, np.zeros((1, 2), np.int32), **static)

    def score(models, batch):
        states = [x.reshape(-1, x.shape[-1]) for x in compiled.state_rows(models, batch)]
        return compiled.score_states(models, states, batch.target.tokens.ravel())

    requests = Requests(np.int32([5, 5]), np.zeros((2, 16), np.int32), *np.ones((2, 2), np.int32))
    for name, function, precision, inputs in [
        ("scoring", score, "highest", [batch]),
        ("generation", generate, "default", [None if is_text else fill_rows([], 2, 16), requests]),
    ]:
        run = compiled.compile_function(function, (graph,), mesh, dtype, precision)
        yield name, run.trace([graph.shapes], *inputs)


def _equations(jaxpr):
    """All, less those inside a kernel or marked as meant to be float32."""
    for equation in jaxpr.eqns:
        if "in_float32" not in str(equation.source_info.name_stack):
            yield equation
            if equation.primitive.name != "pallas_call":
                for inner in jaxprs_in_params(equation.params):
                    yield from _equations(inner)


def _products(jaxpr):
    """The factors of each product of two matrices."""
    for equation in _equations(jaxpr):
        if equation.primitive.name == "dot_general":
            factors = [x.aval for x in equation.invars]
            sides = zip(factors, *equation.params["dimension_numbers"], strict=True)
            if all(x.ndim > len(summed) + len(batch) for x, summed, batch in sides):
                yield factors


def _lower(graph, *platforms):
    """Checks each program, and returns the names of those that call a kernel."""
    with_kernel = set()
    for name, traced in _programs(graph):
        text = traced.lower(lowering_platforms=platforms).as_text()
        assert "callback" not in text  # nothing leaves the device
        with_kernel |= {name} if any(KERNELS[one] in text for one in platforms) else set()
        for one in _equations(traced.jaxpr):
            if one.primitive.name.startswith("dot_product_attention"):
                assert len({x.aval.shape[0] for x in one.invars if x.aval.ndim == 4}) == 1, (
                    "cuDNN's mask has other rows than its queries, as happens under vmap"
                )
        # Scores are float32, and so is their gradient, which is one factor in the backward pass.
        enough = any if name == "training" else all
        factors = list(_products(traced.jaxpr))
        wide = [pair for pair in factors if not enough(x.dtype == jnp.bfloat16 for x in pair)]
        assert factors and not wide, f"float32 products in {name}"
    return with_kernel


def _in_turn(*choices):
    """Each value of each choice at least once, in as few combinations as that takes."""
    count = max(map(len, choices))
    return list(itertools.islice(zip(*map(itertools.cycle, choices), strict=False), count))


@pytest.fixture(params=KERNELS)
def platform(request, monkeypatch):
    _pretend(monkeypatch, request.param)
    return request.param


@pytest.fixture(autouse=True)
def forget_traces():
    """Those of one pretended device must serve neither another, nor the CPU."""
    compiled.compile_function.cache_clear()
    yield
    compiled.compile_function.cache_clear()


def _families():
    """Each decoder follows the next family's encoder, so that their dtypes have to agree."""
    encoders, decoders = ENCODERS.names(), DECODERS.names()
    return _in_turn(encoders[1:] + encoders[:1], decoders)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("encoder", "decoder"), _families())
def test_every_family(monkeypatch, encoder, decoder):
    """Without a kernel, one trace serves both platforms."""
    _pretend(monkeypatch, "tpu", "TPU v3")
    _lower(_graph(encoder, decoder), *KERNELS)


@pytest.mark.slow
def test_a_transformer_decoder_fuses_its_attention_to_convs2s(platform):
    assert {"training", "scoring"} <= _lower(_graph("convs2s", "transformer"), platform)


# No kernel computes these: they are not attention, or they change its scores.
UNFUSED = {"gated_linear", "gated_delta", "kda", "mamba2", "delta_product", "rwkv7"}
UNFUSED |= {"forgetting", "block_sparse", "cope"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mixer", "positions"),
    _in_turn(MIXERS.names(), [kind for kind in POSITIONS if kind not in ("relative", "alibi")]),
)
def test_every_mixer(platform, mixer, positions):
    own = {"decoder__mixers": mixer, "transformer__positions": positions}
    with_kernel = _lower(_graph("none", "transformer", 2, **own), platform)
    # With shared keys, a prompt's whole cache comes from before the first layer's attention.
    prefill = {"generation"} if platform == "cuda" and mixer != "shared_kv" else set()
    assert with_kernel == (set() if mixer in UNFUSED else {"training", "scoring"} | prefill)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("normaliser", "positions"), _in_turn(NORMALISERS.names(), ["relative", "alibi"])
)
def test_every_normaliser_and_position_bias(monkeypatch, normaliser, positions):
    _pretend(monkeypatch, "cuda")
    own = {"attention__self_normaliser": normaliser, "transformer__positions": positions}
    assert not _lower(_graph("none", "transformer", **own), *KERNELS)


def test_a_mixer_that_turns_float32_is_found(platform, own_registries):
    @register_mixer("wide")
    class Wide(Mixer):
        def __init__(self, features, spec, *, rngs):
            self.linear = nnx.Linear(features, features, rngs=rngs)

        def mix(self, x, segments, positions, state, context):
            return Mixed(self.linear(x + jnp.ones(1)), state)

    with pytest.raises(AssertionError, match="float32 products"):
        _lower(_graph("none", "transformer", decoder__mixers="wide"), platform)


@pytest.mark.slow
def test_scoring_in_float32_asks_for_the_highest_precision(platform):
    programs = dict(_programs(_graph("transformer", "transformer"), "float32"))
    texts = {n: p.lower(lowering_platforms=(platform,)).as_text() for n, p in programs.items()}
    assert not any("bf16" in text or KERNELS[platform] in text for text in texts.values())
    products = [line for line in texts["scoring"].splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("chip", "has_kernel"),
    [("TPU v2", False), ("TPU v3", False), ("TPU v4", True), ("TPU v5 lite", True)],
)
def test_a_tpu_takes_the_path_that_it_has_at_any_precision(monkeypatch, chip, has_kernel):
    _pretend(monkeypatch, "tpu", chip)
    layer = jax.tree.map(jnp.bfloat16, MultiHeadAttention(16, 2, rngs=nnx.Rngs(0)))
    gradient = jax.grad(jax.checkpoint(lambda x: layer(x, causal=True).output.sum()))
    with jax.default_matmul_precision("highest"), paths_taken() as paths:
        traced = jax.jit(gradient).trace(jnp.zeros((1, WIDTH, 16), jnp.bfloat16))
    assert (KERNELS["tpu"] in traced.lower(lowering_platforms=("tpu",)).as_text()) == has_kernel
    assert ("no TPU v4" in paths.pop()) != has_kernel
    kernels = [str(one) for one in _equations(traced.jaxpr) if one.primitive.name == "pallas_call"]
    assert not any("HIGHEST" in kernel for kernel in kernels)  # the chip's compiler refuses it


def test_a_decay_is_not_rounded_to_bfloat16():
    graph = _graph("none", "transformer", decoder__mixers="gated_delta")
    params = {name: np.full(x.shape, -6.01, x.dtype) for name, x in graph.shapes.items()}
    mixer = graph.bind(params, jnp.bfloat16).decoder.stack.layers[0].self_attention
    assert mixer.decay_bias[0] == np.float32(-6.01) != mixer.taps[0, 0]
