"""T5's tensors under our parameters' names."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnlab.errors import UserError

_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# The first checkpoints hold this table, which T5 never reads.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "o"}


def t5_tables(tensors: dict[str, np.ndarray], scaled: bool, name: str) -> dict[str, np.ndarray]:
    """Takes the embeddings out of `tensors`. There is an "output_table" only if it differs."""
    copies = [tensors.pop(key) for key in _EMBEDDINGS if key in tensors]
    if not copies or any(not np.array_equal(copy, copies[0]) for copy in copies):
        raise UserError(f"{name} lacks one embedding for both sides, shared.weight, as T5 has.")
    scale = np.float32(copies[0].shape[-1] ** -0.5)
    # Our model multiplies the embeddings that it reads by sqrt(d), and T5 does not.
    tables = {"target_table": copies[0] * scale}
    output = tensors.pop("lm_head.weight", copies[0]) * (scale if scaled else np.float32(1))
    if not np.array_equal(output, tables["target_table"]):
        tables["output_table"] = output
    return tables | {"output_bias": np.zeros(len(output), np.float32)}


def t5_params(
    tensors: dict[str, np.ndarray],
    tables: dict[str, np.ndarray],
    shapes: Mapping[str, Any],
    name: str,
) -> dict[str, np.ndarray]:
    """Every parameter must be found, and every tensor used."""
    params, gated = dict(tables), any(".gate." in ours for ours in shapes)
    for ours in shapes.keys() - tables.keys():
        theirs = _their_name(ours, gated)
        if theirs not in tensors:
            raise UserError(f"{name} lacks the tensor {theirs}, which its config calls for.")
        tensor = tensors.pop(theirs)
        params[ours] = np.ascontiguousarray(tensor.T) if ours.endswith(".kernel") else tensor
    if left := sorted(tensors.keys() - {_UNUSED}):
        raise UserError(f"{name} has the tensor {left[0]}, which is no part of T5 as configured.")
    for ours, wanted in shapes.items():
        if params[ours].shape != wanted.shape:
            raise UserError(
                f"{name}: the tensor for {ours} has the shape {params[ours].shape}, but its config "
                f"calls for {wanted.shape}."
            )
    return params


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
