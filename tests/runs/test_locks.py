"""One trainer to a workdir, whatever locks its file system has."""

import errno
import fcntl
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from attnlab.errors import UserError
from attnlab.runs import locks
from attnlab.runs.workdir import Workdir


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def flock(file, operation):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.05)


def test_without_flock_a_dead_trainer_is_replaced_and_a_live_one_is_not(tmp_path, no_flock):
    (tmp_path / ".lease").write_text("a killed trainer's")
    with (first := Workdir(tmp_path)).locked():
        with pytest.raises(UserError, match="Another process"), Workdir(tmp_path).locked():
            pass
        first.require_lock()
    assert not (tmp_path / ".lease").exists()


def test_of_two_that_start_together_one_is_refused(tmp_path, monkeypatch):
    both_have_looked, write = threading.Barrier(2), locks.write_atomically
    monkeypatch.setattr(locks, "_SETTLING_SECONDS", 0.5)
    monkeypatch.setattr(
        locks, "write_atomically", lambda *what: (both_have_looked.wait(10), write(*what))
    )
    leases = [locks.Lease(tmp_path / ".lease") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        errors = [one.exception() for one in [pool.submit(lease.__enter__) for lease in leases]]
    leases[errors.index(None)].__exit__()
    assert sum(isinstance(error, UserError) for error in errors) == 1


def test_a_flock_that_binds_only_its_own_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.05)
    with Workdir(tmp_path).locked():
        monkeypatch.setattr(socket, "gethostname", lambda: "another node")
        with pytest.raises(UserError, match="Another process"), Workdir(tmp_path).locked():
            pass


def test_with_flock_a_trainer_killed_on_this_machine_costs_no_wait(tmp_path, monkeypatch):
    with Workdir(tmp_path).locked():
        left = (tmp_path / ".lease").read_text()
    (tmp_path / ".lease").write_text(left)
    monkeypatch.setattr(locks.time, "sleep", lambda seconds: pytest.fail("It waited."))
    with Workdir(tmp_path).locked():
        assert (tmp_path / ".lease").read_text() != left
