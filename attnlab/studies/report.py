"""A study's files: the tables, the figures, and one page with all of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from attnlab.data.examples import Item
from attnlab.reports.figures import heat_map, render
from attnlab.reports.pages import data_uri, fill_page
from attnlab.runtime.storage import write_atomically
from attnlab.studies import figures, tables
from attnlab.studies.comparison import Comparison, Findings
from attnlab.studies.design import size_folder
from attnlab.studies.scaling import Scaling

_CONTRASTS = 8


class Drawings(NamedTuple):
    """A study's pictures, in a form that a page can hold."""

    figures: dict[str, str]  # by the name of the figure's file
    maps: dict[str, str]  # each variant's attention


def write_report(findings: Findings, folder: Path) -> Drawings:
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
    images = _write_figures(drawn, folder)
    maps = _attention_maps(comparison)
    page = fill_page(
        "study.html",
        title=findings.question or folder.name,
        tables=shown,
        tests=len(findings.comparisons),
        by_position="loss_by_position" in comparison.sample.metrics,
        figures=images,
        maps=maps,
        without_maps=[x.name for x in comparison.variants if x.name not in maps],
        contrasts=_contrasts(comparison),
    )
    write_atomically(folder / "report.html", page)
    return Drawings(images, maps)


def write_scaling_report(scaling: Scaling, title: str, folder: Path) -> str:
    """Writes the files of a study with sizes, and a report for each size. Returns its figure."""
    for size, findings in scaling.by_size.items():
        write_report(findings, folder / size_folder(size))
    shown = tables_with_sizes(scaling)
    write_tables(shown, folder)
    write_atomically(folder / "results.csv", tables.records_as_csv(scaling.records()))
    image = _write_figures({"by_compute": figures.by_compute(scaling)}, folder)["by_compute"]
    folders = {size: size_folder(size) for size in scaling.by_size}
    page = fill_page("scaling.html", title=title, tables=shown, figure=image, folders=folders)
    write_atomically(folder / "report.html", page)
    return image


def tables_with_sizes(scaling: Scaling) -> list[tables.Table]:
    """Lists the table of all sizes, and then each size's own tables."""
    shown = [scaling.table()]
    for size, findings in scaling.by_size.items():
        for table in tables.tables_of(findings):
            table.rows[0][0] = f"{size}: {table.rows[0][0]}"
            shown.append(table._replace(title=f"{size}: {table.title}"))
    return shown


def _write_figures(drawn: Mapping[str, Figure], folder: Path) -> dict[str, str]:
    """Saves each figure as PNG and PDF, and returns it in a form that a page can hold."""
    images = {}
    for name, figure in drawn.items():
        images[name] = data_uri(figure)
        figure.set_layout_engine("none")  # it is laid out now, which is most of the work
        for suffix in ("png", "pdf"):
            write_atomically(folder / f"{name}.{suffix}", render(figure, suffix))
    return images


def _attention_maps(comparison: Comparison) -> dict[str, str]:
    examples = {variant.name: variant.runs[0].example() for variant in comparison.variants}
    return {name: data_uri(heat_map(x, x.first_kind)) for name, x in examples.items() if x}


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
