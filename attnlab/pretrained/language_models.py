"""Converts GPT-2 (Radford et al., 2019) and the Llama family (Touvron et al., 2023).

The other families of language models share its helpers.

In this package, "our" names and ids are attnlab's, and "their" names and ids are those of the
transformers library.
"""

from collections.abc import Callable, Collection

import numpy as np

from attnlab.config.settings import MAX_TOKENS
from attnlab.pretrained.language_tokenizer import language_tokenizer
from attnlab.pretrained.model_files import Conversion, ModelConfig, ModelFiles, Tensors
from attnlab.runtime.storage import Json

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "gpt_neox": "GPTNeoXForCausalLM",
    "mamba2": "Mamba2ForCausalLM",
}
# These tensors hold masks and constants.
_BUFFERS = r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)"
_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_slow", "beta_fast", "attention_factor", "truncate", "mscale", "mscale_all_dim"),
    "finetuned",  # a note, which transformers does not read
}
SHARED: Json = {
    "data.running_text": True,
    "model.encoder.kind": "none",
    "model.dropout": 0.0,
    "model.scale_embeddings": False,
    "model.hide_special_tokens": True,
    "model.without_parameters": ["output_bias", "decoder.bridge.*"],
    "model.transformer.scale_positions": False,
}

# Our modules in a layer, and theirs.
_GPT2_NAMES = {
    "self_residual.norm": "ln_1",
    "self_attention.query": "attn.c_attn",
    "self_attention.key": "attn.c_attn",
    "self_attention.value": "attn.c_attn",
    "self_attention.output": "attn.c_proj",
    "feed_forward_residual.norm": "ln_2",
    "feed_forward.expand": "mlp.c_fc",
    "feed_forward.contract": "mlp.c_proj",
}
LLAMA_NAMES = {
    "self_residual.norm": "input_layernorm",
    "self_attention.query": "self_attn.q_proj",
    "self_attention.key": "self_attn.k_proj",
    "self_attention.value": "self_attn.v_proj",
    "self_attention.output": "self_attn.o_proj",
    "self_attention.query_norm": "self_attn.q_norm",
    "self_attention.key_norm": "self_attn.k_norm",
    "feed_forward_residual.norm": "post_attention_layernorm",
    "feed_forward.expand": "mlp.gate_proj",  # the one that the activation follows
    "feed_forward.gate": "mlp.up_proj",
    "feed_forward.contract": "mlp.down_proj",
}


def require_plain_decoder(config: ModelConfig) -> None:
    config.require("architectures", [ARCHITECTURES[config["model_type"]]])
    config.require("is_causal", True)
    config.require("is_encoder_decoder", False)
    config.require("is_decoder", False, True)  # these architectures are causal either way


def gpt2_settings(config: ModelConfig) -> Json:
    require_plain_decoder(config)
    config.require("scale_attn_by_inverse_layer_idx", False)
    dropout = config.get("resid_pdrop", 0.1)
    if config.get("embd_pdrop", dropout) != dropout:
        advice = "Embeddings and layers share one dropout rate here, that of resid_pdrop."
        raise config.refusal("embd_pdrop", advice, can_be_ignored=True)
    is_scaled = config.get("scale_attn_weights", True)
    return SHARED | {
        "data.window": config.size("n_positions"),
        "model.features": config.size("n_embd"),
        "model.dropout": dropout,
        "model.attention.dropout": config.get("attn_pdrop", 0.1),
        "model.decoder.layers": config.size("n_layer"),
        "model.attention.heads": config.size("n_head"),
        "model.attention.self_score": "scaled_dot" if is_scaled else "dot",
        "model.tie_output": config.get("tie_word_embeddings", True),
        "model.transformer.feed_forward": config.get("n_inner"),
        "model.transformer.activation": config.activation("activation_function", "gelu_new"),
        "model.transformer.norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "model.transformer.positions": "learned",
        "model.transformer.max_positions": config["n_positions"],
    }


