"""Communication between the hosts of one run. With a single host, it costs nothing.

Every host must call these functions in the same order.
"""

import collections
import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from attnlab.errors import UserError, first_line
from attnlab.runtime.devices import join_rows, make_mesh

Result = TypeVar("Result")
_SECONDS_BETWEEN_NEWS = 5
_LOST_CONTACT = ("Gloo", "NCCL", "coordination service", "CoordinationService")


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    return jax.process_index() if jax.distributed.is_initialized() else 0


def is_first() -> bool:
    """Whether this is host 0, the only host that writes files."""
    return index() == 0


def share(total: int) -> slice:
    """This host's part of a list of `total` items. The parts are in the order of the hosts."""
    return slice(total * index() // count(), total * (index() + 1) // count())


def gather(value: Result) -> list[Result]:
    """Collects a value from every host. The value must be plain enough for JSON."""
    if count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = text.ljust(max(1 << longest.bit_length(), 1024))  # few sizes, few compilations
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def together(job: Callable[[], Result], *, slow: bool = False) -> Result:
    """Runs a job on every host, and waits for all of them. If it fails on one, it fails on all.

    The job itself must not communicate. During a `slow` job, a thread keeps exchanging messages
    with the other hosts, since one long wait would time out. A slow job must therefore not use the
    devices.
    """
    if count() == 1:
        return job()
    ended, fault = threading.Event(), ""

    def exchange() -> list[str | None]:
        while True:
            states = gather(fault if ended.wait(_SECONDS_BETWEEN_NEWS if slow else None) else None)
            if None not in states:
                return states

    with ThreadPoolExecutor(1) as messenger:
        faults = messenger.submit(exchange)
        try:
            result = job()
        except BaseException as error:
            fault = str(error) or type(error).__name__
            raise
        finally:
            ended.set()
    for host, message in enumerate(faults.result()):
        if message:
            raise UserError(f"On host {host}: {message}")
    return result


def on_first(job: Callable[[], Result], *, slow: bool = False) -> Result | None:
    """Runs a job on host 0. The other hosts wait for it, and get None."""
    return together(job if is_first() else lambda: None, slow=slow)


def require_same(value: object, complaint: str) -> None:
    first, *others = gather(value)
    if any(other != first for other in others):
        raise UserError(complaint)


class AsyncAllReduce:
    """Takes the maximum of some numbers over all hosts at every step, without waiting for it.

    `max` returns the result of an earlier call, and of the same call on every host.
    """

    _DELAY = 2

    def __init__(self) -> None:
        self._mesh = make_mesh(jax.devices())
        self._highest = jax.jit(lambda rows: rows.max(axis=0))
        self._pending: collections.deque[jax.Array] = collections.deque()

    def max(self, numbers: Sequence[int]) -> list[int]:
        if count() == 1:
            return list(numbers)
        rows = np.tile(np.array(numbers, np.int32), (jax.local_device_count(), 1))
        self._pending.append(self._highest(join_rows(rows, self._mesh)))
        if len(self._pending) <= self._DELAY:
            return [0] * len(numbers)
        return np.asarray(self._pending.popleft()).tolist()


@contextlib.contextmanager
def contact_errors() -> Iterator[None]:
    """Turns the error of a broken connection between hosts into a UserError."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        known = any(sign in str(error) for sign in _LOST_CONTACT)
        if count() == 1 or isinstance(error, UserError) or not known:
            raise
        raise UserError(
            f"Lost contact with another host ({first_line(error)}). See its log for the cause. "
            f"The same command on every host resumes from the last checkpoint."
        ) from error
