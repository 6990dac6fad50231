"""A comparison as text, Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from attnlab.evaluation.metrics import format_score, label_of
from attnlab.evaluation.significance import Difference
from attnlab.studies.budget import Budget
from attnlab.studies.comparison import Comparison, Findings, Variant
from attnlab.studies.design import labels

_GREEK = {
    "SMALL": "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
    "sigma tau upsilon phi chi psi omega",
    "CAPITAL": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
}
# LaTeX has no line break in a cell, so a cell of several lines becomes a stack of boxes. These
# private characters, which no name may hold, mark such a cell while tabulate lays the table out.
_STACK, _NEXT_LINE, _END_STACK = "\ue000", "\ue001", "\ue002"
# tabulate escapes LaTeX's special characters. The characters that it leaves are replaced here.
_LATEX = {
    _STACK: r"\vtop{\hbox{\strut ",
    _NEXT_LINE: r"}\hbox{\strut ",
    _END_STACK: "}}",
    **{character: f"{{{character}}}" for character in "[]*-`'"},  # else options or ligatures
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "±": r"$\pm$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "∞": r"$\infty$",
    "\N{MINUS SIGN}": "$-$",
    # pdfLaTeX has Greek letters only in formulas.
    **{
        unicodedata.lookup(f"GREEK {case} LETTER {name.replace('mbda', 'mda')}"): f"$\\{name}$"
        for case, names in _GREEK.items()
        for name in names.split()
    },
}
_FIT_TO_LINE = r"""\providecommand{\fittoline}[1]{\sbox0{#1}\ifdefined\resizebox
  \ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\noindent\usebox0\par\medskip}"""
_MINUS = re.compile(r"(?<!\S)-(?=\d|inf\b)")  # as opposed to a hyphen


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the head first
    text_columns: Collection[int]  # the others hold numbers
    notes: list[str]


def tables_of(findings: Findings) -> list[Table]:
    """Makes a table for each test, and one of the costs. No note stands under two tables."""
    tables, seen = [], set[str]()
    for comparison in findings.comparisons:
        notes = [note for note in findings.notes_on(comparison) if note not in seen]
        seen.update(notes)
        tables.append(
            Table(
                f"Scores on {comparison.name}" if comparison.name else "Scores",
                cells(comparison),
                (0, 5, 10),
                notes,
            )
        )
    return [*tables, cost_table(findings)] if findings.costs else tables


def cost_table(findings: Findings) -> Table:
    rows = [["variant", "length", "tokens/s", "memory, MB", "state bytes", "attention path"]]
    for name, costs in findings.costs.items():
        for cost in costs:
            speed = f"{cost['tokens_per_second']:,.0f}" if cost["tokens_per_second"] else "not run"
            rows.append(
                [
                    name,
                    f"{cost['length']:,}",
                    speed,
                    f"{cost['memory_bytes'] / 1e6:,.1f}",
                    f"{cost['state_bytes']:,}",
                    cost.get("attention_path", ""),
                ]
            )
    note = (
        "Speed and memory are those of a forward and backward pass on one sequence, on one run's "
        "share of the machine. "
        "The state is what decoding holds after it, in float32."
    )
    return Table("Cost against length", rows, (0, 5), [note])


def budget_table(title: str, budgets: Mapping[str, tuple[Budget, int, int]]) -> Table:
    """Lays out what a study will cost. A variant has a run's budget, its trials and its seeds."""
    rows = [
        [
            name,
            *(f"{run.parameters:,}", f"{run.tokens:,}", f"{run.flops:.2e}"),
            *(str(trials), str(seeds), f"{(trials + seeds) * run.flops:.2e}"),
        ]
        for name, (run, trials, seeds) in budgets.items()
    ]
    head = [title, "parameters", "tokens a run", "FLOPs a run", "trials", "seeds", "FLOPs in all"]
    return Table(title, [head, *rows], (0,), [])


def cells(comparison: Comparison) -> list[list[str]]:
    """Lays out the table's head, and a row for each variant."""
    split = comparison.name or ("" if comparison.sample.split == "test" else "dev")
    head = [
        f"variant, on {split}" if split else "variant",
        label_of(comparison.metric),
        "difference",
        "interval",
        "p",
        "verdict",
    ]
    rows = [_row(variant, comparison.metric) for variant in comparison.variants]
    return [[*head, "seeds", "parameters", "tokens/s", "state bytes", "attention path"], *rows]


def score_cell(variant: Variant, metric: str) -> str:
    score = format_score(metric, variant.scores.mean())
    if variant.spread is not None:
        score += f" ± {format_score(metric, variant.spread)}"
    return f"{score} ({variant.solved} of {len(variant.runs)} solved)" if variant.solved else score


def p_cell(difference: Difference) -> str:
    return "<0.001" if difference.p_value < 0.001 else f"{difference.p_value:.3f}"


def _row(variant: Variant, metric: str) -> list[str]:
    def signed(value: float) -> str:
        return ("+" if value > 0 else "") + format_score(metric, value)

    score, gap = score_cell(variant, metric), ["", "", ""]
    if difference := variant.difference:
        gap = [
            signed(difference.mean),
            f"{signed(difference.low)} to {signed(difference.high)}",
            p_cell(difference),
        ]
    sizes = (
        len(variant.runs),
        *map(variant.median, ("parameters", "tokens_per_second", "state_bytes")),
    )
    shown_sizes = [f"{size:,.0f}" if size else "" for size in sizes]
    path = variant.runs[0].attention_path or ""
    return [variant.name, score, *gap, variant.verdict_text, *shown_sizes, path]


def as_text(tables: Sequence[Table]) -> str:
    return "\n\n".join(map(_text, tables))


def as_markdown(tables: Sequence[Table]) -> str:
    return "\n".join(map(_markdown, tables))


def as_latex(tables: Sequence[Table]) -> str:
    """Writes the tables for booktabs. With graphicx, a table that is too wide shrinks to fit."""
    return "\n".join([_FIT_TO_LINE, *map(_latex, tables)])


def _laid_out(table: Table, style: str) -> str:
    sides = ["left" if at in table.text_columns else "right" for at in range(len(table.rows[0]))]
    return tabulate(table.rows, "firstrow", style, disable_numparse=True, colalign=sides)


def _text(table: Table) -> str:
    notes = [textwrap.fill(note, 100, break_long_words=False) for note in table.notes]
    return "\n".join([_laid_out(table, "plain"), "", *notes]).rstrip()


def _markdown(table: Table) -> str:
    def plain(text: str) -> str:
        one_line = " ".join(text.replace("\n", ": ").split())
        return re.sub(r"[\\`*_\[\]<>|~&$!#@]|:(?=\S)", r"\\\g<0>", one_line)

    escaped = table._replace(rows=[list(map(plain, row)) for row in table.rows])
    return "\n\n".join([_laid_out(escaped, "pipe"), *map(plain, table.notes)]) + "\n"


def _latex(table: Table) -> str:
    def stacked(text: str) -> str:
        return _STACK + text.replace("\n", _NEXT_LINE) + _END_STACK if "\n" in text else text

    rows = [
        [stacked(name), *(stacked(_MINUS.sub("\N{MINUS SIGN}", cell)) for cell in cells)]
        for name, *cells in table.rows
    ]
    tabular = _laid_out(table._replace(rows=rows), "latex_booktabs")
    notes = [f"% {' '.join(note.split())}" for note in table.notes]
    tabular = tabular.translate(str.maketrans(_LATEX))
    return "\n".join([*notes, r"\fittoline{%", f"{tabular}%", "}", ""])


def as_csv(findings: Findings) -> str:
    """Writes a column for each number, and each run's score."""
    rows, tuning = [], findings.tuning
    for comparison, variant in ((c, v) for c in findings.comparisons for v in c.variants):
        gap = variant.difference
        rows.append(
            {
                "variant": variant.name,
                "metric": comparison.metric,
                "mean": variant.scores.mean(),
                "standard_deviation": variant.spread,
                "difference": gap and gap.mean,
                **{name: gap and getattr(gap, name) for name in ("low", "high", "p_value")},
                "verdict": variant.verdict_text,
                "seeds": len(variant.runs),
                "parameters": variant.runs[0].parameters,
                "tokens_per_second": variant.median("tokens_per_second"),
                "training_seconds": variant.median("seconds"),
                "scores": variant.scores.tolist(),
                "state_bytes": variant.runs[0].state_bytes,
                "test": comparison.name,
                "tuned": " ".join(labels(tuning.best(variant.name)[0].point) if tuning else ()),
                "solved": variant.solved,
                "seeds_needed": gap.seeds_needed if gap and not gap.is_real else None,
                "split": comparison.sample.split,
                "notes": " ".join(findings.notes_on(comparison)),
                **{fact: variant.median(fact) for fact in ("steps", "tokens", "flops")},
            }
        )
    return records_as_csv(rows)


def records_as_csv(records: Sequence[Mapping[str, object]]) -> str:
    """Writes a column for each key that any record has. A list becomes numbers with spaces."""

    def cell(value: object) -> object:
        if isinstance(value, list):
            return " ".join(f"{number:.6g}" for number in value)
        if isinstance(value, str):  # a spreadsheet would run a name that starts like a formula
            return re.sub(r"^(?=\s*[=+\-@])", "'", value)
        return f"{value:.6g}" if isinstance(value, float) else value

    content = io.StringIO()
    keys = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.writer(content, lineterminator="\n")
    writer.writerows([keys, *([cell(record.get(key)) for key in keys] for record in records)])
    return content.getvalue()
