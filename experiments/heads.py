"""attnlab study --config=experiments/heads.py

The heads share the model's width, so every variant has the same number of parameters.
"""

import attnlab


def get_study():
    return attnlab.Study(
        question="Are several heads better than one, at equal size?",
        base="default",
        settings={
            "train.optimizer": "adamw",
            "train.learning_rate": 0.004,
            "train.steps": 1200,
            "train.eval_every": 400,
        },
        grid={"model.attention.heads": [1, 4]},
        large={
            "model.features": 256,
            "model.encoder.layers": 4,
            "model.decoder.layers": 4,
            "model.dropout": 0.2,
            "train.steps": 30_000,
            "train.learning_rate": 0.002,
        },
    )
