"""Reading, removing and patching what heads and layers write.

An intervention is a few more arrays beside the parameters, so another one needs no new compilation.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from attnlab.batch import Batch, power_of_2
from attnlab.errors import UserError
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runtime.devices import cpu_options

Outputs = dict[str, np.ndarray]  # by a site's name: (positions, features)


class Activations(np.ndarray):
    """A site's outputs on a text, which remember whether position 0 was a start token."""

    after_start: bool | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.after_start = getattr(source, "after_start", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context)


def head_names(graph: GraphDefinition) -> list[str]:
    return [name for site in graph.sites.values() if site.label == "heads" for name in site.names]


def _places(graph: GraphDefinition) -> dict[str, tuple[str, int]]:
    """For each site's name, its module and its number there."""
    sites = graph.sites.items()
    return {name: (key, at) for key, site in sites for at, name in enumerate(site.names)}


def site_names(graph: GraphDefinition, patterns: Iterable[str]) -> list[str]:
    """Those that the patterns match. After the dot, a * stands for heads only."""
    known, heads, found = list(_places(graph)), head_names(graph), []
    for pattern in patterns:
        plain = re.sub(r"(?<!\d)0+(?=\d)", "", str(pattern).strip())
        if not (own := fnmatch.filter(known if plain[-1:].isalpha() else heads, plain)):
            raise _no_such_site(graph, pattern)
        found += own
    return list(dict.fromkeys(found))


def _no_such_site(graph: GraphDefinition, pattern: str) -> UserError:
    kinds: dict[str, list[str]] = {}
    for name in head_names(graph):
        kinds.setdefault(name.partition(":")[0], []).append(name)
    offer = ", ".join(f"{names[0]} to {names[-1]}" for names in kinds.values()) or "no heads"
    if any(site.label != "heads" for site in graph.sites.values()):
        offer += ", and each Transformer layer has .mixer, .mlp and .residual"
    return UserError(
        f"This model has no site {pattern!r}. Write encoder, decoder or cross, and then the layer "
        f"and the head, counted from 0, as in decoder:5.1 or decoder:5.*. It has {offer}. A "
        f"plugin's heads count if they pass through attnlab.attention.HeadOutputs."
    )


def overlaid(
    earlier: Mapping[str, ArrayLike], later: Mapping[str, ArrayLike], removed: Iterable[str]
) -> dict[str, ArrayLike]:
    """The patches that hold when `later` ones are laid over `earlier`, and sites are `removed`."""
    patches = {**earlier, **later}
    for name in earlier.keys() & later.keys():
        if np.ndim(later[name]) == 2 and np.shape(later[name])[1:] == np.shape(earlier[name])[1:]:
            patches[name] = _with_gaps_filled(name, later[name], earlier[name])
    return {name: patches[name] for name in patches.keys() - set(removed)}


def _with_gaps_filled(name: str, later: ArrayLike, earlier: ArrayLike) -> ArrayLike:
    """The later patch, with the earlier one's values where it holds NaN and past its end."""
    top, bottom = np.asarray(later, np.float32), np.asarray(earlier, np.float32)
    if len(top) >= len(bottom) and not np.isnan(top).any():
        return later
    starts = {getattr(patch, "after_start", None) for patch in (later, earlier)} - {None}
    if len(starts) > 1:
        raise UserError(
            f"One patch for {name} was taken after a start token and the other without one, so "
            f"their positions differ. Take both with activations, or both with head_outputs."
        )
    filled = np.full((max(len(top), len(bottom)), top.shape[1]), np.nan, np.float32)
    filled[: len(bottom)] = bottom
    np.copyto(filled[: len(top)], top, where=~np.isnan(top))
    patch = filled.view(Activations)
    patch.after_start = next(iter(starts), None)
    return patch


def arrays(
    graph: GraphDefinition, without: Iterable[str], patches: Mapping[str, Any], least: int = 16
) -> Params:
    """All sites of a kind get one, whichever are changed. In a patch, NaN stands for none.

    Patches have room for `least` positions, or for more if one is longer.
    """
    places, found = _places(graph), dict[str, Any]()
    removed = [places[name] for name in without]
    labels = {"heads", *(graph.sites[key].label for key, _ in removed)}
    for key, site in graph.sites.items():
        if site.label in labels:
            found[f"{key}.keep"] = np.ones(site.heads, np.float32)
    for key, head in removed:
        found[f"{key}.keep"][head] = 0
    labels = {graph.sites[places[name][0]].label for name in patches}
    length = power_of_2(max([least, *(len(np.atleast_2d(x)) for x in patches.values())]))
    for key, site in graph.sites.items():
        if site.label in labels:
            shape = site.heads, length, graph.site_features[key]
            found[f"{key}.patch"] = np.full(shape, np.nan, np.float32)
    for name, patch in patches.items():
        key, head = places[name]
        if np.shape(patch)[1:] != (size := graph.site_features[key],):
            raise UserError(
                f"The patch for {name} needs the shape (positions, {size}), not {np.shape(patch)}."
            )
        found[f"{key}.patch"][head, : len(patch)] = patch
    return found


def on_one_device(params: Params) -> Params:
    return (
        params if jax.local_device_count() == 1 else jax.device_put(params, jax.local_devices()[0])
    )


@lru_cache(8)
def output_reader(graph: GraphDefinition, dtype: str) -> Callable[[Params, Batch], Outputs]:
    """A function from a batch of one row to each site's outputs, padding included.

    They leave through a callback, since a recurrent decoder makes them inside a loop.
    """
    keys, seen = list(graph.sites), dict[str, dict[int, np.ndarray]]()

    def keep(number: Any, heads: Any, positions: Any) -> None:
        rows, own = np.array(heads, np.float32)[0].swapaxes(0, 1), seen[keys[int(number)]]
        for position, row in zip(np.ravel(positions).tolist(), rows, strict=True):
            own.setdefault(position, row)  # padding comes later, at position 0

    # With the site's number as data, layers that are alike are still compiled only once.
    observe = partial(jax.debug.callback, keep, ordered=True)

    @partial(jax.jit, compiler_options=cpu_options())
    def run(params: Params, batch: Batch) -> None:
        def observer(key: str) -> jax.tree_util.Partial:
            return jax.tree_util.Partial(observe, np.int32(keys.index(key)))

        with jax.default_matmul_precision("highest"):
            graph.bind(params, dtype, packed=False, observe=observer).run(batch)

    def read(params: Params, batch: Batch) -> Outputs:
        seen.update({key: {} for key in keys})
        run(on_one_device(params), batch)
        jax.effects_barrier()
        each = {key: np.stack(list(seen.pop(key).values()), axis=1) for key in keys}
        return {name: each[key][head] for name, (key, head) in _places(graph).items()}

    return read
