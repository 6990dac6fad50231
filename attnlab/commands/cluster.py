"""Makes this process one host of several, and ends it without waiting for hosts that are gone."""

import logging
import os
import sys
import threading
from collections.abc import Callable

from absl import flags

from attnlab.errors import UserError, first_line
from attnlab.runtime.compilation_cache import uses_default_cache

_SECONDS_TO_LEAVE = 5  # after a failure
_SPARE_SECONDS = 60


def join(values: flags.FlagValues) -> None:
    """Connects to the other hosts, if the flags ask for that. Call it before any device is used."""
    given = [value is not None for value in (values.coordinator, values.hosts, values.host)]
    if not (values.distributed or any(given)):
        return
    settings = {}
    if any(given):
        if not all(given) or not values.coordinator.rpartition(":")[2].isdecimal():
            raise UserError("Give all of --coordinator=ADDRESS:PORT, --hosts=N and --host=NUMBER.")
        if values.host >= values.hosts:
            raise UserError(f"Hosts count from 0, so --host must be below {values.hosts}.")
        settings = {
            "coordinator_address": values.coordinator,
            "num_processes": values.hosts,
            "process_id": values.host,
            "cluster_detection_method": "deactivate",
        }
        if values.coordinator.startswith(("127.", "localhost:", "[::1]")):
            settings["coordinator_bind_address"] = values.coordinator  # else on every interface

    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if uses_default_cache():  # only host 0 would fill it, and on GPUs all must compile together
        jax.config.update("jax_enable_compilation_cache", False)
    _keep_stdout_for_results()
    # At its own time-out JAX aborts the process, so ours comes sooner.
    settings["initialization_timeout"] = values.join_seconds + _SPARE_SECONDS
    try:
        joined = _within(values.join_seconds, lambda: jax.distributed.initialize(**settings))
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the other hosts ({first_line(error)}). Outside Slurm, Open MPI and TPU "
            f"slices, give --coordinator=ADDRESS:PORT, --hosts=N and --host=NUMBER."
        ) from error
    if not joined:
        raise UserError(
            f"Timed out after {values.join_seconds} s of waiting for the other hosts. Every host "
            f"must run the command, and reach host 0. --join_seconds sets the wait."
        )
    if jax.process_index() != 0:
        logging.getLogger("attnlab").setLevel(logging.ERROR)


def leave_after_failure(status: int) -> None:
    """At exit JAX waits for the other hosts, which may be dead or waiting for this one."""
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        try:
            sys.stdout.flush()
            _within(_SECONDS_TO_LEAVE, jax.distributed.shutdown)
        finally:
            os._exit(status)


def _within(seconds: float, job: Callable[[], object]) -> bool:
    """Returns whether the job ended in time. If it did not, it is left running."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            job()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if errors:
        raise errors[0]
    return not thread.is_alive()


def _keep_stdout_for_results() -> None:
    """Sends what libraries print to stderr. Those that connect hosts print to stdout."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)
