"""What a study's file describes."""

import dataclasses
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from ml_collections import ConfigDict

from attnlab.config.layers import Values, override
from attnlab.config.presets import call_in_file
from attnlab.config.settings import MAX_TOKENS
from attnlab.errors import UserError
from attnlab.runs.config import load_config, with_defaults
from attnlab.runtime.storage import locate

Settings = Values


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """A comparison, which `get_study()` in a Python file returns.

    Args:
        base: a preset's name, a config file or a config.
        settings: changes to the base for every run, as in `{"train.steps": 500}`.
        variants: maps each variant's name to its settings. The key "base" gives a variant another
            base. The first variant is the baseline.
        grid: keys with several values each. Every combination is a variant, or with `variants` is
            added to each of those.
        seeds: every variant is trained once with each of these seeds.
        metric: the test score to compare. By default `train.metric`.
        margin: a difference that is too small to matter, in the metric's units. A variant whose
            interval lies within it gets the verdict "same".
        question: the report's title.
        large: further settings for every run, which `--large` applies.
        tune: keys with several values each. Every variant is trained at every combination with a
            separate seed, and then with all `seeds` at the combination that was best for it on dev.
        tests: further tests by name, on which every run is scored too. A test is a corpus, or
            settings for the trained model, as in `{"data.window": 1024}`, perhaps with a
            "data.test", or with its own "metric". The corpus "harness:TASK" is a task of
            lm-evaluation-harness, by its name or as the path of its YAML file.
        match: "parameters" sets each variant's feed-forward width so that it has the baseline's
            number of parameters, within 1%.
        sizes: maps each size's name to its settings. Every variant is trained at every size, and
            compared with the baseline of that size.
        most_seeds: where seeds either solve the task or fail, further seeds are trained until their
            counts can tell, if this many are enough for that.
        cost_at: lengths at which each variant of a language model is timed on one sequence, with
            its memory and the size of its decode state.
        beyond_training: for a task with labels, score only the positions past the length of the
            longest training line.
        model: a workdir. Then nothing is trained, and the variants are settings for that model.
    """

    base: str | os.PathLike[str] | ConfigDict = "default"
    settings: Settings = dataclasses.field(default_factory=dict)
    variants: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    grid: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)
    seeds: Sequence[int] = (0, 1, 2)
    metric: str | None = None
    margin: float = 0.0
    question: str = ""
    large: Settings = dataclasses.field(default_factory=dict)
    tune: Mapping[str, Sequence[object]] = dataclasses.field(default_factory=dict)
    tests: Mapping[str, str | Settings] = dataclasses.field(default_factory=dict)
    cost_at: Sequence[int] = ()
    beyond_training: bool = False
    model: str | os.PathLike[str] = ""
    match: Literal["parameters"] | None = None
    sizes: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    most_seeds: int = 0


def load_study(name: str) -> Study:
    path = locate(name)
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"The study {name!r} is no Python file. Try experiments/quick.py.")
    study = call_in_file(path, "get_study")
    if not isinstance(study, Study):
        raise UserError(f"{path} must define get_study(), which returns an attnlab.Study.")
    tables = [study.settings, study.large, study.grid, study.variants, study.tune, study.tests]
    if not (
        all(map(_is_table, [*tables, study.sizes]))
        and all(map(_is_table, [*study.variants.values(), *study.sizes.values()]))
    ):
        raise UserError(
            f"{path}: settings, large, grid, tune, tests, variants, sizes and each variant and "
            f"size must be dicts whose keys are text."
        )
    if study.match not in (None, "parameters"):
        raise UserError(f'{path}: match must be "parameters" or None, not {study.match!r}.')
    if not (type(study.most_seeds) is int and study.most_seeds >= 0):
        raise UserError(f"{path}: most_seeds must be a whole number, not {study.most_seeds!r}.")
    for key, values in {"seeds": study.seeds, **study.grid, **study.tune}.items():
        is_list = isinstance(values, list | tuple | range)
        if not (is_list and values and len(set(map(repr, values))) == len(values)):
            raise UserError(f"{path}: {key} must be a list of different values, not {values!r}.")
    for test in study.tests:
        require_plain_name(test)
    if not (isinstance(study.margin, int | float) and study.margin >= 0):
        raise UserError(f"{path}: margin must be a number of 0 or more, not {study.margin!r}.")
    if not (
        isinstance(study.cost_at, list | tuple)
        and all(type(n) is int and 0 < n <= MAX_TOKENS for n in study.cost_at)
    ):
        raise UserError(f"{path}: cost_at must list lengths from 1 to {MAX_TOKENS:,}.")
    for_training = any(
        [
            study.tune,
            study.cost_at,
            study.beyond_training,
            study.match,
            study.sizes,
            study.most_seeds,
        ]
    )
    if study.model and (for_training or study.base != "default" or study.seeds != Study.seeds):
        raise UserError(
            f"{path}: a study of one model trains nothing. Drop base, seeds, tune, cost_at, "
            f"beyond_training, match, sizes and most_seeds."
        )
    return study


