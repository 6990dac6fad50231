"""A study's files: the tables, the figures, and one page with all of it."""

from pathlib import Path

import numpy as np

from attnlab.data.examples import Item
from attnlab.reports.figures import heat_map, render
from attnlab.reports.pages import data_uri, fill_page
from attnlab.runtime.storage import write_atomically
from attnlab.studies import figures, tables
from attnlab.studies.comparison import Comparison, Findings

_CONTRASTS = 8


def write_report(findings: Findings, folder: Path) -> dict[str, str]:
    """Writes the study's files. Returns the figures by name, in a form that a page can hold."""
    shown, comparison = tables.tables_of(findings), findings.comparisons[0]
    write_tables(shown, folder)
    write_atomically(folder / "results.csv", tables.as_csv(findings))
    drawn = {"by_length": figures.by_length(findings.comparisons)}
    if not findings.one_model:
        drawn["curves"] = figures.curves(comparison)
    for index, on_test in enumerate(findings.comparisons):
        drawn[f"differences{index or ''}"] = figures.differences(on_test)
        drawn[f"by_state{index or ''}"] = figures.by_state(on_test)
    if findings.tuning:
        drawn["tuning"] = figures.tuning_curves(findings.tuning, comparison)
    if any(findings.costs.values()):
        drawn["cost"] = figures.costs(findings)
    images = {}
    for name, figure in drawn.items():
        images[name] = data_uri(figure)
        figure.set_layout_engine("none")  # it is laid out now, which is most of the work
        for suffix in ("png", "pdf"):
            write_atomically(folder / f"{name}.{suffix}", render(figure, suffix))
    examples = {variant.name: variant.runs[0].example() for variant in comparison.variants}
    page = fill_page(
        "study.html",
        title=findings.question or folder.name,
        tables=shown,
        tests=len(findings.comparisons),
        by_position="loss_by_position" in comparison.sample.metrics,
        figures=images,
        maps={
            n: data_uri(heat_map(example, example.first_kind))
            for n, example in examples.items()
            if example
        },
        without_maps=[name for name, example in examples.items() if not example],
        contrasts=_contrasts(comparison),
    )
    write_atomically(folder / "report.html", page)
    return images


def write_tables(shown: list[tables.Table], folder: Path) -> None:
    write_atomically(folder / "results.md", tables.as_markdown(shown))
    write_atomically(folder / "results.tex", tables.as_latex(shown))


def _contrasts(comparison: Comparison) -> list[dict[str, object]]:
    """Finds the items on which the variants' mean scores lie furthest apart."""
    score, variants, sample = comparison.scorer.score, comparison.variants, comparison.sample
    # An item is judged by what it does to the whole score: its own BLEU would often be 0.
    effects = np.zeros((len(variants), len(sample.items)))
    rest = variants[0].counts[0].sum(axis=0) - variants[0].counts[0]
    for variant_effects, variant in zip(effects, variants, strict=True):
        variant_effects[:] = [score(counts) for counts in rest + np.mean(variant.counts, axis=0)]
    effects *= 1 if comparison.scorer.higher_is_better else -1
    gaps = np.ptp(effects, axis=0)
    return [
        {
            "source": sample.items[item].source,
            "references": sample.items[item].references,
            "outputs": [
                (
                    variant.name,
                    _shown(run.items[item]),
                    effects[index, item] == effects[:, item].max(),
                )
                for index, variant in enumerate(variants)
                for run in variant.runs[:1]
            ],
        }
        for item in np.argsort(-gaps, kind="stable")[:_CONTRASTS]
        if gaps[item] > 0
    ]


def _shown(item: Item) -> str:
    if item.bits:
        return f"{item.bits:.0f} bits"
    return item.output or f"{item.right_tokens:.0f} of {item.tokens:.0f} tokens right"
