"""attnlab study --config=experiments/state_size.py

The scorecard's `recall`, trained four times as long. More heads of one total width have about the
same parameters, and a smaller state: 24 x 48 numbers a layer with one head, 4 x 6 x 12 with four.
"""

import attnlab


def get_study():
    return attnlab.Study(
        question="Is it the size of its state that limits a linear mixer's recall?",
        base="transformer_lm",
        settings={
            "data.train": "recall/1-16:train",
            "data.test": "recall/16:test",
            "model.features": 32,
            "model.decoder.layers": 2,
            "model.transformer.feed_forward": 64,
            "model.transformer.convolution": 3,
            "train.steps": 5600,
            "train.batch_tokens": 384,
            "train.learning_rate": 0.007,
            "train.weight_decay": 0.01,
            "train.label_smoothing": 0.0,
            "train.eval_every": 1400,
            "train.dev_items": 128,
            "train.test_items": 256,
        },
        grid={
            "model.decoder.mixers": ["attention", "gated_delta"],
            "model.attention.heads": [1, 4],
        },
        tests={"4 pairs": "recall/4:test"},
    )
