"""No run is lost: each fault leaves a workdir from which the same command ends as it would have."""

import dataclasses
import json
import random
import shutil
import signal
import time

import numpy as np
import pytest

import attnlab
from attnlab.runs import checkpoints
from attnlab.runs.workdir import Workdir
from attnlab.training.loop import Trainer
from tests.support import (
    assert_identical,
    finish,
    start,
    stored_params,
    tiny_config,
    tiny_flags,
    write_reversals,
)


def _assert_same_run(workdir, other):
    assert_identical(stored_params(workdir), stored_params(other))
    histories = (checkpoints.load_history(Workdir(one)) for one in (workdir, other))
    history, wanted = (dataclasses.replace(one, seconds=0) for one in histories)
    assert history == wanted
    rows, wanted = (
        [(row["split"], row["step"], row["loss"]) for row in map(json.loads, lines)]
        for lines in ((one / "metrics.jsonl").read_text().splitlines() for one in (workdir, other))
    )
    assert rows == wanted


def _wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_same_command_goes_on(
    cli, corpus, tmp_path, undisturbed, monkeypatch, number
):
    take_step = Trainer._take_step

    def signalled(trainer, batch):
        take_step(trainer, batch)
        if trainer.history.step == 3:
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_take_step", signalled)
        outcome = cli(*tiny_flags(corpus, tmp_path))
    assert (outcome.status, Workdir(tmp_path).steps()) == (128 + number, [2, 3])
    assert "Saved step 3" in outcome.err
    assert "Resuming from step 3" in cli(*tiny_flags(corpus, tmp_path)).err
    _assert_same_run(tmp_path, undisturbed)


@pytest.mark.slow
def test_kills_while_preparing_saving_and_evaluating(corpus, tmp_path, undisturbed):
    """experiments/kills.py does this at 20 random moments."""
    workdir, draw = tmp_path / "run", random.Random(0)
    log = workdir / "metrics.jsonl"
    for moment in (
        lambda: (workdir / "manifest.json").exists(),
        lambda: Workdir(workdir).steps() and any(workdir.glob("checkpoints/*-tmp*")),
        lambda: b'"step": 6' in log.read_bytes(),
    ):
        with start(*tiny_flags(corpus, workdir)) as process:
            _wait_for(moment, process)
            time.sleep(draw.uniform(0, 0.005))
            process.kill()
    with log.open("a") as file:
        file.write('{"split": "train", "ste')
    attnlab.train(tiny_config(corpus), workdir)
    _assert_same_run(workdir, undisturbed)
    assert sorted(path.name for path in workdir.glob("checkpoints/*")) == ["2", "4", "6"]


def _damage_arrays(part, change):
    """Every file of them: some hold only an outdated index, and which ones depends on timing."""
    for file in (part / "ocdbt.process_0/d").iterdir():
        file.write_bytes(change(file.read_bytes()))


def _flip_bits(content):
    return bytes(byte ^ (at % 97 == 0) for at, byte in enumerate(content))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "damage",
    [
        lambda step: _damage_arrays(step / "params", _flip_bits),
        lambda step: _damage_arrays(step / "optimizer", lambda content: b""),
        lambda step: shutil.rmtree(step / "history"),
    ],
)
def test_a_damaged_newest_checkpoint(cli, corpus, finished, undisturbed, damage):
    damage(finished / "checkpoints/6")
    used = cli("translate", f"--workdir={finished}", "--checkpoint=last", stdin="a b\n")
    assert len(used.lines) == 1
    resumed = cli(*tiny_flags(corpus, finished))
    assert "checkpoints/6 is damaged" in resumed.err
    assert "Resuming from step 4" in resumed.err
    assert (finished / "checkpoints/6.damaged").is_dir()
    _assert_same_run(finished, undisturbed)


def test_nothing_is_touched_if_every_checkpoint_is_damaged(cli, corpus, finished):
    for step in (finished / "checkpoints").iterdir():
        shutil.rmtree(step / "params")
    assert "No other can be read" in cli(*tiny_flags(corpus, finished)).refusal
    assert "No other can be read" in cli("translate", f"--workdir={finished}").refusal
    assert Workdir(finished).steps() == [2, 4, 6]


@pytest.mark.slow
def test_a_cut_checkpoint_gets_one_warning_that_names_the_step_used(finished):
    _damage_arrays(finished / "checkpoints/6/params", lambda content: content[:64])
    out, log = finish(start("translate", f"--workdir={finished}", "--checkpoint=last"), "a b\n")
    assert out.count("\n") == 1
    assert log.splitlines() == [
        f"warning: The checkpoint {finished}/checkpoints/6 is damaged (its params cannot be read). "
        f"Using step 4 instead."
    ]


@pytest.mark.slow
def test_a_save_that_the_disk_refuses(cli, corpus, tmp_path, undisturbed, monkeypatch):
    flags = tiny_flags(corpus, tmp_path)
    shutil.copytree(undisturbed, tmp_path, dirs_exist_ok=True)
    for step in (4, 6):
        shutil.rmtree(tmp_path / f"checkpoints/{step}")

    # New files in Python's and JAX's caches would be cut short too, for every later test.
    no_caching = {
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    log = finish(start(16 * 1024, *flags, module="limited", environment=no_caching), status=1)[1]
    assert log.endswith(
        f"\nerror: Cannot save step 4 in {tmp_path}: File too large. The checkpoint of step 2 is "
        f"intact. Raise the limit on a file's size (ulimit -f), then repeat the command.\n"
    )
    assert log.lower().count("error") == 1
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["2"]
    with monkeypatch.context() as patch:
        full = shutil.disk_usage(tmp_path)._replace(free=1000)
        patch.setattr(shutil, "disk_usage", lambda path: full)
        assert "needs 1 MB. The checkpoint of step 2 is intact. Free" in cli(*flags).refusal
    assert cli(*flags).status == 0
    _assert_same_run(tmp_path, undisturbed)


def test_a_non_finite_loss_never_reaches_a_checkpoint(cli, corpus, tmp_path):
    wild = {"train__learning_rate": 1e30, "train__checkpoint_every": 1, "train__eval_every": 9}
    assert "diverged" in cli(*tiny_flags(corpus, tmp_path, **wild)).refusal
    for step in Workdir(tmp_path).steps():
        assert all(np.isfinite(x).all() for x in stored_params(tmp_path, step).values())
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_beside_a_running_trainer(cli, tmp_path):
    """It keeps replacing its only checkpoints, and runs on four devices."""
    corpus = write_reversals(tmp_path / "pairs.tsv", longest=2)  # one shape to compile
    busy = {"train__steps": 10**6, "train__patience": 0, "train__keep": 1, "train__eval_every": 50}
    flags = tiny_flags(corpus, tmp_path, **busy, train__checkpoint_every=10)
    with start(*flags, environment={"JAX_NUM_CPU_DEVICES": "4"}) as process:
        try:
            _wait_for(Workdir(tmp_path).steps, process)
            assert "Another process is training" in cli(*flags).refusal
            for _ in range(3):
                used = cli("translate", f"--workdir={tmp_path}", "--checkpoint=last", stdin="a b\n")
                assert len(used.lines) == 1
        finally:
            process.terminate()
        _, log = finish(process, status=143)
    assert "4 x cpu" in log
    saved = Workdir(tmp_path).steps()[-1]
    resumed = cli(*flags, "--config.train.max_minutes=1e-9")
    assert f"Resuming from step {saved}" in resumed.err
    assert resumed.status == 0