def _is_table(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def require_plain_name(name: str) -> None:
    if not (name.strip() and name.isprintable()):
        raise UserError(f"A name must be one line of text, not {name!r}.")


def studies_by_size(study: Study) -> dict[str, Study]:
    """Makes an ordinary study of each size, by the size's name."""
    sized = {key for settings in study.sizes.values() for key in settings}
    varied = {key for x in (study.grid, study.tune, *study.variants.values()) for key in x}
    if clashes := sized & varied:
        raise UserError(f"The study's sizes set {min(clashes)}, so nothing else may vary it.")
    of_items = {key for key in sized if key.startswith("data.") or key == "train.test_items"}
    if of_items := of_items - {"data.window", "data.vocab_size"}:
        raise UserError(
            f"All sizes must be scored on the same items, so move {min(of_items)} to `settings`."
        )
    for name in study.sizes:
        require_plain_name(name)
    distinct = (set(map(folder_name, study.sizes)), set(map(repr, study.sizes.values())))
    if min(map(len, distinct)) < max(len(study.sizes), 2):
        raise UserError("`sizes` needs two sizes or more, which differ in names and in settings.")
    return {
        name: dataclasses.replace(
            study,
            sizes={},
            question=f"{study.question} ({name})" if study.question else name,
            settings={**study.settings, **settings},
            large={**study.large, **settings} if study.large else {},
        )
        for name, settings in study.sizes.items()
    }


def folder_name(name: str) -> str:
    """Shortens the name of a variant or a size to characters that any file system takes."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower())[:40].strip("_") or "variant"


def size_folder(size: str) -> str:
    return f"size-{folder_name(size)}"


def variant_config(study: Study, settings: Settings) -> ConfigDict:
    """Applies a variant's settings to its base. The result is not checked yet."""
    base = settings.get("base", study.base)
    base = with_defaults(base) if isinstance(base, ConfigDict) else load_config(base)
    return override(base, {key: value for key, value in settings.items() if key != "base"})


def variant_settings(study: Study, large: bool, overrides: Settings) -> dict[str, Settings]:
    """Lists each variant's settings by its name, with the baseline first."""
    if large and not study.large:
        raise UserError("This study has no `large` settings. Drop --large, or add them.")
    varied = {key for settings in (study.grid, *study.variants.values()) for key in settings}
    if "seed" in {*varied, *study.tune, *study.settings, *study.large, *overrides}:
        raise UserError("A study sets each run's seed itself. Use its `seeds`, or --seeds.")
    if clashes := varied & set(overrides):
        raise UserError(f"The study's variants set {min(clashes)}. Change it in the study's file.")

    if clashes := set(study.tune) & {*varied, *overrides}:
        raise UserError(f"The study tunes {min(clashes)}, so nothing else may set it.")

    of_others = [study.grid, study.tune, *list(study.variants.values())[1:]]
    if study.match and any("model.transformer.feed_forward" in settings for settings in of_others):
        raise UserError(
            "The study matches parameters, so it varies model.transformer.feed_forward itself. Set "
            "that only in `settings` or in the baseline, or drop `match`."
        )

    configs, shared = dict[str, Settings](), {**study.settings, **(study.large if large else {})}
    for name, settings in (study.variants or {"": {}}).items():
        for point in combinations(study.grid):
            full_name = ", ".join([name, *labels(point)] if name else labels(point))
            if full_name in configs:
                raise UserError(f"Two variants are called {full_name!r}. Rename one.")
            configs[full_name] = {**shared, **settings, **point, **overrides}
    if len(configs) < 2:
        raise UserError("A study needs two variants or more. Give it `variants` or a `grid`.")
    for name in configs:
        require_plain_name(name)
    return configs


def combinations(grid: Mapping[str, Sequence[object]]) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def labels(point: Settings) -> list[str]:
    """Labels each value, as in heads=4. The whole key is used only if its end is ambiguous."""
    ends = [key.rpartition(".")[2] for key in point]
    return [
        f"{end if ends.count(end) == 1 else key}={value}"
        for end, (key, value) in zip(ends, point.items(), strict=True)
    ]
