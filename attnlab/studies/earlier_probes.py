"""The migration of a scorecard from format 3: its folder keeps the probes with which it began.

Its runs are then found again, and a mixer that is added is trained as the others were.
"""

import dataclasses
import glob
import sysconfig
from pathlib import Path

from attnlab.config.layers import flatten
from attnlab.runs.workdir import Workdir
from attnlab.studies.design import Settings, Study

EARLIER_PROBES = "recall", "fuzzy_recall", "selective_copy", "parity", "text", "length"
_SMALL = {
    "model.features": 32,
    "model.attention.heads": 2,
    "model.decoder.layers": 2,
    "model.transformer.feed_forward": 64,
    "train.optimizer": "muon",
    "train.steps": 1200,
    "train.batch_tokens": 512,
    "train.eval_every": 100_000,
    "train.log_every": 100,
    "train.weight_decay": 0.01,
}
_TASK = _SMALL | {"train.label_smoothing": 0.0, "train.dev_items": 128, "train.test_items": 256}
_AFTER_A_CONVOLUTION = {"model.transformer.convolution": 3}
_LARGE = {
    "model.features": 128,
    "model.transformer.feed_forward": 344,
    "train.batch_tokens": 16_384,
    "train.steps": 10_000,
}


def has_earlier_probes(folder: Path) -> bool:
    configs = folder.glob("*/runs/*/config.json")
    return any("train.stop_at" not in flatten(Workdir(x.parent).stored_config()) for x in configs)


def _study(settings: Settings, large: Settings) -> Study:
    return Study(
        base="transformer_lm",
        settings=settings,
        large={**_LARGE, **large},
        tune={"train.learning_rate": (0.005, 0.012, 0.03)},
        margin=2.0,
    )


def earlier_studies(text: str | None, large: bool, window: int | None) -> dict[str, Study]:
    window = window or (512 if large else 64)
    library = f"{glob.escape(sysconfig.get_path('stdlib'))}/{'*' if large else '[a-c]*'}.py"
    recall = {"data.train": "recall/1-16:train", "data.test": "recall/16:test"}
    recall_size = {"train.steps": 1400, "train.batch_tokens": 384, "model.attention.heads": 1}
    parity = {"data.train": "parity:train", "data.test": "parity/64-128:test"}
    reading = {"data.train": text or library, "data.tokenizer": "character", "data.window": window}
    larger_text = {"model.decoder.layers": 6, "model.dropout": 0.1, "train.steps": 3000}
    return {
        "recall": dataclasses.replace(
            _study(
                _TASK | _AFTER_A_CONVOLUTION | recall | recall_size,
                {"data.train": "recall/1-128:train", "data.test": "recall/128:test"},
            ),
            tune={"train.learning_rate": (0.003, 0.007, 0.015)},
            tests={"4 pairs": "recall/4:test"},
        ),
        "fuzzy_recall": _study(
            _TASK | _AFTER_A_CONVOLUTION | {"data.train": "fuzzy_recall:train"},
            {"data.train": "fuzzy_recall/2-16:train"},
        ),
        "selective_copy": _study(
            _TASK | {"data.train": "selective_copy/12:train", "train.batch_tokens": 256},
            {"data.train": "selective_copy/64:train"},
        ),
        "parity": dataclasses.replace(
            _study(_TASK | parity | {"train.steps": 400, "train.batch_tokens": 256}, {}),
            beyond_training=True,
        ),
        "text": dataclasses.replace(
            _study(
                _SMALL | reading | {"train.dev_items": 32, "train.test_items": 48},
                larger_text | {"train.dev_items": None, "train.test_items": None},
            ),
            metric="bits_per_byte",
            margin=0.05,
            tests={"length": {"data.window": 4 * window}},
            cost_at=[2048, 8192, 32_768] if large else [256, 1024, 4096],
        ),
    }
