"""The findings of all probes, in a few tables and on one page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from attnlab.evaluation.metrics import format_score, label_of
from attnlab.reports.pages import fill_page
from attnlab.runtime.storage import write_atomically
from attnlab.studies import probe_verdicts, tables
from attnlab.studies.comparison import Comparison, Findings, Variant, Verdict
from attnlab.studies.design import Settings
from attnlab.studies.probe_verdicts import HELD_ACCURACY, PLATEAU, SOLVED_ACCURACY
from attnlab.studies.probes import BASELINE, LONG_TEXT, PROBES, SCALING, SCALING_QUESTION
from attnlab.studies.report import Drawings, write_report, write_scaling_report, write_tables
from attnlab.studies.scaling import Scaling
from attnlab.studies.tables import Table

_CONVOLUTION = "model.transformer.mixer_convolution"
_CELLS = (
    "Each cell has the mean ± standard deviation over seeds, and the verdict against attention. "
    "Every mixer has its own tuned learning rate."
)
# The table explains each of these verdicts if some cell has it.
_MEANINGS = {
    Verdict.ALSO_SOLVES: f"every seed of both mixers gets at least {SOLVED_ACCURACY}% right.",
    Verdict.STILL_LEARNING: "the mixer is behind, but it was still improving when it reached "
    "train.steps.",
    Verdict.RECALLS_LESS: "the mixer is ahead in the long window, but behind on `repeats`. It may "
    "only be ignoring its context.",
    Verdict.ON_PLATEAU: f"a run is less than {PLATEAU:.0%} of the way from chance to a perfect "
    f"score. It may be unable to learn the task, or only need more steps.",
}
_PHRASES = {
    Verdict.BETTER: f"is better than {BASELINE} at",
    Verdict.WORSE: "is worse at",
    Verdict.SAME: f"is the same as {BASELINE} at",
    Verdict.ALSO_SOLVES: f"solves, as {BASELINE} does,",
    Verdict.STILL_LEARNING: "is still learning at",
    Verdict.RECALLS_LESS: "is steadier but recalls less at",
    Verdict.ON_PLATEAU: "is on the plateau at",
    Verdict.PARTLY_ON_PLATEAU: "has some seeds on the plateau at",
    Verdict.CANNOT_TELL: f"cannot be told from {BASELINE} at",
}


class _Figure(NamedTuple):
    name: str  # the name of its files
    caption: str
    image: str


class _Section(NamedTuple):
    """What the page shows of one probe."""

    name: str
    question: str
    study: str
    tables: list[Table]
    figures: list[_Figure]
    maps: dict[str, str]  # each mixer's attention


def method_notes(from_papers: Mapping[str, Settings], overrides: Settings) -> list[str]:
    """Says how the models differ from a plain Transformer, and from each other."""
    notes = [
        f"{mixer} has {', '.join(f'{key}={value}' for key, value in settings.items())}, as in its "
        f"paper."
        for mixer, settings in from_papers.items()
        if settings
    ]
    if overrides.get(_CONVOLUTION) != 0:
        notes.append(
            f"Every model has a short convolution before each mixer. That hides the gain of an "
            f"idea that does the same job, such as smeared keys. To turn it off, add "
            f"--config.{_CONVOLUTION}=0."
        )
    return notes


class Scorecard:
    def __init__(
        self,
        probes: Sequence[str],
        findings: Mapping[str, Findings | Scaling],
        notes: Sequence[str] = (),
    ) -> None:
        """Takes the `findings` by study. A probe whose study has no findings is left out."""
        self._notes = notes
        self._scaling = next((x for x in findings.values() if isinstance(x, Scaling)), None)
        self._findings = {
            name: probe_verdicts.revised(name, of_study)
            for name, of_study in findings.items()
            if isinstance(of_study, Findings)
        }
        self._probes = {
            name: comparison
            for name in probes
            if name != SCALING and (of_study := self._findings.get(PROBES[name].study))
            for comparison in of_study.comparisons
            if comparison.name == PROBES[name].test
        }
        variants = (x for comparison in self._probes.values() for x in comparison.variants)
        self._mixers = list(dict.fromkeys(variant.name for variant in variants))

    def records(self) -> list[dict[str, object]]:
        records: list[dict[str, object]] = []
        for name, comparison in self._probes.items():
            for variant in comparison.variants:
                gap = variant.difference
                record = {
                    "mixer": variant.name,
                    "probe": name,
                    "score": float(variant.scores.mean()),
                    "verdict": variant.verdict_text,
                    "metric": comparison.metric,
                    "scores": variant.scores.tolist(),
                    "chance": _chance(name, comparison),
                    "interval": gap and [gap.low, gap.high],
                    "parameters": variant.runs[0].parameters,
                    "steps": variant.median("steps"),
                    "tokens": variant.median("tokens"),
                    "tokens_to_solve": probe_verdicts.tokens_to_solve(variant),
                    "state_bytes": variant.runs[0].state_bytes,
                }
                if name == "recall" and comparison.sample.ending:
                    record["pairs"] = probe_verdicts.pairs_held(variant)
                records.append(record)
        for record in self._scaling.records() if self._scaling else ():
            records.append({"mixer": record.pop("variant"), "probe": SCALING, **record})
        return records

    def tables(self) -> list[Table]:
        """Lists the tables that the command prints."""
        return [*self._overview(), *self._scaling_tables(), *self._costs()]

    def _overview(self) -> list[Table]:
        if not self._probes:
            return []
        has_stopping_rule = any(x.sample.ending for x in self._probes.values())
        return [self.summary(), *([self._effort()] if has_stopping_rule else [])]

    def _scaling_tables(self) -> list[Table]:
        if not self._scaling:
            return []
        table = self._scaling.table()
        warnings = [
            f"{size}: {warning}"
            for size, findings in self._scaling.by_size.items()
            for warning in findings.warnings
        ]
        return [
            table._replace(notes=[*table.notes, *([] if self._probes else self._notes), *warnings])
        ]

    def _costs(self) -> list[Table]:
        return [tables.cost_table(x) for x in self._findings.values() if any(x.costs.values())]

    def summary(self) -> Table:
        """Makes a row for each mixer. A cell has the score, and below it the verdict."""
        columns = [["mixer", *self._mixers, "chance"]]
        for name, comparison in self._probes.items():
            metric, chance = comparison.metric, _chance(name, comparison)
            cells = {
                variant.name: f"{tables.score_cell(variant, metric)}\n{variant.verdict_text}"
                for variant in comparison.variants
            }
            columns.append(
                [
                    f"{name}\n{label_of(metric).removeprefix('teacher-forced ')}",
                    *(cells.get(mixer, "failed") for mixer in self._mixers),
                    "" if chance is None else format_score(metric, chance),
                ]
            )
        shown = str(columns)
        notes = [_CELLS, *(f'"{x}": {meaning}' for x, meaning in _MEANINGS.items() if x in shown)]
        warnings = [
            f"{study}: {warning}"
            for study, findings in self._findings.items()
            for warning in findings.warnings
        ]
        notes += [self._sizes_note(), *self._notes, *warnings]
        return Table("Scores", _transposed(columns), range(len(columns)), notes)

    def _sizes_note(self) -> str:
        name, comparison = list(self._probes.items())[-1]
        sizes = "; ".join(f"{x.name}: {x.runs[0].parameters:,}" for x in comparison.variants)
        return f"All have the same width and depth. Their parameters in {name} are {sizes}."

    def _effort(self) -> Table:
        """Shows how soon each mixer solves each task, and how many pairs its state holds."""
        columns = [["tokens to solve", *self._mixers]]
        notes = [
            "Tokens to solve are the median of the seeds whose accuracy on dev reached "
            "train.stop_at. The other seeds had stopped improving, or had reached train.steps."
        ]

        def add_column(title: str, cells: Mapping[str, str]) -> None:
            columns.append([title, *(cells.get(mixer, "failed") for mixer in self._mixers)])

        for name, comparison in self._probes.items():
            if comparison.sample.ending:
                add_column(name, {x.name: _tokens_cell(x) for x in comparison.variants})
        if recall := self._probes.get("recall"):
            most = probe_verdicts.pair_counts(recall.sample).max()
            held = {x.name: probe_verdicts.pairs_held(x) for x in recall.variants}
            add_column(
                "pairs held", {x: f"{n} or more" if n == most else str(n) for x, n in held.items()}
            )
            add_column(
                "state bytes", {x.name: f"{x.runs[0].state_bytes:,}" for x in recall.variants}
            )
            notes.append(
                f"A mixer holds the most pairs up to which its median seed gets {HELD_ACCURACY}% "
                f"right, in steps that double. The state is what decoding holds after {most} pairs."
            )
        return Table("Tokens to solve, and capacity", _transposed(columns), (0,), notes)

    def _winners(self) -> Table | None:
        """Says for each probe which mixers are ahead, how surely, and at what size."""
        rows = [["probe", "ahead", "how surely", "width", "layers", "parameters", "tokens"]]
        for name, comparison in self._probes.items():
            runs = [run for variant in comparison.variants for run in variant.runs]
            sample, tokens = comparison.sample, [run.tokens for run in runs if run.tokens]
            sizes = sample.features, sample.layers, sample.parameters
            rows.append(
                [
                    *(name, *_winner(comparison)),
                    *(f"{size:,}" if size else "" for size in sizes),
                    f"{'up to ' if len({*tokens}) > 1 else ''}{max(tokens):,}" if tokens else "",
                ]
            )
        return Table("Which mixer wins where", rows, (0, 1, 2), []) if self._probes else None

    def _answer(self, mixer: str) -> str:
        """Writes one sentence that groups the probes by the mixer's verdict."""
        verdicts = {
            probe: variant.verdict
            for probe, comparison in self._probes.items()
            for variant in comparison.variants
            if variant.name == mixer
        }
        clauses = [
            f"{phrase} {', '.join(probes)}"
            for verdict, phrase in _PHRASES.items()
            if (probes := [probe for probe in verdicts if verdicts[probe] == verdict])
        ]
        return "; ".join(clauses) + "."

    def _section(self, name: str, drawings: Drawings) -> _Section:
        probe = PROBES[name]
        findings, is_main = self._findings[probe.study], not probe.test
        tests = [comparison.name for comparison in findings.comparisons]
        all_tables, index = tables.tables_of(findings), tests.index(probe.test)
        shown = [all_tables[index]]
        shown[0].rows[0][0] = f"mixer, on {name}"
        captions = {f"differences{index or ''}": "Each run's score, and the differences"}
        if is_main:
            captions["curves"] = "Learning curves on dev. A band spans the seeds"
        if name == "recall":
            captions["by_length"] = "The score against the number of pairs"
            captions["by_state"] = "The score against the size of the state"
        if name == "length":
            captions["by_length"] = "The loss of all tokens against their position"
            shown += [all_tables[tests.index(LONG_TEXT)]] if LONG_TEXT in tests else []
        figures = [
            _Figure(key, caption, drawings.figures[key]) for key, caption in captions.items()
        ]
        maps = drawings.maps if is_main else {}
        return _Section(name, probe.question, probe.study, shown, figures, maps)

    def write(self, folder: Path) -> None:
        """Writes the scorecard's page and tables, and a report in each study's folder."""
        drawings = {name: write_report(x, folder / name) for name, x in self._findings.items()}
        sections = [self._section(name, drawings[PROBES[name].study]) for name in self._probes]
        by_probe = [table for section in sections for table in section.tables]
        write_tables(
            [*self._overview(), *self._scaling_tables(), *by_probe, *self._costs()], folder
        )
        write_atomically(folder / "results.csv", tables.records_as_csv(self.records()))
        page = fill_page(
            "scorecard.html",
            winners=self._winners(),
            answers={name: self._answer(name) for name in self._mixers if name != BASELINE},
            overview=self._overview(),
            scaling=next(iter(self._scaling_tables()), None),
            scaling_question=SCALING_QUESTION,
            scaling_figure=self._scaling
            and write_scaling_report(self._scaling, SCALING_QUESTION, folder / SCALING),
            probes=sections,
            cost=next(iter(self._costs()), None),
            cost_figure=drawings["text"].figures.get("cost") if "text" in drawings else None,
        )
        write_atomically(folder / "report.html", page)


