"""attnlab study --config=experiments/convolutions.py"""

import attnlab


def _family(kind, encoder_layers, decoder_layers):
    return {
        "model.encoder.kind": kind,
        "model.encoder.layers": encoder_layers,
        "model.decoder.kind": kind,
        "model.decoder.layers": decoder_layers,
    }


def get_study():
    small = {"model.features": 32, "train.batch_tokens": 512}  # each token costs it far more
    return attnlab.Study(
        question="How well does each convolutional family pronounce English, in minutes?",
        base="default",
        settings={"train.optimizer": "adamw", "train.learning_rate": 0.004, "train.steps": 3000},
        variants={
            "convs2s": _family("convs2s", 4, 3),
            "bytenet": _family("bytenet", 4, 4) | {"model.features": 96},
            "neural_gpu": _family("neural_gpu", 1, 1) | small,
        },
        large={"train.steps": 30_000},
    )