def llama_settings(config: ModelConfig) -> Json:
    kind, epsilon = config["model_type"], config.get("rms_norm_eps", 1e-6)
    require_plain_decoder(config)
    rotary = rotary_settings(config)
    config.require("partial_rotary_factor", 1)
    config.require("rope_interleaved", False)
    config.require("use_sliding_window", False)
    if kind in ("qwen2", "qwen3"):
        config.mark_read("sliding_window", "max_window_layers")  # use_sliding_window is off
    if kind == "qwen2":
        config.mark_read("attention_bias")  # Qwen2 always has the same biases
        config.require("use_mrope", False)
    if kind == "qwen3":
        config.require("rms_norm_eps", 1e-6)  # attnlab's QK-norm always has this epsilon
    biased = {name: _has_bias(config, theirs) for name, theirs in LLAMA_NAMES.items()}
    has_bias = any(biased.values())
    absent = [f"*.{name}.bias" for name, has in biased.items() if has_bias and has is False]
    return SHARED | {
        "model.without_parameters": [*SHARED["model.without_parameters"], *absent],
        "data.window": min(config.size("max_position_embeddings"), MAX_TOKENS),
        "model.features": config.size("hidden_size"),
        "model.decoder.layers": config.size("num_hidden_layers"),
        **_windows(config),
        "model.attention.heads": config.size("num_attention_heads"),
        "model.attention.key_value_heads": config.get("num_key_value_heads"),
        "model.attention.head_features": config.get("head_dim"),
        "model.attention.dropout": config.get("attention_dropout") or 0.0,
        "model.attention.qk_norm": kind == "qwen3",
        "model.tie_output": config.get("tie_word_embeddings", False),
        "model.transformer.feed_forward": config.size("intermediate_size"),
        "model.transformer.activation": config.activation("hidden_act", "silu"),
        "model.transformer.gated": True,
        "model.transformer.bias": has_bias,
        "model.transformer.norm_kind": "rms",
        "model.transformer.norm_epsilon": epsilon,
        **rotary,
    }


def rotary_settings(config: ModelConfig, harmless: Collection[str] = ()) -> Json:
    """Returns the settings of rotary positions, apart from the fraction that is rotated.

    It copies partial_rotary_factor to the top level of `config`. The `harmless` keys may stand
    among the others in rope_parameters.
    """
    scaling = _rotary_scaling(config, harmless)
    return {
        "model.transformer.positions": "rotary",
        "model.transformer.rotary_base": config.get("rope_theta", 10000.0),
        **{f"model.transformer.rotary_{name}": value for name, value in scaling.items()},
    }


def _rotary_scaling(config: ModelConfig, harmless: Collection[str]) -> Json:
    """Returns the settings that scale rotary positions, and copies their base into `config`."""
    # Transformers prefers the first key too.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    kind = isinstance(rope, dict) and (rope.get("rope_type") or rope.get("type") or "default")
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise config.refusal(key, "attnlab supports default, linear, llama3 and yarn.")
    if unknown := rope.keys() - {*_ROPE_KEYS, *harmless}:
        raise config.refusal(key, f"attnlab cannot follow its {min(unknown)}.")
    # transformers ignores rope_parameters beside rope_scaling, and the length without scaling.
    config.mark_read("rope_parameters", "original_max_position_embeddings")
    config.update({n: rope[n] for n in ("rope_theta", "partial_rotary_factor") if n in rope})
    if kind == "default":
        return {}
    longest, original = config.size("max_position_embeddings"), "original_max_position_embeddings"
    length = config.get(original) or rope.get(original) or longest
    scaling = {"scaling": kind, "factor": rope.get("factor") or longest / length}
    if kind == "llama3":
        turns = rope.get("low_freq_factor"), rope.get("high_freq_factor")
    elif kind == "yarn":
        if rope.get("truncate") is False or (rope.get("mscale") and rope.get("mscale_all_dim")):
            raise config.refusal(key, "attnlab supports yarn without truncate=false and mscale.")
        turns = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
        scaling["gain"] = rope.get("attention_factor")
    else:
        return scaling
    return scaling | {"length": length, "slow_turns": turns[0], "fast_turns": turns[1]}


def _has_bias(config: ModelConfig, module: str) -> bool | None:
    """Whether one of their modules has a bias. A norm gives None."""
    if not module.endswith("_proj"):
        return None
    if config["model_type"] == "qwen2":
        return module.endswith(("q_proj", "k_proj", "v_proj"))
    return bool(config.get("mlp_bias" if module.startswith("mlp.") else "attention_bias"))


def _windows(config: ModelConfig) -> Json:
    """Returns the settings for Mistral's sliding window, in the layers that have one."""
    size = config.get("sliding_window", 4096) if config["model_type"] == "mistral" else None
    mixers = {"full_attention": "attention"} | ({"sliding_attention": "window"} if size else {})
    if (kinds := config.get("layer_types")) is None:
        kinds = [list(mixers)[-1]]
    elif not (
        isinstance(kinds, list)
        and len(kinds) == config["num_hidden_layers"]
        and all(str(kind) in mixers for kind in kinds)
    ):
        raise config.refusal("layer_types", f"Each layer must be {' or '.join(mixers)}.")
    names = [mixers[kind] for kind in (kinds if len(set(kinds)) > 1 else kinds[:1])]
    return {"model.decoder.mixers": names, "model.window.size": size} if "window" in names else {}


