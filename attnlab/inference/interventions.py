"""Removing, reading and patching heads' outputs.

An intervention is a few more arrays beside the parameters, so another one needs no new compilation.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from attnlab.batch import Batch, fill_rows, power_of_2
from attnlab.errors import UserError
from attnlab.models.graph import GraphDefinition, Params

Outputs = dict[str, np.ndarray]  # by the head's name: (positions, features)


def head_names(graph: GraphDefinition) -> list[str]:
    sites = graph.head_sites.values()
    return [f"{site.layer}.{head}" for site in sites for head in range(site.heads)]


def _locate(graph: GraphDefinition, name: str) -> tuple[str, int]:
    """The name of the head's site, and its number there."""
    found = re.fullmatch(r"(encoder|decoder|cross):(\d{1,9})\.(\d{1,9})", str(name).strip())
    if not found:
        raise UserError(
            f"{name!r} names no head. Write encoder, decoder or cross, and then the layer and the "
            f"head, counted from 0, as in decoder:5.1."
        )
    layer, head = f"{found[1]}:{int(found[2])}", int(found[3])
    for key, site in graph.head_sites.items():
        if site.layer == layer and head < site.heads:
            return key, head
    kinds: dict[str, list[str]] = {}
    for own in head_names(graph):
        kinds.setdefault(own.partition(":")[0], []).append(own)
    offer = ", ".join(f"{names[0]} to {names[-1]}" for names in kinds.values()) or "none"
    raise UserError(
        f"This model has no head {name}. It has {offer}. A plugin's heads count if they pass "
        f"through attnlab.attention.HeadOutputs."
    )


def removing(graph: GraphDefinition, heads: Iterable[str]) -> Params:
    keep = {key: np.ones(site.heads, np.float32) for key, site in graph.head_sites.items()}
    for key, head in (_locate(graph, name) for name in heads):
        keep[key][head] = 0
    arrays: dict[str, Any] = {f"{key}.keep": own for key, own in keep.items()}
    return arrays


def patching(graph: GraphDefinition, patches: Mapping[str, Any]) -> Params:
    """Every site gets an array, whichever heads are patched. NaN stands for no patch."""
    sizes: dict[str, int] = {}

    def run(params: Params) -> None:
        model = graph.bind(params, observe=lambda key, x, _: sizes.update({key: x.shape[-1]}))
        model.run(Batch.of(*[fill_rows([], 1, 2)] * 2))

    jax.eval_shape(run, graph.shapes)
    length = power_of_2(max(16, *(len(np.atleast_2d(x)) for x in patches.values())))
    arrays: dict[str, Any] = {
        f"{key}.patch": np.full((graph.head_sites[key].heads, length, size), np.nan, np.float32)
        for key, size in sizes.items()
    }
    for name, patch in patches.items():
        key, head = _locate(graph, name)
        if np.shape(patch)[1:] != (sizes[key],):
            raise UserError(
                f"The patch for {name} needs the shape (positions, {sizes[key]}), not "
                f"{np.shape(patch)}."
            )
        arrays[f"{key}.patch"][head, : len(patch)] = patch
    return arrays


def output_reader(graph: GraphDefinition, dtype: str) -> Callable[[Params, Batch], Outputs]:
    """A function from a batch of one row to each head's outputs, padding included.

    They leave through a callback, since a recurrent decoder makes them inside a loop.
    """
    seen: dict[str, dict[int, np.ndarray]] = {}

    def keep(key: str, heads: Any, positions: Any) -> None:
        rows = np.array(heads, np.float32)[0].swapaxes(0, 1)
        for position, row in zip(np.ravel(positions).tolist(), rows, strict=True):
            seen.setdefault(key, {}).setdefault(position, row)  # padding comes later, at position 0

    def observe(key: str, heads: jax.Array, positions: jax.Array) -> None:
        jax.debug.callback(lambda *arrays: keep(key, *arrays), heads, positions, ordered=True)

    @jax.jit
    def run(params: Params, batch: Batch) -> None:
        graph.bind(params, dtype, observe=observe).run(batch)

    def read(params: Params, batch: Batch) -> Outputs:
        seen.clear()
        run(jax.device_put(params, jax.local_devices()[0]), batch)
        jax.effects_barrier()
        return {
            f"{site.layer}.{head}": outputs
            for key, site in graph.head_sites.items()
            for head, outputs in enumerate(np.stack(list(seen[key].values()), axis=1))
        }

    return read
