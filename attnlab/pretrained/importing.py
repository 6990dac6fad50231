"""Writes a pretrained model's workdir."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnlab.config.layers import Origin, override
from attnlab.data.vocabulary import Vocabulary
from attnlab.errors import UserError
from attnlab.models.build import build_graph
from attnlab.pretrained.language_models import (
    convert_gpt2,
    convert_llama,
    gpt2_settings,
    llama_settings,
)
from attnlab.pretrained.model_files import Conversion, ModelFiles, Tensors
from attnlab.pretrained.t5 import convert_t5, t5_settings
from attnlab.runs.checkpoints import save_model
from attnlab.runs.config import base_config, resolve
from attnlab.runs.workdir import Workdir

# By model_type. The settings come first, so that a refusal needs no download of weights.
FAMILIES = {
    **dict.fromkeys(["t5", "mt5"], (t5_settings, convert_t5)),
    "gpt2": (gpt2_settings, convert_gpt2),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], (llama_settings, convert_llama)),
}


def import_model(model: str, path: str | os.PathLike[str]) -> int:
    """`model` is a name on the hub or a folder. Returns the number of parameters."""
    workdir = Workdir(path)
    with workdir.locked_for_a_model():
        files = ModelFiles(model)
        theirs = files.read_config()
        if str(theirs.get("model_type")) not in FAMILIES:
            raise theirs.refusal("model_type", f"Only {', '.join(FAMILIES)} are.")
        theirs.require("quantization_config", {})
        theirs.require("auto_map", {})  # code of the model's own
        read_settings, convert = FAMILIES[theirs["model_type"]]
        settings = read_settings(theirs)
        with files.open_tensors() as tensors:
            conversion = convert(theirs, settings, files, tensors)
            config = resolve(override(base_config(), conversion.settings, Origin.PRESET))
            graph = build_graph(config, None, conversion.tokenizer.size)
            params = _params(conversion, tensors, graph.shapes)

        save_model(workdir, config, Vocabulary(conversion.tokenizer, conversion.tokenizer), params)
    return graph.parameter_count


def _params(
    conversion: Conversion, tensors: Tensors, shapes: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Every parameter must be found, and every tensor used."""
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
