"""An attnlab benchmark preset and its corpus, in OpenNMT-py's terms."""

import bisect
import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import write_lines
from ml_collections import ConfigDict

Pairs = Sequence[tuple[Sequence[int], Sequence[int]]]  # each side with its end token
_SPECIALS = 4  # that OpenNMT-py adds to the vocabulary


def corpus_options(folder: Path, pairs: Pairs, vocab_size: int) -> dict[str, Any]:
    """Writes each piece as its number, which no reader can split or normalise."""
    files = {}
    for index, side in enumerate(("src", "tgt")):
        lines = [" ".join(map(str, pair[index][:-1])) for pair in pairs]
        files[f"path_{side}"] = str(write_lines(folder / f"pieces.{side}", lines))
    counts = collections.Counter(piece for pair in pairs for ids in pair for piece in ids[:-1])
    ranked = sorted(range(vocab_size), key=lambda piece: -counts[piece])
    vocabulary = write_lines(folder / "pieces.vocab", [*map(str, ranked[:-_SPECIALS])])
    return {
        "data": {"corpus": files},
        "src_vocab": str(vocabulary),
        "share_vocab": True,
        # The whole corpus is sorted by length, for the least padding, and is read at start-up.
        "bucket_size": len(pairs),
    }


def batch_size(pairs: Pairs, batches: int) -> int:
    """The size that cuts an epoch into so many batches, and so gives them our real tokens.

    OpenNMT-py's size counts padding and the target's start token, but no end of the source.
    """
    lengths = sorted((len(source) - 1, len(target) + 1) for source, target in pairs)

    def count(size: int) -> int:
        found, rows, width = 1, 0, 0
        for length in map(max, lengths):
            rows, width = rows + 1, max(width, length)
            if rows * width > size:
                found, rows, width = found + 1, 1, length
        return found

    return bisect.bisect_left(range(2**16), -batches, key=lambda size: -count(size))


def model_options(config: ConfigDict) -> dict[str, Any]:
    model, train = config.model, config.train
    transformer = {
        "encoder_type": "transformer",
        "decoder_type": "transformer",
        "heads": model.attention.heads,
        "transformer_ff": model.transformer.feed_forward,
        "position_encoding": True,
        "add_qkvbias": True,
        "add_ffnbias": True,
        "param_init": 0,
        "param_init_glorot": True,
    }
    lstm = {
        "encoder_type": "brnn",
        "decoder_type": "rnn",
        "rnn_type": "LSTM",
        "global_attention": "mlp",
        "input_feed": 1,
    }
    return (transformer if model.decoder.kind == "transformer" else lstm) | {
        "enc_layers": model.encoder.layers,
        "dec_layers": model.decoder.layers,
        "hidden_size": model.features,
        "word_vec_size": model.features,
        "share_embeddings": True,
        "share_decoder_embeddings": True,
        "model_dtype": "fp32",
        "dropout": [model.dropout],
        "attention_dropout": [model.attention.dropout],
        "label_smoothing": train.label_smoothing,
        "batch_type": "tokens",
        "normalization": "tokens",
        "optim": "adam",
        "adam_beta1": train.adam_b1,
        "adam_beta2": train.adam_b2,
        "learning_rate": train.learning_rate,
        "max_grad_norm": train.clip_norm,
        "report_every": train.log_every,
        "seed": 1,
    }
