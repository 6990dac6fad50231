"""attnlab study --config=experiments/muon_text.py --config.data.train=war_and_peace.txt

A step of Muon takes longer, so it gets fewer, and both train for about the same time.
"""

import attnlab


def get_study():
    return attnlab.Study(
        question="In the same time, does Muon model a text better than AdamW?",
        base="transformer_lm",
        settings={
            "model.features": 64,
            "model.decoder.layers": 2,
            "model.transformer.feed_forward": 172,
            "train.batch_tokens": 1024,
            "train.eval_every": 1000,
        },
        variants={
            "adamw": {"train.optimizer": "adamw", "train.steps": 700},
            "muon": {"train.optimizer": "muon", "train.steps": 660},
        },
        tune={"train.learning_rate": [0.005, 0.01, 0.02]},
    )
