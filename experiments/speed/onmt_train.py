"""Runs OpenNMT-py's own training command, and times its steps. For the peers' Python.

python onmt_train.py WARM_UP_STEPS -config OPTIONS.yaml
"""

import json
import multiprocessing
import re
import sys
import time
from pathlib import Path
from typing import Any

from onmt.bin import train
from onmt.modules.position_ffn import PositionwiseFeedForward
from onmt.trainer import Trainer


def loader_gigabytes() -> float:
    """Only their private pages: the libraries that they share count once, in the main process."""
    children = multiprocessing.active_children()
    text = "".join(Path(f"/proc/{child.pid}/smaps_rollup").read_text() for child in children)
    return sum(map(int, re.findall(r"Private_(?:Clean|Dirty):\s+(\d+)", text))) * 1024 / 1e9


def main(warm_up: int) -> None:
    marks: list[tuple[float, int]] = []  # after each step: the time, and real target tokens so far
    take_step, train_all = Trainer._gradient_accumulation, Trainer.train
    facts = {"loader_gigabytes": 0.0}

    def marked_step(self: Trainer, batches: Any, divisor: Any, total: Any, recent: Any) -> None:
        take_step(self, batches, divisor, total, recent)
        if len(marks) == warm_up - 1:
            facts["loader_gigabytes"] = loader_gigabytes()
        marks.append((time.perf_counter(), total.n_words))

    def train_alike(self: Trainer, *arguments: Any, **named: Any) -> Any:
        # attnlab has no dropout inside the feed-forward net, so the peer does not pay for one.
        for module in self.model.modules():
            if isinstance(module, PositionwiseFeedForward):
                module.dropout_1.p = 0.0
        self.model_saver = None
        facts["parameters"] = sum(array.numel() for array in self.model.parameters())
        return train_all(self, *arguments, **named)

    Trainer._gradient_accumulation, Trainer.train = marked_step, train_alike
    train.main()
    (started, before), (ended, after) = marks[warm_up - 1], marks[-1]
    facts["speed"] = (after - before) / (ended - started)
    facts["batch_tokens"] = (after - before) / (len(marks) - warm_up)
    print(f"Measured: {json.dumps(facts)}")


if __name__ == "__main__":
    main(int(sys.argv.pop(1)))
