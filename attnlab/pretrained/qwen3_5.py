"""Converts the text model of Qwen3.5, a hybrid of Gated DeltaNet and gated attention."""

import numpy as np

from attnlab.config.settings import MAX_TOKENS
from attnlab.pretrained.language_models import (
    LLAMA_NAMES,
    SHARED,
    conversion,
    part_of_each_head,
    require_plain_decoder,
    rotary_settings,
    their_name,
)
from attnlab.pretrained.model_files import Conversion, ModelConfig, ModelFiles, Tensors
from attnlab.runtime.storage import Json

_MIXERS = {"full_attention": "attention", "linear_attention": "gated_delta"}
_NAMES = LLAMA_NAMES | {"self_attention.gate": "self_attn.q_proj"}
# Our parameters in `gated_delta`, and their tensors in `linear_attn`.
_LINEAR_NAMES = {
    "inputs.kernel": "in_proj_qkv.weight",
    "taps": "conv1d.weight",
    "decay_down.kernel": "in_proj_a.weight",
    "decay_bias": "dt_bias",
    "log_rate": "A_log",
    "beta.kernel": "in_proj_b.weight",
    "norm.scale": "norm.weight",
    "gate.kernel": "in_proj_z.weight",
    "output.kernel": "out_proj.weight",
}


def qwen3_5_settings(config: ModelConfig) -> Json:
    require_plain_decoder(config)
    config.require("rms_norm_eps", 1e-6)  # attnlab's QK-norm always has this epsilon
    config.require("hidden_act", "silu", "swish")  # it also follows the convolution
    config.require("attention_bias", False)
    config.require("attn_output_gate", True)
    config.require("mlp_only_layers", [])
    # A number format, and a draft model for faster decoding, which transformers does not load.
    config.mark_read("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    # The mrope keys say which features turn by an image's rows and columns. For text, all agree.
    rotary = rotary_settings(config, harmless=("mrope_section", "mrope_interleaved"))
    return (
        SHARED
        | rotary
        | {
            "data.window": min(config.size("max_position_embeddings"), MAX_TOKENS),
            "model.features": config.size("hidden_size"),
            "model.decoder.layers": config.size("num_hidden_layers"),
            "model.decoder.mixers": _mixers(config),
            "model.attention.heads": config.size("num_attention_heads"),
            "model.attention.key_value_heads": config.size("num_key_value_heads"),
            "model.attention.head_features": config.size("head_dim"),
            "model.attention.dropout": config.get("attention_dropout") or 0.0,
            "model.attention.qk_norm": True,
            "model.attention.output_gate": True,
            "model.gated_delta.key_size": config.size("linear_key_head_dim"),
            "model.gated_delta.value_size": config.size("linear_value_head_dim"),
            "model.gated_delta.key_heads": config.size("linear_num_key_heads"),
            "model.gated_delta.value_heads": config.size("linear_num_value_heads"),
            "model.gated_delta.kernel": config.size("linear_conv_kernel_dim"),
            "model.gated_delta.norm_epsilon": 1e-6,
            "model.tie_output": config.get("tie_word_embeddings", False),
            "model.transformer.feed_forward": config.size("intermediate_size"),
            "model.transformer.activation": "silu",
            "model.transformer.gated": True,
            "model.transformer.bias": False,
            "model.transformer.norm_kind": "rms",
            "model.transformer.rotary_fraction": config.get("partial_rotary_factor", 0.25),
        }
    )


def _mixers(config: ModelConfig) -> list[str]:
    """Names each layer's mixer."""
    layers, kinds = config.size("num_hidden_layers"), config.get("layer_types")
    config.setdefault("full_attention_interval", 4)
    every = config.size("full_attention_interval")
    if kinds is None and every > 0:
        return ["gated_delta" if (n + 1) % every else "attention" for n in range(layers)]
    if not (isinstance(kinds, list) and len(kinds) == layers and {*map(str, kinds)} <= {*_MIXERS}):
        raise config.refusal("layer_types", f"Each layer must be {' or '.join(_MIXERS)}.")
    return [_MIXERS[kind] for kind in kinds]


def convert_qwen3_5(
    config: ModelConfig, settings: Json, files: ModelFiles, tensors: Tensors
) -> Conversion:
    root = "model" if "model.embed_tokens.weight" in tensors else "model.language_model"
    mixers = settings["model.decoder.mixers"]

    def in_stack(ours: str) -> np.ndarray:
        layer, _, name = ours.partition(".self_attention.")
        if name and mixers[int(layer.removeprefix("layers."))] == "gated_delta":
            tensor = tensors[f"{root}.{layer}.linear_attn.{_LINEAR_NAMES[name]}"]
            return (tensor.reshape(len(tensor), -1) if name == "taps" else tensor).T
        module, leaf = their_name(ours, f"{root}.layers", _NAMES, f"{root}.norm")
        tensor = tensors[f"{module}.{leaf}"]
        if module.endswith("q_proj"):  # each head's query, and then its gate
            part = int(name == "gate.kernel")
            tensor = part_of_each_head(tensor, config["num_attention_heads"], 2, part)
        return 1 + tensor if module.endswith("norm") else tensor.T  # they store a gain minus 1

    converted = conversion(
        config, settings, files, tensors, f"{root}.embed_tokens.weight", in_stack
    )
    return converted._replace(ignored=rf"{converted.ignored}|mtp\..*")
