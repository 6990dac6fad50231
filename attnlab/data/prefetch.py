"""Prepares the next items in a thread while the caller works on this one."""

import collections
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetch(items: Iterator[Item], depth: int = 4) -> Generator[Item, None, None]:
    """The same items, none of which may be None. An error in making one is raised in its place."""
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as worker:
        pending = collections.deque(worker.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(worker.submit(next, items, None))
            yield item
