"""The Transformer on which training speed is measured. It is not tuned for quality."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.data.vocab_size = 8000
    config.model.features = 256
    config.model.dropout = 0.1
    config.model.encoder.layers = 3
    config.model.decoder.layers = 3
    config.model.attention.heads = 4
    config.model.transformer.feed_forward = 1024
    config.train.steps = 200
    config.train.batch_tokens = 2048
    config.train.learning_rate = 1e-3
    config.train.weight_decay = 0.0
    config.train.log_every = 20
    # The last step is always scored and saved, and no other should be.
    config.train.eval_every = 1_000_000
    config.train.checkpoint_minutes = 0.0
    return config
