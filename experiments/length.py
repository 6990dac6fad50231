"""attnlab study --config=experiments/length.py

A decoder-only Transformer learns to copy 1 to 16 symbols, and is tested on up to twice as many
(Kazemnejad et al., 2023). --config.data.train=addition/1-16:train and the like change the task,
together with data.test and the study's `tests`.
"""

import attnlab

POSITIONS = "sinusoidal", "learned", "rotary", "relative", "alibi", "none"


def get_study():
    return attnlab.Study(
        question="Which position encoding carries over to longer inputs?",
        base="transformer",
        settings={
            "data.train": "copy/1-16:train",
            "data.test": "copy/1-32:test",
            "data.tokenizer": "whitespace",
            "model.features": 64,
            "model.dropout": 0.0,
            "model.encoder.kind": "none",
            "model.decoder.layers": 3,
            "model.transformer.feed_forward": 128,
            "train.optimizer": "adamw",
            "train.weight_decay": 0.05,
            "train.steps": 1500,
            "train.eval_every": 1500,
            "train.batch_tokens": 512,
            "train.label_smoothing": 0.0,
            "train.metric": "sequence_error_rate",
            "train.dev_items": 300,
            "train.test_items": 1000,
            "search.beam_size": 1,
        },
        variants={kind: {"model.transformer.positions": kind} for kind in POSITIONS},
        tune={"train.learning_rate": [0.001, 0.003, 0.01, 0.03]},
        tests={"1 to 16": "copy/1-16:test", "17 to 20": "copy/17-20:test"},
        large={
            "model.features": 256,
            "model.decoder.layers": 8,
            "model.transformer.feed_forward": 1024,
            "train.steps": 40_000,
            "train.batch_tokens": 4096,
        },
    )
