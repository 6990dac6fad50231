import json

import jax
import numpy as np
import pytest

import attnlab
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.training.loop import Trainer
from attnlab.training.setup import set_up
from tests.support import TINY, assert_identical, settings, stored_params, story, tiny_config


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    (path := tmp_path_factory.mktemp("book") / "book.txt").write_text("\n".join(story(40)))
    return path


def _config(book, **values):
    own = settings(data__train=str(book), data__window=8, train__batch_tokens=24)  # 3 streams
    own |= settings(model__embedding_features=16, **values)
    return attnlab.load_config(
        "language_model", {k: v for k, v in TINY.items() if "encoder" not in k} | own
    )


def _train(config, workdir):
    """Without the report. Returns the losses."""
    with set_up(config, Workdir(workdir)) as run:
        Trainer(run).train()
    return [row["loss"] for row in read_metrics(run.workdir) if row["split"] == "train"]


@pytest.mark.slow
def test_dev_and_test_are_the_end_of_the_text(book, tmp_path):
    results = attnlab.train(_config(book), tmp_path)
    dev, test = (
        "".join(p.target for p in Workdir(tmp_path).read_split(n)) for n in ("dev", "test")
    )
    assert book.read_text().endswith(dev + test)
    assert results["characters"] == len(test) == pytest.approx(book.stat().st_size / 20, rel=0.3)
    assert json.loads((tmp_path / "config.json").read_text())["train"]["metric"] in results
    assert "bits per character" in (tmp_path / "report.html").read_text()


def test_a_resumed_run_keeps_its_carry(book, tmp_path):
    constant = {"train__schedule": "constant"}
    _train(_config(book, **constant), tmp_path / "whole")
    for steps in (3, 6):
        _train(_config(book, train__steps=steps, **constant), tmp_path / "parts")
    assert_identical(stored_params(tmp_path / "parts"), stored_params(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"train__parallelism": "pmap"}, {"train__microbatches": 3}])
def test_windows_add_up_to_one_long_pass_on_any_layout(book, tmp_path, layout):
    """With a rate of 0 the weights stay, so that only the carry links the steps."""
    frozen = {"train__learning_rate": 0, "model__dropout": 0}
    _train(_config(book, train__steps=2, **frozen), tmp_path / "short")
    losses = _train(_config(book, train__steps=4, **frozen, **layout), tmp_path / "short")
    long = {"data__window": 32, "train__batch_tokens": 96, "train__steps": 2}
    wanted, _ = _train(_config(book, **frozen, **long), tmp_path / "long")
    assert jax.device_count() == 2
    np.testing.assert_allclose(np.mean(losses), wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"data__train": ""}, "BOOK.txt"),
        ({"train__metric": "bleu"}, "must be one of bits_per_character, bits_per_byte"),
        ({"data__source_tokenizer": "character"}, "one vocabulary"),
        ({"data__hold_out_share": 0}, "too short to hold out"),
        ({"model__decoder__kind": "neural_gpu", "model__unfolding__margin": 4}, "at most 4 tokens"),
    ],
)
def test_mistakes(book, tmp_path, values, advice):
    with pytest.raises(attnlab.UserError, match=advice):
        attnlab.train(_config(book, **values), tmp_path)


@pytest.mark.slow
def test_a_long_window_fits_and_what_exceeds_the_memory_is_refused(tmp_path, monkeypatch):
    """The weights of one head alone would take 1 GB."""
    (tmp_path / "book.txt").write_text("\n".join(story(700)))
    values = {"model__encoder__kind": "none", "data__window": 16384, "train__batch_tokens": 16384}
    values |= {"model__decoder__mixers": "window", "model__attention__heads": 1, "train__steps": 2}
    config = tiny_config(tmp_path / "book.txt", **values)
    monkeypatch.setattr("attnlab.runtime.compiling.total_memory", lambda: 1e6)
    with pytest.raises(attnlab.UserError, match=r"Out of memory \(this needs .* model.remat"):
        attnlab.train(config, tmp_path / "run")
    monkeypatch.setattr("attnlab.runtime.compiling.total_memory", lambda: 5e8)
    assert attnlab.train(config, tmp_path / "run")["step"] == 2
