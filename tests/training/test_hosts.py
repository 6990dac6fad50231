"""Two real processes of two CPU devices each, on loopback. Most tests share one pair."""

import contextlib
import json
import os
import select
import signal
import socket

import numpy as np
import pytest

from attnlab.errors import UserError
from attnlab.runs.metrics_log import read_metrics
from attnlab.runs.workdir import Workdir
from attnlab.runtime import hosts
from tests.support import (
    TRANSFORMER,
    assert_identical,
    finish,
    start,
    stored_params,
    story,
    tiny_flags,
    write_reversals,
)


def _host_flags(number, port):
    return [f"--coordinator=127.0.0.1:{port}", "--hosts=2", f"--host={number}"]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Pair:
    """Lists here go by `jax.process_index()`. The first host writes, and the second coordinates."""

    def __init__(self, folder):
        self._folder, self._port = folder, _free_port()
        self.processes = [start(module="host") for _ in range(2)]

    def run(self, *flags, second=(), status=(0, 0), faults=(None, None), last=False):
        """Returns each host's stdout and stderr."""
        files = [(self._folder / f"{i}.out", self._folder / f"{i}.err") for i in range(2)]
        for i, process in enumerate(self.processes):
            command = {
                "arguments": [*flags, *second * i, *_host_flags(1 - i, self._port)],
                "out": str(files[i][0]),
                "err": str(files[i][1]),
                "environment": {"STAND_IN_GCS": os.environ.get("STAND_IN_GCS", "")},
                "fault": faults[i],
                "last": last,
            }
            print(json.dumps(command), file=process.stdin, flush=True)
        statuses = tuple(map(self._status, self.processes))
        outputs = [(out.read_text(), err.read_text()) for out, err in files]
        assert statuses == status, outputs
        assert not any("Traceback" in log for _, log in outputs), outputs
        return outputs

    def _status(self, process):
        if not select.select([process.stdout], [], [], 600)[0]:
            self.close()
            pytest.fail("A host hangs.")
        return int(process.stdout.readline() or process.wait())

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with contextlib.closing(Pair(tmp_path_factory.mktemp("hosts"))) as pair:
        yield pair
        pair.run("evaluate", "--help", last=True)  # both leave in good order


# With so large an epsilon, Adam's update is the gradient / 1000, and so one step is plain descent.
DESCENT = {
    "model__dropout": 0,
    "train__adam_epsilon": 1e3,
    "train__learning_rate": 1e3,
    "train__weight_decay": 0,
    "train__clip_norm": 0,
    "train__warmup_steps": 0,
    "train__steps": 1,
}


@pytest.fixture(scope="module")
def one_device(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("one_device")
    environment = {"JAX_NUM_CPU_DEVICES": "1"}
    finish(start(*tiny_flags(corpus, workdir, **DESCENT), environment=environment))
    return workdir


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"train__parallelism": "pmap"}, {"train__shard_state": True}])
def test_they_match_one_device(pair, corpus, tmp_path, one_device, how):
    (out, log), second = pair.run(*tiny_flags(corpus, tmp_path, **DESCENT, **how))
    assert out.startswith("dev set")
    assert "4 x cpu on 2 hosts" in log
    assert second[0] == ""
    assert "step" not in second[1]

    got, wanted = stored_params(tmp_path), stored_params(one_device)
    gains = [got[name] for name in got if name.endswith("scale")]  # they begin at 1
    assert max(np.abs(gain - 1).max() for gain in gains) > 0.01
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-5, rtol=0, err_msg=name)
    results, alone = (Workdir(one).read_results() for one in (tmp_path, one_device))
    assert (results["device_count"], alone["device_count"]) == (4, 1)
    for key in ("items", "loss", "chrf", "token_error_rate"):
        assert results[key] == pytest.approx(alone[key], rel=1e-5)


@pytest.mark.slow
def test_two_hosts_score_the_parent_of_a_changed_model(pair, corpus, tmp_path):
    values = {"train__init_from": TRANSFORMER, "model__tie_output": False, "train__steps": 2}
    (out, _), _ = pair.run(*tiny_flags(corpus, tmp_path, **values))
    assert "for the parent" in out
    losses = {row["split"]: row["loss"] for row in read_metrics(Workdir(tmp_path))[:2]}
    assert losses["dev"] == pytest.approx(losses["parent"], rel=1e-5)


