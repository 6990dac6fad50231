"""Turns Ctrl-C and SIGTERM into a request to stop after the current step."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """The list gets the first signal's number. A second Ctrl-C acts as it would have before.

    A second SIGTERM does not: schedulers and wrappers often pass one on twice.
    """
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def request(number: int, frame: FrameType | None) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, previous[signal.SIGINT])

    for number in numbers:
        signal.signal(number, request)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
