import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnlab.attention import linear_attention, linear_attention_recurrence
from tests.support import ROOT

GIVEN = dict(np.load(ROOT / "tests/fixtures/linear_attention_reference.npz"))


@pytest.mark.parametrize("decay", ["head", "channel"])
@pytest.mark.parametrize("rule", ["linear", "delta"])
def test_both_forms_match_the_reference_and_have_equal_gradients(rule, decay):
    inputs = [GIVEN[name] for name in ("queries", "keys", "values", f"log_decay_{decay}")]
    inputs += [GIVEN["beta"] if rule == "delta" else None, GIVEN["state"]]
    wanted = GIVEN[f"out_{rule}_{decay}"], GIVEN[f"state_{rule}_{decay}"]

    def run(function):
        results, back = jax.vjp(function, *inputs)
        return results, back(jax.tree.map(jnp.cos, wanted))

    both = [
        jax.jit(run, static_argnums=0)(f) for f in (linear_attention, linear_attention_recurrence)
    ]
    for results, _ in both:
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=0), results, wanted
        )
    for got, exact in zip(*(jax.tree.leaves(gradients) for _, gradients in both), strict=True):
        np.testing.assert_allclose(got, exact, atol=1e-4, rtol=1e-4, equal_nan=False)


def test_axes_in_another_order_are_refused():
    queries, keys, values = (GIVEN[name] for name in ("queries", "keys", "values"))
    with pytest.raises(ValueError, match="batch, length, heads"):
        linear_attention(queries, keys, values, GIVEN["log_decay_head"].swapaxes(1, 2))


def test_one_key_over_and_over_stays_exact_without_lapack():
    """The worst case for the chunk's triangular system. LAPACK's solver could deadlock."""
    keys, zeros = np.full((1, 70, 1, 4), 0.5, np.float32), np.zeros((1, 70, 1), np.float32)
    inputs = (
        keys,
        keys,
        np.float32(np.random.default_rng(0).normal(size=keys.shape)),
        zeros,
        zeros + 1,
    )
    chunked = jax.jit(linear_attention)
    np.testing.assert_allclose(chunked(*inputs)[0], inputs[2] / 2, atol=1e-5)
    assert "lapack" not in chunked.lower(*inputs).as_text()


def test_segments_restart_the_state_and_padding_keeps_it():
    inputs = [GIVEN[name][:1, :50] for name in ("queries", "keys", "values", "log_decay_head")]
    inputs.append(GIVEN["beta"][:1, :50])
    segments = np.repeat([[1, 2, 0]], [20, 25, 5], axis=1)
    outputs, last = linear_attention(*inputs, GIVEN["state"][:1], segments)
    first = linear_attention_recurrence(*(x[:, :20] for x in inputs), GIVEN["state"][:1])
    second = linear_attention_recurrence(*(x[:, 20:45] for x in inputs))
    np.testing.assert_allclose(outputs[:, :45], np.hstack([first[0], second[0]]), atol=1e-5)
    np.testing.assert_allclose(last, second[1], atol=1e-5)
