"""Transformer base on WMT14 English to German, with the recipe of Vaswani et al. (2017)."""

import attnlab


def get_config():
    config = attnlab.base_config()
    config.data.train = "tfds:wmt14_translate/de-en:train"
    config.data.dev = "tfds:wmt14_translate/de-en:validation"
    config.data.test = "tfds:wmt14_translate/de-en:test"
    config.data.source_lang = "en"
    config.data.target_lang = "de"
    config.data.vocab_size = 37_000
    config.data.tokenizer_sample = 1_000_000
    config.model.features = 512
    config.model.encoder.layers = 6
    config.model.decoder.layers = 6
    config.model.attention.heads = 8
    config.model.transformer.norm = "post"
    config.train.steps = 100_000  # the warm-up follows, with 4,000
    config.train.batch_tokens = 25_000
    config.train.schedule = "inverse_sqrt"
    config.train.learning_rate = (512 * 4000) ** -0.5
    config.train.adam_epsilon = 1e-9
    config.train.weight_decay = 0.0
    config.train.clip_norm = 0.0
    config.train.dtype = "bfloat16"
    config.train.patience = 0
    config.train.checkpoint_every = 1500  # the paper's 10 minutes, at its 0.4 s a step
    config.train.keep = 5
    config.search.beam_size = 4
    config.search.alpha = 0.6
    config.search.length_penalty = "gnmt"
    config.search.length_ratio = 1.0
    config.search.length_margin = 50
    return config