@pytest.mark.slow
def test_a_language_models_carry_passes_through_two_hosts(pair, cli, tmp_path):
    (book := tmp_path / "book.txt").write_text("\n".join(story(40)))
    values = {"model__encoder__kind": "none", "model__decoder__kind": "gru", "data__window": 8}
    values |= DESCENT | {"train__batch_tokens": 24, "train__schedule": "constant"}

    def flags(name, steps, **more):
        return tiny_flags(book, tmp_path / name, **values | {"train__steps": steps} | more)

    assert cli(*flags("alone", 4)).status == cli(*flags("mixed", 1)).status == 0
    pair.run(*flags("mixed", 2, train__parallelism="pmap"))
    pair.run(*flags("mixed", 3, train__parallelism="shard_map"))
    assert cli(*flags("mixed", 4)).status == 0
    got, wanted = stored_params(tmp_path / "mixed"), stored_params(tmp_path / "alone")
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-4, err_msg=name)


@pytest.mark.slow
def test_a_signal_or_the_death_of_one_ends_both_and_the_restart_is_exact(
    pair, cli, tmp_path, tmp_path_factory, bucket
):
    corpus = write_reversals(tmp_path / "pairs.tsv", longest=2)  # one shape to compile
    long = {"train__steps": 12, "train__eval_every": 12, "train__checkpoint_every": 4}
    pair.run(*tiny_flags(corpus, f"{bucket}/calm", **long))

    flags = tiny_flags(corpus, tmp_path, **long)
    outputs = pair.run(*flags, faults=[None, ("terminated_at", 1)], status=(143, 143))
    assert Workdir(tmp_path).steps() == [3]
    assert all("Saved step 3." in log for _, log in outputs)

    # While one host saves, each device of the other waits for its peer, and so sees it go. Within a
    # step, a device may wait for its own host's other one, and then only JAX's time-out ends it.
    with contextlib.closing(Pair(tmp_path_factory.mktemp("doomed"))) as doomed:
        killed = [("killed_while_saving", 8), None]
        _, (_, log) = doomed.run(*flags, faults=killed, status=(-signal.SIGKILL, 1), last=True)
    assert log.count("error: Lost contact with another host") == 1

    assert "Resuming from step 4" in pair.run(*flags)[0][1]
    assert_identical(stored_params(tmp_path), stored_params(f"{bucket}/calm"))
    losses = [
        [row["loss"] for row in read_metrics(Workdir(one)) if row["split"] == "dev"]
        for one in (tmp_path, f"{bucket}/calm")
    ]
    assert losses[0] == losses[1]

    alone = cli(*flags, "--config.train.steps=13")
    assert "Resuming from step 12" in alone.err
    assert Workdir(tmp_path).read_results()["device_count"] == 2


def test_only_a_failed_exchange_is_called_lost_contact(monkeypatch):
    monkeypatch.setattr(hosts, "count", lambda: 2)
    with pytest.raises(UserError, match="Lost contact with another host"), hosts.contact_errors():
        raise RuntimeError("Gloo all-reduce failed: Connection closed by peer")
    with pytest.raises(RuntimeError, match="shapes differ"), hosts.contact_errors():
        raise RuntimeError("shapes differ")


def test_evaluate_counts_every_example_once(pair, cli, tmp_path):
    corpus = write_reversals(tmp_path / "pairs.tsv", count=7, longest=14)
    flags = ["evaluate", f"--workdir={TRANSFORMER}", f"--corpus={corpus}", "--json", "--top_k=3"]
    (out, _), (nothing, _) = pair.run(*flags)
    got, wanted = json.loads(out), json.loads(cli(*flags).out)
    for key in ("loss", "perplexity"):
        assert got.pop(key) == pytest.approx(wanted.pop(key), rel=1e-5)
    assert got == wanted
    assert nothing == ""
    for _, log in pair.run(*flags, second=["--checkpoint=750"], status=(1, 1)):
        assert "differ in the checkpoint" in log


def test_a_mistake_on_one_host_is_told_on_both(pair, corpus, tmp_path):
    flags = tiny_flags(corpus, tmp_path / "a")
    for _, log in pair.run(*flags, second=["--config.seed=1"], status=(1, 1)):
        assert "Hosts 0 and 1 differ in seed" in log
    for _, log in pair.run(*flags, second=[f"--workdir={tmp_path / 'b'}"], status=(1, 1)):
        assert "workdir that all of them share" in log
    for _, log in pair.run(*tiny_flags(tmp_path / "absent.tsv", tmp_path / "c"), status=(1, 1)):
        assert "There is no file" in log


@pytest.mark.slow
def test_one_of_two_hosts_times_out(corpus, tmp_path):
    flags = [*tiny_flags(corpus, tmp_path), "--join_seconds=1"]
    for process in [start(*flags, *_host_flags(number, _free_port())) for number in (0, 1)]:
        assert "Every host must run the command" in finish(process, status=1)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hosts=2"], "Give all of"),
        (["--coordinator=a", "--hosts=2", "--host=0"], "ADDRESS:PORT"),
        (["--coordinator=127.0.0.1:1", "--hosts=2", "--host=2"], "below 2"),
    ],
)
def test_bad_flags(cli, flags, message):
    assert message in cli(*flags).refusal
