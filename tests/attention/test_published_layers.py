"""The published linear blocks against transformers' layers, in outputs and in gradients."""

import jax
import numpy as np
import pytest
from flax import nnx

from attnlab.attention import make_mixer
from tests.support import ROOT

STORED = dict(np.load(ROOT / "tests/fixtures/published_layers.npz"))
SETTINGS = {"mamba2": {"head_size": 8, "state_size": 6, "groups": 2}}


# Each function renames and rearranges their tensors, and so serves for the gradients too.


def _gated_delta(theirs):
    return {
        "inputs.kernel": theirs["in_proj_qkv.weight"].T,
        "taps": theirs["conv1d.weight"][:, 0].T,
        "decay_down.kernel": theirs["in_proj_a.weight"].T,
        "decay_bias": theirs["dt_bias"],
        "log_rate": theirs["A_log"],
        "beta.kernel": theirs["in_proj_b.weight"].T,
        "norm.scale": theirs["norm.weight"],
        "gate.kernel": theirs["in_proj_z.weight"].T,
        "output.kernel": theirs["out_proj.weight"].T,
    }


def _kda(theirs):
    return {
        "inputs.kernel": np.vstack([theirs[f"{x}_proj.weight"] for x in "qkv"]).T,
        "taps": theirs["conv1d.weight"][:, 0].T,
        "decay_down.kernel": theirs["forget_gate.f_a_proj.weight"].T,
        "decay_up.kernel": theirs["forget_gate.f_b_proj.weight"].T,
        "decay_bias": theirs["forget_gate.dt_bias"],
        "log_rate": theirs["forget_gate.A_log"].ravel(),
        "beta.kernel": theirs["b_proj.weight"].T,
        "norm.scale": theirs["o_norm.weight"],
        "gate_down.kernel": theirs["g_a_proj.weight"].T,
        "gate.kernel": theirs["g_b_proj.weight"].T,
        "output.kernel": theirs["o_proj.weight"].T,
    }


def _mamba2(theirs):
    def as_c_b_x(x_b_c):
        return np.concatenate(np.split(x_b_c, [32, 44])[::-1]).T

    gate, inputs, decay = np.split(theirs["in_proj.weight"], [32, 88])
    return {
        "inputs.kernel": as_c_b_x(inputs),
        "taps": as_c_b_x(theirs["conv1d.weight"][:, 0]),
        "taps_bias": as_c_b_x(theirs["conv1d.bias"]),
        "decay_down.kernel": decay.T,
        "decay_bias": theirs["dt_bias"],
        "log_rate": theirs["A_log"],
        "skip": theirs["D"],
        "norm_gain": theirs["norm.weight"],
        "gate.kernel": gate.T,
        "output.kernel": theirs["out_proj.weight"].T,
    }


def _under(prefix):
    return {name.removeprefix(prefix): x for name, x in STORED.items() if name.startswith(prefix)}


@pytest.mark.parametrize("as_ours", [_gated_delta, _kda, _mamba2])
def test_outputs_and_gradients_equal_those_of_transformers(as_ours):
    name = as_ours.__name__[1:]
    theirs, their_gradients = _under(f"{name}/"), _under(f"{name}/gradient/")
    mixer = make_mixer(name, 16, 2, **SETTINGS.get(name, {}), rngs=nnx.Rngs(0))
    graph, first = nnx.split(mixer)
    params = as_ours(theirs)
    assert {".".join(path): x.shape for path, x in nnx.to_flat_state(first)} == {
        key: x.shape for key, x in params.items()
    }

    @jax.jit
    def with_gradients(params, x):
        def run(params, x):
            state = nnx.from_flat_state({tuple(key.split(".")): y for key, y in params.items()})
            return nnx.merge(graph, state)(x)

        output, back = jax.vjp(run, params, x)
        return output, *back(x)

    output, gradients, by_input = with_gradients(params, theirs["x"])
    np.testing.assert_allclose(output, theirs["y"], atol=1e-4, rtol=0)
    wanted = as_ours(their_gradients) | {"x": their_gradients["x"]}
    for key, got in (gradients | {"x": by_input}).items():
        scale = max(np.abs(wanted[key]).max(), 1)  # a weight's gradient is a sum over 150 tokens
        np.testing.assert_allclose(got, wanted[key], atol=1e-4 * scale, rtol=0, err_msg=key)
