"""T5 (Raffel et al., 2020) in our settings and parameters."""

import re

import numpy as np

from attnlab.errors import UserError
from attnlab.pretrained.model_files import ACTIVATIONS, Conversion, ModelConfig, ModelFiles, Tensors
from attnlab.pretrained.t5_tokenizer import t5_tokenizer
from attnlab.runtime.storage import Json

_WHOLE_MODELS = "T5ForConditionalGeneration", "T5WithLMHeadModel", "MT5ForConditionalGeneration"
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# The first checkpoints hold this table, which T5 never reads.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "o"}


def t5_settings(t5: ModelConfig) -> Json:
    t5.require("architectures", *([name] for name in _WHOLE_MODELS))
    if "ByT5" in str(t5.get("tokenizer_class")):
        raise t5.refusal(
            "tokenizer_class", "attnlab supports only SentencePiece tokenizers for T5."
        )
    _require_special_ids(t5)
    t5.require("is_encoder_decoder", True)
    t5.require("is_decoder", False)
    kind = _feed_forward_kind(t5)
    implied = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    if implied not in ACTIVATIONS:
        raise t5.refusal("feed_forward_proj", "attnlab supports relu, gelu and silu, gated or not.")
    tied = t5.get("tie_word_embeddings", True) and t5["model_type"] == "t5"
    dropout = t5.get("dropout_rate", 0.1)
    return {
        "data.vocab_size": t5.size("vocab_size"),
        "data.max_length": min(t5.get("n_positions", 512), 4096),
        "model.scale_embeddings": False,
        "model.scale_output": t5.get("scale_decoder_outputs", tied),
        "model.without_parameters": "output_bias",
        "model.features": t5.size("d_model"),
        "model.dropout": dropout,
        "model.attention.dropout": dropout,
        "model.transformer.inner_dropout": True,
        "model.encoder.layers": t5.size("num_layers"),
        "model.decoder.layers": t5.get("num_decoder_layers") or t5.size("num_layers"),
        "model.attention.score": "dot",  # T5 leaves the scale to its weights
        "model.attention.self_score": "dot",
        "model.attention.heads": t5.size("num_heads"),
        "model.attention.head_features": t5.size("d_kv"),
        "model.transformer.feed_forward": t5.size("d_ff"),
        "model.transformer.activation": t5.activation("dense_act_fn", implied),
        "model.transformer.gated": _is_gated(t5),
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


def _require_special_ids(config: ModelConfig) -> None:
    for key, ours in (("pad_token_id", 0), ("decoder_start_token_id", 0), ("eos_token_id", 1)):
        config.require(key, ours, [ours])


def _feed_forward_kind(t5: Json) -> str:
    return str(t5.get("feed_forward_proj", "gated-gelu" if t5["model_type"] == "mt5" else "relu"))


def _is_gated(t5: Json) -> bool:
    return t5.get("is_gated_act", _feed_forward_kind(t5).startswith("gated-"))


def convert_t5(t5: ModelConfig, settings: Json, files: ModelFiles, tensors: Tensors) -> Conversion:
    _require_special_ids(files.read_generation_config())
    tensors.require_rows(next((key for key in _EMBEDDINGS if key in tensors), _EMBEDDINGS[0]), t5)
    tokenizer, tables = t5_tokenizer(files, t5["vocab_size"]), _tables(t5, tensors)

    def param(ours: str) -> np.ndarray:
        if ours in tables:
            return tables[ours]
        tensor = tensors[_their_name(ours, settings["model.transformer.gated"])]
        return tensor.T if ours.endswith(".kernel") else tensor

    tied = {"model.tie_output": "output_table" not in tables}
    return Conversion(settings | tied, tokenizer, param, re.escape(_UNUSED))


def _tables(t5: ModelConfig, tensors: Tensors) -> dict[str, np.ndarray]:
    """Returns the embedding, and the output table if that differs from the embedding."""
    copies = [tensors[key] for key in _EMBEDDINGS if key in tensors]
    if not copies or any(not np.array_equal(copy, copies[0]) for copy in copies):
        raise UserError(f"{t5.model} lacks one embedding for both sides, shared.weight, as T5 has.")
    has_output = "lm_head.weight" in tensors or t5.get("tie_word_embeddings") is False
    output = tensors["lm_head.weight"] if has_output else copies[0]
    untied = {} if np.array_equal(output, copies[0]) else {"output_table": output}
    return {"target_table": copies[0], **untied}


def their_tensors(config: Json, params: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Converts parameters back to T5's tensors, as the reverse of `convert_t5`."""
    tables = {"shared.weight": params["target_table"]}
    if "output_table" in params or config.get("tie_word_embeddings") is False:
        tables["lm_head.weight"] = params.get("output_table", params["target_table"]).copy()
    gated = _is_gated(config)
    in_stacks = {name: x for name, x in params.items() if ".stack." in name}
    return tables | {
        _their_name(n, gated): x.T if n.endswith(".kernel") else x for n, x in in_stacks.items()
    }


def _their_name(ours: str, gated: bool) -> str:
    stack, _, rest = ours.partition(".stack.")
    if rest == "final_norm.scale":
        return f"{stack}.final_layer_norm.weight"
    if rest == "relative_bias.table.embedding":
        return f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    _, block, module, part, _ = rest.split(".")
    sublayer = re.sub("_(attention|residual)$", "", module)
    index = {"self": 0, "cross": 1, "feed_forward": 2 if stack == "decoder" else 1}[sublayer]
    if part == "norm":
        inner = "layer_norm"
    elif sublayer == "feed_forward":
        names = {"expand": "wi_0" if gated else "wi", "gate": "wi_1", "contract": "wo"}
        inner = f"DenseReluDense.{names[part]}"
    else:
        inner = f"{'Self' if sublayer == 'self' else 'EncDec'}Attention.{_PROJECTIONS[part]}"
    return f"{stack}.block.{block}.layer.{index}.{inner}.weight"
