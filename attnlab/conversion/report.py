"""A conversion's results as a table, a verdict, a figure and a page."""

from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy import stats

from attnlab.conversion.layers import LayerFit
from attnlab.conversion.measures import NEEDLES, Measures
from attnlab.reports.pages import data_uri, fill_page
from attnlab.runtime.storage import write_atomically
from attnlab.studies.tables import Table

_CONVERTED, _KEPT = "#c8501e", "#8aa9c9"
_FEWEST_WINDOWS = 3  # for an interval


class Results(TypedDict):
    """What `attnlab convert --json` prints."""

    parent_name: str
    mixer: str
    layers: list[int]  # those that were converted
    layer_count: int
    fits: list[LayerFit]
    text: str
    context: int  # the tokens in a window, in training and in every measurement
    training_tokens: int
    test_tokens: int
    window_size: int | None  # the keys of the control, or None if it is the parent
    parent: Measures
    removed: Measures
    window: Measures
    converted: Measures


def table_of(results: Results) -> Table:
    size = results["window_size"]
    names: dict[Literal["parent", "converted", "window", "removed"], str] = {
        "parent": "parent",
        "converted": f"converted to {results['mixer']}",
        "window": f"window of {size:,} keys" if size else "window of all keys",
        "removed": "mixers removed",
    }
    lengths = results["parent"]["needles"]
    head = ["model", "perplexity", "KL", "far repeats", *(f"needles at {n}" for n in lengths)]
    rows = [[name, *cells_of(results[key])] for key, name in names.items()]
    notes = [
        f"The last three models differ from the parent in layers "
        f"{', '.join(map(str, results['layers']))} of 0 to {results['layer_count'] - 1}. The "
        f"conversion trained on {results['training_tokens']:,} tokens. The two controls are "
        f"untrained. The window holds the first token and the latest ones, in as much state as "
        f"the converted model has.",
        f"The scores are on {results['test_tokens']:,} held-out tokens of {results['text']}, in a "
        f"context of {results['context']:,}. KL is from the parent, in nats a token. Far repeats "
        f"is the loss in nats on tokens that could be copied from over 32 tokens back. The state "
        f"and the decoding speed are those of one sequence at the end of the context.",
        f"Each length has {NEEDLES} needles, in prompts of up to so many tokens."
        if lengths
        else "The context is too short for needles.",
    ]
    return Table("", [[*head, "state bytes", "tokens/s"], *rows], (0,), notes)


def cells_of(measures: Measures) -> list[str]:
    return [
        f"{measures['perplexity']:,.2f}",
        f"{measures['kl']:.3f}",
        "none" if measures["repeats"] is None else f"{measures['repeats']:.3f}",
        *map(str, measures["needles"].values()),
        f"{measures['state_bytes']:,}",
        f"{measures['tokens_per_second']:,.1f}",
    ]


def verdict_of(results: Results) -> str:
    """Says how far the converted model is from its parent, and whether it beats the window."""
    parent, converted, window = results["parent"], results["converted"], results["window"]
    rise = converted["perplexity"] / parent["perplexity"] - 1
    sentences = [
        f"The converted model's perplexity is {abs(rise):.1%} {'above' if rise >= 0 else 'below'} "
        f"its parent's."
    ]
    if results["window_size"] is None:
        sentences.append(
            "It does not beat a window: its state is as large as the parent's, so a window of "
            "that size is the parent itself."
        )
    else:
        sentences.append(_against_the_window(converted["kl_by_window"], window["kl_by_window"]))
    found = [sum(measures["needles"].values()) for measures in (converted, window, parent)]
    if found[-1]:
        sentences.append("It finds {} needles, the window {} and the parent {}.".format(*found))
    return " ".join(sentences)


def _against_the_window(converted: list[float], window: list[float]) -> str:
    """Compares the KL by a paired t-test over the windows of the test text."""
    difference = np.mean(converted) - np.mean(window)
    if len(converted) < _FEWEST_WINDOWS:
        return (
            f"Its KL minus the untrained window's is {difference:+.3f}, on too little held-out "
            f"text to tell whether it beats the window."
        )
    low, high = stats.ttest_rel(converted, window).confidence_interval()
    answer = "beats" if high < 0 else "does not beat"
    return (
        f"It {answer} the untrained window: its KL minus the window's is {difference:+.3f} (95% "
        f"interval {low:+.3f} to {high:+.3f})."
    )


def layer_figure(results: Results) -> Figure:
    fits, figure = results["fits"], Figure(figsize=(10.5, 3.2), layout="constrained")
    layers, kls = [fit["layer"] for fit in fits], [fit["kl"] for fit in fits]
    colours = [_CONVERTED if layer in results["layers"] else _KEPT for layer in layers]
    panels = {
        "the new mixer's error": [fit["error"] for fit in fits],
        "KL if only this layer is converted": kls,
        "the parent's best induction score": [fit["induction"] for fit in fits],
    }
    all_axes = _, kl_axes, _ = figure.subplots(1, 3)
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        axes.bar(layers, values, color=colours)
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("layer")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    # One layer's KL can be a hundred times that of the layers between which the choice lies.
    if max(kls) > 10 * np.median(kls) > 0:
        kl_axes.set_yscale("log")
    legend = [Patch(color=_CONVERTED, label="converted"), Patch(color=_KEPT, label="kept")]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def write_page(results: Results, path: Path) -> None:
    page = fill_page(
        "conversion.html",
        results=results,
        verdict=verdict_of(results),
        table=table_of(results),
        figure=data_uri(layer_figure(results)),
    )
    write_atomically(path, page)
