import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnlab.attention import KeyValueCache, MultiHeadAttention
from attnlab.attention.multi_head import depends_on_distance_alone
from attnlab.attention.scores import SCORES as REGISTERED
from tests.support import ROOT

SCORES = ["dot", "scaled_dot", "bilinear", "mlp"]


def _inputs(*shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)


def test_matches_the_pytorch_reference():
    given = np.load(ROOT / "tests/fixtures/multi_head_reference.npz")
    layer = MultiHeadAttention(56, 8, rngs=nnx.Rngs(0))
    parts = {"proj_q": "query", "proj_k": "key", "proj_v": "value", "linear": "output"}
    for theirs, ours in parts.items():
        getattr(layer, ours).kernel[...] = given[f"{theirs}_weight"].T
        getattr(layer, ours).bias[...] = given[f"{theirs}_bias"]
    past = (given[name].reshape(2, 4, 8, 7).swapaxes(1, 2) for name in ("past_k", "past_v"))
    cache = layer.empty_cache(2, 9).append(*past)
    inputs = given["q"], given["k"], given["v"]

    with_past = layer(*inputs, cache=cache)
    got = {
        "out_plain": layer(*inputs).output,
        "out_masked": layer(*inputs, mask=~given["blocked"]).output,
        "out_past": with_past.output,
        "out_past_masked": layer(*inputs, cache=cache, mask=~given["blocked_past"]).output,
        "cache_k": with_past.cache.keys,
        "cache_v": with_past.cache.values,
    }
    assert got.keys() == {name for name in given if name.startswith(("out_", "cache_"))}
    for name, array in got.items():
        np.testing.assert_allclose(array, given[name], atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize("score", SCORES)
def test_cached_steps_of_any_size_equal_the_full_pass(score):
    layer = MultiHeadAttention(16, 4, key_value_heads=2, score=score, rotary=True, rngs=nnx.Rngs(0))
    x, cache, outputs = _inputs(2, 5, 16), layer.empty_cache(2, 8), []
    call = jax.jit(lambda x, cache=None: layer(x, cache=cache, causal=True))
    for part in (x[:, :3], x[:, 3:4], x[:, 4:]):
        output, cache, _ = call(part, cache)
        outputs.append(output)
    np.testing.assert_allclose(np.concatenate(outputs, axis=1), call(x).output, atol=1e-5)


def test_five_steps_in_a_cache_of_four_are_refused():
    layer, x = MultiHeadAttention(8, 2, rngs=nnx.Rngs(0)), _inputs(1, 1, 8)
    step, cache = jax.jit(lambda cache: layer(x, cache=cache)), layer.empty_cache(1, 4)
    for _ in range(4):
        output, cache, _ = step(cache)
    assert isinstance(cache, KeyValueCache)
    assert np.isfinite(output).all()
    with pytest.raises(ValueError, match="holds 4 positions and 5"):
        layer(x, cache=cache)
    assert np.isnan(step(cache).output).all()  # compiled code cannot raise


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("score", ["scaled_dot", "mlp"])
def test_hidden_keys_and_an_empty_row(dtype, score):
    layer = MultiHeadAttention(8, 2, score=score, rngs=nnx.Rngs(0))
    layer = jax.tree.map(lambda x: x.astype(dtype), layer)
    x, mask = _inputs(2, 4, 8, dtype=dtype), np.array([[[1, 1, 0, 0]], [[0, 0, 0, 0]]], bool)

    @jax.jit
    def run(x, mask):
        def loss(layer):
            output, _, weights = layer(x, mask=mask, return_weights=True)
            return output[0].astype(jnp.float32).sum(), (output, weights)

        return jax.value_and_grad(loss, has_aux=True)(layer)

    (loss, (output, weights)), gradients = run(x, mask)
    (alone, _), gradients_alone = run(x[:1], mask[:1])
    assert output.dtype == dtype
    assert np.isfinite(output.astype(jnp.float32)).all()
    assert not weights[1].any()
    assert not weights[0, ..., 2:].any()
    np.testing.assert_allclose(weights[0].sum(axis=-1), 1, atol=1e-6)
    close = 8 * float(jnp.finfo(dtype).eps)
    for got, wanted in zip(
        *map(jax.tree.leaves, ((loss, gradients), (alone, gradients_alone))), strict=True
    ):
        got, wanted = np.float32(got), np.float32(wanted)
        np.testing.assert_allclose(got, wanted, atol=close, rtol=close, equal_nan=False)


def test_dropout_needs_a_key_and_keeps_the_mean():
    layer, x = MultiHeadAttention(8, 2, dropout=0.5, rngs=nnx.Rngs(0)), _inputs(1, 3, 8)
    keys = jax.random.split(jax.random.key(0), 4000)
    dropped = jax.jit(jax.vmap(lambda key: layer(x, dropout_key=key).output))(keys)
    plain = layer(x)
    assert plain.weights is None
    assert not np.allclose(dropped[0], plain.output, atol=0.05)
    np.testing.assert_allclose(dropped.mean(axis=0), plain.output, atol=0.05)


@pytest.mark.parametrize("mask", [np.ones((3, 3), bool), np.ones((1, 3, 3), np.float32)])
def test_an_ambiguous_mask_is_refused(mask):
    with pytest.raises(ValueError, match="A mask"):
        MultiHeadAttention(8, 2, rngs=nnx.Rngs(0))(_inputs(3, 3, 8), mask=mask)


@pytest.mark.parametrize("score", SCORES)
def test_under_rotary_positions_all_but_the_mlp_score_see_only_distance(score):
    assert depends_on_distance_alone(REGISTERED[score], 8) == (score != "mlp")


@pytest.mark.slow
@pytest.mark.parametrize("cached", [False, True])
def test_causal_queries_are_the_last_of_their_keys(cached):
    layer, x = MultiHeadAttention(8, 2, rotary=True, rngs=nnx.Rngs(0)), _inputs(2, 5, 8)
    got = layer(x[:, 3:], x, causal=True, cache=layer.empty_cache(2, 7) if cached else None)
    np.testing.assert_allclose(got.output, layer(x, causal=True).output[:, 3:], atol=1e-5)
    with pytest.raises(ValueError, match="Give their `positions`"):
        layer(x, x[:, 3:], causal=True)
