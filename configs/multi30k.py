"""Multi30k, German to English. It is downloaded and verified on first use."""

import attnlab


def get_config():
    config = attnlab.load_config("transformer")
    config.data.train = "multi30k:train"
    config.data.source_lang = "de"
    config.data.target_lang = "en"
    return config
