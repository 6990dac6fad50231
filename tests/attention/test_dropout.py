import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnlab.attention.dropout import dropout, split_key

SHAPE = (256, 256)
SIGMA = 1 / 256  # of a correlation between so many independent numbers


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_and_the_mean(rate):
    outputs = np.asarray(dropout(jnp.ones(SHAPE), rate, jax.random.key(0)))
    assert (outputs == 0).mean() == pytest.approx(rate, abs=4 * SIGMA * (rate * (1 - rate)) ** 0.5)
    assert np.unique(outputs) == pytest.approx([0, 1 / (1 - rate)])


def test_masks_are_independent_across_keys_and_positions():
    """Even for keys that differ in one bit, and for keys split from them."""
    keys = [jax.random.key(seed) for seed in range(4)]
    keys += [child for key in keys for child in split_key(key, 3)]
    masks = [np.asarray(dropout(jnp.ones(SHAPE), 0.5, key)) for key in keys]
    masks += [np.roll(masks[0], shift, axis) for shift in (1, 2, 64) for axis in (0, 1)]
    masks += [masks[1][:, np.arange(256) ^ bit] for bit in (1, 2, 3)]
    correlations = np.corrcoef([mask.ravel() for mask in masks]) - np.eye(len(masks))
    assert np.abs(correlations).max() < 4.5 * SIGMA
