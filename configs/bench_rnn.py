"""The LSTM encoder-decoder on which training speed is measured. It is not tuned for quality."""

import attnlab


def get_config():
    config = attnlab.load_config("bench_transformer")
    config.model.encoder.kind = "lstm"
    config.model.encoder.layers = 1
    config.model.decoder.kind = "lstm"
    config.model.decoder.layers = 1
    config.model.attention.score = "mlp"
    config.model.attention.mlp_features = 256  # OpenNMT-py's is always the decoder's width
    return config