def _chance(probe: str, comparison: Comparison) -> float | None:
    """The score of a model that has not found the rule. Far repeats have none."""
    return None if comparison.metric == "repeats" else PROBES[probe].chance(comparison.sample)


def _transposed(columns: list[list[str]]) -> list[list[str]]:
    return list(map(list, zip(*columns, strict=True)))


def _tokens_cell(variant: Variant) -> str:
    solved = sum(run.ending == "solved" for run in variant.runs)
    if (tokens := probe_verdicts.tokens_to_solve(variant)) is None:
        return "not reached"
    seeds = len(variant.runs)
    return f"{tokens:,.0f}" if solved == seeds else f"{tokens:,.0f} ({solved} of {seeds})"


def _winner(comparison: Comparison) -> tuple[str, str]:
    """Names the mixers that are ahead, and gives the evidence. All tests are against attention."""
    _, *others = comparison.variants

    def with_verdict(*verdicts: Verdict) -> list[Variant]:
        return [variant for variant in others if variant.verdict in verdicts]

    def evidence(variants: list[Variant]) -> str:
        """Gives the interval of the least sure of these differences."""
        gaps = [(x.difference, x.name) for x in variants if x.difference]
        gap, name = max(gaps, key=lambda pair: (pair[0].p_value, -abs(pair[0].mean)))
        low, high = (format_score(comparison.metric, end) for end in (gap.low, gap.high))
        seeds = "" if gap.covers_seeds else ", one seed"
        return f"{name} minus {BASELINE}: {low} to {high}, p {tables.p_cell(gap)}{seeds}"

    if better := with_verdict(Verdict.BETTER):
        return ", ".join(variant.name for variant in better), evidence(better)
    level = [BASELINE, *(x.name for x in with_verdict(Verdict.SAME, Verdict.ALSO_SOLVES))]
    if worse := with_verdict(Verdict.WORSE):
        unsettled = [x.name for x in with_verdict(Verdict.CANNOT_TELL)]
        perhaps = f" (perhaps also {', '.join(unsettled)})" if unsettled else ""
        return ", ".join(level) + perhaps, evidence(worse)
    verdicts = dict.fromkeys(f"{x.name}: {x.verdict_text}" for x in others)
    return ", ".join(level) if len(level) > 1 else "none for sure", "; ".join(verdicts)
