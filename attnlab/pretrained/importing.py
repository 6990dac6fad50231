"""Writes a pretrained model's workdir."""

import os
import re
from collections.abc import Collection, Mapping

import jax
import numpy as np

from attnlab.config.layers import Origin, override
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.pretrained import harmless_keys
from attnlab.pretrained.generation import GENERATION_KEYS, search_settings
from attnlab.pretrained.gpt_neox import convert_gpt_neox, gpt_neox_settings
from attnlab.pretrained.language_models import (
    convert_gpt2,
    convert_llama,
    gpt2_settings,
    llama_settings,
)
from attnlab.pretrained.mamba2 import convert_mamba2, mamba2_settings
from attnlab.pretrained.model_files import Conversion, ModelConfig, ModelFiles, Tensors
from attnlab.pretrained.qwen3_5 import convert_qwen3_5, qwen3_5_settings
from attnlab.pretrained.t5 import convert_t5, t5_settings
from attnlab.runs.checkpoints import save_model
from attnlab.runs.config import base_config, resolve
from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import Json

# By model_type. The settings come first, so that a refusal needs no download of weights.
FAMILIES = {
    **dict.fromkeys(["t5", "mt5"], (t5_settings, convert_t5)),
    "gpt2": (gpt2_settings, convert_gpt2),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], (llama_settings, convert_llama)),
    "gpt_neox": (gpt_neox_settings, convert_gpt_neox),
    "mamba2": (mamba2_settings, convert_mamba2),
    "qwen3_5_text": (qwen3_5_settings, convert_qwen3_5),
}
_READ_WITH_TOKENIZER = "vocab_size", "tokenizer_class", "eos_token_id", "decoder_start_token_id"


def import_model(
    model: str, path: str | os.PathLike[str], ignored_keys: Collection[str] = ()
) -> int:
    """Imports a model from the hub or from a folder, and returns its number of parameters.

    The model's configs are read as if they lacked the `ignored_keys`.
    """
    workdir = Workdir(path)
    with workdir.locked_for_a_model():
        files = ModelFiles(model, ignored_keys)
        theirs = files.read_config()
        settings = read_settings(theirs, files.read_generation_config())
        _, convert = FAMILIES[theirs["model_type"]]
        with files.open_tensors() as tensors:
            conversion = convert(theirs, settings, files, tensors)
            config = resolve(override(base_config(), conversion.settings, Origin.PRESET))
            graph = build_graph(config, None, conversion.tokenizer.size)
            params = _params(conversion, tensors, graph.shapes)

        tokenizer = conversion.tokenizer
        vocabulary = Vocabulary(tokenizer, tokenizer, files.files_for_export())
        save_model(workdir, config, vocabulary, params)
    return graph.parameter_count


def read_settings(theirs: ModelConfig, generation: ModelConfig) -> Json:
    """Returns the settings for a config.json and a generation_config.json, or refuses a key."""
    if str(theirs.get("model_type")) not in FAMILIES:
        raise theirs.refusal("model_type", f"attnlab supports {', '.join(FAMILIES)}.")
    theirs.require("quantization_config", {})
    theirs.require("auto_map", {})  # code of the model's own
    theirs.require("pruned_heads", {})
    for feature in ("add_cross_attention", "tie_encoder_decoder"):
        theirs.require(feature, False)
    family_settings, _ = FAMILIES[theirs["model_type"]]
    settings = family_settings(theirs)
    if generation:  # transformers then takes nothing about generation from config.json
        theirs.mark_read(*GENERATION_KEYS)
    settings |= search_settings(generation or theirs)
    theirs.refuse_unread_keys({*_READ_WITH_TOKENIZER, *harmless_keys.MODEL})
    generation.refuse_unread_keys({*_READ_WITH_TOKENIZER, *harmless_keys.GENERATION})
    return settings


def _params(
    conversion: Conversion, tensors: Tensors, shapes: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, np.ndarray]:
    """Converts the tensors. Every parameter must be found, and every tensor must be used."""
    params = {}
    for name, wanted in shapes.items():
        params[name] = np.ascontiguousarray(conversion.param(name))
        if params[name].shape != wanted.shape:
            raise UserError(
                f"{tensors.model}: the tensor for {name} does not have the shape that its config "
                f"calls for, {wanted.shape}."
            )
    if left := [name for name in tensors.unread if not re.fullmatch(conversion.ignored, name)]:
        raise UserError(
            f"{tensors.model} has the tensor {min(left)}, for which its config has no place."
        )
    return params
