"""Finds a side's fastest settings, and remembers them."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import note

Settings = dict[str, Any]
_NOISE = 1.03  # a smaller gain in one short trial may be chance, and lead to a slower setting


def fastest(
    record: Path,
    speed_of: Callable[[Settings], float],
    start: Settings,
    choices: Mapping[str, Sequence[Any]],
) -> Settings:
    """Moves one setting at a time along its choices, for as long as that gains.

    Every trial is kept in `record` and is not run again.
    """
    record.parent.mkdir(parents=True, exist_ok=True)
    trials = json.loads(record.read_text()) if record.exists() else {}

    def speed(settings: Settings) -> float:
        if (key := describe(settings)) not in trials:
            trials[key] = speed_of(settings)
            record.write_text(json.dumps(trials, indent=2))
            note(f"{record.stem}: {trials[key]:,.1f} a second with {key}")
        return trials[key]

    best = start
    for name, values in choices.items():
        index = values.index(start[name])
        for direction in (values[index + 1 :], values[:index][::-1]):
            for value in direction:
                if _NOISE * speed(best) >= speed(best | {name: value}):
                    break
                best = best | {name: value}
    return best


def describe(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
