"""ByteNet for your own parallel text: some 30,000 pairs on a CPU."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.model.features = 192
    config.model.embedding_features = 128
    config.model.dropout = 0.1
    config.model.encoder.kind = "bytenet"
    config.model.encoder.layers = 8
    config.model.decoder.kind = "bytenet"
    config.model.decoder.layers = 5
    config.train.learning_rate = 5e-3
    config.train.steps = 3300
    config.train.weight_decay = 0.05
    config.search.beam_size = 5
    return config
