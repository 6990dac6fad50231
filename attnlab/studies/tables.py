"""A comparison as text, Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import io
import re
import textwrap

from attnlab.evaluation.metrics import format_score, label_of
from attnlab.studies.comparison import Comparison, Findings, Variant
from attnlab.studies.design import labels

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*-`'"},  # else options or ligatures
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}
TEXT_COLUMNS = (0, 5)  # the others hold numbers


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


def _row(variant: Variant, metric: str) -> list[str]:
    def signed(value: float) -> str:
        return "+" * (value > 0) + format_score(metric, value)

    score, gap = format_score(metric, variant.scores.mean()), ["", "", ""]
    if variant.spread is not None:
        score += f" ± {format_score(metric, variant.spread)}"
    if found := variant.difference:
        p_value = "<0.001" if found.p_value < 0.001 else f"{found.p_value:.3f}"
        gap = [signed(found.mean), f"{signed(found.low)} to {signed(found.high)}", p_value]
    sizes = (
        len(variant.runs),
        *map(variant.median, ("parameters", "tokens_per_second", "state_bytes")),
    )
    return [variant.name, score, *gap, variant.verdict, *(f"{n:,.0f}" if n else "" for n in sizes)]


def as_text(findings: Findings) -> str:
    return "\n\n".join(_text(*table) for table in findings.tables())


def as_markdown(findings: Findings) -> str:
    return "\n".join(_markdown(*table) for table in findings.tables())


def as_latex(findings: Findings) -> str:
    """Needs booktabs."""
    return "\n".join(_latex(*table) for table in findings.tables())


def _text(comparison: Comparison, notes: list[str]) -> str:
    rows = cells(comparison)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(widths[at]) if at in TEXT_COLUMNS else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        )
        for row in rows
    ]
    notes = [textwrap.fill(note, 100, break_long_words=False) for note in notes]
    return "\n".join([*lines, "", *notes])


def _markdown(comparison: Comparison, notes: list[str]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~&$!#@]|:(?=\S)", r"\\\g<0>", " ".join(text.split()))

    head, *rows = ([plain(cell) for cell in row] for row in cells(comparison))
    rule = ["---" if at in TEXT_COLUMNS else "--:" for at in range(len(head))]
    lines = [f"| {' | '.join(row)} |" for row in (head, rule, *rows)]
    return "\n\n".join(["\n".join(lines), *map(plain, notes)]) + "\n"


def _latex(comparison: Comparison, notes: list[str]) -> str:
    def line(row: list[str]) -> str:
        plain = [cell.translate(str.maketrans(_LATEX)) for cell in row]
        signed = [cell.replace("{-}", "$-$") for cell in plain[1:]]
        return " & ".join([plain[0], *signed]) + r" \\"

    head, *rows = cells(comparison)
    columns = "".join("l" if at in TEXT_COLUMNS else "r" for at in range(len(head)))
    lines = [f"% {' '.join(note.split())}" for note in notes]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(head), r"\midrule"]
    return "\n".join([*lines, *map(line, rows), r"\bottomrule", r"\end{tabular}", ""])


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
                "verdict": variant.verdict,
                "seeds": len(variant.runs),
                "parameters": variant.runs[0].parameters,
                "tokens_per_second": variant.median("tokens_per_second"),
                "training_seconds": variant.median("seconds"),
                "scores": " ".join(f"{score:.6g}" for score in variant.scores),
                "state_bytes": variant.runs[0].state_bytes,
                "test": _as_cell(comparison.name),
                "tuned": " ".join(labels(tuning.best(variant.name)[0].point) if tuning else ()),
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
