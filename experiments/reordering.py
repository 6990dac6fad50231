"""Does the rnn preset learn to reverse up to 12 symbols, from files, in 600 steps?

python experiments/reordering.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

from processes import measure

VARIANTS = [f"model.attention.score={name}" for name in ("dot", "scaled_dot", "bilinear", "mlp")]
VARIANTS.append("model.encoder.kind=transformer")


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    draw = random.Random(0)
    rows = [draw.choices("abcdefghijklmnopqrst", k=draw.randint(3, 12)) for _ in range(5000)]
    (folder / "source").write_text("".join(" ".join(row) + "\n" for row in rows))
    (folder / "target").write_text("".join(" ".join(row[::-1]) + "\n" for row in rows))
    for variant in VARIANTS:
        run = measure(
            "--config=rnn",
            f"--workdir={folder / variant}",
            f"--config.data.train={folder / 'source'},{folder / 'target'}",
            "--config.data.hold_out_test",
            "--config.train.steps=600",
            "--config.search.beam_size=1",
            f"--config.{variant}",
        )
        wrong = json.loads((folder / variant / "results.json").read_text())["sequence_error_rate"]
        print(f"{variant:<36}{100 - wrong:5.1f}% exact, {run.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
