"""The useful arithmetic of a training step, for the models of the benchmarks.

Only matrix products count, on real tokens: 2 FLOPs for each multiply-add, and 3 times the forward
pass for the gradients. Padding, masked attention, recomputation, elementwise work and the
optimizer count for nothing.
"""

from collections.abc import Sequence

from ml_collections import ConfigDict


def flops_per_text_token(config: ConfigDict, matrix_parameters: int) -> float:
    """For a language model with tied embeddings and one kind of mixer, on full windows.

    Attention multiplies a query with each earlier key and value. The delta rule reads its state
    twice and writes it once.
    """
    model = config.model
    if model.decoder.mixers == "gated_delta":
        # Its keys total 3/4 of the width, and its values 3/2.
        mixing = 3 * (9 * model.features**2 // 8) // model.attention.heads
    else:
        mixing = model.features * (config.data.window + 1)
    return 6 * (matrix_parameters + model.decoder.layers * mixing)


def flops_per_target_token(
    config: ConfigDict, lengths: Sequence[tuple[int, int]], vocab_size: int | None = None
) -> float:
    """`lengths` holds each pair's source and target tokens, with their end tokens."""
    model = config.model
    body = _transformer if model.decoder.kind == "transformer" else _lstm
    tokens = sum(target for _, target in lengths)
    output_layer = model.features * (vocab_size or config.data.vocab_size)
    return 6 * (sum(body(model, *pair) for pair in lengths) / tokens + output_layer)


def _transformer(model: ConfigDict, source: int, target: int) -> int:
    """Multiply-adds for one pair. A query and a key that it sees cost twice the width."""
    width = model.features
    layer = 4 * width**2 + 2 * width * (model.transformer.feed_forward or 4 * width)
    encoder = source * layer + 2 * width * source**2
    decoder = target * layer + width * target * (target + 1)
    cross = 2 * width**2 * (source + target) + 2 * width * source * target
    return model.encoder.layers * encoder + model.decoder.layers * (decoder + cross)


def _lstm(model: ConfigDict, source: int, target: int) -> int:
    """Likewise, for one layer a side, both directions, mlp attention and input feeding."""
    width, hidden = model.features, model.attention.mlp_features
    encoder = source * 4 * width * (width + width // 2)
    decoder = target * 4 * width * 3 * width  # the gates read the token, the context and the state
    attention = (source + target) * width * hidden + source * target * (hidden + width)
    return encoder + decoder + attention + target * 2 * width**2
