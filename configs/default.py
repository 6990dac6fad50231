"""Spelling to sound on CMUdict, in minutes on a laptop."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.data.train = "cmudict:train"
    config.data.lexicon = True
    config.data.source_tokenizer = "character"
    config.data.target_tokenizer = "whitespace"
    config.model.features = 64
    config.model.encoder.layers = 2
    config.model.decoder.layers = 2
    config.model.dropout = 0.0
    config.train.optimizer = "muon"
    config.train.steps = 3000
    config.train.learning_rate = 8e-3
    config.train.metric = "sequence_error_rate"
    return config
