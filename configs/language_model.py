"""An LSTM language model for your own book: some 3 million characters on a CPU."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.data.hold_out_test = True
    config.data.vocab_size = 2000
    config.model.features = 512
    config.model.embedding_features = 256
    config.model.dropout = 0.15
    config.model.encoder.kind = "none"
    config.model.decoder.kind = "lstm"
    config.model.decoder.layers = 1
    config.train.steps = 1500
    config.train.batch_tokens = 2048
    config.train.learning_rate = 4e-3
    config.train.weight_decay = 0.1
    return config
