"""Optimizers, gradient clipping and learning-rate schedules."""

from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import PyTree
from ml_collections import ConfigDict

from attnlab.attention.registry import Registry
from attnlab.models import build


class Optimizer:
    """Makes an optax transformation. A subclass's keyword-only arguments are its settings."""

    def __call__(
        self, learning_rate: optax.Schedule, matrices: Mapping[str, bool]
    ) -> optax.GradientTransformation:
        """Builds the transformation. `matrices` masks weight decay: it is False for biases and
        gains.

        The gradients that the transformation gets are clipped already.
        """
        raise NotImplementedError


OPTIMIZERS = Registry(Optimizer)
register_optimizer = OPTIMIZERS.register
CHOICES = {**build.CHOICES, "train.optimizer": OPTIMIZERS}


@register_optimizer("adamw")
class AdamW(Optimizer):
    def __init__(
        self, *, adam_b1: float, adam_b2: float, adam_epsilon: float, weight_decay: float
    ) -> None:
        self._adam, self._decay = (adam_b1, adam_b2, adam_epsilon), weight_decay

    def __call__(
        self, learning_rate: optax.Schedule, matrices: Mapping[str, bool]
    ) -> optax.GradientTransformation:
        return optax.adamw(learning_rate, *self._adam, weight_decay=self._decay, mask=matrices)


@register_optimizer("muon")
class Muon(AdamW):
    """Muon (Jordan et al., 2024) for the kernels of the layers, and AdamW for all else.

    update = 0.2 sqrt(longer side) x the orthogonal matrix nearest to the Nesterov momentum

    That is about as large as AdamW's update, so both share the rate and the weight decay.
    """

    def __call__(
        self, learning_rate: optax.Schedule, matrices: Mapping[str, bool]
    ) -> optax.GradientTransformation:
        muon = optax.chain(optax.trace(0.95, nesterov=True), optax.stateless(_orthogonalised))
        rules = {"muon": muon, "adam": optax.scale_by_adam(*self._adam)}
        labels = {n: "muon" if matrices[n] and n.endswith("kernel") else "adam" for n in matrices}
        return optax.chain(
            optax.partition(rules, labels),
            optax.add_decayed_weights(self._decay, matrices),
            optax.scale_by_learning_rate(learning_rate),
        )


def _orthogonalised(updates: PyTree, params: PyTree) -> PyTree:
    """Takes five Newton-Schulz steps on each matrix. Those of one shape go in one batch."""
    leaves, structure = jax.tree.flatten(updates)
    flat = [leaf.reshape(-1, leaf.shape[-1]) for leaf in leaves]
    wide = [x.T if len(x) > x.shape[1] else x for x in flat]
    for shape in dict.fromkeys(x.shape for x in wide):
        members = [index for index, x in enumerate(wide) if x.shape == shape]
        x = jnp.stack([wide[index] for index in members])
        x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-7
        for _ in range(5):
            square = _product(x, x.mT)
            x = 3.4445 * x + _product(-4.775 * square + 2.0315 * _product(square, square), x)
        for index, orthogonal in zip(members, 0.2 * shape[1] ** 0.5 * x, strict=True):
            leaves[index] = (orthogonal if shape == flat[index].shape else orthogonal.T).reshape(
                leaves[index].shape
            )
    return jax.tree.unflatten(structure, leaves)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiplies behind a barrier, without which XLA on some CPUs makes slow fused loops."""
    return jax.lax.optimization_barrier(left @ right)


def make_schedule(train: ConfigDict, peak: ArrayLike | None = None) -> optax.Schedule:
    """Gives the learning rate after `step` updates. Neither the first nor the last rate is 0."""
    peak, warmup = train.learning_rate if peak is None else peak, train.warmup_steps
    remaining = max(train.steps - warmup, 1)
    wsd_fall = min(max(train.steps / 5, 1), remaining)  # a long warm-up leaves less than a fifth
    decay = {
        "linear": optax.linear_schedule(peak, 0, remaining),
        "cosine": optax.cosine_decay_schedule(peak, remaining),
        "inverse_sqrt": lambda since: peak * jnp.sqrt(max(warmup, 1) / (warmup + since + 1)),
        "wsd": lambda since: peak * jnp.clip((remaining - since) / wsd_fall, 0, 1),
        "constant": optax.constant_schedule(peak),
    }[train.schedule]
    return optax.join_schedules([lambda step: peak * (step + 1) / max(warmup, 1), decay], [warmup])


def make_optimizer(
    train: ConfigDict,
    construct: Callable[[], Optimizer],
    matrices: Mapping[str, bool],
    frozen: Collection[str] = (),
) -> optax.GradientTransformation:
    """Adds clipping and the schedule to an optimizer, which keeps no state for `frozen` parameters.

    The result's `update` takes the `peak` learning rate, so that one compiled step serves all
    rates.
    """

    def trained(tree: Mapping[str, PyTree]) -> dict[str, PyTree]:
        return {name: leaf for name, leaf in tree.items() if name not in frozen}

    def with_peak(peak: ArrayLike | None) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
        return optax.chain(clip, construct()(make_schedule(train, peak), trained(matrices)))

    def update(
        gradients: PyTree, state: PyTree, params: PyTree, peak: ArrayLike | None = None
    ) -> PyTree:
        return with_peak(peak).update(gradients, state, params)

    def init(params: PyTree) -> PyTree:
        return with_peak(None).init(trained(params))

    return optax.GradientTransformationExtraArgs(init, update)
