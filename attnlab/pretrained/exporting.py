"""Writes a GPT-2, a Llama or a T5 as a folder that transformers loads.

The folder has the files that were imported, with the new weights and with those keys of config.json
that fine-tuning changed. Whether a model still fits its architecture is decided by importing: the
config that is written is read back, and must give the same settings and parameters.
"""

import json
import os
from collections.abc import Collection

import numpy as np
from ml_collections import ConfigDict

from attnlab.config.layers import Origin, flatten, override
from attnlab.config.resolve import names_in
from attnlab.data.tokenizers import ImportedTokenizer, SentencePieceTokenizer, Tokenizer
from attnlab.data.vocabulary import token_ids
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.models.graph import name_patterns
from attnlab.pretrained import language_models, t5
from attnlab.pretrained.export_folder import require_free, write_folder
from attnlab.pretrained.importing import FAMILIES
from attnlab.pretrained.model_files import ModelConfig, json_bytes
from attnlab.pretrained.t5_tokenizer import t5_tokenizer_files
from attnlab.runs.config import base_config, resolve, unread_settings
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import Json, locate
from attnlab.trained.model import TrainedModel

_THEIR_ACTIVATIONS = {"gelu": "gelu_new", "exact_gelu": "gelu"}
# These change no logit, or only through the settings that follow them.
_FREE = "features", "dropout", "remat", "fused", "tie_output", "without_parameters", "mixers"
_IMPORT_ONLY = "gpt_neox", "mamba2", "qwen3_5_text"
_POSITIONS = "max_position_embeddings"
# Keys of config.json that depend on each other. If one of a group changes, all are written anew.
_KEY_GROUPS = (
    {"rope_theta", "rope_scaling", "rope_parameters", _POSITIONS, f"original_{_POSITIONS}"},
    {"model_type", "architectures", "num_hidden_layers", "layer_types", "sliding_window"},
)


def export_model(model: TrainedModel, path: str | os.PathLike[str]) -> str:
    """Writes the model into a folder for transformers, and returns its `model_type`."""
    folder, config, tokenizer = locate(path), model.config, model.vocabulary.target
    require_free(folder)
    is_t5 = model.graph.has_encoder
    if not isinstance(tokenizer, SentencePieceTokenizer if is_t5 else ImportedTokenizer):
        raise UserError("Only a GPT-2, a Llama or a T5 that was imported can be exported.")
    params = {name: np.asarray(x) for name, x in model.params.items()}
    if is_t5 and config.model.scale_output and not config.model.tie_output:
        # transformers 4 can scale only a tied T5's output, so the scale goes into the table.
        params["output_table"] = params["output_table"] * np.float32(config.model.features**-0.5)
        config = override(config, {"model.scale_output": False})
    files = dict(model.vocabulary.imported_files)
    imported = _imported_config(files)
    if imported.get("model_type") in _IMPORT_ONLY:
        raise UserError(
            f"attnlab imports {imported['model_type']}, but exports only a GPT-2, a Llama or a T5."
        )
    if config.model.transformer.feed_forward == 0:
        raise UserError("A model with model.transformer.feed_forward=0 cannot be exported.")
    if imported:
        theirs = _with_changes(imported, config, params, tokenizer.size)
    else:
        theirs = _from_settings_alone(config, params, tokenizer)
    _require_fit(config, theirs, params)
    if not imported:
        files = _tokenizer_files(tokenizer)
    elif (
        isinstance(tokenizer, ImportedTokenizer) and theirs["model_type"] != imported["model_type"]
    ):
        # For the new type, transformers may not apply tokenizer_config.json. This file has it in.
        files["tokenizer.json"] = tokenizer.stored["described"].encode()
    for table in params.keys() & {"target_table", "output_table"}:
        params[table] = params[table][list(tokenizer.internal_ids())]
    tensors = (t5 if is_t5 else language_models).their_tensors(theirs, params)
    write_folder(folder, files | {"config.json": json_bytes(theirs)}, tensors)
    return theirs["model_type"]


def _imported_config(files: dict[str, bytes]) -> Json:
    """Returns the config.json that was imported, or {} if the workdir does not hold it."""
    try:
        return dict(json.loads(files.get("config.json", "{}")))
    except (TypeError, ValueError) as error:
        raise UserError(
            "The workdir's imported/config.json is damaged. Restore it from a copy, or from the "
            "model that was imported."
        ) from error


