"""Each mixer and option against a float64 transcription of its equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from attnlab.attention import MixerContext, make_mixer
from attnlab.models.positions import Alibi
from tests.support import softmax

LENGTH, WIDTH, HEADS, SIZE = 11, 8, 2, 4
X = np.random.default_rng(1).normal(size=(LENGTH, WIDTH))
DISTANCE = np.arange(LENGTH) - np.arange(LENGTH)[:, None]


def _mixer(name, causal=True, base=None, attention=(), layer=0, **settings):
    """With random parameters, which it also returns by name."""
    settings |= {"causal": causal, "rotary_base": base, "layer": layer, "use_bias": False}
    settings, random = settings | dict(attention), np.random.default_rng(layer)
    mixer = nnx.eval_shape(lambda: make_mixer(name, WIDTH, HEADS, **settings, rngs=nnx.Rngs(0)))
    mixer = jax.tree.map(lambda x: np.float32(0.6 * random.normal(size=x.shape)), mixer)
    state = nnx.to_flat_state(nnx.state(mixer))
    return mixer, {".".join(path): np.float64(x[...]) for path, x in state}


def _mix(mixer, bias=None, below=None):
    """The layer `below` reads the text backwards, so that its input is another."""

    def run(mixer, below):
        x, tokens = jnp.float32(X)[None], (jnp.ones((1, LENGTH), int), jnp.arange(LENGTH)[None])
        context = MixerContext(None, bias, shared={})
        if below:
            below.mix(x[:, ::-1], *tokens, None, context)
        mixed = mixer.mix(x, *tokens, None, context)
        return mixed.output[0], mixed.weights[0]

    return jax.jit(run)(mixer, below)


def _heads(x):
    return x.reshape(LENGTH, HEADS, -1).swapaxes(0, 1)


def _output(p, heads):
    return np.hstack(list(heads)) @ p["output.kernel"]


def _rms(x, gain, epsilon=1e-6):
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + epsilon) * gain


def _rotated(x, base):
    half = x.shape[-1] // 2
    turns = np.exp(1j * np.arange(LENGTH)[:, None] / base ** (np.arange(half) / half))
    turned = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_with_every_option(causal):
    options = {"qk_norm": True, "soft_cap": 1.5, "sink": True, "output_gate": True}
    mixer, p = _mixer("window", causal, 50.0, options, size=3)
    q, k, v, gate = (_heads(X @ p[f"{name}.kernel"]) for name in ("query", "key", "value", "gate"))
    q, k = _rotated(_rms(q, p["query_norm.scale"]), 50), _rotated(_rms(k, p["key_norm.scale"]), 50)
    scores = 1.5 * np.tanh(q @ k.mT / SIZE**0.5 / 1.5)
    scores -= np.array([2**-4, 2**-8])[:, None, None] * np.abs(DISTANCE)  # ALiBi
    odds = np.exp(scores) * ((DISTANCE > -3) & ((1 if causal else 3) > DISTANCE))
    weights = odds / (odds.sum(axis=-1, keepdims=True) + np.exp(p["sink"])[:, None, None])
    output, got = _mix(mixer, Alibi(HEADS))
    np.testing.assert_allclose(got, weights, atol=1e-5)
    np.testing.assert_allclose(output, _output(p, weights @ v * _sigmoid(gate)), atol=1e-5)


def test_latent_attention_equals_attention_over_expanded_keys_and_values():
    mixer, p = _mixer("latent", base=50.0, rank=3, rotary_features=2)
    c, r = np.split(X @ p["down.kernel"], [3], axis=1)
    c, q = _rms(c, p["norm.scale"]), _heads(X @ p["query.kernel"])
    keys = np.concatenate([c @ p["key_kernel"], [_rotated(r, 50)] * HEADS], axis=-1)
    queries = np.concatenate([q[..., :SIZE], _rotated(q[..., SIZE:], 50)], axis=-1)
    weights = softmax(np.where(DISTANCE <= 0, queries @ keys.mT / (SIZE + 2) ** 0.5, -np.inf))
    np.testing.assert_allclose(
        _mix(mixer)[0], _output(p, weights @ c @ p["value_kernel"]), atol=1e-5
    )
    assert (
        sum(x.size for x in jax.tree.leaves(mixer.initial_state(1, 100, jnp.float32)))
        == 100 * (3 + 2) + 1
    )


@pytest.mark.parametrize(
    ("name", "decay", "causal", "more"),
    [
        ("gated_linear", "channel", False, {}),
        ("gated_delta", "head", True, {"block": "gated_linear"}),
        ("gated_delta", "head", True, {"block": "gated_linear", "negative_eigenvalues": True}),
    ],
)
def test_gated_linear_attention_and_the_weights_that_it_shows(name, decay, causal, more):
    mixer, p = _mixer(name, causal, decay=decay, kernel=2, **more)
    inputs = X @ p["inputs.kernel"]
    mixed = p["taps"][0] * np.pad(inputs, [(1, 0), (0, 0)])[:-1] + p["taps"][1] * inputs
    q, k, v = map(_heads, np.split(mixed * _sigmoid(mixed), 3, axis=1))
    decays = _heads(_sigmoid(-(X @ p["decay_down.kernel"] + p["decay_bias"])))  # exp(-softplus)
    if name == "gated_delta":
        q, k = (x / np.sqrt((x**2).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    heads = np.zeros_like(v)
    for h in range(HEADS):
        for order in [range(LENGTH), range(LENGTH)[::-1]][: 2 - causal]:
            s = np.zeros((SIZE, SIZE))
            for t in order:
                s, u = decays[h, t][:, None] * s, v[h, t]
                if name == "gated_delta":
                    beta = (2 if "negative_eigenvalues" in more else 1) * _sigmoid(
                        X[t] @ p["beta.kernel"]
                    )[h]
                    u = beta * (u - s.T @ k[h, t])
                s = s + np.outer(k[h, t], u)
                heads[h, t] += s.T @ q[h, t] / SIZE**0.5
    gate, (output, weights) = _heads(X @ p["gate.kernel"]), _mix(mixer)
    wanted = _output(p, _rms(heads, p["norm.scale"]) * gate * _sigmoid(gate))
    np.testing.assert_allclose(output, wanted, atol=2e-4)
    np.testing.assert_allclose(weights @ v, heads, atol=1e-5)


@pytest.mark.parametrize("name", ["window", "gated_linear", "gated_delta", "mamba2", "rwkv7"])
def test_a_step_is_the_same_program_at_any_length(name):
    mixer, one = _mixer(name)[0], jnp.ones((1, 1), int)

    def step(capacity):
        state = jax.eval_shape(lambda: mixer.initial_state(1, capacity, jnp.float32))
        return jax.make_jaxpr(
            lambda m, s: m.mix(jnp.ones((1, 1, WIDTH)), one, one, s, MixerContext()).state
        )(mixer, state)

    assert str(step(100)) == str(step(10_000))


def test_latent_attention_trains_in_about_the_memory_of_attention():
    def kept_for_the_gradient(name):
        mixer = nnx.eval_shape(lambda: make_mixer(name, 512, 8, rngs=nnx.Rngs(0)))
        tokens = jnp.ones((8, 2048), int), jnp.arange(2048)[None]

        def back(mixer, x):
            return jax.vjp(lambda m: m.mix(x, *tokens, None, MixerContext()).output, mixer)[1]

        kept = jax.eval_shape(back, mixer, jax.ShapeDtypeStruct((8, 2048, 512), "float32"))
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))

    assert kept_for_the_gradient("latent") < 1.5 * kept_for_the_gradient("attention")


# The gallery


def _projected(p, x=X):
    return (_heads(x @ p[f"{name}.kernel"]) for name in ("query", "key", "value"))


def _softmax_over(visible, scores):
    return softmax(np.where(visible, scores, -np.inf))


def _assert_attends(got, p, weights, values):
    np.testing.assert_allclose(got[1], weights, atol=1e-5)
    np.testing.assert_allclose(got[0], _output(p, weights @ values), atol=2e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_forgetting(causal):
    mixer, p = _mixer("forgetting", causal)
    (q, k, v), f = _projected(p), _sigmoid(X @ p["forget.kernel"] + p["forget_bias"])
    scores = q @ k.mT / SIZE**0.5
    for i, j in np.ndindex(LENGTH, LENGTH):
        scores[:, i, j] += np.log(f[min(i, j) + 1 : max(i, j) + 1]).sum(axis=0)
    _assert_attends(_mix(mixer), p, _softmax_over((DISTANCE <= 0) | (not causal), scores), v)


def test_differential():
    """Attention's two heads make one head, with two maps of the full size."""
    mixer, p = _mixer("differential", base=50.0, layer=2)
    (q, k, _), lambda_0 = _projected(p), 0.8 - 0.6 * np.exp(-0.6)
    first, second = _softmax_over(DISTANCE <= 0, _rotated(q, 50) @ _rotated(k, 50).mT / SIZE**0.5)
    a, b, c, d = p["lambdas"].reshape(4, SIZE)
    weights = first - (np.exp(a @ b) - np.exp(c @ d) + lambda_0) * second
    output, got = _mix(mixer)
    np.testing.assert_allclose(got, weights[None], atol=1e-5)
    head = _rms(weights @ X @ p["value.kernel"], p["norm.scale"], 1e-5) * (1 - lambda_0)
    np.testing.assert_allclose(output, head @ p["output.kernel"], atol=2e-5)


def test_differential_with_all_heads():
    mixer, p = _mixer("differential", base=50.0, layer=2, all_heads=True)
    q, k, v = _projected(p)
    q, k, lambda_0 = _rotated(q, 50), _rotated(k, 50), 0.8 - 0.6 * np.exp(-0.6)
    halves = (q[..., n::2] @ k[..., n::2].mT / (SIZE / 2) ** 0.5 for n in (0, 1))
    first, second = (_softmax_over(DISTANCE <= 0, scores) for scores in halves)
    a, b, c, d = p["lambdas"].reshape(4, -1)
    weights = first - (np.exp(a @ b) - np.exp(c @ d) + lambda_0) * second
    output, got = _mix(mixer)
    np.testing.assert_allclose(got, weights, atol=1e-5)
    heads = _rms(weights @ v, p["norm.scale"]) * (1 - lambda_0)
    np.testing.assert_allclose(output, _output(p, heads), atol=2e-5)


def test_value_residual():
    (first, below), (mixer, p) = (_mixer("value_residual", layer=n) for n in (0, 3))
    q, k, v = _projected(p)
    v = p["own_share"] * v + (1 - p["own_share"]) * _heads(X[::-1] @ below["value.kernel"])
    weights = _softmax_over(DISTANCE <= 0, q @ k.mT / SIZE**0.5)
    _assert_attends(_mix(mixer, below=first), p, weights, v)


def test_shared_kv():
    (owner, below), (mixer, p) = (_mixer("shared_kv", base=50.0, layer=n) for n in (2, 3))
    assert p.keys() == {"query.kernel", "output.kernel"}
    q, (_, k, v) = _heads(X @ p["query.kernel"]), _projected(below, X[::-1])
    weights = _softmax_over(DISTANCE <= 0, _rotated(q, 50) @ _rotated(k, 50).mT / SIZE**0.5)
    _assert_attends(_mix(mixer, below=owner), p, weights, v)


@pytest.mark.parametrize("causal", [False, True])
def test_block_sparse(causal):
    mixer, p = _mixer("block_sparse", causal, 50.0, size=2, top_k=2)
    q, k, v = _projected(p)
    q, k, block = _rotated(q, 50), _rotated(k, 50), np.arange(LENGTH) // 2
    visible = np.zeros((HEADS, LENGTH, LENGTH), bool)
    for h, i in np.ndindex(HEADS, LENGTH):
        others = set(range(block[i] if causal else block[-1] + 1)) - {block[i]}
        gates = {n: q[h, i] @ k[h, block == n].mean(axis=0) for n in others}
        visible[h, i] = np.isin(block, [block[i], *sorted(gates, key=gates.get)[-2:]])
    weights = _softmax_over(visible & ((DISTANCE <= 0) | (not causal)), q @ k.mT / SIZE**0.5)
    _assert_attends(_mix(mixer), p, weights, v)


def test_sigmoid():
    mixer, p = _mixer("sigmoid", length=20)
    q, k, v = _projected(p)
    weights = _sigmoid(q @ k.mT / SIZE**0.5 - np.log(20)) * (DISTANCE <= 0)
    _assert_attends(_mix(mixer), p, weights, v)


@pytest.mark.parametrize(("causal", "own_key"), [(False, False), (True, False), (True, True)])
def test_stick_breaking(causal, own_key):
    mixer, p = _mixer("stick_breaking", causal, own_key=own_key)
    q, k, v = _projected(p)
    shares, weights = _sigmoid(q @ k.mT / SIZE**0.5), np.zeros((HEADS, LENGTH, LENGTH))
    for i in range(LENGTH):
        stick = np.ones(HEADS)
        keys = [j for j in range(i + 1 if causal else LENGTH) if own_key or j != i]
        for _, j in sorted((abs(j - i), j) for j in keys):
            weights[:, i, j] = stick * shares[:, i, j]
            stick -= weights[:, i, j]
    _assert_attends(_mix(mixer), p, weights, v)


@pytest.mark.parametrize("causal", [False, True])
def test_cope(causal):
    mixer, p = _mixer("cope", causal, positions=4)
    q, k, v = _projected(p)
    scores, by_count = q @ k.mT / SIZE**0.5, q @ p["position_vectors"]
    gates = _sigmoid(scores)
    for h, i, j in np.ndindex(HEADS, LENGTH, LENGTH):
        count = gates[h, i, min(i, j) : max(i, j) + 1].sum()
        scores[h, i, j] += np.interp(count, range(4), by_count[h, i])
    _assert_attends(_mix(mixer), p, _softmax_over((DISTANCE <= 0) | (not causal), scores), v)


def _unit(x):
    return x / np.sqrt((x**2).sum(axis=-1, keepdims=True) + 1e-6)


def _previous(x):
    return np.pad(x, [(1, 0), (0, 0)])[:-1]


def test_delta_product():
    mixer, p = _mixer("delta_product", steps=3, kernel=2)
    inputs = X @ p["inputs.kernel"]
    mixed = p["taps"][0] * _previous(inputs) + p["taps"][1] * inputs
    borders = np.cumsum([6, 6, 12, 6, 12, 6])  # keys have 3 features a head, and values 6
    q, *keys_and_values = map(_heads, np.split(mixed * _sigmoid(mixed), borders, axis=1))
    steps = np.logaddexp(0, X @ p["decay_down.kernel"] + p["decay_bias"])
    decays = np.exp(-np.exp(p["log_rate"]) * steps)
    betas, heads = _heads(2 * _sigmoid(X @ p["beta.kernel"])), np.zeros((HEADS, LENGTH, 6))
    for h in range(HEADS):
        s = np.zeros((3, 6))
        for t in range(LENGTH):
            s = decays[t, h] * s
            for n, beta in enumerate(betas[h, t]):
                k, v = _unit(keys_and_values[2 * n][h, t]), keys_and_values[2 * n + 1][h, t]
                s = (np.eye(3) - beta * np.outer(k, k)) @ s + beta * np.outer(k, v)
            heads[h, t] = s.T @ _unit(q[h, t]) / 3**0.5
    gate = _heads(X @ p["gate.kernel"])
    wanted = _output(p, _rms(heads, p["norm.scale"], 1e-5) * gate * _sigmoid(gate))
    np.testing.assert_allclose(_mix(mixer)[0], wanted, atol=1e-4)


def test_rwkv7():
    """The state is the paper's: values by keys, multiplied from the right."""
    (first, below), (mixer, p) = (_mixer("rwkv7", layer=n) for n in (0, 1))

    def mixes(p, x):
        return x + p["shift_gain"][:, None] * (_previous(x) - x)

    def low_rank(name, x, f=lambda x: x):
        return f(x @ p[f"{name}.down.kernel"]) @ p[f"{name}.up.kernel"] + p.get(f"{name}.bias", 0)

    for_r, for_w, for_k, for_v, for_a, for_g = mixes(p, X)
    r, k, v = for_r @ p["query.kernel"], for_k @ p["key.kernel"], for_v @ p["value.kernel"]
    first_values = mixes(below, X[::-1])[3] @ below["value.kernel"]
    v += (first_values - v) * _sigmoid(low_rank("first_share", for_v))
    w = np.exp(-np.exp(-0.5) * _sigmoid(low_rank("decay", for_w, np.tanh)))
    a = _sigmoid(low_rank("rate", for_a))
    kappa, k = _unit(_heads(k * p["xi"])), k * (1 + (a - 1) * p["alpha"])
    bonus = _heads(r * k * p["rho"]).sum(axis=-1, keepdims=True) * _heads(v)
    (r, w, k, v, a), heads = map(_heads, (r, w, k, v, a)), np.zeros((HEADS, LENGTH, SIZE))
    for h in range(HEADS):
        s = np.zeros((SIZE, SIZE))
        for t in range(LENGTH):
            transition = np.diag(w[h, t]) - np.outer(kappa[h, t], a[h, t] * kappa[h, t])
            s = s @ transition + np.outer(v[h, t], k[h, t])
            heads[h, t] = s @ r[h, t]
    centred = heads - heads.mean(axis=-1, keepdims=True)
    normed = np.hstack(list(_rms(centred, p["head_norm.scale"].reshape(HEADS, 1, -1), SIZE * 1e-5)))
    gated = (normed + p["head_norm.bias"] + np.hstack(list(bonus))) * low_rank(
        "output_gate", for_g, _sigmoid
    )
    np.testing.assert_allclose(_mix(mixer, below=first)[0], gated @ p["output.kernel"], atol=2e-4)
