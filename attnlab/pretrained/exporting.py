"""Writes a GPT-2, a Llama or a T5 as a folder that transformers loads.

Whether a model still is one is decided by importing: the config that is written is read back, and
must give the same settings and parameters.
"""

import json
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from attnlab.config.layers import Origin, flatten, override
from attnlab.config.resolve import names_in
from attnlab.data.tokenizers import ImportedTokenizer, SentencePieceTokenizer
from attnlab.data.vocabulary import token_ids
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.models.graph import name_patterns
from attnlab.pretrained import language_models, t5
from attnlab.pretrained.importing import FAMILIES
from attnlab.pretrained.model_files import ModelConfig
from attnlab.pretrained.t5_tokenizer import t5_tokenizer_files
from attnlab.runs.config import base_config, resolve, unread_settings
from attnlab.runtime.storage import locate, staged

if TYPE_CHECKING:
    from attnlab.model import Model

_THEIR_ACTIVATIONS = {"gelu": "gelu_new", "exact_gelu": "gelu"}
# These change no logit, or only through the settings that follow them.
_FREE = "features", "dropout", "remat", "fused", "tie_output", "without_parameters", "mixers"


def export_model(model: "Model", path: str | os.PathLike[str]) -> str:
    """Returns the `model_type`."""
    folder, config, tokenizer = locate(path), model.config, model.vocabulary.target
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists, and is no empty folder. Choose another --output.")
    params = {name: np.asarray(x) for name, x in model.params.items()}
    if config.data.running_text and isinstance(tokenizer, ImportedTokenizer):
        is_gpt2 = config.model.transformer.positions == "learned"
        theirs = (_gpt2 if is_gpt2 else _llama)(config, params) | _special_ids(tokenizer)
        files, their_tensors = _tokenizer_files(tokenizer), language_models.their_tensors
    elif not config.data.running_text and isinstance(tokenizer, SentencePieceTokenizer):
        theirs, their_tensors = _t5(config, tokenizer.size), t5.their_tensors
        files = {}
    else:
        raise UserError("Only a GPT-2, a Llama or a T5 that was imported can be exported.")
    _require_fit(config, theirs, params)
    if isinstance(tokenizer, SentencePieceTokenizer):
        files = t5_tokenizer_files(tokenizer)
    for table in params.keys() & {"target_table", "output_table"}:
        params[table] = params[table][list(tokenizer.own_ids())]
    tensors = {n: np.ascontiguousarray(x) for n, x in their_tensors(theirs, params).items()}
    with staged(folder) as local:
        local.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(tensors, local / "model.safetensors", {"format": "pt"})
        for name, content in (files | {"config.json": theirs}).items():
            content = (
                json.dumps(content, indent=2).encode() if isinstance(content, dict) else content
            )
            (local / name).write_bytes(content)
    return theirs["model_type"]


def _require_fit(config: ConfigDict, theirs: dict[str, Any], params: dict[str, Any]) -> None:
    kind = theirs["model_type"]
    settings = FAMILIES[kind][0](ModelConfig("the export", theirs))
    settings |= {"model.tie_output": config.model.tie_output}
    back, ours = resolve(override(base_config(), settings, Origin.PRESET)), flatten(config)
    unread = {*unread_settings(config), *unread_settings(back)}
    mixers = [_mixers(one, half) for one in (config, back) for half in ("decoder", "encoder")]
    differing = ["model.decoder.mixers"] * (mixers[0] != mixers[2]) + ["model.encoder.mixers"] * (
        mixers[1] != mixers[3]
    )
    differing += [
        key
        for key, value in flatten(back).items()
        if key.startswith("model.") and key not in unread and not key.endswith(_FREE)
        if ours[key] != value and ours[key] is not None
    ]
    if differing:
        shown = ", ".join(f"{key}={ours[key]}" for key in differing)
        raise UserError(f"This model is no {kind}, since it has {shown}.")
    shapes = build_graph(back, None, len(params["target_table"])).shapes
    if odd := {(n, x.shape) for n, x in params.items()} ^ {(n, x.shape) for n, x in shapes.items()}:
        raise UserError(
            f"This model is no {kind}, since it differs in the parameters "
            f"{name_patterns(name for name, _ in odd)}."
        )


def _mixers(config: ConfigDict, half: str) -> list[str]:
    """Of each layer."""
    own = config.model[half]
    return [] if own.kind == "none" else (names_in(own.mixers) * own.layers)[: own.layers]


def _activation(config: ConfigDict) -> str:
    return _THEIR_ACTIVATIONS.get(own := config.model.transformer.activation, own)