def _with_changes(
    imported: Json, config: ConfigDict, params: Collection[str], vocab_size: int
) -> Json:
    """Returns the imported config.json, with new values where the settings have changed."""
    imported_config, positions = _read_back(imported), imported.get(_POSITIONS, 0)
    imported_params = build_graph(imported_config, None, vocab_size).shapes
    before = _their_config(imported_config, imported_params, positions)
    now = _their_config(config, params, positions)
    changed = {key for key in before | now if before.get(key) != now.get(key)}
    changed = changed.union(*(group for group in _KEY_GROUPS if group & changed))
    kept = {key: value for key, value in imported.items() if key not in changed}
    # With the imported dtype, transformers would round the weights as it loads them.
    dtypes = dict.fromkeys(imported.keys() & {"dtype", "torch_dtype"}, "float32")
    return kept | {key: value for key, value in now.items() if key in changed} | dtypes


def _from_settings_alone(config: ConfigDict, params: Collection[str], tokenizer: Tokenizer) -> Json:
    """Builds a config.json for a workdir that lacks the imported one."""
    theirs = _their_config(config, params, _longest_window(config, tokenizer))
    if not isinstance(tokenizer, ImportedTokenizer):
        return theirs | {"vocab_size": tokenizer.size}
    # Such an import of GPT-2 has no dropout, whatever its config had: the usual rate is the better.
    rates = {key for key, value in theirs.items() if key.endswith("_pdrop") and not value}
    return {key: theirs[key] for key in theirs if key not in rates} | _special_ids(tokenizer)


def _longest_window(config: ConfigDict, tokenizer: Tokenizer) -> int:
    """Returns the longest context of a run and of those of its ancestors that still exist."""
    longest, path, seen = config.data.window, config.train.init_from, set()
    while path and path not in seen and (parent := Workdir(path)).steps():
        seen.add(path)
        if parent.read_vocabulary().target.to_bytes() != tokenizer.to_bytes():
            break  # another model has taken the parent's place
        stored = parent.stored_config()
        longest, path = max(longest, stored["data"]["window"]), stored["train"]["init_from"]
    return longest


def _their_config(config: ConfigDict, params: Collection[str], positions: int) -> Json:
    """Returns the keys of config.json that the settings decide.

    A Llama gets at least this many `positions`.
    """
    if config.model.encoder.kind != "none":
        return _t5(config)
    if config.model.transformer.positions == "learned":
        return _gpt2(config)
    theirs = _llama(config, params)
    return theirs | {_POSITIONS: max(theirs[_POSITIONS], positions)}


def _read_back(theirs: Json, tie_output: bool | None = None) -> ConfigDict:
    """Returns the config that importing this config.json would give."""
    family_settings, _ = FAMILIES[theirs["model_type"]]
    settings = family_settings(ModelConfig("the export", theirs))
    if tie_output is not None:
        settings["model.tie_output"] = tie_output
    return resolve(override(base_config(), settings, Origin.PRESET))


def _require_fit(config: ConfigDict, theirs: Json, params: dict[str, np.ndarray]) -> None:
    kind = theirs["model_type"]
    back, ours = _read_back(theirs, config.model.tie_output), flatten(config)
    unread = {*unread_settings(config), *unread_settings(back)}
    differing = [
        f"model.{half}.mixers"
        for half in ("decoder", "encoder")
        if _mixers(config, half) != _mixers(back, half)
    ]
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
    """Returns the name of each layer's mixer in the encoder or the decoder."""
    stack = config.model[half]
    return [] if stack.kind == "none" else (names_in(stack.mixers) * stack.layers)[: stack.layers]


def _activation(config: ConfigDict) -> str:
    return _THEIR_ACTIVATIONS.get(activation := config.model.transformer.activation, activation)


def _gpt2(config: ConfigDict) -> Json:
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
        "embd_pdrop": model.dropout,
        "resid_pdrop": model.dropout,
        "attn_pdrop": model.attention.dropout,
        "scale_attn_weights": model.attention.self_score == "scaled_dot",
        "tie_word_embeddings": model.tie_output,
    }


