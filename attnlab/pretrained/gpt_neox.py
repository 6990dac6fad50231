"""Converts GPT-NeoX (Black et al., 2022), the architecture of the Pythia models."""

import numpy as np

from attnlab.config.settings import MAX_TOKENS
from attnlab.pretrained.language_models import (
    SHARED,
    conversion,
    part_of_each_head,
    require_plain_decoder,
    rotary_settings,
    their_name,
)
from attnlab.pretrained.model_files import Conversion, ModelConfig, ModelFiles, Tensors
from attnlab.runtime.storage import Json

_PROJECTIONS = "query", "key", "value"
_NAMES = {
    "self_residual.norm": "input_layernorm",
    **{f"self_attention.{name}": "attention.query_key_value" for name in _PROJECTIONS},
    "self_attention.output": "attention.dense",
    "feed_forward_residual.norm": "post_attention_layernorm",
    "feed_forward.expand": "mlp.dense_h_to_4h",
    "feed_forward.contract": "mlp.dense_4h_to_h",
}


def gpt_neox_settings(config: ModelConfig) -> Json:
    require_plain_decoder(config)
    # Older files have other names for these two. rope_parameters overrules them, if it has them.
    config["rope_theta"] = config.get("rotary_emb_base", 10000.0)
    config["partial_rotary_factor"] = config.get("rotary_pct", 0.25)
    rotary = rotary_settings(config)
    absent = [] if config.get("attention_bias", True) else ["*.self_attention.*.bias"]
    return (
        SHARED
        | rotary
        | {
            "model.without_parameters": [*SHARED["model.without_parameters"], *absent],
            "data.window": min(config.size("max_position_embeddings"), MAX_TOKENS),
            "model.features": config.size("hidden_size"),
            "model.decoder.layers": config.size("num_hidden_layers"),
            "model.dropout": config.get("hidden_dropout") or 0.0,
            "model.attention.heads": config.size("num_attention_heads"),
            "model.attention.dropout": config.get("attention_dropout") or 0.0,
            "model.tie_output": config.get("tie_word_embeddings", False),
            "model.transformer.feed_forward": config.size("intermediate_size"),
            "model.transformer.activation": config.activation("hidden_act", "gelu"),
            "model.transformer.norm_epsilon": config.get("layer_norm_eps", 1e-5),
            "model.transformer.parallel_residual": config.get("use_parallel_residual", True),
            "model.transformer.rotary_fraction": config["partial_rotary_factor"],
        }
    )


def convert_gpt_neox(
    config: ModelConfig, settings: Json, files: ModelFiles, tensors: Tensors
) -> Conversion:
    def in_stack(ours: str) -> np.ndarray:
        module, leaf = their_name(ours, "gpt_neox.layers", _NAMES, "gpt_neox.final_layer_norm")
        tensor = tensors[f"{module}.{leaf}"]
        if module.endswith("query_key_value"):
            part = _PROJECTIONS.index(ours.split(".")[-2])
            tensor = part_of_each_head(tensor, config["num_attention_heads"], 3, part)
        return tensor.T

    output = "embed_out.weight" if "embed_out.weight" in tensors else "lm_head.weight"
    return conversion(
        config, settings, files, tensors, "gpt_neox.embed_in.weight", in_stack, output
    )
