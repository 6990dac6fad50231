"""Prepares the data, trains or resumes, scores the test set and writes the report."""

from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from attnlab.commands import cluster
from attnlab.config.presets import preset_names


def define_flags(values: flags.FlagValues) -> None:
    define_run_flags(values)
    flags.DEFINE_string("profile", None, "A folder for a jax.profiler trace of 5 steps.", values)
    cluster.define_flags(values)


def define_run_flags(values: flags.FlagValues) -> None:
    presets = ", ".join(preset_names())
    flags.DEFINE_string("config", "default", f"A Python file or a preset: {presets}.", values)
    flags.DEFINE_string("workdir", None, "The run's folder. By default runs/CONFIG_NAME.", values)


def settings_help() -> str:
    from attnlab.models.build import all_settings

    lines = ["Settings, as --config.KEY=VALUE, with the defaults that presets start from:"]
    for key, setting in all_settings().items():
        lines += [f"  {key} = {setting.default!r}", f"      {setting.describe()}"]
    return "\n".join(lines)


def chosen_config(values: flags.FlagValues, overrides: dict[str, str]) -> ConfigDict:
    from attnlab.runs.config import load_config, parse_overrides

    return load_config(values.config, parse_overrides(overrides))


def config_and_workdir(
    values: flags.FlagValues, overrides: dict[str, str]
) -> tuple[ConfigDict, str]:
    config = chosen_config(values, overrides)
    return config, f"runs/{Path(values.config).stem}" if values.workdir is None else values.workdir


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    config, workdir = config_and_workdir(values, overrides)

    from attnlab.runtime.devices import run_steps_in_turn

    run_steps_in_turn()
    cluster.join(values)

    from attnlab.evaluation.metrics import format_metrics, format_score, format_size, label_of
    from attnlab.runs.workdir import Workdir
    from attnlab.runtime import hosts
    from attnlab.training.run import complete_run

    given = [values[name].serialize() for name in values if values[name].present]
    given += [f"--config.{key}={text}" for key, text in overrides.items()]
    results = complete_run(config, Workdir(workdir), values.profile, ["attnlab", "train", *given])
    if not hosts.is_first():
        return
    print(f"{results['split']} set, {format_size(results)}, step {results['best_step']}")
    lexicon = Workdir(workdir).stored_config()["data"]["lexicon"]
    print(format_metrics(results, metric := results["metric"], lexicon))
    if "parent_on_dev" in results:
        parent, best = (format_score(metric, results[f"{x}_on_dev"]) for x in ("parent", "best"))
        step = results["best_step"]
        print(f"dev {label_of(metric)}: {parent} for the parent, {best} at step {step}")
