"""What it takes to create a TPU VM of a given type."""

import re
from typing import NamedTuple

# The runtime, and by how much a slice's size grows with each worker. Size 8 is always one worker.
_FAMILIES = {
    "v2": ("tpu-ubuntu2204-base", 8),
    "v3": ("tpu-ubuntu2204-base", 8),
    "v4": ("tpu-ubuntu2204-base", 8),
    "v5litepod": ("v2-alpha-tpuv5-lite", 4),
    "v5p": ("v2-alpha-tpuv5", 8),
    "v6e": ("v2-alpha-tpuv6e", 4),
}
KNOWN = "v2-8, v3-8, v4-8, v5litepod-8, v5p-8 and v6e-8, in any size"


class Hardware(NamedTuple):
    accelerator_type: str
    runtime: str
    workers: int
    spot: bool

    def __str__(self) -> str:
        workers = f", {self.workers} workers" * (self.workers > 1)
        return f"{self.accelerator_type}{', spot' * self.spot}{workers}"


def known_hardware(accelerator_type: str, spot: bool) -> Hardware | None:
    """None for a type that the launcher can use but not create."""
    match = re.fullmatch(r"(\w+)-([1-9]\d*)", accelerator_type)
    if not match or match[1] not in _FAMILIES:
        return None
    (runtime, per_worker), size = _FAMILIES[match[1]], int(match[2])
    return Hardware(accelerator_type, runtime, 1 if size <= 8 else size // per_worker, spot)
