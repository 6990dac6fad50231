"""`attnlab train`"""

from absl import flags

from attnlab.commands import chosen, cluster
from attnlab.evaluation.metrics import format_metrics, format_score, format_size, label_of
from attnlab.runs.workdir import Workdir
from attnlab.runtime import hosts
from attnlab.runtime.devices import run_steps_in_turn
from attnlab.training.run import complete_run


def run(values: flags.FlagValues, overrides: dict[str, str]) -> None:
    config, workdir = chosen.config(values, overrides), Workdir(chosen.new_workdir(values))
    run_steps_in_turn()
    cluster.join(values)
    given = [values[name].serialize() for name in values if values[name].present]
    given += [f"--config.{key}={text}" for key, text in overrides.items()]
    results = complete_run(config, workdir, values.profile, ["attnlab", "train", *given])
    if not hosts.is_first():
        return
    metric, step = results["metric"], results["best_step"]
    print(f"{results['split']} set, {format_size(results)}, step {step}")
    print(format_metrics(results, metric, workdir.stored_config()["data"]["lexicon"]))
    if "parent_on_dev" in results:
        parent, best = (format_score(metric, results[f"{x}_on_dev"]) for x in ("parent", "best"))
        print(f"dev {label_of(metric)}: {parent} for the parent, {best} at step {step}")
