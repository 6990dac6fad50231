import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

from attnlab.launch import gcloud, job, launcher, vm
from attnlab.launch.workers import JOB
from tests.launch.programs import gcloud as stand_in

PROGRAMS = Path(__file__).parent / "programs"
SHALLOW = {"model.encoder.layers": 1, "model.decoder.layers": 1}


class Cloud:
    """The test's side of programs/gcloud.py."""

    def __init__(self, folder):
        self.folder = folder
        self.delays = []  # between retries, in seconds

    @property
    def vm(self):
        file = self.folder / "vm.json"
        return json.loads(file.read_text()) if file.exists() else None

    @property
    def calls(self):
        return [json.loads(line) for line in self._lines("calls")]

    @property
    def starts(self):
        return len(self._lines("starts"))

    @property
    def queued(self):
        listed = json.loads((self.folder / "queued.json").read_text())
        return [one["name"].rpartition("/")[2] for one in listed]

    def queue(self, **nodes_by_name):
        listed = [
            {
                "name": f"projects/p/locations/z/queuedResources/{name}",
                "tpu": {"nodeSpec": [{"nodeId": node} for node in nodes]},
            }
            for name, nodes in nodes_by_name.items()
        ]
        (self.folder / "queued.json").write_text(json.dumps(listed))

    def count(self, verb):
        return sum(verb in call[:5] for call in self.calls)

    def home(self, worker=0):
        return self.folder / "workers" / str(worker)

    def config(self):
        return runpy.run_path(str(self.home() / JOB / "config.py"))["get_config"]()

    def put(self, facts):
        (self.folder / "vm.json").write_text(json.dumps(facts))

    def has(self, kind="v4-8", workers=1, state="READY", **scheduling):
        facts = {"state": state, "acceleratorType": kind, "runtimeVersion": "its-own"}
        self.put(facts | {"networkEndpoints": [{}] * workers, "schedulingConfig": scheduling})

    def fails(self, **faults):
        (self.folder / "faults.json").write_text(json.dumps(faults))

    def end_training(self, status):
        (self.folder / "ending").write_text(str(status))

    def wait(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_for_the_end(self, seconds=60):
        self.wait(lambda: (self.home() / ".attnlab/outcome").read_text() != "lost\n", seconds)
        subprocess.run(
            ["flock", "--shared", self.home() / ".attnlab/train.lock", "true"], check=True
        )

    def _lines(self, name):
        file = self.folder / name
        return file.read_text().splitlines() if file.exists() else []


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Stand-ins for gcloud, uv and the trainer. For speed, gcloud's runs in this process."""
    if not (shutil.which("flock") and shutil.which("setsid")):
        pytest.skip("The workers' script needs Linux.")
    folder, here = tmp_path / "the cloud", tmp_path / "here"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{PROGRAMS}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_CLOUD", str(folder))
    monkeypatch.setenv("STAND_IN_PYTHON", str(PROGRAMS / "trainer"))
    in_process = types.SimpleNamespace(run=stand_in.run, DEVNULL=subprocess.DEVNULL)
    monkeypatch.setattr(gcloud, "subprocess", in_process)
    monkeypatch.setattr(vm, "sleep", lambda _: None)
    monkeypatch.setattr(launcher, "sleep", lambda _: None)
    here.mkdir()
    monkeypatch.chdir(here)
    cloud = Cloud(folder)
    monkeypatch.setattr(gcloud, "sleep", cloud.delays.append)
    yield cloud
    cloud.end_training(0)


@pytest.fixture
def gcloud_program(cloud, monkeypatch):
    """Makes gcloud's stand-in a program, first on the PATH."""
    program = shlex.join([sys.executable, "-IS", str(PROGRAMS / "gcloud.py")])
    file = cloud.folder / "bin/gcloud"
    file.parent.mkdir()
    file.write_text(f'#!/bin/sh\nexec {program} "$@"\n')
    file.chmod(0o755)
    monkeypatch.setenv("PATH", f"{file.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(gcloud, "subprocess", subprocess)


@pytest.fixture
def meanwhile(cloud, monkeypatch):
    """Lets one event happen in each pause of the watcher."""

    def arrange(*events):
        waiting = [*events, *[lambda: time.sleep(0.02)] * 1000]  # then a stuck watcher fails

        def pause(_):
            cloud.wait(lambda: cloud.starts)
            waiting.pop(0)()

        monkeypatch.setattr(launcher, "sleep", pause)

    return arrange


@pytest.fixture
def light_job(monkeypatch):
    """For tests of the VM and not of the job: builds no model, and sends only the script."""
    monkeypatch.setattr(job, "configure", lambda config, _: job.resolve(config))
    monkeypatch.setattr(job, "_without_caches", lambda one: one if "/" not in one.name else None)


@pytest.fixture
def launch(cli, cloud):
    """A later flag replaces an earlier one."""
    (Path.cwd() / "pairs.tsv").write_text("a b\tb a\nc d\td c\n")
    (Path.cwd() / "transformer.py").write_text(  # a small model is checked sooner
        f"import attnlab\nget_config = lambda: attnlab.load_config('transformer', {SHALLOW})"
    )
    usual = ["--config=transformer.py", "--config.data.train=pairs.tsv", "--zone=us-central2-b"]
    return lambda *flags: cli("tpu", "launch", *usual, "--accelerator_type=v4-8", "--yes", *flags)
