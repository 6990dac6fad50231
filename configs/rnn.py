"""An LSTM encoder-decoder with attention for your own parallel text: some 30,000 pairs on a CPU."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.model.features = 256
    config.model.embedding_features = 128
    config.model.dropout = 0.2
    config.model.encoder.kind = "lstm"
    config.model.encoder.layers = 1
    config.model.decoder.kind = "lstm"
    config.model.decoder.layers = 1
    config.model.attention.score = "mlp"
    config.model.attention.mlp_features = 128
    config.train.steps = 4500
    config.train.learning_rate = 5e-3
    config.train.weight_decay = 0.05
    config.search.beam_size = 5
    return config
