"""The findings of all probes in one table and on one page."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from attnlab.evaluation.metrics import format_score, label_of
from attnlab.reports.pages import fill_page
from attnlab.runtime.storage import write_atomically
from attnlab.studies import tables
from attnlab.studies.comparison import Findings, Variant, Verdict
from attnlab.studies.probes import BASELINE, PROBES
from attnlab.studies.report import write_report, write_tables
from attnlab.studies.tables import Table

_PLATEAU = 0.15  # a score under this share of the way from chance to perfect is on the plateau
_NOTES = [
    "Each cell has the mean ± standard deviation over seeds, and the verdict against attention. "
    "Every mixer has its own tuned learning rate.",
    f"Chance is the score of a model that has not found the rule. A run that is less than "
    f'{_PLATEAU:.0%} of the way from there to a perfect score is "{Verdict.ON_PLATEAU}". '
    f"It may be unable to learn the task, or only need more steps.",
]


class _Section(NamedTuple):
    """What the page shows of one probe."""

    name: str
    question: str
    study: str
    table: Table
    figures: dict[str, str]  # by caption


class Scorecard:
    def __init__(self, probes: Sequence[str], findings: Mapping[str, Findings]) -> None:
        """Takes the `findings` by study. A probe whose study has no findings is left out."""
        self._findings = {
            name: self._with_plateaus(name, of_study) for name, of_study in findings.items()
        }
        self._probes = {
            name: comparison
            for name in probes
            if (of_study := self._findings.get(PROBES[name].study))
            for comparison in of_study.comparisons
            if comparison.name == PROBES[name].test
        }
        self._mixers = list(
            dict.fromkeys(
                v.name for comparison in self._probes.values() for v in comparison.variants
            )
        )

    @staticmethod
    def _with_plateaus(study: str, findings: Findings) -> Findings:
        """Judges by the study's first test, since a model that fails only on longer inputs has
        learnt.
        """
        first = findings.comparisons[0]
        chance, perfect = PROBES[study].chance(first.sample), 100 * first.scorer.higher_is_better
        stuck = [
            int(np.sum((v.scores - chance) / (perfect - chance) < _PLATEAU)) for v in first.variants
        ]
        judged = [
            dataclasses.replace(comparison, variants=list(map(_judged, comparison.variants, stuck)))
            for comparison in findings.comparisons
        ]
        return dataclasses.replace(findings, comparisons=judged)

    def records(self) -> list[dict[str, object]]:
        return [
            {
                "mixer": variant.name,
                "probe": name,
                "score": float(variant.scores.mean()),
                "verdict": variant.verdict_text,
                "metric": comparison.metric,
                "scores": variant.scores.tolist(),
                "chance": PROBES[name].chance(comparison.sample),
                "interval": variant.difference
                and [variant.difference.low, variant.difference.high],
                "parameters": variant.runs[0].parameters,
            }
            for name, comparison in self._probes.items()
            for variant in comparison.variants
        ]

    def summary(self) -> Table:
        """Makes a row for each mixer. A cell has the score, and below it the verdict."""
        columns = [["mixer", *self._mixers, "chance"]]
        for name, comparison in self._probes.items():
            cells = {
                v.name: f"{tables.score_cell(v, comparison.metric)}\n{v.verdict_text}"
                for v in comparison.variants
            }
            chance = format_score(comparison.metric, PROBES[name].chance(comparison.sample))
            columns.append(
                [
                    f"{name}\n{label_of(comparison.metric)}",
                    *(cells.get(mixer, "failed") for mixer in self._mixers),
                    chance,
                ]
            )
        return Table(
            "Scorecard",
            list(map(list, zip(*columns, strict=True))),
            range(len(columns)),
            _NOTES + self._warnings(),
        )

    def costs(self) -> list[Table]:
        return [
            tables.cost_table(findings)
            for findings in self._findings.values()
            if any(findings.costs.values())
        ]

    def _warnings(self) -> list[str]:
        """Lists the mixers' sizes, and each study's warnings."""
        warnings = [
            f"{study}: {warning}"
            for study, findings in self._findings.items()
            for warning in findings.warnings
        ]
        sizes = {v.name: v.runs[0].parameters for v in list(self._probes.values())[-1].variants}
        shown = "; ".join(f"{name}: {count:,}" for name, count in sizes.items())
        return [
            f"All have the same width and depth. Their parameters in {list(self._probes)[-1]} are "
            f"{shown}.",
            *warnings,
        ]

    def _answer(self, mixer: str) -> str:
        """Writes one sentence that groups the probes by the mixer's verdict."""
        phrases = {
            Verdict.BETTER: f"is better than {BASELINE} at",
            Verdict.WORSE: "is worse at",
            Verdict.SAME: f"is the same as {BASELINE} at",
            Verdict.ON_PLATEAU: "is still on the plateau at",
            Verdict.PARTLY_ON_PLATEAU: "has some seeds on the plateau at",
            Verdict.CANNOT_TELL: f"cannot be told from {BASELINE} at",
        }
        verdicts = {
            probe: variant.verdict
            for probe, comparison in self._probes.items()
            for variant in comparison.variants
            if variant.name == mixer
        }
        clauses = [
            f"{phrase} {', '.join(probes)}"
            for verdict, phrase in phrases.items()
            if (probes := [probe for probe in verdicts if verdicts[probe] == verdict])
        ]
        return "; ".join(clauses) + "."

    def write(self, folder: Path) -> None:
        """Writes the scorecard's page and tables, and a report in each study's folder."""
        images = {
            name: write_report(findings, folder / name) for name, findings in self._findings.items()
        }
        sections = []
        for name, comparison in self._probes.items():
            study = PROBES[name].study
            index = [x.name for x in self._findings[study].comparisons].index(comparison.name)
            figures = {
                "Each run's score, and the differences": images[study][f"differences{index or ''}"]
            }
            if name in ("recall", "length"):
                figures["The score against the length"] = images[study]["by_length"]
            table = tables.tables_of(self._findings[study])[index]
            table.rows[0][0] = f"mixer, on {name}"
            sections.append(_Section(name, PROBES[name].question, study, table, figures))
        write_tables(
            [self.summary(), *(section.table for section in sections), *self.costs()], folder
        )
        page = fill_page(
            "scorecard.html",
            answers={name: self._answer(name) for name in self._mixers if name != BASELINE},
            summary=self.summary(),
            probes=sections,
            cost=next(iter(self.costs()), None),
            cost_figure=images.get("text", {}).get("cost"),
        )
        write_atomically(folder / "report.html", page)


def _judged(variant: Variant, stuck: int) -> Variant:
    """Revises the verdict of a variant that has `stuck` seeds on the plateau.

    To call it "worse" would blame the mixer's limits too soon. To call it "better" while most of
    its seeds are on the plateau would praise it for a luckier kind of guessing.
    """
    if not stuck:
        return variant
    seeds = len(variant.scores)
    verdict = Verdict.PARTLY_ON_PLATEAU if stuck < seeds else Verdict.ON_PLATEAU
    if variant.verdict == Verdict.BASELINE or (
        variant.verdict == Verdict.BETTER and stuck <= seeds / 2
    ):
        verdict = variant.verdict
    return dataclasses.replace(variant, verdict=verdict, on_plateau=stuck)
