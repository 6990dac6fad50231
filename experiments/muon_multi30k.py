"""attnlab study --config=experiments/muon_multi30k.py

A step of Muon takes longer, so it gets fewer, and both train for about the same time.
"""

import attnlab


def get_study():
    return attnlab.Study(
        question="In the same time, does Muon learn to translate better than AdamW?",
        base="multi30k",
        settings={
            "data.vocab_size": 4000,
            "model.features": 64,
            "model.encoder.layers": 2,
            "model.decoder.layers": 2,
            "model.dropout": 0.0,
            "train.weight_decay": 0.05,
            "train.eval_every": 1000,
            "search.beam_size": 1,
        },
        variants={
            "adamw": {"train.optimizer": "adamw", "train.steps": 700},
            "muon": {"train.optimizer": "muon", "train.steps": 650},
        },
        tune={"train.learning_rate": [0.005, 0.01, 0.02]},
    )
