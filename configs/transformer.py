"""A small Transformer for your own parallel text: some 30,000 pairs on a CPU."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.train.steps = 3300
    config.train.weight_decay = 0.05
    config.search.beam_size = 5
    return config
