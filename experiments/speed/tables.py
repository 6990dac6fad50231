"""Results as Markdown."""

import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness import CORES, run

_VERSIONS = (
    "import sys, importlib.metadata as m; print(*(f'{n} {m.version(n)}' for n in sys.argv[1:]), "
    "sep=', ')"
)


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median, with the least and the greatest."""
    ranked = sorted(values)
    return f"{statistics.median(ranked):{form}} ({ranked[0]:{form}} to {ranked[-1]:{form}})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Taken round by round, so that a slow spell of the machine falls on both sides."""
    return spread(a / b for a, b in zip(above, below, strict=True))


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def print_machine(rounds: int, peers: Path | None = None, libraries: Sequence[str] = ()) -> None:
    facts = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", facts)
    vectors = " with AVX-512" if "avx512f" in facts else " with AVX2" if "avx2" in facts else ""
    versions = [run(sys.executable, "-c", _VERSIONS, "jax", "flax").log[-1][1]]
    if peers:
        versions.append(run(peers, "-c", _VERSIONS, *libraries).log[-1][1])
    print(f"{CORES} cores of {name[1] if name else 'a CPU'}{vectors}; {', '.join(versions)}.")
    print(f"Medians of {rounds} rounds, with the least and the greatest in brackets.")
