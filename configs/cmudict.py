"""Spelling to sound on CMUdict's standard split, in under two hours. Name the files.

See docs/results.md.
"""

import attnlab


def get_config():
    config = attnlab.load_config("default")
    config.data.train = ""
    config.model.features = 256
    config.model.embedding_features = 96
    config.model.dropout = 0.2
    config.model.encoder.kind = "lstm"
    config.model.encoder.layers = 3
    config.model.decoder.kind = "lstm"
    config.model.decoder.layers = 1
    config.model.attention.score = "dot"
    config.train.optimizer = "adamw"
    config.train.steps = 16_000
    config.train.batch_tokens = 2048
    config.train.learning_rate = 4e-3
    config.train.weight_decay = 0.1
    config.train.patience = 0
    config.search.beam_size = 5
    return config