def convert_gpt2(
    config: ModelConfig, settings: Json, files: ModelFiles, tensors: Tensors
) -> Conversion:
    root = "transformer." if "transformer.wte.weight" in tensors else ""

    def in_stack(ours: str) -> np.ndarray:
        if ours == "positions.table.embedding":
            return tensors[f"{root}wpe.weight"]
        module, tensor = their_name(ours, f"{root}h", _GPT2_NAMES, f"{root}ln_f")
        if module.endswith("c_attn"):  # the three projections side by side
            part = ["query", "key", "value"].index(ours.split(".")[-2])
            return np.array_split(tensors[f"{module}.{tensor}"], 3, axis=-1)[part]
        return tensors[f"{module}.{tensor}"]

    return conversion(config, settings, files, tensors, f"{root}wte.weight", in_stack)


def convert_llama(
    config: ModelConfig, settings: Json, files: ModelFiles, tensors: Tensors
) -> Conversion:
    def in_stack(ours: str) -> np.ndarray:
        module, tensor = their_name(ours, "model.layers", LLAMA_NAMES, "model.norm")
        return tensors[f"{module}.{tensor}"].T

    return conversion(config, settings, files, tensors, "model.embed_tokens.weight", in_stack)


def their_tensors(config: Json, params: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Converts our parameters to transformers' tensors.

    The embeddings' rows must already be in the order of transformers' token ids.
    """
    is_gpt2, tensors = config["model_type"] == "gpt2", {}
    table = "transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight"
    whole = {"target_table": table, "output_table": "lm_head.weight"}
    whole["decoder.stack.positions.table.embedding"] = "transformer.wpe.weight"
    names = (
        ("transformer.h", _GPT2_NAMES, "transformer.ln_f")
        if is_gpt2
        else ("model.layers", LLAMA_NAMES, "model.norm")
    )
    for ours, array in params.items():
        if ours in whole:
            tensors[whole[ours]] = array
            continue
        module, tensor = their_name(ours.removeprefix("decoder.stack."), *names)
        if module.endswith("c_attn"):
            mixer, _, leaf = ours.rsplit(".", 2)
            array = np.hstack([params[f"{mixer}.{x}.{leaf}"] for x in ("query", "key", "value")])
        tensors[f"{module}.{tensor}"] = array if is_gpt2 else array.T
    return tensors


def their_name(ours: str, layers: str, names: dict[str, str], final: str) -> tuple[str, str]:
    """Returns their name for a parameter's module, and for the tensor in that module."""
    module, _, leaf = ours.rpartition(".")
    tensor = "bias" if leaf == "bias" else "weight"
    if module == "final_norm":
        return final, tensor
    _, number, inner = module.split(".", 2)
    return f"{layers}.{number}.{names[inner]}", tensor


def part_of_each_head(joined: np.ndarray, heads: int, parts: int, part: int) -> np.ndarray:
    """Takes one projection from a tensor whose rows hold several for each head in turn."""
    if len(joined) % (heads * parts):
        return joined[:0]  # the check of shapes refuses this
    by_head = joined.reshape(heads, parts, -1, *joined.shape[1:])
    return by_head[:, part].reshape(-1, *joined.shape[1:])


def conversion(
    config: ModelConfig,
    settings: Json,
    files: ModelFiles,
    tensors: Tensors,
    embedding: str,
    in_stack: Callable[[str], np.ndarray],
    output: str = "lm_head.weight",
) -> Conversion:
    """Builds a conversion. `in_stack` gives each parameter of the decoder's stack.

    `embedding` and `output` are their names for the tables of the input and of the output layer.
    """
    tensors.require_rows(embedding, config)
    tokenizer = language_tokenizer(config, files)
    tied = settings["model.tie_output"]
    if tied and output in tensors:
        tied = np.array_equal(tensors[output], tensors[embedding])

    def param(ours: str) -> np.ndarray:
        if ours.endswith("_table"):
            table = tensors[embedding if ours == "target_table" else output]
            # A table of the wrong size becomes empty, and the caller's check of shapes refuses it.
            return (
                table[list(tokenizer.public_ids())]
                if len(table) == config["vocab_size"]
                else table[:0]
            )
        return in_stack(ours.removeprefix("decoder.stack."))

    from_tensors = {"data.vocab_size": tokenizer.size, "model.tie_output": tied}
    return Conversion(settings | from_tensors, tokenizer, param, _BUFFERS)
