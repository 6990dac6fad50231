"""Heat maps, drawn without pyplot, which keeps global state."""

import io
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager, ft2font
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attnlab.analysis.maps import AXIS_NAMES, SentenceAttention
from attnlab.errors import UserError
from attnlab.runtime.storage import write_atomically

log = logging.getLogger(__name__)

_INCHES_PER_TOKEN = 0.2
_LARGEST_PANEL = 12  # inches


def heat_map(
    sentence: SentenceAttention, kind: str, layer: int | None = None, head: int | None = None
) -> Figure:
    """Draws one map: by default the mean of the heads in the sentence's default layer."""
    weights = sentence.select(kind, layer, head)
    layer = sentence.default_layer(kind) if layer is None else layer
    layers, heads = len(sentence.weights[kind]), sentence.head_counts(kind)[layer]
    which_head = f"mean of {heads} heads" if head is None else f"head {head}"
    title = [part for part, count in ((f"layer {layer}", layers), (which_head, heads)) if count > 1]
    return _draw(sentence, kind, [[(", ".join(title), weights)]], fontsize=9)


def head_grid(sentence: SentenceAttention, kind: str) -> Figure:
    """Draws every head, with a row for each layer."""
    panels = [
        [(f"layer {layer}, head {head}", weights) for head, weights in enumerate(heads)]
        for layer, heads in enumerate(sentence.of_kind(kind))
    ]
    return _draw(sentence, kind, panels, fontsize=7)


def _draw(
    sentence: SentenceAttention,
    kind: str,
    panels: Sequence[Sequence[tuple[str, np.ndarray]]],
    fontsize: float,
) -> Figure:
    queries, keys = sentence.labels(kind)
    rows, columns = len(panels), len(panels[0])
    cell = min(_INCHES_PER_TOKEN * fontsize / 9, _LARGEST_PANEL / max(len(queries), len(keys)))
    fontsize = min(fontsize, 50 * cell)
    margin = [0.6 + fontsize / 120 * max(map(len, labels)) for labels in (queries, keys)]
    size = (
        columns * (max(cell * len(keys), 1.4) + 0.15) + margin[0] + 0.7,
        rows * (max(cell * len(queries), 1.4) + 0.3) + margin[1],
    )
    figure = Figure(figsize=size, layout="compressed")
    grid = figure.subplots(rows, columns, squeeze=False)
    fonts = fonts_for("".join(queries + keys))
    # Linear and differential attention have weights of either sign, and of any size.
    all_weights = np.array([weights for panel_row in panels for _, weights in panel_row])
    top = (
        1.0
        if all_weights.min() >= 0 and all_weights.max() < 1.001
        else float(np.abs(all_weights).max())
    )
    colours, bottom = ("RdBu", -top) if all_weights.min() < 0 else ("Blues", 0.0)
    for (row, column), axes in np.ndenumerate(grid):
        title, weights = panels[row][column]
        image = axes.imshow(weights, cmap=colours, vmin=bottom, vmax=top, interpolation="none")
        axes.set_title(title, fontsize=9)
        _label(axes, "x", keys if row == rows - 1 else [], fontsize, fonts)
        _label(axes, "y", queries if column == 0 else [], fontsize, fonts)
    # Each axis is named once, in two lines, since a panel may be smaller than the name.
    query_name, key_name = (name.replace(": ", ":\n") for name in AXIS_NAMES[kind])
    grid[rows // 2, 0].set_ylabel(query_name, fontsize=9, color="0.4")
    grid[-1, columns // 2].set_xlabel(key_name, fontsize=9, color="0.4")
    bar = figure.colorbar(
        image,
        ax=grid,
        ticks=np.linspace(bottom, top, 3),
        format="%.2g",
        aspect=25,
        shrink=min(1.5 / rows, 1),
    )
    bar.ax.tick_params(labelsize=8)
    return figure


def _label(axes: Axes, side: str, tokens: list[str], fontsize: float, fonts: list[str]) -> None:
    axis = axes.xaxis if side == "x" else axes.yaxis
    labels = ["\u2423" if token == " " else _printable(token) for token in tokens]
    turned = side == "x" and sum(len(label) > 1 for label in labels) > 1
    axis.set_ticks(
        range(len(labels)),
        labels,
        parse_math=False,  # a token such as $x_$ is text
        usetex=False,
        fontsize=fontsize,
        fontfamily=fonts,
        rotation=90 if turned else 0,
    )
    if side == "x" and not turned:
        for text in axis.get_ticklabels():
            text.set_rotation(90 if len(text.get_text()) > 1 else 0)
    axis.set_tick_params(length=0)


def _printable(token: str) -> str:
    """Escapes control characters, which SVG cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", token)


def fonts_for(text: str) -> list[str]:
    """Lists Matplotlib's font, and then installed fonts for the characters that it lacks."""

    def covered(path: str, codes: set[int]) -> set[int]:
        try:
            font = ft2font.FT2Font(path)
        except (OSError, RuntimeError):
            return set()
        return {code for code in codes if font.scalable and font.get_char_index(code)}

    fonts, missing = ["DejaVu Sans"], set(map(ord, _printable(text)))
    missing -= covered(font_manager.findfont("DejaVu Sans"), missing)
    for entry in font_manager.fontManager.ttflist if missing else ():
        plain = entry.style == "normal" and entry.weight in (400, "normal")
        if plain and "Last Resort" not in entry.name and (in_font := covered(entry.fname, missing)):
            fonts.append(entry.name)
            missing -= in_font
    return fonts


def figure_format(path: Path) -> str:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"Cannot write {path}. Its name must end in .png, .svg or .pdf.")
    return path.suffix.lower()[1:]


def write_figure(path: Path, figure: Figure) -> None:
    write_atomically(path, render(figure, figure_format(path)))


def render(figure: Figure, file_format: str) -> bytes:
    """Renders a "png", "pdf" or "svg" file. In SVG text stays text, for the viewer's fonts."""
    content = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        figure.savefig(content, format=file_format, dpi=200, bbox_inches="tight")
    codes = {int(m[1]) for w in caught if (m := re.match(r"Glyph (\d+)", str(w.message)))}
    if codes and file_format != "svg":
        log.warning(
            "No installed font has %s, so boxes stand in. Install one that does, such as Noto Sans "
            "CJK for Chinese, Japanese or Korean, and delete the font list in %s. Or write .svg or "
            ".html.",
            " ".join(map(chr, sorted(codes)[:12])),
            matplotlib.get_cachedir(),
        )
    return content.getvalue()