def _llama(config: ConfigDict, params: Collection[str]) -> Json:
    model, transformer, mixers = config.model, config.model.transformer, _mixers(config, "decoder")
    query, output, mlp = (
        f"decoder.stack.layers.0.{name}.bias" in params
        for name in ("self_attention.query", "self_attention.output", "feed_forward.expand")
    )
    kind = "qwen3" if model.attention.qk_norm else "qwen2" if query and not output else "llama"
    window = {}
    if kind == "llama" and "window" in mixers and not (query or mlp):
        kinds = ["sliding_attention" if mixer == "window" else "full_attention" for mixer in mixers]
        kind, window = "mistral", {"sliding_window": model.window.size}
        window |= {"layer_types": kinds} if len({*kinds}) > 1 else {}
    rope = {"rope_type": transformer.rotary_scaling, "factor": transformer.rotary_factor}
    fast = transformer.rotary_fast_turns or (32.0 if transformer.rotary_scaling == "yarn" else 4.0)
    if transformer.rotary_scaling == "llama3":
        rope |= {"low_freq_factor": transformer.rotary_slow_turns, "high_freq_factor": fast}
    elif transformer.rotary_scaling == "yarn":
        rope |= {"beta_slow": transformer.rotary_slow_turns, "beta_fast": fast}
        rope |= {"attention_factor": transformer.rotary_gain} if transformer.rotary_gain else {}
    stretched_length = 0
    if transformer.rotary_scaling in ("llama3", "yarn"):
        rope["original_max_position_embeddings"] = transformer.rotary_length
        stretched_length = int(transformer.rotary_length * transformer.rotary_factor)
    return window | {
        "model_type": kind,
        "architectures": [language_models.ARCHITECTURES[kind]],
        "max_position_embeddings": max(config.data.window, stretched_length),
        "hidden_size": model.features,
        "num_hidden_layers": model.decoder.layers,
        "num_attention_heads": model.attention.heads,
        "num_key_value_heads": model.attention.key_value_heads or model.attention.heads,
        "head_dim": model.attention.head_features or model.features // model.attention.heads,
        "intermediate_size": transformer.feed_forward or 4 * model.features,
        "hidden_act": _activation(config),
        "attention_bias": query,
        "mlp_bias": mlp,
        "attention_dropout": model.attention.dropout,
        "rms_norm_eps": transformer.norm_epsilon,
        "rope_theta": transformer.rotary_base,
        "rope_scaling": None if transformer.rotary_scaling == "none" else rope,
        "tie_word_embeddings": model.tie_output,
    }


def _t5(config: ConfigDict) -> Json:
    model, transformer, activation = config.model, config.model.transformer, _activation(config)
    gated_name = f"gated-{activation.removesuffix('_new')}"
    return {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "d_model": model.features,
        "d_kv": model.attention.head_features or model.features // model.attention.heads,
        "d_ff": transformer.feed_forward or 4 * model.features,
        "num_layers": model.encoder.layers,
        "num_decoder_layers": model.decoder.layers,
        "num_heads": model.attention.heads,
        "feed_forward_proj": gated_name if transformer.gated else activation,
        "dense_act_fn": activation,
        "is_gated_act": transformer.gated,
        "dropout_rate": model.dropout,
        "layer_norm_epsilon": transformer.norm_epsilon,
        "relative_attention_num_buckets": transformer.relative_buckets,
        "relative_attention_max_distance": transformer.relative_max_distance,
        # transformers 4 scales the decoder's output if, and only if, this says that it is tied.
        "tie_word_embeddings": model.scale_output,
        "scale_decoder_outputs": model.scale_output,
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
        "eos_token_id": 1,
    }


def _special_ids(tokenizer: ImportedTokenizer) -> Json:
    stored = tokenizer.stored
    ends = [stored["end"], *stored.get("other_ends", ())]
    return {
        "vocab_size": stored["rows"],
        "bos_token_id": stored["start"],
        "eos_token_id": ends if len(ends) > 1 else ends[0],
    }


def _tokenizer_files(tokenizer: ImportedTokenizer | SentencePieceTokenizer) -> dict[str, bytes]:
    """Builds the tokenizer's files for a workdir that lacks the imported ones."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        return t5_tokenizer_files(tokenizer)
    stored = tokenizer.stored
    names = {at: token for token, at in token_ids(json.loads(stored["described"])).items()}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": names.get(stored["start"]),
        "eos_token": names.get(stored["end"]),
    }
    return {
        "tokenizer.json": stored["described"].encode(),
        "tokenizer_config.json": json_bytes(settings),
    }
