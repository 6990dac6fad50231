"""The Extended Neural GPU for your own parallel text. Its cost grows with the length squared."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.model.features = 48
    config.model.dropout = 0.0
    config.model.encoder.kind = "neural_gpu"
    config.model.encoder.layers = 1
    config.model.decoder.kind = "neural_gpu"
    config.model.decoder.layers = 1
    config.train.batch_tokens = 512
    config.train.learning_rate = 5e-3
    config.train.steps = 3300
    config.train.weight_decay = 0.05
    config.search.beam_size = 5
    return config
