"""A pretrained model's settings for generation, in our terms."""

import logging

from attnlab.pretrained.model_files import ModelConfig

log = logging.getLogger(__name__)

# Rules that change which token is chosen, and that a workdir cannot hold, with their "off" values.
_RULES_WHEN_OFF = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "guidance_scale": 1,
    "token_healing": False,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}
_SEARCH_SETTINGS = {"num_beams": "search.beam_size", "length_penalty": "search.alpha"}
GENERATION_KEYS = *_RULES_WHEN_OFF, *_SEARCH_SETTINGS


def search_settings(config: ModelConfig) -> dict[str, float]:
    """Reads generation_config.json, or config.json, where older models keep the same keys.

    If transformers would search, our search gives its outputs, or the key that prevents it is
    refused. If transformers would sample, there is no one output to match: the keys are then a
    recipe that the log passes on, and attnlab samples only when a command asks for it.
    """
    if config.get("do_sample"):
        _log_sampling_recipe(config)
        return {}
    for key, off in _RULES_WHEN_OFF.items():
        config.require(key, off, can_be_ignored=True)
    return {
        ours: config[key] for key, ours in _SEARCH_SETTINGS.items() if config.get(key) is not None
    }


def _log_sampling_recipe(config: ModelConfig) -> None:
    keys = [key for key in ("temperature", "top_k", "top_p") if config.get(key) is not None]
    flags = " ".join(["--sample", *(f"--{key}={config[key]}" for key in keys)])
    rules = [
        f"{key}={config[key]}"
        for key, off in (_RULES_WHEN_OFF | dict.fromkeys(_SEARCH_SETTINGS, 1)).items()
        if config.get(key) not in (None, off)
    ]
    omitted = f" That leaves out its {', '.join(rules)}." if rules else ""
    log.info("%s suggests sampling. For that, generate with %s.%s", config.file, flags, omitted)
