import io
import ipaddress
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest

# Set before JAX is imported, and inherited by the commands that tests start. Compiling takes most
# of the time, so it is done quickly and once.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="attnlab-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name

_stand_ins = str(Path(__file__).parent / "stand_ins")
sys.path.insert(0, _stand_ins)
os.environ["PYTHONPATH"] = os.pathsep.join([_stand_ins, str(Path(__file__).parents[1])])

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_make_parametrize_id(val):
    return "bytes" if isinstance(val, bytes) else None  # archives hold the time, which differs


@pytest.fixture(autouse=True)
def only_loopback(request, monkeypatch):
    """Fails a test that looks up another host, even if a library swallows the error."""
    asked, look_up = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        try:
            local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
        except ValueError:
            local = False
        if not local:
            asked.append(host)
            raise OSError(f"Tests may not contact {host}.")
        return look_up(host, *arguments, **options)

    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr(socket, "getaddrinfo", guarded)
        monkeypatch.setenv("no_proxy", "*")
    yield
    assert not asked


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """An empty bucket of the stand-in for gcsfs."""
    cloud = tmp_path_factory.mktemp("cloud")
    (cloud / "bucket").mkdir()
    monkeypatch.setenv("STAND_IN_GCS", str(cloud))
    return "gs://bucket"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.split("\n")[:-1]

    @property
    def refusal(self):
        """The one message of a user's mistake."""
        assert self.status == 1
        assert "Traceback" not in self.err
        (message,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        return message


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process."""
    from attnlab.main import main

    def run(*arguments, stdin=b""):
        content = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def own_registries(monkeypatch):
    """What a test registers is gone after it, or when it calls the function returned."""
    from attnlab.attention.normalisers import NORMALISERS
    from attnlab.attention.scores import SCORES
    from attnlab.models.interfaces import DECODERS, ENCODERS

    before = {registry: registry._classes for registry in (SCORES, NORMALISERS, ENCODERS, DECODERS)}

    def forget():
        for registry, classes in before.items():
            monkeypatch.setattr(registry, "_classes", dict(classes))

    forget()
    return forget
