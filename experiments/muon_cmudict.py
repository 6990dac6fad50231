"""attnlab study --config=experiments/muon_cmudict.py

A step of Muon takes longer, so it gets fewer, and both train for about the same time.
"""

import attnlab


def get_study():
    return attnlab.Study(
        question="In the same time, does Muon learn to pronounce English better than AdamW?",
        base="default",
        settings={"train.eval_every": 1000},
        variants={
            "adamw": {"train.optimizer": "adamw", "train.steps": 800},
            "muon": {"train.optimizer": "muon", "train.steps": 700},
        },
        tune={"train.learning_rate": [0.005, 0.01, 0.02]},
    )
