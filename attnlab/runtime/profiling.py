"""Captures a `jax.profiler` trace, for TensorBoard, XProf or Perfetto."""

import contextlib
import logging
from collections.abc import Iterator

import jax

from attnlab.runtime.storage import locate, staged

log = logging.getLogger(__name__)

_SKIPPED_STEPS, _TRACED_STEPS = 20, 5


@contextlib.contextmanager
def traced(folder: str | None) -> Iterator[None]:
    """Writes a trace of the block into the folder. Without a folder, it does nothing."""
    if not folder:
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # each Python call would be an event
    with staged(locate(folder)) as local:
        local.mkdir(parents=True, exist_ok=True)
        with jax.profiler.trace(local, profiler_options=options):
            yield
    log.info("Wrote a profile to %s.", folder)


class StepTracer(contextlib.ExitStack):
    """Traces five training steps between `first` and `last`, skipping those that compile."""

    def __init__(self, folder: str | None, first: int, last: int) -> None:
        super().__init__()
        self._folder = folder
        self._start = max(min(first + _SKIPPED_STEPS, last - _TRACED_STEPS), first)

    def before(self, step: int, state: object) -> None:
        if self._folder and step in (self._start, self._start + _TRACED_STEPS):
            jax.block_until_ready(state)
            self.close()
            if step == self._start:
                self.enter_context(traced(self._folder))
