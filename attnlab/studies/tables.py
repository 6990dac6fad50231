"""A comparison as text, Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import io
import itertools
import re
import textwrap
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tabulate import tabulate

from attnlab.evaluation.metrics import format_score, label_of
from attnlab.studies.comparison import Comparison, Findings, Variant
from attnlab.studies.design import labels

_GREEK = {
    "SMALL": "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
    "sigma tau upsilon phi chi psi omega",
    "CAPITAL": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*-`'"},  # else options or ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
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
    """One for each test, and that of the costs. No note stands under two."""
    found, seen = [], set[str]()
    for one in findings.comparisons:
        notes = [note for note in one.notes + findings.notes if note not in seen]
        seen.update(notes)
        found.append(
            Table("Scores" + f" on {one.name}" * bool(one.name), cells(one), (0, 5), notes)
        )
    return [*found, cost_table(findings)] if findings.costs else found


def cost_table(findings: Findings) -> Table:
    rows = [["variant", "length", "tokens/s", "memory, MB", "state bytes"]]
    for name, own in findings.costs.items():
        for x in own:
            speed = f"{x['tokens_per_second']:,.0f}" if x["tokens_per_second"] else "not run"
            rows.append(
                [
                    name,
                    f"{x['length']:,}",
                    speed,
                    f"{x['memory_bytes'] / 1e6:,.1f}",
                    f"{x['state_bytes']:,}",
                ]
            )
    note = (
        "Speed and memory are those of a forward and backward pass on one sequence, on one run's "
        "share of the machine. "
        "The state is what decoding holds after it, in float32."
    )
    return Table("Cost against length", rows, (0,), [note])


def cells(comparison: Comparison) -> list[list[str]]:
    """The head, and a row for each variant."""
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
    return [[*head, "seeds", "parameters", "tokens/s", "state bytes"], *rows]


def score_cell(variant: Variant, metric: str) -> str:
    score = format_score(metric, variant.scores.mean())
    if variant.spread is not None:
        score += f" ± {format_score(metric, variant.spread)}"
    return score + f" ({variant.solved} of {len(variant.runs)} solved)" * bool(variant.solved)


def _row(variant: Variant, metric: str) -> list[str]:
    def signed(value: float) -> str:
        return "+" * (value > 0) + format_score(metric, value)

    score, gap = score_cell(variant, metric), ["", "", ""]
    if found := variant.difference:
        p_value = "<0.001" if found.p_value < 0.001 else f"{found.p_value:.3f}"
        gap = [signed(found.mean), f"{signed(found.low)} to {signed(found.high)}", p_value]
    sizes = (
        len(variant.runs),
        *map(variant.median, ("parameters", "tokens_per_second", "state_bytes")),
    )
    shown_sizes = [f"{size:,.0f}" if size else "" for size in sizes]
    return [variant.name, score, *gap, variant.verdict_text, *shown_sizes]


def as_text(tables: Sequence[Table]) -> str:
    return "\n\n".join(map(_text, tables))


def as_markdown(tables: Sequence[Table]) -> str:
    return "\n".join(map(_markdown, tables))


def as_latex(tables: Sequence[Table]) -> str:
    """Needs booktabs. With graphicx, a table that is wider than the text shrinks to fit."""
    return "\n".join([_FIT_TO_LINE, *map(_latex, tables)])


def _laid_out(table: Table, style: str) -> str:
    sides = ["left" if at in table.text_columns else "right" for at in range(len(table.rows[0]))]
    return tabulate(table.rows, "firstrow", style, disable_numparse=True, colalign=sides)


def _text(table: Table) -> str:
    notes = [textwrap.fill(note, 100, break_long_words=False) for note in table.notes]
    return "\n".join([_laid_out(table, "plain"), "", *notes])


def _markdown(table: Table) -> str:
    def plain(text: str) -> str:
        one_line = " ".join(text.replace("\n", ": ").split())
        return re.sub(r"[\\`*_\[\]<>|~&$!#@]|:(?=\S)", r"\\\g<0>", one_line)

    escaped = table._replace(rows=[list(map(plain, row)) for row in table.rows])
    return "\n\n".join([_laid_out(escaped, "pipe"), *map(plain, table.notes)]) + "\n"


def _latex(table: Table) -> str:
    head, *rows = map(_latex_row, table.rows)
    if any("\n" in row for row in rows):  # else it is unclear which lines belong together
        rows = ["\n\\addlinespace\n".join(rows)]
    columns = "".join("l" if at in table.text_columns else "r" for at in range(len(table.rows[0])))
    lines = [f"% {' '.join(note.split())}" for note in table.notes]
    lines += [r"\fittoline{%", rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}%", "}", ""])


def _latex_row(row: list[str]) -> str:
    """A line of the table for each line of the row's cells."""
    name, *cells = row
    cells = [name, *(_MINUS.sub("\N{MINUS SIGN}", cell) for cell in cells)]
    escaped = [cell.translate(str.maketrans(_LATEX)).split("\n") for cell in cells]
    lines = itertools.zip_longest(*escaped, fillvalue="")
    return "\n".join(" & ".join(line) + r" \\" for line in lines)


def as_csv(findings: Findings) -> str:
    """With a column for each number, and each run's score."""
    rows, tuning = [], findings.tuning
    for comparison, variant in ((c, v) for c in findings.comparisons for v in c.variants):
        gap = variant.difference
        rows.append(
            {
                "variant": _as_cell(variant.name),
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
                "scores": " ".join(f"{score:.6g}" for score in variant.scores),
                "state_bytes": variant.runs[0].state_bytes,
                "test": _as_cell(comparison.name),
                "tuned": " ".join(labels(tuning.best(variant.name)[0].point) if tuning else ()),
                "solved": variant.solved,
                "seeds_needed": gap.seeds_needed if gap and not gap.is_real else None,
                "split": comparison.sample.split,
                "notes": _as_cell(" ".join(comparison.notes + findings.notes)),
            }
        )
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([f"{x:.6g}" if isinstance(x, float) else x for x in r.values()] for r in rows)
    return content.getvalue()


def _as_cell(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return re.sub(r"^(?=\s*[=+\-@])", "'", name)
