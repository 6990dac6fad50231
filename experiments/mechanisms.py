"""attnlab study --config=experiments/mechanisms.py"""

from pathlib import Path

import attnlab

PLUGINS = Path(__file__).parent / "plugins"


def get_study():
    return attnlab.Study(
        question="Do coverage, sparsemax or a local window help to pronounce English?",
        base="default",
        settings={
            "model.encoder.kind": "lstm",
            "model.encoder.layers": 1,
            "model.decoder.kind": "lstm",
            "model.decoder.layers": 1,
            "model.attention.score": "mlp",
            "train.optimizer": "adamw",
            "train.steps": 900,
            "train.eval_every": 300,
            "train.learning_rate": 0.01,
        },
        variants={
            "mlp": {},
            "coverage": {
                "plugins": [PLUGINS / "coverage_score.py"],
                "model.attention.score": "coverage",
            },
            "sparsemax": {
                "plugins": [PLUGINS / "sparsemax.py"],
                "model.attention.normaliser": "sparsemax",
            },
            "local window": {
                "plugins": [PLUGINS / "local_window.py"],
                "model.attention.normaliser": "local",
                "model.local.radius": 3,
            },
        },
        large={"model.features": 256, "model.dropout": 0.2, "train.steps": 20_000},
    )
