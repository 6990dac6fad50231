"""The heads' scores as heat maps of layers by heads."""

import os
import re

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from attnlab.analysis.heads import HeadScores, ScoreGrids
from attnlab.analysis.maps import PATTERNS
from attnlab.reports.figures import render, write_figure
from attnlab.reports.pages import data_uri
from attnlab.reports.viewer import viewer_page
from attnlab.runtime.storage import locate

_UNITS = {"entropy": "entropy, bits", "loss_increase": "loss increase, nats"}
_UNITS["effect"] = "effect on the logit difference"


class Attribution(dict[str, float]):
    """Each head's effect, by its name. A notebook shows the heat map of layers by heads."""

    def __init__(self, effects: dict[str, float], clean: float, corrupt: float) -> None:
        """`clean` and `corrupt` are the logit differences on those texts, without a patch."""
        super().__init__(effects)
        self.clean, self.corrupt = clean, corrupt

    def figure(self) -> Figure:
        """Draws the heat map as a Matplotlib figure."""
        places = {name: re.split("[:.]", name) for name in self}
        grids = {}
        for kind in dict.fromkeys(kind for kind, *_ in places.values()):
            of_kind = {
                n: tuple(map(int, place)) for n, (other, *place) in places.items() if other == kind
            }
            grids[kind] = np.full(np.max(list(of_kind.values()), axis=0) + 1, np.nan)
            for name, place in of_kind.items():
                grids[kind][place] = self[name]
        return head_maps({kind: {"effect": grid} for kind, grid in grids.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the heat map as .png, .svg or .pdf."""
        write_figure(locate(path), self.figure())

    def _repr_png_(self) -> bytes:
        return render(self.figure(), "png")


def heads_file(heads: HeadScores, file_format: str) -> str | bytes:
    figure = head_maps(heads.scores)
    if file_format != "html":
        return render(figure, file_format)
    return viewer_page([heads.example] if heads.example else [], heads.scores, data_uri(figure))


def head_maps(scores: ScoreGrids) -> Figure:
    """Draws a heat map for each kind of attention (the rows) and each score (the columns)."""
    names = [n for n in (*PATTERNS, *_UNITS) if any(n in grids for grids in scores.values())]
    layers, heads = np.max([x.shape for grids in scores.values() for x in grids.values()], axis=0)
    size = len(names) * (1.3 + 0.14 * max(heads, 7)), len(scores) * (1 + 0.14 * max(layers, 7))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(scores), len(names), squeeze=False)
    for row, (kind, grids) in zip(grid, scores.items(), strict=True):
        for axes, name in zip(row, names, strict=True):
            if name not in grids:
                axes.set_visible(False)
                continue
            top = max(np.nanmax(np.abs(grids[name])), 1.0 if name in PATTERNS else 1e-3)
            colours, bottom = ("RdBu", -top) if np.nanmin(grids[name]) < 0 else ("Blues", 0)
            image = axes.imshow(grids[name], cmap=colours, vmin=bottom, vmax=top, aspect="auto")
            figure.colorbar(image, ax=axes).ax.tick_params(labelsize=8)
            axes.set_title(_UNITS.get(name, name.replace("_", " ")), fontsize=10)
            axes.set(xlabel="head", ylabel=f"{kind} layer", facecolor="0.85")
            axes.tick_params(labelsize=8)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure
