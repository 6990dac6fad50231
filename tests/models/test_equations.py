"""Whole models against float64 transcriptions of their equations."""

import jax
import numpy as np
import pytest

from attnlab.models.build import build_graph
from attnlab.models.positions import bucket_starts
from tests.support import batch_of, config_of, softmax

SOURCE, TARGET, WIDTH = [3, 4, 5, 6, 1], [7, 3, 8, 1], 8


def _model(**values):
    sizes = {"model__encoder__layers": 1, "model__decoder__layers": 1, "model__features": WIDTH}
    graph = build_graph(config_of(**sizes | values), None, 9)
    random = np.random.default_rng(0)
    params = {name: 0.4 * random.normal(size=x.shape) for name, x in graph.shapes.items()}
    model = graph.bind({name: x.astype(np.float32) for name, x in params.items()})
    return model, params


def _logits(model):
    return jax.jit(lambda batch: model(batch))(batch_of([(SOURCE, TARGET)]))[0, : len(TARGET)]


def _linear(p, name, x):
    return x @ p[f"{name}.kernel"] + p.get(f"{name}.bias", 0)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _cell(kind, wx, uh, state):
    if kind == "rnn":
        return [np.tanh(wx + uh)]
    if kind == "gru":
        (xr, xz, xn), (hr, hz, hn) = np.split(wx, 3), np.split(uh, 3)
        z = _sigmoid(xz + hz)
        return [(1 - z) * np.tanh(xn + _sigmoid(xr + hr) * hn) + z * state[0]]
    i, f, g, o = np.split(wx + uh, 4)
    c = _sigmoid(f + 1) * state[1] + _sigmoid(i) * np.tanh(g)
    return [_sigmoid(o) * np.tanh(c), c]


@pytest.mark.parametrize("score", ["none", "dot"])
@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_recurrent_encoder_decoder(kind, score):
    model, p = _model(
        model__encoder__kind=kind, model__decoder__kind=kind, model__attention__score=score
    )
    table = p["target_table"]

    def advance(name, token, state, extra=0):
        wx = _linear(p, f"{name}.input", table[token] * WIDTH**0.5) + extra
        return _cell(kind, wx, _linear(p, f"{name}.recurrent", state[0]), state)

    def read(name, tokens):
        states = [[np.zeros(WIDTH // 2)] * 2]
        for token in tokens:
            states.append(advance(name, token, states[-1]))
        return np.array(states[1:])

    forward, backward = read("encoder.layers.0.0", SOURCE), read("encoder.layers.0.1", SOURCE[::-1])
    h = np.concatenate([forward[:, 0], backward[::-1, 0]], axis=1)
    state, c, wanted = np.concatenate([forward[-1], backward[-1]], axis=1), np.zeros(WIDTH), []
    for previous in [0, *TARGET[:-1]]:
        fed = 0 if score == "none" else _linear(p, "decoder.feed", c)
        state = advance("decoder.layers.0", previous, state, fed)
        output = s = state[0]
        if score != "none":
            c = softmax(h @ s) @ h
            output = np.tanh(_linear(p, "decoder.combine", np.concatenate([s, c])))
        wanted.append(table @ output + p["output_bias"])
    np.testing.assert_allclose(_logits(model), wanted, atol=1e-5)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_transformer(norm):
    model, p = _model(model__transformer__norm=norm, model__attention__heads=2)

    def layer_norm(name, x):
        x = x - x.mean(axis=1, keepdims=True)
        x = x / np.sqrt(x.var(axis=1, keepdims=True) + 1e-6)
        return x * p[f"{name}.scale"] + p[f"{name}.bias"]

    def residual(name, x, f):
        name = f"{name}_residual.norm"
        return x + f(layer_norm(name, x)) if norm == "pre" else layer_norm(name, x + f(x))

    def attend(name, x, memory, causal=False):
        q = _linear(p, f"{name}.query", x)
        k, v = (_linear(p, f"{name}.{part}", memory) for part in ("key", "value"))
        hidden = np.where(np.tri(len(q), len(k)) if causal else 1, 0, -np.inf)
        heads = [softmax(q[:, h] @ k[:, h].T / 2 + hidden) @ v[:, h] for h in np.s_[:4, 4:]]
        return _linear(p, f"{name}.output", np.concatenate(heads, axis=1))

    def stack(side, tokens, memory=None):
        angles = np.arange(len(tokens))[:, None] / 10000 ** (np.arange(4) / 4)
        x = p["target_table"][tokens] * WIDTH**0.5 + np.hstack([np.sin(angles), np.cos(angles)])
        at, causal = f"{side}.stack.layers.0", memory is not None
        x = residual(f"{at}.self", x, lambda y: attend(f"{at}.self_attention", y, y, causal))
        if causal:
            x = residual(f"{at}.cross", x, lambda y: attend(f"{at}.cross_attention", y, memory))
        net = f"{at}.feed_forward"
        x = residual(
            net, x, lambda y: _linear(p, f"{net}.contract", _linear(p, f"{net}.expand", y).clip(0))
        )
        return layer_norm(f"{side}.stack.final_norm", x) if norm == "pre" else x

    states = stack("decoder", [0, *TARGET[:-1]], stack("encoder", SOURCE))
    wanted = states @ p["target_table"].T + p["output_bias"]
    np.testing.assert_allclose(_logits(model), wanted, atol=1e-5)


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_padding_never_reaches_a_bidirectional_state(kind):
    model, _ = _model(model__encoder__kind=kind, model__encoder__layers=2)
    encode = jax.jit(model.encode)
    short, long = (encode(batch_of([([3, 4, 5], [1])], width=w).source) for w in (4, 16))
    np.testing.assert_allclose(short.states[:, :3], long.states[:, :3], atol=1e-6)
    np.testing.assert_allclose(short.extras["last_state"], long.extras["last_state"], atol=1e-6)
    np.testing.assert_allclose(short.summary, long.summary, atol=1e-6)


def _convolve(p, name, x, offsets):
    def at(i):
        return x[i] if 0 <= i < len(x) else np.zeros(x.shape[1])

    taps = [np.concatenate([at(i + offset) for offset in offsets]) for i in range(len(x))]
    return _linear(p, f"{name}.linear", np.array(taps))


def _norm(p, name, x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return x * p[f"{name}.scale"] + p[f"{name}.bias"]


def _family(kind, layers, **values):
    sides = {"kind": kind, "layers": layers}
    each = {f"model__{s}__{key}": x for s in ("encoder", "decoder") for key, x in sides.items()}
    model, p = _model(**each, **values)
    source, target = (p["target_table"][ids] * WIDTH**0.5 for ids in (SOURCE, [0, *TARGET[:-1]]))
    return model, p, source, target


def _assert_logits(model, p, states):
    wanted = states @ p["target_table"].T + p["output_bias"]
    np.testing.assert_allclose(_logits(model), wanted, atol=5e-5)


def test_convs2s():
    model, p, source, target = _family("convs2s", 2, model__attention__score="dot")
    half = 0.5**0.5

    def gated(name, x, offsets):
        a, b = np.split(_convolve(p, name, x, offsets), 2, axis=1)
        return a * _sigmoid(b)

    def placed(side, x):
        return (x + p[f"{side}.positions.table.embedding"][: len(x)] * WIDTH**0.5) * half

    z = e = placed("encoder", source)
    for layer in range(2):
        z = (z + gated(f"encoder.layers.{layer}", z, [-1, 0, 1])) * half
    h = g = placed("decoder", target)
    for at in ("decoder.layers.0", "decoder.layers.1"):
        u = gated(f"{at}.convolution", h, [-2, -1, 0])
        c = softmax((_linear(p, f"{at}.query", u) + g) * half @ z.T) @ ((z + e) * half)
        h = (h + (u + _linear(p, f"{at}.context", c)) * half) * half
    _assert_logits(model, p, h)


def test_bytenet():
    unfolding = {"model__unfolding__ratio": 1.5, "model__unfolding__margin": 1}
    model, p, source, target = _family("bytenet", 3, model__bytenet__max_dilation=2, **unfolding)

    def stack(side, x, taps):
        angles = np.arange(len(x))[:, None] / 10000 ** (np.arange(4) / 4)
        x = _linear(p, f"{side}.stack.input", x) + np.hstack([np.sin(angles), np.cos(angles)])
        for layer, dilation in enumerate([1, 2, 1]):
            at = f"{side}.stack.blocks.{layer}"
            y = _linear(p, f"{at}.contract", _norm(p, f"{at}.norms.0", x).clip(0))
            y = _norm(p, f"{at}.norms.1", y).clip(0)
            y = _convolve(p, f"{at}.convolution", y, dilation * np.array(taps))
            x = x + _linear(p, f"{at}.expand", _norm(p, f"{at}.norms.2", y).clip(0))
        return _norm(p, f"{side}.stack.final_norm", x)

    columns = stack("encoder", np.pad(source, [(0, 4), (0, 0)]), [-1, 0, 1])  # 1.5 x 5 + 1 = 9
    _assert_logits(model, p, stack("decoder", np.hstack([target, columns[:4]]), [-2, -1, 0]))


def test_neural_gpu():
    model, p, source, target = _family("neural_gpu", 2, model__neural_gpu__width=3)
    length = 8  # 1.2 x 5 + 2

    def convolve(kernel, s):
        s = np.pad(s, [(1, 1), (1, 1), (0, 0)])
        return sum(s[c : c + length, r : r + 3] @ kernel[c, r] for c, r in np.ndindex(3, 3))

    def cgru(name, s, tape=(0, 0, 0)):
        kernel, bias = p[f"{name}.kernel"], p[f"{name}.bias"].reshape(3, -1)
        u, r = (_sigmoid(convolve(kernel[..., g, :], s) + bias[g] + tape[g]) for g in (0, 1))
        return u * s + (1 - u) * np.tanh(convolve(kernel[..., 2, :], r * s) + bias[2] + tape[2])

    s, tape, outputs = np.zeros((length, 3, WIDTH)), np.zeros((length + 2, WIDTH)), []
    s[:5, 0] = source
    for _ in SOURCE:
        s = cgru("encoder.layers.1", cgru("encoder.layers.0", s))
    for t, previous in enumerate(target):
        tape[t + 1] = previous
        taps = np.hstack([tape[:-2], tape[1:-1], tape[2:]])
        for layer in range(2):
            read = _linear(p, f"decoder.tape_layers.{layer}", taps).reshape(length, 3, 3, WIDTH)
            s = cgru(f"decoder.layers.{layer}", s, read.swapaxes(0, 1))
        outputs.append(s[t, 0])
    _assert_logits(model, p, _norm(p, "decoder.final_norm", np.array(outputs)))


@pytest.mark.parametrize(("buckets", "limit"), [(32, 128), (16, 128), (4, 12), (2, 3), (7, 100)])
def test_relative_buckets_are_exact(buckets, limit):
    exact, starts = buckets // 2, bucket_starts(buckets, limit)
    for distance in range(2 * limit):
        share = np.log(max(distance, 1) / exact) / np.log(limit / exact) + 1e-12
        wide = min(exact + int(share * (buckets - exact)), buckets - 1)
        assert sum(distance >= start for start in starts) == (
            distance if distance < exact else wide
        )
