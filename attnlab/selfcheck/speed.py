"""How fast a config's model trains here, on random sentences."""

import itertools
import time

import jax
import numpy as np
from ml_collections import ConfigDict

from attnlab import hosts
from attnlab.data.batcher import Batcher, Cursor
from attnlab.data.batches import Sequences
from attnlab.devices import make_mesh
from attnlab.models.build import build_blueprint
from attnlab.training.first_state import new_state
from attnlab.training.optimizer import make_optimizer
from attnlab.training.step import configured_step, state_mesh

_SENTENCE = 25  # tokens
_STEPS = 20


def tokens_per_second(config: ConfigDict) -> float:
    """Real target tokens, over all devices of all hosts, without compilation."""
    train, vocab, mesh = config.train, config.data.vocab_size, make_mesh(jax.devices())
    blueprint, optimizer = build_blueprint(config, None, vocab), make_optimizer(train)
    pairs = 8 * -(-train.batch_tokens // _SENTENCE)
    side = Sequences.of(np.random.default_rng(0).integers(1, vocab, (pairs, _SENTENCE)).tolist())
    batcher = Batcher(
        side,
        side,
        batch_tokens=train.batch_tokens,
        packed=blueprint.takes_packed_rows,
        seed=0,
        row_multiple=mesh.size * train.microbatches,
        host=hosts.index(),
        hosts=hosts.count(),
    )
    batches = [batch for batch, _ in itertools.islice(batcher.batches(Cursor()), _STEPS)]
    step, params = configured_step(config, blueprint, optimizer, mesh), blueprint.initialise(0)
    state = new_state(params, optimizer, state_mesh(mesh, train.parallelism), train.shard_state)
    state, _ = jax.block_until_ready(step(state, batches[0]))

    started, counts = time.perf_counter(), []
    for batch in batches:
        state, metrics = step(state, batch)
        counts.append(metrics.tokens)
    jax.block_until_ready(state)
    return float(sum(jax.device_get(counts)) / (time.perf_counter() - started))
