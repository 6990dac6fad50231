"""attnlab study --config=experiments/distance.py

The answer is a line's first and last symbol in alphabetical order, so its first token needs both.
They are 2 to 15 positions apart.
"""

import attnlab


def _family(kind, encoder_layers):
    return {
        "model.encoder.kind": kind,
        "model.encoder.layers": encoder_layers,
        "model.decoder.kind": kind,
    }


def get_study():
    return attnlab.Study(
        question="How well, and at what cost, does each family relate positions far apart?",
        base="default",
        settings={
            "data.train": "ends/3-16:train",
            "data.source_tokenizer": "whitespace",
            "model.features": 64,
            "model.decoder.layers": 1,
            "train.optimizer": "adamw",
            "train.steps": 2000,
            "train.eval_every": 2000,
            "train.batch_tokens": 512,
            "train.buckets": 2,
            "train.learning_rate": 0.006,
            "train.dev_items": 200,
            "train.test_items": 1000,
        },
        variants={
            "transformer": _family("transformer", 2),
            "lstm": _family("lstm", 1),
            "convs2s": _family("convs2s", 3),  # its encoder sees 3 positions to each side
            "bytenet, 3 layers": _family("bytenet", 3),  # 7 positions
            "bytenet, 5 layers": _family("bytenet", 5),  # 31 positions
            "neural_gpu": _family("neural_gpu", 1) | {"model.features": 32},
        },
        large={"model.features": 128, "train.steps": 20_000, "train.learning_rate": 0.002},
    )
