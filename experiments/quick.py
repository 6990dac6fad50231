"""attnlab study --config=experiments/quick.py"""

import attnlab


def get_study():
    return attnlab.Study(
        question="Does attention help to reverse a line, and does its score function matter?",
        base="rnn",
        settings={
            "data.train": "reverse:train",
            "data.tokenizer": "whitespace",
            "model.features": 48,
            "model.embedding_features": 24,
            "model.attention.mlp_features": None,
            "train.buckets": 1,
            "train.eval_every": 200,
            "model.dropout": 0.0,
            "train.steps": 400,
            "train.batch_tokens": 512,
            "train.metric": "sequence_error_rate",
            "search.beam_size": 1,
        },
        variants={
            score: {"model.attention.score": score} for score in ("none", "dot", "bilinear", "mlp")
        },
        tune={"train.learning_rate": [0.005, 0.01, 0.02]},
        seeds=[0, 1, 2],
        large={"model.features": 256, "train.steps": 4000},
    )
