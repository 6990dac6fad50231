"""A Transformer language model with today's usual parts: some 3 million characters on a CPU."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.data.hold_out_test = True
    config.data.vocab_size = 2000
    config.data.window = 128
    config.model.dropout = 0.0
    config.model.encoder.kind = "none"
    config.model.decoder.layers = 4
    config.model.transformer.positions = "rotary"
    config.model.transformer.norm_kind = "rms"
    config.model.transformer.activation = "silu"
    config.model.transformer.gated = True
    config.model.transformer.feed_forward = 344
    config.model.transformer.bias = False
    config.train.optimizer = "muon"
    config.train.schedule = "wsd"
    config.train.steps = 1500
    config.train.batch_tokens = 2048
    config.train.learning_rate = 1e-2
    config.train.weight_decay = 0.1
    return config
