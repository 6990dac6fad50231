"""`metrics.jsonl` and its TensorBoard copy."""

import json
from typing import Any

from attnlab.runs.workdir import Workdir, write_atomically


def read_metrics(workdir: Workdir) -> list[dict[str, Any]]:
    """The whole rows. A killed run may leave a part of one at the end."""
    content = workdir.metrics.read_bytes() if workdir.metrics.exists() else b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


class MetricsLog:
    """Goes on after `step`. Later rows are of work that was lost, and are dropped."""

    def __init__(self, workdir: Workdir, step: int) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and only training needs it

        kept = [row for row in read_metrics(workdir) if row["step"] <= step]
        write_atomically(workdir.metrics, "".join(json.dumps(row) + "\n" for row in kept))
        self._file = workdir.metrics.open("a", encoding="utf-8")
        self._events = SummaryWriter(str(workdir.tensorboard), purge_step=step + 1, flush_secs=10)

    def write(self, split: str, step: int, values: dict[str, float]) -> None:
        print(json.dumps({"split": split, "step": step, **values}), file=self._file, flush=True)
        for name, value in values.items():
            self._events.add_scalar(f"{split}/{name}", value, step)

    def close(self) -> None:
        self._file.close()
        self._events.close()
