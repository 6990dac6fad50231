"""`metrics.jsonl` and its TensorBoard copy."""

import contextlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from attnlab.runs.workdir import Workdir
from attnlab.runtime.storage import copy_file, files_under, write_atomically

MetricsRow = dict[str, Any]  # a line of metrics.jsonl: its "split", its "step" and numbers
_SECONDS_BETWEEN_UPLOADS = 60


def read_metrics(workdir: Workdir) -> list[MetricsRow]:
    """Reads the complete rows. A killed run or a full disk may have left a part of one."""
    rows = []
    for line in workdir.metrics.read_bytes().split(b"\n") if workdir.metrics.exists() else ():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and {"split", "step"} <= row.keys()]


class MetricsLog:
    """Appends to the log after `step`. Later rows come from lost work, and are dropped.

    An object in a bucket cannot grow, so there the files are written locally and then uploaded.
    """

    def __init__(self, workdir: Workdir, step: int) -> None:
        # This import is slow. Unlike SummaryWriter, the class has no thread to hide a full disk.
        from tensorboardX.event_file_writer import EventsWriter

        kept = [row for row in read_metrics(workdir) if row["step"] <= step]
        self._workdir, self._uploaded = workdir, time.monotonic()
        self._staging = tempfile.TemporaryDirectory() if workdir.is_remote else None
        local = Workdir(self._staging.name) if self._staging else workdir
        write_atomically(local.metrics, "".join(json.dumps(row) + "\n" for row in kept))
        self._file = local.metrics.open("a", encoding="utf-8")
        local.tensorboard.mkdir(exist_ok=True)
        self._events = EventsWriter(str(local.tensorboard / "events"), f".{step}")
        self._event(step + 1, session_log={"status": "START"})  # TensorBoard drops later steps

    def write(self, split: str, step: int, values: dict[str, float]) -> None:
        print(json.dumps({"split": split, "step": step, **values}), file=self._file, flush=True)
        scalars = [{"tag": f"{split}/{name}", "simple_value": x} for name, x in values.items()]
        self._event(step, summary={"value": scalars})
        if time.monotonic() - self._uploaded > _SECONDS_BETWEEN_UPLOADS:
            with contextlib.suppress(Exception):  # the next upload sends everything again
                self.upload()

    def upload(self) -> None:
        """Copies the files to a bucket. Call it before a checkpoint, so a resume has all rows."""
        self._uploaded = time.monotonic()
        if self._staging:
            for name in files_under(folder := Path(self._staging.name)):
                copy_file(folder / name, self._workdir.path / name)

    def close(self) -> None:
        with self._file, self._staging or contextlib.nullcontext():
            self._events.close()

    def _event(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), step=step, **content))
        self._events.flush()


class NoLog(MetricsLog):
    """The log of a host that does not write."""

    def __init__(self) -> None:
        pass

    def write(self, split: str, step: int, values: dict[str, float]) -> None:
        pass

    def close(self) -> None:
        pass
