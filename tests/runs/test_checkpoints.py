"""Which checkpoints are used, and what the user is told of it."""

import asyncio
import json
import logging
import shutil
import zlib

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import attnlab
from attnlab.errors import UserError
from attnlab.runs import checkpoints, pytrees
from attnlab.runs.checkpoints import History
from attnlab.runs.workdir import Workdir
from tests.support import tiny_config, write_reversals

SHAPES = {"w": np.zeros(3, np.float32)}


@pytest.fixture
def workdir(tmp_path, caplog):
    """Steps 2, 1 and 3 scored best. It keeps 2, 4 and 5, each with its step as its weights."""
    workdir, history = Workdir(tmp_path), History()
    for history.step, cost in enumerate([2.0, 1.0, 3.0, 4.0, 5.0], start=1):
        history.evaluations.append({"step": history.step, "cost": cost, "perplexity": 1.0})
        checkpoints.save(workdir, history, {"params": {"w": SHAPES["w"] + history.step}})
        checkpoints.prune(workdir, history, keep=2, keep_best=1)
    caplog.set_level(logging.INFO, "attnlab")
    return workdir


def _told(caplog):
    return [(r.levelname, r.getMessage()) for r in caplog.records if r.name.startswith("attnlab")]


def test_an_average_is_refused_if_better_checkpoints_are_gone(workdir, caplog):
    assert checkpoints.load_params(workdir, SHAPES)[0] == [2]
    assert checkpoints.load_params(workdir, SHAPES, "last", 2)[1]["w"][0] == 4.5
    assert _told(caplog) == [("INFO", "Using the mean of steps 4 and 5.")]
    with pytest.raises(UserError, match=r"did not keep steps 1 and 3.*train\.keep_best=3"):
        checkpoints.load_params(workdir, SHAPES, "best", 3)


@pytest.mark.slow
def test_an_average_of_the_last_checkpoints_has_no_gap_and_results_name_it(cli, tmp_path):
    settings = {"train__steps": 8, "train__keep": 2, "train__keep_best": 1}
    # Without learning, the first evaluation stays the best.
    corpus, run = write_reversals(tmp_path / "pairs.tsv"), tmp_path / "run"
    attnlab.train(tiny_config(corpus, train__learning_rate=1e-30, **settings), run)
    assert Workdir(run).steps() == [2, 6, 8]
    flags = "evaluate", f"--workdir={run}", "--checkpoint=last"
    assert "train.keep=3" in cli(*flags, "--average=3").refusal
    results = json.loads(cli(*flags, "--average=2", "--json").out)
    assert (results["averaged_steps"], results["split"]) == ([6, 8], "dev")  # it has no test set
    assert cli(*flags, "--average=2").lines[0].endswith("the checkpoints [6, 8]")


@pytest.mark.parametrize("checkpoint", ["best", "last"])
def test_several_damaged_ones_get_one_warning(workdir, caplog, checkpoint):
    for step in (4, 5):
        shutil.rmtree(workdir.checkpoints / f"{step}/history")
    assert checkpoints.load_params(workdir, SHAPES, checkpoint)[0] == [2]
    ((level, message),) = _told(caplog)
    assert (level, message.count("is damaged")) == ("WARNING", 2)
    assert message.endswith("Using step 2 instead.")


def test_orbax_v1_reads_what_is_saved(tmp_path):
    arrays = {"params": {"w": np.arange(3).astype(jnp.bfloat16)}}
    checkpoints.save(Workdir(tmp_path), History(step=1), arrays)
    ours = checkpoints.restore(Workdir(tmp_path), arrays)[1]
    for loaded in (ours, ocp.v1.load_checkpointables(tmp_path / "checkpoints/1")):
        assert loaded["params"]["w"].dtype == jnp.bfloat16
        assert loaded["params"]["w"].tolist() == [0, 1, 2]


def test_a_checkpoint_in_zarr_2_loads(tmp_path):
    """Workdirs of format 1 that several hosts wrote have this encoding, and the others Zarr 3."""
    arrays = {"params": {"w": np.arange(3, dtype=np.float32)}}
    history = {"step": 1, "checksums": {"params": zlib.crc32(arrays["params"]["w"].data)}}
    parts = {name: ocp.args.PyTreeSave(x) for name, x in (arrays | {"history": history}).items()}
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "checkpoints/1", ocp.args.Composite(**parts))
    assert checkpoints.load_params(Workdir(tmp_path), SHAPES)[1]["w"].tolist() == [0, 1, 2]


def test_a_checkpoint_that_cannot_be_read_back_never_counts(workdir, monkeypatch):
    def write_wrongly(folder, trees, write=checkpoints.write_pytrees):
        write(folder, trees | {"params": {"w": SHAPES["w"] - 1}})

    monkeypatch.setattr(checkpoints, "write_pytrees", write_wrongly)
    with pytest.raises(UserError, match=r"step 6 .* Read back .* checksums. .* step 5 is intact"):
        checkpoints.save(workdir, History(step=6), {"params": SHAPES})
    assert sorted(path.name for path in workdir.checkpoints.iterdir()) == ["2", "4", "5"]


def test_a_failed_read_leaves_no_other_read_under_way(tmp_path, monkeypatch):
    """One that outlasts Orbax's event loop would print a traceback."""
    ended = []

    async def read(self, infos, args=None):
        await asyncio.sleep(0.05 * (infos[0].name != "a"))
        ended.extend(info.name for info in infos)
        raise ValueError("damaged")

    pytrees.write_pytrees(tmp_path, {"params": dict.fromkeys("abc", np.ones(2))})
    monkeypatch.setattr(pytrees.ocp.type_handlers.NumpyHandler, "deserialize", read)
    with pytest.raises(ValueError, match="damaged"):
        pytrees.read_pytree(tmp_path / "params")
    assert ended == ["a", "b", "c"]
