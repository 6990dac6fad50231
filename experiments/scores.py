"""attnlab study --config=experiments/scores.py"""

import attnlab


def get_study():
    return attnlab.Study(
        question="Does the score function matter for pronouncing English?",
        base="default",
        settings={
            "model.features": 96,
            "model.embedding_features": 32,
            "model.encoder.kind": "lstm",
            "model.encoder.layers": 1,
            "model.decoder.kind": "lstm",
            "model.decoder.layers": 1,
            "train.optimizer": "adamw",
            "train.steps": 1200,
            "train.eval_every": 1200,
            "train.buckets": 2,
        },
        grid={"model.attention.score": ["dot", "bilinear", "mlp"]},
        tune={"train.learning_rate": [0.005, 0.01, 0.02, 0.04]},
        large={
            "model.features": 512,
            "model.dropout": 0.3,
            "train.steps": 30_000,
        },
    )
