import collections
import contextlib
import gc
import importlib.metadata
import inspect
import io
import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest

from attnlab.runtime.compilation_cache import processor_hash

# Set before JAX is imported, and inherited by the commands that tests start. Compiling takes most
# of the time, so it is done without optimisation, and kept from one run to the next.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
_UNOPTIMISED = "--xla_backend_optimization_level=0"
os.environ["XLA_FLAGS"] = f"{_UNOPTIMISED} --xla_llvm_disable_expensive_passes"
os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones have only these
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(
    Path(__file__).parents[1] / ".pytest_cache" / processor_hash()
)
gc.set_threshold(100_000)  # tracing makes many objects, and few cycles

_PROGRAMS = {}
_stand_ins = str(Path(__file__).parent / "stand_ins")
sys.path.insert(0, _stand_ins)
os.environ["PYTHONPATH"] = os.pathsep.join([_stand_ins, str(Path(__file__).parents[1])])

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_make_parametrize_id(val):
    return "bytes" if isinstance(val, bytes) else None  # archives hold the time, which differs


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Under `@pytest.mark.quick_cases(n)`, all but n evenly spaced cases of a test are slow."""
    cases = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("quick_cases"):
            cases[item.nodeid.partition("[")[0], *marker.args].append(item)
    for (_, count), group in cases.items():
        quick = {index * len(group) // count for index in range(count)}
        for index, item in enumerate(group):
            if index not in quick:
                item.add_marker("slow")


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


@pytest.fixture(autouse=True)
def no_figures_in_pages(request, monkeypatch):
    """Rendering them takes longer than a tiny run's training. Pages and marked tests keep them."""
    if request.path.name != "test_pages.py" and not request.node.get_closest_marker("figures"):
        for module in ("reports.pages", "studies.report"):
            monkeypatch.setattr(f"attnlab.{module}.render", lambda figure, file_format: b"")


@pytest.fixture(autouse=True)
def shared_programs(request, monkeypatch):
    """Tests that change no code share their compiled steps, as the runs of a study do."""
    patches = "monkeypatch" in inspect.signature(request.function).parameters
    patches |= bool({"own_registries", "optimised", "small_stand_ins"} & {*request.fixturenames})
    if not patches and request.path.name != "test_speed.py":
        share_programs(monkeypatch, _PROGRAMS)


def share_programs(monkeypatch, programs):
    from attnlab.training.programs import SharedWork

    for module in ("training.setup", "studies.worker"):
        monkeypatch.setattr(f"attnlab.{module}.SharedWork", lambda: SharedWork(programs))


@pytest.fixture
def optimised(monkeypatch):
    """For a test that computes more than it compiles. attnlab's own options then apply."""
    import jax

    jax.jit(lambda: 0)()  # XLA reads its flags once, and must do so now
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(_UNOPTIMISED, "", 1).strip())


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
    def runs(self):
        """The state, the name and the folder of each run that a study's dry run lists."""
        return [line.split("\t") for line in self.lines if "\t" in line]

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
def own_registries():
    """What a test registers is gone after it, or when it calls the function returned."""
    from attnlab.runs.plugins import registries_restored

    with contextlib.ExitStack() as stack:

        def forget():
            stack.close()
            stack.enter_context(registries_restored())

        forget()
        yield forget
