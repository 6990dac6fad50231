"""Reading, removing and patching what heads and layers write.

An intervention is a few more arrays beside the parameters, so another one needs no new compilation.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TypeVar, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from attnlab.batch import Batch, power_of_2
from attnlab.errors import UserError
from attnlab.models.graph import GraphDefinition, Params
from attnlab.runtime.compiling import jit

Entry = TypeVar("Entry")
Outputs = dict[str, np.ndarray]  # by a site's name: (positions, features)
Patches = Mapping[str, ArrayLike]  # likewise


class Activations(np.ndarray):
    """A site's outputs on a text. They remember whether position 0 held a start token."""

    after_start: bool | None = None

    def __array_finalize__(self, source: object) -> None:
        self.after_start = getattr(source, "after_start", None)

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: None = None, return_scalar: bool = False
    ) -> np.ndarray:
        return array[()] if return_scalar else super().__array_wrap__(array, context)


def head_names(graph: GraphDefinition) -> list[str]:
    return [name for site in graph.sites.values() if site.label == "heads" for name in site.names]


def _places(graph: GraphDefinition) -> dict[str, tuple[str, int]]:
    """Maps each site's name to the name of its module and its head's index in that module."""
    sites = graph.sites.items()
    return {name: (module, head) for module, site in sites for head, name in enumerate(site.names)}


def site_names(graph: GraphDefinition, patterns: Iterable[str]) -> list[str]:
    """Lists the sites that match the patterns. After the dot, a * stands only for heads."""
    known, heads, names = list(_places(graph)), head_names(graph), []
    for pattern in patterns:
        plain = re.sub(r"(?<!\d)0+(?=\d)", "", str(pattern).strip())
        if not (matches := fnmatch.filter(known if plain[-1:].isalpha() else heads, plain)):
            raise _no_such_site(graph, pattern)
        names += matches
    return list(dict.fromkeys(names))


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


def zip_by_text(*columns: Sequence[Entry]) -> list[tuple[Entry, ...]]:
    """Zips lists that have an entry for each text. A list with one entry serves all texts."""
    if len(counts := {len(column) for column in columns} - {1}) > 1:
        raise UserError(
            f"The patches are for {min(counts)} and for {max(counts)} texts. Give as many."
        )
    count = max(counts, default=1)
    return list(zip(*([*column] * (count // len(column)) for column in columns), strict=True))


def overlaid(
    earlier: Mapping[str, ArrayLike], later: Mapping[str, ArrayLike], removed: Iterable[str]
) -> dict[str, ArrayLike]:
    """Lays the `later` patches over the `earlier` ones, and drops those of `removed` sites."""
    patches = {**earlier, **later}
    for name in earlier.keys() & later.keys():
        if np.ndim(later[name]) == 2 and np.shape(later[name])[1:] == np.shape(earlier[name])[1:]:
            patches[name] = _with_gaps_filled(name, later[name], earlier[name])
    return {name: patches[name] for name in patches.keys() - set(removed)}


def _with_gaps_filled(name: str, later: ArrayLike, earlier: ArrayLike) -> ArrayLike:
    """Fills the later patch from the earlier one, where it holds NaN and past its end."""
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


def as_arrays(
    graph: GraphDefinition, removed: Iterable[str], patches: Patches, min_length: int = 16
) -> Params:
    """Turns interventions into the arrays that `GraphDefinition.bind` takes beside the weights.

    If one site of a kind is changed, all sites of that kind get an array, so that changing another
    needs no new compilation. In a patch, NaN means that the site keeps its output.
    """
    places, arrays = _places(graph), {}
    removed_places = [places[name] for name in removed]
    labels = {"heads", *(graph.sites[module].label for module, _ in removed_places)}
    for module, site in graph.sites.items():
        if site.label in labels:
            arrays[f"{module}.keep"] = np.ones(site.heads, np.float32)
    for module, head in removed_places:
        arrays[f"{module}.keep"][head] = 0

    labels = {graph.sites[places[name][0]].label for name in patches}
    length = power_of_2(max([min_length, *(len(np.atleast_2d(x)) for x in patches.values())]))
    for module, site in graph.sites.items():
        if site.label in labels:
            shape = site.heads, length, graph.site_features[module]
            arrays[f"{module}.patch"] = np.full(shape, np.nan, np.float32)
    for name, patch in patches.items():
        module, head = places[name]
        if np.shape(patch)[1:] != (size := graph.site_features[module],):
            raise UserError(
                f"The patch for {name} needs the shape (positions, {size}), not {np.shape(patch)}."
            )
        arrays[f"{module}.patch"][head, : np.shape(patch)[0]] = patch
    return cast(Params, arrays)


def on_one_device(params: Params) -> Params:
    return (
        params if jax.local_device_count() == 1 else jax.device_put(params, jax.local_devices()[0])
    )


@lru_cache(8)
def output_reader(graph: GraphDefinition, dtype: str) -> Callable[[Params, Batch], Outputs]:
    """Makes a function that runs a batch of one row, and returns every site's outputs.

    The outputs leave through a callback, since a recurrent decoder computes them inside a loop.
    """
    modules = list(graph.sites)
    by_position: dict[str, dict[int, np.ndarray]] = {}  # for each module: (heads, features)

    def record(module_index: jax.Array, heads: jax.Array, positions: jax.Array) -> None:
        recorded = by_position[modules[int(module_index)]]
        rows = np.array(heads, np.float32)[0].swapaxes(0, 1)
        for position, row in zip(np.ravel(positions).tolist(), rows, strict=True):
            recorded.setdefault(position, row)  # padding comes later, and has position 0

    observe = partial(jax.debug.callback, record, ordered=True)

    def observer(module: str) -> jax.tree_util.Partial:
        # The index is passed as data, so that layers which are alike are still compiled only once.
        return jax.tree_util.Partial(observe, np.int32(modules.index(module)))

    @jit
    def run(params: Params, batch: Batch) -> None:
        with jax.default_matmul_precision("highest"):
            graph.bind(params, dtype, packed=False, observe=observer).run(batch)

    def read(params: Params, batch: Batch) -> Outputs:
        by_position.update({module: {} for module in modules})
        run(on_one_device(params), batch)
        jax.effects_barrier()
        stacked = {x: np.stack(list(by_position.pop(x).values()), axis=1) for x in modules}
        return {name: stacked[module][head] for name, (module, head) in _places(graph).items()}

    return read