def _gpt2(config: ConfigDict, params: dict[str, Any]) -> dict[str, Any]:
    model = config.model
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_positions": model.transformer.max_positions,
        "n_embd": model.features,
        "n_layer": model.decoder.layers,
        "n_head": model.attention.heads,
        "n_inner": model.transformer.feed_forward,
        "activation_function": _activation(config),
        "layer_norm_epsilon": model.transformer.norm_epsilon,
        "scale_attn_weights": model.attention.self_score == "scaled_dot",
        "tie_word_embeddings": model.tie_output,
    }


def _llama(config: ConfigDict, params: dict[str, Any]) -> dict[str, Any]:
    model, own, mixers = config.model, config.model.transformer, _mixers(config, "decoder")
    query, output, mlp = (
        f"decoder.stack.layers.0.{name}.bias" in params
        for name in ("self_attention.query", "self_attention.output", "feed_forward.expand")
    )
    kind = "qwen3" if model.attention.qk_norm else "qwen2" if query and not output else "llama"
    window = {}
    if kind == "llama" and "window" in mixers and not (query or mlp):
        kinds = ["sliding_attention" if one == "window" else "full_attention" for one in mixers]
        kind, window = "mistral", {"sliding_window": model.window.size}
        window |= {"layer_types": kinds} if len({*kinds}) > 1 else {}
    rope = {"rope_type": own.rotary_scaling, "factor": own.rotary_factor}
    fast = own.rotary_fast_turns or (32.0 if own.rotary_scaling == "yarn" else 4.0)
    if own.rotary_scaling == "llama3":
        rope |= {"low_freq_factor": own.rotary_slow_turns, "high_freq_factor": fast}
    elif own.rotary_scaling == "yarn":
        rope |= {"beta_slow": own.rotary_slow_turns, "beta_fast": fast}
        rope |= {"attention_factor": own.rotary_gain} if own.rotary_gain else {}
    rope |= {"original_max_position_embeddings": own.rotary_length} if len(rope) > 2 else {}
    return window | {
        "model_type": kind,
        "architectures": [language_models.ARCHITECTURES[kind]],
        "max_position_embeddings": max(
            config.data.window, int(own.rotary_length * own.rotary_factor) * (len(rope) > 2)
        ),
        "hidden_size": model.features,
        "num_hidden_layers": model.decoder.layers,
        "num_attention_heads": model.attention.heads,
        "num_key_value_heads": model.attention.key_value_heads or model.attention.heads,
        "head_dim": model.attention.head_features or model.features // model.attention.heads,
        "intermediate_size": own.feed_forward or 4 * model.features,
        "hidden_act": _activation(config),
        "attention_bias": query,
        "mlp_bias": mlp,
        "rms_norm_eps": own.norm_epsilon,
        "rope_theta": own.rotary_base,
        "rope_scaling": None if own.rotary_scaling == "none" else rope,
        "tie_word_embeddings": model.tie_output,
    }


def _t5(config: ConfigDict, vocab_size: int) -> dict[str, Any]:
    model, own, activation = config.model, config.model.transformer, _activation(config)
    return {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "vocab_size": vocab_size,
        "d_model": model.features,
        "d_kv": model.attention.head_features or model.features // model.attention.heads,
        "d_ff": own.feed_forward or 4 * model.features,
        "num_layers": model.encoder.layers,
        "num_decoder_layers": model.decoder.layers,
        "num_heads": model.attention.heads,
        "feed_forward_proj": "gated-" * own.gated + activation.removesuffix("_new" * own.gated),
        "dense_act_fn": activation,
        "layer_norm_epsilon": own.norm_epsilon,
        "relative_attention_num_buckets": own.relative_buckets,
        "relative_attention_max_distance": own.relative_max_distance,
        # transformers scales the decoder's output if, and only if, this says that it is tied.
        "tie_word_embeddings": model.scale_output,
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
        "eos_token_id": 1,
    }


def _special_ids(tokenizer: ImportedTokenizer) -> dict[str, Any]:
    stored = tokenizer.stored
    ends = [stored["end"], *stored.get("other_ends", ())]
    return {
        "vocab_size": stored["rows"],
        "bos_token_id": stored["start"],
        "eos_token_id": ends if len(ends) > 1 else ends[0],
    }


def _tokenizer_files(tokenizer: ImportedTokenizer) -> dict[str, Any]:
    stored = tokenizer.stored
    names = {at: token for token, at in token_ids(json.loads(stored["described"])).items()}
    return {
        "tokenizer.json": stored["described"].encode(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": names.get(stored["start"]),
            "eos_token": names.get(stored["end"]),
        },
    }
