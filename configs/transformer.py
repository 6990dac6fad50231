"""A small Transformer for your own parallel text: some 30,000 pairs on a CPU."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.train.optimizer = "muon"
    config.train.steps = 2100
    config.train.learning_rate = 6e-3
    config.train.weight_decay = 0.1
    config.search.beam_size = 5
    return config
