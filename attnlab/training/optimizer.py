"""AdamW with clipping, and its learning-rate schedules."""

import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from attnlab.models.blueprint import Params


def make_schedule(train: ConfigDict) -> optax.Schedule:
    """The rate of the update after `step` earlier ones. Neither the first nor the last is 0."""
    peak, warmup = train.learning_rate, train.warmup_steps
    remaining = max(train.steps - warmup, 1)
    decay = {
        "linear": optax.linear_schedule(peak, 0, remaining),
        "cosine": optax.cosine_decay_schedule(peak, remaining),
        "inverse_sqrt": lambda since: peak * jnp.sqrt(max(warmup, 1) / (warmup + since + 1)),
        "constant": optax.constant_schedule(peak),
    }[train.schedule]
    return optax.join_schedules([lambda step: peak * (step + 1) / max(warmup, 1), decay], [warmup])


def _decayed(params: Params) -> dict[str, bool]:
    return {name: value.ndim > 1 for name, value in params.items()}


def make_optimizer(train: ConfigDict) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(),
        optax.adamw(
            make_schedule(train),
            b1=train.adam_b1,
            b2=train.adam_b2,
            eps=train.adam_epsilon,
            weight_decay=train.weight_decay,
            mask=_decayed,
        ),
    )
