"""Converts Mamba-2 (Dao and Gu, 2024), a stack of `mamba2` mixers without feed-forward nets."""

import math

import numpy as np

from attnlab.pretrained import harmless_keys
from attnlab.pretrained.language_models import SHARED, conversion, require_plain_decoder
from attnlab.pretrained.model_files import Conversion, ModelConfig, ModelFiles, Tensors
from attnlab.runtime.storage import Json

_WINDOW = 2048  # the config names no length, and the paper's models were trained on this one
# The parameters of a layer that need no more than a transpose: ours, and theirs.
_NAMES = {
    "self_residual.norm.scale": "norm.weight",
    "self_attention.decay_bias": "mixer.dt_bias",
    "self_attention.log_rate": "mixer.A_log",
    "self_attention.skip": "mixer.D",
    "self_attention.norm_gain": "mixer.norm.weight",
    "self_attention.output.kernel": "mixer.out_proj.weight",
}
_WITHOUT_LIMIT = [0, math.inf], [0, {"__float__": "Infinity"}]  # as old and new files write it


def mamba2_settings(config: ModelConfig) -> Json:
    require_plain_decoder(config)
    config.require("use_bias", False)
    config.require("hidden_act", "silu", "swish")
    config.require("rms_norm", True)
    config.require("time_step_limit", *_WITHOUT_LIMIT)
    config.mark_read(*harmless_keys.MAMBA2)
    width, expand, head_size = map(config.size, ("hidden_size", "expand", "head_dim"))
    if config.size("num_heads") * head_size != expand * width:
        raise config.refusal("num_heads", "It must be expand * hidden_size / head_dim.")
    absent = [] if config.get("use_conv_bias", True) else ["*.taps_bias"]
    epsilon = config.get("layer_norm_epsilon", 1e-5)
    return SHARED | {
        "model.without_parameters": [*SHARED["model.without_parameters"], *absent],
        "data.window": _WINDOW,
        "model.features": width,
        "model.decoder.layers": config.size("num_hidden_layers"),
        "model.decoder.mixers": "mamba2",
        "model.mamba2.expand": expand,
        "model.mamba2.head_size": head_size,
        "model.mamba2.state_size": config.size("state_size"),
        "model.mamba2.groups": config.size("n_groups"),
        "model.mamba2.kernel": config.size("conv_kernel"),
        "model.mamba2.norm_epsilon": epsilon,
        "model.tie_output": config.get("tie_word_embeddings", False),
        "model.transformer.feed_forward": 0,
        "model.transformer.bias": False,
        "model.transformer.norm_kind": "rms",
        "model.transformer.norm_epsilon": epsilon,
        "model.transformer.positions": "none",
    }


def convert_mamba2(
    config: ModelConfig, settings: Json, files: ModelFiles, tensors: Tensors
) -> Conversion:
    inner = config["expand"] * config["hidden_size"]
    all_keys = config["n_groups"] * config["state_size"]

    def in_our_order(rows: np.ndarray) -> np.ndarray:
        """Reorders transformers' channels x, B and C to the query C, the key B and the value x."""
        return np.concatenate(np.split(rows, [inner, inner + all_keys])[::-1]).T

    def in_stack(ours: str) -> np.ndarray:
        if ours == "final_norm.scale":
            return tensors["backbone.norm_f.weight"]
        _, number, name = ours.split(".", 2)
        layer = f"backbone.layers.{number}"
        if name in _NAMES:
            return tensors[f"{layer}.{_NAMES[name]}"].T
        if name.endswith("taps"):
            taps = tensors[f"{layer}.mixer.conv1d.weight"]
            return in_our_order(taps.reshape(len(taps), -1))
        if name.endswith("taps_bias"):
            return in_our_order(tensors[f"{layer}.mixer.conv1d.bias"])
        joined = tensors[f"{layer}.mixer.in_proj.weight"]
        gate, inputs, decay = np.split(joined, [inner, 2 * (inner + all_keys)])
        kernels = {"gate": gate.T, "inputs": in_our_order(inputs), "decay_down": decay.T}
        return kernels[name.split(".")[1]]

    return conversion(config, settings, files, tensors, "backbone.embeddings.weight", in_stack)
