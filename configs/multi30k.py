"""Multi30k, German to English, from the raw files in data/multi30k/."""

import attnlab


def get_config():
    config = attnlab.load_config("transformer")
    config.data.source_lang = "de"
    config.data.target_lang = "en"
    for split, name in (("train", "train"), ("dev", "val"), ("test", "test_2016_flickr")):
        config.data[split] = f"data/multi30k/{name}.de.gz,data/multi30k/{name}.en.gz"
    return config
