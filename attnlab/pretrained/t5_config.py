"""A T5 model's config.json as our settings (Raffel et al., 2020)."""

from typing import Any

from attnlab.errors import UserError

# T5's "gelu_new" is the tanh approximation, as our gelu is. The exact one is not offered.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "swish": "silu",
}
_WHOLE_MODELS = {"T5ForConditionalGeneration", "T5WithLMHeadModel", "MT5ForConditionalGeneration"}
_SIZES = ("d_model", "d_kv", "d_ff", "num_layers", "num_heads", "vocab_size")


def t5_settings(t5: dict[str, Any], name: str) -> dict[str, Any]:
    """All but `model.tie_output`, which the weights decide."""

    def refuse(key: str, value: Any, supported: str) -> UserError:
        return UserError(f"{name} has {key}={value!r}, which is not supported. {supported}")

    if t5.get("model_type") not in ("t5", "mt5"):
        raise refuse("model_type", t5.get("model_type"), "Only t5 and mt5 are.")
    if not _WHOLE_MODELS.intersection(t5.get("architectures") or _WHOLE_MODELS):
        raise refuse("architectures", t5["architectures"], "Only T5ForConditionalGeneration is.")
    if "ByT5" in str(t5.get("tokenizer_class")):
        raise refuse("tokenizer_class", t5["tokenizer_class"], "Only SentencePiece is.")
    if t5.get("quantization_config"):
        raise refuse("quantization_config", t5["quantization_config"], "Use float weights.")
    for key, ours in (("pad_token_id", 0), ("decoder_start_token_id", 0), ("eos_token_id", 1)):
        if t5.get(key) not in (None, ours, [ours]):
            raise refuse(key, t5[key], f"It must be {ours}.")
    for key in _SIZES:
        if type(t5.get(key)) is not int:
            raise refuse(key, t5.get(key), "It must be a whole number.")

    usual = "gated-gelu" if t5["model_type"] == "mt5" else "relu"
    kind = str(t5.get("feed_forward_proj", usual))
    implied = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    if implied not in _ACTIVATIONS:
        raise refuse("feed_forward_proj", kind, "Only relu, silu and gated-gelu, -relu, -silu are.")
    activation = t5.get("dense_act_fn", implied)
    if activation not in _ACTIVATIONS:
        raise refuse("dense_act_fn", activation, f"Only {', '.join(_ACTIVATIONS)} are.")
    return {
        "data.vocab_size": t5["vocab_size"],
        "data.max_length": min(t5.get("n_positions", 512), 4096),
        "model.features": t5["d_model"],
        "model.encoder.layers": t5["num_layers"],
        "model.decoder.layers": t5.get("num_decoder_layers") or t5["num_layers"],
        "model.attention.score": "dot",  # T5 leaves the scale to its weights
        "model.attention.self_score": "dot",
        "model.attention.heads": t5["num_heads"],
        "model.attention.head_features": t5["d_kv"],
        "model.transformer.feed_forward": t5["d_ff"],
        "model.transformer.activation": _ACTIVATIONS[activation],
        "model.transformer.gated": kind.startswith("gated-"),
        "model.transformer.norm_kind": "rms",
        "model.transformer.norm_epsilon": t5.get("layer_norm_epsilon", 1e-6),
        "model.transformer.bias": False,
        "model.transformer.positions": "relative",
        "model.transformer.relative_buckets": t5.get("relative_attention_num_buckets", 32),
        "model.transformer.relative_max_distance": t5.get("relative_attention_max_distance", 128),
        # A short prompt may ask for a long answer.
        "search.length_ratio": 2.0,
        "search.length_margin": 256,
    }


def scales_output(t5: dict[str, Any]) -> bool:
    """Whether the decoder's output is divided by sqrt(d_model), as it is under a tied embedding."""
    tied = t5["model_type"] == "t5" and t5.get("tie_word_embeddings", True)
    return bool(t5.get("scale_decoder_outputs", tied))
