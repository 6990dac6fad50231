"""ConvS2S for your own parallel text: some 30,000 pairs on a CPU."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.model.features = 160
    config.model.dropout = 0.1
    config.model.encoder.kind = "convs2s"
    config.model.encoder.layers = 4
    config.model.decoder.kind = "convs2s"
    config.model.decoder.layers = 3
    config.train.steps = 2400
    config.train.weight_decay = 0.05
    config.search.beam_size = 5
    return config
